"""show, locate, diff, verify and export, and planning in CI."""

import json
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from random import Random

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import X, numbered, plan, plan_records, steps_of, write_jsonl, write_megatron, write_tokens
from support.commands import ask, call
from support.random_runs import plan_leniently, random_run

from planfeed.executor import Loader
from planfeed.formats import CheckFailedError

SHAPE = {"seq_len": 8, "global_batch_size": 2}
RECORDS = numbered([3, 5, 11, 2] * 6)
PLACE = ("step", "rank", "micro_step", "batch_row", "column")


def plan_texts(texts, **config):
    source = write_jsonl("texts.jsonl", [{"text": text} for text in texts])
    return plan(sources={"s": source}, **{"tokenizer": "bytes", "drop_last": False, **SHAPE, **config})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_show_locate_export_and_the_loader_agree(seed):
    random = Random(seed)
    data, config = random_run(random)
    config |= {"mesh": {"dp": 2, "tp": 2}, "micro_batch_size": random.choice([None, 1])}
    if plan_leniently(config)["steps"] > 3:
        plan(**config, skip_steps=[[1, 3]])
    tokens_of = {
        path: [tokens for tokens, _ in records] for own in data.files.values() for path, records in own
    }

    def spread(found):
        """Each token of some slices, by its place."""
        places = {}
        for each in found:
            *batch, column = (each[key] for key in PLACE)
            tokens = tokens_of[each["file"]][each["record"]][each["start"] : each["end"]]
            places |= {(*batch, column + at): token for at, token in enumerate(tokens)}
        return places

    trained, targets = {}, set()
    for rank in (0, 2):
        for batch in Loader("plan", rank=rank, outputs=["input_ids", "labels", "attention_mask"]):
            for row, column in np.argwhere(batch["attention_mask"]).tolist():
                place = (batch.step, rank, batch.micro_step, row, column)
                trained[place] = batch["input_ids"][row, column]
                targets |= {place} if batch["labels"][row, column] != X else set()

    assert call("export", "plan", "--to", "parquet", "-o", "plan.parquet").code == 0
    assert spread(pq.read_table("plan.parquet").to_pylist()) == trained

    located = {path: ask("locate", "plan", "--file", path) for path in tokens_of}
    assert spread(place for answer in located.values() for place in answer["places"]) == trained
    seen = set(trained.values())
    for path, answer in located.items():
        records, gaps = tokens_of[path], answer["not_trained"]
        listed = [token for gap in gaps for token in records[gap["record"]][gap["start"] : gap["end"]]]
        assert listed == [token for tokens in records for token in tokens if token not in seen]
        empty = [number for number, tokens in enumerate(records) if not tokens]
        assert [gap["record"] for gap in gaps if gap["start"] == gap["end"]] == empty

    steps = [ask("show", "plan", "--step", step) for step in range(Loader("plan", rank=0).num_steps)]
    shown = [{**row, **piece} for step in steps for row in step["rows"] for piece in row["slices"]]
    assert spread(shown) == trained
    assert all(
        each["tokens"] == tokens_of[each["file"]][each["record"]][each["start"] : each["end"]]
        for each in shown
    )
    spans = [
        each | {"column": each["column"] + a, "start": each["start"] + a, "end": each["start"] + b}
        for each in shown
        for a, b in each["targets"]
    ]
    assert set(spread(spans)) == targets

    records = [tokens for own in tokens_of.values() for tokens in own if len(tokens) > 4]
    queries = [tokens[1:5] for tokens in random.sample(records, min(5, len(records)))] + [[10**6]]
    found = defaultdict(list)
    for place in ask("locate", "plan", "--queries", write_jsonl("q.jsonl", [{"tokens": q} for q in queries]))[
        "places"
    ]:
        found[place["query"]].append(place)
    for number, query in enumerate(queries):
        assert spread(found[number]) == {place: token for place, token in trained.items() if token in query}


def test_show_marks_targets_and_keeps_users_text_as_text():
    write_jsonl(
        "\x1b[2J.jsonl", [{"tokens": list("ab⟦\x1b[0m\né".encode()), "loss_mask": [0, 0, *[1] * 8, 0, 0]}]
    )
    plan(
        sources={"[red]": "*.jsonl"},
        tokenizer="bytes",
        seq_len=16,
        global_batch_size=2,
        drop_last=False,
        mesh={"dp": 2},
    )
    assert call("show", "plan", "--step", 0, "--rank", 0).out.splitlines() == [
        "step 0 of stage stage0: 8 targets",
        "",
        "row 0: rank 0, micro-step 0, row 0 of its batch",
        r"  column 0  [red]  \x1b[2J.jsonl  record 0  tokens 0:12",
        r"    ab⟦\u27e6\x1b[0m\n⟧é",
    ]
    assert "row 1: rank 1, micro-step 0, row 0 of its batch, empty" in call("show", "plan", "--step", 0).out
    assert "no rank 2" in call("show", "plan", "--step", 0, "--rank", 2).err
    assert "no step 1" in call("show", "plan", "--step", 1).err


