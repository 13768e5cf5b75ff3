"""What crosses the start of a stage under each `order_version`, and `ramp_to`."""

from collections import Counter
from copy import deepcopy
from fractions import Fraction
from random import Random

import numpy as np
import pytest
from support import numbered, plan, write_jsonl, write_tokens
from support.oracle import planned_steps
from support.random_runs import random_changing_run, random_changing_stage

from planfeed.formats import CheckFailedError, PlanfeedError
from planfeed.planner import build_plan
from planfeed.tools import open_plan


def slices_in(steps):
    return [each for step in steps for row in step for each in row]


def costs_by_step(sources, *, by_rows=False):
    """The tokens or rows of each one-file source in each step."""
    table = []
    for step in planned_steps("plan"):
        table.append([0] * sources)
        for row in filter(None, step):
            table[-1][row[0][0]] += 1 if by_rows else sum(end - start for *_, start, end in row)
    return table


def shares_in(mix, names):
    weights = [Fraction(str(mix.get(name, 0))) for name in names]
    return np.array([weight / sum(weights) for weight in weights])


def worst_miss(costs, shares):
    """How far any source gets from the sum of its shares so far. Both are by step and source."""
    costs = np.array(costs)
    return np.abs((costs - costs.sum(axis=1, keepdims=True) * np.array(shares, float)).cumsum(axis=0)).max()


def ramp_shares(first, last, steps, names):
    start, end = (shares_in(mix, names).astype(float) for mix in (first, last))
    return [start + (end - start) * step / steps for step in range(1, steps + 1)]


def one_token_sources(*names):
    return {name: write_tokens(f"{name}.jsonl", numbered([1] * 50)) for name in names}


def growing(too_long, version, long_steps, lengths=(4096,) * 40):
    source = {"files": write_tokens("a.jsonl", numbered(lengths)), "too_long": too_long}
    stages = [
        {"steps": 3, "seq_len": 256},
        {"name": "long", "steps": long_steps, "seq_len": 4096, "order_version": version},
    ]
    return {"sources": {"a": source}, "mix": {"a": 1}, "global_batch_size": 2, "stages": stages}


@pytest.mark.slow
@pytest.mark.parametrize("too_long", ["split", "truncate"])
def test_documents_that_were_not_begun_come_whole_when_rows_grow(too_long):
    manifest = plan(**growing(too_long, 2, 25))
    steps = planned_steps("plan")
    begun = {record for _, record, _, _ in slices_in(steps[:3])}
    first_slices = {}
    for _, record, start, end in slices_in(steps[3:]):
        first_slices.setdefault(record, (start, end))
    assert {first_slices[record] for record in range(40) if record not in begun} == {(0, 4096)}
    account = manifest["sources"]["a"]
    truncated = len(begun) if too_long == "truncate" else 0
    assert (account["truncated_records"], account["truncated"]) == (truncated, truncated * (4096 - 256))
    assert manifest["order_notes"] == []


@pytest.mark.slow
@pytest.mark.parametrize("too_long", ["split", "truncate", "drop"])
def test_version_1_keeps_the_cuts_and_says_so(too_long):
    manifest = plan(**growing(too_long, 1, 1, [4096] * 20 + [250] * 60))
    assert max(end - start for *_, start, end in slices_in(planned_steps("plan"))) <= 256
    (note,) = manifest["order_notes"]
    assert "stage long" in note
    assert "`order_version: 2`" in note


def test_version_1_has_no_note_where_nothing_was_cut():
    assert plan(**growing("split", 1, 1, [100] * 900))["order_notes"] == []


def test_dropped_records_return_even_from_an_earlier_packing_of_the_window():
    config = growing("drop", 2, 1, [4096] * 20 + [250] * 20 + [100] * 40)
    config["stages"].insert(1, {"steps": 1, "seq_len": 128})
    account = plan(**config)["sources"]["a"]
    assert account["dropped"] == account["dropped_records"] == {}
    assert "too_long" not in str(open_plan("plan").locate(where="num_tokens == 4096"))


