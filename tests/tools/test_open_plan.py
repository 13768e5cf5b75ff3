"""`open_plan` gives in Python what the commands print with `--json`."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import ROOT, write_jsonl
from support.commands import ask, call

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan
from planfeed.tools import open_plan

MESH = {"dp": 2, "tp": 2}
CONFIG = {
    "sources": {"web": "web.jsonl"},
    "tokenizer": "bytes",
    "seq_len": 32,
    "mesh": MESH,
    "mix": {"web": 1},
    "stages": [{"steps": 3, "global_batch_size": 2}, {"steps": 4, "global_batch_size": 4}],
}


@pytest.fixture(autouse=True)
def planned(in_own_folder):
    write_jsonl("web.jsonl", [{"text": f"fox {number} " + "ab" * (number % 9)} for number in range(60)])
    build_plan(CONFIG, "plan")


@pytest.fixture(params=["plan", "baked"])
def folder(request):
    if request.param == "baked":
        assert call("bake", "plan", "-o", "baked").code == 0
    return request.param


@pytest.mark.slow
def test_each_answer_is_the_commands_json(folder):
    plan = open_plan(folder)
    assert plan.info() == ask("info", folder)
    assert plan.show(4) == ask("show", folder, "--step", 4)
    assert plan.show(4, rank=3, mesh={"dp": 4}, tokenizer="bytes") == ask(
        "show", folder, "--step", 4, "--rank", 3, "--mesh", "dp=4", "--tokenizer", "bytes"
    )
    assert plan.verify(deep=True) == ask("verify", folder, "--deep")

    write_jsonl("q.jsonl", [{"question": "a fox 1"}])
    for keywords, flags in [
        ({"file": Path("web.jsonl")}, ["--file", "web.jsonl"]),
        ({"file": "web.jsonl", "record": 0}, ["--file", "web.jsonl", "--record", 0]),
        ({"text": "fox", "limit": 2}, ["--text", "fox", "--limit", 2]),
        ({"text": ["x 2", "cat"], "mesh": {"dp": 1}}, ["--text", "x 2", "--text", "cat", "--mesh", "dp=1"]),
        (
            {"queries": "q.jsonl", "column": "question", "ngram": 4},
            ["--queries", "q.jsonl", "--column", "question", "--ngram", 4],
        ),
    ]:
        found = plan.locate(**keywords)
        assert found == ask("locate", folder, *flags)
        assert found["places"] or found["not_trained"]

    build_plan(CONFIG | {"seed": 5}, "other")
    assert plan.diff("other") == plan.diff(open_plan("other")) == ask("diff", folder, "other", code=1)
    assert plan.diff(Path("plan")) == ask("diff", folder, "plan")


@pytest.mark.slow
def test_slices_are_the_lines_of_the_export(folder):
    assert call("export", folder, "-o", "all.parquet").code == 0
    exported = pq.read_table("all.parquet")
    plan = open_plan(folder)
    assert plan.slices().equals(exported)
    for steps in range(2, 5), [6, 0, 1, 6], range(0, 7, 3), np.array([3]), range(4, 4):
        table = plan.slices(steps=steps)
        assert table.to_pylist() == [line for line in exported.to_pylist() if line["step"] in steps]
        assert table.schema == exported.schema
    assert plan.slices(steps=3).equals(plan.slices(steps=[3]))


@pytest.mark.parametrize("mesh", [MESH, {"dp": 4}])
def test_a_ranks_slices_are_what_its_loader_gets(mesh):
    records = [f"fox {number} " + "ab" * (number % 9) for number in range(60)]
    lines = open_plan("plan").slices(steps=5, rank=3, mesh=mesh).to_pylist()
    ids = Loader("plan", rank=3, mesh=mesh, uneven="pad").batch(5)["input_ids"]
    assert {line["rank"] for line in lines} == {3}
    assert sum(line["column"] == 0 for line in lines) == len(ids)
    for line in lines:
        text = records[line["record"]].encode()[line["start"] : line["end"]]
        assert ids[line["batch_row"], line["column"] :][: len(text)].tolist() == list(text)


def test_a_trace_is_verified_with_its_earlier_plan():
    build_plan(CONFIG | {"stages": CONFIG["stages"][:1]}, "short")
    list(Loader("short", data_rank=0, data_parallel_size=1, trace="trace"))
    expected = ask("verify", "plan", "--trace", "trace", "--earlier", "short")
    assert expected["notes"][-1]["ranges"] == [[0, 3]]
    for earlier in "short", ["short"], open_plan("short"):
        assert open_plan("plan").verify(trace="trace", earlier=earlier) == expected


@pytest.mark.parametrize("name", ["plan.json", "samples.npy"])
def test_damage_is_returned_and_not_raised(name):
    path = Path("plan", name)
    path.write_bytes(path.read_bytes()[:-9])
    verdict = open_plan("plan").verify()
    assert verdict == ask("verify", "plan", code=1)
    assert name in verdict["faults"][0]["message"]


def test_a_moved_store_is_found_even_from_another_working_folder(monkeypatch):
    expected = ask("show", "plan", "--step", 0)
    Path(".planfeed").rename("moved")
    plan = open_plan("plan", store="moved")
    shutil.copytree(ROOT / "tests/released/1/plan", "elsewhere/plan")
    monkeypatch.chdir("elsewhere")
    assert plan.show(0) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "keywords", "message"),
    [
        ("slices", {"steps": range(5, 8)}, "no step 7: the plan has 7"),
        ("slices", {"steps": range(-1, 2)}, "steps must be a whole number of at least 0, not -1"),
        ("slices", {"steps": "0:2"}, "steps must be a whole number"),
        ("slices", {"rank": 4}, "no rank 4: the mesh has 4"),
        ("slices", {"mesh": "dp=2"}, "mesh must be a dict"),
        ("slices", {"mesh": {"fsdp": 2}}, "mesh: no dimension is named"),
        ("show", {"step": 1.5}, "step must be a whole number"),
        ("show", {"step": 7}, "step 7"),
        ("show", {"step": 0, "rank": True}, "rank must be a whole number"),
        ("show", {"step": 0, "tokenizer": 3}, "tokenizer must be given by its path"),
        ("locate", {}, "Give file="),
        ("locate", {"file": "web.jsonl", "text": "a"}, "Give file="),
        ("locate", {"file": "web.jsonl", "ngram": 2}, "Give file="),
        ("locate", {"text": "a", "record": 0}, "Give file="),
        ("locate", {"file": ""}, "file must be a path, and it is empty"),
        ("locate", {"text": [1, 2]}, "text must be a string or a list of strings"),
        ("locate", {"text": "a", "ngram": 0}, "ngram must be a whole number of at least 1"),
        ("locate", {"text": "a", "column": "text"}, "column of a queries= file"),
        ("diff", {"other": None}, "other must be given by its path"),
        ("verify", {"deep": "no"}, "deep must be True or False"),
        ("verify", {"earlier": "plan"}, "earlier= goes with trace="),
    ],
)
def test_a_bad_argument_is_refused(method, keywords, message):
    with pytest.raises(PlanfeedError, match=message):
        getattr(open_plan("plan"), method)(**keywords)


def test_what_is_no_plan_is_refused_at_once():
    with pytest.raises(PlanfeedError, match="pln is not a plan"):
        open_plan("pln")


@pytest.mark.slow
def test_the_command_starts_without_the_audits():
    code = "import sys, planfeed.tools.cli; print(sorted({'numba', 'pyarrow'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
