"""Which rows one data rank gets in each of its batches. Batches are numbered through the whole run."""

import bisect
import math
from dataclasses import dataclass

import msgspec

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import Manifest, StageSummary, divisors, micro_batch_size_for


class ScheduledBatch(msgspec.Struct, frozen=True):
    """Where one batch lies in the plan: it holds the plan's rows `first_row:last_row`."""

    step: int
    micro_step: int
    ends_step: bool
    stage: StageSummary
    first_row: int
    last_row: int
    rows: int  # in the batch, including the empty ones that `uneven="pad"` adds at its end

    def through(self, last_row: int) -> "ScheduledBatch":
        """A batch with the same first row that ends at `last_row`."""
        return msgspec.structs.replace(self, last_row=last_row, rows=last_row - self.first_row)


@dataclass(frozen=True)
class StepSplit:
    """How consecutive steps of one size are split into each data rank's batches."""

    stage: StageSummary
    first_step: int
    first_row: int
    first_batch: int
    global_batch_size: int
    micro_batch_size: int
    micro_steps: int


class Schedule:
    """Finds any batch of one of `ranks` data ranks by arithmetic alone.

    With `pads`, a step that the ranks do not divide gets empty rows at its end. Without, it is refused.
    """

    def __init__(
        self, manifest: Manifest, data_rank: int, ranks: int, micro_batch_size: int | None, *, pads: bool
    ) -> None:
        self.data_rank = data_rank
        self.ranks = ranks
        self._splits = []
        step = row = batch = 0
        for stage in manifest.stages:
            for run in stage.spans:
                size = run.global_batch_size
                if size % ranks and not pads:
                    raise _uneven_error(manifest, stage, size, ranks)
                rows_per_rank = -(-size // ranks)
                rows_per_batch = _micro_batch_size(stage, rows_per_rank, micro_batch_size)
                micro_steps = rows_per_rank // rows_per_batch
                self._splits.append(StepSplit(stage, step, row, batch, size, rows_per_batch, micro_steps))
                step += run.steps
                row += run.steps * size
                batch += run.steps * micro_steps
        self.steps = step
        self.batches = batch
        self.max_rows = max(split.micro_batch_size for split in self._splits)
        self._first_steps = [split.first_step for split in self._splits]
        self._first_batches = [split.first_batch for split in self._splits]

    def split_of(self, step: int) -> StepSplit:
        return self._splits[bisect.bisect_right(self._first_steps, step) - 1]

    def number(self, step: int, micro_step: int = 0) -> int:
        """The number of a batch. The step after the last one gives `self.batches`."""
        split = self.split_of(step)
        return split.first_batch + (step - split.first_step) * split.micro_steps + micro_step

    def batch(self, number: int) -> ScheduledBatch:
        split = self._splits[bisect.bisect_right(self._first_batches, number) - 1]
        step_in_split, micro_step = divmod(number - split.first_batch, split.micro_steps)
        step_start = split.first_row + step_in_split * split.global_batch_size
        step_end = step_start + split.global_batch_size
        rows = split.micro_batch_size
        first = step_start + (self.data_rank * split.micro_steps + micro_step) * rows
        last = first + rows
        if last > step_end:  # The rest of the batch is padding.
            first = min(first, step_end)
            last = step_end
        step = split.first_step + step_in_split
        ends_step = micro_step + 1 == split.micro_steps
        return ScheduledBatch(step, micro_step, ends_step, split.stage, first, last, rows)

    def whole_step(self, step: int) -> ScheduledBatch:
        """All ranks' rows of a step, as one batch."""
        split = self.split_of(step)
        size = split.global_batch_size
        first = split.first_row + (step - split.first_step) * size
        return ScheduledBatch(step, 0, True, split.stage, first, first + size, size)


def _micro_batch_size(stage: StageSummary, rows_per_rank: int, asked: int | None) -> int:
    if asked is None:
        return micro_batch_size_for(rows_per_rank, stage.micro_batch_size)
    if rows_per_rank % asked:
        raise PlanfeedError(
            f"micro_batch_size={asked} does not divide the {rows_per_rank} rows that a data rank gets in a "
            f"step of stage {stage.name}. These do: {', '.join(map(str, divisors(rows_per_rank)))}."
        )
    return asked


def _uneven_error(manifest: Manifest, stage: StageSummary, size: int, ranks: int) -> PlanfeedError:
    common = math.gcd(*(run.global_batch_size for each in manifest.stages for run in each.spans))
    return PlanfeedError(
        f"Stage {stage.name} has steps of {size} rows, which do not split over {ranks} data ranks. "
        f"These numbers of data ranks fit the plan: {', '.join(map(str, divisors(common)))}. "
        'Or pass uneven="pad" to add empty rows.'
    )
