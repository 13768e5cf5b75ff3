"""Shuffles, epochs, and the records that an input gives."""

from collections import Counter

import numpy as np
import pytest
from support import numbered, plan, plan_records, steps_of, tokens_in, write_megatron, write_tokens

from planfeed.formats import PlanfeedError

ONE_A_ROW = {"seq_len": 1, "global_batch_size": 1, "packing": "none"}


def order_of(count, *, epochs=1, source=None, **config):
    """The record numbers in training order, an epoch a line."""
    files = write_megatron("data", [[[1]]] * count)
    plan(
        sources={"data": {"files": files, **(source or {})}},
        stages=[{"epochs": epochs}],
        **ONE_A_ROW | config,
    )
    return np.load("plan/samples.npy")[:, 1].astype(int).reshape(epochs, -1)


def test_one_seeds_second_epoch_is_not_the_next_seeds_first():
    assert (order_of(100, epochs=2, seed=1)[1] != order_of(100, seed=2)[0]).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 5, 63, 64, 65, 100, 4097])
@pytest.mark.parametrize("shuffle", [True, False, {"window": 1}, {"window": 7}, {"window": 200}])
def test_each_epoch_is_a_permutation(count, shuffle):
    for epoch in order_of(count, epochs=3, shuffle=shuffle, pack_window=50):
        assert sorted(epoch) == list(range(count))


@pytest.mark.slow
@pytest.mark.parametrize("pack_window", [1, 65_536])
def test_each_epoch_has_a_new_order(pack_window):
    assert len({tuple(epoch) for epoch in order_of(100, epochs=20, pack_window=pack_window)}) == 20


@pytest.mark.slow
def test_all_orders_of_a_tiny_source_are_about_equally_likely():
    counts = Counter(map(tuple, order_of(4, epochs=1200, pack_window=1)))
    assert len(counts) == 24
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 50  # chi-squared at 0.1%


@pytest.mark.slow
@pytest.mark.parametrize("pack_window", [500, 65_536])  # With 500, shuffling rows cannot hide waves.
def test_sorted_topics_do_not_come_in_waves(pack_window):
    for seed in range(10):
        topics = order_of(100_000, seed=seed, pack_window=pack_window, global_batch_size=100)[0] // 10_000
        counts = np.array([np.bincount(some, minlength=10) for some in topics.reshape(-1, 1000)])
        assert 50 <= counts.min() <= counts.max() <= 150


def test_without_shuffling_records_keep_their_order():
    assert order_of(50, epochs=2, shuffle=False, pack_window=7).tolist() == [list(range(50))] * 2


def test_a_source_may_override_the_shuffle():
    assert order_of(50, shuffle=True, source={"shuffle": False})[0].tolist() == list(range(50))


def test_a_window_shuffle_reads_few_runs_of_records_from_all_over():
    for window in order_of(32_000, shuffle={"window": 3200}, global_batch_size=100)[0].reshape(-1, 3200):
        assert (np.diff(np.sort(window)) > 1).sum() <= 32
        assert np.ptp(window) > 16_000
        assert (np.abs(np.diff(window)) == 1).mean() < 0.01


@pytest.mark.slow
def test_one_long_document_does_not_fill_a_step():
    for seed in range(5):
        plan_records([[2] * 4 * 64, *[[1] * 4] * (6400 - 64)], seq_len=4, global_batch_size=64, seed=seed)
        is_long = np.load("plan/samples.npy")[:, 1] == 0
        assert is_long.sum() == 64
        assert is_long.reshape(-1, 64).sum(axis=1).max() <= 8


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [True, False, {"window": 16}])
@pytest.mark.parametrize(
    ("option", "count"),
    [({"repeat": 2}, 200), ({"repeat": 0.29}, 29), ({"repeat": 2.505}, 250), ({"choose": 130}, 130)],
)
def test_an_input_gives_whole_passes_and_a_new_remainder_each_epoch(option, count, shuffle):
    epochs = order_of(100, epochs=3, source=option, shuffle=shuffle, pack_window=40)
    times = [np.bincount(epoch, minlength=100) for epoch in epochs]
    assert epochs.shape == (3, count)
    assert all(set(each) <= {count // 100, -(-count // 100)} for each in times)
    assert len({tuple(each) for each in times}) == (3 if count % 100 else 1)


def test_repeat_counts_the_records_that_are_left_and_reports_those_not_drawn():
    a, b = write_tokens("a.jsonl", numbered([2] * 10 + [1] * 5 + [0])), write_tokens("b.jsonl", [[99]])
    inputs = [{"files": a, "min_tokens": 2, "repeat": 0.5}, {"files": b, "repeat": 3}]
    account = plan(sources={"s": {"inputs": inputs}}, **ONE_A_ROW | {"seq_len": 2})["sources"]["s"]
    assert Counter(map(len, (row[0] for (row,) in steps_of()))) == {2: 5, 1: 3}
    assert (account["tokens_in"], account["planned"], account["unread"]) == (28, 13, 0)
    assert account["dropped"] == {"min_tokens": 5, "not_drawn": 10}
    assert account["dropped_records"] == {"empty": 1, "min_tokens": 5, "not_drawn": 5}


def test_files_are_numbered_by_source_input_and_sorted_name():
    for number, name in enumerate(["z/1", "a/10", "a/2", "a/B", "a/a"]):
        write_tokens(f"{name}.jsonl", [[number]])
    plan(sources={"z": "z", "a": "a/*.jsonl"}, shuffle=False, **ONE_A_ROW)
    assert np.load("plan/samples.npy")[:, 0].tolist() == tokens_in(steps_of())


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [True, False, {"window": 2**31 - 1}])
def test_the_largest_epochs_are_counted_exactly_and_larger_ones_are_refused(shuffle):
    source = {"files": write_tokens("a.jsonl", [[1, 2], [3, 4], *[[5]] * 996]), "min_tokens": 2}
    config = {"seq_len": 2, "global_batch_size": 8, "stages": {"steps": 9}, "shuffle": shuffle}
    account = plan(sources={"s": source | {"choose": 2**50}}, **config)["sources"]["s"]
    assert (account["tokens_in"], account["dropped"]) == (1000 * 2**49, {"min_tokens": 996 * 2**49})
    assert set(tokens_in(steps_of())) == {1, 2, 3, 4}
    with pytest.raises(PlanfeedError, match="Repeat it less"):
        plan(sources={"s": source | {"choose": 2**57}}, **config)
