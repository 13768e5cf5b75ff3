"""Order: which record a source draws at each position of an epoch. It is computed, with no table.

    position --shuffle--> slot --inputs--> catalog entry

Slots are an epoch's positions before the shuffle: each input's records in file order, as many whole passes
over them as `repeat` or `choose` needs. Of a last pass that is only partly wanted, a sample is drawn, which
is new in each epoch. An input of 4 records with `repeat: 1.5` has 8 slots, and draws 2 of the last 4.
"""

import math
from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.intrinsics import int64, scale
from planfeed.formats.common.jit import helper, lean_kernel
from planfeed.planner.catalog.entries import Entries, prefetch_entry, prefetch_header, read_entry
from planfeed.planner.config.run import WindowShuffle
from planfeed.planner.drop_reasons import NOT_DRAWN, count_drop
from planfeed.planner.slices import SLICE, length

RUNS_PER_WINDOW = 32  # A shuffle window is made of so many runs of consecutive slots.
_ROUNDS = 6  # of the Feistel network. It is even, since each round swaps the halves.
_SMALLEST_SIDE = 8  # Tiny squares mix badly.
_POSITIONS_AT_ONCE = 256
_LOADS_AHEAD = 16  # entries that are on their way from memory while one is read
_HALF_BITS = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)

# Codes of a shuffle. A positive code is the size of its window.
_IN_ORDER = 0
_GLOBAL = -1
# What a key is for. Each is folded into the epoch's key.
_PERMUTE, _RUNS, _ROTATE, _SAMPLE = map(int64, range(4))


class EpochOrder(NamedTuple):
    """All that decides the slot at each position of one epoch."""

    slots: int
    shuffle: int  # from `shuffle_code`
    source_key: int
    epoch: int


class Drawn(NamedTuple):
    records: Array  # of SLICE
    next_position: int
    visited_tokens: int  # at all the positions that were passed, with those that the sample leaves out


def shuffle_code(shuffle: bool | WindowShuffle) -> int:
    """A source's `shuffle` as an integer for kernels. It is 0 for no shuffle."""
    if isinstance(shuffle, WindowShuffle):
        return shuffle.window
    return _GLOBAL if shuffle else _IN_ORDER


def draw(
    entries: Entries, inputs: Array, order: EpochOrder, position: int, count: int, drops: Array
) -> Drawn:
    """Draw `count` records from `position` on, or as many as the epoch has left.

    Records that the epoch's sample leaves out are passed over, and counted in `drops`.
    """
    records = np.empty(min(count, order.slots - position), SLICE)
    found, scratch = np.empty((2, _POSITIONS_AT_ONCE), np.int64)
    count, position, tokens = _draw(entries, inputs, order, position, records, drops, found, scratch)
    return Drawn(records[:count], position, tokens)


@lean_kernel
def _draw(
    entries: Entries,
    inputs: Array,
    order: EpochOrder,
    position: int,
    out: Array,
    drops: Array,
    found: Array,
    scratch: Array,
) -> tuple[int, int, int]:
    key = fold(order.source_key, order.epoch)
    drawn = 0
    tokens = 0
    while drawn < len(out) and position < order.slots:
        count = min(len(found), min(len(out) - drawn, order.slots - position))
        if order.shuffle == _GLOBAL:
            _permute_consecutive(position, count, order.slots, fold(key, _PERMUTE), found, scratch)
        elif order.shuffle == _IN_ORDER:
            for i in range(count):
                found[i] = position + i
        else:
            for i in range(count):
                found[i] = _slot_in_windows(position + i, order.slots, order.shuffle, key)
        _slots_to_entries(found, count, inputs, key, entries)
        for i in range(-_LOADS_AHEAD, count):
            if i + _LOADS_AHEAD < count:
                prefetch_entry(entries, max(found[i + _LOADS_AHEAD], ~found[i + _LOADS_AHEAD]))
            if i < 0:
                continue
            record = out[drawn]
            read_entry(entries, max(found[i], ~found[i]), record)
            tokens += length(record)
            if found[i] >= 0:
                drawn += 1
            else:
                count_drop(drops, NOT_DRAWN, length(record))
        position += count
    return drawn, position, tokens


