"""Finding many token sequences at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import helper, kernel

_MOST_HASHED = 8  # tokens of a pattern's start
_MATCHES_AT_ONCE = 1 << 16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Patterns:
    """Token sequences, end to end, in a hash table by their first `window` tokens."""

    tokens: Array
    offsets: Array
    window: int
    first: Array  # the first pattern in each bucket, or -1
    following: Array  # the next pattern in the same bucket

    @classmethod
    def of(cls, tokens: Array, lengths: Array) -> "Patterns":
        """`tokens` are int32."""
        buckets = 1 << max(16, (4 * len(lengths)).bit_length())
        made = cls(
            tokens,
            np.append(0, np.cumsum(lengths)),
            min(_MOST_HASHED, int(lengths.min())),
            np.full(buckets, -1),
            np.empty(len(lengths), np.int64),
        )
        _fill_table(made.tokens, made.offsets, made.window, made.first, made.following)
        return made

    @property
    def reach(self) -> int:
        """The most tokens of a match that can lie on one side of a cut."""
        return int(np.diff(self.offsets).max()) - 1


def search(patterns: Patterns, ids: Array, offsets: Array, first: int = 0) -> Iterator[Array]:
    """Matches inside one of the runs that `offsets` bound, as int64 `[n, 4]`: run, start, end, pattern.

    `ids` are int32, and begin at token `first` of the runs.
    """
    lengths, place = np.diff(patterns.offsets), 0
    found = np.empty((len(lengths) + _MATCHES_AT_ONCE, 2), np.int64)  # All patterns may match at one place.
    table = (patterns.tokens, patterns.offsets, patterns.window, patterns.first, patterns.following)
    while place < len(ids):
        place, matches = _search(ids, place, *table, found)
        positions, pattern = first + found[:matches, 0], found[:matches, 1]
        runs = np.searchsorted(offsets, positions, side="right") - 1
        starts = positions - offsets[runs]
        is_inside = positions + lengths[pattern] <= offsets[runs + 1]
        yield np.stack([runs, starts, starts + lengths[pattern], pattern], axis=1)[is_inside]


@helper
def _roll(state: int, token: int, window: int) -> int:
    """Each token shifts the earlier ones up, until the one before the window has left the word."""
    bits = (63 + window) // window  # It may be 64, which is too far for one shift.
    earlier = np.uint64(state) << np.uint64(bits - 1) << np.uint64(1)
    return int64(earlier) ^ int64(np.uint64(token + 1) * _MULTIPLIER >> np.uint64(7))


@helper
def _bucket(state: int, buckets: int) -> int:
    return int64(np.uint64(state) * _MULTIPLIER >> np.uint64(32)) & (buckets - 1)


@kernel
def _fill_table(tokens: Array, offsets: Array, window: int, first: Array, following: Array) -> None:
    for pattern in range(len(following)):
        state = 0
        for i in range(offsets[pattern], offsets[pattern] + window):
            state = _roll(state, tokens[i], window)
        bucket = _bucket(state, len(first))
        following[pattern], first[bucket] = first[bucket], pattern


@kernel
def _search(
    ids: Array,
    start: int,
    tokens: Array,
    offsets: Array,
    window: int,
    first: Array,
    following: Array,
    found: Array,
) -> tuple[int, int]:
    """Note the matches from `start` on, until `found` is full. Returns the place and the count."""
    state = count = 0
    for last in range(start, len(ids)):
        state = _roll(state, ids[last], window)
        place = last - window + 1
        pattern = first[_bucket(state, len(first))] if place >= start else -1
        if pattern >= 0 and count + len(following) > len(found):
            return place, count
        while pattern >= 0:
            same, length = 0, offsets[pattern + 1] - offsets[pattern]
            while (
                same < min(length, len(ids) - place) and ids[place + same] == tokens[offsets[pattern] + same]
            ):
                same += 1
            if same == length:
                found[count, 0], found[count, 1] = place, pattern
                count += 1
            pattern = following[pattern]
    return len(ids), count
