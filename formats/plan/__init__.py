"""The plan directory, which docs/formats.md specifies. Start with arrays.py, and then directory.py.

arrays.py           the table of a plan's array files
directory.py        `Plan`, which opens a plan and finds the shards that it needs
manifest.py         what plan.json holds; ingest_notes.py and column_notes.py name the notes in it
accounts.py         adds up the accounts of a group's sources
checksums.py        the hashes of rows and steps
shard_table.py      shards.npy and shards.jsonl
batch_columns.py    batch_columns.npy
exclusions.py       excluded.list
row_block.py        some rows' arrays, as kernels take them
payloads.py         checked reads of a shard's tokens, by range
key_collisions.py   a guard for baked plans whose files shared a shard key
"""
