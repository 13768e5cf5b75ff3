"""What every batch kernel starts with: checking rows against their checksums, and finding their bytes.

A batch kernel's first four arguments are a `RowBlock`, the `handles` of `OpenShards`, a buffer for plain
reads, and a `Request`. It returns a status and an integer: its result if the status is FINE, and
otherwise the index of the step, row or slice at fault. Here, `i` is always a slice's index in the block.

Named tuples are passed to a batch kernel as plain ones, and the kernel names their fields again. At every
call, numba takes a microsecond longer to find the type of a named tuple, and a small batch takes ten.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from planfeed.executor.read.libc import pread, will_need_file, will_need_memory
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.intrinsics import array_at, int64, prefetch
from planfeed.formats.common.jit import inlined_helper, lean_kernel
from planfeed.formats.plan.checksums import (
    CHECKSUM,
    DIGEST,
    END,
    FIRST_ROW,
    SHARD,
    START,
    TARGETS,
    hash_row,
    row_checksum,
    step_checksum,
)
from planfeed.formats.plan.row_block import RowBlock

PlainTuple: TypeAlias = tuple[Any, ...]  # the values of a named tuple

ALL_SHARDS = 1 << 32


class Request(NamedTuple):
    """The work of one kernel call. Steps and rows count from the block's start, and ranges are half-open.

    A batch that needs more shards than may be open at once takes several calls, each of which fetches
    from one range of shards. The call whose `last_shard` is ALL_SHARDS finishes the batch.
    """

    step: int
    first_row: int
    last_row: int
    max_row_tokens: int
    first_shard: int = 0
    last_shard: int = ALL_SHARDS


# A kernel's statuses.
FINE, NOT_OPEN, BAD_STEP, BAD_ROW, BAD_SLICE, BAD_READ, BAD_TOKEN = range(7)

# Strides for `prefetch_slice`, in bytes. As Python integers, each would make numba compile it again.
CACHE_LINE = int64(64)
_HALF_A_PAGE = int64(2048)
_PREFETCHES_PER_SLICE = 16


@inlined_helper
def slice_length(samples: Array, i: int) -> int:
    return int64(samples[i, END]) - int64(samples[i, START])


@inlined_helper
def slice_source(block: RowBlock, i: int) -> int:
    if len(block.sources):
        return int64(block.sources[i])
    return int64(block.shards[block.samples[i, SHARD]]["source"])


@inlined_helper
def _step_is_intact(block: RowBlock, step: int) -> bool:
    entry = block.steps[step]
    checksum = step_checksum(block.first_step + step, entry[FIRST_ROW], entry[TARGETS], entry[DIGEST])
    return checksum ^ block.key == int64(entry[CHECKSUM])


@inlined_helper
def check_row(block: RowBlock, row: int, max_row_tokens: int) -> tuple[bool, int]:
    """Return whether a row is as it was planned, and its hash. Every index is checked before it is used."""
    samples = block.samples
    shards = block.shards
    first, last = block.boundaries[row], block.boundaries[row + 1]
    if not 0 <= first <= last <= len(samples) or last - first > max_row_tokens:
        return False, 0
    tokens = 0
    for i in range(first, last):
        if samples[i, SHARD] >= len(shards) or slice_length(samples, i) <= 0:
            return False, 0
        tokens += slice_length(samples, i)
    content_hash, location_hash = hash_row(
        samples, block.positions, block.cells, block.sources, shards, first, last
    )
    checksum = row_checksum(block.first_row + row, content_hash, location_hash)
    return tokens <= max_row_tokens and checksum ^ block.key == block.checksums[row], content_hash


@inlined_helper
def check_request(block: RowBlock, handles: Array, request: Request) -> tuple[int, int]:
    """Check that the rows are intact, that their shards are open, and that each slice lies in its shard.

    NOT_OPEN is returned only after all rows have passed, so the caller may then use them as indexes.
    """
    if not _step_is_intact(block, request.step):
        return BAD_STEP, request.step
    if request.first_row == request.last_row:
        return FINE, 0
    for row in range(request.first_row, request.last_row):
        if not check_row(block, row, request.max_row_tokens)[0]:
            return BAD_ROW, row
    for i in range(block.boundaries[request.first_row], block.boundaries[request.last_row]):
        shard = block.samples[i, SHARD]
        if request.first_shard <= shard < request.last_shard:
            if not (len(block.addresses) or handles[shard]):
                return NOT_OPEN, i
            if not 0 <= block.positions[i] <= block.shards[shard]["tokens"] - slice_length(block.samples, i):
                return BAD_SLICE, i
            # Touch every page early, since the processor can look up many pages at once.
            prefetch_slice(block, handles, i, _HALF_A_PAGE)
    return FINE, 0


@inlined_helper
def record_slices(block: RowBlock, request: Request, row: int) -> tuple[int, int]:
    """The slices `first:last` of a batch's row, in layouts whose rows hold one record each.

    The range is empty for an empty row, and for a row whose shard another call fetches from.
    """
    row_in_block = request.first_row + row
    if row_in_block >= request.last_row:
        return 0, 0
    first, last = block.boundaries[row_in_block], block.boundaries[row_in_block + 1]
    if first < last and request.first_shard <= block.samples[first, SHARD] < request.last_shard:
        return first, last
    return 0, 0


@inlined_helper
def _extent(block: RowBlock, handles: Array, i: int) -> tuple[int, int, int]:
    """Return a slice's handle (see `OpenShards`), and its offset and size in bytes."""
    number = block.samples[i, SHARD]
    shard = block.shards[number]
    size = slice_length(block.samples, i) * shard["width"]
    if len(block.addresses):
        return block.addresses[i], 0, size
    return handles[number], shard["first_byte"] + block.positions[i] * shard["width"], size