@pytest.mark.slow
@pytest.mark.parametrize("last_seq_len", [64, 4096])
@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_a_record_that_is_truncated_again_counts_once(packing, last_seq_len):
    lengths = [4096, 200, 100] * 20
    config = growing("truncate", 2, 1, lengths)
    config["stages"].insert(1, {"steps": 1, "seq_len": 128})
    config["stages"][-1] |= {"seq_len": last_seq_len}
    account = plan(**config, packing=packing)["sources"]["a"]
    trained = {record: end for _, record, _, end in slices_in(planned_steps("plan"))}
    cut_off = [length - trained.get(n, min(length, last_seq_len)) for n, length in enumerate(lengths)]
    assert (account["truncated"], account["truncated_records"]) == (sum(cut_off), np.count_nonzero(cut_off))


def test_the_two_sides_of_a_record_are_whole_again_and_stay_apart():
    records = [{"turns": [{"input_ids": [3] * 20, "labels": [4] * 12}]}] * 30
    source = {"files": write_jsonl("a.jsonl", records), "turns": "turns"}
    stages = [{"steps": 2, "seq_len": 8}, {"steps": 3, "seq_len": 64}]
    shape = {"layout": "encoder_decoder", "eos": 2, "global_batch_size": 2, "order_version": 2}
    manifest = plan(sources={"a": source}, mix={"a": 1}, stages=stages, **shape)
    assert {each[2:] for each in slices_in(planned_steps("plan")[2:])} == {(0, 20), (20, 33)}
    assert manifest["sources"]["a"]["truncated_records"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_a_small_source_keeps_its_share_through_many_short_stages(batching):
    pick = 1 if batching == "mixed" else 64
    mixes = [{"a": 5000 + number, "b": 4995 - number, "small": 5} for number in range(200)]
    config = {
        "sources": one_token_sources("a", "b", "small"),
        "stages": [{"steps": 1, "mix": mix} for mix in mixes],
        "seq_len": 1,
        "global_batch_size": 64,
        "batching": batching,
    }
    assert plan(**config, order_version=2)["order_notes"] == []
    assert worst_miss(costs_by_step(3), [shares_in(mix, config["sources"]) for mix in mixes]) <= 1.01 * pick
    (note,) = plan(**config)["order_notes"]
    assert "times its share" in note
    assert "`order_version: 2`" in note


def test_what_is_owed_lapses_when_the_source_leaves_or_the_unit_changes():
    config = {"sources": one_token_sources("a", "b", "c"), "seq_len": 1, "global_batch_size": 1}
    first = {"steps": 1, "mix": {"a": 2, "b": 1}}  # It leaves b owed a third of a row.
    last = {"steps": 1, "mix": {"a": 3, "b": 1}}

    def last_source(*stages):
        plan(stages=list(stages), **config, order_version=2)
        return "abc"[slices_in(planned_steps("plan"))[-1][0]]

    assert last_source(first, last) == "b"
    assert last_source(first, last | {"order_version": 1}) == "a"
    assert last_source(first, last | {"mix_by": "rows"}) == "a"
    assert last_source(first, {"steps": 1, "mix": {"c": 1}}, last) == "a"


def test_step_k_of_a_ramp_is_k_nths_of_the_way():
    stage = {"steps": 4, "mix": {"a": 1}, "ramp_to": {"g": 1}}
    manifest = plan(
        sources=one_token_sources("a", "g/x", "g/y"), stages=[stage], seq_len=1, global_batch_size=8
    )
    assert costs_by_step(3) == [[6, 1, 1], [4, 2, 2], [2, 3, 3], [0, 4, 4]]
    assert manifest["stages"][0]["tokens"] == {"a": 12, "g/x": 10, "g/y": 10}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_ramp_keeps_each_source_near_the_sum_of_its_shares(seed):
    random = Random(seed)
    files = [write_tokens(f"{n}.jsonl", [[1] * random.randint(1, 8) for _ in range(99)]) for n in range(3)]
    sources = {f"s{number}": random.choice(files) for number in range(random.choice([2, 5, 120]))}
    first, last = (
        {name: random.choice([0, 0.01, 1, 1, 3]) for name in sources} | {random.choice(list(sources)): 60}
        for _ in range(2)
    )
    steps = random.choice([1, 7, 150, 600])
    by_rows = random.random() < 0.3
    batching = random.choice(["mixed", "mixed", "per_source"])
    plan(
        sources=sources,
        stages=[{"steps": steps, "mix": first, "ramp_to": last}],
        seq_len=8,
        global_batch_size=random.choice([1, 16, {"start": 4, "end": 16, "increment": 4, "every_steps": 9}]),
        packing=random.choice(["none", "concat"]),
        mix_by="rows" if by_rows else "tokens",
        batching=batching,
    )
    pick = (1 if by_rows else 8) * (16 if batching == "per_source" else 1)
    costs = costs_by_step(len(sources), by_rows=by_rows)
    assert worst_miss(costs, ramp_shares(first, last, steps, sources)) <= 2 * pick


def test_a_ramp_is_shortened_by_stop_after_and_not_by_its_length():
    config = {"sources": one_token_sources("a", "b"), "seq_len": 1, "global_batch_size": 8}
    ramp = {"steps": 40, "mix": {"a": 1}, "ramp_to": {"b": 1}}
    plan("old", stages=[ramp], **config)
    build_plan(config | {"stages": [ramp | {"stop_after": 20}]}, None, keep=("old", 20))
    with pytest.raises(CheckFailedError, match=r"stages\[0\].steps was 40, and is 20"):
        build_plan(config | {"stages": [ramp | {"steps": 20}]}, None, keep=("old", 20))
    with pytest.raises(CheckFailedError, match=r"stages\[0\].ramp_to was") as caught:
        build_plan(config | {"stages": [{"steps": 40, "mix": {"a": 1}}]}, None, keep=("old", 20))
    assert "steps was" not in str(caught.value)


def test_keep_names_a_changed_order_version():
    plan("old", **growing("split", 1, 2))
    with pytest.raises(
        CheckFailedError, match=r"stages\[1\] began under order_version 1, and begins under 2"
    ):
        build_plan(growing("split", 2, 2), None, keep=("old", 5))


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"epochs": 1, "ramp_to": {"a": 1}}, "`ramp_to` needs the stage's length in `steps` or `tokens`"),
        ({"steps": 1, "ramp_to": {"b": 1}}, r"stages\[0\].ramp_to.b: there is no such source"),
        ({"steps": 1, "ramp_to": {}}, r"stages\[0\].ramp_to: no source has a weight above 0"),
    ],
)
def test_a_ramp_that_makes_no_sense_is_refused(stage, message):
    with pytest.raises(PlanfeedError, match=message):
        plan(sources=one_token_sources("a"), stages=[stage], seq_len=1, global_batch_size=1)


