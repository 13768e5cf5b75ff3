"""`planfeed gc`: what it removes, and all that it must not."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, steps_of, write_jsonl
from support.chats import write_tokenizer
from support.commands import ask, call

from planfeed.formats.shards import uses
from planfeed.formats.storage.atomic import drafting
from planfeed.planner import build_lock, build_plan
from planfeed.tools.gc import collect

STORE = Path(".planfeed")
DAY = 86_400


def config(name, **keys):
    """A run with a data file of its own."""
    if not Path(f"{name}.jsonl").exists():
        write_jsonl(f"{name}.jsonl", [{"text": f"{name} {n}", "score": n} for n in range(20)])
    source = {"files": f"{name}.jsonl", "columns": ["score"]}
    return {"seq_len": 16, "global_batch_size": 2, "tokenizer": "bytes", "sources": {"s": source}} | keys


def make(name, **keys):
    return build_plan(config(name, **keys), name, force=True)


def files(folder=STORE):
    """The size of each file of a store, but for the records of use."""
    found = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: path.stat().st_size for name, path in found.items() if not name.startswith("uses/")}


def count(kind):
    return len(list(STORE.glob(f"{kind}/??/*")))


def let_pass(seconds):
    for path in STORE.rglob("*"):
        then = path.lstat().st_mtime - seconds
        os.utime(path, (then, then), follow_symlinks=False)


def clean(*keep, older_than="0", store=STORE):
    return ask("gc", store, "--keep", *keep, "--older-than", older_than, "--delete")


@pytest.mark.slow
def test_it_lists_and_then_removes_just_what_no_plan_or_lock_needs():
    for family in "qwen", "mistral":
        write_tokenizer(family)
    make("a", tokenizer="qwen")
    build_lock(config("b"), "b.lock")
    needed = {name for name in files() if not name.startswith("memos")}
    make("c", tokenizer="mistral")
    draft = STORE / "drafts" / f".planfeed-draft-{'0' * 8}-{'0' * 32}"
    write_jsonl(draft / "payload.bin", [1])
    before = files()
    assert ask("gc", STORE, "--keep", "a", "b.lock")["unneeded"] == []

    let_pass(2 * DAY)
    listed = ask("gc", STORE, "--keep", "a", "b.lock")
    assert {each["kind"] for each in listed["unneeded"]} == {
        "shards",
        "columns",
        "tokenizers",
        "drafts",
        "memos",
    }
    assert listed["unneeded_bytes"] == sum(size for name, size in before.items() if name not in needed)
    assert ask("gc", STORE, "--keep", "a", "--keep", "b.lock") == listed
    assert ask("gc", STORE, "--keep", "a", "--older-than", "3 days")["unneeded"] == []
    assert listed["unneeded"][0]["path"] in call("gc", STORE, "--keep", "a", "b.lock").out
    assert files() == before

    assert clean("a", "b.lock", older_than="1d") == listed | {"deleted": True}
    assert files().keys() == needed
    assert ask("verify", "a", "--deep")["ok"]
    build_plan(config("b"), "b", locked="b.lock")
    make("c", tokenizer="mistral")
    assert ask("verify", "c", "--deep")["ok"]


@pytest.mark.parametrize("kept", ["plan", "run.lock", "baked"])
def test_a_released_plan_or_lock_keeps_its_shards(kept):
    shutil.copytree(ROOT / "tests/released/1", ".", dirs_exist_ok=True)
    before = files("store/shards")
    make("other", store="store")
    assert clean(kept, store="store")["notes"] == []
    assert files("store/shards") == before


USES = {
    "ingest": lambda: build_plan(config("b"), None),
    "lock": lambda: build_plan(config("b"), None, locked="b.lock"),
    "old plan": lambda: build_plan("b", None),
    "executor": lambda: build_plan(config("b"), None, executor=ThreadPoolExecutor(1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
def test_what_a_planner_only_found_in_the_store_is_spared(use):
    for name in "abc":
        make(name)
    build_lock(config("b"), "b.lock")
    let_pass(2 * DAY)
    USES[use]()
    clean("a", older_than="1d")
    assert (count("shards"), count("columns")) == (2, 2)
    assert ask("verify", "b", "--deep")["ok"]
    assert bool(count("memos")) == (use in ("ingest", "executor"))


@pytest.mark.slow
def test_workers_on_dask_record_what_they_use(scheduler):
    for name in "abc":
        make(name)
    Path("b.json").write_text(json.dumps(config("b")))
    let_pass(2 * DAY)
    assert call("plan", "b.json", "--dry-run", "--scheduler", scheduler).code == 0
    clean("a", older_than="1d")
    assert (count("shards"), count("columns"), ask("verify", "b")["ok"]) == (2, 2, True)


@pytest.mark.slow
@pytest.mark.parametrize("is_on_this_host", [True, False])
def test_a_planner_is_safe_however_long_it_runs(monkeypatch, is_on_this_host):
    for name in "abc":
        make(name)
    let_pass(2 * DAY)
    monkeypatch.setattr(uses, "_HEARTBEAT_SECONDS", 0.01)
    answers = []

    def progress(phase, done, total):
        if phase == "plan" and not answers:
            let_pass(3 * DAY)
            while not any(time.time() - path.stat().st_mtime < DAY for path in STORE.rglob("*.alive")):
                time.sleep(0.01)
            with monkeypatch.context() as patch:
                patch.setattr(uses, "HOST", uses.HOST if is_on_this_host else "0" * 8)
                answers.append(clean("a"))

    build_plan(config("b"), "new", progress=progress)
    assert "A planner is running" in answers[0]["notes"][0]
    clean("a", older_than="1h")  # It looked the shard up days ago, and has only just ended.
    assert count("shards") == 2
    assert ask("verify", "new", "--deep")["ok"]


def test_a_planner_that_comes_during_a_removal_waits_and_makes_the_shard_again(monkeypatch):
    make("a")
    make("b")
    steps = steps_of("b")
    is_waiting = threading.Event()
    monkeypatch.setattr(uses, "pause", lambda seconds: (is_waiting.set(), time.sleep(0.01)))
    remove = collect.remove
    with ThreadPoolExecutor(1) as pool:
        planners = []

        def remove_late(root, thing, trash):
            if thing.kind == "shards":
                planners.append(pool.submit(build_plan, config("b"), "new"))
                assert is_waiting.wait(300)
            remove(root, thing, trash)

        monkeypatch.setattr(collect, "remove", remove_late)
        clean("a")
        planners[0].result()
    assert steps_of("new") == steps


@pytest.mark.slow
def test_killed_processes_hold_up_nothing():
    make("a")
    make("b")
    program = """
