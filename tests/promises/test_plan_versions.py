"""Plans of format version 1 and 2 work together."""

import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, files_of, numbered, plan, steps_of, write_tokens
from support.commands import ask, call
from support.old_plans import reseal, to_version_1

from planfeed.executor import Loader
from planfeed.formats import CheckFailedError, PlanfeedError
from planfeed.planner import build_plan


@pytest.fixture
def released():
    shutil.copytree(ROOT / "tests/released/1", ".", dirs_exist_ok=True)


def arrays_in(folder):
    return {name: data for name, data in files_of(folder).items() if name != "plan.json"}


def excluding(*records):
    data = write_tokens("data.jsonl", numbered([4] * 20))
    stages = [{"steps": 1}, {"epochs": 1, "exclude": [{"file": data, "records": records}] if records else []}]
    return {
        "sources": {"s": data},
        "seq_len": 4,
        "global_batch_size": 1,
        "shuffle": False,
        "stages": [each | {"mix": {"s": 1}} for each in stages],
    }


def test_an_upgrade_changes_only_what_the_docs_say(released):
    assert build_plan("plan", "new").format_version == 2
    assert ask("diff", "plan", "new")["same"]
    assert ask("verify", "new", "--deep", "--trace", "trace")["ok"]
    to_version_1("new")
    assert arrays_in("new") == arrays_in("plan")


def test_a_trace_has_the_same_deal_in_both_versions(released):
    build_plan("run.yaml", "new", keep=("plan", 3))
    list(Loader("new", trace="new-trace"))
    deals = {json.loads(path.read_text().partition("\n")[0])["deal"] for path in Path().glob("*trace/*")}
    assert len(deals) == 1


@pytest.mark.slow
@pytest.mark.parametrize("config", ["run.yaml", "plan"])
def test_planning_onto_the_same_plan_of_version_1_leaves_it_unless_forced(released, config):
    build_plan("run.yaml", "plan", force=True)  # The released plan records where it was made.
    to_version_1("plan")
    before, batches = files_of("plan"), steps_of(mesh={"dp": 1})
    assert build_plan(config, "plan").format_version == 1
    with pytest.raises(PlanfeedError, match="holds a different plan"):
        build_plan("run.yaml", "plan", overrides={"seed": 2})
    assert files_of("plan") == before
    assert build_plan(config, "plan", force=True).format_version == 2
    assert steps_of(mesh={"dp": 1}) == batches


def test_a_damaged_or_moved_plan_of_version_1_is_replaced_without_force(released):
    assert build_plan("run.yaml", "plan").format_version == 2
    to_version_1("plan")
    Path("plan/positions.npy").write_bytes(Path("plan/positions.npy").read_bytes()[:-1] + b"x")
    assert build_plan("run.yaml", "plan").format_version == 2
    assert ask("verify", "plan")["ok"]


def test_a_bake_of_one_version_is_finished_for_the_other(released):
    build_plan("plan", "new")
    assert ask("bake", "new", "-o", "baked")["parts_written"] == 0
    assert ask("bake", "new", "-o", "new-baked")["parts_written"] == 1
    assert ask("bake", "plan", "-o", "new-baked")["parts_written"] == 0
    assert ask("verify", "new-baked", "--deep", "--trace", "trace")["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_exclusions_survive_a_bake_and_a_rebuild(version):
    plan(**excluding(7, 5))
    expected = files_of("plan")
    if version == 1:
        to_version_1("plan")
    assert call("bake", "plan", "-o", "baked").code == 0
    for folder in ("plan", "baked"):
        absent = ask("locate", folder, "--file", "data.jsonl")["not_trained"]
        assert [(each["record"], each["reason"]) for each in absent] == [(5, "exclude"), (7, "exclude")]
        build_plan(folder, "rebuilt", overrides={"store": ".planfeed"}, force=True)
        assert arrays_in("rebuilt") | {"plan.json": expected["plan.json"]} == expected
    build_plan(excluding(5, 7), "kept", keep=("plan", 18))
    with pytest.raises(CheckFailedError, match="step 6 changes(.|\n)*exclude"):
        build_plan(excluding(5, 8), None, keep=("plan", 18))


def test_an_optional_array_goes_with_the_plan_that_had_it(bucket):
    url, storage = f"{bucket.url}/plan", {"storage": bucket.storage}
    build_plan(excluding(5) | storage, url)
    assert "plan/excluded.list" in bucket.keys("plan/")
    build_plan(excluding() | storage, url, force=True)
    assert "plan/excluded.list" not in bucket.keys("plan/")


def test_a_plan_with_an_unknown_array_is_refused_by_name():
    manifest = plan(**excluding())
    reseal("plan", manifest | {"files": manifest["files"] | {"weights.npy": "0" * 32}})
    with pytest.raises(PlanfeedError, match="lists weights.npy.*Upgrade planfeed"):
        Loader("plan")
