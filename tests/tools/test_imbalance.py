"""The cost of `balance.hidden_size` in the summary, the report and the checks, and groups in the commands."""

from pathlib import Path

import pytest
from support import numbered, plan, plan_records, steps_of, write_tokens
from support.commands import ask, call

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

TWO_ROWS = {"seq_len": 4, "global_batch_size": 2, "packing": "none", "mesh": {"dp": 2}}


@pytest.mark.parametrize(
    ("balance", "figure", "cost"),
    [
        (True, 16 / 10, "by attention alone"),
        ({"hidden_size": 3}, 88 / 64, "by 6hL + L^2 with hidden_size 3"),
    ],
)
def test_every_figure_of_imbalance_has_one_cost_and_names_it(balance, figure, cost):
    config = {"balance": balance, **TWO_ROWS}
    plan_records(numbered([4, 2]), checks={"max_imbalance": figure + 0.001}, **config)
    assert f"{figure:.3f} ({figure:.3f} before balancing), {cost}" in call("info", "plan").out
    assert call("report", "plan", "-o", "report.html").code == 0
    page = Path("report.html").read_text()
    assert f">{figure:.3f}<" in page
    assert cost in page
    with pytest.raises(PlanfeedError, match=f"the imbalance is {figure}"):
        plan_records(numbered([4, 2]), checks={"max_imbalance": figure - 0.001}, **config)


@pytest.mark.parametrize("group", [1, 2])
def test_the_summary_says_when_groups_do_not_suit_the_mesh(group):
    plan_records(numbered([4, 4]), balance={"group": group}, **TWO_ROWS)
    assert ("2 data ranks do not divide" in call("info", "plan").out) == (group == 1)


def test_a_grouped_plan_is_verified_rebuilt_baked_and_evaluated():
    config = {
        "sources": {"data": write_tokens("data.jsonl", numbered([1, 4, 2, 4, 3] * 21))},
        "balance": {"group": 2, "hidden_size": 3},
        "holdout": {"val": 0.2},
        **TWO_ROWS,
        "global_batch_size": 6,
        "drop_last": False,
    }
    fingerprint = build_plan(config, "plan").fingerprint
    ask("verify", "plan", "--deep")
    assert build_plan("plan", "rebuilt").fingerprint == fingerprint
    assert call("bake", "plan", "-o", "baked").code == 0
    assert steps_of("baked") == steps_of("plan")
    (stage,) = build_plan(config, None, holdout="val").stages
    assert (stage.hidden_size, stage.group_size) == (3, None)


def test_the_summary_names_a_source_whose_rows_never_fill_a_group():
    sources = {
        "full": write_tokens("full.jsonl", numbered([16] * 50)),
        "rare": write_tokens("rare.jsonl", numbered([8] * 50)),
    }
    config = {"sources": sources, "seq_len": 16, "global_batch_size": 8, "packing": "none"}
    config |= {"balance": {"group": 8}, "order_version": 2}
    mixes = [{"full": 100 + number, "rare": 1} for number in range(12)]
    manifest = plan(stages=[{"steps": 4, "mix": mix} for mix in mixes], **config)
    assert manifest["sources"]["rare"]["planned"] == 0
    assert "rare: it gets at most 0% of its share under `balance.group`" in call("info", "plan").out
    plan(stages={"steps": 900}, mix=mixes[0], **config)
    assert "of its share" not in call("info", "plan").out