import os, pathlib
from planfeed.formats.shards import uses
store = pathlib.Path(".planfeed")
with uses.planning_in(store), uses.announcing(store, uses.REMOVERS):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    make("c")
    assert clean("a")["notes"] == []
    assert count("shards") == 1


def test_a_draft_in_use_is_spared():
    make("a")
    with drafting(STORE / "drafts") as draft:
        (draft / "download").write_text("half")
        let_pass(2 * DAY)
        clean("a")
        assert (draft / "download").exists()


def test_other_files_and_links_are_left_alone():
    for name in "abcd":
        make(name)
    unneeded = [each["path"] for each in ask("gc", STORE, "--keep", "a", "--older-than", "0")["unneeded"]]
    annotated, linked, _ = (STORE / name for name in unneeded if name.startswith("shards"))
    for path in annotated / "notes.txt", STORE / "README", STORE / "shards/mine", STORE / "drafts/mine/file":
        write_jsonl(path, [1])
    for number, path in enumerate([linked, STORE / "memos"]):
        path.rename(f"outside{number}")
        path.symlink_to(Path(f"outside{number}").absolute())
    outside = [files("outside0"), files("outside1"), files(annotated)]
    assert len(clean("a")["foreign"]) == 5
    assert [files(linked), files(STORE / "memos"), files(annotated)] == outside
    assert {"README", "shards/mine", "drafts/mine/file"} < files().keys()
    assert count("shards") == 3


