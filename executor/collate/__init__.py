"""Filling a batch's arrays, with one collator and one kernel for each layout. Start with outputs.py.

outputs.py           the table of all outputs: add a new one there
builder.py           a whole batch: its collator's arrays, its slices' records and columns, and its scalars
options.py           the arguments that shape a batch, and the `Collator` protocol
packed.py            the collator for packed tokens and preference pairs, whose kernel is packed_kernel.py
encoder_decoder.py   the collator for a context and a target
fields.py            the collator for fixed-shape fields
context_parallel.py  the part of each row that a context-parallel rank keeps
"""
