"""How much of the machine this process may use. A container or a scheduler may allow far less than it has."""

import math
import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS = Path("/proc/self")


def usable_cores() -> int:
    """The cores that this process may run on, or its CPU quota, rounded up, if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        match _numbers_in(group, "cpu.max") or _numbers_in(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    """The machine's memory in bytes, or this process's limit if that is less."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups("memory"):
        sizes += _numbers_in(group, "memory.max") or _numbers_in(group, "memory.limit_in_bytes")
    return min(sizes)


def spare_memory() -> int:
    """The bytes that this process may still take, within `usable_memory` and `ulimit -v` and `-d`."""
    used = {}
    for line in _lines(_PROCESS / "status"):
        match line.split():
            case [name, kilobytes, "kB"]:
                used[name.removesuffix(":")] = 1024 * int(kilobytes)
    spare = usable_memory() - used.get("RssAnon", 0)
    for kind, name in (resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            spare = min(spare, limit - used.get(name, 0))
    return max(spare, 0)


def free_bytes(folder: Path) -> float:
    """The free space on a folder's disk, or infinity on a mount that reports no size."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else math.inf


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and of their parents, whose limits all apply to it."""
    groups: dict[str, Path] = {}  # by file system type: "cgroup" (v1) or "cgroup2"
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = Path(path)
    for line in _lines(_PROCESS / "mountinfo"):
        fields = line.split(" ")
        root, mount_point = fields[3:5]  # A container mounts only its own part of the tree.
        kind, _, options = fields[-3:]
        has_controller = kind == "cgroup2" or controller in options.split(",")
        if kind in groups and has_controller and groups[kind].is_relative_to(root):
            group = groups[kind].relative_to(root)
            yield from (mount_point / level for level in (group, *group.parents))


def _numbers_in(group: Path, *names: str) -> list[int]:
    """The limits in a cgroup's files. Where there is no limit, v2 has `max` and v1 has -1."""
    words = [word for name in names for line in _lines(group / name) for word in line.split()]
    return [int(word) for word in words if word.isdecimal()]


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    return []
