"""Importing XTuner's preset packs and their order as a plan. A pack becomes a row.

plan.py    the steps of an import. Read it first
packs.py   opening and checking XTuner's files
ranges.py  samples that are character ranges of a record, which are tokenized anew
rows.py    packs as rows of slices
run.py     the order as steps, and the sources' accounts
"""
