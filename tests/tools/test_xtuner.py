"""To XTuner's preset packs, and from them."""

import json
import pickle
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support import numbered, plan, steps_of, write_jsonl, write_tokens
from support.commands import ask, call
from support.random_runs import plan_leniently, random_run

IMPORT = ["import", "xtuner", "packs", "--order", "packs/order.npy", "--config", "run.json", "-o", "plan"]


def write_packs(packs, order, **config):
    """A slice is (sample, first token, last token), or all six columns."""
    rows = [row if len(row) == 6 else (0, row[0], -1, -1, *row[1:]) for pack in packs for row in pack]
    write_jsonl("packs/paths.json", [["a.jsonl"]])
    np.save("packs/boundaries.npy", np.cumsum([0, *map(len, packs)]))
    np.save("packs/samples.npy", np.array(rows))
    np.save("packs/order.npy", np.array(order, np.uint8))
    write_jsonl("run.json", [{"sources": {"s": "a.jsonl"}, "seq_len": 4, "global_batch_size": 1, **config}])


@pytest.fixture(autouse=True)
def data():
    write_tokens("a.jsonl", numbered([4] * 6, first=0))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_export_and_import_give_the_same_steps_and_each_rank_the_same_rows(seed):
    _, config = random_run(Random(seed))
    shape = {"seq_len": 8, "global_batch_size": 8, "align": 1}
    stages = [stage | shape | {"drop_last": True} for stage in config["stages"]]
    exported = plan_leniently(config | {"mesh": {"dp": 2}, "stages": stages}, "first")
    config["mesh"] = {"dp": 2}
    assert call("export", "first", "--to", "xtuner", "-o", "packs").code == 0
    write_jsonl("run.json", [{key: config[key] for key in ("sources", "mesh", "pad_id")} | shape])
    assert ask(*IMPORT, "--short", "pad")["fingerprint"] == exported["fingerprint"]
    assert call("verify", "plan", "--deep").code == 0

    boundaries, samples, order = (np.load(f"packs/{name}.npy") for name in ("boundaries", "samples", "order"))
    assert (samples.dtype, samples.shape[1], len(json.loads(Path("packs/paths.json").read_text()))) == (
        np.int64,
        6,
        exported["shards"],
    )
    for rank in range(2):
        assert steps_of(rank=rank) == steps_of("first", rank=rank)
        theirs = [(samples[boundaries[n] : boundaries[n + 1], 4:] @ [-1, 1]).tolist() for n in order[rank::2]]
        assert theirs == [list(map(len, row)) for step in steps_of(rank=rank) for row in step]


def test_an_order_may_repeat_and_omit_and_is_truncated_to_whole_steps():
    write_packs(
        [[(n, 0, 4)] for n in range(6)], [5, 3, 0, 1, 3, 2, 2, 0, 4, 3], global_batch_size=4, mesh={"dp": 2}
    )
    manifest = ask(*IMPORT)
    firsts = [[row[0][0] // 4 for step in steps_of(rank=rank) for row in step] for rank in range(2)]
    assert firsts == [[5, 0, 3, 2], [3, 1, 2, 0]]
    assert manifest["imported"] == {"packs": 6, "omitted": 1, "repeats": 3, "cut_off": 2}
    assert [manifest["sources"]["s"][key] for key in ("tokens_in", "planned", "unread")] == [36, 32, 4]
    assert "imported: 6 packs, 1 omitted, 3 repeats, 2 cut off" in call("info", "plan").out
    assert [each["reason"] for each in ask("locate", "plan", "--file", "a.jsonl")["not_trained"]] == [
        "omitted"
    ]


def test_short_and_long_packs_are_errors_unless_allowed():
    write_packs([[(0, 1, 3)], [(1, 0, 3), (2, 0, 3), (3, 0, 1)]], [0, 1])
    assert "Pack 0 has 2 tokens, and seq_len is 4. Pass --short pad" in call(*IMPORT).err
    assert (
        "Pack 1 has 7 tokens, and seq_len is 4. Pass --long truncate" in call(*IMPORT, "--short", "pad").err
    )
    account = ask(*IMPORT, "--short", "pad", "--long", "truncate")["sources"]["s"]
    assert (account["truncated"], account["truncated_records"]) == (3, 2)
    assert steps_of() == [[[[1, 2]]], [[[4, 5, 6], [8]]]]


@pytest.mark.parametrize("samples", [[0, 1, 2], [0, 0, 1]], ids=["by chunk", "by line"])
def test_character_ranges_are_tokenized_alone(samples):
    write_jsonl("a.jsonl", [{"text": "héllo"}, {"text": "hi"}])
    packs = [
        [(0, sample, *characters, 0, 3)]
        for sample, characters in zip(samples, [(0, 2), (2, 5), (0, 2)], strict=True)
    ]
    write_packs(packs, [2, 1, 0], tokenizer="bytes", bos=300)
    assert call(*IMPORT).code == 0
    assert [step[0][0] for step in steps_of()] == [[300, *b"hi", 256], [*b"llo", 256], [300, *"hé".encode()]]
    assert [each["step"] for each in ask("locate", "plan", "--file", "a.jsonl", "--record", 0)["places"]] == [
        1,
        2,
    ]


def test_chunks_whose_lines_cannot_be_told_are_not_guessed():
    write_jsonl("a.jsonl", [{"text": "first"}, {"text": "second"}])
    write_packs([[(0, 1, 1, 5, 0, 4)]], [0], tokenizer="bytes")
    assert "--sample-index line" in call(*IMPORT).err
    assert call(*IMPORT, "--sample-index", "line").code == 0
    assert steps_of() == [[[[*b"econ"]]]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"preprocess": "shout:upper"}, "neither `preprocess`"),
        ({"stages": {"epochs": 1, "stop_after": 1}}, "The order file decides the steps"),
        ({"holdout": {"valid": 0.5}}, "The order file decides the steps"),
        ({"balance": {"group": 1}}, "balance.group: the order file decides the steps"),
    ],
)
def test_a_key_that_the_import_would_not_follow_is_refused(config, message):
    write_jsonl("a.jsonl", [{"text": "abcd"}])
    Path("shout.py").write_text("def upper(record):\n    return {'text': record['text'].upper()}\n")
    write_packs([[(0, 0, 0, 4, 0, 4)]], [0, 0], tokenizer="bytes", eos=False, **config)
    answer = call(*IMPORT)
    assert (answer.code, message in answer.err) == (2, True)


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("order.npy", np.array([Trap()]), "Pickles are never loaded"),
        ("order.npy", pickle.dumps([0]), "Pickles are never loaded"),
        ("order.npy", np.array([0.0]), "must hold integers"),
        ("order.npy", np.array([0, 2]), "entry 1: there is no pack 2"),
        ("order.npy", np.array([], int), "0 packs, and a step needs 1"),
        ("boundaries.npy", np.array([0, 3, 2]), "must rise from 0 to 2"),
        ("samples.npy", np.zeros((2, 4), int), "must hold integers of [n, 6]"),
        ("samples.npy", [1, 0, -1, -1, 0, 4], "row 1 [1, 0, -1, -1, 0, 4]: paths.json has 1 paths"),
        ("samples.npy", [0, 6, -1, -1, 0, 4], "a.jsonl has 6 records"),
        ("samples.npy", [0, 0, -1, -1, 1, 5], "a.jsonl has 4 tokens in that record"),
        ("samples.npy", [0, 0, -1, -1, 4, 4], "tokens must have"),
        ("samples.npy", [0, 0, -1, 3, 0, 4], "characters must be"),
        ("samples.npy", [0, 0, 0, 3, 0, 4], "some of its samples have character ranges"),
        ("paths.json", b'["b.jsonl"]', "no source reads b.jsonl"),
        ("paths.json", b"{}", "a list of paths"),
    ],
)
def test_wrong_packs_are_refused_even_where_the_order_does_not_use_them(name, content, message):
    write_packs([[(0, 0, 4)], [(1, 0, 4)]], [0])
    if isinstance(content, bytes):
        Path("packs", name).write_bytes(content)
    else:
        np.save(f"packs/{name}", [[0, 0, -1, -1, 0, 4], content] if isinstance(content, list) else content)
    answer = call(*IMPORT)
    assert (answer.code, Path("plan").exists(), Path("unpickled").exists()) == (2, False, False)
    assert message in answer.err


