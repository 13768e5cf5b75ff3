"""What `diff` and `--keep` name as the cause of a changed step."""

import pytest
from support import numbered, plan, steps_of, write_tokens
from support.commands import ask

from planfeed.formats import CheckFailedError
from planfeed.planner import build_plan

SHAPE = {"seq_len": 4, "global_batch_size": 1, "shuffle": False}
TAKEDOWN = [{"file": "a.jsonl", "records": [14]}]


def causes(old, new, **shared):
    """The first step that differs, and why. `--keep` must say the same."""
    sources = {
        name: write_tokens(f"{name}.jsonl", numbered([4] * 20, first))
        for name, first in [("a", 1), ("b", 101)]
    }
    config = {"sources": sources, "mix": {"a": 1}, **SHAPE, **shared}
    steps = plan("old", stages=old, **config)["steps"]
    plan("new", stages=new, **config)
    answer = ask("diff", "old", "new", code=1)
    pairs = zip(steps_of("old"), [*steps_of("new"), None], strict=False)
    assert answer["first_different_step"] == next(n for n, (was, now) in enumerate(pairs) if was != now)
    with pytest.raises(CheckFailedError) as refusal:
        build_plan(config | {"stages": new}, None, keep=("old", steps))
    assert str(refusal.value).split("\n  ")[1:] == answer["causes"]
    return answer["first_different_step"], answer["causes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whole", "parts"),
    [
        ({"steps": 18}, [{"steps": 10}, {"steps": 8}]),
        ({"epochs": 1}, [{"epochs": 1, "stop_after": 10}, {"tokens": 32}]),
    ],
)
def test_an_exclusion_is_named_and_the_split_that_it_needs_is_not(whole, parts):
    split = [parts[0], parts[1] | {"exclude": TAKEDOWN}]
    cause = "stages[1].exclude: from step 10, only the {} plan leaves out record 14 of a.jsonl"
    assert causes([whole], split) == (14, [cause.format("new")])
    assert causes(split, [whole]) == (14, [cause.format("old")])


def test_a_mix_that_is_spelled_out_for_a_split_is_not_blamed():
    split = [
        {"steps": 10, "mix": {"a": 0.5, "b": 0.5}},
        {"steps": 28, "mix": {"a": 2, "b": 2}, "exclude": TAKEDOWN},
    ]
    _, found = causes([{"steps": 38}], split, mix=None)
    assert [each.partition(":")[0] for each in found] == ["stages[1].exclude"]


def test_an_exclusion_that_both_plans_have_is_not_blamed():
    both = {"steps": 10, "exclude": [{"file": "a.jsonl", "records": [1]}]}
    more = [{"file": "a.jsonl", "records": [1, *range(13, 20)]}, "b.jsonl"]
    assert causes([both, {"steps": 8}], [both, {"steps": 8, "exclude": more}])[1] == [
        "stages[1].exclude: from step 10, only the new plan leaves out records 13, 14, 15, 16, 17 and 2 more "
        "of a.jsonl"
    ]


def test_an_exclusion_that_comes_sooner_is_named():
    old, new = ([{"steps": steps}, {"steps": 18 - steps, "exclude": TAKEDOWN}] for steps in (16, 12))
    cause = "stages[1].exclude: from step 12, only the new plan leaves out record 14 of a.jsonl"
    assert causes(old, new) == (14, [cause])


def test_stages_after_a_split_are_compared_with_those_of_the_same_steps():
    old = [{"steps": 10}, {"steps": 5, "mix": {"b": 1}}]
    new = [{"steps": 4}, {"steps": 6}, {"steps": 5, "mix": {"b": 1}, "seq_len": 8}]
    assert causes(old, new) == (10, ["from step 10, stages[2].seq_len was 4, and is 8"])


@pytest.mark.slow
def test_a_length_is_named_where_it_brings_a_change_in():
    old, new = ([{"steps": steps}, {"steps": 5, "seq_len": 8}] for steps in (10, 7))
    assert causes(old, new) == (
        7,
        ["stages[0].steps was 10, and is 7", "from step 7, stages[1].seq_len was 4, and is 8"],
    )
    assert causes([{"steps": 10}], [{"steps": 7}]) == (7, ["stages[0].steps was 10, and is 7"])
