"""Pack: the slices of one window become rows.

`pack` applies `too_long`, cuts the slices to fit, gives each a row by the stage's `packing`, and then
shuffles the rows. Until then it handles only the lengths of the cut slices, so each slice is copied once.
"""

from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.intrinsics import int64, prefetch, scale
from planfeed.formats.common.jit import lean_kernel
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.shard_rules import SPLIT
from planfeed.planner.slices import SLICE, Rows, RowShape, join, length
from planfeed.planner.steps.packing.best_fit import best_fit
from planfeed.planner.steps.packing.too_long import apply_too_long

_SLICE_BYTES = SLICE.itemsize
_STORES_AHEAD = 16  # slices whose destinations are on their way into the cache while one is written


class RowShuffle(NamedTuple):
    """All that decides the order of one window's rows."""

    source_key: int
    epoch: int
    window: int  # its number in the epoch


def pack(
    slices: Array,
    catalog: Catalog,
    shape: RowShape,
    shuffle: RowShuffle | None,
    drops: Array,
    *,
    is_last: bool,
) -> tuple[Rows, Array, Array]:
    """Returns the window's rows, the slices to carry into the next window, and those dropped for length.

    `slices` is overwritten.
    Only `concat` carries slices: those of its unfinished last row, unless the window `is_last` in its epoch.
    """
    seq_len = shape.seq_len
    sides = catalog.layout.slices_per_record
    is_concat = shape.packing == "concat"
    kept, tokens, dropped = apply_too_long(slices, catalog, shape, drops)

    most_cuts = (tokens + len(kept) * (shape.align - 1)) // seq_len
    most_slices = len(kept) + most_cuts
    # Narrow indexes stay in the processor's cache, and unsigned ones spare numba's test for negative ones.
    index = np.uint32 if most_slices < 2**32 else np.int64
    cut_lengths, row_of = np.empty((2, most_slices), index)
    count, rows, room = _cut(kept, catalog.rules, seq_len, shape.align, is_concat, cut_lengths, row_of)

    in_rows = count  # The slices after these are carried.
    if shape.packing == "best_fit":
        rows = best_fit(cut_lengths[:count], sides, shape.align, seq_len, row_of[: count // sides])
        if sides > 1:  # A record's sides share a row.
            row_of[:count] = row_of[: count // sides].repeat(sides)
    elif sides > 1:
        rows //= sides
        row_of[:count] //= sides
    elif is_concat and room and not is_last:
        rows -= 1
        in_rows = int(np.searchsorted(row_of[:count], index(rows)))

    row_positions = np.arange(rows, dtype=index)
    if shuffle is not None:
        _shuffle(row_positions, shuffle)
    boundaries = np.zeros(rows + 1, np.int64)
    destinations = row_of[:count]
    _rows_to_destinations(destinations[:in_rows], row_positions, boundaries)
    destinations[in_rows:] = np.arange(in_rows, count)
    cut = np.empty(count, SLICE)
    _scatter(kept, cut_lengths, destinations, cut)
    carried = join([cut[in_rows:]])  # A copy, so as not to keep the larger array alive.
    return Rows(boundaries, cut[:in_rows]), carried, dropped


@lean_kernel
def _cut(
    slices: Array, rules: Array, seq_len: int, align: int, concat: bool, cut_lengths: Array, row_of: Array
) -> tuple[int, int, int]:
    """Lay slices into rows in order, and cut them where a row ends. Unless `concat`, each starts a row.

    Writes the resulting slices' lengths to `cut_lengths`, and their rows to `row_of`. Returns the number of
    those slices, the number of rows, and the room left in the last row.
    """
    count = rows = room = 0
    for i in range(len(slices)):
        whole = slices[i]
        tokens = length(whole)
        if not concat or (tokens > room and rules[whole["shard"]]["too_long"] != SPLIT):
            room = 0
        while tokens:
            if room == 0:
                rows += 1
                room = seq_len
            taken = min(room, tokens)
            cut_lengths[np.uint64(count)] = taken
            row_of[np.uint64(count)] = rows - 1
            count += 1
            tokens -= taken
            room -= taken
            if align > 1:
                room -= room % align
    return count, rows, room


@lean_kernel
def _shuffle(items: Array, shuffle: RowShuffle) -> None:
    """The Fisher-Yates shuffle, in place."""
    key = fold(fold(shuffle.source_key, shuffle.epoch), shuffle.window)
    for i in range(len(items)):
        other = scale(fold(key, i), i + 1)
        items[i], items[other] = items[other], items[i]


@lean_kernel
def _rows_to_destinations(row_of: Array, row_positions: Array, boundaries: Array) -> None:
    """Replace each slice's row by the slice's index once the rows are in order, and set `boundaries`.

    It is a stable counting sort, which overwrites `row_positions`.
    """
    sizes = boundaries[1:]
    for row in row_of:
        sizes[row_positions[row]] += 1
    for position in range(len(sizes)):
        sizes[position] += boundaries[position]
    next_free = row_positions  # for each row, the index of its next slice
    for row in range(len(next_free)):
        next_free[row] = boundaries[row_positions[row]]
    for i in range(len(row_of)):
        row = row_of[i]
        row_of[i] = next_free[row]
        next_free[row] += 1


@lean_kernel
def _scatter(slices: Array, cut_lengths: Array, destinations: Array, out: Array) -> None:
    """Cut slices into parts of `cut_lengths`, and write each part at its destination in `out`."""
    count = 0
    for i in range(len(slices)):
        whole = slices[i]
        start, end, position = int64(whole["start"]), int64(whole["end"]), whole["position"]
        while start < end:
            ahead = destinations[np.uint64(min(count + _STORES_AHEAD, len(destinations) - 1))]
            address = int64(out.ctypes.data) + int64(ahead) * _SLICE_BYTES
            prefetch(address)
            prefetch(address + _SLICE_BYTES - 1)  # A slice may lie in two cache lines.
            tokens = int64(cut_lengths[np.uint64(count)])
            new = out[destinations[np.uint64(count)]]
            new["shard"] = whole["shard"]
            new["record"] = whole["record"]
            new["start"] = start
            new["end"] = start + tokens
            new["position"] = position
            count += 1
            start += tokens
            position += tokens