def test_it_refuses_what_it_cannot_be_sure_of():
    make("a")
    make("b")
    build_lock(config("b"), "b.lock")
    assert call("bake", "a", "-o", "baked").code == 0
    Path("b.lock").write_text(Path("b.lock").read_text().replace('"records": 20', '"records": 21'))
    Path("b/shards.jsonl").write_text("")
    write_jsonl("mine/shards/0.jsonl", [1])
    before = files(".")
    for arguments, message in [
        *(
            ([STORE, "--keep", "a", kept], "nothing is removed")
            for kept in ("b", "b.lock", "typo", "a.jsonl")
        ),
        *(([store, "--keep", "a"], "is not a store") for store in ("mine", "a", "typo")),
        *(([store, "--keep", "b"], "belongs to a baked plan") for store in ("baked", "baked/store")),
        ([STORE], "--keep"),
        ([STORE, "--keep", ""], "empty"),
        *(([STORE, "--keep", "a", "--older-than", age], "and a unit") for age in ("7", "-1d", "5ms")),
    ]:
        answer = call("gc", "--older-than", "0", *arguments, "--delete")
        assert (answer.code, message in answer.err) == (2, True), answer
    assert files(".") == before


@pytest.mark.slow
def test_it_says_if_a_kept_plan_has_another_store():
    make("a")
    make("b", store="elsewhere")
    assert f"{Path('b').absolute()} does not use this store" in call("gc", STORE, "--keep", "a", "b").err


def test_a_download_stays_while_a_plan_names_it():
    wanted, other = (STORE / "downloads" / (digit * 32) / "train.bin" for digit in "01")
    for path in wanted, other:
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(range(200)))
    source = {"files": str(wanted), "dtype": "uint8", "record_length": 10}
    make("a", sources={"s": source})
    steps = steps_of("a")
    clean("a")
    assert (steps_of("a"), other.exists()) == (steps, False)


@pytest.mark.slow
def test_a_store_in_a_bucket(bucket):
    store = f"{bucket.url}/store"
    keys = {"store": store, "storage": bucket.storage}
    storage = [f"--storage={key}={value}" for key, value in bucket.storage.items()]
    build_plan(config("a", **keys), f"{bucket.url}/a")
    build_lock(config("b", **keys), "b.lock")
    kept = [f"{bucket.url}/a", bucket.put("b.lock", Path("b.lock").read_bytes()), *storage]
    needed = bucket.keys("store/shards")
    make("c", **keys)
    steps = steps_of("c", storage=bucket.storage)
    assert ask("gc", store, "--keep", *kept)["unneeded"] == []

    bucket.fail(403, "offsets.npy", method="DELETE")
    assert call("gc", store, "--keep", *kept, "--older-than", "0", "--delete").code == 2
    bucket.heal()
    rest = {key.rpartition("/")[2] for key in bucket.keys("store/shards") if key not in needed}
    assert ("offsets.npy" in rest, "shard.json" in rest) == (True, False)
    make("c", **keys)
    assert steps_of("c", storage=bucket.storage) == steps

    clean(*kept, store=store)
    assert bucket.keys("store/shards") == needed
    bucket.fail(403, method="PUT")  # A login that may only read can still plan.
    build_plan(config("b", **keys), "b", locked="b.lock")
    build_plan(config("a", **keys), None)


def test_a_planner_says_when_a_full_store_cannot_record_what_it_uses(monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fingerprint = make("first").fingerprint
    monkeypatch.setattr(uses, "write_whole", no_space)
    with pytest.warns(UserWarning, match="is full.*gc --delete"):
        assert make("first").fingerprint == fingerprint
