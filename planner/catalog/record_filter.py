"""The drop rules of the catalog phase: which of an input's records may be trained on.

The filter reads the shards' indexes, and the labels that selection/ makes of their columns.
`_judge` has the rules themselves.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.hashing import fold, key_of
from planfeed.formats.common.intrinsics import scale
from planfeed.formats.common.jit import helper, inlined_helper, lean_kernel
from planfeed.formats.shards.columns import BLOCK_RECORDS
from planfeed.formats.shards.shard import Index, Shard
from planfeed.planner.catalog.entries import bit_length
from planfeed.planner.catalog.shard_rules import SPLIT, count_targets, next_sequence
from planfeed.planner.config.schema import exact
from planfeed.planner.drop_reasons import (
    BAD,
    EMPTY,
    HOLDOUT,
    MIN_TOKENS,
    NO_TARGETS,
    PREPROCESS,
    RECORDS,
    SUBSAMPLE,
    TOKENS,
    WHERE,
    count_drop,
    no_drops,
)
from planfeed.planner.layouts import RowLayout
from planfeed.planner.selection.inputs import InputSelection, Labels
from planfeed.planner.selection.value_hash import HASH_RANGE, NO_VALUE
from planfeed.planner.slices import SLICE

KEPT = -1  # the verdict on a record that passes. Any other is the number of a drop rule.
LONG_RECORD = 1 << 14  # Longer records are rare enough to be counted by size, for the bound on memory.

# The note in which a shard counts the records that each of these rules dropped at ingest.
INGEST_NOTES = {BAD: "bad_records", PREPROCESS: "records_that_preprocess_leaves_out"}

_NO_LENGTH = 1 << 60  # longer than any record
_TOTALS = np.dtype(
    [(name, "i8") for name in ("records", "tokens", "shortest", "longest", "longest_to_split")]
)


class _Criteria(NamedTuple):
    """What a record of one shard must meet."""

    # A record is in the subsample if its hash under this key is below `subsample_hash`.
    subsample_key: int
    subsample_hash: int
    min_tokens: int
    is_pair: bool  # Each of the record's two sequences needs a target.
    # A record is in the wanted part of the holdout if the hash of its `holdout_by` value, or else its own
    # hash under this key, is in `low_hash:high_hash`.
    holdout_key: int
    low_hash: int
    high_hash: int
    # The tokens at the start and at the end of each record that belong to other parts of the holdout.
    held_head: int
    held_tail: int


@dataclass(frozen=True)
class ClassTotals:
    """What the filter made of one class of an input's records."""

    draws: int  # of its kept records, in an epoch
    drops: Array
    # The others describe the kept records.
    records: int
    tokens: int
    shortest: int
    longest_to_split: int  # under `too_long: split`
    # How many of the records to split are longer than LONG_RECORD, by the bit length of their size.
    long_to_split: Array


