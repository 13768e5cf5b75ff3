"""Training from a bucket: the same batches as from a disk, whatever the network does."""

import itertools
import logging
import pickle
import random
import shutil
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest
from support import plan, run_python, write_jsonl
from support.buckets import IMPATIENT, KEY_ID, SECRET
from support.corpora import assert_same_batches, described, plan_corpus, write_corpus
from support.random_runs import plan_leniently, random_run

from planfeed.executor import Loader
from planfeed.executor.cache.prefetch_threads import PrefetchThreads
from planfeed.formats import PlanfeedError

OUTPUTS = ["input_ids", "labels", "position_ids", "loss_mask", "cu_seqlens", "source_id"]


@pytest.fixture
def url(bucket):
    """A plan, its store and its data, copied to the bucket."""
    plan_corpus(600, shuffle={"window": 200})
    return bucket.upload("run", "run") + "/plan"


@pytest.mark.parametrize("seed", range(6))
def test_random_plans_give_the_batches_that_they_give_locally(bucket, seed, monkeypatch):
    Path("run").mkdir()
    monkeypatch.chdir("run")
    chance = random.Random(seed)
    plan_leniently(random_run(chance)[1] | {"store": "store"})
    monkeypatch.chdir("..")
    url, ranks = bucket.upload("run", "run") + "/plan", chance.choice([1, 2, 3])
    options = {"outputs": OUTPUTS, "data_parallel_size": ranks, "uneven": "pad", "trim": seed % 2 == 1}
    options |= {"data_rank": chance.randrange(ranks), "micro_batch_size": chance.choice([None, 1])}
    local = Loader("run/plan", **options)
    expected, states = zip(*((described(batch), local.state_dict()) for batch in local), strict=True)
    shutil.rmtree("run")

    loader = Loader(url, storage=bucket.storage, cache="cache" if seed % 3 else None, **options)
    assert [(described(batch), loader.state_dict()) for batch in loader] == list(
        zip(expected, states, strict=True)
    )
    number = chance.randrange(len(expected))
    loader = Loader(url, storage=bucket.storage, **options)
    assert described(loader.nth(number)) == expected[number]
    loader.load_state_dict(states[number])
    assert list(map(described, loader)) == list(expected[number + 1 :])


@pytest.mark.parametrize(
    ("records", "config"),
    [
        (
            [{"x": [n, n + 0.5], "y": n} for n in range(9)],
            {"fields": [{"name": "x", "dtype": "f32", "length": 2}]},
        ),
        (
            [{"prompt": "q" * n, "response": "a" * n} for n in range(1, 10)],
            {"layout": "encoder_decoder", "tokenizer": "bytes", "seq_len": 16},
        ),
    ],
)
def test_other_layouts(bucket, records, config):
    source = write_jsonl("data.jsonl", records)
    plan("run/plan", sources={"s": source}, store="run/store", global_batch_size=4, drop_last=False, **config)
    assert_same_batches(Loader(bucket.upload("run", "run") + "/plan", storage=bucket.storage))


def test_a_local_plan_is_told_that_its_store_and_data_are_in_a_bucket(bucket, url):
    places = {"store": f"{bucket.url}/run/store", "data": f"{bucket.url}/run/data"}
    assert_same_batches(Loader("run/plan", storage=bucket.storage, **places))
    assert bucket.sent(r"\.bin$")


@pytest.mark.parametrize("fault", ["drop", "503", "stall", "stall_body", "cut", "corrupt"])
def test_a_fault_in_each_file_changes_no_batch(bucket, url, fault):
    names = [
        "plan.json",
        "boundaries",
        "samples",
        "positions",
        "checksums",
        "steps",
        "shards.npy",
        "shards.jsonl",
    ]
    names += ["pages.npy", r"\.bin"]
    for name in names:
        bucket.fail(fault, name, method="GET", times=1 if "stall" in fault else 2)
    storage = bucket.storage | (IMPATIENT if "stall" in fault else {})
    assert_same_batches(Loader(url, storage=storage, cache="cache"))
    assert len(bucket.faults()) >= len(names)