def assert_every_token_is_accounted_for(manifest, config, lengths):
    slices = slices_in(planned_steps("plan"))
    for shard, (name, account) in enumerate(manifest["sources"].items()):
        own = [each[1:] for each in slices if each[0] == shard]
        seen = Counter((record, at) for record, start, end in own for at in range(start, end))
        passes, rest = divmod(account["tokens_in"], sum(lengths[shard]))
        assert rest == 0
        assert max(seen.values(), default=0) <= passes
        assert all(end <= lengths[shard][record] for record, _, end in own)
        left_out = [account["truncated"], account["unread"], *account["dropped"].values()]
        assert min(*left_out, account["truncated_records"], *account["dropped_records"].values()) >= 0
        assert account["planned"] == seen.total() == account["tokens_in"] - sum(left_out)
        if config["sources"][name]["too_long"] == "split":
            assert account["truncated"] == 0
            assert account["dropped"].keys() <= {"where"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_random_runs_keep_their_past_and_their_tokens_on_any_mesh(seed):
    random = Random(seed)
    lengths, config = random_changing_run(random)
    manifest = plan(**config)
    assert_every_token_is_accounted_for(manifest, config, lengths)
    steps = planned_steps("plan")
    assert plan(**config, mesh={"dp": 4})["fingerprint"] == manifest["fingerprint"]

    edited = deepcopy(config)
    number = random.randrange(len(config["stages"]))
    kept = random.randint(1, config["stages"][number]["steps"])
    edited["stages"][number]["stop_after"] = kept
    edited["stages"][number + 1 :] = [
        random_changing_stage(random, list(config["sources"])) for _ in range(2)
    ]
    assert_every_token_is_accounted_for(plan(**edited), edited, lengths)
    past = manifest["stages"][number]["first_step"] + kept
    assert planned_steps("plan")[:past] == steps[:past]

    plan(**config, skip_steps=[[1, 2]])
    assert planned_steps("plan") == [steps[0], *steps[2:]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_version_2_keeps_shares_through_any_changes_of_weights(seed):
    random = Random(seed)
    sources = {
        name: write_tokens(f"{name}.jsonl", [[1] * random.randint(1, 8) for _ in range(50)])
        for name in "abcde"
    }
    stages = []
    shares = []
    for _ in range(40):
        first, last = ({name: random.choice([0.01, 0.3, 1, 7]) for name in sources} for _ in range(2))
        steps = random.randint(1, 5)
        kept = random.randint(1, steps)
        ramp_to = random.choice([first, last])
        stages.append({"steps": steps, "stop_after": kept, "mix": first, "ramp_to": ramp_to})
        shares += ramp_shares(first, ramp_to, steps, sources)[:kept]
    plan(sources=sources, stages=stages, seq_len=8, global_batch_size=4, packing="none", order_version=2)
    assert worst_miss(costs_by_step(5), shares) <= 2 * 8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_after_rows_grow_one_window_gives_every_token_that_was_not_trained_or_cut_off(seed):
    random = Random(seed)
    lengths = [2, *random.choices([1, 3, 4, 7, 13, 40, 70], k=900)]
    records = [{"tokens": tokens, "score": (n + 1) % 3} for n, tokens in enumerate(numbered(lengths))]
    too_long = random.choice(["split", "truncate", "drop"])
    repeat = random.choice([1, 2])
    source = {"files": write_jsonl("a.jsonl", records), "too_long": too_long, "repeat": repeat}
    stages = [random_changing_stage(random, ["a"]) | {"steps": 2} for _ in range(random.randint(1, 3))]
    stages.append({"epochs": 1, "drop_last": False, "seq_len": 128, "order_version": 2, "mix": {"a": 1}})
    manifest = plan(sources={"a": source}, stages=stages, global_batch_size=4)

    steps = planned_steps("plan")
    before = slices_in(steps[: manifest["stages"][-1]["first_step"]])
    cut_off = [(record, end) for _, record, _, end in before if too_long == "truncate"]
    wanted = Counter({(record, at): repeat for record, length in enumerate(lengths) for at in range(length)})
    wanted -= Counter((record, at) for record, end in cut_off for at in range(end, lengths[record]))
    seen = Counter((record, at) for _, record, start, end in slices_in(steps) for at in range(start, end))
    assert seen == wanted
    begun = {record for _, record, _, _ in before}
    assert all(end - start == lengths[n] for _, n, start, end in slices_in(steps) if n not in begun)
    account = manifest["sources"]["a"]
    assert (account["dropped"], account["unread"]) == ({}, 0)
    assert account["truncated"] == sum(lengths[record] - end for record, end in cut_off)
