"""The cache of a loader that was given no folder."""

import threading
from collections.abc import Mapping

import numpy as np

from planfeed.executor.cache.eviction import HELD, cut_pieces, victims
from planfeed.formats.common.arrays import Array

_OVERHEAD = 128  # Python's, for each block


class MemoryCache:
    is_shared = False

    def __init__(self, capacity: int) -> None:
        self.capacity, self._used = capacity, 0
        self._blocks: dict[int, bytes] = {}  # the oldest first
        self._wants: dict[int, Array] = {}
        self._claims: dict[int, object] = {}
        self._lock = threading.RLock()

    def used(self) -> int:
        return self._used

    def cost(self, size: int) -> int:
        return size + _OVERHEAD

    def has(self, key: int) -> bool:
        return key in self._blocks

    def get(self, pieces: Array) -> list[bytes | None]:
        return cut_pieces(pieces, self._blocks)

    def make_room(self, cost: int, spare: int) -> bool:
        with self._lock:
            if (missing := self._used + cost - self.capacity) <= 0:
                return True
            held = [
                (key, self.cost(len(block)), age) for age, (key, block) in enumerate(self._blocks.items())
            ]
            found = victims(np.array(held, HELD), list(self._wants.values()), missing, self.capacity, spare)
            for key, freed, _ in [] if found is None else found.tolist():
                del self._blocks[key]
                self._used -= freed
            return found is not None

    def put(self, blocks: Mapping[int, bytes]) -> None:
        with self._lock:
            new = {key: block for key, block in blocks.items() if key not in self._blocks}
            if self.make_room(cost := sum(self.cost(len(block)) for block in new.values()), 0):
                self._blocks |= new
                self._used += cost

    def claim(self, key: int) -> bool:
        return self._claims.setdefault(key, ours := object()) is ours

    def release(self, key: int) -> None:
        del self._claims[key]

    def want(self, owner: int, wants: Array | None) -> None:
        with self._lock:
            if wants is None:
                self._wants.pop(owner, None)
            else:
                self._wants[owner] = wants
