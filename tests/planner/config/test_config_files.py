"""A config that was pasted or edited by hand, and is not valid, gets a message that names the cause."""

import sys
from pathlib import Path

import pytest

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("run.yaml", "```yaml\nseed: 1\n```\n", "starts with Markdown's ```"),
        ("run.json", '```json\n{"seed": 1}\n```\n', "starts with Markdown's ```"),
        ("run.json", '// A run\n{"seed": 1}', "line 1: .*JSON has no comments"),
        ("run.json", '{\n"seed": 1 # for now\n}', "line 2: .*JSON has no comments"),
        ("run.json", '{\n"seed": 1,\n}', "comma before"),
        ("run.json", '{"stages": [{},]}', "comma before"),
    ],
)
def test_the_cause_is_named(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(PlanfeedError, match=cause):
        build_plan(name, None)


@pytest.mark.skipif(sys.platform != "linux", reason="macOS takes both spellings for one name")
def test_a_file_whose_accent_is_spelt_otherwise_is_pointed_out():
    Path("caf\u00e9.jsonl").write_text('{"tokens": [1]}')
    with pytest.raises(PlanfeedError, match="no file matches .* accents in Unicode's form NFC"):
        build_plan({"sources": {"a": "cafe\u0301.jsonl"}, "seq_len": 1, "global_batch_size": 1}, None)
