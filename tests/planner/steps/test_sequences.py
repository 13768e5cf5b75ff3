"""Planning records of several sequences: preference pairs, and conversations under `split_turns`."""

import itertools
import json
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support import plan, write_jsonl, write_tokens
from support.commands import call
from support.oracle import planned_steps, stage_of_step
from support.sequence_runs import (
    loaded_slices,
    random_conversations,
    random_pairs,
    samples_of,
    write_conversations,
    write_pairs,
)

from planfeed.formats.errors import CheckFailedError, PlanfeedError
from planfeed.planner import build_plan
from planfeed.tools import open_plan

ONE_EPOCH = {"global_batch_size": 4, "drop_last": False}


def starts_of(sequences):
    return [0, *itertools.accumulate(map(len, sequences))][:-1]


def has_target(tokens):
    return any(is_target for _, is_target in tokens)


def responses(tokens):
    """The offsets of the first and last token of each run of targets."""
    runs = itertools.groupby(range(len(tokens)), lambda offset: tokens[offset][1])
    return [(run[0], run[-1]) for run in (list(run) for is_target, run in runs if is_target)]


def kept_of_pair(pair, too_long, seq_len, packing, align):
    """The lengths that stay of a pair's sequences, found by trying every cap on the answers."""
    prompt = responses(pair[0])[0][0]
    whole = max(map(len, pair)) - prompt
    for cap in range(whole, 0, -1) if too_long == "truncate" else [whole]:
        sizes = [min(len(side), prompt + cap) for side in pair]
        if (max if packing == "none" else sum)(size + -size % align for size in sizes) <= seq_len:
            return sizes
    return [0, 0]


def kept_of_turn(tokens, too_long, seq_len):
    if len(tokens) <= seq_len or too_long == "split":
        return len(tokens)
    return seq_len if too_long == "truncate" and has_target(tokens[:seq_len]) else 0


def tokens_of(samples):
    return Counter((record, offset) for _, record, start, end in samples for offset in range(start, end))


def assert_adds_up(account):
    left_out = account["truncated"] + sum(account["dropped"].values()) + account["unread"]
    assert account["tokens_in"] == account["planned"] + left_out
    assert account["planned"] == tokens_of(samples_of()).total()


def assert_rows_hold_whole_pairs(records):
    for step, stage, counted in zip(
        planned_steps("plan"), stage_of_step("plan"), np.load("plan/steps.npy")[:, 1], strict=True
    ):
        assert counted == sum(map(len, step)) / 2
        for row in filter(None, step):
            sizes = [end - start + (start - end) % stage["align"] for *_, start, end in row]
            assert (max if stage["packing"] == "none" else sum)(sizes) <= stage["seq_len"]
            assert stage["packing"] != "none" or len(row) == 2
            for chosen, rejected in zip(row[::2], row[1::2], strict=True):
                assert chosen[1] == rejected[1]
                assert [chosen[2], rejected[2]] == starts_of(records[chosen[1]])


def assert_slices_stay_in_their_sequences(records):
    for _, record, start, end in samples_of():
        assert not any(start < edge < end for edge in starts_of(records[record]))


def assert_loads(records):
    """The loader gives each slice's own tokens."""
    for (_, record, start, end), tokens in zip(samples_of(), loaded_slices(), strict=True):
        (first, _), *rest = [token for sequence in records[record] for token in sequence][start:end]
        assert tokens == [(first, False), *rest]


def reasons():
    """For each token in no step, the reason that `locate` gives."""
    gaps = open_plan("plan").locate(file="a.jsonl")["not_trained"]
    return {(gap["record"], at): gap["reason"] for gap in gaps for at in range(gap["start"], gap["end"])}


