"""What a plan's digests and checksums cover. The planner writes them and the executor checks them.

A checksum is stored xor the plan's key, so that it holds in no other plan. The key of version 1 is 0.
"""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import helper

# The columns of samples.npy and of steps.npy.
SHARD, RECORD, START, END = range(4)
FIRST_ROW, TARGETS, DIGEST, CHECKSUM = range(4)


@helper
def hash_row(
    samples: Array, positions: Array, cells: Array, sources: Array, shards: Array, first: int, last: int
) -> tuple[int, int]:
    """Hash the row made of slices `first:last`, and return `(what, where)`.

    `what` covers the row's content: its source's name, and each slice's shard content, record, range and
    `cells` of batch_columns.npy.
    `where` covers this plan's shard numbers, positions and `sources` of slice_sources.npy. Checksums include
    it, but digests must not.
    """
    what = shards[samples[first, SHARD]]["source_key"] if last > first else 0
    where = 0
    for i in range(first, last):
        start = int64(samples[i, RECORD]) << 32 | int64(samples[i, START])
        content = fold(fold(shards[samples[i, SHARD]]["content"], start), samples[i, END])
        for cell in range(cells.shape[1]):
            if cells[i, cell]:  # So the cells that only other stages need change nothing.
                content = fold(fold(content, cell), cells[i, cell])
        what = fold(what, content)
        where = fold(where, positions[i] ^ int64(samples[i, SHARD]) << 40)
        if len(sources):
            where = fold(where, sources[i])
    return what, where


@helper
def with_row(rows: int, what: int, shape_key: int, place: int) -> int:
    """Add a row to the hash of a step's rows. That is a sum, so only `place` lets their order change it.

    Under `balance.group`, `place` is the row's index in its step. Otherwise a mesh may move it, so it is 0.
    """
    return int64(np.uint64(rows) + np.uint64(fold(shape_key ^ place, what)))


@helper
def row_checksum(row: int, what: int, where: int) -> int:
    return fold(fold(what, row), where)


@helper
def step_checksum(step: int, first_row: int, targets: int, digest: int) -> int:
    return fold(fold(fold(digest, step), first_row), targets)
