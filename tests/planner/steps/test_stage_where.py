"""A stage's `where`, against a plain Python filter. Every token is different, and so names its record."""

import json
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support import numbered, plan, steps_of, tokens_in, write_jsonl
from support.commands import ask, call
from support.conditions import random_columns, random_condition

from planfeed.formats import CheckFailedError, PlanfeedError
from planfeed.planner import build_plan

SOURCES = "web/a", "web/b", "code"
ONE_BY_ONE = {"seq_len": 1, "global_batch_size": 1, "shuffle": False}


class Run:
    """A random config with conditions in its stages, and what a Python filter makes of them."""

    def __init__(self, random):
        self.records = {}  # by source
        first = 1
        for name in SOURCES:
            tokens = numbered([random.randint(1, 14) for _ in range(random.randint(20, 50))], first)
            first = tokens[-1][-1] + 1
            self.records[name] = [{"tokens": each, **random_columns(random)} for each in tokens]
        self.repeat = random.choice([1, 1, 2])
        self.filters = []
        self.config = {
            "seed": random.randrange(100),
            "global_batch_size": 2,
            "pack_window": random.choice([3, 10, 1000]),
            "shuffle": random.choice([True, True, False, {"window": 8}]),
            "sources": {
                name: {"files": write_jsonl(f"{name}.jsonl", records), "repeat": self.repeat}
                for name, records in self.records.items()
            },
            "stages": [self.random_stage(random) for _ in range(4)],
        }

    def random_stage(self, random):
        while True:
            conditions = {
                key: random_condition(random, 1) for key in ("web", "web/a", "code") if random.random() < 0.5
            }
            passing = {name: self.passing_tokens(name, conditions) for name in SOURCES}
            if all(len(tokens) > 30 for tokens in passing.values()):
                break
        self.filters.append(passing)
        return {
            **random.choice([{"steps": random.randint(1, 25)}] * 3 + [{"epochs": 1}]),
            "seq_len": random.choice([8, 8, 12]),
            "packing": random.choice(["best_fit", "concat", "none"]),
            "batching": random.choice(["mixed", "mixed", "per_source"]),
            "mix": dict.fromkeys(random.sample(SOURCES, random.randint(1, 3)), 1),
            "where": {key: text for key, (text, _) in conditions.items()},
        }

    def passing_tokens(self, name, conditions):
        tests = [test for key, (_, test) in conditions.items() if key in (name, name.partition("/")[0])]
        return {
            token
            for record in self.records[name]
            if all(test(record | {"num_tokens": len(record["tokens"])}) is True for test in tests)
            for token in record["tokens"]
        }


