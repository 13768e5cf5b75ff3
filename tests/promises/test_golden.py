"""The order, pinned. A new value here reorders users' data: it needs a new `order_version`."""

import hashlib
from functools import partial
from pathlib import Path
from random import Random

import pytest
from support import write_jsonl, write_megatron
from support.random_runs import (
    plan_leniently,
    random_changing_run,
    random_run,
    random_selective_run,
    random_single_record_run,
)
from support.sequence_runs import write_conversations, write_pairs

from planfeed.planner import build_plan

LENGTHS = [1 + n * n * 7 % 53 for n in range(300)]
STAGES = [
    {"steps": 9, "mix": {"web": 0.7, "chat": 0.2, "pile": 0.1}},
    {
        "tokens": 5000,
        "mix": {"web": 1, "chat": 1},
        "seq_len": 48,
        "packing": "concat",
        "batching": "per_source",
    },
    {"epochs": 2, "mix": {"chat": 1, "pile": 3}, "mix_by": "rows", "drop_last": False, "align": 4},
]
MIX = {"web": 2, "chat": 1, "pile": 1}
EXCLUDING = [
    {"steps": 4, "mix": MIX, "exclude": [{"file": "web.jsonl", "records": list(range(0, 300, 7))}]},
    {"steps": 30, "mix": {"web": 1, "pile": 1}, "exclude": [{"file": "pile.idx", "records": [1, 2, 69]}]},
    {"epochs": 1, "mix": {"web": 1}, "exclude": ["chat.jsonl"], "stop_after": 9},
]
RAMP = {"start": 4, "end": 16, "increment": 4, "every_steps": 3}
TWO_STAGES = [{"steps": 5, "mix": MIX}, {"tokens": 9000, "mix": {"web": 1, "pile": 5}}]
MIX_RAMP = [
    {"steps": 90, "stop_after": 70, "mix": {"web": 5, "chat": 1}, "ramp_to": {"web": 1, "pile": 2}},
    {"tokens": 9000, "mix": MIX, "ramp_to": {"chat": 1}, "global_batch_size": RAMP},
]
GROWING = [
    {"steps": 3, "mix": MIX, "seq_len": 16},
    {"steps": 2, "mix": {"web": 7, "chat": 1, "pile": 2}, "seq_len": 16},
    {"steps": 12, "mix": {"web": 1, "chat": 3, "pile": 1}, "seq_len": 64},
]

