"""A block cache in one process's memory, for a loader that was given no folder."""

import threading
from collections.abc import Mapping

import numpy as np

from planfeed.executor.cache.blocks import cut_ranges
from planfeed.executor.cache.eviction import HELD_BLOCK, PROTECT_CURRENT, choose_victims
from planfeed.formats.common.arrays import Array

_PYTHON_BYTES_PER_BLOCK = 128


class MemoryCache:
    """Implements `BlockCache`."""

    is_shared = False

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._used = 0
        self._blocks: dict[int, bytes] = {}  # in order of arrival
        self._wants: dict[int, Array] = {}  # by loop
        self._claims: dict[int, object] = {}
        self._lock = threading.RLock()

    def used(self) -> int:
        return self._used

    def cost(self, size: int) -> int:
        return size + _PYTHON_BYTES_PER_BLOCK

    def has(self, key: int) -> bool:
        return key in self._blocks

    def get(self, ranges: Array) -> list[bytes | None]:
        return cut_ranges(ranges, self._blocks)

    def make_room(self, cost: int, protected_steps: int) -> bool:
        with self._lock:
            shortfall = self._used + cost - self.capacity
            if shortfall <= 0:
                return True
            wants = list(self._wants.values())
            victims = choose_victims(self._held(), wants, shortfall, self.capacity, protected_steps)
            if victims is None:
                return False
            for key in victims["key"].tolist():
                self._used -= self.cost(len(self._blocks.pop(key)))
            return True

    def put(self, blocks: Mapping[int, bytes]) -> None:
        with self._lock:
            new = {key: block for key, block in blocks.items() if key not in self._blocks}
            cost = sum(self.cost(len(block)) for block in new.values())
            if self.make_room(cost, PROTECT_CURRENT):
                self._blocks |= new
                self._used += cost

    def claim(self, key: int) -> bool:
        ticket = object()
        return self._claims.setdefault(key, ticket) is ticket  # `setdefault` is atomic.

    def release(self, key: int) -> None:
        del self._claims[key]

    def set_wants(self, loop_id: int, wants: Array | None) -> None:
        with self._lock:
            if wants is None:
                self._wants.pop(loop_id, None)
            else:
                self._wants[loop_id] = wants

    def _held(self) -> Array:
        blocks = enumerate(self._blocks.items())
        return np.array(
            [(key, self.cost(len(block)), arrival) for arrival, (key, block) in blocks], HELD_BLOCK
        )
