"""Shares, stages, ramps and rounds."""

from fractions import Fraction
from random import Random

import numpy as np
import pytest
from support import numbered, plan, plan_records, steps_of, tokens_in, write_tokens
from support.oracle import planned_steps

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

ROWS = {"seq_len": 1, "global_batch_size": 1, "shuffle": False}


def counting(**counts):
    """Sources of one-token records: the first counts from 1000, the second from 2000."""
    return {
        name: write_tokens(f"{name}.jsonl", numbered([1] * count, 1000 * number))
        for number, (name, count) in enumerate(counts.items(), 1)
    }


def served(sources):
    """The tokens of each one-file source after each step, as `[steps, sources]`."""
    samples, boundaries = np.load("plan/samples.npy").astype(int), np.load("plan/boundaries.npy")
    firsts = boundaries[np.load("plan/steps.npy")[:, 0]]
    table = np.zeros((len(firsts), sources), int)
    steps = np.searchsorted(firsts, np.arange(len(samples)), side="right") - 1
    np.add.at(table, (steps, samples[:, 0]), samples[:, 3] - samples[:, 2])
    return table.cumsum(axis=0)


def worst_miss(tokens, weights):
    return np.abs(tokens - tokens.sum(axis=1, keepdims=True) * np.array(weights) / sum(weights)).max()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_the_mixer_equals_a_plain_fair_queue(seed):
    random = Random(seed)
    lengths = {name: [random.randint(1, 8) for _ in range(9)] for name in random.sample("abcdef", 5)}
    mix = {name: random.choice([0.1, 0.3, 1, 1, 2]) for name in lengths}
    sources = {name: write_tokens(f"{name}.jsonl", numbered(own)) for name, own in lengths.items()}
    plan(sources=sources, stages=[{"steps": 200, "mix": mix}], **ROWS | {"seq_len": 8, "packing": "none"})

    shares = {
        name: Fraction(str(mix[name])) / sum(Fraction(str(each)) for each in mix.values()) for name in mix
    }
    had, rows = dict.fromkeys(mix, 0), dict.fromkeys(mix, 0)
    for (((shard, *_),),) in planned_steps("plan"):
        ready = [name for name in mix if had[name] <= shares[name] * sum(had.values())]
        _, name = min(((had[name] + lengths[name][rows[name] % 9]) / shares[name], name) for name in ready)
        assert list(sources)[shard] == name
        had[name] += lengths[name][rows[name] % 9]
        rows[name] += 1


def test_shares_are_of_tokens_unless_rows_are_asked_for():
    sources = {
        "short": write_tokens("a.jsonl", [[1] * 400] * 7),
        "long": write_tokens("b.jsonl", [[2] * 4000] * 7),
    }
    config = {"sources": sources, "seq_len": 4096, "global_batch_size": 2, "packing": "none"}
    plan(stages=[{"steps": 300, "mix": {"short": 1, "long": 1}}], **config)
    assert worst_miss(served(2), [1, 1]) <= 2 * 4096
    plan(stages=[{"steps": 300, "mix": {"short": 1, "long": 1}, "mix_by": "rows"}], **config)
    assert served(2)[-1].tolist() == [400 * 300, 4000 * 300]


@pytest.mark.slow
def test_a_thousand_sources_keep_their_shares_at_every_step():
    random = Random(0)
    files = [write_tokens(f"{n}.jsonl", [[1] * random.randint(1, 16) for _ in range(200)]) for n in range(5)]
    weights = [random.randint(1, 9) for _ in range(999)]
    mix = {f"s{number}": weight for number, weight in enumerate([*weights, sum(weights)])}
    sources = {name: random.choice(files) for name in mix}
    plan(
        sources=sources,
        stages=[{"steps": 2000, "mix": mix}],
        seq_len=16,
        global_batch_size=16,
        packing="none",
    )
    assert worst_miss(served(1000), list(mix.values())) <= 2 * 16


@pytest.mark.slow
def test_a_tiny_weight_neither_vanishes_nor_fails():
    config = {"sources": counting(big=20_000, tiny=5), "seq_len": 1}
    manifest = plan(
        stages=[{"steps": 1000, "mix": {"big": 0.9999, "tiny": 0.0001}}], global_batch_size=1000, **config
    )
    assert abs(manifest["sources"]["tiny"]["rows"] - 100) <= 2
    manifest = plan(
        stages=[{"steps": 100, "mix": {"big": 1, "tiny": 0.000001}}], global_batch_size=1, **config
    )
    assert manifest["rows"] == 100


def test_weights_of_many_digits_keep_their_shares():
    mix = {"a": 1 / 3, "b": 2 / 7, "c": 1.2345678901234567e-13}
    plan(sources=counting(a=500, b=500, c=5), stages=[{"steps": 3000, "mix": mix}], **ROWS)
    assert worst_miss(served(3), list(mix.values())) <= 2


