"""`balance.group`: each mixed row waits in its band of cost, until the band has a group of N rows.

The first band ends at the highest cost that a row can have, and each further band at 4/5 of the one before.
Groups enter steps in the order in which they fill, and a group's rows keep the order in which they came.
With G groups a step, row i of group g is row iG + g of the step. So if the data ranks divide N, each rank has
the same number of rows of every group, at the same positions in its share.

With groups of 2 and steps of 4 rows, in bands a, b and c:

    mixed    a0 b0 c0 b1 a1 a2 b2 a3 b3
    groups   b0 b1, a0 a1, a2 a3, b2 b3     c0 still waits.
    steps    b0 a0 b1 a1, a2 b2 a3 b3

A step thus depends only on the rows that were mixed until it filled, and never on the length of its stage.
"""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.planner.config.inputs import Limits
from planfeed.planner.config.limits import require_memory
from planfeed.planner.config.run import Stage
from planfeed.planner.slices import Rows, join
from planfeed.planner.steps.balance.cost import row_costs, slice_costs

BYTES_PER_SLICE = 112  # of the rows in the bands, with the copies and costs that taking steps makes


def _band_edges(stage: Stage, sides: int) -> Array:
    """The highest cost of each band, in rising order, for rows of `sides` times `seq_len` positions."""
    cheapest, costliest = slice_costs(np.array([1, stage.seq_len]), stage.hidden_size).tolist()
    edges = [sides * costliest]
    while edges[-1] * 4 // 5 >= cheapest:
        edges.append(edges[-1] * 4 // 5)
    return np.array(edges[::-1])


class Bands:
    """The rows of one stage that are mixed and in no step yet."""

    def __init__(self, group: int, stage: Stage, sides: int, limits: Limits) -> None:
        self._group = group
        self._limits = limits
        self._hidden_size = stage.hidden_size
        self._edges = _band_edges(stage, sides)
        self._waiting: list[Rows] = []  # in the order in which they came
        self._counts = np.zeros(len(self._edges), np.int64)  # of those rows, by band
        self._costs_as_mixed = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return int(self._counts.sum())

    def add(self, rows: Rows) -> None:
        costs = row_costs(rows, self._hidden_size)
        self._waiting.append(Rows(rows.boundaries, join([rows.slices])))  # A copy frees the mixer's chunk.
        self._counts += np.bincount(np.searchsorted(self._edges, costs), minlength=len(self._edges))
        self._costs_as_mixed = np.concatenate([self._costs_as_mixed, costs])

    def waiting_rows(self) -> Rows:
        return Rows.joined(self._waiting)

    def rows_in_full_groups(self) -> int:
        return int((self._counts - self._counts % self._group).sum())

    def fewest_rows_to_fill(self, rows: int) -> int:
        """The fewest further rows that could bring the rows in full groups up to `rows`, and never beyond."""
        groups = (rows - self.rows_in_full_groups()) // self._group
        vacancies = np.sort(self._group - self._counts % self._group)[:groups]
        return int(vacancies.sum()) + (groups - len(vacancies)) * self._group

    def take_steps(self, most_steps: int, batch_size: int, *, drain: bool) -> Rows:
        """Remove the steps that full groups make.

        Under `drain` the other rows follow, the costliest first, and empty rows fill the last step.
        """
        steps = -(-len(self) // batch_size) if drain else self.rows_in_full_groups() // batch_size
        steps = min(steps, most_steps)
        if not steps:
            return Rows.none()
        # A bound in advance would have to assume that every waiting row is full of the shortest record.
        needed = BYTES_PER_SLICE * sum(len(part.slices) for part in self._waiting)
        require_memory(self._limits, needed, "The rows that wait for their groups", "lower `balance.group`")
        rows = self.waiting_rows()
        costs = row_costs(rows, self._hidden_size)
        bands = np.searchsorted(self._edges, costs)
        leaving, staying = np.split(self._order_of_leaving(bands, costs), [steps * batch_size])
        self._waiting = [rows.take(np.sort(staying))]
        self._counts = np.bincount(bands[staying], minlength=len(self._edges))

        empty_rows = steps * batch_size - len(leaving)
        padded = Rows(np.append(rows.boundaries, len(rows.slices)), rows.slices)  # with one empty row
        groups = np.append(leaving, np.full(empty_rows, len(rows))).reshape(steps, -1, self._group)
        return padded.take(groups.transpose(0, 2, 1).ravel())

    def take_costs_as_mixed(self, count: int) -> Array:
        """The costs that the stage's next rows would have without grouping. Ask for each row in a step."""
        costs, self._costs_as_mixed = np.split(self._costs_as_mixed, [count])
        return np.pad(costs, (0, count - len(costs)))

    def _order_of_leaving(self, bands: Array, costs: Array) -> Array:
        """The waiting rows: the full groups in the order in which they filled, and the rest by cost."""
        by_band = np.argsort(bands, kind="stable")
        in_groups = self._counts - self._counts % self._group
        groups_end = np.cumsum(self._counts) - self._counts + in_groups  # for each band, in `by_band`
        is_in_group = np.arange(len(by_band)) < groups_end[bands[by_band]]
        groups = by_band[is_in_group].reshape(-1, self._group)
        rest = by_band[~is_in_group]
        return np.append(groups[np.argsort(groups[:, -1])], rest[np.argsort(-costs[rest], kind="stable")])
