"""The cache: what it fetches, by the server's log, and what it keeps, by the disk."""

import itertools
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
import zlib
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from support import run_python
from support.commands import ask, call
from support.corpora import assert_same_batches, described, disk_usage, plan_corpus

from planfeed.executor import Loader
from planfeed.executor.cache import prefetch_threads
from planfeed.formats import PlanfeedError

PAYLOADS = r"\.bin$"

# Each rank takes a step when it is told to, as ranks do that wait for each other's gradients.
RANK = """
import json, sys, zlib
from planfeed.executor import Loader
loader = Loader(**json.loads(sys.argv[1]))
for batch in loader:
    print(zlib.crc32(batch["input_ids"]), flush=True)
    sys.stdin.readline()
"""


@contextmanager
def running_rank(**options):
    command = [sys.executable, "-c", RANK, json.dumps(options)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as rank:
        try:
            yield rank
        finally:
            rank.kill()


def in_bucket(bucket):
    """The plan stays local, which spares the test's server most requests."""
    bucket.upload("run", "run")
    places = {"store": f"{bucket.url}/run/store", "data": f"{bucket.url}/run/data"}
    return {"plan": "run/plan", "storage": bucket.storage, **places}


def flags(bucket):
    return [word for pair in bucket.storage.items() for word in ("--storage", "=".join(pair))]


def times_fetched(bucket):
    """For each page of 4,088 bytes."""
    counts = Counter()
    for each in bucket.log:
        if each.method == "GET" and re.search(PAYLOADS, each.key):
            first, last = map(int, re.findall(r"\d+", each.range))
            counts.update((each.key, page) for page in range(first // 4088, last // 4088 + 1))
    return counts


def paced(loader):
    """As a trainer's steps do, leave the loader time to read as far ahead in the plan as it means to."""
    for batch in loader:
        yield batch
        (ahead,) = loader._reader()._running
        while ahead._runs_to_read():
            with ahead._changed:
                ahead._changed.notify_all()  # It may have last looked when the cache was emptier.
            time.sleep(0.001)


def wait_for_threads():
    for thread in threading.enumerate():
        if thread.name == "planfeed-lookahead":
            thread.join(60)


def test_a_node_with_a_quarter_of_the_data_fetches_it_about_once_and_stays_under_its_cap(bucket):
    """Runs have 16 pages, so the bound holds even if timing has each page on an edge fetched twice."""
    config = {"shuffle": {"window": 1056}, "seq_len": 2048, "global_batch_size": 64}
    _, size = plan_corpus(18_000, files=16, mean=1000, **config)
    assert ask("info", "run/plan")["cache_bytes"] <= size // 4
    options = in_bucket(bucket) | {"cache": "cache", "cache_bytes": size // 4}
    mesh = {"dp": 2, "tp": 2}
    with ExitStack() as stack:
        ranks = [stack.enter_context(running_rank(**options, rank=rank, mesh=mesh)) for rank in range(4)]
        most = 0
        for batches in zip(*(Loader("run/plan", rank=rank, mesh=mesh) for rank in range(4)), strict=True):
            for rank, batch in zip(ranks, batches, strict=True):
                assert int(rank.stdout.readline()) == zlib.crc32(batch["input_ids"])
            most = max(most, disk_usage("cache") if batch.step % 4 == 0 else 0)
            for rank in ranks:
                rank.stdin.write("\n")
        assert [rank.wait(60) for rank in ranks] == [0] * 4
    assert size / 8 < most <= size // 4
    assert 0.99 * size < bucket.sent(PAYLOADS) <= bucket.sent() <= 1.1 * size


@pytest.mark.parametrize(
    ("config", "share"),
    [
        ({"shuffle": True}, 1.1),
        ({"shuffle": False, "packing": "concat"}, 0.3),
        ({"shuffle": False, "pack_window": 300}, 0.4),
        ({"shuffle": {"window": 600}}, 0.6),
        ({"shuffle": {"window": 256}}, 0.6),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_cache_that_a_plan_states_fetches_each_block_once_a_pass(bucket, config, share):
    _, size = plan_corpus(4000, **config)
    needed = ask("info", "run/plan")["cache_bytes"]
    assert needed < share * size
    assert_same_batches(paced(Loader(**in_bucket(bucket), cache="cache", cache_bytes=f"{needed / 1000}kB")))
    counts = Counter(times_fetched(bucket).values())
    assert counts.keys() <= {1, 2}
    edges = counts[1] / 50 if "window" in str(config["shuffle"]) else 0  # Two runs of records share each.
    assert counts[2] <= edges
    assert disk_usage("cache") <= needed
    with pytest.warns(UserWarning, match=f"needs {needed:,} to fetch each block once"):
        Loader(**in_bucket(bucket), cache="cache", cache_bytes=needed - 1)


def test_a_loop_does_not_outrun_what_it_has_told_the_cache(bucket, monkeypatch):
    """The cache would keep the blocks of past steps, and evict those of the next."""
    plan_corpus(2000, shuffle=False, pack_window=300)
    wants_of = prefetch_threads.wants_of
    monkeypatch.setattr(prefetch_threads, "wants_of", lambda known: time.sleep(1) or wants_of(known))
    needed = ask("info", "run/plan")["cache_bytes"]
    assert_same_batches(paced(Loader(**in_bucket(bucket), cache="cache", cache_bytes=needed)))
    assert set(times_fetched(bucket).values()) == {1}


def test_a_second_pass_and_a_second_plan_fetch_nothing(bucket):
    _, size = plan_corpus(1000, stages=[{"epochs": 2}])
    assert_same_batches(Loader(**in_bucket(bucket), cache="cache"))
    assert bucket.sent(PAYLOADS) == size
    plan_corpus(1000, seed=5)
    bucket.log.clear()
    assert_same_batches(Loader(**in_bucket(bucket), cache="cache"))
    assert not bucket.log


@pytest.mark.filterwarnings("ignore:The cache in")
@pytest.mark.parametrize("cache", ["cache", None])
def test_the_block_that_is_needed_latest_is_evicted(bucket, cache):
    """On a loop, evicting the oldest or the least recently used would lose each block before its next use."""
    _, size = plan_corpus(500, shuffle=False, packing="concat", global_batch_size=2, stages=[{"epochs": 8}])
    assert_same_batches(paced(Loader(**in_bucket(bucket), cache=cache, cache_bytes=0.9 * size + 0.5)))
    assert size < bucket.sent(PAYLOADS) < 5 * size


@pytest.mark.filterwarnings("ignore:The cache in")
@pytest.mark.parametrize("cache_bytes", [1, 30_000, 100_000, 10**30])
def test_a_cache_of_any_size_gives_the_same_batches_and_removes_nothing_but_its_own(cache_bytes):
    plan_corpus(300)
    Path("run/data/blocks").mkdir()
    Path("run/data/blocks/notes.txt").write_text("not the cache's")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert_same_batches(Loader("run/plan", cache="run/data", cache_bytes=cache_bytes))
    assert {path: path.read_bytes() for path in before} == before
    assert disk_usage("run/data/blocks") <= cache_bytes + 4096


def test_a_rank_killed_in_mid_download_holds_up_no_other(bucket):
    plan_corpus(1000)
    options = in_bucket(bucket) | {"cache": "cache"}
    options["storage"] |= {"timeout": 3600}  # A claim that outlived the kill would hang the test.
    is_stalled = threading.Event()
    bucket.fail("stall_body", r"0\.bin", method="GET", times=1, then=is_stalled.set)
    with running_rank(**options) as rank:
        assert is_stalled.wait(300)
        threading.Timer(0.5, rank.kill).start()  # By then the other is waiting for its blocks.
        assert_same_batches(Loader(**options))
    assert rank.wait() == -signal.SIGKILL


def test_a_rank_that_hangs_holds_up_another_for_one_timeout(bucket):
    plan_corpus(200)
    options, is_stalled = in_bucket(bucket) | {"cache": "cache"}, threading.Event()
    bucket.fail("stall_body", r"0\.bin", method="GET", times=1, then=is_stalled.set)
    with running_rank(**options | {"storage": bucket.storage | {"timeout": 3600}}):
        assert is_stalled.wait(300)
        assert_same_batches(Loader(**options | {"storage": bucket.storage | {"timeout": 1}}))


@pytest.mark.parametrize("spoil", [lambda data: data[:-5], lambda data: b"", lambda data: data[::-1]])
def test_a_spoiled_cache_is_fetched_again(bucket, spoil):
    plan_corpus(300)
    options = in_bucket(bucket) | {"cache": "cache"}
    list(Loader(**options))
    wait_for_threads()  # The last of them removes a file.
    for path in Path("cache").rglob("*"):
        if path.is_file():
            path.write_bytes(spoil(path.read_bytes()))
    assert_same_batches(Loader(**options))
    bucket.log.clear()
    assert_same_batches(Loader(**options))
    assert not bucket.sent(PAYLOADS)


def test_blocks_under_each_others_names_are_not_trusted():
    plan_corpus(300)
    list(Loader("run/plan", cache="cache"))
    first, second, *_ = sorted(Path("cache/blocks").iterdir())
    first.write_bytes(second.read_bytes())
    assert_same_batches(Loader("run/plan", cache="cache"))


def test_a_block_that_is_there_and_does_not_open_is_replaced_in_a_folder_of_any_name():
    plan_corpus(300)
    options = {"cache": "café 東京"}
    list(Loader("run/plan", **options))
    wait_for_threads()
    block = min(Path(options["cache"], "blocks").iterdir())
    whole = block.read_bytes()
    block.unlink()
    with socket.socket(socket.AF_UNIX) as unopenable:
        unopenable.bind(str(block))
    assert_same_batches(Loader("run/plan", **options))
    assert block.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_refused_at_first_and_survived_later():
    plan_corpus(300)
    Path("file").touch()
    with pytest.raises(PlanfeedError, match="Cannot use the cache .*file"):
        Loader("run/plan", cache="file")
    with pytest.raises(PlanfeedError, match="must be a folder on this machine"):
        Loader("run/plan", cache="s3://bucket/cache")
    loader = Loader("run/plan", cache="cache")
    loader.batch(0)
    Path("cache").rename("gone")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")  # The garbage collector may warn of other tests' sockets.
        warnings.simplefilter("always", UserWarning)
        assert_same_batches(loader)
    assert ["Cannot write to the cache" in str(each.message) for each in caught] == [True]


def test_fetch_warms_some_steps_of_some_ranks(bucket):
    _, size = plan_corpus(3000, shuffle={"window": 200}, mesh={"dp": 4, "tp": 2})
    url = bucket.upload("run", "run") + "/plan"
    command = ["fetch", url, "--steps", "20:30", "--ranks", "2:6", "--cache", "cache", *flags(bucket)]
    first = ask(*command)
    assert first["fetched_bytes"] == first["bytes"] == bucket.sent(PAYLOADS) < size / 4
    assert ask(*command) == first | {"fetched_bytes": 0}
    bucket.log.clear()
    for rank, step in itertools.product([2, 5], range(20, 30)):
        batch = Loader(url, storage=bucket.storage, cache="cache", rank=rank, mesh={"dp": 4, "tp": 2}).batch(
            step
        )
        assert described(batch) == described(
            Loader("run/plan", rank=rank, mesh={"dp": 4, "tp": 2}).batch(step)
        )
    assert not bucket.sent(PAYLOADS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cache-bytes", "100kB"], "do not fit in the cache"),
        (["--cache-bytes", "lots"], "'--cache-bytes': expected a whole number"),
        (["--steps", "5"], "expected A:B"),
        (["--steps", "5:5"], "empty or out of range"),
        (["--steps", "0:99999"], "the plan has 0:"),
        (["--ranks", "0:8"], "see --mesh"),
    ],
)
def test_fetch_refuses(arguments, message):
    plan_corpus(300)
    answer = call("fetch", "run/plan", "--cache", "cache", *arguments)
    assert answer.code == 2
    assert message in answer.err


def test_a_program_that_ends_inside_a_loop_stops_the_threads_first():
    """One that is in a kernel as the interpreter ends would abort the process."""
    plan_corpus(600)
    program = """
import atexit, threading
atexit.register(lambda: [each.join(20) or print(each.is_alive()) for each in threads])  # It runs last.
from planfeed.executor import Loader
batches = iter(Loader("run/plan", cache="cache"))
next(batches)
threads = [each for each in threading.enumerate() if each.name.endswith(("lookahead", "prefetch"))]
"""
    assert run_python(program).split() == ["False"] * 3
