"""A kept plan and a lock name a changed setting alike."""

import pytest
from support import write_tokens

from planfeed.formats import PlanfeedError
from planfeed.planner import build_lock, build_plan


def test_an_eos_of_zero_is_not_the_same_as_no_eos():
    path = write_tokens("a.jsonl", [[5, 6], [7, 8]])
    config = {"sources": {"a": path}, "seq_len": 4, "global_batch_size": 1, "eos": 0}
    build_plan(config, "old")
    build_lock(config, "run.lock")
    changed = config | {"eos": False}
    with pytest.raises(PlanfeedError, match=r"sources\.a\.eos was 0, and is false"):
        build_plan(changed, "new", keep=("old", 1))
    with pytest.raises(PlanfeedError, match=r"sources\.a\.eos: it is false, and was 0 in the lock"):
        build_plan(changed, "new", locked="run.lock")