def test_all_faults_at_once(bucket, url):
    faults = ["cut", "corrupt", "drop", "drop_reply", "503", "500"]
    bucket.fail_now_and_then(faults, chance=0.04)
    options = {"data_rank": 1, "data_parallel_size": 4}
    assert_same_batches(Loader(url, storage=bucket.storage, **options), **options)
    assert set(bucket.faults()) == set(faults)


def test_a_read_goes_on_from_its_last_byte(bucket, url):
    bucket.fail("cut", r"0\.bin", method="GET", times=5)
    assert_same_batches(Loader(url, storage=bucket.storage | {"retries": 1}))
    assert len(bucket.faults()) == 5
    assert bucket.sent(r"0\.bin") <= Path("run/data/0.bin").stat().st_size


def test_retries_come_to_an_end(bucket, url):
    loader = Loader(url, storage=bucket.storage | {"retries": 2})
    bucket.fail("503", "steps.npy")
    with pytest.raises(PlanfeedError, match="steps.npy, after 3 tries: HTTP 503 SlowDown"):
        loader.batch(0)
    assert len(bucket.faults()) == 3
    bucket.heal()
    assert_same_batches(loader)


def test_a_refused_login_fails_at_once(bucket, url):
    bucket.fail("403")
    with pytest.raises(PlanfeedError, match="plan.json was refused"):
        Loader(url, storage=bucket.storage)
    assert len(bucket.log) == 1


def test_a_missing_object_fails_at_once(bucket, url):
    with pytest.raises(PlanfeedError, match="other is not a plan"):
        Loader(f"{bucket.url}/other", storage=bucket.storage)
    assert len(bucket.log) == 1
    with pytest.raises(PlanfeedError, match="lies in no bucket that exists"):
        Loader("s3://mistyped/plan", storage=bucket.storage)
    shutil.rmtree("run")
    bucket.delete("run/data/1.bin")
    with pytest.raises(PlanfeedError, match="run/data/1.bin is missing"):
        list(Loader(url, storage=bucket.storage))


def test_content_that_changed_since_planning_is_refused(bucket, url):
    data = bytearray(Path("run/data/1.bin").read_bytes())
    data[100_000] ^= 1
    bucket.put("run/data/1.bin", bytes(data))
    local = iter(Loader("run/plan"))
    with pytest.raises(PlanfeedError, match="1.bin is damaged or has changed: its page at byte 98,112"):  # noqa: PT012
        for batch in Loader(url, storage=bucket.storage, cache="cache"):
            assert described(batch) == described(next(local))


def test_an_object_that_changes_in_mid_read_is_refused_even_without_hashes(bucket):
    plan_corpus(600, identity="index")
    url, other = bucket.upload("run", "run") + "/plan", Path("run/data/0.bin").read_bytes()[::-1]
    bucket.fail("cut", r"0\.bin", method="GET", times=1, then=lambda: bucket.put("run/data/0.bin", other))
    with pytest.raises(PlanfeedError, match="0.bin changed while it was read"):
        list(Loader(url, storage=bucket.storage))


def test_a_plan_that_is_replaced_under_a_loader_is_refused(bucket, url):
    loader = Loader(url, storage=bucket.storage)
    plan_corpus(600, shuffle={"window": 200}, seed=1)
    bucket.upload("run/plan", "run/plan")
    with pytest.raises(PlanfeedError, match="changed while it was read"):
        loader.batch(3)


@pytest.mark.parametrize("name", ["boundaries", "samples", "positions", "checksums", "steps", "shards"])
def test_damage_in_a_plan_is_refused_when_its_batch_is_due(bucket, url, name):
    data = bytearray(Path(f"run/plan/{name}.npy").read_bytes())
    data[-30] ^= 1
    bucket.put(f"run/plan/{name}.npy", bytes(data))
    local, loader = Loader("run/plan"), iter(Loader(url, storage=bucket.storage | {"retries": 1}))
    for number in range(0 if name == "shards" else len(local) - 1):
        assert described(next(loader)) == described(local.nth(number))
    with pytest.raises(PlanfeedError, match=f"Damage in .*{name}.npy"):
        next(loader)


