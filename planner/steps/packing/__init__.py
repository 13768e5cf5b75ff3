"""Packing: the records of one window become rows. Start with pack.py.

sequences  a record becomes a slice for each of its sequences
too_long   drops or truncates what does not fit a row, and undoes that when rows grow
pack       cuts the slices to fit, gives each a row, and shuffles the rows
best_fit   chooses the rows under `packing: best_fit`
"""
