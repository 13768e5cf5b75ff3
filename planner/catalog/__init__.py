"""The catalog: one list of the records that may be trained on, made from the shards' indexes and columns.

- build.py (read it first) makes the catalog, and sizes an epoch of each source.
- record_filter.py decides which records go in.
- entries.py stores each of them in a few bytes.
- membership.py tells which source a record belongs to, under `split_by`.
- selection_notes.py says when a selection keeps nothing, or a holdout may leak.
- sequence_totals.py sums up the records that have several sequences.
- shard_rules.py holds what later phases must know of each shard: `too_long`, its targets and its sequences.
- stage_filter.py says what each stage leaves out of the catalog, by `exclude` and by `where`.
- scratch_array.py keeps the catalog's arrays on disk.
"""