@helper
def _slots_to_entries(slots: Array, count: int, inputs: Array, key: int, entries: Entries) -> None:
    """Replace each slot by the index of its catalog entry, or by `~index` if this epoch does not draw it.

    The entries' headers lie anywhere in memory, so their loads are started here, where they can overlap.
    """
    for i in range(count):
        number = _input_of(slots[i], inputs)
        records = inputs[number]["records"]
        record = slots[i] - inputs[number]["first_slot"]
        draws_left = inputs[number]["draws"]  # at the start of this slot's pass
        if record >= records:
            draws_left -= record - record % records
            record %= records
        slots[i] = inputs[number]["first_entry"] + record
        prefetch_header(entries, slots[i])
        if draws_left < records and _permute(record, records, fold(fold(key, _SAMPLE), number)) >= draws_left:
            slots[i] = ~slots[i]


@helper
def _input_of(slot: int, inputs: Array) -> int:
    """The index of the input that has a slot, by binary search."""
    low, high = 0, len(inputs)
    while high - low > 1:
        middle = (low + high) >> 1
        if inputs[middle]["first_slot"] <= slot:
            low = middle
        else:
            high = middle
    return low


@helper
def _slot_in_windows(position: int, slots: int, window: int, key: int) -> int:
    """The slot at a position under a window shuffle, where each window reads a few runs of consecutive slots.

    The position is permuted within its window, and then its run is permuted among all the epoch's runs.
    """
    start = position - position % window
    slot = start + _permute(position - start, min(window, slots - start), fold(fold(key, _PERMUTE), start))
    run = max(1, window // RUNS_PER_WINDOW)
    if slot // run < slots // run:
        slot = _permute(slot // run, slots // run, fold(key, _RUNS)) * run + slot % run
    # A short last run stays last. Rotate all slots, so that no record is at the end of every epoch.
    return (slot + scale(fold(key, _ROTATE), slots)) % slots


@helper
def _permute(index: int, size: int, key: int) -> int:
    """A keyed bijection of `range(size)`.

    It is a Feistel network on the smallest square that holds the range, applied until the result is
    inside. A square wastes less than a power of two would, so once is nearly always enough.
    """
    side = _side(size)
    left, right = divmod(index, side)
    while True:
        for number in range(_ROUNDS):
            left, right = right, _round(left, right, side, key + number)
        if left * side + right < size:
            return left * side + right


@helper
def _permute_consecutive(first: int, count: int, size: int, key: int, lefts: Array, rights: Array) -> None:
    """Write `_permute` of `count` consecutive indexes to `lefts`. Going round by round vectorises."""
    side = _side(size)
    left, right = divmod(first, side)
    for i in range(count):
        lefts[i], rights[i] = left, right
        left, right = (left + 1, 0) if right + 1 == side else (left, right + 1)
    for number in range(_ROUNDS):
        for i in range(count):
            lefts[i] = _round(lefts[i], rights[i], side, key + number)
        lefts, rights = rights, lefts
    for i in range(count):
        lefts[i] = lefts[i] * side + rights[i]
        if lefts[i] >= size:
            lefts[i] = _permute(lefts[i], size, key)


@helper
def _side(size: int) -> int:
    """The side of the square on which `range(size)` is permuted."""
    side = max(_SMALLEST_SIDE, int(math.sqrt(size)))
    while side * side < size:
        side += 1
    return side


@helper
def _round(half: int, other: int, side: int, key: int) -> int:
    """One Feistel round: add a hash of the other half to this half, modulo `side`."""
    hashed = np.uint64(fold(key, other << 8))
    factor = np.uint64(side) & _LOW_HALF
    # This is `scale(hashed, side)`, in the 32-bit products that vector units have.
    high = (hashed >> _HALF_BITS) * factor
    low = (hashed & _LOW_HALF) * factor
    half += int64((high + (low >> _HALF_BITS)) >> _HALF_BITS)
    return half - (side if half >= side else 0)
