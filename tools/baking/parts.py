"""The parts of a baked plan. A part is one file, which holds the tokens of some consecutive rows.

baked.npy has a line for each baked row: where the row starts in its part, and a hash of its tokens.
Everything here trusts the plan's rows, so check those first.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import xxhash

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import explaining
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.formats.plan.directory import BAKED_CHECKSUM, PART_BYTE, TOKENS_HASH, Plan, part_name
from planfeed.formats.storage.locations import Location, read_range, retries_for
from planfeed.formats.storage.retry import CorruptError, rereading

PART_BYTES = 64 << 20
_OVERHEAD_BYTES = 64  # Each slice and row counts this much towards a part's size, beside its tokens.
_MOST_OVERFILL = 4  # A part of nothing but the longest rows has at most this many times PART_BYTES.
_SLICES_AT_ONCE = 1 << 15
_BAKE_AGAIN = "Copy the plan again, or bake it again with --force."


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows whose slices are few enough to be handled at once."""

    slices: slice  # of the plan's slices
    slice_edges: Array  # [slices + 1]: byte offsets from the chunk's start
    row_edges: Array  # [rows + 1]: likewise


@dataclass(frozen=True)
class Part:
    name: str
    rows: slice  # of the plan's rows
    slices: slice  # of the plan's slices
    row_edges: Array  # [rows + 1]: byte offsets in the part's file
    checksums: Array  # [rows], from the plan

    @property
    def size(self) -> int:
        return int(self.row_edges[-1])

    def lines(self, hashes: Array) -> Array:
        """This part's lines of baked.npy, given the hashes of its rows' tokens."""
        lines = np.empty((len(hashes), 3), "<i8")
        lines[:, PART_BYTE] = self.row_edges[:-1]
        lines[:, TOKENS_HASH] = hashes
        lines[:, BAKED_CHECKSUM] = self.row_edges[:-1] ^ hashes ^ self.checksums
        return lines

    def owns(self, lines: Array) -> bool:
        """Whether `lines` are this part's lines of baked.npy, complete and undamaged."""
        return len(lines) == len(self.checksums) and np.array_equal(lines, self.lines(lines[:, TOKENS_HASH]))

    def check(self, folder: Location, lines: Array) -> Location:
        """Check `lines` and the size of the part's file, and return the file's path. No token is read."""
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
        """Read the part's file, and check every row against its hash in `lines`."""
        path = self.check(folder, lines)

        def attempt() -> Array:
            data = np.frombuffer(read_range(path, 0, self.size), np.uint8)
            wrong = np.flatnonzero(row_hashes(data, self.row_edges) != lines[:, TOKENS_HASH])
            if len(wrong):
                row = self.rows.start + wrong[0]
                raise CorruptError(f"{path} is damaged: row {row:,} does not match its hash. {_BAKE_AGAIN}")
            return data

        return rereading(attempt, retries_for(path))


@dataclass(frozen=True)
class Parts:
    """How the rows of some steps are divided among parts.

    These are the parts of a bake of all steps, with their numbers, less the rows of the other steps.
    """

    plan: Plan
    rows_per_part: int
    steps: range

    @classmethod
    def of(cls, plan: Plan, steps: range | None = None) -> Self:
        """The parts that a baked plan has, or else parts of about PART_BYTES. `steps` narrows them."""
        manifest = plan.manifest
        steps = manifest.loadable_steps if steps is None else steps
        if manifest.baked:
            return cls(plan, manifest.baked.rows_per_part, steps)
        token_bytes = int(plan.shards["width"].max())
        all_bytes = manifest.tokens * token_bytes + (manifest.slices + manifest.rows) * _OVERHEAD_BYTES
        seq_len = max(stage.seq_len for stage in manifest.stages)
        longest_row = manifest.layout.row_positions(seq_len) * token_bytes
        rows = min(PART_BYTES * manifest.rows // all_bytes, _MOST_OVERFILL * PART_BYTES // longest_row)
        return cls(plan, max(1, rows), steps)

    @cached_property
    def rows(self) -> range:
        return self.plan.manifest.rows_of(self.steps)

    @property
    def numbers(self) -> range:
        return range(self.rows.start // self.rows_per_part, -(-self.rows.stop // self.rows_per_part))

    @property
    def is_partial(self) -> bool:
        return len(self.steps) < self.plan.manifest.steps

    def steps_of(self, numbers: range) -> range:
        """The steps that have a row in some consecutive parts."""
        if not numbers:
            return range(0)
        steps = range(self.plan.manifest.steps)
        rows_before = self.plan.manifest.rows_before
        first = bisect.bisect_right(steps, self._rows(numbers[0]).start, key=rows_before) - 1
        return range(first, bisect.bisect_left(steps, self._rows(numbers[-1]).stop, key=rows_before))

    def part(self, number: int) -> Part:
        rows = self._rows(number)
        slices = slice(int(self.plan.boundaries[rows.start]), int(self.plan.boundaries[rows.stop]))
        edges = [np.zeros(1, np.int64)]
        for chunk in self.chunks(number):
            edges.append(edges[-1][-1] + chunk.row_edges[1:])
        return Part(part_name(number), rows, slices, np.concatenate(edges), self.plan.checksums[rows])

    def chunks(self, number: int) -> Iterator[Chunk]:
        """A part's rows, in chunks. A part of short records has up to a million slices."""
        plan = self.plan
        rows = self._rows(number)
        boundaries = plan.boundaries[rows.start : rows.stop + 1]
        while len(boundaries) > 1:
            fitting_rows = int(np.searchsorted(boundaries, boundaries[0] + _SLICES_AT_ONCE, "right")) - 1
            count = max(1, fitting_rows)
            slices = slice(int(boundaries[0]), int(boundaries[count]))
            samples = plan.samples[slices]
            sizes = (samples[:, END] - samples[:, START]) * plan.shards["width"][samples[:, SHARD]]
            slice_edges = np.append(0, np.cumsum(sizes))
            yield Chunk(slices, slice_edges, slice_edges[boundaries[: count + 1] - slices.start])
            boundaries = boundaries[count:]

    def _rows(self, number: int) -> slice:
        first = number * self.rows_per_part
        return slice(max(first, self.rows.start), min(first + self.rows_per_part, self.rows.stop))


def baked_lines(plan: Plan, part: Part) -> Array:
    """A part's lines of a baked plan's baked.npy."""
    first = plan.baked_rows.start
    return plan.array("baked")[part.rows.start - first : part.rows.stop - first]


def row_hashes(data: Array, row_edges: Array) -> Array:
    view = data.data
    hashes = (
        xxhash.xxh3_64_intdigest(view[start:end]) for start, end in itertools.pairwise(row_edges.tolist())
    )
    return np.fromiter(hashes, "<u8").view("<i8")
