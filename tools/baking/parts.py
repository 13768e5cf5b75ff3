"""The parts of a baked plan: which rows and bytes each holds, and reading one through its checks."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import explaining
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.formats.plan.directory import BAKED_CHECKSUM, PART_BYTE, TOKENS_HASH, Plan, part_name
from planfeed.formats.storage.locations import Location, read_range, retries_for
from planfeed.formats.storage.retry import CorruptError, rereading

_BAKE_AGAIN = "Copy the plan again, or bake it again with --force."


def count_parts(plan: Plan, rows_per_part: int) -> int:
    return -(-plan.manifest.rows // rows_per_part)


@dataclass(frozen=True)
class Part:
    """The plan's rows must have been checked."""

    name: str
    rows: slice
    slices: slice
    slice_edges: Array  # in bytes
    row_edges: Array
    checksums: Array

    @classmethod
    def of(cls, plan: Plan, rows_per_part: int, number: int) -> Self:
        rows = slice(number * rows_per_part, min((number + 1) * rows_per_part, plan.manifest.rows))
        boundaries = plan.boundaries[rows.start : rows.stop + 1]
        samples = plan.samples[slices := slice(int(boundaries[0]), int(boundaries[-1]))]
        sizes = (samples[:, END] - samples[:, START]) * plan.shards["width"][samples[:, SHARD]]
        edges = np.append(0, np.cumsum(sizes))
        return cls(
            part_name(number), rows, slices, edges, edges[boundaries - slices.start], plan.checksums[rows]
        )

    @property
    def size(self) -> int:
        return int(self.row_edges[-1])

    def lines(self, hashes: Array) -> Array:
        """This part's lines of baked.npy, given the hashes of its rows' tokens."""
        lines = np.empty((len(hashes), 3), "<i8")
        lines[:, PART_BYTE], lines[:, TOKENS_HASH] = self.row_edges[:-1], hashes
        lines[:, BAKED_CHECKSUM] = self.row_edges[:-1] ^ hashes ^ self.checksums
        return lines

    def owns(self, lines: Array) -> bool:
        """Whether these are lines of this part of this plan, and whole."""
        return len(lines) == len(self.checksums) and np.array_equal(lines, self.lines(lines[:, TOKENS_HASH]))

    def check(self, folder: Location, lines: Array) -> Location:
        """Its file, if that and its lines fit it. No token is read."""
        if not self.owns(lines):
            raise CorruptError(f"{folder / 'baked.npy'} is damaged: it misplaces {self.name}. {_BAKE_AGAIN}")
        path = folder / self.name
        with explaining("read", path):
            found = path.stat().st_size if path.is_file() else None
        if found != self.size:
            problem = "is missing" if found is None else f"has {found:,} bytes instead of {self.size:,}"
            raise CorruptError(f"{path} {problem}. {_BAKE_AGAIN}")
        return path

    def read(self, folder: Location, lines: Array) -> Array:
        """All its bytes, if they are those that `lines` describe."""
        path = self.check(folder, lines)

        def attempt() -> Array:
            data = np.frombuffer(read_range(path, 0, self.size), np.uint8)
            if len(wrong := np.flatnonzero(row_hashes(data, self.row_edges) != lines[:, TOKENS_HASH])):
                row = self.rows.start + wrong[0]
                raise CorruptError(f"{path} is damaged: row {row:,} does not match its hash. {_BAKE_AGAIN}")
            return data

        return rereading(attempt, retries_for(path))


def row_hashes(data: Array, edges: Array) -> Array:
    view, hash_of = data.data, xxhash.xxh3_64_intdigest
    hashes = [hash_of(view[start:end]) for start, end in itertools.pairwise(edges.tolist())]
    return np.array(hashes, "<u8").view("<i8")
