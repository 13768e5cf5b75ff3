"""The three packings, and records that do not fit."""

import itertools
from random import Random

import pytest
from support import X, as_lists, numbered, plan, plan_records, steps_of, tokens_in, write_jsonl, write_tokens

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

IN_ORDER = {"global_batch_size": 1, "shuffle": False}


def rows():
    return [row for step in steps_of() for row in step]


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_long_documents_are_not_cut_off(packing):
    manifest = plan_records(numbered([4, 2, 3, 1]), seq_len=3, global_batch_size=1, packing=packing)
    assert sorted(tokens_in(rows())) == list(range(1, 11))
    assert manifest["rows"] == 4


@pytest.mark.parametrize(
    ("packing", "expected"),
    [
        ("concat", [[[1, 2, 3], [4]], [[5, 6, 7, 8]], [[9], [10], [11]]]),
        ("best_fit", [[[1, 2, 3], [10]], [[4, 5, 6, 7]], [[8, 9], [11]]]),
        ("none", [[[1, 2, 3]], [[4, 5, 6, 7]], [[8, 9]], [[10]], [[11]]]),
    ],
)
def test_each_packing_lays_out_a_worked_example(packing, expected):
    plan_records(numbered([3, 6, 1, 1]), seq_len=4, packing=packing, **IN_ORDER)
    assert rows() == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_best_fit_fills_rows_as_a_plain_best_fit_decreasing_does(seed):
    random = Random(seed)
    seq_len = random.choice([5, 64, 200, 9000])
    lengths = [random.randint(1, random.choice([seq_len, seq_len // 4])) for _ in range(60)]
    plan_records([[1] * length for length in lengths], seq_len=seq_len, global_batch_size=1, seed=seed)
    loads = []
    for length in sorted(lengths, reverse=True):
        fullest = max((load for load in loads if load + length <= seq_len), default=0)
        if fullest:
            loads.remove(fullest)
        loads.append(fullest + length)
    assert sorted(len(tokens_in(row)) for row in rows()) == sorted(loads)


def test_concat_pads_only_at_the_end_of_an_epoch():
    plan_records(
        numbered([3] * 11), seq_len=5, packing="concat", pack_window=2, stages=[{"epochs": 2}], **IN_ORDER
    )
    assert [len(tokens_in(row)) for row in rows()] == [5, 5, 5, 5, 5, 5, 3] * 2
    assert tokens_in(rows()) == list(range(1, 34)) * 2


def test_concat_pads_before_a_record_that_may_not_be_cut():
    plan_records(numbered([3, 3, 1]), seq_len=4, packing="concat", too_long="truncate", **IN_ORDER)
    assert rows() == [[[1, 2, 3]], [[4, 5, 6], [7]]]


def test_rows_do_not_come_in_order_of_length():
    plan_records([[1] * length for length in range(51, 101)], seq_len=100, global_batch_size=1)
    lengths = [len(row[0]) for row in rows()]
    assert 15 < sum(a < b for a, b in itertools.pairwise(lengths)) < 35


@pytest.mark.parametrize(
    ("too_long", "lengths", "truncated", "dropped"),
    [("split", [10, 3, 2], 0, {}), ("truncate", [10, 2], 3, {}), ("drop", [2], 0, {"too_long": 13})],
)
def test_a_record_longer_than_a_row_is_counted(too_long, lengths, truncated, dropped):
    manifest = plan_records(numbered([13, 2]), seq_len=10, packing="none", too_long=too_long, **IN_ORDER)
    account = manifest["sources"]["data"]
    assert [len(row[0]) for row in rows()] == lengths
    assert (account["truncated"], account["dropped"]) == (truncated, dropped)


def test_too_long_error_names_the_record():
    with pytest.raises(
        PlanfeedError, match=r"data.jsonl, record 1: it needs 13 positions, and seq_len is 10"
    ):
        plan_records(numbered([2, 13]), seq_len=10, too_long="error", **IN_ORDER)


def test_a_masked_record_is_truncated_and_goes_if_no_target_is_left():
    masks = [[0] * 4 + [1] * 6, [0] * 7 + [1] * 3, [1, 0, 0]]
    write_jsonl("data.jsonl", [{"tokens": [5] * len(mask), "loss_mask": mask} for mask in masks])
    account = plan(sources={"s": "data.jsonl"}, seq_len=7, **IN_ORDER)["sources"]["s"]
    (batch,) = Loader("plan")
    assert (batch["labels"].tolist(), batch.loss_tokens) == ([[X, X, X, X, 5, 5, 5]], 3)
    assert (account["truncated"], account["dropped"]) == (3, {"no_targets": 13})


def test_segments_come_from_records_and_not_from_eos():
    plan_records([[5, 2, 6, 2], [5, 6], [7, 2]], seq_len=4, pad_id=2, **IN_ORDER)
    assert [batch["position_ids"].tolist() for batch in Loader("plan")] == [[[0, 1, 2, 3]], [[0, 1, 0, 1]]]


def test_eos_is_a_target_when_it_is_also_the_pad():
    plan_records([[7, 8, 2]], seq_len=5, pad_id=2, **IN_ORDER)
    assert Loader("plan").batch(0)["labels"].tolist() == [[X, 8, 2, X, X]]


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_align_budgets_for_the_gap_after_each_slice(packing):
    plan_records(numbered([7, 1, 4]), seq_len=12, align=4, packing=packing, **IN_ORDER)
    first, second = Loader("plan", outputs=["input_ids", "position_ids", "shift_labels", "cu_seqlens"])
    assert as_lists(first) == {
        "input_ids": [[1, 2, 3, 4, 5, 6, 7, 0, 8, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3]],
        "shift_labels": [[2, 3, 4, 5, 6, 7, X, X, X, X, X, X]],
        "cu_seqlens": [0, 8, 12],
    }
    assert second["input_ids"][0, :5].tolist() == [9, 10, 11, 12, 0]


def test_the_rows_that_do_not_fill_a_step_are_reported():
    account = plan_records(numbered([2] * 7), seq_len=2, global_batch_size=3)["sources"]["data"]
    assert (len(steps_of()), account["rows_cut_off"], account["unread"]) == (2, 1, 2)


def test_evaluation_sees_each_record_once():
    plan_records(numbered([1] * 5), seq_len=2, global_batch_size=2, packing="none", drop_last=False)
    assert sorted(rows()) == [[], [[1]], [[2]], [[3]], [[4]], [[5]]]


def test_all_ranks_get_the_same_number_of_batches():
    files = [write_tokens(f"{count}.jsonl", [[count]] * count) for count in (3, 5, 9)]
    for drop_last, count in [(True, 4), (False, 5)]:
        plan(sources={"s": {"files": files}}, seq_len=1, global_batch_size=4, drop_last=drop_last)
        assert [len(list(Loader("plan", data_rank=rank, data_parallel_size=4))) for rank in range(4)] == [
            count
        ] * 4


@pytest.mark.parametrize("stage", [{"epochs": 1}, {"tokens": 7}])
def test_a_stage_of_no_steps_gives_the_rows_found_and_needed(stage):
    with pytest.raises(PlanfeedError, match="no steps: it has 3 rows of 2 tokens, and a step needs 8 rows"):
        plan_records(numbered([2] * 3), seq_len=2, global_batch_size=8, stages=[stage])


def test_a_source_with_nothing_usable_is_an_error_and_not_a_hang():
    with pytest.raises(PlanfeedError, match=r"sources.data: an epoch has no rows.*\(empty, too_long\)"):
        plan_records([[], [1, 2, 3]], seq_len=2, too_long="drop", stages=[{"steps": 1}], **IN_ORDER)
