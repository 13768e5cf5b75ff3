"""What every batch kernel starts with: checking rows against their checksums, and finding their bytes.

A kernel's first four arguments are an `RowBlock`, the handles of the shards, a buffer for plain
reads, and a `Request`. It returns a status and a number.
"""

from typing import TypeAlias

import numpy as np

from planfeed.executor.read.libc import pread, will_need_file, will_need_memory
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.jit import array_at, helper, int64, lean_kernel, prefetch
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

# The step, its rows `first:last`, the most tokens in one, and the shards `low:high` to fetch from.
# A batch is finished by the call whose `high` is ALL_SHARDS, so one that needs more shards than may
# be open at once is built in several calls.
Request: TypeAlias = tuple[int, int, int, int, int, int]
ALL_SHARDS = 1 << 32

# The number beside a fault is that of the step, the row or the slice.
FINE, NOT_OPEN, BAD_STEP, BAD_ROW, BAD_SLICE, BAD_READ, BAD_TOKEN = range(7)

# Strides for `warm`, in bytes. Not Python's integers: numba compiles a helper again for each of those.
CACHE_LINE, _HALF_A_PAGE = int64(64), int64(2048)


@helper
def slice_length(samples: Array, i: int) -> int:
    return int64(samples[i, END]) - int64(samples[i, START])


@helper
def _step_is_intact(plan: RowBlock, step: int) -> bool:
    own = plan.steps[step]
    checksum = step_checksum(plan.first_step + step, own[FIRST_ROW], own[TARGETS], own[DIGEST])
    return checksum ^ plan.key == int64(own[CHECKSUM])


@helper
def check_row(plan: RowBlock, row: int, most_tokens: int) -> tuple[bool, int]:
    """Whether a row is as it was planned, and its hash. Nothing is indexed before it is bounded."""
    samples, shards = plan.samples, plan.shards
    first, last = plan.boundaries[row], plan.boundaries[row + 1]
    if not 0 <= first <= last <= len(samples) or last - first > most_tokens:
        return False, 0
    tokens = 0
    for i in range(first, last):
        if samples[i, SHARD] >= len(shards) or slice_length(samples, i) <= 0:
            return False, 0
        tokens += slice_length(samples, i)
    what, where = hash_row(samples, plan.positions, shards, first, last)
    checksum = row_checksum(plan.first_row + row, what, where)
    return tokens <= most_tokens and checksum ^ plan.key == plan.checksums[row], what


@helper
def check_request(plan: RowBlock, handles: Array, request: Request) -> tuple[int, int]:
    """Whether the rows are intact, their shards open, and their slices inside them.

    NOT_OPEN comes only once all the rows are known to be intact.
    """
    step, first_row, last_row, most_tokens, low, high = request
    if not _step_is_intact(plan, step):
        return BAD_STEP, step
    for row in range(first_row, last_row):
        if not check_row(plan, row, most_tokens)[0]:
            return BAD_ROW, row
    for i in range(plan.boundaries[first_row], plan.boundaries[last_row] if first_row < last_row else 0):
        shard = plan.samples[i, SHARD]
        if low <= shard < high:
            if not (len(plan.addresses) or handles[shard]):
                return NOT_OPEN, i
            if not 0 <= plan.positions[i] <= plan.shards[shard]["tokens"] - slice_length(plan.samples, i):
                return BAD_SLICE, i
            warm(plan, handles, i, _HALF_A_PAGE)  # The processor can look up many pages at once.
    return FINE, 0


@helper
def _extent(plan: RowBlock, handles: Array, i: int) -> tuple[int, int, int]:
    """Where slice i is: a handle as `OpenShards` has them, and an offset and a size in bytes."""
    number = plan.samples[i, SHARD]
    shard = plan.shards[number]
    size = slice_length(plan.samples, i) * shard["width"]
    if len(plan.addresses):
        return plan.addresses[i], 0, size
    return handles[number], shard["first_byte"] + plan.positions[i] * shard["width"], size


@helper
def locate(plan: RowBlock, handles: Array, buffer: Array, i: int) -> int:
    """The address of slice i, where it is in memory or read into the buffer. 0 if the read fails."""
    handle, offset, size = _extent(plan, handles, i)
    if handle >= 0:
        return handle + offset
    address, done = int64(buffer.ctypes.data), 0
    while done < size <= 8 * len(buffer):
        got = pread(~handle, address + done, size - done, offset + done)
        if got <= 0:
            break
        done += got
    return address if done == size else 0


@helper
def warm(plan: RowBlock, handles: Array, i: int, stride: int) -> None:
    """Have the processor load some lines of slice i, which is seldom in any of its caches."""
    handle, offset, size = _extent(plan, handles, i)
    at = 0
    while handle > 0 and at < size and at < 16 * stride:
        prefetch(handle + offset + at)
        at += stride


@helper
def _widen(source: Array, out: Array) -> int:
    """Copy, and return the bits that any value has."""
    bits = source[0]
    for i in range(len(out)):
        out[i] = source[i]
        bits |= source[i]
    return int64(bits)


@helper
def fetch_ids(plan: RowBlock, handles: Array, buffer: Array, i: int, out: Array) -> int:
    """Copy the tokens of slice i. One that is no target comes as `~id`."""
    shard, address = plan.shards[plan.samples[i, SHARD]], locate(plan, handles, buffer, i)
    if not address:
        return BAD_READ
    width, count = shard["width"], len(out)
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


@lean_kernel
def check_step(plan: RowBlock, step: int) -> bool:
    return _step_is_intact(plan, step)


@lean_kernel
def hash_rows(plan: RowBlock, first_row: int, last_row: int, most_tokens: int) -> tuple[int, int]:
    """Whether some rows are intact, with a hash of them in their order or the row that is not."""
    state = 0
    for row in range(first_row, last_row):
        is_intact, what = check_row(plan, row, most_tokens)
        if not is_intact:
            return BAD_ROW, row
        state = fold(state, what)
    return FINE, state


@lean_kernel
def advise(plan: RowBlock, handles: Array, first_row: int, last_row: int, most_tokens: int, page: int) -> int:
    """Ask the system to start reading these rows' tokens. Returns the slices in shards not yet open."""
    boundaries = plan.boundaries
    closed = 0
    for row in range(first_row, last_row):
        if not check_row(plan, row, most_tokens)[0]:
            return 0  # It is reported when the row is due.
        for i in range(boundaries[row], boundaries[row + 1]):
            handle, offset, size = _extent(plan, handles, i)
            if handle > 0:
                will_need_memory(handle + offset, size, page)
            elif handle < 0:
                will_need_file(~handle, offset, size)
            else:
                closed += 1
    return closed
