"""Proof of a run."""

import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import numbered, plan, write_megatron
from support.commands import ask, call

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

SHAPE = {"seq_len": 8, "global_batch_size": 4, "micro_batch_size": 1}


@pytest.fixture(autouse=True)
def twelve_steps():
    plan(
        sources={"s": write_megatron("data", [[each] for each in numbered([3, 5, 8] * 30)])},
        stages=[{"steps": 12}],
        **SHAPE,
    )


def train(mesh, start=0, end=12, ranks=None, **options):
    for rank in ranks or range(np.prod(list(mesh.values()))):
        loader = Loader("plan", mesh=mesh, rank=rank, trace="trace", **options)
        loader.seek(start)
        for batch in loader:
            if batch.ends_step and batch.step == end - 1:
                break


def verdict(code, *flags):
    answer = ask("verify", "plan", "--trace", "trace", *flags, code=code)
    return [(each["kind"], each["ranges"]) for each in answer["faults"] or answer["notes"]]


@pytest.mark.slow
def test_a_run_that_was_killed_and_resumed_on_another_mesh_verifies():
    code = """
import os, signal, sys
from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
rank = int(sys.argv[1])
for batch in Loader("plan", mesh={"dp": 2}, rank=rank, trace="trace"):
    if (batch.step, batch.micro_step) == (7, rank):
        os.kill(os.getpid(), signal.SIGKILL)
"""
    assert [subprocess.run([sys.executable, "-c", code, rank]).returncode for rank in "01"] == [
        -signal.SIGKILL
    ] * 2
    assert verdict(0) == [("covered", [[0, 7]])]
    with next(Path("trace").iterdir()).open("a") as file:
        file.write("8 0 12ab")  # as if the kill came in the middle of a write
    train({"dp": 4, "cp": 2}, start=5, context_split="zigzag", dtype="int32")
    assert verdict(0) == [("covered", [[0, 12]]), ("restart", [[5, 8]])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "resume", "again"), [(2, 2, []), (10, 10, []), (14, 10, [[2, 4]]), (11, 10, [[2, 3]])]
)
def test_a_step_that_is_finished_after_a_restart_was_not_done_again(stop, resume, again):
    list(itertools.islice(Loader("plan", trace="trace"), stop))
    loader = Loader("plan", trace="trace")
    loader.seek(batch=resume)
    list(loader)
    assert verdict(0) == [("covered", [[0, 12]]), *([("restart", again)] if again else [])]


def test_a_url_is_not_taken_for_a_folder_to_trace_in():
    with pytest.raises(PlanfeedError, match="The trace must be a folder on this machine"):
        Loader("plan", trace="memory://bucket/trace")
    assert not Path("memory:").exists()


def test_a_changed_token_does_not_verify():
    unchecked = {"files": "data.idx", "identity": "index"}  # Else the loader itself would refuse it.
    plan(sources={"s": unchecked}, stages=[{"steps": 12}], **SHAPE)
    whole = Path("data.bin").read_bytes()
    tokens = np.memmap("data.bin", "<u2", "r+")
    tokens[Loader("plan").batch(6, 3)["input_ids"][0, 1] - 1] += 1
    train({"dp": 2})
    tokens[:] = np.frombuffer(whole, "<u2")
    assert verdict(1) == [("mismatch", [[6, 7]]), ("gap", [[6, 7]])]


