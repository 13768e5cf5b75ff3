"""A config that was pasted or edited by hand, and is not valid, gets a message that names the cause."""

import sys
from pathlib import Path

import pytest
import yaml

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


def excluding(records):
    """The fingerprint of a plan whose YAML config leaves out these records."""
    Path("data.jsonl").write_text("".join(f'{{"tokens": [{number}]}}\n' for number in range(20)))
    Path("run.yaml").write_text(
        "sources: {a: data.jsonl}\nseq_len: 1\nglobal_batch_size: 1\n"
        f"stages: {{epochs: 1, exclude: {{file: data.jsonl, records: {records}}}}}\n"
    )
    return build_plan("run.yaml", None).fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("has_libyaml", {False, yaml.__with_libyaml__})
def test_lists_and_their_errors_are_the_same_with_either_parser(monkeypatch, has_libyaml):
    monkeypatch.setattr(yaml, "__with_libyaml__", has_libyaml)
    assert excluding("[1, 010, 12]") == excluding("[1, 1e1, '12']") != excluding("[1, 8, 12]")
    for records, message in {
        "[1, -2]": r"records\[1\]: expected a whole number",
        f"[1, {2**62 + 1}]": r"records\[1\]: expected a whole number",
        "[1, @]": "line 4: not valid YAML: found character '@'",
        "[" * 200_000: "cannot be read as a config",
    }.items():
        with pytest.raises(PlanfeedError, match=message):
            excluding(records)
