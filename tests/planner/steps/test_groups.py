"""Groups of sources: how a mix divides their weight, and data that joins them later."""

from fractions import Fraction

import pytest
from support import numbered, plan, write_tokens

from planfeed.formats.errors import CheckFailedError, PlanfeedError
from planfeed.planner import build_plan

SHAPE = {"seq_len": 8, "global_batch_size": 4}
SIZES = {"web/a": 100, "web/b/x": 400, "web/b/y": 900, "math": 50}


@pytest.fixture
def sources():
    return {
        name: write_tokens(f"{number}.jsonl", numbered([5] * (size // 5), 1000 * number + 1))
        for number, (name, size) in enumerate(SIZES.items())
    }


def shares(manifest, stage=0):
    weights = manifest["stages"][stage]["mix"]
    return {name: Fraction(weight, sum(weights.values())) for name, weight in weights.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("web", "parts"),
    [
        (3, [1, 4, 9]),
        ({"weight": 3}, [1, 4, 9]),
        ({"weight": 3, "temperature": 1}, [1, 4, 9]),
        ({"weight": 3, "temperature": 2}, [1, 2, 3]),
        ({"weight": 3, "temperature": 0.5}, [1, 16, 81]),
        ({"weight": 3, "mix": {"a": 1, "b": 1}}, [13, 4, 9]),
        ({"weight": 3, "mix": {"a": 1, "b/y": 2}}, [1, 0, 2]),
        ({"weight": 3, "mix": {"a": 1, "b": {"weight": 1, "temperature": 2}}}, [5, 2, 3]),
        ({"weight": 3, "mix": {"a": 0, "b": {"weight": 1, "mix": {"x": 7, "y": 1}}}}, [0, 7, 1]),
    ],
)
def test_a_groups_weight_is_divided(sources, web, parts):
    found = shares(plan(sources=sources, stages={"steps": 1}, mix={"web": web, "math": 1}, **SHAPE))
    expected = {
        name: Fraction(3 * part, 4 * sum(parts)) for name, part in zip(SIZES, parts, strict=False) if part
    }
    assert found == pytest.approx(expected | {"math": Fraction(1, 4)}, rel=1e-15)


@pytest.mark.parametrize("temperature", [1e-18, 1e18])
def test_extreme_temperatures_give_the_largest_member_all_or_each_the_same(sources, temperature):
    mix = {"web": {"weight": 1, "temperature": temperature}}
    found = shares(plan(sources=sources, stages={"steps": 1, "mix": mix}, **SHAPE))
    assert list(map(float, found.values())) == pytest.approx([0, 0, 1] if temperature < 1 else [1 / 3] * 3)


def test_a_size_is_after_repeat_and_the_stages_filters_but_before_too_long(sources):
    sources["web/a"] = {"files": sources["web/a"], "repeat": 2.5}
    sources["web/c"] = {"files": write_tokens("c.jsonl", numbered([3, 30], 9001)), "too_long": "truncate"}
    sources["web/empty"] = {"files": sources["math"], "min_tokens": 6}
    stage = {"steps": 1, "mix": {"web": 1}}
    stages = [
        stage,
        stage
        | {"where": {"web/c": "num_tokens > 3"}, "exclude": ["1.jsonl", {"file": "2.jsonl", "records": [0]}]},
    ]
    first, second = (each["mix"] for each in plan(sources=sources, stages=stages, **SHAPE)["stages"])
    assert first == {"web/a": 250, "web/b/x": 400, "web/b/y": 900, "web/c": 33}
    assert second == {"web/a": 250 // 5, "web/b/y": 895 // 5, "web/c": 30 // 5}


def test_a_source_with_a_groups_name_wins(sources):
    sources["web"] = sources.pop("math")
    found = plan(sources=sources, stages={"steps": 1, "mix": {"web": 1, "web/b": 13}}, **SHAPE)
    assert found["stages"][0]["mix"] == {"web": 1, "web/b/x": 4, "web/b/y": 9}


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ({"web": 1, "web/a": 1}, r"mix.web/a: the mix names both web/a and its group, web\."),
        ({"web/b/x": 0, "web": {"weight": 1, "mix": {"a": 1}}}, "names both web/b/x and its group, web"),
        ({"web": {"weight": 1, "mix": {"b": 1, "b/x": 1}}}, "names both web/b/x and its group, web/b"),
        ({"web": {"weight": 1, "mix": {"c": 1}}}, r"mix.web.mix.c: there is no such source\. Did you mean"),
        ({"web": {"weight": 1, "mix": {"a": 0}}}, "mix.web.mix: no source has a weight above 0"),
        ({"web": {"weight": 1, "mix": {"a": 1}, "temperature": 2}}, "`temperature` and `mix` exclude"),
        ({"web": {"weight": 1, "temperature": 0}}, "mix.web.temperature: expected a number"),
        ({"web": {"temperature": 2}}, "mix.web: `weight` is missing"),
        ({"math": {"weight": 1, "temperature": 2}}, "mix.math: this is a source"),
        ({"we": 1}, "Did you mean 'web'"),
    ],
)
def test_a_mix_that_makes_no_sense_is_refused(sources, mix, message):
    with pytest.raises(PlanfeedError, match=message):
        plan(sources=sources, stages={"steps": 1, "mix": mix}, **SHAPE)


def test_a_group_with_nothing_to_give_is_refused(sources):
    stage = {"steps": 1, "mix": {"web/b": 1, "math": 1}, "where": {"web": "num_tokens > 5"}}
    with pytest.raises(PlanfeedError, match=r"stages\[0\].mix.web/b: no source of this group has a record"):
        plan(sources=sources, stages=stage, **SHAPE)


@pytest.mark.parametrize(
    ("since", "mix", "message"),
    [
        ("latr", {"web": 1}, "sources.new/a.since: there is no such stage. Did you mean 'later'"),
        ("later", {"new/a": 1}, "new/a has `since: later`, so new/a has nothing to give in stage main"),
        ("later", {"web": 1, "new": 1}, "new/a has `since: later`, so new has nothing to give"),
    ],
)
def test_a_source_cannot_be_named_before_its_since(sources, since, mix, message):
    sources["new/a"] = {"files": sources["math"], "since": since}
    stages = [{"name": "main", "steps": 1}, {"name": "later", "steps": 1}]
    with pytest.raises(PlanfeedError, match=message):
        plan(sources=sources, stages=stages, mix=mix, **SHAPE)


@pytest.mark.slow
def test_keep_names_a_missing_since(sources):
    stages = [{"name": "main", "steps": 20}, {"name": "later", "steps": 20}]
    config = {"sources": sources, "stages": stages, "mix": {"web": 1, "math": 1}, **SHAPE}
    plan("old", **config)
    sources["web/new"] = {"files": write_tokens("new.jsonl", numbered([5] * 280, 9001))}
    with pytest.raises(
        CheckFailedError, match=r"sources.web/new joins its group at step 0, .* `since: STAGE`"
    ):
        build_plan(config, "new", keep=("old", 20))
    sources["web/new"]["since"] = "later"
    main, later = build_plan(config, "new", keep=("old", 20)).stages
    assert "web/new" not in main.mix
    assert Fraction(later.mix["web/new"], sum(later.mix.values())) == Fraction(1, 4)
    with pytest.raises(
        CheckFailedError, match=r"sources.web/new joins its group at step 20, .* has `since: later`"
    ):
        build_plan(config, None, keep=("old", 40))
    # An evaluation has every source, whenever it joins.
    assert "web/new" in build_plan(config | {"holdout": {"v": 0.3}}, None, holdout="v").stages[0].mix


def test_a_member_whose_records_are_all_too_long_is_refused_with_a_remedy_that_works(sources):
    sources["web/long"] = {"files": write_tokens("long.jsonl", numbered([9] * 20)), "too_long": "drop"}
    config = {"sources": sources, "mix": {"web": 1}, **SHAPE}
    with pytest.raises(PlanfeedError, match="change `too_long`.*`where: {web/long: num_tokens <= 8}`"):
        plan(**config, stages={"steps": 9})
    manifest = plan(**config, stages={"steps": 9, "where": {"web/long": "num_tokens <= 8"}})
    assert list(shares(manifest)) == ["web/a", "web/b/x", "web/b/y"]
