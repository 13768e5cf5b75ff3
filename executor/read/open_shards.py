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

_MAX_MAPS = 16_384  # a quarter of what Linux allows a process by default


class OpenShards:
    """Opens shards for kernels, and closes the least recently requested ones to stay within `cap`.

    `handles[shard]` is 0 if the shard is closed, the address of its map if positive, and `~descriptor`
    if negative.
    """

    def __init__(self, plan: Plan, *, use_maps: bool, cap: int | None) -> None:
        self.cap = cap or (_MAX_MAPS if use_maps else _max_descriptors())
        # An anonymous map costs nothing until it is used, while `np.zeros` may have to clear memory.
        count = plan.manifest.shards
        self.handles = np.frombuffer(mmap.mmap(-1, 8 * count or 1, mmap.MAP_PRIVATE), np.int64, count)
        self._plan = plan
        self._use_maps = use_maps
        self._spot_check = SpotCheck(plan)
        self._open: dict[int, tuple[int, int]] = {}  # handle and size, the oldest first
        # Close on garbage collection but not at exit, when a thread may still be reading.
        weakref.finalize(self, _close_all, self._open).atexit = False

    def ensure_open(self, shards: Mapping[int, int]) -> None:
        """Open at most `cap` shards. Each comes with the position of a wanted token, for the spot check."""
        for shard in shards:
            if shard in self._open:
                self._open[shard] = self._open.pop(shard)  # This makes it the newest.
        closed = [shard for shard in shards if shard not in self._open]
        while len(self._open) + len(closed) > self.cap:
            oldest = next(iter(self._open))
            self.handles[oldest] = 0
            _close(*self._open.pop(oldest))

        def open_one(shard: int) -> None:
            self._open[shard] = self._open_payload(shard, shards[shard])
            self.handles[shard] = self._open[shard][0]

        in_parallel(open_one, closed, self._spot_check.threads)

    def close(self) -> None:
        self.handles[list(self._open)] = 0
        _close_all(self._open)

    def _open_payload(self, shard: int, position: int) -> tuple[int, int]:
        """Open and spot-check a shard's tokens. Return the handle and the file's size."""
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
                handle = libc.map_descriptor(descriptor, size) if self._use_maps else ~os.dup(descriptor)
                return handle, size
            finally:
                os.close(descriptor)


def _max_descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MAX_MAPS if limit == resource.RLIM_INFINITY else max(1, min(_MAX_MAPS, limit // 4))


def _close(handle: int, size: int) -> None:
    if handle > 0:
        libc.unmap(handle, size)
    else:
        os.close(~handle)


def _close_all(opened: dict[int, tuple[int, int]]) -> None:
    while opened:
        _close(*opened.popitem()[1])
