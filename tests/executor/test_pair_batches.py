"""Batches of `layout: preference`, packed and in TRL's form."""

import pickle

import pytest
from support import as_lists
from support.commands import ask, call
from support.oracle import planned_steps, rebuild_pairs
from support.preferences import EOS, plan_pairs, text_pairs

from planfeed.executor import Loader
from planfeed.executor.collate.outputs import offered_outputs
from planfeed.formats import PlanfeedError
from planfeed.formats.plan.batch_columns import OUTPUT_NAMES
from planfeed.formats.plan.directory import read_manifest

both_packings = pytest.mark.parametrize("packing", ["best_fit", "none"])
TWO_PAIRS = [
    {"prompt": "p", "chosen": "ab", "rejected": "x"},
    {"prompt": "qr", "chosen": "c", "rejected": "y"},
]
P, Q, R, A, B, C, X, Y = b"pqrabcxy"


def test_a_packed_row_holds_whole_pairs_with_the_chosen_slice_first():
    manifest, _ = plan_pairs(TWO_PAIRS, seq_len=16, global_batch_size=1, shuffle=False, pad_id=0)
    (batch,) = Loader("plan")
    assert list(batch) == ["input_ids", "labels", "position_ids", "slice_id"]
    assert batch["input_ids"].tolist() == [[P, A, B, EOS, P, X, EOS, Q, R, C, EOS, Q, R, Y, EOS, 0]]
    assert batch["slice_id"].tolist() == [[0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, -1]]
    assert (batch.loss_tokens, batch.loss_scale, manifest["targets"]) == (2, 0.5, 9)


def test_unpacked_pairs_come_as_trl_takes_them():
    plan_pairs(TWO_PAIRS, packing="none", seq_len=5, global_batch_size=3, shuffle=False, pad_id=0)
    loader = Loader("plan")
    (batch,) = loader
    empty = [0] * 5
    assert as_lists(batch) == {
        "input_ids": [
            [P, A, B, EOS, 0],
            [Q, R, C, EOS, 0],
            empty,
            [P, X, EOS, 0, 0],
            [Q, R, Y, EOS, 0],
            empty,
        ],
        "attention_mask": [[1, 1, 1, 1, 0], [1, 1, 1, 1, 0], empty, [1, 1, 1, 0, 0], [1, 1, 1, 1, 0], empty],
        "completion_mask": [[0, 1, 1, 1, 0], [0, 0, 1, 1, 0], empty, [0, 1, 1, 0, 0], [0, 0, 1, 1, 0], empty],
    }
    assert (batch.loss_tokens, loader.shape_of(0)) == (2, (6, 5))


@pytest.mark.slow
@both_packings
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {}),
        ({"align": 4}, {"padding_side": "left", "dtype": "int32"}),
        ({"too_long": "truncate", "seq_len": 20}, {"max_open_shards": 1, "io": "read"}),
        ({"mesh": {"dp": 2}}, {"check_tokens": True}),
        ({}, {"cache": "cache"}),
    ],
)
def test_every_output_on_every_rank_is_the_oracles(packing, config, options):
    files = text_pairs(21), text_pairs(14, seed=1)
    manifest, shards = plan_pairs(*files, packing=packing, batch_columns=["margin"], **config)
    stage, pad_id = manifest["stages"][0], manifest["layout"].get("pad_id", 0)
    form = {"align": stage["align"], "left": "padding_side" in options, "packing": packing}
    names = list(rebuild_pairs([[]], shards, 1, pad_id, packing=packing))
    steps = planned_steps("plan")
    for rank in range(3):  # They do not divide a step, so the last has only empty rows.
        place = {"data_rank": rank, "data_parallel_size": 3, "uneven": "pad"}
        loader = Loader("plan", outputs=[*names, "margin"], **place, **options)
        for batch, step in zip(pickle.loads(pickle.dumps(loader)), steps, strict=True):
            rows = [*step, [], []][2 * rank : 2 * rank + 2]
            expected = rebuild_pairs(rows, shards, stage["seq_len"], pad_id, **form)
            assert as_lists(batch) == expected | {"margin": [each / 4 for _, each in expected["record_ids"]]}
            pairs = sum(map(len, step)) // 2
            assert (batch.loss_tokens, batch.loss_scale) == (pairs, 3 / pairs)
    assert offered_outputs(read_manifest("plan")).keys() - {"margin"} <= OUTPUT_NAMES


def test_trim_cuts_unpacked_pairs_to_their_longest_sequence():
    plan_pairs(text_pairs(20), packing="none")
    for trimmed, whole in zip(Loader("plan", trim=True), Loader("plan"), strict=True):
        width = -(-whole["attention_mask"].sum(axis=1).max() // 8) * 8
        assert as_lists(trimmed) == as_lists({name: array[:, :width] for name, array in whole.items()})


def test_flattened_pairs_keep_their_slices():
    plan_pairs(text_pairs(20))
    for flat, whole in zip(Loader("plan", flatten=True), Loader("plan"), strict=True):
        is_token = whole["slice_id"] >= 0
        assert as_lists(flat) == as_lists({name: array[is_token][None] for name, array in whole.items()})


@both_packings
def test_a_trace_of_pairs_is_verified_against_the_plan_and_its_baked_copy(packing):
    plan_pairs(text_pairs(20), packing=packing, batch_columns=["margin"])
    batches = list(map(as_lists, Loader("plan", trace="trace", trim=True)))
    assert call("bake", "plan", "-o", "baked").code == 0
    assert list(map(as_lists, Loader("baked", trim=True))) == batches
    for folder in "plan", "baked":
        assert ask("verify", folder, "--deep", "--trace", "trace")["faults"] == []


@pytest.mark.parametrize(
    ("packing", "options", "message"),
    [
        ("none", {"flatten": True}, "flatten= does not apply to pairs under `packing: none`"),
        (
            "none",
            {"context_split": "zigzag", "context_rank": 0, "context_size": 2},
            "context_split= does not",
        ),
        ("best_fit", {"context_split": "zigzag", "context_rank": 0, "context_size": 2}, "preference pairs"),
    ],
)
def test_forms_that_would_break_up_a_pair_are_refused(packing, options, message):
    plan_pairs(TWO_PAIRS, packing=packing)
    with pytest.raises(PlanfeedError, match=message):
        Loader("plan", **options)
