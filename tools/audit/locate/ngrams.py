"""Finding many token sequences at once, by a rolling hash of their first tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import helper, kernel

_MOST_HASHED = 8  # tokens of a pattern's start
_MATCHES_AT_ONCE = 1 << 16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Patterns(NamedTuple):
    """Token sequences, end to end, in a hash table by their first `window` tokens."""

    tokens: Array
    offsets: Array  # [patterns + 1], in `tokens`
    window: int
    first: Array  # the first pattern in each bucket, or -1
    following: Array  # for each pattern, the next in its bucket, or -1

    @classmethod
    def of(cls, tokens: Array, lengths: Array) -> "Patterns":
        """Build the table for sequences of some `lengths`. `tokens` are int32."""
        buckets = 1 << max(16, (4 * len(lengths)).bit_length())
        made = cls(
            tokens,
            np.append(0, np.cumsum(lengths)),
            min(_MOST_HASHED, int(lengths.min())),
            np.full(buckets, -1),
            np.empty(len(lengths), np.int64),
        )
        _fill_table(made)
        return made

    @property
    def reach(self) -> int:
        """The most tokens of a match that can lie on one side of a cut."""
        return int(np.diff(self.offsets).max()) - 1


def search(patterns: Patterns, ids: Array, offsets: Array, first: int = 0) -> Iterator[Array]:
    """Find the matches that lie inside one record, as int64 `[n, 4]`: record, start, end, pattern.

    Record i is the tokens `offsets[i] : offsets[i + 1]` of a stream. `ids` are int32, and are the stream's
    tokens from number `first` on.
    """
    lengths = np.diff(patterns.offsets)
    # There must be room for every pattern to match at one position.
    found = np.empty((len(lengths) + _MATCHES_AT_ONCE, 2), np.int64)
    searched = 0
    while searched < len(ids):
        searched, matches = _search(patterns, ids, searched, found)
        positions = first + found[:matches, 0]
        pattern = found[:matches, 1]
        records = np.searchsorted(offsets, positions, side="right") - 1
        starts = positions - offsets[records]
        is_inside = positions + lengths[pattern] <= offsets[records + 1]
        yield np.stack([records, starts, starts + lengths[pattern], pattern], axis=1)[is_inside]


@helper
def _roll(state: int, token: int, window: int) -> int:
    """Add a token to the hash. Earlier tokens shift left, and are gone after `window` more tokens."""
    bits = (63 + window) // window  # It may be 64, which is too far for one shift.
    earlier = np.uint64(state) << np.uint64(bits - 1) << np.uint64(1)
    return int64(earlier) ^ int64(np.uint64(token + 1) * _MULTIPLIER >> np.uint64(7))


@helper
def _bucket(state: int, buckets: int) -> int:
    return int64(np.uint64(state) * _MULTIPLIER >> np.uint64(32)) & (buckets - 1)


@kernel
def _fill_table(patterns: Patterns) -> None:
    for pattern in range(len(patterns.following)):
        state = 0
        for i in range(patterns.offsets[pattern], patterns.offsets[pattern] + patterns.window):
            state = _roll(state, patterns.tokens[i], patterns.window)
        bucket = _bucket(state, len(patterns.first))
        patterns.following[pattern] = patterns.first[bucket]
        patterns.first[bucket] = pattern


@kernel
def _search(patterns: Patterns, ids: Array, start: int, found: Array) -> tuple[int, int]:
    """Write (position, pattern) into `found` for each match from `start` on, until `found` is full.

    Returns the position from which to go on, and the number of matches.
    """
    tokens, offsets, window, first, following = patterns
    state = count = 0
    for last in range(start, len(ids)):
        state = _roll(state, ids[last], window)
        position = last - window + 1
        pattern = first[_bucket(state, len(first))] if position >= start else -1
        if pattern >= 0 and count + len(following) > len(found):
            return position, count
        while pattern >= 0:
            length = offsets[pattern + 1] - offsets[pattern]
            comparable = min(length, len(ids) - position)
            same = 0
            while same < comparable and ids[position + same] == tokens[offsets[pattern] + same]:
                same += 1
            if same == length:
                found[count, 0] = position
                found[count, 1] = pattern
                count += 1
            pattern = following[pattern]
    return len(ids), count
