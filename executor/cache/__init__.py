"""Reading tokens through a cache, for plans that cannot just be mapped: those in buckets, and baked ones.

stretches  which blocks a loop will need, and when
lookahead  the threads that find that out, and fetch them
blocks     where in its file each block lies, and how it is checked
supply     blocks from the cache, or fetched once for the whole node
cache      what to keep, in `memory` or on `disk`
reader     a batch's bytes, gathered for the kernel
"""