def test_show_gives_json_for_values_that_json_has_no_number_for():
    source = write_jsonl("a.jsonl", [{"x": [0.5, float("nan"), float("-inf")], "y": 2**60 + 1}])
    fields = [{"name": "x", "dtype": "f32", "length": 3}, {"name": "y", "dtype": "i64"}]
    plan(sources={"s": source}, fields=fields, global_batch_size=1)
    (row,) = ask("show", "plan", "--step", 0)["rows"]
    assert row["slices"][0]["fields"] == {"x": [0.5, "nan", "-inf"], "y": 2**60 + 1}


def test_show_flags_long_repeated_runs():
    plan_texts(
        ["start " + "abc" * 20 + " end", "the quick brown fox jumps over the lazy dog..."],
        seq_len=80,
        shuffle=False,
    )
    rows = ask("show", "plan", "--step", 0)["rows"]
    assert [row["slices"][0]["repeats"] for row in rows] == [[{"start": 6, "end": 66, "period": 3}], []]
    assert "! repeated: 3 tokens, 20 times, in columns 6:66" in call("show", "plan", "--step", 0).out


@pytest.mark.slow
def test_text_is_found_with_a_hub_tokenizer_that_the_store_kept(monkeypatch):
    texts = ["Paris is the capital of France.", "They say Paris is the capital of love.", "Nothing here."]
    plan_texts(texts, tokenizer="openai-community/gpt2", seq_len=4, shuffle=False, packing="concat")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    places = ask("locate", "plan", "--text", "Paris is the capital")["places"]
    assert [(each["record"], each["start"], each["end"], each["step"]) for each in places] == [
        (0, 0, 4, 0),
        (1, 2, 4, 1),
        (1, 4, 6, 1),
    ]
    assert ask("show", "plan", "--step", 0)["rows"][1]["slices"][0]["text"] == " of France.<|endoftext|>"


def test_locate_gives_the_last_checkpoint_that_never_saw_a_text():
    plan_texts(
        ["x" * 15, "y" * 15, "a secret answer", "ab", "cd"], shuffle=False, packing="concat", eos=False
    )
    printed = call("locate", "plan", "--text", "secret", "--text", "bc").out
    assert "step 2  rank 0  row 0  column 0  s  texts.jsonl  record 2  tokens 2:8" in printed
    assert "first at step 2. A checkpoint taken after at most 2 steps never saw it." in printed
    assert "'bc': not in the data." in printed  # It spans two records.

    Path("queries.txt").write_bytes("my secret is safe\r\n\r\nnothing alike\r\n".encode("utf-16"))
    assert [each["first_step"] for each in ask("locate", "plan", "--queries", "queries.txt")["queries"]] == [
        None,
        None,
    ]
    answer = ask("locate", "plan", "--queries", "queries.txt", "--ngram", 8, "--limit", 1)
    assert ([each["first_step"] for each in answer["queries"]], len(answer["places"])) == ([1, None], 1)


@pytest.mark.slow
def test_a_search_finds_every_match_in_a_large_file():
    tokens = np.ones(2**22 + 70_000, np.uint16)
    tokens[[0, 2**22 - 1, len(tokens) - 3]] = 2
    tokens[2**21 : 2**21 + 70_000] = 3
    plan(sources={"s": write_megatron("big", [[tokens]])}, seq_len=2**16, global_batch_size=1)
    answer = ask(
        "locate",
        "plan",
        "--limit",
        0,
        "--queries",
        write_jsonl("q.jsonl", [{"tokens": [2, 1, 1]}, {"tokens": [3, 3]}]),
    )
    assert [each["matches"] for each in answer["queries"]] == [3, 69_999]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "config", "reason"),
    [
        ({"tokens": []}, {}, "empty"),
        ({"tokens": None}, {"on_error": "skip"}, "bad"),
        ({"tokens": [9]}, {"min_tokens": 2}, "min_tokens"),
        ({"tokens": [9] * 9}, {"too_long": "drop"}, "too_long"),
        ({"tokens": [9] * 9, "loss_mask": [0] * 9}, {}, "no_targets"),
        ({"tokens": [9] * 9, "loss_mask": [0] * 8 + [1]}, {}, "no_targets"),
        ({"tokens": [9, 9]}, {"skip_steps": [[1, 2]]}, "skip_steps"),
        ({"tokens": [9, 9]}, {"stages": [{"steps": 1}]}, "unread"),
        (
            {"tokens": [9, 9]},
            {"stages": [{"epochs": 1, "exclude": [{"file": "a.jsonl", "records": [1]}]}]},
            "exclude",
        ),
        ({"tokens": [9, 9]}, {"mix": {"other": 1}}, "not_mixed"),
    ],
)
def test_locate_says_why_a_record_is_not_trained(record, config, reason):
    mask = {"loss_mask": [1] * 8} if "loss_mask" in record else {}
    sources = {
        "s": write_jsonl("a.jsonl", [{"tokens": [1] * 8, **mask}, record]),
        "other": write_tokens("b.jsonl", [[2] * 8]),
    }
    plan(
        sources=sources, **{"seq_len": 8, "global_batch_size": 1, "shuffle": False, "mix": {"s": 1}, **config}
    )
    answer = ask("locate", "plan", "--file", "a.jsonl", "--record", 1)
    assert (answer["places"], [each["reason"] for each in answer["not_trained"]]) == ([], [reason])


