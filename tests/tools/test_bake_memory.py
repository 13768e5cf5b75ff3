"""A bake allocates nothing for each of a plan's slices at once."""

import tracemalloc

import numpy as np
import pytest

from planfeed.formats.plan.directory import Plan
from planfeed.planner import build_plan
from planfeed.tools.baking.bake import bake


@pytest.mark.slow
def test_a_part_of_many_short_records_is_written_in_less_than_a_number_for_each():
    records = 1 << 20
    np.save("data.npy", np.ones(records, np.uint16))
    source = {"files": "data.npy", "record_length": 1}
    shape = {"seq_len": 1024, "global_batch_size": 8, "packing": "concat", "balance": False}
    build_plan({"sources": {"a": source}, **shape}, "plan")
    bake(Plan("plan"), "first")  # This loads the kernels.

    def trace_from_the_first_part(phase, done, _total):
        if (phase, done) == ("bake", 0):
            tracemalloc.start()

    try:
        bake(Plan("plan"), "baked", progress=trace_from_the_first_part)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert Plan("baked").manifest.slices == records
    assert 0 < peak < 8 * records
