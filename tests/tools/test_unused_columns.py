"""What the summary says of unused columns, and of the records that miss a last step."""

import json
import os
from pathlib import Path

import pytest
from support import numbered, plan, plan_records, steps_of, write_jsonl
from support.chats import write_tokenizer
from support.commands import ask, call

SHAPE = {"seq_len": 256, "global_batch_size": 1}
CHAT = {"messages": [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Four."}]}
ALPACA = {"instruction": "Add.", "input": "2, 2", "output": "4"}


def warnings():
    return [line for line in call("info", "plan").out.splitlines() if "warning" in line]


def plan_record(record, source=None, **config):
    source = {"files": write_jsonl("a.jsonl", [record]), **(source or {})}
    return plan(sources={"s": source}, tokenizer=write_tokenizer("qwen"), **SHAPE, **config)["sources"]["s"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "source", "subject", "remedy"),
    [
        (CHAT | {"label": False}, {}, "column `label` is", "`where`"),
        (CHAT | {"weight": 0.5}, {}, "column `weight` is", "`batch_columns`"),
        (CHAT | {"system_prompt": "Be brief."}, {}, "column `system_prompt` is", "`system: COLUMN`"),
        (CHAT | {"Images": ["gull.jpg"]}, {}, "column `Images` is", "not supported"),
        (
            CHAT | {"chosen": "a", "rejected": "b"},
            {"messages": "messages"},
            "columns `chosen`, `rejected` are",
            "`layout: preference`",
        ),
        (ALPACA | {"text": "Add. 4"}, {}, "columns `instruction`, `input`, `output` are", "`messages: {"),
        (ALPACA, {"prompt": "instruction", "response": "output"}, "column `input` is", "{input}"),
    ],
)
def test_a_column_that_changes_the_meaning_is_warned_of_with_its_remedy(record, source, subject, remedy):
    plan_record(record, source)
    (warning,) = warnings()
    assert warning.startswith(f"s: warning: the {subject} ignored in 1 file.")
    assert remedy in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "config"),
    [({"where": "label"}, {}), ({"columns": ["label"]}, {}), ({}, {"batch_columns": ["label"]})],
)
def test_a_column_that_the_config_names_is_used(source, config):
    assert plan_record(CHAT | {"label": True}, source, **config)["unused_columns"] == []
    assert not warnings()


def test_other_columns_are_listed_by_their_outermost_unused_path():
    record = {"text": "a", "label": 3, "meta": {"url": "u", "lang": "en"}, "extra": {"a": 1}, "x\x1b_y": 1}
    account = plan_record(record, {"where": "meta.lang == 'en'"})
    assert (account["unused_columns"], account["notes"]) == (["extra", "label", "meta.url", "x\x1b_y"], {})
    assert "s: columns not used: extra, label, meta.url, x\\x1b_y\n" in call("info", "plan").out


def test_the_notes_hold_on_a_warm_store_from_a_lock_and_in_a_rebuilt_plan_and_no_data_is_read():
    for name in "ab":
        write_jsonl(f"data/{name}.jsonl", [{"text": name, "score": 3, "weight": 2, "id": name}])
    config = {"sources": {"s": {"files": "data", "where": "score > 1"}}, "tokenizer": "bytes", **SHAPE}
    Path("run.json").write_text(json.dumps(config))
    cold = ask("plan", "run.json", "-o", "plan")["sources"]["s"]
    assert cold["unused_columns"] == ["id", "weight"]
    assert cold["notes"] == {"files_whose_column_weight_is_ignored": 2}

    for path in Path("data").iterdir():  # The same sizes and times, and no record to be read.
        before = path.stat()
        path.write_bytes(b"?" * before.st_size)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("run.json").write_text(json.dumps(config).replace("score > 1", "score > 2"))
    ask("ingest", "run.json")
    for arguments in ["run.json"], ["run.json", "--locked"], ["plan"]:
        assert ask("plan", *arguments, "--dry-run")["sources"]["s"] == cold


def test_the_summary_counts_the_records_that_a_last_step_leaves_out():
    lengths = [4] * 8 + [2] * 12  # 7 full rows
    account = plan_records(numbered(lengths), seq_len=8, global_batch_size=4)["sources"]["data"]
    left_out = len(lengths) - sum(len(row) for step in steps_of() for row in step)
    assert (account["rows_cut_off"], account["records_cut_off"]) == (3, left_out)
    assert f"3 rows with tokens of {left_out} records did not fill a last step" in call("info", "plan").out


def test_a_record_that_fills_several_of_those_rows_counts_once():
    records = numbered([32, 24])
    account = plan_records(records, seq_len=8, global_batch_size=4, shuffle=False)["sources"]["data"]
    assert (account["rows_cut_off"], account["records_cut_off"]) == (3, 1)


def test_those_records_are_counted_after_a_later_stage_of_another_shape_and_source():
    sources = {name: write_jsonl(f"{name}.jsonl", [{"tokens": [1, 2]}] * 12) for name in "ab"}
    stages = [{"epochs": 1, "mix": {"a": 1}}, {"steps": 1, "mix": {"b": 1}, "seq_len": 2}]
    account = plan(sources=sources, stages=stages, seq_len=4, global_batch_size=4)["sources"]["a"]
    assert (account["rows_cut_off"], account["records_cut_off"]) == (2, 4)
