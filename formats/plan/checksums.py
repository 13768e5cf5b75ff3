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
    """Hash the row made of slices `first:last`, and return `(content_hash, location_hash)`.

    The first covers the source's name, and each slice's shard content, record, range and `cells` of
    batch_columns.npy. The second covers this plan's shard numbers, positions and `sources` of
    slice_sources.npy. Checksums include the second, but digests must not.
    """
    content_hash = shards[samples[first, SHARD]]["source_key"] if last > first else 0
    location_hash = 0
    for i in range(first, last):
        start = int64(samples[i, RECORD]) << 32 | int64(samples[i, START])
        slice_hash = fold(fold(shards[samples[i, SHARD]]["content"], start), samples[i, END])
        for cell in range(cells.shape[1]):
            if cells[i, cell]:  # So the cells that only other stages need change nothing.
                slice_hash = fold(fold(slice_hash, cell), cells[i, cell])
        content_hash = fold(content_hash, slice_hash)
        location_hash = fold(location_hash, positions[i] ^ int64(samples[i, SHARD]) << 40)
        if len(sources):
            location_hash = fold(location_hash, sources[i])
    return content_hash, location_hash


@helper
def with_row(rows: int, content_hash: int, shape_key: int, position: int) -> int:
    """Add a row to the hash of a step's rows. That hash is a sum, so their order counts only by `position`.

    Under `balance.group`, `position` is the row's index in its step. Otherwise it is 0, since the row's index
    depends on the mesh.
    """
    return int64(np.uint64(rows) + np.uint64(fold(shape_key ^ position, content_hash)))


@helper
def row_checksum(row: int, content_hash: int, location_hash: int) -> int:
    return fold(fold(content_hash, row), location_hash)


@helper
def step_checksum(step: int, first_row: int, targets: int, digest: int) -> int:
    return fold(fold(fold(digest, step), first_row), targets)
