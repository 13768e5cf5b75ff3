"""The two shapes that data has in the planner: slices, and rows of slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import helper, lean_kernel

# Tokens `start:end` of a record. `position` is where the first of them lies in the shard's payload.
SLICE = np.dtype([("shard", "u4"), ("record", "u4"), ("start", "u4"), ("end", "u4"), ("position", "i8")])
OPAQUE = np.dtype((np.void, SLICE.itemsize))  # NumPy copies this type faster: not field by field.


@helper
def length(one_slice: Any) -> int:
    return int64(one_slice["end"]) - int64(one_slice["start"])


def lengths(slices: Array) -> Array:
    return np.asarray(slices["end"].astype(np.int64) - slices["start"])


def join(parts: Sequence[Array]) -> Array:
    """Concatenate arrays of slices into a new array."""
    return np.concatenate([part.view(OPAQUE) for part in parts]).view(SLICE)


def join_neighbours(slices: Array) -> Array:
    """Join the slices of a record where one ends and another starts. Each stands where its first part stood.

    A record that is repeated has slices that overlap. Their starts and ends are paired like brackets, which
    makes the longest slices that can be made.
    """
    offsets = np.concatenate([slices["start"], slices["end"]])
    edges = np.lexsort((offsets, np.tile(slices["record"], 2), np.tile(slices["shard"], 2)))
    is_end = edges >= len(slices)  # At one offset the starts come first, so neighbours make an empty pair.
    depths = np.cumsum(np.where(is_end, -1, 1)) + is_end
    pairs = edges[np.argsort(depths, kind="stable")].reshape(-1, 2)
    pairs = pairs[offsets[pairs[:, 0]] < offsets[pairs[:, 1]]]
    starts, ends = pairs[np.argsort(pairs[:, 0])].T
    joined = slices[starts]
    joined["end"] = offsets[ends]
    return np.asarray(joined)


@dataclass(frozen=True)
class RowShape:
    """The settings of a stage that decide its rows."""

    seq_len: int
    packing: str
    align: int


@dataclass(frozen=True)
class Rows:
    """Row i is `slices[boundaries[i]:boundaries[i + 1]]`."""

    boundaries: Array
    slices: Array

    @classmethod
    def none(cls) -> Self:
        return cls(np.zeros(1, np.int64), np.zeros(0, SLICE))

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        """The rows of all the parts, in order. If only one part has rows, it is not copied."""
        parts = [part for part in parts if len(part)] or [Rows.none()]
        if len(parts) == 1:
            return parts[0]
        sizes = np.concatenate([[0], *(np.diff(part.boundaries) for part in parts)])
        return Rows(np.cumsum(sizes), join([part.slices for part in parts]))

    def __len__(self) -> int:
        return len(self.boundaries) - 1

    def between(self, start: int, end: int) -> "Rows":
        """Rows `start:end`, as a view of the same slices."""
        boundaries = self.boundaries[start : end + 1]
        return Rows(boundaries - boundaries[0], self.slices[boundaries[0] : boundaries[-1]])

    def take(self, numbers: Array) -> "Rows":
        """A copy of the rows with these numbers, in that order."""
        boundaries = np.append(0, np.cumsum(np.diff(self.boundaries)[numbers]))
        taken = Rows(boundaries, np.empty(boundaries[-1], SLICE))
        _copy_rows(self.boundaries, self.slices, numbers, taken.slices)
        return taken


@lean_kernel
def _copy_rows(boundaries: Array, slices: Array, rows: Array, out: Array) -> None:
    count = 0
    for row in rows:
        for i in range(boundaries[row], boundaries[row + 1]):
            out[count] = slices[i]
            count += 1
