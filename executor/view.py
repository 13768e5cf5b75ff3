"""The executor as the tools use it: a plan's rows in bounded memory, and where in training each one lies.

Rows are checked as training checks them. Only `loader_of` and `warm_cache` lead to any token.
"""

import bisect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from planfeed.executor import Loader
from planfeed.executor.cache.warming import CacheFullError, warm_cache
from planfeed.executor.collate.outputs import offered_outputs
from planfeed.executor.read.kernel_helpers import BAD_ROW, BAD_STEP, FINE, check_row
from planfeed.executor.read.rows import RowReader
from planfeed.executor.schedule import Schedule, ScheduledBatch, StepSplit
from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.common.hashing import as_hex, fold
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.common.machine import usable_cores
from planfeed.formats.common.parallel import in_parallel, threaded_map
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import (
    CHECKSUM,
    DIGEST,
    END,
    FIRST_ROW,
    START,
    TARGETS,
    step_checksum,
    with_row,
)
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.manifest import StageSummary
from planfeed.formats.plan.row_block import RowBlock
from planfeed.formats.topology import Topology

__all__ = [
    "CacheFullError",
    "PlanView",
    "Schedule",
    "StepBlock",
    "as_dicts",
    "loader_of",
    "mesh_of",
    "offered_outputs",
    "shared_steps",
    "warm_cache",
]

_PAIR_SIDES = np.array(["chosen", "rejected"])
_SLICES_AT_ONCE = 1 << 19
_CHECKING_THREADS = 3
_DICTS_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class StepBlock:
    """The checked rows of some consecutive steps, all of one stage and one size."""

    stage: StageSummary
    first_step: int
    rows: range  # their numbers in the plan
    batch_size: int  # rows a step
    boundaries: Array  # [rows + 1]: row i of the block has samples[boundaries[i] : boundaries[i + 1]]
    samples: Array  # [slices, 4]
    sources: Array  # the number of each slice's source

    def rows_of(self, slices: Array) -> Array:
        """The row of the block that holds each of some of its slices."""
        return np.searchsorted(self.boundaries, slices, side="right") - 1


