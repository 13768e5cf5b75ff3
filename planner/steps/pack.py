"""Pack: the slices of one window become rows.

`pack` applies `too_long`, cuts the slices to fit, gives each a row by the stage's `packing`, and then
shuffles the rows. `made_whole` undoes the first two, for slices that longer rows will hold.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.intrinsics import scale
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.shard_rules import DROP, ERROR, SPLIT, TRUNCATE, count_targets
from planfeed.planner.drop_reasons import NO_TARGETS, TOO_LONG, TRUNCATED, count_drop
from planfeed.planner.slices import SLICE, Rows, join, join_neighbours, length, lengths
from planfeed.planner.steps.best_fit import best_fit


@dataclass(frozen=True)
class RowShape:
    """The settings of a stage that decide its rows."""

    seq_len: int
    packing: str
    align: int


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
    dropped = np.empty(len(slices), SLICE)
    count, tokens, refused = _apply_too_long(
        slices, sides, catalog.rules, catalog.target_ranges, seq_len, drops, dropped
    )
    dropped = join([dropped[: len(slices) - count]])
    if refused:
        shard, record, *_ = slices[count].item()
        raise PlanfeedError(
            f"{catalog.shards[shard].path}, record {record}: it needs {tokens:,} positions, and seq_len "
            f"is {seq_len:,}. Raise seq_len, or set `too_long` to truncate or drop."
        )

    most_cuts = (tokens + count * (shape.align - 1)) // seq_len
    cut = np.empty(count + most_cuts, SLICE)
    row_of = np.empty(len(cut), np.int64)
    count, rows, room = _cut(slices[:count], catalog.rules, seq_len, shape.align, is_concat, cut, row_of)

    in_rows = count  # The slices after these are carried.
    if sides > 1:  # A record's slices share a row.
        rows //= sides
        row_of[:count] //= sides
    elif shape.packing == "best_fit":
        rows = best_fit(cut[:count], shape.align, seq_len, row_of[:count])
    elif is_concat and room and not is_last:
        rows -= 1
        in_rows = int(np.searchsorted(row_of[:count], rows))

    packed = Rows(np.zeros(rows + 1, np.int64), np.empty(in_rows, SLICE))
    row_positions = np.arange(rows)
    if shuffle is not None:
        _shuffle(row_positions, shuffle)
    _gather(cut[:in_rows], row_of[:in_rows], row_positions, packed.boundaries, packed.slices)
    return packed, join([cut[in_rows:count]]), dropped  # Copies, so as not to keep larger arrays alive.


def made_whole(unused: Array, dropped: Array, catalog: Catalog, inputs: Array, drops: Array) -> Array:
    """Undo the cuts in a source's unused slices, and append the records in `dropped`.

    Neighbouring slices of a record are joined, and truncated ones get their tokens back. All that comes back
    is taken off `drops`. `inputs` are the source's, in the catalog.
    """
    sides = catalog.layout.slices_per_record
    too_long = catalog.rules["too_long"]
    # The two sides of a record are neighbours too, and are never split.
    slices = join([join_neighbours(unused) if sides == 1 else unused, dropped])

    for rule, action in (TOO_LONG, DROP), (NO_TARGETS, TRUNCATE):
        returning = dropped[too_long[dropped["shard"]] == action]
        drops[rule] -= lengths(returning).sum(), len(returning) // sides

    may_be_truncated = too_long[slices["shard"]] == TRUNCATE
    slices[may_be_truncated], regained = _untruncated(slices[may_be_truncated], catalog, inputs)
    drops[TRUNCATED] -= regained.sum(), np.count_nonzero(regained)
    return slices


def count_truncated(slices: Array, catalog: Catalog, inputs: Array) -> int:
    """How many records are truncated among some slices of the source that has these `inputs`."""
    may_be_truncated = catalog.rules["too_long"][slices["shard"]] == TRUNCATE
    _, regained = _untruncated(slices[may_be_truncated], catalog, inputs)
    return int(np.count_nonzero(regained))


def _untruncated(slices: Array, catalog: Catalog, inputs: Array) -> tuple[Array, Array]:
    """For the slices of records that are never split: the whole slices, and the tokens that each regains."""
    sides = catalog.layout.slices_per_record
    records = slices[::sides].copy()
    _find_entries(records, catalog.entries, inputs)
    whole = slices_of_records(records, catalog)
    return whole, (lengths(whole) - lengths(slices)).reshape(-1, sides).sum(axis=1)


def usable_lengths(slices: Array, catalog: Catalog, seq_len: int) -> Array:
    """About how many tokens of each slice `too_long` leaves at this `seq_len`."""
    too_long = catalog.rules["too_long"][slices["shard"]]
    whole = lengths(slices)
    return np.where((whole <= seq_len) | (too_long == SPLIT), whole, seq_len * (too_long == TRUNCATE))


@lean_kernel
def _find_entries(slices: Array, entries: Array, inputs: Array) -> None:
    """Replace each slice by its record's catalog entry. An input's entries are sorted by shard and record."""
    for i in range(len(slices)):
        wanted = slices[i]["shard"], slices[i]["record"]
        for number in range(len(inputs)):
            low = inputs[number]["first_entry"]
            high = low + inputs[number]["records"] - 1
            while low < high:
                middle = (low + high) >> 1
                if (entries[middle]["shard"], entries[middle]["record"]) < wanted:
                    low = middle + 1
                else:
                    high = middle
            if (entries[low]["shard"], entries[low]["record"]) == wanted:
                slices[i] = entries[low]
                break


def slices_of_records(records: Array, catalog: Catalog) -> Array:
    """The slices to pack for some catalog entries: the entries, or the context and target of each."""
    if not catalog.layout.separates_context:
        return records
    pairs = np.repeat(records, 2)
    _split_at_targets(pairs, catalog.rules, catalog.target_ranges)
    return pairs


@lean_kernel
def _split_at_targets(pairs: Array, rules: Array, target_ranges: Array) -> None:
    """Turn each two copies of a record into its context and its target, which is the record's end."""
    for i in range(0, len(pairs), 2):
        context, target = pairs[i], pairs[i + 1]
        targets = count_targets(target_ranges, rules[context["shard"]], context["position"], length(context))
        context_tokens = length(context) - targets
        context["end"] = target["start"] = context["start"] + context_tokens
        target["position"] += context_tokens