# The changes to the config, the fingerprint, and a digest of samples.npy.
GOLDEN = {
    "best_fit": ({}, "3cbf71eacc0ca750", "5435e15ceebc1a61"),
    "concat": ({"packing": "concat", "pack_window": 50}, "e6c3e2c90a87ed0b", "2fcdca2828996089"),
    "none": ({"packing": "none", "seed": 2**63}, "a63c46d9df9dd544", "f056fe7c27fd3f37"),
    "in order": ({"shuffle": False}, "ef2d2bb8b943a93d", "e0410c260ea624cd"),
    "window": ({"shuffle": {"window": 70}}, "eb61e34006472d74", "0703b6ebcd85b7bd"),
    "balanced": ({"mesh": {"dp": 4}, "micro_batch_size": 2}, "3cbf71eacc0ca750", "ef8157f387d41c32"),
    "stages": (
        {"stages": STAGES, "skip_steps": [[3, 5]], "holdout": {"val": 0.1}},
        "7020a32ff99a1572",
        "380319d2f498e0ca",
    ),
    "exclude": ({"stages": EXCLUDING}, "ec3c2ba933b255d8", "460ceed296a255e6"),
    "repeat": (
        {"web": {"repeat": 0.4}, "pile": {"repeat": 3}, "stages": {"epochs": 2}},
        "8afcff456e849f5a",
        "5a582eeaaea8f201",
    ),
    "choose": (
        {"web": {"choose": 77}, "pile": {"choose": 150}, "stages": {"epochs": 2}},
        "4a9f9ed09513c0d8",
        "3b8aa3f1be0d1bab",
    ),
    "too long": (
        {"web": {"too_long": "drop", "min_tokens": 9}, "pile": {"too_long": "truncate"}},
        "27e50ef81c717607",
        "d858aac2b85254c4",
    ),
    "holdout": ({"holdout": {"val": 0.1, "test": 0.2}}, "dad172fe44a8c6e5", "16e104381e30a2cc"),
    "evaluation": (
        {"holdout": {"val": 0.1, "test": 0.2}, "part": "test"},
        "df5802f24f646096",
        "9c16c56777813011",
    ),
    "skip_steps": (
        {"stages": TWO_STAGES, "skip_steps": [[0, 1], [4, 7]]},
        "9cf477fbfd612a14",
        "8c49cd8ade0faec8",
    ),
    "ramp_to": ({"stages": MIX_RAMP}, "c6313046f6a8c3f6", "61e247f382703663"),
    "ramp_to, version 2": ({"stages": MIX_RAMP, "order_version": 2}, "30c39590fe05743d", "83d7396428bbf8a1"),
    "growing": ({"stages": GROWING, "pile": {"too_long": "drop"}}, "ee751e0e18a7f0dd", "576e0a0762ec2a9c"),
    "growing, version 2": (
        {"stages": GROWING, "pile": {"too_long": "drop"}, "order_version": 2},
        "60bb983e34c54826",
        "b9bed187e9108a59",
    ),
    "batch ramp": (
        {"stages": TWO_STAGES, "global_batch_size": RAMP, "mesh": {"dp": 2}},
        "fea90c5dd69f77d2",
        "1b468963c080e880",
    ),
    "grouped": ({"balance": {"group": 4}, "drop_last": False}, "227fd4678ee41dcb", "105595efd6ac7489"),
    "grouped, by hidden size": (
        {"balance": {"group": 8, "hidden_size": 4}, "mesh": {"dp": 4}},
        "617a5778c0ba15c0",
        "7c8fb31ce12b1326",
    ),
    "grouped stages": (
        {"stages": EXCLUDING, "balance": {"group": 4}, "global_batch_size": RAMP, "skip_steps": [[3, 5]]},
        "5d4062d0ab99aa3c",
        "3ae89b345681e1a3",
    ),
}
FIELDS = [{"name": "prompt", "dtype": "i32", "length": 9}, {"name": "score", "dtype": "f32"}]
PAIRS = {"layout": "encoder_decoder", "seq_len": 24, "eos": 1}
GOLDEN_LAYOUTS = {
    "fields": ({"fields": FIELDS}, "354340c882dba136", "1c700611b167ffd3"),
    "fields, held out": (
        {"fields": FIELDS, "holdout": {"val": 0.25}, "drop_last": False},
        "3fbd550b763aad15",
        "d0987f8581bfafab",
    ),
    "encoder-decoder": (PAIRS, "499468395cd2e635", "735994e2841438ad"),
    "encoder-decoder, balanced": (
        PAIRS | {"mesh": {"dp": 4}, "too_long": "drop"},
        "f5395b2e7210d555",
        "2b53db9992dbbf47",
    ),
}
GROWING_ONE = [
    {"steps": 2, "mix": {"a": 1}, "seq_len": 48},
    {"epochs": 2, "mix": {"a": 1}, "seq_len": 128, "align": 4, "order_version": 2},
]
GOLDEN_SEQUENCES = {
    "pairs": ({}, "551a82dde2248a31", "58cebcb3a4d245ee"),
    "pairs, truncated": (
        {"too_long": "truncate", "align": 4, "mesh": {"dp": 2}},
        "227d4091e9f66019",
        "4e8c82ce3fe5342c",
    ),
    "pairs, unpacked": ({"too_long": "truncate", "packing": "none"}, "830a2d8993a5f2da", "0d5d15d0d76a1a0b"),
    "pairs, growing": ({"stages": GROWING_ONE}, "2366013763c2c570", "8cb63bf56c03dc74"),
    "turns": ({}, "34d6fcb0f2ef0b0a", "774742cf2f45bc30"),
    "turns, concat": (
        {"packing": "concat", "too_long": "split", "pack_window": 9},
        "deefee4a8995fe72",
        "b89724632a46214c",
    ),
    "turns, growing": ({"stages": GROWING_ONE, "too_long": "drop"}, "a0c711b012661cd8", "9894800a4ce9b352"),
}
# One digest of the fingerprints and samples of ten random runs of each kind.
GOLDEN_RANDOM = {
    "plain": (random_run, "1e7116cb91d3747a"),
    "changing": (random_changing_run, "206210dd3de3d031"),
    "selective": (random_selective_run, "50f2bb73cf567c9d"),
    "fields": (partial(random_single_record_run, layout="fields"), "4a21340f3235761d"),
    "encoder-decoder": (partial(random_single_record_run, layout="encoder_decoder"), "3f2962567c8e7ba1"),
}


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def order_of(config, holdout=None):
    manifest = build_plan(config, "plan", holdout=holdout)
    return manifest.fingerprint, digest(Path("plan/samples.npy").read_bytes())


