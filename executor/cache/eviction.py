"""Which blocks a full cache gives up.

The plan fixes the future, so the cache need not guess it. Each running loop, which is one iteration over a
loader, publishes its wants: the blocks that it will read within its look-ahead, each with the number of steps
until then. A block's next use is the soonest want of any loop. Blocks are evicted in this order:

1. Blocks that no loop wants, in the order in which they arrived. Reading a block does not renew it.
2. Wanted blocks, the one with the latest next use first. This is Belady's optimal rule.

A block whose next use is within the caller's `protected_steps` is never evicted. If the other blocks cannot
free enough bytes, nothing is evicted, and the caller goes without the room.

In this cache of 40 bytes, blocks 1 to 4 arrived in that order. One loop needs block 1 now and block 2 in
nine steps, and another needs block 2 in three steps and block 3 in five:

>>> held = np.array([(key, 10, key) for key in (1, 2, 3, 4)], HELD_BLOCK)
>>> wants = [np.array([(1, 0), (2, 9)], WANT), np.array([(2, 3), (3, 5)], WANT)]
>>> choose_victims(held, wants, shortfall=30, capacity=40, protected_steps=0)["key"].tolist()
[4, 3, 2]
>>> choose_victims(held, wants, shortfall=30, capacity=40, protected_steps=3) is None
True
"""

from collections.abc import Sequence

import numpy as np

from planfeed.formats.common.arrays import Array

# A block's key, and the steps until a loop needs the block.
WANT = np.dtype([("key", "<i8"), ("steps", "<i4")])
# A block in a cache: its key, the bytes that it counts for, and a number that is larger for later arrivals.
HELD_BLOCK = np.dtype([("key", "i8"), ("cost", "i8"), ("arrival", "i8")])

_NEVER = 2**31 - 1  # the next use of a block that no loop wants

# Values of `protected_steps`.
PROTECT_NOTHING = -1
PROTECT_CURRENT = 0  # the blocks that some loop is reading now
PROTECT_ALL_WANTED = _NEVER - 1

# Choosing victims looks at every block, so an eviction frees more than was asked for, to make the next one
# come later. The extra is a share of the capacity.
_AMPLE_EXTRA_SHARE = 1 / 16  # as far as unwanted blocks reach
_LEAST_EXTRA_SHARE = 1 / 128  # even from wanted blocks, but never from protected ones


def choose_victims(
    held: Array, wants: Sequence[Array], shortfall: int, capacity: int, protected_steps: int
) -> Array | None:
    """The blocks to evict to free at least `shortfall` bytes, or None if too many blocks are protected.

    `wants` has an array of WANT for each loop.
    """
    next_use = _next_uses(held["key"], wants)
    order = np.lexsort((held["arrival"], -next_use))
    candidates = order[next_use[order] > protected_steps]
    freed = np.append(0, held["cost"][candidates].cumsum())  # by the first n candidates
    if freed[-1] < shortfall:
        return None
    # Each of these three is a count of candidates.
    least = np.searchsorted(freed, shortfall + int(capacity * _LEAST_EXTRA_SHARE))
    ample = np.searchsorted(freed, shortfall + int(capacity * _AMPLE_EXTRA_SHARE))
    unwanted = np.count_nonzero(next_use == _NEVER)
    return np.asarray(held[candidates[: max(least, min(ample, unwanted))]])


def _next_uses(keys: Array, wants: Sequence[Array]) -> Array:
    """For each key, the steps until the first loop needs its block, or `_NEVER`."""
    wanted = np.concatenate([np.zeros(0, WANT), *wants])
    if not len(wanted):
        return np.full(len(keys), _NEVER)
    wanted = wanted[np.lexsort((wanted["steps"], wanted["key"]))]
    soonest = wanted[np.searchsorted(wanted["key"], keys).clip(max=len(wanted) - 1)]
    return np.where(soonest["key"] == keys, soonest["steps"], _NEVER)