def export_of(records, source=None, file="docs.jsonl", **config):
    """The result of exporting a plan of these records, in rows of 8 bytes."""
    sources = {"s": {"files": write_jsonl(file, records), **(source or {})}}
    shape = {
        "tokenizer": "bytes",
        "seq_len": 8,
        "global_batch_size": 1,
        "packing": "concat",
        "shuffle": False,
    }
    plan(sources=sources, **shape | config)
    return call("export", "plan", "--to", "xtuner", "-o", "packs", "--force")


def test_an_export_that_stock_xtuner_reads_has_no_warning():
    answer = export_of([{"content": "a" * 11}] * 4)
    assert (answer.code, "Warning" in answer.err) == (0, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ({"records": [{"content": "abc"}] * 3, "packing": "none"}, "3 packs are not full"),
        ({"records": [{"text": "a" * 7}]}, "docs.jsonl: XTuner's pre-training function reads the column"),
        ({"records": [{"content": "a" * 8}], "eos": False}, "add_bos_token=False, add_eos_token=False"),
        ({"records": [{"tokens": [1] * 8}]}, "no stock function that reads token ids"),
        ({"records": [{"prompt": "abc", "response": "defg"}]}, "template of its own"),
        ({"records": [{"content": "a" * 7}], "file": "docs.ndjson"}, "only local, uncompressed .jsonl"),
        ({"records": [{"content": "a" + "b" * 7}], "source": {"strip_tokens": [97]}}, "nor `strip_tokens`"),
    ],
)
def test_an_export_warns_of_what_stock_xtuner_would_refuse_or_read_otherwise(arguments, warning):
    answer = export_of(**arguments)
    assert (answer.code, answer.err.count("Warning"), warning in answer.err) == (0, 1, True)


def test_an_export_counts_the_tails_of_records_that_follow_another_slice():
    answer = export_of([{"content": "a" * 9}, {"content": "b" * 5}] * 8, packing="best_fit", shuffle=True)
    tail = [ord("a"), 256]
    late = sum(row[1:].count(tail) for step in steps_of() for row in step)
    assert late
    assert f"Warning: {late} slices go on with a record" in answer.err


def test_an_export_warns_of_blank_lines():
    Path("docs.jsonl").write_text('{"content": "abc"}\n\n{"content": "def"}\n')
    plan(sources={"s": "docs.jsonl"}, tokenizer="bytes", seq_len=8, global_batch_size=1)
    assert "counts blank lines" in call("export", "plan", "--to", "xtuner", "-o", "packs").err


def test_a_plan_with_an_empty_row_is_not_exported():
    answer = export_of([{"content": "a" * 7}], global_batch_size=2, drop_last=False)
    assert (answer.code, "1 empty rows" in answer.err, Path("packs").exists()) == (2, True, False)
