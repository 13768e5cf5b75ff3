"""Steps as they are stored: in the plan's columns, with their target counts, digests and checksums."""

from dataclasses import dataclass

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import fold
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
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.shard_rules import count_targets
from planfeed.planner.slices import Rows, length

# What the steps so far hold of one source. `records` counts the slices that begin one.
_TALLY = np.dtype([(name, "i8") for name in ("rows", "slices", "records", "tokens", "targets")])


@dataclass(frozen=True)
class FinalSteps:
    """What some steps add to each of the plan's arrays."""

    boundaries: Array
    samples: Array
    positions: Array
    checksums: Array
    steps: Array


class Finalizer:
    """Seals the plan's steps in turn, since each digest chains the one before."""

    def __init__(self, catalog: Catalog, table: Array) -> None:
        self.steps = self.rows = self.slices = self.digest = 0
        self.tally = np.zeros(len(catalog.sources), _TALLY)
        self._catalog, self._table = catalog, table

    def seal(self, rows: Rows, batch_size: int, shape_key: int) -> FinalSteps:
        """`shape_key` names the settings that shape these steps' batches."""
        sealed = FinalSteps(
            boundaries=rows.boundaries[1:] + self.slices,
            samples=np.empty((len(rows.slices), 4), np.uint32),
            positions=np.empty(len(rows.slices), np.int64),
            checksums=np.empty(len(rows), np.int64),
            steps=np.empty((len(rows) // batch_size, 4), np.int64),
        )
        self.digest = _seal(
            rows.boundaries,
            rows.slices,
            self._table,
            self._catalog.rules,
            self._catalog.target_ranges,
            (self.steps, self.rows, self.digest, batch_size, shape_key),
            sealed.samples,
            sealed.positions,
            sealed.checksums,
            sealed.steps,
            self.tally,
        )
        self.steps += len(sealed.steps)
        self.rows += len(rows)
        self.slices += len(rows.slices)
        return sealed


@lean_kernel
def _seal(
    boundaries: Array,
    slices: Array,
    table: Array,
    rules: Array,
    target_ranges: Array,
    context: tuple[int, int, int, int, int],
    samples: Array,
    positions: Array,
    checksums: Array,
    steps: Array,
    tally: Array,
) -> int:
    first_step, first_row, digest, batch_size, shape_key = context
    for step in range(len(steps)):
        # One loop over all the step's slices, since the end of each short loop is a missed branch.
        targets = unordered = 0
        for i in range(boundaries[step * batch_size], boundaries[(step + 1) * batch_size]):
            piece = slices[i]
            shard, start, position, tokens = piece["shard"], piece["start"], piece["position"], length(piece)
            samples[i, SHARD], samples[i, RECORD] = shard, piece["record"]
            samples[i, START], samples[i, END] = start, start + tokens
            positions[i] = position
            found = count_targets(target_ranges, rules[shard], position, tokens)
            targets += found
            own = tally[table[shard]["source"]]
            own["slices"] += 1
            own["records"] += start == 0
            own["tokens"] += tokens
            own["targets"] += found
        for row in range(step * batch_size, (step + 1) * batch_size):
            first, last = boundaries[row], boundaries[row + 1]
            if first < last:
                tally[table[slices[first]["shard"]]["source"]]["rows"] += 1
            what, where = hash_row(samples, positions, table, first, last)
            checksums[row] = row_checksum(first_row + row, what, where)
            unordered = with_row(unordered, what, shape_key)
        digest = fold(digest, unordered)
        start = first_row + step * batch_size
        steps[step, FIRST_ROW], steps[step, TARGETS], steps[step, DIGEST] = start, targets, digest
        steps[step, CHECKSUM] = step_checksum(first_step + step, start, targets, digest)
    return digest