def tokens_by_stage(manifest):
    steps = steps_of()
    return [tokens_in(steps[each["first_step"] :][: each["steps"]]) for each in manifest["stages"]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_stage_has_only_passing_records_and_the_account_adds_up(seed):
    run = Run(Random(seed))
    manifest = plan(**run.config)
    by_stage = tokens_by_stage(manifest)
    for tokens, passing in zip(by_stage, run.filters, strict=True):
        assert set(tokens) <= set().union(*passing.values())

    seen = Counter(tokens_in(by_stage))
    for name, account in manifest["sources"].items():
        own = tokens_in([record["tokens"] for record in run.records[name]])
        passes = account["tokens_in"] // len(own)
        assert max(seen[token] for token in own) <= passes
        assert account["planned"] == sum(seen[token] for token in own)
        assert (
            passes * len(own) == account["planned"] + account["dropped"].get("where", 0) + account["unread"]
        )
        # What every stage lets pass is in every finished epoch.
        always = set.intersection(*(passing[name] for passing in run.filters))
        assert all(seen[token] >= passes - run.repeat for token in always)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_no_token_comes_twice_within_an_epoch(seed):
    run = Run(Random(seed))
    for stage in run.config["stages"]:
        stage.pop("epochs", None)
        stage |= {"steps": 1 + seed % 2, "mix": dict.fromkeys(SOURCES, 1)}
    manifest = plan(**run.config)
    seen = Counter(tokens_in(steps_of()))
    in_first_epoch = [name for name, account in manifest["sources"].items() if account["epochs"] < 1]
    assert in_first_epoch
    for name in in_first_epoch:
        assert max(seen[token] for record in run.records[name] for token in record["tokens"]) <= run.repeat


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_shortening_or_extending_a_stage_keeps_the_past(seed):
    random = Random(seed)
    run = Run(random)
    stages = run.config["stages"]
    summaries = plan(**run.config)["stages"]
    digests = np.load("plan/steps.npy")[:, :3].tolist()
    for number, (stage, summary) in enumerate(zip(stages, summaries, strict=True)):
        cut = random.randint(1, summary["steps"])
        longer = {key: stage[key] + random.randint(1, 3) for key in stage.keys() & {"steps", "epochs"}}
        for change, same in ({"stop_after": cut}, cut), (longer, summary["steps"]):
            changed = [*stages[:number], stage | change, run.random_stage(random)]
            plan("new", **run.config | {"stages": changed})
            until = summary["first_step"] + same
            assert np.load("new/steps.npy")[:until, :3].tolist() == digests[:until]


def scored(count, stages, **config):
    """Record n is the one token n + 1, and has the score n % 2."""
    path = write_jsonl("web.jsonl", [{"tokens": [n + 1], "score": n % 2, "n": n} for n in range(count)])
    stages = [{"mix": {"web": 1}} | stage for stage in stages]
    return {"sources": {"web": {"files": path}}, "stages": stages} | ONE_BY_ONE | config


GOOD = {"where": {"web": "score == 1"}}


def test_the_open_window_is_looked_at_again_and_closed_ones_return_next_epoch():
    manifest = plan(**scored(12, [{"steps": 3} | GOOD, {"steps": 9}], pack_window=4))
    assert tokens_by_stage(manifest) == [[2, 4, 6], [5, 7, 8, 9, 10, 11, 12, 1, 2]]
    assert manifest["sources"]["web"]["dropped_records"] == {"where": 2}


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_one_window_is_trained_once_whatever_the_conditions(packing):
    records = numbered([1 + n * 5 % 19 for n in range(60)])
    path = write_jsonl("web.jsonl", [{"tokens": each, "score": n % 3} for n, each in enumerate(records)])
    stages = [{"steps": 3, "where": {"web": f"score == {n}"}} for n in (0, 1, 0, 2)]
    stages.append({"epochs": 1, "drop_last": False})
    shape = {"seq_len": 8, "global_batch_size": 2, "packing": packing, "mix": {"web": 1}}
    manifest = plan(sources={"web": path}, stages=stages, **shape)
    assert sorted(tokens_in(steps_of())) == tokens_in(records)
    assert manifest["sources"]["web"]["dropped"] == {}


def test_the_rest_of_a_partly_trained_record_waits_while_it_fails():
    path = write_jsonl("web.jsonl", [{"tokens": [1, 2, 3], "score": 0}, {"tokens": [4, 5], "score": 1}])
    stages = [{"steps": 1}, {"steps": 1} | GOOD, {"epochs": 1}]
    config = {"sources": {"web": path}, "mix": {"web": 1}} | ONE_BY_ONE
    assert tokens_by_stage(plan(stages=stages, **config)) == [[1], [4], [2, 3, 5]]
    account = plan(stages=stages[:2], **config)["sources"]["web"]
    assert (account["dropped"], account["dropped_records"]) == ({"where": 2}, {"where": 1})


def test_splitting_a_stage_changes_nothing():
    whole = plan(**scored(50, [{"steps": 40} | GOOD], shuffle=True, pack_window=8))
    split = plan(**scored(50, [{"steps": 7} | GOOD, {"steps": 33} | GOOD], shuffle=True, pack_window=8))
    assert whole["fingerprint"] == split["fingerprint"]
    assert whole["sources"] == split["sources"]


def test_each_draw_of_a_repeated_record_is_counted():
    config = scored(10, [{"epochs": 1} | GOOD])
    config["sources"]["web"]["repeat"] = 3
    assert plan(**config)["sources"]["web"]["dropped_records"] == {"where": 15}


def test_records_that_come_back_after_a_round_are_not_reported_as_cut_off():
    assert plan(**scored(10, [{"epochs": 1} | GOOD, {"steps": 1}]))["sources"]["web"]["rows_cut_off"] == 0


def test_a_source_with_a_groups_name_wins():
    config = scored(4, [{"epochs": 1, "mix": {"web": 1, "web/more": 1}} | GOOD])
    config["sources"]["web/more"] = write_jsonl("more.jsonl", [{"tokens": [9]}])
    plan(**config)
    assert sorted(tokens_in(steps_of())) == [2, 4, 9]


def test_pairs_of_an_encoder_decoder_stay_whole():
    turns = [[{"input_ids": [10 + n] * 2, "labels": [50 + n]}] for n in range(6)]
    path = write_jsonl("web.jsonl", [{"turns": each, "score": n % 2} for n, each in enumerate(turns)])
    config = ONE_BY_ONE | {"layout": "encoder_decoder", "seq_len": 4, "eos": 1, "mix": {"web": 1}}
    config["sources"] = {"web": {"files": path, "turns": "turns"}}
    plan(stages=[{"steps": 2} | GOOD, {"epochs": 1}], **config)
    assert np.load("plan/samples.npy")[:, 1].tolist() == [1, 1, 3, 3, 0, 0, 2, 2, 4, 4, 5, 5]
    assert plan(stages=[{"steps": 2} | GOOD], **config)["sources"]["web"]["dropped_records"] == {"where": 3}


def test_a_text_column_whose_blocks_end_within_a_byte():
    path = write_jsonl("web.jsonl", [{"tokens": [n], "page": "ab"[n % 3 > 0] * 100_000} for n in range(30)])
    plan(sources={"web": path}, stages={"epochs": 1, "where": {"web": "page.startswith('a')"}}, **ONE_BY_ONE)
    assert tokens_in(steps_of()) == list(range(0, 30, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"web": "score > 5"}, r"stages\[1\].where.web: no record that web can train on passes `score > 5`"),
        ({"wbe": "score > 0"}, r"stages\[1\].where.wbe: there is no such source or group.*web"),
        ({"web": "scroe > 0"}, r"no file has the column 'scroe', which `stages\[1\].where.web` names.*score"),
        ({"web": "score == 'a'"}, r"stages\[1\].where.web: `==` cannot compare"),
        ({"web": "score >"}, r"stages\[1\].where.web: this is not a condition"),
        ("score > 0", r"stages\[1\].where: expected keys and values"),
    ],
)
@pytest.mark.parametrize("length", ["steps", "epochs"])
def test_a_bad_condition_is_named(where, message, length):
    with pytest.raises(PlanfeedError, match=message):
        plan(**scored(10, [{"steps": 1}, {length: 1, "where": where}]))