class RecordFilter:
    """Filters the records of one input, chunk by chunk, and keeps totals of what it keeps and drops.

    `part` is the range in [0, 1) that the holdout leaves to this plan. The records that are empty or fail
    `where` belong to no class, and are counted with the last.
    """

    def __init__(
        self,
        selection: InputSelection,
        part: tuple[Fraction, Fraction],
        layout: RowLayout,
        *,
        is_single_record: bool,
    ) -> None:
        self._layout = layout
        self._options = selection.options
        self._repeats = selection.repeats
        self._part = part
        self._is_single_record = is_single_record
        # Each has an item for each class.
        self._totals = np.zeros(len(self._repeats), _TOTALS)
        self._totals["shortest"] = _NO_LENGTH
        self._drops = np.stack([no_drops()] * len(self._repeats))
        self._long_to_split = np.zeros((len(self._repeats), 64), np.int64)

    @property
    def longest(self) -> int:
        """The tokens of the longest record kept so far."""
        return int(self._totals["longest"].max())

    def apply(
        self, shard: Shard, index: Index, rules: Array, shard_number: int, chunks: Iterable[Labels]
    ) -> Iterator[tuple[Labels, Array, Array]]:
        """Filter a shard. For each chunk, yield its labels, its kept records as slices, and every verdict.

        The next chunk overwrites both arrays. An audit may give only some chunks, and the totals then mean
        nothing.
        """
        criteria = self._criteria(shard, rules)
        target_ranges = read_only(index.targets)
        sequence_starts = read_only(index.sequence_starts)
        kept = np.empty(min(BLOCK_RECORDS, shard.records), SLICE)
        all_verdicts = np.empty(len(kept), np.int8)
        for labels in chunks:
            verdicts = all_verdicts[: labels.end - labels.start]
            offsets = index.offsets[labels.start : labels.end + 1]
            _judge(offsets, labels, criteria, rules, target_ranges, sequence_starts, verdicts)
            count = _slices_of_kept(offsets, verdicts, shard_number, labels.start, criteria, kept)
            sums = self._totals, self._drops, self._long_to_split
            _add_up(offsets, verdicts, labels.classes, criteria, rules[0]["too_long"] == SPLIT, *sums)
            yield labels, kept[:count], verdicts
        # A record that ingest dropped is empty in the index, so the kernel counted it under EMPTY.
        for rule, note in INGEST_NOTES.items():
            self._drops[-1, rule, RECORDS] += shard.notes.get(note, 0)
            self._drops[-1, EMPTY, RECORDS] -= shard.notes.get(note, 0)

    def class_totals(self) -> list[ClassTotals]:
        found = []
        for number, (records, tokens, shortest, _, longest_to_split) in enumerate(self._totals.tolist()):
            draws = self._options.choose or math.floor(records * self._repeats[number])
            found.append(
                ClassTotals(
                    draws=draws,
                    drops=self._drops[number],
                    records=records,
                    tokens=tokens,
                    shortest=shortest,
                    longest_to_split=longest_to_split,
                    long_to_split=self._long_to_split[number],
                )
            )
        return found

    def _criteria(self, shard: Shard, rules: Array) -> _Criteria:
        start, end = self._part
        criteria = _Criteria(
            subsample_key=key_of("subsample", shard.origin),
            subsample_hash=math.floor(exact(self._options.subsample or 1) * HASH_RANGE),
            min_tokens=self._options.min_tokens,
            is_pair=self._layout.holds_pairs,
            holdout_key=key_of("holdout", shard.origin),
            low_hash=math.floor(start * HASH_RANGE),
            high_hash=math.floor(end * HASH_RANGE),
            held_head=0,
            held_tail=0,
        )
        if self._is_single_record and rules["lead"] and not shard.masked and not self._options.holdout_by:
            # A single-record input of plain text holds out its tail, and not the whole record. The range
            # [0, 1) runs backward over the tokens, so the first held-out part takes the very end.
            return criteria._replace(
                low_hash=0,
                high_hash=HASH_RANGE,
                held_head=shard.tokens - math.floor(shard.tokens * end),
                held_tail=math.floor(shard.tokens * start),
            )
        return criteria


@helper
def _hash_of(key: int, record: int) -> int:
    return scale(fold(key, record), HASH_RANGE)


@inlined_helper
def _lacks_targets(
    target_ranges: Array, sequence_starts: Array, rules: Any, criteria: _Criteria, position: int, tokens: int
) -> bool:
    """Whether a record has no target, or is a pair with a side that has none."""
    if not criteria.is_pair:
        return count_targets(target_ranges, rules, position, tokens) == 0
    chosen = sequence_starts[next_sequence(sequence_starts, rules, position)] - position
    in_chosen = count_targets(target_ranges, rules, position, chosen)
    return in_chosen == 0 or count_targets(target_ranges, rules, position + chosen, tokens - chosen) == 0


