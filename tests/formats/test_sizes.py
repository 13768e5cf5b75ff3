"""`B` is a billion in a count, and a byte in a size."""

from pathlib import Path

import pytest
from support import numbered, plan_records, write_jsonl
from support.commands import call

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

SHAPE = {"seq_len": 8, "global_batch_size": 1}


@pytest.mark.parametrize("key", ["memory_bytes", "max_record_bytes"])
@pytest.mark.parametrize("size", ["512B", "512 b", "0.5KiB"])
def test_a_limit_is_in_bytes(key, size):
    config = {"sources": {"a": write_jsonl("a.jsonl", [{"text": "a" * 600}])}, "tokenizer": "bytes"}
    with pytest.raises(PlanfeedError, match=f"limits.{key}(,| is) 512[. ]"):
        build_plan(config | SHAPE | {"limits": {key: size}}, None)


def test_a_declared_size_is_in_bytes():
    size = Path(write_jsonl("a.jsonl", [{"tokens": [1, 2]}])).stat().st_size
    source = {"files": [{"uri": "a.jsonl", "size_bytes": f"{size}B"}]}
    assert build_plan({"sources": {"a": source}, **SHAPE}, None).tokens == 2


def test_a_cap_on_the_cache_is_in_bytes():
    plan_records(numbered([8] * 4), **SHAPE)
    with pytest.warns(UserWarning, match="holds 512 bytes"):
        list(Loader("plan", cache="cache", cache_bytes="512B"))
    answers = [call("fetch", "plan", "--cache", "cache", "--cache-bytes", size) for size in ("512", "512B")]
    assert answers[0].code
    assert answers[0] == answers[1]


def test_a_count_is_in_billions():
    made = plan_records(numbered([8] * 4), stages={"tokens": "512B", "stop_after": 2}, **SHAPE)
    assert made["settings"]["stages"][0]["tokens"] == 512 * 10**9
