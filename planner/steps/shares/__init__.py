"""Giving each source its share of the rows. mix.py is the only caller. Start with fair_queue.py.

fair_queue   which source gives the next row, under fixed weights
count        what each source is owed, and what becomes of that when a stage begins
ramp         `ramp_to`: the weights of the fair queue, as they change within a stage
"""