def test_without_a_mix_sources_are_mixed_by_size():
    plan(sources=counting(a=30, b=10), **ROWS)
    assert worst_miss(served(2), [3, 1]) <= 2
    assert len(set(tokens_in(steps_of()))) == 40


def test_a_source_of_weight_zero_is_left_unread():
    manifest = plan(sources=counting(a=4, b=3), stages=[{"epochs": 1, "mix": {"a": 1, "b": 0}}], **ROWS)
    assert tokens_in(steps_of()) == [1000, 1001, 1002, 1003]
    assert (manifest["sources"]["b"]["unread"], manifest["sources"]["b"]["epochs"]) == (3, 0)


def test_max_epochs_fails_in_planning_and_not_a_row_sooner():
    sources = counting(small=5, big=100)
    config = {"sources": sources | {"small": {"files": sources["small"], "max_epochs": 2}}, **ROWS}
    assert (
        plan(stages=[{"steps": 21, "mix": {"small": 1, "big": 1}}], **config)["sources"]["small"]["epochs"]
        == 2
    )
    with pytest.raises(
        PlanfeedError, match="sources.small: it passes its max_epochs of 2 at step 21 of stage"
    ):
        plan(stages=[{"steps": 22, "mix": {"small": 1, "big": 1}}], **config)


def test_new_weights_go_on_with_new_data():
    stages = [{"steps": 100, "mix": {"a": 1, "b": 1}}, {"steps": 30, "mix": {"a": 1, "b": 1, "c": 1}}]
    plan(sources=counting(a=99, b=99), stages=stages[:1], **ROWS)
    before = tokens_in(steps_of())
    plan(sources=counting(a=99, b=99, c=99), stages=stages, **ROWS)
    assert tokens_in(steps_of())[:103] == [*before, 1050, 2050, 3000]


def test_the_count_runs_on_while_the_mix_is_the_same():
    config = {"sources": counting(a=99, b=99, c=99), **ROWS}
    whole = plan(stages=[{"steps": 40, "mix": {"a": 7, "b": 2, "c": 1}}], **config)
    parts = [{"steps": 2, "mix": {"a": 0.7, "b": 0.2, "c": 0.1}} for _ in range(20)]
    assert plan(stages=parts, **config)["fingerprint"] == whole["fingerprint"]


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_longer_rows_repeat_no_data(packing):
    records, first = numbered([3, 5, 11, 2, 20] * 20), {"steps": 10, "seq_len": 8}
    config = {
        "mix": {"data": 1},
        "global_batch_size": 2,
        "packing": packing,
        "pack_window": 30,
        "drop_last": False,
    }
    plan_records(records, stages=[first], **config)
    before = steps_of()
    plan_records(records, stages=[first, {"epochs": 1, "seq_len": 16}], **config)
    assert steps_of()[:10] == before
    assert sorted(tokens_in(steps_of())) == tokens_in(records)


def test_in_a_round_a_source_drops_out_and_the_rest_go_on():
    plan(sources=counting(a=2, b=4), stages=[{"epochs": 2, "mix": {"a": 1, "b": 1}}], **ROWS)
    assert tokens_in(steps_of()) == [1000, 2000, 1001, 2001, 2002, 2003] * 2


def test_a_round_that_is_stopped_is_finished_by_the_next():
    stage = {"epochs": 1, "mix": {"a": 1, "b": 1}}
    plan(sources=counting(a=2, b=5), stages=[stage | {"stop_after": 5}, stage], **ROWS)
    assert tokens_in(steps_of()) == [1000, 2000, 1001, 2001, 2002, *(1000, 2003, 1001, 2004)]


def test_rows_cut_off_lead_the_next_stage_and_are_not_an_epoch_of_their_own():
    stage = {"epochs": 1, "mix": {"a": 1}}
    manifest = plan(sources=counting(a=5), stages=[stage, stage], **ROWS | {"global_batch_size": 3})
    assert [token - 1000 for token in tokens_in(steps_of())] == [0, 1, 2, 3, 4, 0, 1, 2, 3]
    assert [each["steps"] for each in manifest["stages"]] == [1, 2]
    assert manifest["sources"]["a"]["rows_cut_off"] == 1


@pytest.mark.parametrize(("seq_len", "left"), [(2, 6), (4, 3), (8, 1), (16, 0)])
def test_rows_cut_off_are_counted_as_a_later_stage_packed_them(seq_len, left):
    """Of 15 rows of 2 tokens, a step takes 8. The next stage takes one row of the other 14 tokens."""
    stages = [{"epochs": 1, "seq_len": 2, "global_batch_size": 8}, {"steps": 1, "seq_len": seq_len}]
    manifest = plan(sources=counting(a=30), stages=stages, mix={"a": 1}, **ROWS)
    assert manifest["sources"]["a"]["rows_cut_off"] == left


