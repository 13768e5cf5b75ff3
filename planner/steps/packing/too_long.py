"""`too_long`: what becomes of a sequence, or of a record's two sides, that does not fit a row.

`apply_too_long` drops and truncates. `made_whole` undoes that and packing's cuts, for rows that have grown.
"""

from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import helper, lean_kernel
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.shard_rules import DROP, ERROR, SPLIT, TRUNCATE, count_targets
from planfeed.planner.drop_reasons import NO_TARGETS, TOO_LONG, TRUNCATED, count_drop, no_drops
from planfeed.planner.slices import SLICE, RowShape, join, join_neighbours, length, lengths
from planfeed.planner.steps.packing.sequences import cut_at_sequences, whole_sequences


class _Fit(NamedTuple):
    """How slices must fit a row."""

    seq_len: int
    align: int
    sides: int  # 2 if each two slices are kept or dropped as one, and otherwise 1
    share_positions: bool  # Those two must fit `seq_len` together, and not each alone.
    is_pair: bool  # Each of them needs a target, and not only the last.


def _fit_of(catalog: Catalog, shape: RowShape) -> _Fit:
    sides = catalog.layout.slices_per_record
    share_positions = sides > 1 and shape.packing != "none"
    return _Fit(shape.seq_len, shape.align, sides, share_positions, catalog.layout.holds_pairs)


def apply_too_long(
    slices: Array, catalog: Catalog, shape: RowShape, drops: Array
) -> tuple[Array, int, Array]:
    """Returns the slices that are kept, their tokens, and the slices that are dropped.

    `slices` is overwritten. A kept slice is longer than a row only under `too_long: split`.
    """
    dropped = np.empty(len(slices), SLICE)
    fit = _fit_of(catalog, shape)
    count, tokens, refused = _apply(slices, fit, catalog.rules, catalog.target_ranges, drops, dropped)
    if refused:
        shard, record, *_ = slices[count].item()
        together = " for its two sequences together" if fit.share_positions else ""
        raise PlanfeedError(
            f"{catalog.shards[shard].path}, record {record}: it needs {tokens:,} positions{together}, and "
            f"seq_len is {shape.seq_len:,}. Raise seq_len, or set `too_long` to truncate or drop."
        )
    return slices[:count], tokens, join([dropped[: len(slices) - count]])


def made_whole(unused: Array, dropped: Array, catalog: Catalog, inputs: Array, drops: Array) -> Array:
    """Undo the cuts in a source's unused slices, and append the records in `dropped`.

    Neighbouring slices of a sequence are joined, and truncated ones get their tokens back. All that comes
    back is taken off `drops`. `inputs` are the source's, in the catalog.
    """
    sides = catalog.layout.slices_per_record
    too_long = catalog.rules["too_long"]
    # The two sides of a record are never split, and must stay next to each other.
    slices = join([cut_at_sequences(join_neighbours(unused), catalog) if sides == 1 else unused, dropped])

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
    whole = whole_sequences(slices, catalog, inputs)
    regained = lengths(whole) - lengths(slices)
    return whole, regained.reshape(-1, catalog.layout.slices_per_record).sum(axis=1)


def after_dropped_starts(slices: Array, catalog: Catalog, shape: RowShape) -> Array:
    """The slices that begin what is left of a record, since all its earlier sequences are dropped."""
    if not len(catalog.sequence_starts) or catalog.layout.slices_per_record > 1:
        return slices[:0]
    may_be_dropped = np.isin(catalog.rules["too_long"][slices["shard"]], (DROP, TRUNCATE))
    later = slices[may_be_dropped & (slices["start"] > 0)]
    before = np.zeros(len(later), SLICE)  # each one's record, up to its start
    before["shard"] = later["shard"]
    before["record"] = np.arange(len(later))  # so that what is kept leads back to its slice
    before["end"] = later["start"]
    before["position"] = later["position"] - later["start"]
    kept, _, _ = apply_too_long(cut_at_sequences(before, catalog), catalog, shape, no_drops())
    return np.delete(later, kept["record"])


def usable_lengths(slices: Array, catalog: Catalog, shape: RowShape) -> Array:
    """About how many tokens of each slice `too_long` leaves in rows of this shape."""
    too_long = catalog.rules["too_long"][slices["shard"]]
    whole = needed = lengths(slices)
    room = shape.seq_len
    if _fit_of(catalog, shape).share_positions:
        needed = whole.reshape(-1, 2).mean(axis=1).repeat(2)
        room //= 2
    return np.where((needed <= room) | (too_long == SPLIT), whole, room * (too_long == TRUNCATE))


@helper
def _aligned(tokens: int, align: int) -> int:
    return (tokens + align - 1) // align * align


@helper
def _positions_needed(first: int, last: int, fit: _Fit) -> int:
    """The least `seq_len` that holds sides of these lengths."""
    if fit.share_positions:
        return _aligned(first, fit.align) + _aligned(last, fit.align)
    return max(first, last)


@helper
def _greatest_cap(shorter: int, fit: _Fit) -> int:
    """The greatest length to which both sides can be cut so that they fit.

    A pair's sequences start with the same prompt, so this caps both answers at one length too.
    """
    if fit.share_positions:
        half = fit.seq_len // (2 * fit.align) * fit.align
        return max(half, fit.seq_len - _aligned(shorter, fit.align))
    return fit.seq_len


@helper
def _leading_as_they_are(slices: Array, fit: _Fit, rules: Array) -> tuple[int, int]:
    """How many slices come before the first that may need a change, and their tokens. It is often all."""
    if fit.sides > 1:
        return 0, 0
    tokens = 0
    for i in range(len(slices)):
        if length(slices[i]) > fit.seq_len and rules[slices[i]["shard"]]["too_long"] != SPLIT:
            return i, tokens
        tokens += length(slices[i])
    return len(slices), tokens


@lean_kernel
def _apply(
    slices: Array, fit: _Fit, rules: Array, target_ranges: Array, drops: Array, dropped: Array
) -> tuple[int, int, bool]:
    """Drop or truncate, in place, each `fit.sides` slices that do not fit and may not be split.

    Returns the slices kept, their tokens, and False. If some are refused, returns instead the index of the
    first, the positions that they need, and True. The slices that are not kept are written to `dropped`.
    """
    sides = fit.sides
    kept_slices, kept_tokens = _leading_as_they_are(slices, fit, rules)
    for i in range(kept_slices, len(slices), sides):
        first, last = slices[i], slices[i + sides - 1]
        tokens = length(first) + (sides - 1) * length(last)
        needed = _positions_needed(length(first), length(last), fit)
        if needed > fit.seq_len and rules[last["shard"]]["too_long"] != SPLIT:
            rule = rules[last["shard"]]
            if rule["too_long"] == ERROR:
                return i, needed, True
            dropped[i - kept_slices] = first  # They are overwritten if the record is kept after all.
            dropped[i - kept_slices + sides - 1] = last
            if rule["too_long"] == DROP:
                count_drop(drops, TOO_LONG, tokens)
                continue
            cap = _greatest_cap(min(length(first), length(last)), fit)
            first["end"] = first["start"] + min(length(first), cap)
            last["end"] = last["start"] + min(length(last), cap)
            targets = count_targets(target_ranges, rule, last["position"], length(last))
            if fit.is_pair:
                targets = min(targets, count_targets(target_ranges, rule, first["position"], length(first)))
            if rule["masked"] and targets <= 0:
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
