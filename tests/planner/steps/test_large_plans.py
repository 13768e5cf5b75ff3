"""Plans of many chunks, which are finalized and written on threads while the next are mixed."""

import os
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import run, write_megatron_index, write_tokens

from planfeed.formats import CheckFailedError, PlanfeedError
from planfeed.planner import build_plan

RECORDS = 700_000
LENGTHS = np.random.default_rng(0).integers(1, 9, RECORDS)


def write_zeros(stem, lengths):
    with open(f"{stem}.bin", "wb") as file:
        file.truncate(2 * int(np.sum(lengths)))
    return write_megatron_index(stem, lengths, np.ones(len(lengths), int))


@pytest.fixture
def config():
    files = write_zeros("a", LENGTHS)
    return {"sources": {"a": {"files": files}}, "seq_len": 32, "global_batch_size": 8, "drop_last": False}


def dawdle(phase, done, total):
    """Lets the mixer get as far ahead of the writer as it may."""
    if phase == "plan":
        time.sleep(0.03)


def leftovers():
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("planfeed-finalize")]
    return [*threads, *Path().glob(".planfeed-draft*")]


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_a_slow_writer_still_writes_every_token_once(config, packing):
    manifest = build_plan(config | {"packing": packing}, "plan", progress=dawdle)
    _, record, start, end = np.load("plan/samples.npy").astype(np.int64).T
    assert np.array_equal(np.bincount(record, end - start), LENGTHS)
    assert np.array_equal(np.bincount(record, end**2 - start**2), LENGTHS**2)
    assert build_plan(config | {"packing": packing}, "again").files == manifest.files
    assert run("verify", "plan").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{}, {"mesh": {"dp": 2}}, {"seq_len": 2048, "global_batch_size": 512, "pack_window": 2000}],
    ids=["plain", "balanced", "large steps"],
)
def test_planning_stays_within_its_bound(config, change):
    assert_within_bound(config | change)


@pytest.mark.slow
def test_the_bound_holds_for_a_window_of_long_records():
    books = {"files": write_zeros("books", [2**20 - 1, 2**19, 20_000, 5]), "repeat": 20}
    assert_within_bound({"sources": {"a": books}, "seq_len": 32, "global_batch_size": 8})


def test_one_long_record_in_a_large_corpus_does_not_raise_the_bound_for_all():
    web = {"files": write_zeros("web", [2000] * 1000), "repeat": 250_000}
    config = {"sources": {"a": {"inputs": [web, write_zeros("book", [10**7])]}}, "stages": {"steps": 2}}
    config |= {"seq_len": 2048, "global_batch_size": 8, "limits": {"memory_bytes": "1GiB"}}
    assert build_plan(config, None).steps == 2


def assert_within_bound(config):
    build_plan(config, None)  # Compiling takes memory too.
    bounds = []

    def progress(phase, done, total):
        if phase == "memory":
            bounds.append(done)
            tracemalloc.reset_peak()
        dawdle(phase, done, total)

    tracemalloc.start()
    try:
        build_plan(config, "plan", progress=progress)
        assert 2**22 < tracemalloc.get_traced_memory()[1] < bounds[-1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_nothing_is_done_or_left_after_an_error(config, error):
    calls = []

    def progress(phase, done, total):
        dawdle(phase, done, total)
        if phase == "plan":
            calls.append(done)
            raise error

    with pytest.raises(error):
        build_plan(
            config | {"stages": {"steps": 10**12}, "limits": {"plan_bytes": 2**62}}, "plan", progress=progress
        )
    assert (len(calls), leftovers(), os.path.exists("plan")) == (1, [], False)


@pytest.mark.slow
def test_the_error_of_the_earlier_step_is_the_one_raised(config):
    """The mixer comes to the end of the epoch before the last piece is compared with the old plan's."""
    config |= {"seq_len": 64, "mix": {"a": 1}, "stages": {"steps": 10**6}}
    build_plan(config | {"stages": [{"steps": 5000}, {"steps": 1, "packing": "none"}]}, "old")
    config["sources"]["a"]["max_epochs"] = 1
    with pytest.raises(PlanfeedError, match="passes its max_epochs"):
        build_plan(config, None)
    with pytest.raises(CheckFailedError, match="step 5,000 changes"):
        build_plan(config, None, keep=("old", 5001), progress=dawdle)


@pytest.mark.slow
def test_of_several_damaged_indexes_the_first_is_named():
    files = [write_tokens(f"{number:02}.jsonl", [[1] * (number + 1)]) for number in range(20)]
    config = {"sources": {"a": {"files": files}}, "seq_len": 32, "global_batch_size": 1}
    build_plan(config, None)
    indexes = sorted(Path(".planfeed").resolve().rglob("offsets.npy"), key=lambda path: np.load(path)[-1])
    for path in indexes[11:]:
        path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(PlanfeedError, match=f"{indexes[11]} is missing or damaged"):
        build_plan(config, None)