def test_a_stage_too_short_for_a_ramp_is_told_the_size_that_the_ramp_has_reached():
    ramp = {"start": 2, "end": 6, "increment": 4, "every_steps": 1}
    config = {"sources": counting(a=9), "mix": {"a": 1}, **ROWS, "global_batch_size": ramp}
    with pytest.raises(PlanfeedError, match="it has 5 rows of 1 tokens, and a step needs 6 rows"):
        plan(stages=[{"steps": 1}, {"tokens": 5}], **config)


def test_tokens_are_rounded_down_to_whole_steps():
    assert (
        plan_records([[1] * 9], seq_len=4, global_batch_size=2, stages=[{"tokens": "0.039k"}])["steps"] == 4
    )


@pytest.mark.parametrize(
    ("length", "sizes"),
    [
        ({"steps": 8}, [2, 2, 2, 4, 4, 4, 6, 6]),
        ({"steps": 2}, [2, 2]),
        ({"tokens": 17}, [2, 2, 2, 4, 4]),
        ({"epochs": 1}, [2, 2, 2, 4, 4, 4, 6, 6, 6, 6]),
    ],
)
def test_a_ramp_grows_the_batch(length, sizes):
    ramp = {"start": 2, "end": 6, "increment": 2, "every_steps": 3}
    plan(sources=counting(a=45), stages=[length], **ROWS | {"global_batch_size": ramp})
    assert list(map(len, steps_of())) == sizes
    assert tokens_in(steps_of()) == list(range(1000, 1000 + sum(sizes)))


def test_a_ramp_runs_on_through_the_stages_that_have_it():
    ramp = {"start": 2, "end": 6, "increment": 2, "every_steps": 2}
    stages = [{"steps": 3}, {"tokens": 16}, {"steps": 1, "global_batch_size": 1}, {"steps": 1}]
    plan(sources=counting(a=45), stages=stages, mix={"a": 1}, **ROWS | {"global_batch_size": ramp})
    assert list(map(len, steps_of())) == [2, 2, 4, 4, 6, 6, 1, 2]


def test_a_ramp_does_not_restart_after_a_resume():
    ramp = {"start": 2, "end": 4, "increment": 2, "every_steps": 3}
    plan(sources=counting(a=30), **ROWS | {"global_batch_size": ramp})
    resumed = Loader("plan")
    resumed.load_state_dict(Loader("plan").state_dict(after=4))
    assert next(iter(resumed))["input_ids"].ravel().tolist() == [1010, 1011, 1012, 1013]


def test_per_source_steps_hold_one_source_and_keep_the_shares():
    sources = {
        name: write_tokens(f"{name}.jsonl", [[1] * length] * 9) for name, length in [("a", 8), ("b", 3)]
    }
    stage = {"steps": 200, "mix": {"a": 3, "b": 1}, "batching": "per_source"}
    plan(sources=sources, stages=[stage], seq_len=8, global_batch_size=4, packing="none")
    assert all(len(set(batch["source_id"])) == 1 for batch in Loader("plan", outputs=["source_id"]))
    assert worst_miss(served(2), [3, 1]) <= 2 * 4 * 8


@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [3, 3, 3]), (False, [3, 3, 3, 1, 2])])
def test_per_source_rounds_cut_or_fill_each_sources_last_step(drop_last, sizes):
    stage = {"epochs": 1, "batching": "per_source", "drop_last": drop_last}
    manifest = plan(sources=counting(a=7, b=5), stages=[stage], **ROWS | {"global_batch_size": 3})
    assert sorted(len(tokens_in(step)) for step in steps_of()) == sorted(sizes)
    assert all(len({token // 1000 for token in tokens_in(step)}) == 1 for step in steps_of())
    assert [each["rows_cut_off"] for each in manifest["sources"].values()] == (
        [1, 2] if drop_last else [0, 0]
    )


def test_a_metric_can_move_a_running_loop_to_the_next_stage():
    stages = [{"name": "easy", "steps": 50, "mix": {"a": 1}}, {"name": "hard", "steps": 2, "mix": {"b": 1}}]
    plan(sources=counting(a=99, b=99), stages=stages, **ROWS)
    loader, seen = Loader("plan"), []
    for batch in loader:
        seen.append((batch.stage, batch.step, batch["input_ids"].item()))
        if batch.step == 1:
            loader.seek(stage="hard")
    assert seen == [("easy", 0, 1000), ("easy", 1, 1001), ("hard", 50, 2000), ("hard", 51, 2001)]


def test_the_bound_on_memory_is_checked_before_packing():
    with pytest.raises(PlanfeedError, match=r"may need [\d,]+ bytes, and limits.memory_bytes is 1,000,000"):
        plan(sources=counting(a=5), limits={"memory_bytes": "1MB"}, **ROWS)
