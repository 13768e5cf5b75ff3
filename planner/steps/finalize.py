"""Steps as they are stored: in the plan's arrays, with their target counts, digests and checksums."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.hashing import fold
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.checksums import (
    CHECKSUM,
    DIGEST,
    END,
    FIRST_ROW,
    RECORD,
    SHARD,
    START,
    TARGETS,
    hash_row,
    row_checksum,
    step_checksum,
    with_row,
)
from planfeed.formats.plan.row_block import NO_CELLS, NO_SOURCES
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.shard_rules import count_targets
from planfeed.planner.slices import Rows, length

# What the steps so far hold of one source. `records` counts the slices that begin what is kept of a record.
_TALLY = np.dtype([(name, "i8") for name in ("rows", "slices", "records", "tokens", "targets")])


@dataclass(frozen=True)
class FinalSteps:
    """What some steps add to each of the plan's arrays."""

    boundaries: Array
    samples: Array
    positions: Array
    checksums: Array
    steps: Array
    batch_columns: Array  # of width 0 in a plan without that array
    slice_sources: Array  # empty in a plan without that array


class _Chunk(NamedTuple):
    """Where some steps lie in the run, and their shape."""

    first_step: int
    first_row: int
    digest_before: int
    batch_size: int
    shape_key: int
    is_grouped: bool
    counts_pairs: bool  # A step's count of targets is then its pairs, since their loss is a mean over pairs.


class Finalizer:
    """Finalizes a run's steps, which must come in order, since each step's digest covers all before it."""

    def __init__(self, catalog: Catalog, table: Array) -> None:
        self.steps = self.rows = self.slices = 0  # so far
        self.digest = 0
        self.tally = np.zeros(len(catalog.sources), _TALLY)
        self._catalog = catalog
        self._table = table

    def finalize(
        self, rows: Rows, batch_size: int, shape_key: int, cells: Array = NO_CELLS, is_grouped: bool = False
    ) -> FinalSteps:
        """Finalize the next steps.

        `shape_key` is a hash of the settings that shape their batches, and `cells` are their slices' items of
        batch_columns.npy. If the rows are grouped, the digests also cover their order within each step.
        """
        membership = self._catalog.membership
        sources = membership.sources_of(rows.slices) if membership.is_split else NO_SOURCES
        final = FinalSteps(
            boundaries=rows.boundaries[1:] + self.slices,
            samples=np.empty((len(rows.slices), 4), np.uint32),
            positions=np.empty(len(rows.slices), np.int64),
            checksums=np.empty(len(rows), np.int64),
            steps=np.empty((len(rows) // batch_size, 4), np.int64),
            batch_columns=cells,
            slice_sources=sources,
        )
        counts_pairs = self._catalog.layout.holds_pairs
        self.digest = _finalize(
            rows.boundaries,
            rows.slices,
            cells,
            read_only(sources),
            _Chunk(self.steps, self.rows, self.digest, batch_size, shape_key, is_grouped, counts_pairs),
            self._table,
            self._catalog.rules,
            self._catalog.target_ranges,
            final.samples,
            final.positions,
            final.checksums,
            final.steps,
            self.tally,
        )
        self.steps += len(final.steps)
        self.rows += len(rows)
        self.slices += len(rows.slices)
        return final

    def count_records(self, slices: Array) -> None:
        """Count a record for each slice. `finalize` itself counts only those that keep their first token."""
        np.add.at(self.tally["records"], self._catalog.membership.sources_of(slices), 1)


@lean_kernel
def _finalize(
    boundaries: Array,
    slices: Array,
    cells: Array,
    sources: Array,
    chunk: _Chunk,
    table: Array,
    rules: Array,
    target_ranges: Array,
    samples: Array,
    positions: Array,
    checksums: Array,
    steps: Array,
    tally: Array,
) -> int:
    """Fill the four arrays of `FinalSteps`, and add to `tally`. Returns the digest through the last step."""
    digest = chunk.digest_before
    for step in range(len(steps)):
        first_row = step * chunk.batch_size
        end_row = first_row + chunk.batch_size

        # One loop over all the step's slices, since the end of each row's short loop would be mispredicted.
        step_targets = 0
        for i in range(boundaries[first_row], boundaries[end_row]):
            shard = slices[i]["shard"]
            start = slices[i]["start"]
            position = slices[i]["position"]
            tokens = length(slices[i])
            samples[i, SHARD] = shard
            samples[i, RECORD] = slices[i]["record"]
            samples[i, START] = start
            samples[i, END] = start + tokens
            positions[i] = position
            targets = count_targets(target_ranges, rules[shard], position, tokens)
            step_targets += targets
            source_tally = tally[int64(sources[i]) if len(sources) else table[shard]["source"]]
            source_tally["slices"] += 1
            source_tally["records"] += start == 0
            source_tally["tokens"] += tokens
            source_tally["targets"] += targets
        if chunk.counts_pairs:
            step_targets = (boundaries[end_row] - boundaries[first_row]) // 2

        rows_hash = 0
        for row in range(first_row, end_row):
            first, end = boundaries[row], boundaries[row + 1]
            if first < end:
                source = int64(sources[first]) if len(sources) else table[slices[first]["shard"]]["source"]
                tally[source]["rows"] += 1
            content_hash, location_hash = hash_row(samples, positions, cells, sources, table, first, end)
            checksums[row] = row_checksum(chunk.first_row + row, content_hash, location_hash)
            position_in_step = row - first_row if chunk.is_grouped else 0
            rows_hash = with_row(rows_hash, content_hash, chunk.shape_key, position_in_step)

        digest = fold(digest, rows_hash)
        row_in_run = chunk.first_row + first_row
        steps[step, FIRST_ROW] = row_in_run
        steps[step, TARGETS] = step_targets
        steps[step, DIGEST] = digest
        steps[step, CHECKSUM] = step_checksum(chunk.first_step + step, row_in_run, step_targets, digest)
    return digest
