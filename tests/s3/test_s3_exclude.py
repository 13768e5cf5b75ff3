"""The files that `exclude` names, at URLs."""

from pathlib import Path

import pytest
from support import plan, steps_of, tokens_in, write_jsonl
from support.commands import call

from planfeed.formats import PlanfeedError

pytestmark = pytest.mark.slow


def test_a_list_and_a_table_are_read_from_a_bucket(bucket):
    path = write_jsonl("web.jsonl", [{"tokens": [n], "id": n} for n in range(5)])
    config = {"sources": {"web": path}, "seq_len": 1, "global_batch_size": 1, "storage": bucket.storage}
    plan(**config)
    Path("hits").mkdir()
    assert call("locate", "plan", "--file", path, "--record", 3, "-o", "hits/hits.parquet").code == 0
    entries = [
        {"column": "id", "from": bucket.put("ids.txt", b"1\r\n2\r\n")},
        {"from": f"{bucket.upload('hits', 'hits')}/hits.parquet"},
    ]
    plan(stages=[{"epochs": 1, "exclude": entries}], **config)
    assert sorted(tokens_in(steps_of())) == [0, 4]
    with pytest.raises(PlanfeedError, match=r"exclude\[0\]: .*absent.parquet"):
        plan(stages=[{"epochs": 1, "exclude": {"from": f"{bucket.url}/absent.parquet"}}], **config)
