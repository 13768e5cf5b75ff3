"""Sets of tokens of numbered records, held as ranges in one array."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from planfeed.formats.common.arrays import Array, ranges_of


def points_of(records: Array, offsets: Array) -> Array:
    """Number tokens so that they sort by record and then by offset. Records and offsets are under 2^32."""
    return np.asarray(records.astype(np.uint64) << 32 | offsets.astype(np.uint64))


def cut_ranges(records: Array, starts: Array, ends: Array, cuts: Array) -> tuple[Array, Array, Array]:
    """Cut ranges of records at the sorted `cuts`, from `points_of`. An empty range stays as one part.

    Returns, for each part, the index of its range, its start and its end.
    """
    first_cuts = np.searchsorted(cuts, points_of(records, starts), side="right")
    counts = np.maximum(0, np.searchsorted(cuts, points_of(records, ends)) - first_cuts)
    inner = cuts[ranges_of(first_cuts, counts)].astype(np.uint32)  # The low half is the offset.
    numbers = np.arange(len(records))
    part_starts = np.insert(starts, np.repeat(numbers + 1, counts), inner)
    part_ends = np.insert(ends, np.repeat(numbers, counts), inner)
    return np.repeat(numbers, counts + 1), part_starts, part_ends


@dataclass(frozen=True)
class TokenRanges:
    """Half-open ranges that are sorted, and neither overlap nor touch.

    >>> ranges = TokenRanges.of(np.array([0, 0, 1]), np.array([4, 2, 0]), np.array([6, 4, 1]))
    >>> [divmod(edge, 2**32) for edge in ranges.edges.tolist()]
    [(0, 2), (0, 6), (1, 0), (1, 1)]
    """

    edges: Array  # as `points_of` gives them: a start, its end, the next start, ...

    @classmethod
    def none(cls) -> Self:
        return cls(np.zeros(0, np.uint64))

    @classmethod
    def of(cls, records: Array, starts: Array, ends: Array) -> Self:
        """The union of some ranges, in any order."""
        is_used = starts < ends
        return cls._union(points_of(records, starts)[is_used], points_of(records, ends)[is_used])

    @classmethod
    def _union(cls, starts: Array, ends: Array) -> Self:
        edges = np.stack([np.sort(starts), np.sort(ends)], axis=1).ravel()
        # With starts and ends sorted apart, the union has a hole only where end i comes before start i + 1.
        is_kept = np.ones(len(edges), bool)
        is_kept[1:-1] = np.repeat(edges[1:-1:2] < edges[2::2], 2)
        return cls(edges[is_kept])

    def __or__(self, other: Self) -> Self:
        edges = np.concatenate([self.edges, other.edges])
        return self._union(edges[::2], edges[1::2])

    def holds(self, points: Array) -> Array:
        """For each token, as `points_of` numbers it, whether it lies in one of the ranges."""
        return np.asarray(np.searchsorted(self.edges, points, side="right") % 2 == 1)

    def meets(self, records: Array, starts: Array, ends: Array) -> Array:
        """For each of some ranges, whether it shares a token with these."""
        ended_before = np.searchsorted(self.edges[1::2], points_of(records, starts), side="right")
        started_before_its_end = np.searchsorted(self.edges[::2], points_of(records, ends))
        return np.asarray(ended_before < started_before_its_end)
