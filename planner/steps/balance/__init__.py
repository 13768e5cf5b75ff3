"""Balance: arranging rows so that ranks take equal time at each micro-step. Start with cost.py.

cost          the time that a row takes, as a whole number
within_steps  orders each step's rows for one mesh, and measures the imbalance
bands         `balance.group`: rows wait for others of like cost, which balances any mesh
"""