@pytest.mark.slow
@pytest.mark.parametrize("too_long", [None, "truncate"])
@pytest.mark.parametrize(("packing", "align"), [("best_fit", 1), ("best_fit", 4), ("none", 1)])
def test_an_epoch_has_each_pair_once_as_too_long_leaves_it(too_long, packing, align):
    config, records = random_pairs(Random(align))
    shape = {"seq_len": 20, "packing": packing, "align": align}
    manifest = plan(**config, **shape, **ONE_EPOCH, too_long=too_long, pack_window=25)
    expected, why = [], {}
    for record, pair in enumerate(records):
        sizes = kept_of_pair(pair, too_long, **shape)
        reason = "truncated" if any(sizes) else "no_targets" if too_long else "too_long"
        for start, size, side in zip(starts_of(pair), sizes, pair, strict=True):
            expected += [(0, record, start, start + size)] * (size > 0)
            why |= {(record, start + offset): reason for offset in range(size, len(side))}
    assert sorted(samples_of()) == expected
    assert manifest["records"] == len(expected) // 2
    assert_rows_hold_whole_pairs(records)
    account = manifest["sources"]["a"]
    assert Counter(account["dropped"], truncated=account["truncated"]) == Counter(why.values())
    assert account["truncated_records"] == len(
        {record for record, at in why if why[record, at] == "truncated"}
    )
    assert reasons() == why
    if packing == "best_fit":
        assert_loads(records)


@pytest.mark.slow
@pytest.mark.parametrize("too_long", ["truncate", "drop", "split"])
@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_too_long_acts_on_each_sequence_of_a_conversation(too_long, packing):
    config, records = random_conversations(Random(0))
    assert max(map(len, records)) > 2
    manifest = plan(**config, **ONE_EPOCH, seq_len=64, packing=packing, too_long=too_long, pack_window=7)
    expected, why, lost = [], {}, {"dropped": 0, "truncated": 0}
    for record, sequences in enumerate(records):
        for start, tokens in zip(starts_of(sequences), sequences, strict=True):
            size = kept_of_turn(tokens, too_long, 64)
            expected.append((0, record, start, start + size))
            reason = "truncated" if size else "too_long" if too_long == "drop" else "no_targets"
            why |= {(record, start + offset): reason for offset in range(size, len(tokens))}
            lost["dropped"] += sum(size <= first for first, _ in responses(tokens))
            lost["truncated"] += sum(first < size <= last for first, last in responses(tokens))
    assert tokens_of(samples_of()) == tokens_of(expected)
    assert_slices_stay_in_their_sequences(records)
    account = manifest["sources"]["a"]
    assert Counter(account["dropped"], truncated=account["truncated"]) == Counter(why.values())
    assert account["lost_responses"] == lost
    trained = {record for _, record, start, end in expected if start < end}
    assert manifest["records"] == len(trained)
    assert account["selection"]["times_seen"] == len(trained) / len(records)
    assert (f"drops {lost['dropped']} responses" in call("info", "plan").out) == (too_long != "split")
    assert reasons() == why
    assert_loads(records)


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_a_conversation_counts_once_whichever_of_its_sequences_are_dropped(packing):
    long, short = (500, 2), (2, 2)
    kept = [[long, short, short], [long, long, short], [short, long, short]]
    config, _ = write_conversations("a.jsonl", [*kept, [long, long]])
    manifest = plan(**config, **ONE_EPOCH, seq_len=256, packing=packing, too_long="drop")
    assert manifest["records"] == 3
    assert manifest["sources"]["a"]["selection"]["times_seen"] == 3 / 4


