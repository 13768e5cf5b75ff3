"""Pack: the slices of one window become rows.

`pack` applies `too_long`, cuts the slices to fit, gives each a row by the stage's `packing`, and then
shuffles the rows.
"""

from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.intrinsics import scale
from planfeed.formats.common.jit import lean_kernel
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.shard_rules import SPLIT
from planfeed.planner.slices import SLICE, Rows, RowShape, join, length
from planfeed.planner.steps.best_fit import best_fit
from planfeed.planner.steps.too_long import apply_too_long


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
    cut = np.empty(len(kept) + most_cuts, SLICE)
    row_of = np.empty(len(cut), np.int64)
    count, rows, room = _cut(kept, catalog.rules, seq_len, shape.align, is_concat, cut, row_of)

    in_rows = count  # The slices after these are carried.
    if shape.packing == "best_fit":
        rows = best_fit(cut[:count], sides, shape.align, seq_len, row_of[: count // sides])
        if sides > 1:  # A record's sides share a row.
            row_of[:count] = row_of[: count // sides].repeat(sides)
    elif sides > 1:
        rows //= sides
        row_of[:count] //= sides
    elif is_concat and room and not is_last:
        rows -= 1
        in_rows = int(np.searchsorted(row_of[:count], rows))

    packed = Rows(np.zeros(rows + 1, np.int64), np.empty(in_rows, SLICE))
    row_positions = np.arange(rows)
    if shuffle is not None:
        _shuffle(row_positions, shuffle)
    _gather(cut[:in_rows], row_of[:in_rows], row_positions, packed.boundaries, packed.slices)
    return packed, join([cut[in_rows:count]]), dropped  # Copies, so as not to keep larger arrays alive.


@lean_kernel
def _cut(
    slices: Array, rules: Array, seq_len: int, align: int, concat: bool, out: Array, row_of: Array
) -> tuple[int, int, int]:
    """Lay slices into rows in order, and cut them where a row ends. Unless `concat`, each starts a row.

    Writes the resulting slices to `out`, and their rows to `row_of`. Returns the number of those slices, the
    number of rows, and the room left in the last row.
    """
    count = rows = room = 0
    for i in range(len(slices)):
        whole = slices[i]
        tokens = length(whole)
        if not concat or (tokens > room and rules[whole["shard"]]["too_long"] != SPLIT):
            room = 0
        done = 0
        while done < tokens:
            if room == 0:
                rows += 1
                room = seq_len
            taken = min(room, tokens - done)
            start = whole["start"] + done
            new = out[count]
            new["shard"] = whole["shard"]
            new["record"] = whole["record"]
            new["start"] = start
            new["end"] = start + taken
            new["position"] = whole["position"] + done
            row_of[count] = rows - 1
            count += 1
            done += taken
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
def _gather(slices: Array, row_of: Array, row_positions: Array, boundaries: Array, out: Array) -> None:
    """Sort slices by the positions of their rows, stably, into the `boundaries` and slices of a `Rows`.

    It is a counting sort, which overwrites `row_of` and `row_positions`.
    """
    rows = len(boundaries) - 1
    for i in range(len(slices)):
        boundaries[row_positions[row_of[i]] + 1] += 1
    for position in range(rows):
        boundaries[position + 1] += boundaries[position]
    next_free = row_positions  # for each row, the index in `out` of its next slice
    for row in range(rows):
        next_free[row] = boundaries[row_positions[row]]
    destinations = row_of
    for i in range(len(slices)):
        row = row_of[i]
        destinations[i] = next_free[row]
        next_free[row] += 1
    for i in range(len(slices)):  # A loop of its own, so that the cache misses overlap.
        out[destinations[i]] = slices[i]