class PlanView:
    """A plan with its rows assigned to the ranks of a mesh. Iterating gives all its steps, in blocks."""

    def __init__(self, plan: Plan, mesh: dict[str, int] | None = None) -> None:
        self.plan = plan
        self.mesh = mesh_of(plan, mesh)
        topology = Topology.from_mesh(self.mesh, 0)
        self.ranks = len(topology.rank_list)
        self.data_ranks = topology.data_parallel_size
        self._first_rank_of_data_rank = np.array(topology.constructor_ranks)
        self._schedule = Schedule(plan.manifest, 0, self.data_ranks, None, pads=True)
        self._reader = RowReader(plan)

    def __iter__(self) -> Iterator[StepBlock]:
        return self.blocks(range(self._schedule.steps))

    def blocks(self, steps: range) -> Iterator[StepBlock]:
        """Some consecutive steps. Checking costs more than most audits do, so threads check ahead."""
        with threaded_map(self._read, self._block_extents(steps), _CHECKING_THREADS) as blocks:
            yield from blocks

    def step(self, step: int) -> StepBlock:
        return self._read(self._schedule.whole_step(step))

    def hash_step(self, step: int) -> int:
        """A hash of a step's rows that depends on their order."""
        return self._reader.hash_rows(self._schedule.whole_step(step))

    def split(self, step: int) -> StepSplit:
        """How a step is split into micro-batches."""
        return self._schedule.split_of(step)

    def data_rank_of(self, rank: int) -> int:
        if rank >= self.ranks:
            raise PlanfeedError(
                f"There is no rank {rank}: the mesh has {self.ranks}. Give the job's, as --mesh dp=8."
            )
        return Topology.from_mesh(self.mesh, rank).data_rank

    def row_coordinates(self, block: StepBlock, rows: Array) -> dict[str, Array]:
        """Where some rows of a block are trained. `row` counts in the step, and `batch_row` in the batch."""
        split = self.split(block.first_step)
        step_in_block, row_in_step = np.divmod(rows, block.batch_size)
        data_rank, row_in_rank = np.divmod(row_in_step, split.micro_steps * split.micro_batch_size)
        micro_step, batch_row = np.divmod(row_in_rank, split.micro_batch_size)
        return {
            "step": block.first_step + step_in_block,
            "row": row_in_step,
            "rank": self._first_rank_of_data_rank[data_rank],
            "data_rank": data_rank,
            "micro_step": micro_step,
            "batch_row": batch_row,
        }

    def slice_coordinates(self, block: StepBlock, slices: Array) -> dict[str, Array]:
        """As `row_coordinates`, for some slices, with the column where each starts under right padding.

        A slice of a preference pair also has its `side`.
        """
        layout = self.plan.manifest.layout
        rows = block.rows_of(slices)
        coordinates = self.row_coordinates(block, rows)
        coordinates["column"] = _columns(block, slices, rows) if layout.is_packed else np.zeros_like(rows)
        if layout.holds_pairs:
            is_rejected = slices % 2
            coordinates["side"] = _PAIR_SIDES[is_rejected]
            if layout.one_pair_a_row:
                coordinates["batch_row"] += is_rejected * self.split(block.first_step).micro_batch_size
        return coordinates

    def check_fingerprint(self) -> None:
        """Check every row's checksum, and compute the fingerprint again from the rows. Raises on damage."""
        plan = self.plan
        manifest = plan.manifest
        arrays = plan.whole
        extents = list(self._block_extents(range(self._schedule.steps)))
        is_described = (
            self._schedule.steps == manifest.steps
            and extents[-1].last_row == manifest.rows
            and plan.boundaries[[0, -1]].tolist() == [0, manifest.slices]
            and as_hex(int(plan.steps[-1, DIGEST])) == manifest.fingerprint
        )
        if not is_described:
            raise PlanfeedError(f"{plan.path / 'plan.json'} does not describe the arrays beside it.")

        def check(extent: ScheduledBatch) -> None:
            stage = extent.stage
            steps = _StepsToCheck(
                first_step=extent.step,
                first_row=extent.first_row,
                last_row=extent.last_row,
                batch_size=self.split(extent.step).global_batch_size,
                shape_key=manifest.layout.shape_key(stage.seq_len, stage.align, stage.batch_columns),
                is_grouped=stage.group_size is not None,
                most_tokens=manifest.layout.row_positions(stage.seq_len),
            )
            status, number = _check_digests(arrays, steps)
            if status == BAD_ROW:
                plan.refuse(f"row {number:,} does not match its checksum", "samples.npy", "checksums.npy")
            if status == BAD_STEP:
                plan.refuse(
                    f"step {number:,} does not follow from its rows and settings", "steps.npy", "samples.npy"
                )

        in_parallel(check, extents, usable_cores())

    def _block_extents(self, steps: range) -> Iterator[ScheduledBatch]:
        """Cut steps into blocks of bounded size. Each is given as one batch that spans all its rows."""
        manifest = self.plan.manifest
        # Rows take memory too, even empty ones, so each counts as a slice.
        rows_at_once = _SLICES_AT_ONCE * manifest.rows // (manifest.slices + manifest.rows)
        run_start = 0
        for run in (run for stage in manifest.stages for run in stage.spans):
            end = min(run_start + run.steps, steps.stop)
            steps_at_once = max(1, rows_at_once // run.global_batch_size)
            for step in range(max(run_start, steps.start), end, steps_at_once):
                first = self._schedule.whole_step(step)
                yield first.through(first.first_row + min(steps_at_once, end - step) * first.rows)
            run_start += run.steps

    def _read(self, extent: ScheduledBatch) -> StepBlock:
        rows = self._reader.read(extent)
        return StepBlock(
            stage=extent.stage,
            first_step=extent.step,
            rows=range(extent.first_row, extent.last_row),
            batch_size=self.split(extent.step).global_batch_size,
            boundaries=rows.boundaries,
            samples=rows.samples,
            sources=rows.sources_of(slice(None)),
        )


def _columns(block: StepBlock, slices: Array, rows: Array) -> Array:
    """The column where each slice starts in its row. Only those rows are summed, since they may be few."""
    distinct_rows, row_of_slice = np.unique(rows, return_inverse=True)
    firsts_in_block = block.boundaries[distinct_rows]
    counts = block.boundaries[distinct_rows + 1] - firsts_in_block
    gathered = block.samples[ranges_of(firsts_in_block, counts)]  # all the slices of those rows
    firsts_in_gathered = np.cumsum(counts) - counts
    align = block.stage.align
    widths = (gathered[:, END] - gathered[:, START] + (align - 1)) // align * align
    offsets = np.cumsum(widths, dtype=np.int64) - widths
    slices_in_gathered = slices - (firsts_in_block - firsts_in_gathered)[row_of_slice]
    return np.asarray(offsets[slices_in_gathered] - offsets[firsts_in_gathered[row_of_slice]])


class _StepsToCheck(NamedTuple):
    first_step: int
    first_row: int
    last_row: int
    batch_size: int
    shape_key: int
    is_grouped: bool
    most_tokens: int  # in one row


@lean_kernel
def _check_digests(plan: RowBlock, steps: _StepsToCheck) -> tuple[int, int]:
    """Check that each step follows from its rows and the step before.

    Returns a status, and the number of the row or the step that is at fault.
    """
    step = steps.first_step
    digest = plan.steps[step - 1, DIGEST] if step else 0
    for first_row in range(steps.first_row, steps.last_row, steps.batch_size):
        rows_hash = 0
        for row in range(first_row, first_row + steps.batch_size):
            is_intact, content_hash = check_row(plan, row, steps.most_tokens)
            if not is_intact:
                return BAD_ROW, row
            position_in_step = row - first_row if steps.is_grouped else 0
            rows_hash = with_row(rows_hash, content_hash, steps.shape_key, position_in_step)
        digest = fold(digest, rows_hash)
        stored = plan.steps[step]
        checksum = step_checksum(step, first_row, stored[TARGETS], digest) ^ plan.key
        if stored[FIRST_ROW] != first_row or stored[DIGEST] != digest or stored[CHECKSUM] != checksum:
            return BAD_STEP, step
        step += 1
    return FINE, 0


def mesh_of(plan: Plan, given: dict[str, int] | None) -> dict[str, int]:
    """The mesh that is given, else the plan's, else one of a single rank."""
    return given or plan.manifest.mesh or {"dp": 1}


def loader_of(plan: Plan, **arguments: Any) -> Loader:
    """A loader for an audit. Its warnings about the cache are advice for training, and are silenced."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cache in")
        return Loader(str(plan.path), **arguments)


def shared_steps(a: Plan, b: Plan) -> int:
    """How many steps two plans have in common, counted from step 0."""
    readers = [RowReader(plan) for plan in (a, b)]

    def differs(step: int) -> bool:  # Each digest covers the one before, so once true, this stays true.
        return readers[0].digest_before(step + 1) != readers[1].digest_before(step + 1)

    return bisect.bisect_left(range(min(a.manifest.steps, b.manifest.steps)), True, key=differs)


def as_dicts(columns: dict[str, Array]) -> Iterator[dict[str, Any]]:
    """A dict for each line of a table. They are made a few at a time, as they take far more memory."""
    for first in range(0, max(map(len, columns.values())), _DICTS_AT_ONCE):
        lists = (column[first : first + _DICTS_AT_ONCE].tolist() for column in columns.values())
        for values in zip(*lists, strict=True):
            yield dict(zip(columns, values, strict=True))
