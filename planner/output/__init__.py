"""Writing a plan, checking it, and publishing it.

- draft.py (read it first) is the interface: it takes a run's steps, and returns the published manifest.
- room.py finds, before the work, that a plan cannot fit on its disk.
- shard_table.py and writer.py make the plan's files, and cache_sizing.py its advice on caches.
- checks.py enforces `checks:` and `--expect`.
- publish.py moves the draft to its folder or URL, and guards what is there.
"""
