"""The drop rules of the catalog phase: which of an input's records may be trained on.

The filter reads only the shards' indexes. `_filter_chunk` has the rules themselves.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.hashing import fold, key_of
from planfeed.formats.common.intrinsics import scale
from planfeed.formats.common.jit import helper, lean_kernel
from planfeed.formats.shards.shard import Index, Shard
from planfeed.planner.catalog.shard_rules import SPLIT, count_targets
from planfeed.planner.config.inputs import Input
from planfeed.planner.drop_reasons import (
    BAD,
    EMPTY,
    HOLDOUT,
    MIN_TOKENS,
    NO_TARGETS,
    PREPROCESS,
    RECORDS,
    TOKENS,
    count_drop,
    no_drops,
)
from planfeed.planner.slices import SLICE

KEPT = -1  # the verdict on a record that passes. Any other is the number of a drop rule.
LONG_RECORD = 1 << 14  # Longer records are rare enough to be counted by size, for the bound on memory.

# The note in which a shard counts the records that each of these rules dropped at ingest.
INGEST_NOTES = {BAD: "bad_records", PREPROCESS: "records_that_preprocess_leaves_out"}

_RECORDS_AT_ONCE = 1 << 16
_HASH_RANGE = 1 << 60
_NO_LENGTH = 1 << 60  # longer than any record


class _Criteria(NamedTuple):
    """What a record of one shard must meet."""

    min_tokens: int
    # A record is in the wanted part of the holdout if its hash under this key is in `low_hash:high_hash`.
    holdout_key: int
    low_hash: int
    high_hash: int
    # The tokens at the start and at the end of each record that belong to other parts of the holdout.
    held_head: int
    held_tail: int


class RecordFilter:
    """Filters the records of one input, shard by shard, and keeps totals of what it keeps and drops.

    `part` is the range in [0, 1) that the holdout leaves to this plan.
    """

    def __init__(self, options: Input, part: tuple[Fraction, Fraction], *, is_single_record: bool) -> None:
        self.options = options
        self.drops = no_drops()
        # The totals below describe the kept records.
        self.records = 0
        self.tokens = 0
        self.shortest = _NO_LENGTH
        self.longest = 0
        self.longest_to_split = 0  # under `too_long: split`
        # How many of the records to split are longer than LONG_RECORD, by the bit length of their size.
        self.long_to_split = np.zeros(64, np.int64)
        self._part = part
        self._is_single_record = is_single_record

    def apply(
        self, shard: Shard, index: Index, rules: Array, shard_number: int, records: range | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Filter a shard in chunks. For each, yield the kept records as slices, and every record's verdict.

        The next chunk overwrites both arrays. An audit may ask for only some `records`, and the totals then
        mean nothing.
        """
        records = range(shard.records) if records is None else records
        criteria = self._criteria(shard, rules)
        target_ranges = read_only(index.targets)
        kept = np.empty(min(_RECORDS_AT_ONCE, shard.records), SLICE)
        verdicts = np.empty(len(kept), np.int8)
        for first in records[::_RECORDS_AT_ONCE]:
            offsets = index.offsets[first : min(first + _RECORDS_AT_ONCE, records.stop) + 1]
            count, tokens, shortest, longest = _filter_chunk(
                offsets,
                target_ranges,
                rules,
                criteria,
                shard_number,
                first,
                kept,
                verdicts,
                self.drops,
                self.long_to_split,
            )
            self.records += count
            self.tokens += tokens
            self.shortest = min(self.shortest, shortest)
            self.longest = max(self.longest, longest)
            if rules["too_long"] == SPLIT:
                self.longest_to_split = max(self.longest_to_split, longest)
            yield kept[:count], verdicts[: len(offsets) - 1]
        # A record that ingest dropped is empty in the index, so the kernel counted it under EMPTY.
        for rule, note in INGEST_NOTES.items():
            self.drops[rule, RECORDS] += shard.notes.get(note, 0)
            self.drops[EMPTY, RECORDS] -= shard.notes.get(note, 0)

    def _criteria(self, shard: Shard, rules: Array) -> _Criteria:
        start, end = self._part
        key = key_of("holdout", shard.origin)
        if self._is_single_record and rules["lead"] and not shard.masked:
            # A single-record input of plain text holds out its tail, and not the whole record. The range
            # [0, 1) runs backward over the tokens, so the first held-out part takes the very end.
            return _Criteria(
                min_tokens=self.options.min_tokens,
                holdout_key=key,
                low_hash=0,
                high_hash=_HASH_RANGE,
                held_head=shard.tokens - math.floor(shard.tokens * end),
                held_tail=math.floor(shard.tokens * start),
            )
        return _Criteria(
            min_tokens=self.options.min_tokens,
            holdout_key=key,
            low_hash=math.floor(start * _HASH_RANGE),
            high_hash=math.floor(end * _HASH_RANGE),
            held_head=0,
            held_tail=0,
        )


@helper
def _is_in_part(criteria: _Criteria, record: int) -> bool:
    if criteria.high_hash - criteria.low_hash == _HASH_RANGE:  # Without a holdout, spare the hash.
        return True
    return criteria.low_hash <= scale(fold(criteria.holdout_key, record), _HASH_RANGE) < criteria.high_hash


@helper
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@lean_kernel
def _filter_chunk(
    offsets: Array,
    target_ranges: Array,
    rules: Array,
    criteria: _Criteria,
    shard: int,
    first_record: int,
    kept: Array,
    verdicts: Array,
    drops: Array,
    long_to_split: Array,
) -> tuple[int, int, int, int]:
    """Fill `kept` and `verdicts`. Returns the kept records' count, tokens, least and greatest length."""
    held = criteria.held_head + criteria.held_tail
    count = 0
    total = 0
    shortest = _NO_LENGTH
    longest = 0
    for i in range(len(offsets) - 1):
        record = first_record + i
        tokens = offsets[i + 1] - offsets[i]
        # The rules, in the order of DROP_RULES. In a helper of their own they take twice the time.
        if tokens == 0:
            verdict = EMPTY
        elif tokens < criteria.min_tokens:
            verdict = MIN_TOKENS
        elif tokens == held or not _is_in_part(criteria, record):
            verdict = HOLDOUT
        elif rules[0]["masked"] and count_targets(target_ranges, rules[0], offsets[i], tokens) == 0:
            verdict = NO_TARGETS
        else:
            verdict = KEPT
        verdicts[i] = verdict
        if verdict != KEPT:
            count_drop(drops, verdict, tokens)
            continue
        entry = kept[count]
        entry["shard"] = shard
        entry["record"] = record
        entry["start"] = criteria.held_head
        entry["end"] = tokens - criteria.held_tail
        entry["position"] = offsets[i] + criteria.held_head
        count += 1
        total += tokens - held
        shortest = min(shortest, tokens - held)
        longest = max(longest, tokens)
        if tokens > LONG_RECORD and rules[0]["too_long"] == SPLIT:
            long_to_split[_bit_length(tokens)] += 1
    drops[HOLDOUT, TOKENS] += count * held
    return count, total, shortest, longest