def test_a_plan_is_read_by_range(bucket):
    manifest, _ = plan_corpus(600, stages=[{"steps": 3000}])
    loader = Loader(bucket.upload("run", "run") + "/plan", storage=bucket.storage)
    loader.seek(2990)
    assert [batch.step for batch in loader] == list(range(2990, 3000))
    assert described(loader.batch(1500)) == described(Loader("run/plan").batch(1500))
    assert all(each.range for each in bucket.log if each.method == "GET" and each.key.endswith(".npy"))
    assert bucket.sent("plan/.*npy") < 24 * manifest["slices"] / 100


def test_opening_reads_no_table_of_shards_and_a_batch_only_its_part(bucket):
    plan_corpus(300, files=300, shuffle=False, packing="concat")
    url, local = bucket.upload("run/plan", "plan"), Loader("run/plan")
    loader = Loader(url, storage=bucket.storage, store="run/store", data="run/data")
    assert {each.key for each in bucket.log if each.method == "GET"} == {"plan/plan.json"}
    assert described(loader.batch(len(local) - 1)) == described(local.batch(len(local) - 1))
    assert 0 < bucket.sent("shards.jsonl") < Path("run/plan/shards.jsonl").stat().st_size / 2
    assert_same_batches(loader)


def test_a_loop_follows_a_seek_and_leaves_no_thread(bucket, url):
    earlier = set(threading.enumerate())
    loader, local = Loader(url, storage=bucket.storage), Loader("run/plan")
    jumps, steps = {1: 15, 16: 2}, []
    for batch in itertools.islice(loader, 7):
        assert described(batch) == described(local.batch(batch.step))
        steps.append(batch.step)
        if batch.step in jumps:
            loader.seek(jumps[batch.step])
    assert steps == [0, 1, 15, 16, 2, 3, 4]
    for thread in set(threading.enumerate()) - earlier:
        if thread.name.startswith("planfeed"):
            thread.join(600)
            assert not thread.is_alive()


def test_a_loader_pickles_and_survives_a_fork(bucket, url):
    assert_same_batches(pickle.loads(pickle.dumps(Loader(url, storage=bucket.storage, cache="cache"))))
    program = f"""
import os
from planfeed.executor import Loader
batches = iter(Loader({url!r}, storage={bucket.storage!r}, cache="other"))
next(batches)
child = os.fork()
total = sum(int(batch["input_ids"].sum()) for batch in batches)
if child:
    os.waitpid(child, 0)
print(total, flush=True)
os._exit(0)
"""
    total = sum(int(batch["input_ids"].sum()) for batch in list(Loader("run/plan"))[1:])
    assert run_python(program).split() == [str(total)] * 2


def test_the_environment_counts_only_when_asked(bucket, url, monkeypatch):
    address = {"base_url": bucket.base_url}
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    with pytest.raises(PlanfeedError, match="needs a login"):
        Loader(url, storage=address)
    assert not bucket.log
    assert_same_batches(Loader(url, storage=address | {"credentials": "environment"}))

    monkeypatch.setenv("AWS_PROFILE", "no-such-profile")
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", "true")
    named = address | {
        "access_key_id": "${AWS_ACCESS_KEY_ID}",
        "secret_access_key": "${AWS_SECRET_ACCESS_KEY}",
    }
    assert_same_batches(Loader(url, storage=named))
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(PlanfeedError, match="storage.secret_access_key: .* AWS_SECRET_ACCESS_KEY is not set"):
        Loader(url, storage=named)


