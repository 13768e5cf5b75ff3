"""The offline half: a config becomes a plan.

build.py (read it first) runs these packages in turn, and each may import only those above it here:

- config/ reads and checks the config, and discovery/ lists the data files.
- chat/, tokenizer/ and ingest/ turn each data file into a shard in the store.
- selection/ computes conditions over the columns that are stored beside the shards.
- corpus/ gathers the shards, from ingest, a lock or an earlier plan.
- catalog/ lists the records that may be trained on.
- steps/ orders, packs and mixes those records into steps.
- output/ writes the plan and publishes it.
- explain/ says how two plans differ, and why a token is in no step.

They share layouts.py (what a row holds), drop_reasons.py (the rules that leave tokens out) and slices.py
(the types of slices and rows). arguments.py checks the arguments of the two public functions.
"""

from planfeed.planner.build import build_lock, build_plan

__all__ = ["build_lock", "build_plan"]