@lean_kernel
def _apply_too_long(
    slices: Array, sides: int, rules: Array, target_ranges: Array, seq_len: int, drops: Array, dropped: Array
) -> tuple[int, int, bool]:
    """Drop or truncate, in place, the records that exceed `seq_len` and may not be split.

    A record is `sides` slices, which is 1 or 2. Returns the slices kept, their tokens, and False. If a record
    is refused, returns instead the index of its first slice, the tokens of its longest side, and True.
    The slices that are not kept are written to `dropped`.
    """
    kept_slices = 0
    kept_tokens = 0
    for i in range(0, len(slices), sides):
        first, last = slices[i], slices[i + sides - 1]
        tokens = length(first) + (sides - 1) * length(last)
        longest = max(length(first), length(last))
        if longest > seq_len and rules[last["shard"]]["too_long"] != SPLIT:
            rule = rules[last["shard"]]
            if rule["too_long"] == ERROR:
                return i, longest, True
            dropped[i - kept_slices] = first  # They are overwritten if the record is kept after all.
            dropped[i - kept_slices + sides - 1] = last
            if rule["too_long"] == DROP:
                count_drop(drops, TOO_LONG, tokens)
                continue
            first["end"] = first["start"] + min(length(first), seq_len)
            last["end"] = last["start"] + min(length(last), seq_len)
            if rule["masked"] and count_targets(target_ranges, rule, last["position"], length(last)) == 0:
                count_drop(drops, NO_TARGETS, tokens)
                continue
            remaining = length(first) + (sides - 1) * length(last)
            count_drop(drops, TRUNCATED, tokens - remaining)
            tokens = remaining
        if kept_slices < i:
            slices[kept_slices] = first
            slices[kept_slices + sides - 1] = last
        kept_slices += sides
        kept_tokens += tokens
    return kept_slices, kept_tokens, False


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
