"""The shards that a process has open: opened when first needed, and never more than a cap."""

import mmap
import os
import resource
import weakref
from collections.abc import Mapping

import numpy as np

from planfeed.executor.read import libc
from planfeed.executor.read.spot_check import SpotCheck
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import explaining
from planfeed.formats.plan.directory import Plan

_MOST_MAPS = 16_384  # a quarter of what Linux allows a process by default


class OpenShards:
    """`handles[shard]` is 0, the address of a map, or the complement of a descriptor."""

    def __init__(self, plan: Plan, *, mapped: bool, cap: int | None) -> None:
        self.cap = cap or (_MOST_MAPS if mapped else _most_descriptors())
        # A new map takes no time or memory until it is used. `np.zeros` may clear memory that it had.
        count = plan.manifest.shards
        self.handles = np.frombuffer(mmap.mmap(-1, 8 * count or 1, mmap.MAP_PRIVATE), np.int64, count)
        self._plan, self._mapped = plan, mapped
        self._spot_check = SpotCheck(plan)
        self._open: dict[int, tuple[int, int]] = {}  # handle and size, the oldest first
        # Not at exit: a thread may still be reading then.
        weakref.finalize(self, _close_all, self._open).atexit = False

    def ensure(self, shards: Mapping[int, int]) -> None:
        """Have all of these open, each given with the position of the first token that is wanted of it.

        There must be no more of them than the cap.
        """
        for shard in shards:
            if shard in self._open:
                self._open[shard] = self._open.pop(shard)
        closed = [shard for shard in shards if shard not in self._open]
        while len(self._open) + len(closed) > self.cap:
            oldest = next(iter(self._open))
            self.handles[oldest] = 0
            _close(*self._open.pop(oldest))

        def open_one(shard: int) -> None:
            self._open[shard] = self._open_payload(shard, shards[shard])
            self.handles[shard] = self._open[shard][0]

        in_parallel(open_one, closed, self._spot_check.width)

    def close(self) -> None:
        self.handles[list(self._open)] = 0
        _close_all(self._open)

    def _open_payload(self, shard: int, position: int) -> tuple[int, int]:
        line = self._plan.shard(shard)
        path = self._plan.checked_payload(shard, line)
        size, first_byte, width = (
            self._plan.shards[name].item(shard) for name in ("size", "first_byte", "width")
        )
        with explaining("read", path):
            descriptor = os.open(str(path), os.O_RDONLY | os.O_NONBLOCK)
            try:
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
                self._spot_check.check(shard, line, descriptor, first_byte + position * width)
                return (libc.map_descriptor(descriptor, size) if self._mapped else ~os.dup(descriptor)), size
            finally:
                os.close(descriptor)


def _most_descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_MAPS if limit == resource.RLIM_INFINITY else max(1, min(_MOST_MAPS, limit // 4))


def _close(handle: int, size: int) -> None:
    if handle > 0:
        libc.unmap(handle, size)
    else:
        os.close(~handle)


def _close_all(opened: dict[int, tuple[int, int]]) -> None:
    while opened:
        _close(*opened.popitem()[1])
