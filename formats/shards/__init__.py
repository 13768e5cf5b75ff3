"""A shard is one data file in a form that can be mapped. Start with shard.py.

shard.py          a shard's files, and how they are written and read
pages.py          the hashes that let any range of a shard's tokens be checked
store.py          the folder or bucket that holds shards and columns, each under a key made of its content
columns.py        the files of a column that is stored beside a shard, and how they are read
column_types.py   the types of columns, and which one several files have in common
uses.py           what planners and `planfeed gc` tell each other, so that nothing in use is removed
"""