def random_stages(random, seq_lens, packings):
    def stage():
        return {
            "steps": random.randint(1, 4),
            "mix": {"a": 1},
            "seq_len": random.choice(seq_lens),
            "packing": random.choice(packings),
            "align": random.choice([1, 1, 4]),
            "order_version": random.choice([1, 2, 2]),
            **random.choice([{}, {}, {"balance": {"group": 2}}, {"batching": "per_source"}]),
            **random.choice([{}, {}, {"where": {"a": "number < 15"}}]),
        }

    return {
        "seed": random.randrange(1000),
        "global_batch_size": 4,
        "pack_window": random.choice([3, 20, 65_536]),
        "skip_steps": random.choice([[], [[1, 2]]]),
        "batch_columns": ["number"],
        "stages": [stage() for _ in range(4)],
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["pairs", "turns"])
def test_random_runs_keep_their_sequences_on_any_mesh_and_can_be_made_again(kind, seed):
    random = Random(seed)
    if kind == "pairs":
        config, records = random_pairs(random)
        config |= random_stages(random, [12, 24, 64], [random.choice(["best_fit", "none"])])
        config["too_long"] = random.choice(["drop", "truncate"])
    else:
        config, records = random_conversations(random)
        config |= random_stages(random, [48, 64, 128], ["best_fit", "concat", "none"])
        config["too_long"] = random.choice(["drop", "truncate", "split"])
    config["sources"]["a"] |= random.choice([{}, {"repeat": 2}])
    fingerprint = plan(**config)["fingerprint"]
    manifest = plan(**config, mesh={"dp": 2})
    assert manifest["fingerprint"] == fingerprint == build_plan("plan", "again").fingerprint
    assert_adds_up(manifest["sources"]["a"])
    assert_slices_stay_in_their_sequences(records)
    if kind == "pairs":
        assert_rows_hold_whole_pairs(records)
    assert np.load("plan/batch_columns.npy").ravel().tolist() == [record for _, record, *_ in samples_of()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "too_long", "packing"),
    [
        *itertools.product([random_pairs], ["drop", "truncate"], ["best_fit", "none"]),
        *itertools.product([random_conversations], ["drop", "truncate", "split"], ["best_fit", "concat"]),
    ],
)
def test_when_rows_grow_the_sequences_that_were_not_begun_are_whole_and_apart(make, too_long, packing):
    config, records = make(Random(1))
    short = 28 if make is random_pairs else 48
    lengths = [{"steps": 1, "seq_len": short}, {"steps": 1, "seq_len": short - 4}, {"epochs": 1}]
    stages = [stage | {"mix": {"a": 1}} for stage in lengths]
    config |= {"seq_len": 512, "order_version": 2, "too_long": too_long, "packing": packing}
    account = plan(**config, **ONE_EPOCH, stages=stages)["sources"]["a"]
    assert_slices_stay_in_their_sequences(records)
    assert_adds_up(account)
    assert account["dropped"] == {}
    trained = tokens_of(samples_of())
    assert set(trained.values()) == {1}
    early = tokens_of(sample for step in planned_steps("plan")[:2] for row in step for sample in row)
    samples = set(samples_of())
    lost = {"dropped": 0, "truncated": 0}
    for record, sequences in enumerate(records):
        for start, tokens in zip(starts_of(sequences), sequences, strict=True):
            is_begun = any((record, start + offset) in early for offset in range(len(tokens)))
            if not is_begun and (packing, too_long) != ("concat", "split"):  # which cuts where a row ends
                assert (0, record, start, start + len(tokens)) in samples
            for edges in responses(tokens):
                has_first, has_last = ((record, start + offset) in trained for offset in edges)
                lost["dropped"] += not has_first
                lost["truncated"] += has_first and not has_last
    assert account["lost_responses"] == (None if make is random_pairs else lost)


@pytest.mark.slow
@pytest.mark.parametrize("make", [random_pairs, random_conversations])
def test_a_record_is_selected_and_held_out_whole_by_the_sum_of_its_sequences(make):
    config, records = make(Random(2))
    sizes = [sum(map(len, sequences)) for sequences in records]
    least, most = sorted(sizes)[4], sorted(sizes)[-5]
    config["sources"]["a"] |= {"min_tokens": least, "where": f"num_tokens <= {most}"}
    config |= {"seq_len": 512, "holdout": {"val": 0.3}, **ONE_EPOCH}
    build_plan(config, "plan")
    build_plan(config, "val", holdout="val")
    trained, held = ({record for _, record, *_ in samples_of(folder)} for folder in ("plan", "val"))
    assert held
    assert trained.isdisjoint(held)
    expected = [(0, record, 0, size) for record, size in enumerate(sizes) if least <= size <= most]
    assert tokens_of(samples_of() + samples_of("val")) == tokens_of(expected)


