"""A plan's `batch_columns`, read by range from a bucket."""

import pytest
from support import as_lists, plan, write_jsonl
from support.commands import call

from planfeed.executor import Loader


@pytest.mark.parametrize("name", ["plan", "baked"])
def test_a_bucket_gives_the_columns_that_a_disk_gives(bucket, name):
    records = [{"tokens": [n + 1] * (2 + n % 7), "score": n / 4, "id": n} for n in range(80)]
    config = {"seq_len": 8, "global_batch_size": 4, "store": "run/store", "batch_columns": ["score", "id"]}
    plan("run/plan", sources={"a": write_jsonl("run/a.jsonl", records)}, **config)
    assert call("bake", "run/plan", "-o", "run/baked").code == 0
    options = {"extra_outputs": "record_ids", "data_rank": 1, "data_parallel_size": 2}
    url = f"{bucket.upload('run', 'run')}/{name}"
    found = list(map(as_lists, Loader(url, storage=bucket.storage, **options)))
    assert found == list(map(as_lists, Loader("run/plan", **options)))
    assert all(batch["id"] == [record for _, record in batch["record_ids"]] != [] for batch in found)
