"""Which rows one data rank gets in each of its batches. Batches are numbered through the whole run."""

import bisect
import math
from dataclasses import dataclass

import msgspec

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import Manifest, StageSummary, divisors, micro_batch_size_for


class ScheduledBatch(msgspec.Struct, frozen=True):
    """One batch's place in the plan."""

    step: int
    micro_step: int
    ends_step: bool
    stage: StageSummary
    first_row: int
    last_row: int
    rows: int  # those beyond `last_row` are empty

    def through(self, last_row: int) -> "ScheduledBatch":
        """The rows from this slot's first up to `last_row`."""
        return msgspec.structs.replace(self, last_row=last_row, rows=last_row - self.first_row)


@dataclass(frozen=True)
class StepSplit:
    """Consecutive steps that are dealt out alike."""

    stage: StageSummary
    first_step: int
    first_row: int
    first_batch: int
    global_batch_size: int
    micro_batch_size: int
    micro_steps: int


class Schedule:
    def __init__(
        self, manifest: Manifest, data_rank: int, ranks: int, micro_batch_size: int | None, *, pads: bool
    ) -> None:
        self.data_rank, self.ranks = data_rank, ranks
        self._deals = []
        step = row = batch = 0
        for stage in manifest.stages:
            for span in stage.spans:
                size = span.global_batch_size
                if size % ranks and not pads:
                    raise _uneven_error(manifest, stage, size, ranks)
                share = -(-size // ranks)
                micro = _micro_batch_size(stage, share, micro_batch_size)
                self._deals.append(StepSplit(stage, step, row, batch, size, micro, share // micro))
                step, row = step + span.steps, row + span.steps * size
                batch += span.steps * self._deals[-1].micro_steps
        self.steps, self.batches = step, batch
        self._first_steps = [deal.first_step for deal in self._deals]
        self._first_batches = [deal.first_batch for deal in self._deals]

    def deal(self, step: int) -> StepSplit:
        return self._deals[bisect.bisect_right(self._first_steps, step) - 1]

    def number(self, step: int, micro_step: int = 0) -> int:
        """The number of a batch. The step after the last has the number after the last."""
        deal = self.deal(step)
        return deal.first_batch + (step - deal.first_step) * deal.micro_steps + micro_step

    def slot(self, number: int) -> ScheduledBatch:
        deal = self._deals[bisect.bisect_right(self._first_batches, number) - 1]
        steps, micro_step = divmod(number - deal.first_batch, deal.micro_steps)
        rows, start = deal.micro_batch_size, deal.first_row + steps * deal.global_batch_size
        first = start + (self.data_rank * deal.micro_steps + micro_step) * rows
        last, end = first + rows, start + deal.global_batch_size
        if last > end:
            first, last = min(first, end), end
        ends_step = micro_step + 1 == deal.micro_steps
        return ScheduledBatch(deal.first_step + steps, micro_step, ends_step, deal.stage, first, last, rows)

    def whole_step(self, step: int) -> ScheduledBatch:
        """All ranks' rows of a step."""
        deal = self.deal(step)
        size = deal.global_batch_size
        first = deal.first_row + (step - deal.first_step) * size
        return ScheduledBatch(step, 0, True, deal.stage, first, first + size, size)


def _micro_batch_size(stage: StageSummary, share: int, asked: int | None) -> int:
    if asked is None:
        return micro_batch_size_for(share, stage.micro_batch_size)
    if share % asked:
        raise PlanfeedError(
            f"micro_batch_size={asked} does not divide the {share} rows that a data rank gets in a step of "
            f"stage {stage.name}. These do: {', '.join(map(str, divisors(share)))}."
        )
    return asked


def _uneven_error(manifest: Manifest, stage: StageSummary, size: int, ranks: int) -> PlanfeedError:
    common = math.gcd(*(span.global_batch_size for each in manifest.stages for span in each.spans))
    return PlanfeedError(
        f"Stage {stage.name} has steps of {size} rows, which do not split over {ranks} data ranks. "
        f"These numbers of data ranks fit the plan: {', '.join(map(str, divisors(common)))}. "
        'Or pass uneven="pad" to add empty rows.'
    )
