"""Order: which record a source draws next. Any place in any epoch is computed, with no table."""

import math

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.intrinsics import int64, prefetch, scale
from planfeed.formats.common.jit import helper, lean_kernel
from planfeed.planner.config.run import WindowShuffle
from planfeed.planner.drop_reasons import NOT_DRAWN, count_drop
from planfeed.planner.slices import SLICE, length

BLOCKS_PER_WINDOW = 32
_ROUNDS = 6  # even, since each swaps the halves
_AT_ONCE = 256
_ENTRY_BYTES = SLICE.itemsize
_BITS, _LOW_BITS = np.uint64(32), np.uint64(2**32 - 1)

_IN_ORDER, _GLOBAL = 0, -1  # else the size of the shuffle's window
_PERMUTE, _BLOCKS, _TURN, _REMAINDER = map(int64, range(4))  # what a key is for


def shuffle_code(shuffle: bool | WindowShuffle) -> int:
    return shuffle.window if isinstance(shuffle, WindowShuffle) else _GLOBAL if shuffle else _IN_ORDER


@helper
def _side(size: int) -> int:
    side = max(8, int(math.sqrt(size)))  # Tiny squares mix badly.
    while side * side < size:
        side += 1
    return side


@helper
def _round(half: int, other: int, side: int, key: int) -> int:
    """Move one half by a hash of the other. It is `scale`, in the small products that vectors have."""
    hashed, factor = np.uint64(fold(key, other << 8)), np.uint64(side) & _LOW_BITS
    half += int64(((hashed >> _BITS) * factor + ((hashed & _LOW_BITS) * factor >> _BITS)) >> _BITS)
    return half - (side if half >= side else 0)


@helper
def _permute(index: int, size: int, key: int) -> int:
    """A keyed bijection of `range(size)`.

    It is a Feistel network on the smallest square that holds the range, applied until the result is
    inside. A square wastes less than a power of two would, so once is nearly always enough.
    """
    side = _side(size)
    left, right = divmod(index, side)
    while True:
        for turn in range(_ROUNDS):
            left, right = right, _round(left, right, side, key + turn)
        if left * side + right < size:
            return left * side + right


@helper
def _permute_run(first: int, count: int, size: int, key: int, lefts: Array, rights: Array) -> None:
    """`_permute` of consecutive indexes, into `lefts`. Round by round, so that the loop is vectorised."""
    side = _side(size)
    left, right = divmod(first, side)
    for i in range(count):
        lefts[i], rights[i] = left, right
        left, right = (left + 1, 0) if right + 1 == side else (left, right + 1)
    for turn in range(_ROUNDS):
        for i in range(count):
            lefts[i] = _round(lefts[i], rights[i], side, key + turn)
        lefts, rights = rights, lefts
    for i in range(count):
        lefts[i] = lefts[i] * side + rights[i]
        if lefts[i] >= size:
            lefts[i] = _permute(lefts[i], size, key)


@helper
def _slot_in_windows(place: int, slots: int, window: int, key: int) -> int:
    """Permute blocks of consecutive slots, then the places within each window."""
    first = place - place % window
    place = first + _permute(place - first, min(window, slots - first), fold(fold(key, _PERMUTE), first))
    block = max(1, window // BLOCKS_PER_WINDOW)
    if place // block < slots // block:
        place = _permute(place // block, slots // block, fold(key, _BLOCKS)) * block + place % block
    # A short last block stays last, so turn the ring of slots: no record is always at the end.
    return (place + scale(fold(key, _TURN), slots)) % slots


@helper
def _find_entries(slots: Array, count: int, inputs: Array, key: int, address: int) -> None:
    """Replace each slot by its catalog entry, or by the complement if it is not drawn in this epoch.

    The entries lie anywhere in the catalog at `address`, so their loads start here and overlap.
    """
    for i in range(count):
        number, after = 0, len(inputs)
        while after - number > 1:
            middle = (number + after) >> 1
            if inputs[middle]["first_slot"] <= slots[i]:
                number = middle
            else:
                after = middle
        own = inputs[number]
        record, left = slots[i] - own["first_slot"], own["draws"]
        if record >= own["records"]:
            left -= record - record % own["records"]
            record %= own["records"]
        slots[i] = own["first_entry"] + record
        prefetch(address + slots[i] * _ENTRY_BYTES)
        prefetch(address + (slots[i] + 1) * _ENTRY_BYTES - 1)
        if (
            left < own["records"]
            and _permute(record, own["records"], fold(fold(key, _REMAINDER), number)) >= left
        ):
            slots[i] = ~slots[i]


def draw(
    entries: Array,
    inputs: Array,
    slots: int,
    shuffle: int,
    key: int,
    epoch: int,
    place: int,
    out: Array,
    drops: Array,
) -> tuple[int, int, int]:
    """Fill `out` with the records from `place` on, or with as many as the epoch has left.

    Returns their count, the next place, and the tokens in all the slots that were visited.
    """
    found, spare = np.empty((2, _AT_ONCE), np.int64)
    return _draw(entries, inputs, (slots, shuffle, key, epoch, place), out, drops, found, spare)


@lean_kernel
def _draw(
    entries: Array,
    inputs: Array,
    cursor: tuple[int, int, int, int, int],
    out: Array,
    drops: Array,
    found: Array,
    spare: Array,
) -> tuple[int, int, int]:
    slots, shuffle, source_key, epoch, place = cursor
    key = fold(source_key, epoch)
    count = tokens = 0
    while count < len(out) and place < slots:
        some = min(len(found), min(len(out) - count, slots - place))
        if shuffle == _GLOBAL:
            _permute_run(place, some, slots, fold(key, _PERMUTE), found, spare)
        else:
            for i in range(some):
                found[i] = _slot_in_windows(place + i, slots, shuffle, key) if shuffle else place + i
        _find_entries(found, some, inputs, key, entries.ctypes.data)
        for i in range(some):
            if found[i] >= 0:
                out[count] = entries[found[i]]
                tokens += length(entries[found[i]])
                count += 1
            else:
                count_drop(drops, NOT_DRAWN, length(entries[~found[i]]))
                tokens += length(entries[~found[i]])
        place += some
    return count, place, tokens
