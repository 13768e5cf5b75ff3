"""`balance.hidden_size` and `balance.group`."""

import itertools
import re
from collections import Counter, defaultdict
from random import Random

import numpy as np
import pytest
from support import numbered, plan, plan_records, steps_of, tokens_in, write_megatron_index, write_tokens
from support.oracle import planned_steps
from support.random_runs import random_run, random_selective_run, random_single_record_run

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan


def cost(row, hidden_size):
    return sum(6 * hidden_size * (end - start) + (end - start) ** 2 for *_, start, end in row)


def band(row, seq_len, hidden_size):
    edge, number = 6 * hidden_size * seq_len + seq_len**2, 0
    while cost(row, hidden_size) <= edge * 4 // 5:
        edge = edge * 4 // 5
        number += 1
    return number


def imbalance(steps, ranks, hidden_size):
    """With one row a batch."""
    costs = np.array([[cost(row, hidden_size) for row in step] for step in steps], float)
    costs = costs.reshape(len(steps), ranks, -1)
    return pytest.approx(costs.max(axis=1).sum() / costs.mean(axis=1).sum(), abs=1e-4)


def varied_sources(random, records=150):
    """Three sources with unique tokens: of short records, of long ones, and of both."""
    ranges = {"a": (1, 6), "b": (12, 70), "c": (1, 40)}
    return {
        name: write_tokens(
            f"{name}.jsonl", numbered([random.randint(*ends) for _ in range(records)], 10**5 * number + 1)
        )
        for number, (name, ends) in enumerate(ranges.items())
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_grouping_equals_plain_queues(seed):
    random = Random(seed)
    group, hidden_size = random.choice([1, 2, 4, 8]), random.choice([0, 1, 16])
    drop_last = seed % 2 == 0
    config = {
        "sources": varied_sources(random),
        "seq_len": 32,
        "packing": random.choice(["best_fit", "concat", "none"]),
        "pack_window": 20,
        "stages": {"epochs": 2},
    }
    plan(global_batch_size=1, **config)
    queues, grouped = defaultdict(list), []
    for number, (row,) in enumerate(planned_steps("plan")):
        queue = queues[band(row, 32, hidden_size)]
        queue.append((number, row))
        if len(queue) == group:
            grouped += [row for _, row in queue]
            queue.clear()
    left = sorted(itertools.chain(*queues.values()), key=lambda each: (-cost(each[1], hidden_size), each[0]))
    rows = len(grouped) + len(left)
    if not drop_last:
        grouped += [row for _, row in left] + [[]] * (-rows % 8)
    expected = [
        [grouped[first + g * group + i] for i in range(group) for g in range(8 // group)]
        for first in range(0, len(grouped) - 7, 8)
    ]

    balance = {"group": group, "hidden_size": hidden_size or None}
    manifest = plan(global_batch_size=8, balance=balance, drop_last=drop_last, mesh={"dp": 2}, **config)
    assert planned_steps("plan") == expected
    cut_off = sum(account["rows_cut_off"] for account in manifest["sources"].values())
    assert cut_off == max(0, rows - 8 * len(expected))


def with_groups(random, config):
    """Give most stages of a random run a group, and each a length that it surely has."""
    for source in config["sources"].values():
        source["shuffle"] = source["shuffle"] or True
    for stage in config["stages"]:
        stage["drop_last"] = False
        if random.random() < 0.8:
            stage["batching"] = "mixed"
            stage["balance"] = {"group": random.choice([2, 4]), "hidden_size": random.choice([None, 2])}
    return config


def check_no_token_outruns_its_epochs(data, manifest):
    """Of the records that are kept whole, all but the unread tokens come once in each epoch begun."""
    seen = Counter(tokens_in(steps_of()))
    for name, account in manifest["sources"].items():
        tokens = [token for _, records in data.files[name] for record, _ in records for token in record]
        epochs = account["tokens_in"] // len(tokens)
        assert max(seen[token] for token in tokens) <= epochs
        assert sum(seen[token] for token in tokens) == account["planned"]
        left_out = account["truncated"] + sum(account["dropped"].values()) + account["unread"]
        assert account["planned"] + left_out == account["tokens_in"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_a_run_that_is_shortened_and_extended_keeps_its_past_on_every_mesh(seed):
    random = Random(seed)
    is_plain = seed % 3 > 0
    data, config = (random_run if is_plain else random_selective_run)(random)
    config = with_groups(random, config) | {"skip_steps": []}
    for _ in range(2):
        manifest = plan("old", **config)
        past = planned_steps("old")
        number = random.randrange(len(config["stages"]))
        steps = random.randint(1, manifest["stages"][number]["steps"])
        kept = manifest["stages"][number]["first_step"] + steps

        later = list(map(dict, random.choices(config["stages"], k=2)))
        stage = config["stages"][number]
        stage[random.choice(["steps", "stop_after"]) if "steps" in stage else "stop_after"] = steps
        config["stages"][number + 1 :] = later
        manifest = plan(**config)
        assert planned_steps("plan")[:kept] == past[:kept]
        if is_plain:
            check_no_token_outruns_its_epochs(data, manifest)

    on_mesh = plan("mesh", mesh={"dp": random.choice([2, 4])}, micro_batch_size=1, **config)
    assert on_mesh["fingerprint"] == manifest["fingerprint"]
    steps, steps_on_mesh = planned_steps("plan"), planned_steps("mesh")
    for stage, summary in zip(config["stages"], manifest["stages"], strict=True):
        own = slice(summary["first_step"], summary["first_step"] + summary["steps"])
        assert "balance" not in stage or steps[own] == steps_on_mesh[own]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_rows_that_waited_are_trained_on_once_in_later_stages(seed):
    random = Random(seed)
    sources = varied_sources(random, records=random.choice([10, 150]))
    stages = [
        {
            "steps": random.randint(1, 6),
            "mix": {"a": 1, "b": random.choice([0, 8]), "c": 4},
            "seq_len": random.choice([16, 32]),
            "packing": random.choice(["best_fit", "concat", "none"]),
            "balance": random.choice([True, {"group": 2}, {"group": 4, "hidden_size": 4}]),
        }
        for _ in range(6)
    ]
    stages.append({"epochs": 1, "mix": dict.fromkeys(sources, 1), "seq_len": 32, "balance": {"group": 4}})
    manifest = plan(sources=sources, stages=stages, global_batch_size=4, pack_window=7, drop_last=False)
    seen = Counter(tokens_in(steps_of()))
    for number, account in enumerate(manifest["sources"].values()):
        counts = [count for token, count in seen.items() if token // 10**5 == number]
        assert account["unread"] == 0
        assert set(counts) == {account["epochs"]}
        assert len(counts) == account["epoch_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mix_by", ["tokens", "rows"])
def test_shares_keep_their_bound_through_many_short_stages(seed, mix_by):
    random = Random(seed)
    mix = {"a": random.choice([1, 30]), "b": 10, "c": 5}
    stages = [{"steps": random.randint(1, 3), "mix": mix} for _ in range(80)]
    shape = {"seq_len": 32, "global_batch_size": 4, "mix_by": mix_by}
    plan(sources=varied_sources(random), stages=stages, balance={"group": 4, "hidden_size": 4}, **shape)
    steps = planned_steps("plan")
    bands = len({band(row, 32, 4) for step in steps for row in step})
    given = np.zeros((len(steps), 3))
    for number, step in enumerate(steps):
        for row in step:
            given[number, row[0][0]] += 1 if mix_by == "rows" else sum(e - s for *_, s, e in row) / 32
    given = given.cumsum(axis=0)
    shares = np.array(list(mix.values())) / sum(mix.values())
    assert np.abs(given - given.sum(axis=1, keepdims=True) * shares).max() <= 2 + bands * (4 - 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_rows_that_waited_obey_the_next_stages_where(seed):
    mix = {"a": 1, "b": 1, "c": 1}
    stages = [{"steps": 3 + seed, "mix": mix}, {"epochs": 1, "mix": mix, "where": {"c": "num_tokens > 20"}}]
    config = {"seq_len": 64, "global_batch_size": 4, "packing": "none", "pack_window": 3, "drop_last": False}
    plan(sources=varied_sources(Random(seed)), stages=stages, balance={"group": 4}, **config)
    steps = planned_steps("plan")
    slices = [each for step in steps for row in step for each in row]
    assert len(slices) == len(set(slices))
    later = [each for step in steps[3 + seed :] for row in step for each in row]
    assert min(end for shard, _, _, end in later if shard == 2) > 20


@pytest.mark.parametrize("layout", ["fields", "encoder_decoder"])
def test_rows_of_one_record_are_grouped_whole(layout):
    _, config = random_single_record_run(Random(0), layout)
    config |= {"stages": {"epochs": 1}, "global_batch_size": 4, "drop_last": False}
    for source in config["sources"].values():
        source["shuffle"] = True
    plan("plain", **config)
    plan("grouped", balance={"group": 2}, **config)
    plain, grouped = (sorted(itertools.chain(*planned_steps(name))) for name in ("plain", "grouped"))
    assert plain == grouped


def test_grouping_comes_before_skip_steps():
    config = {"sources": varied_sources(Random(0)), "seq_len": 32, "global_batch_size": 4}
    plan(balance={"group": 4}, **config)
    steps = planned_steps("plan")
    plan(balance={"group": 4}, skip_steps=[[3, 7]], **config)
    assert planned_steps("plan") == steps[:3] + steps[7:]


@pytest.mark.parametrize("group", [None, 4])
def test_the_imbalance_is_by_the_hidden_size_and_before_is_without_groups(group):
    config = {"sources": varied_sources(Random(0)), "seq_len": 32, "global_batch_size": 8}
    config |= {"micro_batch_size": 1, "stages": {"steps": 30}, "skip_steps": [[2, 9]]}
    unbalanced = plan("unbalanced", **config)
    manifest = plan(mesh={"dp": 4}, balance={"hidden_size": 3, "group": group}, **config)
    assert manifest["imbalance"]["before"] == imbalance(planned_steps("unbalanced"), 4, 3)
    assert manifest["imbalance"]["after"] == imbalance(planned_steps("plan"), 4, 3)
    assert manifest["imbalance"]["after"] < manifest["imbalance"]["before"]
    assert (manifest["fingerprint"] == unbalanced["fingerprint"]) == (group is None)


def test_the_costs_of_the_largest_steps_do_not_overflow():
    lengths = [2**26, 2**25] * 4096
    with open("huge.bin", "wb") as file:
        file.truncate(sum(lengths))
    source = {"files": write_megatron_index("huge", lengths, [1] * len(lengths), "u1"), "identity": "index"}
    shape = {"seq_len": 2**26, "global_batch_size": 8192, "packing": "none", "mesh": {"dp": 2}}
    config = {"sources": {"huge": source}, "limits": {"memory_bytes": 2**40}, **shape}
    found = build_plan(config | {"balance": {"hidden_size": 2**20}}, None).imbalance
    assert found.after == 1
    assert 1 < found.before < 1.1


def test_max_epochs_names_the_first_step_that_needs_too_much():
    config = {"sources": varied_sources(Random(1)), "seq_len": 32, "global_batch_size": 8, "max_epochs": 1}
    config["balance"] = {"group": 4}
    with pytest.raises(PlanfeedError, match="passes its max_epochs") as raised:
        plan(stages={"steps": 1000}, **config)
    step = int(re.search(r"at step (\d+)", str(raised.value))[1])
    assert plan(stages={"steps": step}, **config)["steps"] == step
    with pytest.raises(PlanfeedError, match=f"at step {step} "):
        plan(stages={"steps": step + 1}, **config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"balance": {"group": 3}}, "is 3, which does not divide a global_batch_size of 4"),
        ({"global_batch_size": {"start": 4, "end": 8, "increment": 2, "every_steps": 1}}, "size of 6"),
        ({"batching": "per_source"}, "excludes `batching: per_source`"),
        ({"shuffle": False}, "source data has `shuffle: false`"),
        ({"balance": {"hidden_size": 0}}, "balance.hidden_size: expected a whole number"),
        ({}, "it has 4 rows of 32 tokens, and a step needs 4 rows in full groups of 4"),
    ],
)
def test_what_cannot_be_grouped_is_refused(change, message):
    config = {"seq_len": 32, "global_batch_size": 4, "packing": "none", "balance": {"group": 4}}
    with pytest.raises(PlanfeedError, match=message):
        plan_records(numbered([2, 8, 16, 32]), **config | change)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (True, {"group": 4}, "balance was true, and is"),
        ({"group": 2}, {"group": 4}, "balance.group was 2, and is 4"),
        ({"group": 4}, {"group": 4, "hidden_size": 64}, "balance.hidden_size was null, and is 64"),
    ],
)
def test_keep_names_a_change_of_the_groups(old, new, cause):
    config = {"sources": varied_sources(Random(0)), "seq_len": 32, "global_batch_size": 4}
    plan("old", balance=old, **config)
    with pytest.raises(PlanfeedError, match=cause):
        build_plan(config | {"balance": new}, None, keep=("old", 20))


def test_the_fingerprint_covers_the_places_of_grouped_rows():
    config = {"seq_len": 4, "global_batch_size": 4}
    plans = [plan_records(numbered([4] * 8), f"plan{n}", balance={"group": n}, **config) for n in (2, 4)]
    assert list(map(sorted, planned_steps("plan2"))) == list(map(sorted, planned_steps("plan4")))
    assert plans[0]["fingerprint"] != plans[1]["fingerprint"]


def test_waiting_rows_count_against_the_memory_limit(monkeypatch):
    monkeypatch.setattr("planfeed.planner.build.check_planning_memory", lambda *_: 0)
    monkeypatch.setattr("planfeed.planner.steps.balance.bands.BYTES_PER_SLICE", 2**40)
    with pytest.raises(PlanfeedError, match=r"rows that wait for their groups .* lower `balance.group`"):
        plan_records(numbered([4] * 8), seq_len=4, global_batch_size=4, balance={"group": 4})