@inlined_helper
def locate(block: RowBlock, handles: Array, buffer: Array, i: int) -> int:
    """Return the address of a slice's bytes, after reading them into the buffer if need be. 0 on failure."""
    handle, offset, size = _extent(block, handles, i)
    if handle >= 0:
        return handle + offset
    address = int64(buffer.ctypes.data)
    done = 0
    while done < size <= buffer.itemsize * len(buffer):
        got = pread(~handle, address + done, size - done, offset + done)
        if got <= 0:
            break
        done += got
    return address if done == size else 0


@inlined_helper
def prefetch_slice(block: RowBlock, handles: Array, i: int, stride: int) -> None:
    """Have the processor start loading a slice, which is seldom in any of its caches."""
    handle, offset, size = _extent(block, handles, i)
    at = 0
    while handle > 0 and at < size and at < _PREFETCHES_PER_SLICE * stride:
        prefetch(handle + offset + at)
        at += stride


@inlined_helper
def _widen(source: Array, out: Array) -> int:
    """Copy `source` to `out`, and return the bitwise OR of all values, for a range check."""
    bits = source[0]
    for i in range(len(out)):
        out[i] = source[i]
        bits |= source[i]
    return int64(bits)


@inlined_helper
def fetch_ids(block: RowBlock, handles: Array, buffer: Array, i: int, out: Array) -> int:
    """Copy a slice's token ids to `out`, and return a status. A token that is no target comes as `~id`."""
    shard = block.shards[block.samples[i, SHARD]]
    address = locate(block, handles, buffer, i)
    if not address:
        return BAD_READ
    width = shard["width"]
    count = len(out)
    if width == 2:
        _widen(array_at(address, count, np.uint16), out)
    elif width == 1:
        _widen(array_at(address, count, np.uint8), out)
    elif width == 4:
        if _widen(array_at(address, count, np.int32), out) < 0 and not shard["masked"]:
            return BAD_TOKEN
    elif width != 8 or _widen(array_at(address, count, np.int64), out) >> 31:
        return BAD_TOKEN
    return FINE


@inlined_helper
def make_ids_plain(ids: Array) -> None:
    """Turn each `~id` that `fetch_ids` gave back into `id`, without a branch."""
    for i in range(len(ids)):
        value = ids[i]
        ids[i] = value ^ (value >> 31)


@lean_kernel
def check_step(block: RowBlock, step: int) -> bool:
    return _step_is_intact(block, step)


@lean_kernel
def hash_rows(block: RowBlock, first_row: int, last_row: int, max_row_tokens: int) -> tuple[int, int]:
    """Check some rows. Return FINE and a hash of their content and order, or BAD_ROW and the row."""
    state = 0
    for row in range(first_row, last_row):
        is_intact, content_hash = check_row(block, row, max_row_tokens)
        if not is_intact:
            return BAD_ROW, row
        state = fold(state, content_hash)
    return FINE, state


@lean_kernel
def advise(block: RowBlock, handles: Array, request: Request, page_size: int) -> int:
    """Ask the system to start reading some rows' tokens. Return how many slices are in closed shards."""
    boundaries = block.boundaries
    closed = 0
    for row in range(request.first_row, request.last_row):
        if not check_row(block, row, request.max_row_tokens)[0]:
            return 0  # The damage is reported when the row is due.
        for i in range(boundaries[row], boundaries[row + 1]):
            handle, offset, size = _extent(block, handles, i)
            if handle > 0:
                will_need_memory(handle + offset, size, page_size)
            elif handle < 0:
                will_need_file(~handle, offset, size)
            else:
                closed += 1
    return closed
