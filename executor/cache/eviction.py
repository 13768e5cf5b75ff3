"""What a cache does, and which blocks it gives up."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from planfeed.formats.common.arrays import Array

# A block, and the steps until a loop needs it.
WANT = np.dtype([("key", "<i8"), ("steps", "<i4")])
# A block in a cache: what it counts for, and when it came.
HELD = np.dtype([("key", "i8"), ("cost", "i8"), ("time", "i8")])

_NEVER = 2**31 - 1
ALL_WANTED = _NEVER - 1  # steps to spare, which leave only blocks that no loop sees coming
# Finding victims looks at every block, so it frees these parts of the cache at once: the first if it
# can do so with blocks that are not wanted, and at least the second.
_SHARE_TO_FREE, _LEAST_SHARE = 16, 128


class Cache(Protocol):
    """Any thread may call."""

    capacity: int
    is_shared: bool  # by the ranks of a node

    def used(self) -> int: ...

    def cost(self, size: int) -> int: ...

    def has(self, key: int) -> bool: ...

    def get(self, pieces: Array) -> list[bytes | None]:
        """The bytes of each, if its block is there."""

    def make_room(self, cost: int, spare: int) -> bool:
        """Nothing that is needed within `spare` steps is evicted."""

    def put(self, blocks: Mapping[int, bytes]) -> None:
        """Keep them, unless that takes the room of blocks that are needed now."""

    def claim(self, key: int) -> bool:
        """Become the one who fetches a block, unless another is."""

    def release(self, key: int) -> None: ...

    def want(self, owner: int, wants: Array | None) -> None:
        """Say what a loop will need, the soonest first. None ends the loop."""


def cut_pieces(pieces: Array, blocks: Mapping[int, bytes]) -> list[bytes | None]:
    """The bytes of each, if its block is among these."""
    wanted = pieces[["key", "start", "end"]].tolist()
    return [None if (block := blocks.get(key)) is None else block[start:end] for key, start, end in wanted]


def victims(held: Array, wants: list[Array], missing: int, capacity: int, spare: int) -> Array | None:
    """The blocks to evict to free `missing` bytes, or None if they are all needed too soon.

    The one needed latest goes first, which is Belady's optimal rule as far as the loops look ahead. Of
    those that no loop sees coming, the oldest does.
    """
    wanted = np.concatenate([np.zeros(0, WANT), *wants])
    wanted = wanted[np.lexsort((wanted["steps"], wanted["key"]))]
    steps = np.full(len(held), _NEVER)
    if len(wanted):
        soonest = wanted[np.searchsorted(wanted["key"], held["key"]).clip(max=len(wanted) - 1)]
        steps = np.where(soonest["key"] == held["key"], soonest["steps"], _NEVER)
    order = np.lexsort((held["time"], -steps))
    order = order[steps[order] > spare]
    freed = np.append(0, held["cost"][order].cumsum())
    if freed[-1] < missing:
        return None
    least, plenty = np.searchsorted(freed, missing + capacity // np.array([_LEAST_SHARE, _SHARE_TO_FREE]))
    return np.asarray(held[order[: max(least, min(plenty, np.count_nonzero(steps == _NEVER)))]])
