"""Balance: order each step's rows so that ranks take equal time at each micro-step.

A row's cost is that of attention: the sum of its slices' squared lengths. Rows of like cost share a
micro-step, where each in turn, the costliest first, goes to the cheapest rank that has room.
"""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.manifest import Imbalance, micro_batch_size_for
from planfeed.planner.slices import SLICE, Rows, length

_FULL = 1 << 62


class Balancer:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._total = self._before = self._after = 0.0

    def balance(self, rows: Rows, batch_size: int, micro_batch_size: int | None, *, reorder: bool) -> Rows:
        """Measure the imbalance of some whole steps, and if `reorder`, lower it."""
        if self._ranks == 1:
            return rows
        micro = micro_batch_size_for(batch_size // self._ranks, micro_batch_size)
        costs = np.empty(len(rows), np.int64)
        _measure(rows.boundaries, rows.slices, costs)
        by_step = costs.reshape(-1, batch_size)

        def waits(ordered: Array) -> Array:
            """For each step, the sum over its micro-steps of the costliest rank."""
            cells = ordered.reshape(len(by_step), self._ranks, -1, micro).sum(axis=3)
            return np.asarray(cells.max(axis=1).sum(axis=1))

        before = after = waits(costs)
        if reorder:
            order, costliest = np.empty_like(by_step), np.argsort(-by_step, axis=1, kind="stable")
            load, held, best = (np.empty(each * self._ranks, np.int64) for each in (1, 1, 2))
            _deal(by_step, costliest, micro, order, load, held, best)
            after = waits(np.take_along_axis(by_step, order, axis=1))
            order[after >= before], after = np.arange(batch_size), np.minimum(before, after)
            order += np.arange(0, len(rows), batch_size)[:, None]
            moved = Rows(np.zeros(len(rows) + 1, np.int64), np.empty(len(rows.slices), SLICE))
            _reorder(rows.boundaries, rows.slices, order.ravel(), moved.boundaries, moved.slices)
            rows = moved
        self._total += costs.sum(dtype=float) / self._ranks
        self._before += before.sum(dtype=float)
        self._after += after.sum(dtype=float)
        return rows

    def imbalance(self) -> Imbalance | None:
        if not self._total:
            return None
        return Imbalance(*(round(float(waits / self._total), 4) for waits in (self._before, self._after)))


@lean_kernel
def _measure(boundaries: Array, slices: Array, costs: Array) -> None:
    for row in range(len(costs)):
        costs[row] = 0
        for i in range(boundaries[row], boundaries[row + 1]):
            costs[row] += length(slices[i]) * length(slices[i])


@lean_kernel
def _deal(
    costs: Array, costliest: Array, micro: int, order: Array, load: Array, held: Array, best: Array
) -> None:
    """Longest processing time first. `best` is a tournament tree, whose root is the cheapest rank."""
    ranks = len(load)
    share = costs.shape[1] // ranks
    for step in range(len(costs)):
        for micro_step in range(share // micro):
            for rank in range(ranks):
                load[rank], held[rank], best[ranks + rank] = 0, 0, rank
            for node in range(ranks - 1, 0, -1):
                best[node] = best[2 * node]
            for turn in range(micro_step * ranks * micro, (micro_step + 1) * ranks * micro):
                row, rank = costliest[step, turn], best[1]
                # Alternate, so that the same rank does not get the costliest row of each micro-step.
                seat = ranks - 1 - rank if micro_step % 2 else rank
                order[step, seat * share + micro_step * micro + held[rank]] = row
                held[rank] += 1
                load[rank] = _FULL if held[rank] == micro else load[rank] + costs[step, row]
                node = (ranks + rank) >> 1
                while node:
                    left, right = best[2 * node], best[2 * node + 1]
                    best[node] = right if load[right] < load[left] else left
                    node >>= 1


@lean_kernel
def _reorder(
    boundaries: Array, slices: Array, order: Array, out_boundaries: Array, out_slices: Array
) -> None:
    count = 0
    for place in range(len(order)):
        for i in range(boundaries[order[place]], boundaries[order[place] + 1]):
            out_slices[count] = slices[i]
            count += 1
        out_boundaries[place + 1] = count