@pytest.mark.parametrize("name", GOLDEN)
def test_the_order_is_the_same_in_every_release(name):
    change, *expected = GOLDEN[name]
    chat = [
        {"tokens": [70_000] * size, "loss_mask": [i % 5 > 1 for i in range(size)]} for size in LENGTHS[:90]
    ]
    sources = {
        "web": {"files": write_jsonl("web.jsonl", [{"text": "wörd " * (size // 3)} for size in LENGTHS])},
        "chat": {"files": write_jsonl("chat.jsonl", chat), "repeat": 1.5},
        "pile": {"files": write_megatron("pile", [[[n] * size] for n, size in enumerate(LENGTHS[:70])])},
    }
    config = {"tokenizer": "bytes", "seq_len": 32, "global_batch_size": 16, **change}
    config["sources"] = {name: source | config.pop(name, {}) for name, source in sources.items()}
    part = config.pop("part", None)
    assert list(order_of(config, part)) == expected


@pytest.mark.parametrize("name", GOLDEN_LAYOUTS)
def test_the_order_of_other_layouts_is_the_same_in_every_release(name):
    change, *expected = GOLDEN_LAYOUTS[name]
    records = [
        {
            "prompt": [n + 2] * size,
            "score": n / 8,
            "turns": [{"input_ids": [n + 2] * size, "labels": [7] * LENGTHS[-n]}],
        }
        for n, size in enumerate(LENGTHS)
    ]
    columns = {} if "fields" in change else {"turns": "turns"}
    sources = {
        "a": {"files": write_jsonl("a.jsonl", records[:200]), **columns},
        "b": {"files": write_jsonl("b.jsonl", records[200:]), "repeat": 1.5, **columns},
    }
    assert list(order_of({"sources": sources, "global_batch_size": 16, **change})) == expected


@pytest.mark.parametrize("name", GOLDEN_SEQUENCES)
def test_the_order_of_records_with_several_sequences_is_the_same_in_every_release(name):
    change, *expected = GOLDEN_SEQUENCES[name]
    sizes = [LENGTHS[n : n + 3] for n in range(40)]
    if name.startswith("pairs"):
        config, _ = write_pairs("a.jsonl", [[1 + prompt // 4, *answers] for prompt, *answers in sizes])
    else:
        config, _ = write_conversations(
            "a.jsonl", [[(n, 2) for n in turns[turns[0] % 3 :]] for turns in sizes]
        )
    assert list(order_of(config | {"seq_len": 56, "global_batch_size": 4} | change)) == expected


@pytest.mark.parametrize("name", GOLDEN_RANDOM)
def test_the_order_of_random_runs_is_the_same_in_every_release(name):
    make_run, expected = GOLDEN_RANDOM[name]
    found = b""
    for seed in range(10):
        _, config = make_run(Random(seed))
        manifest = plan_leniently(config | {"store": f"store-{seed}"})
        found += manifest["fingerprint"].encode() + Path("plan/samples.npy").read_bytes()
    assert digest(found) == expected