@pytest.mark.parametrize(
    ("storage", "message"),
    [
        ({"baseUrl": "x"}, "storage.baseUrl: unknown key. Did you mean 'base_url'"),
        ({SECRET: "x"}, "storage: unknown key"),
        ({"access_key_id": "x"}, "needs both"),
        ({"anonymous": True, "credentials": "environment"}, "exclude each other"),
        ({"credentials": SECRET}, "The choices are: environment"),
        ({"base_url": f"http://me:{SECRET}@127.0.0.1:1"}, "with no login"),
        ({"retries": -1}, "storage.retries"),
        ({"timeout": SECRET}, "storage.timeout"),
        (SECRET, "expected keys and values"),
    ],
)
def test_bad_settings_are_refused_without_being_quoted(storage, message):
    with pytest.raises(PlanfeedError, match=message) as caught:
        Loader("plan", storage=storage)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "given",
    [
        f"s3://me:{SECRET}@bucket/plan",
        f"s3://me:12/{SECRET}@bucket/plan",
        f"memory://me:{SECRET}/x@folder/plan",
        f"memory://me:x@{SECRET}/y@folder/plan",
        f"http://127.0.0.1:1/plan?key={SECRET}",
    ],
)
def test_a_secret_in_a_url_is_refused(given):
    with pytest.raises(PlanfeedError, match="holds a login or a query") as caught:
        Loader(given)
    assert SECRET not in str(caught.value)


def test_no_secret_reaches_a_log_an_error_a_state_or_a_file(bucket, url, caplog):
    caplog.set_level(logging.DEBUG)
    loader = Loader(url, storage=bucket.storage | {"retries": 1}, cache="cache", trace="trace")
    next(iter(loader))
    texts = [repr(loader), repr(vars(loader)), repr(vars(loader._plan)), str(loader.state_dict())]
    for fault in "403", "drop":
        bucket.heal()
        bucket.fail(fault)
        with pytest.raises(PlanfeedError) as caught:
            loader.batch(10)
        texts += traceback.format_exception(caught.value)
    assert "Authorization" in caplog.text
    texts += [caplog.text, *(str(path.read_bytes()) for path in Path().rglob("*") if path.is_file())]
    assert not [text for text in texts if SECRET in text or KEY_ID in text]


def test_any_fsspec_url():
    import fsspec

    plan_corpus(100)
    files = fsspec.filesystem("memory")
    files.put("run", root := f"/{Path.cwd().name}", recursive=True)
    assert_same_batches(Loader(f"memory://{root.strip('/')}/plan"))
    with pytest.raises(PlanfeedError, match="Cannot use nothing://a/plan/plan.json: Protocol not known"):
        Loader("nothing://a/plan")
    with pytest.raises(PlanfeedError, match="no chained URLs"):
        Loader("simplecache::memory://a/plan")


def test_a_loop_reads_each_part_of_the_plan_once(bucket):
    plan_corpus(600, global_batch_size=4, micro_batch_size=2)
    assert_same_batches(Loader(bucket.upload("run", "run") + "/plan", storage=bucket.storage))
    assert bucket.sent("samples.npy") < Path("run/plan/samples.npy").stat().st_size


@pytest.mark.parametrize("is_late", [False, True])
def test_an_outage_costs_one_round_of_retries_and_the_loop_can_go_on(bucket, url, monkeypatch, is_late):
    def advance_late(self, number, advance_to=PrefetchThreads.advance_to):
        self._wait(lambda: not self._unread)  # On a busy machine, it may give up before the loop waits.
        return advance_to(self, number)

    loader = Loader(url, storage=bucket.storage | {"retries": 2})
    bucket.fail("503", "steps.npy")
    with monkeypatch.context() as patch:
        if is_late:
            patch.setattr(PrefetchThreads, "advance_to", advance_late)
        with pytest.raises(PlanfeedError, match="steps.npy, after 3 tries"):
            next(iter(loader))
    assert len(bucket.faults()) == 3
    bucket.heal()
    assert_same_batches(loader)


