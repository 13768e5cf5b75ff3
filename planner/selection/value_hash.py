"""The hash of a column's values, for `holdout_by`. Changing it moves records between held-out parts.

Equal values must hash alike whatever their column's type, so a whole number is hashed as its digits:
3, 3.0 and "3" fall together. Any other number is hashed as the bytes of a float64.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.hashing import fold, key_of
from planfeed.formats.common.intrinsics import int64, scale
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.shards.column_types import convert

HASH_RANGE = 1 << 60  # Hashes lie below this, and a share of the records is a share of this range.
NO_VALUE = -1  # in place of the hash of a null or a NaN

_KEY = key_of("holdout_by")


def hash_values(values: pa.Array) -> Array:
    """The hash of each value of a stored column."""
    if pa.types.is_floating(values.type):
        return _hash_floats(values)
    texts = values.cast(pa.string()).fill_null("")
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    hashes = _hash_ranges(np.frombuffer(data or b"", np.uint8), edges)
    return np.where(values.is_valid().to_numpy(zero_copy_only=False), hashes, NO_VALUE)


def _hash_floats(values: pa.Array) -> Array:
    exact = values.to_numpy(zero_copy_only=False).astype(np.float64)
    is_whole = (exact == np.floor(exact)) & (exact >= -(2.0**63)) & (exact < 2.0**64)
    magnitudes = pa.array(np.where(is_whole, np.abs(exact), 0).astype(np.uint64)).cast(pa.string())
    digits = pc.binary_join_element_wise(pc.if_else(exact < 0, "-", ""), magnitudes, "")
    # A float32 is widened as in a column of mixed types, so that its 0.7 is a JSON file's 0.7.
    widened = convert(values, "float64").to_numpy(zero_copy_only=False).astype("<f8")
    of_bytes = _hash_ranges(widened.view(np.uint8), 8 * np.arange(len(values) + 1, dtype=np.int32))
    return np.select([np.isnan(exact), is_whole], [NO_VALUE, hash_values(digits)], of_bytes)


def _hash_ranges(data: Array, edges: Array) -> Array:
    hashes = np.empty(len(edges) - 1, np.int64)
    _fill_hashes(read_only(data), read_only(edges), _KEY, hashes)
    return hashes


@lean_kernel
def _fill_hashes(data: Array, edges: Array, key: int, hashes: Array) -> None:
    """Fold the length of each range of bytes into `key`, and then its little-endian words of 8 bytes."""
    for i in range(len(hashes)):
        end = int64(edges[i + 1])
        state = fold(key, end - edges[i])
        for first in range(edges[i], end, 8):
            word = 0
            for at in range(first, min(first + 8, end)):
                word |= int64(data[at]) << 8 * (at - first)
            state = fold(state, word)
        hashes[i] = scale(state, HASH_RANGE)
