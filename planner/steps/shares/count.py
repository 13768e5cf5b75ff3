"""The count of shares from stage to stage.

A source is owed its share of all that was served, less what it got. That is negative if it is ahead. While
the weights and `mix_by` stay the same, the fair queue's count simply goes on. When they change:

- Under `order_version` 1, shares are counted from zero.
- Under 2, what each source is owed carries over, up to two picks either way. It lapses if the source leaves
  the mix or `mix_by` changes.

A stage of `epochs` counts each round from zero, since its weights do not decide how much a source gives.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from planfeed.planner.config.run import Stage
from planfeed.planner.steps.shares.fair_queue import UNIT, FairQueue
from planfeed.planner.steps.shares.ramp import MixRamp

_PARTS = 2**64  # of a token or row. A small source's due in a short stage must not be rounded away.
_MOST_PICKS_CARRIED = 2
_NOTED_MISS = 0.1  # of a source's share


class ShareCount:
    """Starts the fair queue's count for each stage. All lists are by queue."""

    def __init__(self, fair_queue: FairQueue) -> None:
        self._fair_queue = fair_queue
        self._mix_by = ""
        self._row_cost = 1  # of a full row, in the latest stage
        self._ramp: MixRamp | None = None
        self._owed_at_start = [0] * len(fair_queue.weights)  # of the count, in `_PARTS`
        # In rows, over the whole run: each source's due, and what version 2 would have carried and 1 did not.
        self._due = np.zeros(len(fair_queue.weights))
        self._lapsed = np.zeros(len(fair_queue.weights))

    def begin_stage(self, stage: Stage, weights: list[int], ramp: MixRamp | None, order_version: int) -> None:
        """In a ramp, `weights` are the first mix's, but at least 1 for a source that only the last has."""
        is_same_unit = stage.mix_by == self._mix_by
        is_fixed = ramp is None and self._ramp is None
        row_cost = 1 if stage.mix_by == "rows" else stage.seq_len
        if stage.epochs or not (is_same_unit and is_fixed and weights == self._fair_queue.weights.tolist()):
            owed = self._close()
            carried = [0] * len(weights)
            if is_same_unit and not stage.epochs:
                rows_per_pick = stage.batch_sizes[-1] if stage.batching == "per_source" else 1
                carried = _carried(owed, weights, _MOST_PICKS_CARRIED * rows_per_pick * row_cost * _PARTS)
            if order_version == 1:
                self._lapsed += np.array(carried, float) / float(row_cost * _PARTS)
                carried = [0] * len(weights)
            self._owed_at_start = carried
            in_units = np.array([-(-amount * UNIT // _PARTS) for amount in carried], np.int64)
            if stage.epochs:
                self._fair_queue.restart(0)  # A weight of 0 closes every queue. Each round opens them.
            elif ramp:
                ramp.begin(self._fair_queue, in_units)
            else:
                self._fair_queue.restart(weights, in_units)
        self._mix_by = stage.mix_by
        self._row_cost = row_cost
        self._ramp = ramp

    def missed_shares(self) -> Iterator[tuple[int, float]]:
        """After the last stage: the queues whose shares version 1 missed, with the multiple that each got."""
        self._close()
        is_missed = np.abs(self._lapsed) > np.maximum(1, _NOTED_MISS * self._due)
        for number in np.flatnonzero(is_missed & (self._due > 0)).tolist():
            yield number, max(0.0, 1 - self._lapsed[number] / self._due[number])

    def _close(self) -> list[int]:
        """End the count, and return what each source is owed."""
        served = (self._fair_queue.served + (self._ramp.served if self._ramp else 0)).tolist()
        cost = sum(served)
        if self._ramp:
            dues = self._ramp.dues(cost, _PARTS)
        else:
            weights = self._fair_queue.weights.tolist()
            total_weight = max(1, sum(weights))
            dues = [-(-_PARTS * cost * weight // total_weight) for weight in weights]
        self._due += np.array(dues, float) / float(self._row_cost * _PARTS)
        columns = zip(self._owed_at_start, dues, served, strict=True)
        return [before + due - _PARTS * got for before, due, got in columns]


def _carried(owed: Sequence[int], weights: Sequence[int], limit: int) -> list[int]:
    """What each source with a weight is still owed in a new stage. The amounts lie within `limit` either way.

    They must balance, since a source can be owed only what others are ahead. So whatever lapses is spread
    over the sources that are not at the limit. It goes by their weights, which spares the small sources.
    """
    mixed = [number for number, weight in enumerate(weights) if weight]
    wanted = [amount if weight else 0 for amount, weight in zip(owed, weights, strict=True)]
    while True:
        carried = [max(-limit, min(amount, limit)) for amount in wanted]
        excess = sum(carried)
        free = [number for number in mixed if carried[number] != (-limit if excess > 0 else limit)]
        free_weight = sum(weights[number] for number in free)
        wanted = carried
        for number in free:
            wanted[number] -= excess * weights[number] // free_weight
        if max(map(abs, wanted)) <= limit:
            return wanted
