"""Ctrl-C while something is stalled. No stall here ends by itself, so a wait that ignores Ctrl-C hangs."""

import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import COMMAND, numbered, plan_records, write_tokens
from support.commands import call

from planfeed.executor import Loader
from planfeed.formats.common import parallel, stopping
from planfeed.formats.storage import retry
from planfeed.planner import build_lock, build_plan

PATIENT = {"timeout": 3600, "retries": 1000}
SHAPE = {"seq_len": 16, "global_batch_size": 2}


@pytest.fixture(autouse=True)
def with_short_waits(monkeypatch, tmp_path):
    monkeypatch.setattr(stopping, "_TIDYING_SECONDS", 0.01)
    monkeypatch.setattr(parallel, "_CLOSING_SECONDS", 0.01)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@contextmanager
def interrupted():
    """Gives a function that presses Ctrl-C. However often it is called, the block is interrupted once."""
    handled = threading.Event()

    def handle(*_):
        if not handled.is_set():
            handled.set()
            raise KeyboardInterrupt

    def press():
        # Python misses a signal that comes just before a blocking call. A server in this process often
        # hits that moment, since it runs as soon as the main thread releases the GIL.
        while not handled.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            handled.wait(0.1)

    before = signal.signal(signal.SIGINT, handle)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield press
    finally:
        handled.set()
        signal.signal(signal.SIGINT, before)


def drafts():
    return list(Path().rglob(".planfeed-draft-*"))


def config_in(bucket, **more):
    for number in range(2):
        write_tokens(f"data/{number}.jsonl", numbered([20] * 10, first=200 * number))
    sources = {"web": bucket.upload("data", "data") + "/*.jsonl"}
    return SHAPE | {"sources": sources, "storage": bucket.storage | PATIENT} | more


def test_the_command_ends_quietly_during_a_stalled_download(bucket):
    Path("run.yaml").write_text(repr(config_in(bucket)))
    bucket.fail("stall_body", "1.jsonl", then=lambda: planner.send_signal(signal.SIGINT))
    planner = subprocess.Popen(
        [*COMMAND, "plan", "run.yaml", "-o", "plan"], stderr=subprocess.PIPE, text=True
    )
    message = planner.communicate()[1].strip()
    assert (planner.returncode, message.count("\n")) == (130, 0)
    assert message.startswith("Interrupted")
    assert not Path("plan").exists()
    assert not list(Path().rglob("download"))


@pytest.mark.parametrize(
    ("fault", "key", "method"),
    [
        ("stall_body", "1.jsonl", "GET"),
        ("stall", "shard.json", "HEAD"),
        ("stall", "payload.bin", "PUT"),
        ("stall", "plan/samples.npy", "PUT"),
    ],
)
def test_planning_stops_and_removes_its_drafts_and_can_go_on(bucket, monkeypatch, fault, key, method):
    monkeypatch.setattr(parallel, "_UNWINDING_SECONDS", 3600)  # Every thread must stop by itself.
    config = config_in(bucket, store=f"{bucket.url}/store")
    with interrupted() as press:
        bucket.fail(fault, key, method=method, then=press)
        build_plan(config, f"{bucket.url}/plan")
    assert not drafts()
    assert not bucket.keys("plan/plan.json")
    bucket.heal()
    made = build_plan(config, f"{bucket.url}/plan")
    assert made.fingerprint == build_plan(config | {"store": "fresh"}, None).fingerprint


def test_a_pause_between_tries_is_cut_short(bucket, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 3600)
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 3600)
    monkeypatch.setattr(stopping, "_TIDYING_SECONDS", 3600)
    monkeypatch.setattr(parallel, "_UNWINDING_SECONDS", 3600)
    config = config_in(bucket)
    with interrupted() as press:
        bucket.fail("503", "1.jsonl", then=press)
        build_plan(config, "plan")
    assert len(bucket.faults()) == 1