def test_locate_knows_of_holdouts_sampling_and_truncation():
    source = {"files": write_tokens("a.jsonl", numbered([2] * 100)), "repeat": 0.5}
    account = plan(sources={"s": source}, holdout={"val": 0.3}, drop_last=False, **SHAPE)["sources"]["s"]
    reasons = [each["reason"] for each in ask("locate", "plan", "--file", "a.jsonl")["not_trained"]]
    assert {reason: reasons.count(reason) for reason in reasons} == account["dropped_records"]
    plan_texts(["12345678 the tail"], too_long="truncate")
    assert [each["reason"] for each in ask("locate", "plan", "--text", "tail")["not_trained"]] == [
        "truncated"
    ]
    (tail,) = ask("locate", "plan", "--text", "78 the")["not_trained"]
    assert (tail["start"], tail["end"], tail["reason"]) == (8, 12, "truncated")


def test_locate_knows_what_an_earlier_stages_shorter_rows_truncated():
    stages = [{"steps": 1, "seq_len": 4}, {"epochs": 1, "seq_len": 16}]
    plan_texts(["abc", "abc", "1234 tail"], too_long="truncate", stages=stages, mix={"s": 1}, shuffle=False)
    assert [each["reason"] for each in ask("locate", "plan", "--text", "tail")["not_trained"]] == [
        "truncated"
    ]


def test_max_dropped_is_of_what_a_short_run_looks_at():
    config = {"too_long": "truncate", "pack_window": 10, "stages": [{"steps": 2}], **SHAPE}
    with pytest.raises(CheckFailedError, match="loses 0.75 of its tokens"):
        plan_records([[1] * 32] * 300, checks={"max_dropped": 0.05}, **config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--file", "0.jsonl"], "could be several"),
        (["--file", "c/0.jsonl"], "does not read c/0.jsonl"),
        (["--file", "a/0.jsonl", "--record", 24], "no record 24"),
        (["--text", "words"], "Name their tokenizer"),
        (["--queries", "data/a/0.jsonl", "--file", "a/0.jsonl"], "Give --file"),
    ],
)
def test_a_question_that_cannot_be_answered_is_explained(arguments, message):
    plan(sources={"s": {"files": [write_tokens(f"data/{name}/0.jsonl", RECORDS) for name in "ab"]}}, **SHAPE)
    answer = call("locate", "plan", *arguments)
    assert (answer.code, message in answer.err) == (2, True)


def test_diff_finds_the_first_step_that_differs_and_why():
    sources = {"a": write_tokens("a.jsonl", RECORDS), "b": write_tokens("b.jsonl", [[7] * 8])}
    stages = [{"steps": 4, "mix": {"a": 1}}, {"steps": 3, "mix": {"a": 1}}]
    old = plan("old", sources=sources, stages=stages, **SHAPE)
    plan("dealt", sources=sources, stages=stages, mesh={"dp": 2}, **SHAPE)
    assert call("diff", "old", "dealt")[:2] == (0, "The plans have the same 7 steps.\n")

    new = plan("new", sources=sources, stages=[stages[0], {"steps": 3, "mix": {"b": 1}}], **SHAPE)
    answer = ask("diff", "old", "new", code=1)
    assert (answer["first_different_step"], answer["causes"]) == (
        4,
        ["stages[1].mix.a was 1, and is null", "stages[1].mix.b was null, and is 1"],
    )
    changes = {name: new["sources"][name]["planned"] - old["sources"][name]["planned"] for name in "ab"}
    assert {name: own["change"] for name, own in answer["tokens"].items()} == changes

    plan("short", sources=sources, stages=stages[:1], **SHAPE)
    for pair, cause in [(("old", "short"), "stages[1] is gone"), (("short", "old"), "stages[1] is new")]:
        printed = call("diff", *pair)
        assert (
            printed.code,
            "from step 4 on, where one of them ends" in printed.out,
            cause in printed.out,
        ) == (1, True, True)