@pytest.mark.slow
@pytest.mark.parametrize("make", [random_pairs, random_conversations])
def test_a_lock_gives_the_same_plan(make):
    config, _ = make(Random(3))
    Path("run.yaml").write_text(json.dumps(config | {"seq_len": 64, **ONE_EPOCH}))
    assert call("ingest", "run.yaml").code == 0
    expected = build_plan("run.yaml", "plan").fingerprint
    Path("a.jsonl").unlink()
    assert build_plan("run.yaml", "locked", locked=True).fingerprint == expected


def test_keep_and_diff_tell_the_two_packings_of_pairs_apart_even_in_equal_rows():
    config, _ = write_pairs("a.jsonl", [[1, 2, 2]] * 8)
    config |= {"seq_len": 8, **ONE_EPOCH}
    plan("old", **config)
    plan(**config, packing="none")
    assert samples_of("old") == samples_of()
    assert "packing" in str(open_plan("old").diff("plan"))
    with pytest.raises(CheckFailedError, match="packing"):
        build_plan(config | {"packing": "none"}, None, keep=("old", 1))


def test_a_pair_is_dropped_if_nothing_predicts_the_only_token_of_a_side():
    config = {"layout": "preference", "tokenizer": "bytes", "seq_len": 8, "on_error": "skip", **ONE_EPOCH}
    records = [{"prompt": "a", "chosen": "b", "rejected": "c"}, {"prompt": "", "chosen": "b", "rejected": ""}]
    plan(**config, sources={"a": write_jsonl("a.jsonl", records)})
    assert samples_of() == [(0, 0, 0, 3), (0, 0, 3, 6)]


@pytest.mark.slow
def test_best_fit_pads_pairs_of_varied_length_by_under_two_percent():
    random = Random(0)
    lengths = [[1 + int(random.lognormvariate(3, 0.8)) for _ in range(3)] for _ in range(2000)]
    config, _ = write_pairs("a.jsonl", lengths)
    manifest = plan(**config, seq_len=512, **ONE_EPOCH)
    assert manifest["records"] > 1980
    assert manifest["padding"] < 0.02


def test_an_error_names_the_pair_that_is_too_long_only_together():
    config, _ = write_pairs("a.jsonl", [[1, 1, 1], [3, 2, 4]])
    with pytest.raises(PlanfeedError, match="record 1: it needs 14 positions for its two sequences together"):
        plan(**config, **ONE_EPOCH, seq_len=8, too_long="error")
    assert plan(**config, **ONE_EPOCH, seq_len=8, too_long="error", packing="none")["records"] == 2


def test_the_memory_bound_counts_a_conversations_sequences():
    config, _ = write_conversations("a.jsonl", [[(1, 1)] * 5])
    config["sources"]["a"]["repeat"] = 10**6
    config |= {"seq_len": 512, "pack_window": 10**6, "global_batch_size": 1, "stages": {"steps": 1}}
    with pytest.raises(PlanfeedError, match="Packing and mixing"):
        plan(**config, limits={"memory_bytes": 2**29})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"packing": "concat"}, "`packing: concat` cuts records"),
        ({"too_long": "split"}, "a pair cannot be split"),
        (
            {"stages": [{"steps": 1, "mix": {"a": 1}, "packing": each} for each in ("none", "best_fit")]},
            "set it once",
        ),
        ({"sources": {"a": "tokens.jsonl"}}, "chosen"),
    ],
)
def test_what_would_part_a_pair_is_refused(change, message):
    config, _ = write_pairs("a.jsonl", [[1, 1, 1]])
    write_tokens("tokens.jsonl", [[1, 2, 3]])
    with pytest.raises(PlanfeedError, match=message):
        plan(**config | change, **ONE_EPOCH, seq_len=8)
