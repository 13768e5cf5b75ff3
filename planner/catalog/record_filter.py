"""Which of an input's records may be trained on, from their shards' indexes alone."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.hashing import fold, key_of
from planfeed.formats.common.jit import helper, int64, lean_kernel, scale
from planfeed.formats.plan.manifest import Layout
from planfeed.formats.shards.shard import Index, Shard
from planfeed.planner.config.inputs import Input
from planfeed.planner.drop_reasons import (
    BAD,
    EMPTY,
    HOLDOUT,
    MIN_TOKENS,
    NO_TARGETS,
    PREPROCESS,
    count_drop,
    no_drops,
)
from planfeed.planner.slices import SLICE

_POLICIES = ("split", "truncate", "drop", "error")
SPLIT, TRUNCATE, DROP, ERROR = range(4)

# What packing must know of a shard. Its runs of targets are `spans[first_span:last_span]`.
# `lead` is 1 where a slice's first token is no target, because nothing in the slice predicts it.
RULE = np.dtype([(name, "i8") for name in ("too_long", "lead", "masked", "first_span", "last_span")])

LONG_RECORD = 1 << 14  # Longer ones are rare enough to be counted by size, for the bound on memory.

_AT_ONCE = 1 << 16
_HASH_RANGE = 1 << 60


def rule_for(shard: Shard, options: Input, layout: Layout) -> Array:
    """A table of one rule, for the shard's own spans."""
    policy = _POLICIES.index(options.too_long or ("truncate" if shard.masked else "split"))
    return np.array([(policy, layout.kind == "decoder_only", shard.masked, 0, shard.spans)], RULE)


class RecordFilter:
    """Counts what it has passed, and what it has not. `is_lone` says that the input has one record."""

    def __init__(self, options: Input, part: tuple[Fraction, Fraction], *, is_lone: bool) -> None:
        self.options, self.drops = options, no_drops()
        self.records = self.tokens = self.longest = self.longest_split = 0
        self.shortest = _HASH_RANGE
        self.long_split = np.zeros(64, np.int64)  # long records that may be split, by their lengths' bits
        self._part, self._is_lone = part, is_lone

    def sift(
        self, shard: Shard, index: Index, rule: Array, number: int, records: range | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """The records that pass, as slices of shard `number`, and each record's reason to fail or -1.

        They come some at a time, and each pair is valid until the next. An audit may ask for only some
        `records`; the counts then mean nothing.
        """
        records = range(shard.records) if records is None else records
        low, high = (math.floor(edge * _HASH_RANGE) for edge in self._part)
        head = tail = 0
        if self._is_lone and rule["lead"] and not shard.masked:  # Parts come from its end, the first last.
            low, high = 0, _HASH_RANGE
            head = shard.tokens - math.floor(shard.tokens * self._part[1])
            tail = math.floor(shard.tokens * self._part[0])
        choice = (self.options.min_tokens, key_of("holdout", shard.origin), low, high, head, tail)

        out, verdicts = (np.empty(min(_AT_ONCE, shard.records), dtype) for dtype in (SLICE, np.int8))
        spans = read_only(index.targets)
        for first in records[::_AT_ONCE]:
            offsets = index.offsets[first : min(first + _AT_ONCE, records.stop) + 1]
            count, tokens, shortest, longest = _admit(
                offsets, spans, rule, (number, first, *choice), out, verdicts, self.drops, self.long_split
            )
            self.records, self.tokens = self.records + count, self.tokens + tokens
            self.shortest, self.longest = min(self.shortest, shortest), max(self.longest, longest)
            self.longest_split = max(self.longest_split, longest if rule["too_long"] == SPLIT else 0)
            yield out[:count], verdicts[: len(offsets) - 1]
        # The index has these records as empty ones.
        for reason, note in (BAD, "bad_records"), (PREPROCESS, "records_that_preprocess_leaves_out"):
            self.drops[[reason, EMPTY], 1] += np.array([1, -1]) * shard.notes.get(note, 0)


@helper
def count_targets(spans: Array, rule: Any, position: int, tokens: int) -> int:
    """Small, so that it is inlined and a shard with no mask costs no call."""
    start, end = position + int64(rule["lead"]), position + tokens
    return _count_in_spans(spans, rule, start, end) if rule["masked"] else end - start


@helper
def _count_in_spans(spans: Array, rule: Any, start: int, end: int) -> int:
    low, high = rule["first_span"], rule["last_span"]
    while low < high:  # Find the first span that ends after `start`.
        middle = (low + high) // 2
        if spans[middle, 1] <= start:
            low = middle + 1
        else:
            high = middle
    count = 0
    while low < rule["last_span"] and spans[low, 0] < end:
        count += min(spans[low, 1], end) - max(spans[low, 0], start)
        low += 1
    return count


@helper
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@lean_kernel
def _admit(
    offsets: Array,
    spans: Array,
    rule: Array,
    choice: tuple[int, int, int, int, int, int, int, int],
    out: Array,
    verdicts: Array,
    drops: Array,
    long_split: Array,
) -> tuple[int, int, int, int]:
    """Write the usable records to `out`. Returns their count, their tokens, the shortest and the longest."""
    shard, first_record, min_tokens, key, low, high, head, tail = choice
    count, total, shortest, longest = 0, 0, _HASH_RANGE, 0
    for i in range(len(offsets) - 1):
        tokens = offsets[i + 1] - offsets[i]
        if tokens == 0:
            verdicts[i] = EMPTY
        elif tokens < min_tokens:
            verdicts[i] = MIN_TOKENS
        elif tokens == head + tail or not (
            high - low == _HASH_RANGE or low <= scale(fold(key, first_record + i), _HASH_RANGE) < high
        ):
            verdicts[i] = HOLDOUT
        elif rule[0]["masked"] and count_targets(spans, rule[0], offsets[i], tokens) == 0:
            verdicts[i] = NO_TARGETS
        else:
            verdicts[i], entry = -1, out[count]
            entry["shard"], entry["record"] = shard, first_record + i
            entry["start"], entry["end"], entry["position"] = head, tokens - tail, offsets[i] + head
            count, total = count + 1, total + tokens - head - tail
            shortest, longest = min(shortest, tokens - head - tail), max(longest, tokens)
            if tokens > LONG_RECORD and rule[0]["too_long"] == SPLIT:
                long_split[_bit_length(tokens)] += 1
            continue
        count_drop(drops, verdicts[i], tokens)
    drops[HOLDOUT, 0] += count * (head + tail)
    return count, total, shortest, longest