def test_max_epochs_gives_the_size_of_the_selected_epoch():
    with pytest.raises(PlanfeedError, match="max_epochs of 2 at step 10 .* about 5 tokens"):
        plan(**scored(10, [{"steps": 11} | GOOD], max_epochs=2))


def test_a_selective_stage_is_not_refused_for_the_room_of_whole_epochs():
    stage = {"epochs": 50, "where": {"web": "n == 777"}}
    plan(**scored(2000, [stage], pack_window=500, limits={"plan_bytes": 100_000}))
    assert tokens_in(steps_of()) == [778] * 50


def test_an_evaluation_plan_ignores_it():
    plain = build_plan(scored(40, [{"steps": 1}], holdout={"val": 0.5}), None, holdout="val")
    filtered = build_plan(scored(40, [{"steps": 1} | GOOD], holdout={"val": 0.5}), None, holdout="val")
    assert plain.fingerprint == filtered.fingerprint


def test_locate_gives_the_stage_and_the_condition():
    stages = [{"name": "anneal", "steps": 3} | GOOD]
    plan(**scored(12, stages, pack_window=4))
    (gap,) = ask("locate", "plan", "--file", "web.jsonl", "--record", 0)["not_trained"]
    assert gap["reason"] == "where"
    assert gap["explanation"].endswith("score == 1 in stage anneal (stages[0].where.web)")

    plan(**scored(12, [*stages, {"steps": 1}], pack_window=4))
    gaps = {gap["record"]: gap for gap in ask("locate", "plan", "--file", "web.jsonl")["not_trained"]}
    assert "if its turn came there" in gaps[0]["explanation"]
    assert gaps[11]["reason"] == "unread"


def test_keep_and_diff_name_a_changed_condition():
    plan(**scored(12, [{"steps": 2}, {"steps": 3} | GOOD]))
    changed = scored(12, [{"steps": 2}, {"steps": 3, "where": {"web": "score == 0"}}])
    build_plan(changed, "new", keep=("plan", 2))
    cause = 'stages[1].where.web was "score == 1", and is "score == 0"'
    assert ask("diff", "plan", "new", code=1)["causes"] == [cause]
    with pytest.raises(CheckFailedError, match=r"stages\[1\].where.web was"):
        build_plan(changed, None, keep=("plan", 3))


def test_it_plans_from_a_lock_and_from_its_plan_without_the_data():
    Path("run.json").write_text(json.dumps(scored(12, [{"steps": 2}, {"steps": 9} | GOOD])))
    assert call("ingest", "run.json").code == 0
    expected = build_plan("run.json", "plan").fingerprint
    Path("web.jsonl").unlink()
    assert build_plan("run.json", None, locked=True).fingerprint == expected
    assert build_plan("plan", "again").fingerprint == expected