def test_one_file_s_error_does_not_wait_for_another_s_stall(bucket):
    Path("run.yaml").write_text(repr(config_in(bucket)))
    bucket.put("data/0.jsonl", b'{"tokens": [1]}\nnot json\n')
    bucket.fail("stall", "1.jsonl")
    answer = call("plan", "run.yaml", "-o", "plan")
    assert answer.code == 2
    assert "0.jsonl" in answer.err
    assert not drafts()


def test_tasks_on_an_executor_s_threads_stop_too(bucket):
    Path("run.yaml").write_text(repr(config_in(bucket)))
    with interrupted() as press, ThreadPoolExecutor(2) as executor:
        bucket.fail("stall_body", "1.jsonl", then=press)
        build_lock("run.yaml", executor=executor)
    assert not Path("run.lock").exists()


HANGING = """
import pathlib, signal, threading, time

def hang(record):
    if threading.current_thread().name.startswith("planfeed-chunk"):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while not pathlib.Path(__file__).with_name("freed").exists():
            time.sleep(0.01)
    return record
"""


def test_a_preprocess_that_hangs_is_left_behind(monkeypatch):
    monkeypatch.setattr(parallel, "_UNWINDING_SECONDS", 0.5)
    Path("hanging.py").write_text(HANGING)
    source = {"files": write_tokens("data.jsonl", [[1, 2, 3]]), "preprocess": "hanging:hang"}
    with pytest.raises(KeyboardInterrupt):
        build_plan(SHAPE | {"sources": {"web": source}}, "plan")
    Path("freed").touch()
    assert not list(Path().rglob("shard.json"))


@pytest.mark.parametrize(
    ("command", "key"),
    [
        (["bake", "-o", "baked"], "payload.bin"),
        (["fetch", "--steps", "0:2", "--cache", "cache"], "payload.bin"),
        (["verify", "--deep"], "payload.bin"),
        (["show", "--step", "0"], "payload.bin"),
        (["report", "-o", "report.html"], "offsets.npy"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_other_commands_stop(bucket, monkeypatch, command, key):
    monkeypatch.setattr(parallel, "_UNWINDING_SECONDS", 0.1)
    plan_records(numbered([20] * 10), "run/plan", store="run/store", **SHAPE)
    url = bucket.upload("run", "run") + "/plan"
    Path("storage.yaml").write_text(repr(bucket.storage | PATIENT))
    with interrupted() as press:
        bucket.fail("stall", key, method="GET", then=press)
        call(command[0], url, *command[1:], "--storage", "storage.yaml")
    assert not Path("baked/plan.json").exists()
    assert not Path("report.html").exists()


def test_a_loader_stops_and_can_go_on(bucket, monkeypatch):
    monkeypatch.setattr(parallel, "_UNWINDING_SECONDS", 0.1)
    plan_records(numbered([20] * 10), "run/plan", store="run/store", **SHAPE)
    loader = Loader(bucket.upload("run", "run") + "/plan", storage=bucket.storage | PATIENT)
    with interrupted() as press:
        bucket.fail("stall", "payload.bin", method="GET", then=press)
        list(loader)
    bucket.heal()
    bucket.closed.set()  # The stalled request fails, and is tried again.
    assert [each["input_ids"].tolist() for each in loader] == [
        each["input_ids"].tolist() for each in Loader("run/plan")
    ]


def test_a_planner_on_dask_does_not_wait_for_a_stalled_task(bucket, scheduler):
    Path("run.yaml").write_text(repr(config_in(bucket)))
    with interrupted() as press:
        bucket.fail("stall_body", "1.jsonl", then=press)
        call("ingest", "run.yaml", "--scheduler", scheduler)
    assert not Path("run.lock").exists()
    bucket.heal()
    bucket.closed.set()  # The task goes on, beside those of the next run.
    assert call("ingest", "run.yaml", "--scheduler", scheduler).code == 0
