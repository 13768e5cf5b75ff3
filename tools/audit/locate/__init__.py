"""Finding where data is trained on, or why it is not. Start with answer.py.

queries.py reads a file of queries. matches.py searches the plan's records for them, with the kernels of
ngrams.py. wanted.py turns those matches, or the records of a file or of a condition, into numbered ranges of
tokens. locator.py then looks for the ranges in the plan's steps, and keeps what it finds on disk through
spill.py. table.py is the table of records that `-o` writes.

A record key is `shard << 32 | record`, so that keys sort by shard and then by record.
"""
