"""Ordering each step's rows for one mesh, and measuring the imbalance on it.

A step's rows are sorted by cost, so that rows of like cost share a micro-step. Within a micro-step, each row,
the costliest first, goes to the rank that has the least cost so far and still has room. A step that this
would not speed up keeps its order.
"""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.manifest import Imbalance, micro_batch_size_for
from planfeed.planner.config.run import Stage
from planfeed.planner.slices import Rows
from planfeed.planner.steps.balance.cost import row_costs

_FULL = 1 << 62  # the load of a rank that has no room


class Balancer:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        # The time that all steps so far take, and would take on evenly loaded ranks, in units of cost.
        self._times_before = np.zeros(2)
        self._times_after = np.zeros(2)

    def balance(
        self, rows: Rows, batch_size: int, stage: Stage, *, reorder: bool, costs_as_mixed: Array | None = None
    ) -> Rows:
        """Measure the imbalance of some whole steps, and if `reorder`, lower it.

        If the rows are grouped, `costs_as_mixed` are the costs that the steps would have without grouping.
        """
        if self._ranks == 1:
            return rows
        micro_size = micro_batch_size_for(batch_size // self._ranks, stage.micro_batch_size)
        costs = row_costs(rows, stage.hidden_size).reshape(-1, batch_size)
        before = costs if costs_as_mixed is None else costs_as_mixed.reshape(costs.shape)
        self._times_before += self._times(before, micro_size)
        if reorder:
            order = _faster_order(_small_enough_to_sum(costs), self._ranks, micro_size)
            costs = np.take_along_axis(costs, order, axis=1)
            rows = rows.take((order + np.arange(0, len(rows), batch_size)[:, None]).ravel())
        self._times_after += self._times(costs, micro_size)
        return rows

    def imbalance(self) -> Imbalance | None:
        """The time of the steps so far over their ideal time, before and after balancing."""
        if not self._times_after.any():
            return None
        times = self._times_before, self._times_after
        return Imbalance(*(round(float(time / ideal_time), 4) for time, ideal_time in times))

    def _times(self, costs: Array, micro_size: int) -> tuple[float, float]:
        costs = costs.astype(float)
        return _step_times(costs, self._ranks, micro_size).sum(), costs.sum() / self._ranks


def _small_enough_to_sum(costs: Array) -> Array:
    """Drop the low bits of the costs in any step whose sum might reach `_FULL`. `costs` is [step, row]."""
    most_bits = np.frexp(costs.max(axis=1))[1] + (costs.shape[1] - 1).bit_length()
    return np.asarray(costs >> np.maximum(0, most_bits - 62)[:, None])


def _faster_order(costs: Array, ranks: int, micro_size: int) -> Array:
    """The balanced order of each step that it speeds up, and the present order of the others."""
    order = _balanced_order(costs, ranks, micro_size)
    balanced_times = _step_times(np.take_along_axis(costs, order, axis=1), ranks, micro_size)
    order[balanced_times >= _step_times(costs, ranks, micro_size)] = np.arange(costs.shape[1])
    return order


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
