"""Balance: order each step's rows so that ranks take equal time at each micro-step.

A row's cost is that of attention: the sum of its slices' squared lengths. A step's rows are sorted by cost,
so that rows of like cost share a micro-step. Within a micro-step, each row, the costliest first, goes to the
rank that has the least cost so far and still has room. A step that this would not speed up keeps its order.
"""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.manifest import Imbalance, micro_batch_size_for
from planfeed.planner.slices import SLICE, Rows, length

_FULL = 1 << 62  # the load of a rank that has no room


class Balancer:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        # The time of all steps so far, in units of cost.
        self._ideal_time = 0.0
        self._time_before = 0.0
        self._time_after = 0.0

    def balance(self, rows: Rows, batch_size: int, micro_batch_size: int | None, *, reorder: bool) -> Rows:
        """Measure the imbalance of some whole steps, and if `reorder`, lower it."""
        if self._ranks == 1:
            return rows
        micro_size = micro_batch_size_for(batch_size // self._ranks, micro_batch_size)
        costs = np.empty((len(rows) // batch_size, batch_size), np.int64)
        _measure(rows.boundaries, rows.slices, costs.ravel())
        before = after = _step_times(costs, self._ranks, micro_size)
        if reorder:
            order = _balanced_order(costs, self._ranks, micro_size)
            balanced = _step_times(np.take_along_axis(costs, order, axis=1), self._ranks, micro_size)
            order[balanced >= before] = np.arange(batch_size)
            after = np.minimum(before, balanced)
            rows = _reordered(rows, order)
        self._ideal_time += costs.ravel().sum(dtype=float) / self._ranks
        self._time_before += before.sum(dtype=float)
        self._time_after += after.sum(dtype=float)
        return rows

    def imbalance(self) -> Imbalance | None:
        """The time of the steps so far over their ideal time, before and after balancing."""
        if not self._ideal_time:
            return None
        times = self._time_before, self._time_after
        return Imbalance(*(round(float(time / self._ideal_time), 4) for time in times))


def _step_times(costs: Array, ranks: int, micro_size: int) -> Array:
    """For each step, the sum over its micro-steps of the costliest rank's cost. `costs` is [step, row]."""
    by_micro_batch = costs.reshape(len(costs), ranks, -1, micro_size).sum(axis=3)  # [step, rank, micro-step]
    return np.asarray(by_micro_batch.max(axis=1).sum(axis=1))


def _balanced_order(costs: Array, ranks: int, micro_size: int) -> Array:
    """For each step and position in it, the row of that step that goes there."""
    order = np.empty_like(costs)
    costliest_first = np.argsort(-costs, axis=1, kind="stable")
    loads, counts = np.empty((2, ranks), np.int64)
    _assign_to_ranks(costs, costliest_first, micro_size, order, loads, counts, np.empty(2 * ranks, np.int64))
    return order


def _reordered(rows: Rows, order: Array) -> Rows:
    step_starts = np.arange(0, len(rows), order.shape[1])
    moved = Rows(np.zeros(len(rows) + 1, np.int64), np.empty(len(rows.slices), SLICE))
    sources = (order + step_starts[:, None]).ravel()
    _take_rows(rows.boundaries, rows.slices, sources, moved.boundaries, moved.slices)
    return moved


@lean_kernel
def _measure(boundaries: Array, slices: Array, costs: Array) -> None:
    for row in range(len(costs)):
        costs[row] = 0
        for i in range(boundaries[row], boundaries[row + 1]):
            costs[row] += length(slices[i]) * length(slices[i])


@lean_kernel
def _assign_to_ranks(
    costs: Array,
    costliest_first: Array,
    micro_size: int,
    order: Array,
    loads: Array,
    counts: Array,
    tree: Array,
) -> None:
    """Fill `order` by the rule of longest processing time first.

    `loads` and `counts` are each rank's cost and rows in one micro-step. `tree` is a tournament of the ranks:
    leaf `ranks + r` is rank r, a node is the less loaded of its two children, and node 1 is the root.
    """
    ranks = len(loads)
    rows_per_rank = costs.shape[1] // ranks
    rows_per_micro_step = ranks * micro_size
    for step in range(len(costs)):
        for micro_step in range(rows_per_rank // micro_size):
            for rank in range(ranks):
                loads[rank] = counts[rank] = 0
                tree[ranks + rank] = rank
            for node in range(ranks - 1, 0, -1):
                tree[node] = tree[2 * node]
            for i in range(micro_step * rows_per_micro_step, (micro_step + 1) * rows_per_micro_step):
                row = costliest_first[step, i]
                rank = tree[1]
                # Mirror every other micro-step, so that one rank does not always get the costliest row.
                receiver = ranks - 1 - rank if micro_step % 2 else rank
                order[step, receiver * rows_per_rank + micro_step * micro_size + counts[rank]] = row
                counts[rank] += 1
                loads[rank] = _FULL if counts[rank] == micro_size else loads[rank] + costs[step, row]
                node = (ranks + rank) >> 1
                while node:
                    left, right = tree[2 * node], tree[2 * node + 1]
                    tree[node] = right if loads[right] < loads[left] else left
                    node >>= 1


@lean_kernel
def _take_rows(
    boundaries: Array, slices: Array, rows: Array, out_boundaries: Array, out_slices: Array
) -> None:
    count = 0
    for position in range(len(rows)):
        for i in range(boundaries[rows[position]], boundaries[rows[position] + 1]):
            out_slices[count] = slices[i]
            count += 1
        out_boundaries[position + 1] = count