@pytest.mark.slow
@pytest.mark.parametrize("missing", [0, 9, 23])
def test_a_missing_batch_does_not_verify(missing):
    train({"dp": 2}, ranks=[0])
    loader = Loader("plan", mesh={"dp": 2}, rank=1, trace="trace")
    list(itertools.islice(loader, missing))
    loader.seek(batch=missing + 1)
    list(loader)
    assert verdict(1) == [("gap", [[missing // 2, missing // 2 + 1]])]


def test_a_missing_rank_does_not_verify_unless_another_got_its_rows():
    Path("trace").mkdir()
    assert verdict(1) == [("missing_ranks", [])]
    train({"dp": 2, "tp": 2}, ranks=[0, 1])
    assert verdict(1) == [("missing_ranks", [[1, 2]]), ("gap", [[0, 12]])]
    train({"dp": 2, "tp": 2}, ranks=[2])
    assert verdict(0) == [("silent_ranks", []), ("covered", [[0, 12]])]


def test_a_repeat_without_a_restart_does_not_verify():
    loader = Loader("plan", trace="trace")
    list(loader)
    loader.seek(10)
    list(loader)
    assert verdict(1) == [("repeat", [[10, 12]])]


def test_two_processes_that_take_one_rank_do_not_pass_for_a_restart():
    for _ in zip(Loader("plan", trace="trace"), Loader("plan", trace="trace"), strict=True):
        time.sleep(0.001)
    assert verdict(1) == [("repeat", [[0, 12]])]


def test_a_trace_verifies_against_a_plan_that_was_extended():
    train({"dp": 1}, end=6)
    sources = {"new": write_megatron("new", [[[7] * 99]]), "s": "data.idx"}
    plan(sources=sources, stages=[{"steps": 6, "mix": {"s": 1}}, {"steps": 6, "mix": {"new": 1}}], **SHAPE)
    train({"dp": 2}, start=6, outputs=["input_ids", "source_id", "max_seqlen"])
    assert verdict(0) == [("covered", [[0, 12]])]


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "options"), [(14, {}), (12, {"micro_batch_size": 1})])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_step_may_be_finished_on_a_longer_plan_or_with_other_arguments(steps, options, lost):
    list(itertools.islice(Loader("plan", trace="trace"), 6))
    plan(sources={"s": "data.idx"}, stages=[{"steps": steps}], **SHAPE)
    loader = Loader("plan", trace="trace", **options)
    loader.seek(batch=6 + lost)
    list(loader)
    assert verdict(lost)[0] == (("gap", [[1, 2]]) if lost else ("covered", [[0, steps]]))


def test_batches_of_a_step_that_was_dealt_in_two_ways_do_not_add_up():
    list(itertools.islice(Loader("plan", trace="trace"), 5))
    loader = Loader("plan", trace="trace", micro_batch_size=2)
    loader.seek(batch=3)
    list(loader)
    assert verdict(1) == [("gap", [[1, 2]])]


def test_a_run_that_was_planned_again_verifies_with_its_earlier_plan():
    config = {"sources": {"s": "data.idx"}, "stages": [{"steps": 12}], **SHAPE}
    train({"dp": 2}, end=8)
    Path("plan").rename("old")
    plan(mesh={"dp": 2}, skip_steps=[[6, 8]], **config)  # Balanced, so even the same steps are dealt anew.
    train({"dp": 4}, start=5)
    assert "name that with --earlier" in call("verify", "plan", "--trace", "trace").out
    expected = [("superseded", [[6, 8]]), ("covered", [[0, 10]]), ("restart", [[5, 6]])]
    assert verdict(0, "--earlier", "old") == expected


def test_a_seek_to_a_later_stage_is_no_gap():
    plan(
        sources={"s": "data.idx"}, mix={"s": 1}, stages=[{"steps": 9}, {"name": "last", "steps": 3}], **SHAPE
    )
    loader = Loader("plan", trace="trace")
    for batch in loader:
        if batch.step == 3 and batch.ends_step:
            loader.seek(stage="last")
    assert verdict(0) == [("jump", [[4, 9]]), ("covered", [[0, 4], [9, 12]])]


def test_a_refused_seek_does_not_excuse_a_gap():
    stages = [{"steps": 9}, {"name": "last", "steps": 3}]
    plan(sources={"s": "data.idx"}, mix={"s": 1}, stages=stages, **SHAPE)
    ask("bake", "plan", "-o", "baked", "--steps", ":6")
    loader = Loader("baked", trace="trace")
    list(itertools.islice(loader, 8))
    with pytest.raises(PlanfeedError, match="step"):
        loader.seek(stage="last")
    loader = Loader("plan", trace="trace")
    loader.seek(9)
    list(loader)
    assert ("gap", [[2, 9]]) in verdict(1)
