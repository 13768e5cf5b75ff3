"""Pack: the slices of one window become rows."""

from dataclasses import dataclass

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.intrinsics import int64, lowest_bit, scale
from planfeed.formats.common.jit import helper, lean_kernel
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.shard_rules import DROP, ERROR, SPLIT, count_targets
from planfeed.planner.drop_reasons import NO_TARGETS, TOO_LONG, TRUNCATED, count_drop
from planfeed.planner.slices import SLICE, Rows, join, length


@dataclass(frozen=True)
class RowShape:
    seq_len: int
    packing: str
    align: int


def pack(
    slices: Array,
    catalog: Catalog,
    shape: RowShape,
    shuffle: tuple[int, int, int] | None,
    drops: Array,
    *,
    is_last: bool,
) -> tuple[Rows, Array]:
    """The rows, and the slices of an unfinished row that the epoch's next window goes on with.

    `shuffle` is the key, epoch and window that decide the order of the rows. `slices` is overwritten.
    """
    seq_len = shape.seq_len
    align = shape.align
    sides = catalog.layout.slices_per_record
    count, tokens, refused = _shorten(slices, sides, catalog.rules, catalog.target_ranges, seq_len, drops)
    if refused:
        shard, record, *_ = slices[count].item()
        raise PlanfeedError(
            f"{catalog.shards[shard].path}, record {record}: it needs {tokens:,} positions, and seq_len "
            f"is {seq_len:,}. Raise seq_len, or set `too_long` to truncate or drop."
        )
    pieces = np.empty(count + (tokens + count * (align - 1)) // seq_len, SLICE)
    row_of, is_concat = np.empty(len(pieces), np.int64), shape.packing == "concat"
    count, rows, room = _cut(slices[:count], catalog.rules, seq_len, align, is_concat, pieces, row_of)
    pieces, row_of, carried = pieces[:count], row_of[:count], pieces[:0]
    if sides > 1:  # A record's slices share a row.
        rows //= sides
        row_of //= sides
    elif shape.packing == "best_fit":
        rows = _best_fit(pieces, align, seq_len // align, row_of)
    elif is_concat and room and not is_last:
        rows -= 1
        whole = np.searchsorted(row_of, rows)
        pieces, row_of, carried = pieces[:whole], row_of[:whole], pieces[whole:]
    packed = Rows(np.zeros(rows + 1, np.int64), np.empty(len(pieces), SLICE))
    keys, place = shuffle or (0, 0, 0), np.empty(rows, np.int64)
    _gather(pieces, row_of, shuffle is not None, keys, place, packed.boundaries, packed.slices)
    return packed, join([carried])


def slices_of_records(records: Array, catalog: Catalog) -> Array:
    """The slices to pack for some catalog entries: the entries, or the context and target of each."""
    if not catalog.layout.separates_context:
        return records
    pairs = np.repeat(records, 2)
    _split_at_targets(pairs, catalog.rules, catalog.target_ranges)
    return pairs


@lean_kernel
def _split_at_targets(pairs: Array, rules: Array, target_ranges: Array) -> None:
    for i in range(0, len(pairs), 2):
        context, target = pairs[i], pairs[i + 1]
        tokens = length(context) - count_targets(
            target_ranges, rules[context["shard"]], context["position"], length(context)
        )
        context["end"] = target["start"] = context["start"] + tokens
        target["position"] += tokens


@lean_kernel
def _shorten(
    slices: Array, sides: int, rules: Array, target_ranges: Array, seq_len: int, drops: Array
) -> tuple[int, int, bool]:
    """Apply `too_long` in place, to each `sides` slices together. Returns the slices and tokens left.

    If the last value is true, a slice is refused, and the first two are its place and its tokens.
    """
    count = total = 0
    for i in range(0, len(slices), sides):
        first, last = slices[i], slices[i + sides - 1]  # There are one or two.
        tokens, longest = length(first) + (sides - 1) * length(last), max(length(first), length(last))
        if longest > seq_len and rules[last["shard"]]["too_long"] != SPLIT:
            rule = rules[last["shard"]]
            if rule["too_long"] == ERROR:
                return i, longest, True
            if rule["too_long"] == DROP:
                count_drop(drops, TOO_LONG, tokens)
                continue
            first["end"] = first["start"] + min(length(first), seq_len)
            last["end"] = last["start"] + min(length(last), seq_len)
            if rule["masked"] and count_targets(target_ranges, rule, last["position"], length(last)) == 0:
                count_drop(drops, NO_TARGETS, tokens)
                continue
            kept = length(first) + (sides - 1) * length(last)
            count_drop(drops, TRUNCATED, tokens - kept)
            tokens = kept
        if count < i:
            slices[count] = first
            slices[count + sides - 1] = last
        count += sides
        total += tokens
    return count, total, False


@lean_kernel
def _cut(
    slices: Array, rules: Array, seq_len: int, align: int, concat: bool, pieces: Array, row_of: Array
) -> tuple[int, int, int]:
    """Lay slices into rows in turn, cutting at row ends. Unless `concat`, each starts a row.

    Returns the number of pieces and of rows, and the room left in the last row.
    """
    count = rows = room = 0
    for i in range(len(slices)):
        whole = slices[i]
        tokens, done = length(whole), 0
        if not concat or (tokens > room and rules[whole["shard"]]["too_long"] != SPLIT):
            room = 0
        while done < tokens:
            if room == 0:
                rows, room = rows + 1, seq_len
            taken = min(room, tokens - done)
            piece, start = pieces[count], whole["start"] + done
            piece["shard"], piece["record"] = whole["shard"], whole["record"]
            piece["start"], piece["end"], piece["position"] = start, start + taken, whole["position"] + done
            row_of[count] = rows - 1
            count, done, room = count + 1, done + taken, room - taken
            if align > 1:
                room -= room % align
    return count, rows, room


@helper
def _next_set(words: Array, summary: Array, bit: int) -> int:
    """The first set bit from `bit` on, or -1. A bit of `summary` says that a word is not zero."""
    rest = words[bit >> 6] >> (bit & 63)
    if rest:
        return bit + lowest_bit(rest)
    after = (bit >> 6) + 1
    for group in range(after >> 6, len(summary)):
        used = summary[group] & (-1 << max(0, after - (group << 6)))
        if used:
            word = (group << 6) + lowest_bit(used)
            return (word << 6) + lowest_bit(words[word])
    return -1


def _best_fit(pieces: Array, align: int, capacity: int, row_of: Array) -> int:
    """Best fit decreasing, in constant time a piece. `capacity` is a row's, in units of `align`."""
    turns, top = np.zeros((2, capacity + 1), np.int64)
    chosen, below = np.empty((2, len(pieces) + 1), np.int64)
    _count_sizes(pieces, align, row_of, turns)
    words, summary = (np.zeros((capacity >> bits) + 1, np.int64) for bits in (6, 12))
    rows = _fit(turns, chosen, top, below, words, summary)
    _number_rows(turns, chosen, np.zeros(rows + 1, np.int64), row_of)
    return rows


@lean_kernel
def _count_sizes(pieces: Array, align: int, sizes: Array, counts: Array) -> None:
    for i in range(len(pieces)):
        sizes[i] = length(pieces[i]) if align == 1 else (length(pieces[i]) + align - 1) // align
        counts[sizes[i]] += 1


@lean_kernel
def _fit(turns: Array, chosen: Array, top: Array, below: Array, words: Array, summary: Array) -> int:
    """Choose a row for each turn, the largest size first. A size's count in `turns` becomes its first turn.

    For each amount of room, `top` and `below` keep a stack of the rows that have it, and `words` a bit if
    there are any. Rows count from 1, so that 0 ends a stack.
    """
    capacity = len(turns) - 1
    rows = turn = 0
    for size in range(capacity, 0, -1):
        end, turns[size] = turn + turns[size], turn
        while turn < end:
            room = _next_set(words, summary, size)
            if room < 0:
                row = rows = rows + 1
                room = capacity
            else:
                row = top[room]
                top[room] = below[row]
                words[room >> 6] ^= int64(top[room] == 0) << (room & 63)
                summary[room >> 12] ^= int64(words[room >> 6] == 0) << (room >> 6 & 63)
            while room >= size and turn < end:  # No other row fits better than what is left of this one.
                chosen[turn] = row
                turn, room = turn + 1, room - size
            below[row], top[room] = top[room], row
            words[room >> 6] |= 1 << (room & 63)
            summary[room >> 12] |= 1 << (room >> 6 & 63)
    return rows


@lean_kernel
def _number_rows(turns: Array, chosen: Array, number: Array, row_of: Array) -> None:
    """Replace each piece's size by its row. Rows are numbered as their pieces first appear."""
    seen = 0
    for i in range(len(row_of)):  # Pieces of one size take their turns in the order given.
        row = chosen[turns[row_of[i]]]
        turns[row_of[i]] += 1
        is_new = int64(number[row] == 0)
        seen += is_new
        number[row] += is_new * seen
        row_of[i] = number[row] - 1


@lean_kernel
def _gather(
    pieces: Array,
    row_of: Array,
    shuffle: bool,
    keys: tuple[int, int, int],
    place: Array,
    boundaries: Array,
    out: Array,
) -> None:
    """Bring each row's pieces together, in the order given, and shuffle the rows. `row_of` is used up."""
    rows = len(boundaries) - 1
    key = fold(fold(keys[0], keys[1]), keys[2])
    for row in range(rows):  # Fisher and Yates
        other = scale(fold(key, row), row + 1) if shuffle else row
        place[row] = place[other]
        place[other] = row
    for i in range(len(pieces)):
        boundaries[place[row_of[i]] + 1] += 1
    for row in range(rows):
        boundaries[row + 1] += boundaries[row]
    for row in range(rows):
        place[row] = boundaries[place[row]]
    for i in range(len(pieces)):
        row = row_of[i]
        row_of[i], place[row] = place[row], place[row] + 1
    for i in range(len(pieces)):  # Apart from the counting, so that the cache misses overlap.
        out[row_of[i]] = pieces[i]