@pytest.mark.parametrize(("name", "method"), [(r"\.bin", "HEAD"), ("pages.npy", "GET")])
def test_threads_that_wait_for_one_request_do_not_each_sit_through_its_retries(bucket, name, method):
    plan_corpus(1000, files=1, global_batch_size=32)
    url = bucket.upload("run", "run") + "/plan"
    with pytest.warns(UserWarning, match="The cache in"):  # So the batch takes a request for each slice.
        loader = Loader(url, storage=bucket.storage | {"retries": 4}, cache_bytes="100kB")
    bucket.fail("503", name, method=method)
    with pytest.raises(PlanfeedError, match="after 5 tries"):
        loader.batch(0)
    assert len(bucket.faults()) <= 3 * 5  # A thread that starts late asks afresh.
    bucket.heal()
    assert described(loader.batch(0)) == described(Loader("run/plan").batch(0))


def test_a_file_with_neither_hashes_nor_a_version_is_not_served_from_an_earlier_cache(monkeypatch):
    import fsspec

    monkeypatch.setattr("planfeed.formats.storage.fsspec_client._VERSIONS", ())
    files, root = fsspec.filesystem("memory"), Path.cwd().name
    plan_corpus(100, identity="index")
    for _ in range(2):
        Path("run/data/0.bin").write_bytes(Path("run/data/0.bin").read_bytes()[::-1])
        files.pipe({f"/{root}/{path.name}": path.read_bytes() for path in Path("run/data").iterdir()})
        assert_same_batches(Loader("run/plan", data=f"memory://{root}", cache="cache"))


@pytest.mark.parametrize("ending", ["interrupt", "exit"])
def test_a_stalled_server_keeps_no_process_from_ending(bucket, ending):
    plan_corpus(2000, shuffle=False, packing="concat")
    bucket.upload("run", "run")
    bucket.fail("stall", r"1\.bin")
    last = (Path("run/data/0.bin").stat().st_size // 2) // (16 * 1024) - 1  # The next batch needs 1.bin.
    program = f"""
import os, signal, threading, time
from planfeed.executor import Loader
signal.signal(signal.SIGINT, signal.default_int_handler)
storage = {bucket.storage | {"timeout": 3600}!r}
batches = iter(Loader("run/plan", data="{bucket.url}/run/data", storage=storage, cache_bytes="2MB"))
for step in range({last} + 1):
    time.sleep(0.01)
    next(batches)
if {ending == "interrupt"}:
    try:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        next(batches)
    except KeyboardInterrupt:
        print("interrupt")
else:
    time.sleep(0.3)
    print("exit")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=900)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, ending, "")


def test_the_right_to_read_objects_is_enough(bucket, url):
    """Without the right to list, a bucket refuses to say that a key is missing."""
    bucket.fail("403", r"^$|/shards/\w+/\w+$")
    assert_same_batches(Loader(url, storage=bucket.storage))


def test_an_expired_login_says_so(bucket, url):
    loader = Loader(url, storage=bucket.storage)
    bucket.fail("400", "steps.npy")
    with pytest.raises(PlanfeedError, match="login for .*steps.npy has expired"):
        loader.batch(0)
    assert len(bucket.faults()) == 1


def test_a_server_that_is_down_from_the_start_is_an_error_of_ours():
    plan_corpus(100)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        data = f"ftp://127.0.0.1:{closed.getsockname()[1]}/data"
        with pytest.raises(PlanfeedError, match="after 2 tries"):
            Loader("run/plan", data=data, storage={"retries": 1}).batch(0)


@pytest.mark.parametrize("folder", ["a b+c", "100%25 #1?", "données/語"])
def test_any_key(bucket, folder):
    write_corpus(f"run/data/{folder}", 20)
    sources = {"web": [*map(str, Path("run/data").rglob("*.idx"))]}
    plan("run/plan", sources=sources, store="run/store", seq_len=64, global_batch_size=32)
    assert_same_batches(Loader(bucket.upload("run", folder) + "/plan", storage=bucket.storage))
