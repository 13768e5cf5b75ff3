"""Reading a plan's rows, and the tokens of local shards. Start with reader.py, then mapped.py.

reader.py          the `Reader` protocol, which collators and the loader use
mapped.py          the default reader: kernels read straight from open shards
checked.py         the reader for `check_tokens=True` (the third one is `cache.reader`)
gathering.py       running a kernel on a copy of a batch's bytes, for those two
rows.py            a plan's rows and digests, checked, without any token
by_range.py        reading some rows by byte range, locally or from a URL
mixed_files.py     noticing another plan's files in a plan of format version 1
kernel_helpers.py  what all batch kernels share: checks, and finding a slice's bytes
open_shards.py     the maps or descriptors that a process holds
spot_check.py      checking a few pages of a shard when it is opened
page_advice.py     telling the operating system which pages come next
file_ranges.py, libc.py, fork.py   system calls
"""