def test_verify_names_each_damaged_file():
    sources = {
        "a": write_tokens("a.jsonl", RECORDS),
        "b": write_megatron("b", [RECORDS]),
        "c": write_megatron("c", [[[1]]]),
    }
    plan(sources=sources, **SHAPE)
    assert (call("verify", "plan", "--deep").code, call("verify", "nowhere").code) == (0, 2)

    def faults(*flags):
        return [each["message"] for each in ask("verify", "plan", *flags, code=1)["faults"]]

    def flip(path):
        Path(path).write_bytes(Path(path).read_bytes()[:-2] + b"\xff\x7f")

    (payload,) = Path(".planfeed").glob("**/payload.bin")
    hidden = [payload, payload.with_name("offsets.npy"), "b.bin"]
    for path in hidden:
        flip(path)
    assert call("verify", "plan").code == 0
    os.remove("c.bin")
    assert ["c.bin is missing" in message for message in faults()] == [True]
    assert [sum(str(path) in message for message in faults("--deep")) for path in [*hidden, "c.bin"]] == [
        1,
        1,
        1,
        1,
    ]

    flip("plan/samples.npy")
    os.remove("plan/steps.npy")
    assert [
        name in message for name, message in zip(["samples.npy", "steps.npy"], faults(), strict=True)
    ] == [True] * 2
    flip("plan/plan.json")
    assert "plan.json is damaged" in faults()[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_what_remains_without_the_arrays_and_the_data_rebuilds_the_plan(seed):
    data, config = random_run(Random(seed))
    path, _ = next(iter(data.files.values()))[0]
    config["stages"][-1]["exclude"] = [{"file": path, "records": [0]}]
    config["sources"] = {name: source | {"shuffle": True} for name, source in config["sources"].items()}
    plan_leniently(config | {"mesh": {"dp": 2}, "holdout": {"z": 0.03, "a": 0.02}}, "old")
    before = {path.name: path.read_bytes() for path in Path("old").iterdir()}
    for path in [*Path("old").glob("*.npy"), *Path().glob("*.jsonl")]:
        path.unlink()
    shutil.move(".planfeed", "moved")
    assert "give --store" in call("plan", "old", "-o", "new").err
    shutil.move("moved", ".planfeed")
    for output in ("new", "old"):
        assert call("plan", "old", "-o", output).code == 0
        assert {path.name: path.read_bytes() for path in Path(output).iterdir()} == before
    assert call("verify", "new").code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({}, ["--expect", "0" * 16], "and 0000000000000000 was expected"),
        ({"checks": {"max_padding": 0.4}}, [], "the padding is 0.4375"),
        ({"checks": {"max_dropped": 0.18}}, [], "source data loses 0.181818 of its tokens"),
        ({"checks": {"max_imbalance": 1.9}}, [], "the imbalance is 1.9692"),
    ],
)
def test_a_failed_check_exits_1_and_writes_no_plan(change, flags, message):
    config = {"too_long": "truncate", "mesh": {"dp": 2}, **SHAPE}
    fingerprint = plan_records([[1] * 10, [2]], "free", **config)["fingerprint"]
    config["sources"] = {"data": "data.jsonl"}
    answer = call("plan", write_jsonl("run.json", [config | change]), "-o", "plan", *flags)
    assert (answer.code, message in answer.err, Path("plan").exists()) == (1, True, False)
    checks = {"max_padding": 0.44, "max_dropped": 0.19, "max_imbalance": 2}
    assert (
        call(
            "plan",
            write_jsonl("run.json", [config | {"checks": checks}]),
            "-o",
            "plan",
            "--expect",
            fingerprint,
        ).code
        == 0
    )
    assert steps_of() == steps_of("free")


def test_an_export_does_not_replace_a_file_unasked():
    plan_records(RECORDS, **SHAPE)
    Path("out.parquet").write_text("precious")
    assert call("export", "plan", "--to", "parquet", "-o", "out.parquet").code == 2
    assert Path("out.parquet").read_text() == "precious"
    assert call("export", "plan", "--to", "parquet", "-o", "out.parquet", "--force").code == 0
    assert pq.read_table("out.parquet").num_rows == json.loads(Path("plan/plan.json").read_text())["slices"]
