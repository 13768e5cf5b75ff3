"""Reading tokens through a cache of blocks, for plans in buckets, baked plans, and any under `cache=`.

docs/block-cache.md has the design. Start with reader.py.

reader            gathers a batch's bytes from blocks, for the kernel
blocks            which blocks hold some rows, and how a block is downloaded and checked
fetcher           gets blocks from the cache, or downloads them once for the whole node
upcoming          a loop's coming batches, and the blocks that they need
prefetch_threads  the two threads that read the plan and fetch blocks ahead of a loop
warming           fills a cache before a job starts, for `planfeed fetch`
block_cache       what a cache offers; `memory` and `disk` implement it
eviction          which blocks a full cache gives up
ledger            the locks through which processes share a cache on disk
"""
