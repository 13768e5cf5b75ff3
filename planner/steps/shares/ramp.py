"""`ramp_to`: step k of n has each source's share k / n of the way from the first mix to the last.

Say that step k has served `c[k]` tokens (or rows). A source whose share goes from a to b is then due

    a * sum(c[k] * (n - k) / n)  +  b * sum(c[k] * k / n)

so two integer sums give every source's due exactly, however long the ramp is.

New weights make the fair queue sort all its sources again, which would take far longer than a small step. So
it serves a period of several steps at their mean weights, and is told before each period what every source is
owed. Periods are so short that the mean takes no source further than a sixteenth of a row from its due, and
that error does not add up.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64, scale
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.manifest import StepRun
from planfeed.planner.slices import Rows, lengths
from planfeed.planner.steps.shares.fair_queue import UNIT, FairQueue

_WHOLE = 2**62  # a share of 1, for the kernel
# Added to each source's due, in `UNIT`s. It is more than the kernel can round off, so no due is understated.
_ROUNDING = 8


class _Period(NamedTuple):
    first_step: int  # counted from 1
    steps: int
    batch_size: int


class MixRamp:
    """Leads a fair queue through one ramp. Call `rows_at_same_weights`, serve at most those, and `count`."""

    def __init__(
        self, first: Sequence[int], last: Sequence[int], runs: Sequence[StepRun], *, counts_rows: bool
    ) -> None:
        """`first` and `last` are weights by queue. `runs` are the stage's steps without `stop_after`."""
        self._weights = first, last
        self._shares = np.array([_as_shares(first), _as_shares(last)], np.int64)
        self._is_mixed = np.asarray(self._shares.any(axis=0))
        self._steps = sum(run.steps for run in runs)
        self._counts_rows = counts_rows
        self._periods = self._cut_into_periods(runs)
        self._period = _Period(0, 0, 1)
        self._rows_in_period = 0  # served so far
        self._cost = 0  # sum(c[k])
        self._cost_by_step = 0  # sum(c[k] * k)
        self._latest_step = 0
        self.served = np.zeros(len(first), np.int64)  # before the fair queue's current count
        self._owed_at_start = np.zeros(len(first), np.int64)

    def begin(self, fair_queue: FairQueue, owed: Array) -> None:
        """Open the queues of both mixes. `owed` is what each brings into the stage, in `UNIT`s."""
        self._owed_at_start = owed
        fair_queue.restart(self._is_mixed)

    def rows_at_same_weights(self, fair_queue: FairQueue) -> int:
        """How many rows the fair queue may serve next. If its period is over, it first gets the next one."""
        if self._rows_in_period == self._period.steps * self._period.batch_size:
            self._period = next(self._periods)
            self._rows_in_period = 0
            self.served += fair_queue.served
            fair_queue.restart(self._mean_weights(), self._owed())
        return self._period.steps * self._period.batch_size - self._rows_in_period

    def count(self, rows: Rows) -> None:
        """Take note of the rows that were served."""
        if not len(rows):
            return
        if self._counts_rows:
            costs = np.ones(len(rows), np.int64)
        else:
            costs = np.add.reduceat(lengths(rows.slices), rows.boundaries[:-1])
        steps, rows_into_step = divmod(self._rows_in_period, self._period.batch_size)
        first_step = self._period.first_step + steps
        steps_after_first = (rows_into_step + np.arange(len(rows))) // self._period.batch_size
        cost = int(costs.sum())
        self._cost += cost
        self._cost_by_step += cost * first_step + int(costs @ steps_after_first)
        self._latest_step = first_step + int(steps_after_first[-1])
        self._rows_in_period += len(rows)

    def dues(self, cost: int, parts: int) -> list[int]:
        """What each source is due of the stage's `cost`, in so many parts of a token or row, rounded up.

        `cost` is less than what was counted if rows went back to their sources.
        """
        at_last = self._cost_by_step - (self._cost - cost) * self._latest_step
        at_first = cost * self._steps - at_last
        first_total, last_total = map(sum, self._weights)
        divisor = first_total * last_total * self._steps
        return [
            -(-parts * (first * last_total * at_first + last * first_total * at_last) // divisor)
            for first, last in zip(*self._weights, strict=True)
        ]

    def _cut_into_periods(self, runs: Sequence[StepRun]) -> Iterator[_Period]:
        """Cut the ramp into periods in which no source strays over a sixteenth of a row from its due.

        If a share changes by d over the whole ramp, then m steps of B rows at their mean weights take the
        source at most m * m * B * d / 8n rows away.
        """
        change = max(1, int(np.abs(self._shares[1] - self._shares[0]).max()))
        step = 1
        for run in runs:
            most = max(1, math.isqrt(self._steps * _WHOLE // (2 * run.global_batch_size * change)))
            for done in range(0, run.steps, most):
                yield _Period(step + done, min(most, run.steps - done), run.global_batch_size)
            step += run.steps
        yield _Period(self._steps, 1, _WHOLE)  # `balance.group` mixes ahead, and so beyond the last step.

    def _mean_weights(self) -> Array:
        """The period's weights. A source with no share keeps a weight of 1, to get what it is still owed."""
        twice_mean_step = 2 * self._period.first_step + self._period.steps - 1
        progress = _WHOLE * twice_mean_step // (2 * self._steps)
        return np.asarray(np.maximum(self._blended(_WHOLE - progress, progress), self._is_mixed))

    def _owed(self) -> Array:
        """What each source is owed at the start of a period, in `UNIT`s."""
        at_first = self._cost * self._steps - self._cost_by_step
        dues = self._blended(*(4 * UNIT * cost // self._steps for cost in (at_first, self._cost_by_step)))
        return np.asarray(self._owed_at_start + dues + _ROUNDING * self._is_mixed - UNIT * self.served)

    def _blended(self, at_first: int, at_last: int) -> Array:
        """For each source, a quarter of `first share * at_first + last share * at_last`."""
        out = np.empty(len(self.served), np.int64)
        _blend(self._shares, at_first, at_last, out)
        return out


def _as_shares(weights: Sequence[int]) -> list[int]:
    total = sum(weights)
    return [weight and max(1, weight * _WHOLE // total) for weight in weights]


@lean_kernel
def _blend(shares: Array, at_first: int, at_last: int, out: Array) -> None:
    for i in range(len(out)):
        out[i] = int64(scale(shares[0, i], at_first)) + int64(scale(shares[1, i], at_last))
