"""A plan's rows and step digests, checked against their checksums. No token is read here."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy as np

from planfeed.executor.read import kernel_helpers
from planfeed.executor.read.by_range import ROW_FILES, read_batch_rows, read_digest, refuse_rows
from planfeed.executor.read.kernel_helpers import BAD_READ, BAD_ROW, BAD_SLICE, BAD_STEP, FINE
from planfeed.executor.read.mixed_files import MixedFilesGuard
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import END, RECORD, SHARD, START, TARGETS
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.row_block import RowBlock


class RowReader:
    """Reads the rows of any plan, local or at a URL.

    A caller that keeps rows in memory passes `fetched`, which gives a batch's rows without a request.
    """

    def __init__(self, plan: Plan, fetched: Callable[[ScheduledBatch], RowBlock] | None = None) -> None:
        self._plan = plan
        self._fetched = fetched
        self._guard = MixedFilesGuard(plan)
        self._is_local = isinstance(plan.path, Path)

    def read(self, scheduled: ScheduledBatch) -> RowBlock:
        """Read just a batch's rows and its step, and check them."""
        self._guard.check()
        return read_batch_rows(self._plan, [scheduled])[0].block

    def max_row_tokens(self, scheduled: ScheduledBatch) -> int:
        return self._plan.manifest.layout.row_positions(scheduled.stage.seq_len)

    def row_lengths(self, scheduled: ScheduledBatch) -> Array:
        """The positions that each row of a batch fills, including the gaps that `align` leaves.

        A row with two sides has a length for each.
        """
        self.hash_rows(scheduled)  # The rows must be checked before they are used as indexes.
        block = self._block_with(scheduled)
        first_row = scheduled.first_row - block.first_row
        last_row = scheduled.last_row - block.first_row
        boundaries = block.boundaries[first_row : last_row + 1]
        slices = block.samples[boundaries[0] : boundaries[-1]].astype(np.int64)
        align = scheduled.stage.align
        aligned_lengths = (slices[:, END] - slices[:, START] + align - 1) // align * align
        if self._plan.manifest.layout.sides > 1:
            return np.asarray(aligned_lengths)
        ends = np.cumsum(np.append(0, aligned_lengths))
        return np.asarray(np.diff(ends[boundaries - boundaries[0]]))

    def loss_tokens(self, scheduled: ScheduledBatch) -> int:
        """The targets of a batch's whole step, or its preference pairs.

        Call this after `Reader.run`, which checks the step's checksum, and before handing the batch over.
        """
        self._guard.check()
        block = self._block_with(scheduled)
        return int(block.steps.item(scheduled.step - block.first_step, TARGETS))

    def slices_of(self, scheduled: ScheduledBatch) -> tuple[RowBlock, slice]:
        """A block with a batch's rows, and where their slices lie in it. Call this after `Reader.run`."""
        block = self._block_with(scheduled)
        first = block.boundaries.item(scheduled.first_row - block.first_row)
        last = block.boundaries.item(scheduled.last_row - block.first_row)
        return block, slice(first, last)

    def hash_rows(self, scheduled: ScheduledBatch) -> int:
        """Check a batch's rows, and return a hash of their content and order."""
        block = self._block_with(scheduled)
        first_row = scheduled.first_row - block.first_row
        last_row = scheduled.last_row - block.first_row
        status, result = kernel_helpers.hash_rows(block, first_row, last_row, self.max_row_tokens(scheduled))
        if status != FINE:
            self.refuse(block, status, result)
        return result

    def digest_before(self, step: int) -> int:
        """The digest of all steps before `step`."""
        self._guard.check()
        return read_digest(self._plan, step - 1) if step else 0

    def refuse(self, block: RowBlock, status: int, index: int) -> NoReturn:
        """Raise the error for a kernel's status. `index` is the faulty step, row or slice in `block`."""
        plan = self._plan
        if status == BAD_STEP:
            refuse_rows(plan, status, block.first_step + index)
        if status == BAD_ROW:
            refuse_rows(plan, status, block.first_row + index)
        path = plan.payload(plan.shard(int(block.samples[index, SHARD])))
        if status == BAD_SLICE:
            row = block.first_row + int(np.searchsorted(block.boundaries, index, side="right")) - 1
            plan.refuse(f"a slice of row {row:,} lies outside {path}", *ROW_FILES)
        problem = "could not be read in full" if status == BAD_READ else "holds a value that is no token id"
        raise PlanfeedError(
            f"{path} is damaged: record {block.samples[index, RECORD]} {problem}. Put back the file that "
            "was planned."
        )

    def _block_with(self, scheduled: ScheduledBatch) -> RowBlock:
        """The cheapest block that includes a batch's rows. It may not have been checked yet."""
        # A DataLoader's worker may stand in the step before the first that was baked, and asks for its rows.
        if self._fetched and scheduled.step in self._plan.manifest.loadable_steps:
            return self._fetched(scheduled)
        return self._plan.whole if self._is_local else self.read(scheduled)
