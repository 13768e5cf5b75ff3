"""A plan's list of exclusions.

It is int64 `[n, 3]`: the first stage that leaves a record out, its shard, and its number or WHOLE_FILE.
It is sorted by shard, then record, then stage.
"""

import bisect
from collections.abc import Iterable

import numpy as np

from planfeed.formats.common.arrays import Array

STAGE, SHARD, RECORD = range(3)
WHOLE_FILE = -1


def exclusions_of(stages: Array | int, shard: int, records: Array) -> Array:
    """The exclusions of some records of one shard, unsorted."""
    return np.stack(np.broadcast_arrays(stages, shard, records), axis=1, dtype=np.int64)


def joined_exclusions(parts: Iterable[Array]) -> Array:
    """Merge some lists into one that is sorted and has no repeats."""
    found = np.concatenate([np.zeros((0, 3), np.int64), *parts])
    found = found[np.lexsort((found[:, STAGE], found[:, RECORD], found[:, SHARD]))]
    is_new = np.ones(len(found), bool)
    is_new[1:] = (found[1:] != found[:-1]).any(axis=1)
    return np.asarray(found[is_new])


def of_shard(exclusions: Array, shard: int) -> Array:
    """The part of the list that concerns one shard."""
    shards = exclusions[:, SHARD]  # NumPy's own search would copy this column.
    return exclusions[bisect.bisect_left(shards, shard) : bisect.bisect_right(shards, shard)]
