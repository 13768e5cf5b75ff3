"""Preference pairs, read by range from a bucket."""

import pytest
from support import as_lists
from support.preferences import plan_pairs, text_pairs

from planfeed.executor import Loader


@pytest.mark.parametrize("packing", ["best_fit", "none"])
def test_a_bucket_gives_the_pairs_that_a_disk_gives(bucket, packing):
    config = {"store": "run/store", "packing": packing, "batch_columns": ["margin"]}
    plan_pairs(text_pairs(30), output="run/plan", **config)
    options = {"extra_outputs": "record_ids", "trim": True, "data_rank": 1, "data_parallel_size": 2}
    found = Loader(f"{bucket.upload('run', 'run')}/plan", storage=bucket.storage, **options)
    assert list(map(as_lists, found)) == list(map(as_lists, Loader("run/plan", **options)))