@lean_kernel
def _judge(
    offsets: Array,
    labels: Labels,
    criteria: _Criteria,
    rules: Array,
    target_ranges: Array,
    sequence_starts: Array,
    verdicts: Array,
) -> None:
    """Give each record its verdict: the first of DROP_RULES that it breaks, or KEPT.

    Each rule has its own loop, so that a cheap one is vectorised, and one that is not set costs nothing.
    """
    records = range(len(verdicts))
    ends = offsets[1:]
    for i in records:
        verdicts[i] = EMPTY if ends[i] == offsets[i] else WHERE if labels.classes[i] < 0 else KEPT

    if criteria.subsample_hash < HASH_RANGE:
        for i in records:
            is_out = _hash_of(criteria.subsample_key, labels.start + i) >= criteria.subsample_hash
            _rule_out(verdicts, i, is_out, SUBSAMPLE)

    for i in records:
        tokens = ends[i] - offsets[i]
        _rule_out(verdicts, i, tokens < criteria.min_tokens, MIN_TOKENS)
        _rule_out(verdicts, i, tokens == criteria.held_head + criteria.held_tail, HOLDOUT)

    if criteria.high_hash - criteria.low_hash < HASH_RANGE:
        for i in records:
            hashed = labels.value_hashes[i] if len(labels.value_hashes) else NO_VALUE
            if hashed == NO_VALUE:
                hashed = _hash_of(criteria.holdout_key, labels.start + i)
            _rule_out(verdicts, i, not criteria.low_hash <= hashed < criteria.high_hash, HOLDOUT)

    if rules[0]["masked"]:
        for i in records:
            tokens = ends[i] - offsets[i]
            if verdicts[i] == KEPT and _lacks_targets(
                target_ranges, sequence_starts, rules[0], criteria, offsets[i], tokens
            ):
                verdicts[i] = NO_TARGETS


@inlined_helper
def _rule_out(verdicts: Array, i: int, is_broken: bool, rule: int) -> None:
    verdicts[i] = rule if is_broken & (verdicts[i] == KEPT) else verdicts[i]


@lean_kernel
def _slices_of_kept(
    offsets: Array, verdicts: Array, shard: int, first_record: int, criteria: _Criteria, kept: Array
) -> int:
    """Write each kept record's slice to `kept`, and return their count."""
    ends = offsets[1:]
    count = 0
    for i in range(len(verdicts)):
        entry = kept[np.uint64(count)]  # The next record overwrites a dropped one, which spares a branch.
        entry["shard"] = shard
        entry["record"] = first_record + i
        entry["start"] = criteria.held_head
        entry["end"] = ends[i] - offsets[i] - criteria.held_tail
        entry["position"] = offsets[i] + criteria.held_head
        count += verdicts[i] == KEPT
    return count


@lean_kernel
def _add_up(
    offsets: Array,
    verdicts: Array,
    classes: Array,
    criteria: _Criteria,
    is_split: bool,
    totals: Array,
    drops: Array,
    long_to_split: Array,
) -> None:
    """Add each record to its class's items of the last three arrays."""
    held = criteria.held_head + criteria.held_tail
    ends = offsets[1:]
    for i in range(len(verdicts)):
        tokens = ends[i] - offsets[i]
        if verdicts[i] != KEPT:
            number = len(totals) - 1 if tokens == 0 or classes[i] < 0 else classes[i]
            count_drop(drops[number], verdicts[i], tokens)
            continue
        total = totals[np.uint64(classes[i])]
        total["records"] += 1
        total["tokens"] += tokens - held
        # Storing only a new extreme is quicker than `min` and `max`.
        if tokens - held < total["shortest"]:
            total["shortest"] = tokens - held
        if tokens > total["longest"]:
            total["longest"] = tokens
        if is_split and tokens > total["longest_to_split"]:
            total["longest_to_split"] = tokens
        if is_split and tokens > LONG_RECORD:
            long_to_split[classes[i], bit_length(tokens)] += 1
        if held:
            drops[classes[i], HOLDOUT, TOKENS] += held
