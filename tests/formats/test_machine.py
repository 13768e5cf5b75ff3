"""Threads and memory follow the limits of a container or a scheduler, however its cgroups are mounted."""

import os
import threading
from pathlib import Path

import pytest
from support import write_jsonl

from planfeed.formats import PlanfeedError
from planfeed.formats.common import machine
from planfeed.planner import build_plan

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


def confine(monkeypatch, line, root, kind, files):
    """Be on a node of 192 cores, in the cgroup of `line`, whose tree is mounted from `root` down."""
    mounts = f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 {root} {Path.cwd()}/mount rw shared:4 - {kind}\n"
    texts = {f"mount/{name}": text for name, text in files.items()}
    for name, text in (texts | {"self/cgroup": f"7:pids:/other\n{line}", "self/mountinfo": mounts}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}".rstrip() + "\n")
    monkeypatch.setattr(machine, "_PROCESS", Path("self"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(192)), raising=False)


def quota(group, microseconds):
    return {f"{group}/cpu.cfs_quota_us": microseconds, f"{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("line", "root", "kind", "files", "cores"),
    [
        ("0::/", "/", V2, {"cpu.max": "400000 100000"}, 4),
        ("0::/", "/", V2, {"cpu.max": "max 100000"}, 192),
        ("0::/", "/", V2, {"cpu.max": "10000 100000"}, 1),
        ("0::/", "/", V2, {"cpu.max": "50000000 100000"}, 192),
        ("0::/a/b", "/", V2, {"a/cpu.max": "125000 50000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/a", "/", V2, {"other/cpu.max": "100000 100000"}, 192),
        ("3:cpu,cpuacct:/a/b", "/", V1, quota("a", 200_000) | quota("a/b", -1), 2),
        ("3:cpu,cpuacct:/pod", "/pod", V1, quota(".", 600_000), 6),
        ("3:cpu,cpuacct:/pod/job", "/pod", V1, quota(".", 600_000) | quota("job", 500_000), 5),
        ("3:cpu,cpuacct:/elsewhere", "/pod", V1, quota(".", 600_000), 192),
    ],
)
def test_cores_follow_the_tightest_quota(monkeypatch, line, root, kind, files, cores):
    confine(monkeypatch, line, root, kind, files)
    assert machine.usable_cores() == cores


def test_ingest_starts_no_more_workers_than_the_quota(monkeypatch):
    confine(monkeypatch, "0::/", "/", V2, {"cpu.max": "200000 100000"})
    files = [write_jsonl(f"{number}.jsonl", [{"text": f"text {number}"}] * 500) for number in range(24)]
    names = set()

    def progress(*_):
        names.update(thread.name for thread in threading.enumerate())

    config = {"sources": {"a": files}, "tokenizer": "bytes", "seq_len": 64, "global_batch_size": 1}
    build_plan(config, None, progress=progress)
    assert 1 <= sum(name.startswith("planfeed-file") for name in names) <= 2
    assert 1 <= sum(name.startswith("planfeed-chunk") for name in names) <= 2


@pytest.mark.parametrize(
    ("line", "kind", "name"),
    [("0::/pod/a/b", V2, "memory.max"), ("4:memory:/pod/a/b", "cgroup x rw,memory", "memory.limit_in_bytes")],
)
def test_the_planner_keeps_to_half_of_a_memory_limit(monkeypatch, line, kind, name):
    confine(monkeypatch, line, "/pod", kind, {f"a/{name}": 2_000_000})
    config = {"sources": {"a": write_jsonl("a.jsonl", [{"tokens": [1]}])}, "seq_len": 4}
    with pytest.raises(PlanfeedError, match="limits.memory_bytes is 1,000,000"):
        build_plan(config | {"global_batch_size": 1}, None)
