"""Which source gives the next row: worst-case fair queueing (WF2Q), in exact integers and O(log sources).

Each source has a queue of rows, a weight, and a count of the tokens (or rows) that it has been served. A pick
takes one row from one queue or, under `batching: per_source`, a whole step. Each pick follows two rules:

1. A queue is ready while it has had no more than its share: `served / weight <= total served / total weight`.
   Some queue is always ready, since they cannot all be above their mean.
2. Of the ready queues, pick the one with the least `(served + cost of its next pick) / weight`. A tie goes
   to the lower number.

So no source is ever more than about one pick away from its share. With weights 2 and 1, and a cost of 1:

    served   ready   (served + 1) / weight   pick
    0, 0     a, b    1/2, 1                  a
    1, 0     b       1                       b
    1, 1     a       1                       a
    2, 1     a, b    3/2, 2                  a, and so on: a b a, a b a, ...

A count may begin with something owed to a queue, which is then taken off its `served` in both rules.

Every open queue is in one of two heaps. `waiting` is ordered by `served / weight`, so that its top is the
next to become ready, and `ready` by the value in rule 2. A queue stays ready until it is picked.
"""

from typing import Any, NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import array_at, int64, product_below
from planfeed.formats.common.jit import helper, lean_kernel
from planfeed.planner.slices import SLICE, Rows, length

UNIT = 1 << 12  # What is owed is counted in so many parts of a token or row, and so are the heaps.

_QUEUE = np.dtype(
    [
        ("weight", "i8"),  # 0 if the queue is closed
        ("served", "i8"),
        ("owed", "i8"),  # when the count began, in UNITs
        ("next_row", "i8"),  # The queue is rows `next_row:end_row` of a `Rows`,
        ("end_row", "i8"),
        ("boundaries_address", "i8"),  # whose two arrays are at these addresses.
        ("slices_address", "i8"),
    ]
)
# Heaps are ordered by `served / weight`. In `ready`, `served` includes the cost of the queue's next pick.
_HEAP_ITEM = np.dtype([("served", "i8"), ("weight", "i8"), ("queue", "i8")])
_STATE = np.dtype(
    [
        ("is_stale", "i8"),  # whether the next four fields and the heaps must be rebuilt from the queues
        ("waiting", "i8"),  # the sizes of the heaps
        ("ready", "i8"),
        ("total_weight", "i8"),
        ("total_served", "i8"),
    ]
)

# What stops `serve`, other than a queue that runs low, whose number it returns.
DONE = -1
NEEDS_ROOM = -2


class ServeRules(NamedTuple):
    rows_per_pick: int  # 1, or the batch size
    batch_size: int
    seq_len: int
    counts_rows: bool  # whether shares are of rows, and not of tokens
    enough_slices: int  # Serving stops at the end of a step once the output has so many.


class FairQueue:
    """The queues of some sources, by number, and the state of the kernel that serves them."""

    def __init__(self, sources: int) -> None:
        self._queues = np.zeros(sources, _QUEUE)
        self._heaps = np.zeros((2, sources + 1), _HEAP_ITEM)  # `_push` builds its item in the extra entry.
        self._state = np.zeros(1, _STATE)
        self._state["is_stale"] = True

    @property
    def weights(self) -> Array:
        return np.asarray(self._queues["weight"])

    @property
    def served(self) -> Array:
        return np.asarray(self._queues["served"])

    def restart(self, weights: Array | list[int] | int, owed: Array | int = 0) -> None:
        """Open the queues that have a weight, close the others, and begin a new count of shares."""
        self._queues["weight"] = weights
        self._queues["served"] = 0
        self._queues["owed"] = owed
        assert self._queues["owed"].sum() >= 0, "If all queues are ahead, none is ready."
        self.forget_costs()

    def close(self, number: int) -> None:
        """Close one queue, and count the shares of the others from zero."""
        self._queues["weight"][number] = 0
        self.restart(self.weights)

    def refund(self, number: int, cost: int) -> None:
        """Undo the count of rows that a queue gave."""
        self._queues["served"][number] -= cost
        self.forget_costs()

    def forget_costs(self) -> None:
        """Call this when the rules or the queues' next rows change, since their costs order `ready`."""
        self._state["is_stale"] = True

    def open_queues(self) -> list[int]:
        return list(np.flatnonzero(self.weights).tolist())

    def is_all_closed(self) -> bool:
        # Closing a queue leaves the state stale, so the search through all weights is seldom needed.
        return bool(self._state["is_stale"][0]) and not self.weights.any()

    def set_rows(self, number: int, rows: Rows, start: int, end: int) -> None:
        """Let a queue serve rows `start:end`. The caller must keep `rows` alive: only addresses are kept."""
        queue = self._queues[number]
        queue["next_row"] = start
        queue["end_row"] = end
        queue["boundaries_address"] = rows.boundaries.ctypes.data
        queue["slices_address"] = rows.slices.ctypes.data

    def next_row(self, number: int) -> int:
        """The index, in the rows given to `set_rows`, of the first that has not been served."""
        return int(self._queues["next_row"][number])

    def serve(self, rules: ServeRules, out: Rows, filled: int) -> tuple[int, int]:
        """Append rows to the first `filled` of `out`. Returns why it stopped, and the new `filled`.

        DONE            `out` has all its rows, or ends a step with enough slices.
        NEEDS_ROOM      The next pick does not fit in `out.slices`.
        a queue number  That queue has less than a pick left. Give it rows or close it before serving again.
        """
        return _serve(self._queues, self._heaps, self._state, rules, out.boundaries, out.slices, filled)


@lean_kernel
def _serve(
    queues: Array,
    heaps: Array,
    states: Array,
    rules: ServeRules,
    out_boundaries: Array,
    out_slices: Array,
    filled: int,
) -> tuple[int, int]:
    state = states[0]
    waiting, ready = heaps[0], heaps[1]
    if state["is_stale"]:
        _rebuild(queues, state, waiting)

    while filled < len(out_boundaries) - 1:
        used_slices = out_boundaries[filled]
        if used_slices >= rules.enough_slices and filled % rules.batch_size == 0:
            break

        # Rule 1: move the queues that are within their shares to `ready`.
        while state["waiting"] and _is_within_share(waiting[0], state):
            number = waiting[0]["queue"]
            queue = queues[number]
            after_pick = _net_served(queue) + UNIT * _next_cost(queue, rules)
            _push(ready, state["ready"], after_pick, queue["weight"], number)
            _pop(waiting, state["waiting"])
            state["ready"] += 1
            state["waiting"] -= 1

        # Rule 2: pick the top of `ready`. The only open queue may as well give the rest of the step at once.
        number = ready[0]["queue"]
        queue = queues[number]
        is_alone = state["waiting"] + state["ready"] == 1
        wanted = rules.batch_size - filled % rules.batch_size if is_alone else rules.rows_per_pick
        rows = min(wanted, queue["end_row"] - queue["next_row"])
        first = _first_slice(queue, 0)
        end = _first_slice(queue, rows)
        if used_slices + end - first > len(out_slices):
            return NEEDS_ROOM, filled

        # Copy the rows. A pick that comes up short is padded with empty rows.
        slices = array_at(queue["slices_address"], end, SLICE)
        tokens = 0
        for i in range(first, end):
            out_slices[used_slices + i - first] = slices[i]
            tokens += length(slices[i])
        padded_rows = max(rules.rows_per_pick, rows)
        for row in range(1, padded_rows + 1):
            out_boundaries[filled + row] = used_slices + _first_slice(queue, min(row, rows)) - first
        filled += padded_rows
        queue["next_row"] += rows

        # Charge the queue for what it gave, and let it wait again.
        cost = rows if rules.counts_rows else tokens
        queue["served"] += cost
        state["total_served"] += cost
        _pop(ready, state["ready"])
        _push(waiting, state["waiting"], _net_served(queue), queue["weight"], number)
        state["ready"] -= 1
        state["waiting"] += 1
        if queue["end_row"] - queue["next_row"] < rules.rows_per_pick:
            return int64(number), filled
    return DONE, filled


@helper
def _rebuild(queues: Array, state: Any, waiting: Array) -> None:
    """Put every open queue in `waiting`, and add up the totals."""
    state["is_stale"] = state["waiting"] = state["ready"] = state["total_weight"] = state["total_served"] = 0
    for number in range(len(queues)):
        queue = queues[number]
        if queue["weight"]:
            _push(waiting, state["waiting"], _net_served(queue), queue["weight"], number)
            state["waiting"] += 1
            state["total_weight"] += queue["weight"]
            state["total_served"] += queue["served"]


@helper
def _is_within_share(item: Any, state: Any) -> bool:
    return not _ratio_below(
        UNIT * state["total_served"], state["total_weight"], item["served"], item["weight"]
    )


@helper
def _net_served(queue: Any) -> int:
    return int64(UNIT * queue["served"] - queue["owed"])


@helper
def _ratio_below(a: int, a_weight: int, b: int, b_weight: int) -> bool:
    """Whether `a / a_weight < b / b_weight`, without dividing. `product_below` takes no negative number."""
    if (a | b) >= 0:
        return bool(product_below(a, b_weight, b, a_weight))
    if (a & b) < 0:
        return bool(product_below(-b, a_weight, -a, b_weight))
    return a < 0


@helper
def _next_cost(queue: Any, rules: ServeRules) -> int:
    """The cost of a queue's next pick. A whole step is taken to be full, which saves counting its tokens."""
    if rules.counts_rows:
        return rules.rows_per_pick
    if rules.rows_per_pick > 1:
        return rules.rows_per_pick * rules.seq_len
    slices = array_at(queue["slices_address"], _first_slice(queue, 1), SLICE)
    tokens = 0
    for i in range(_first_slice(queue, 0), len(slices)):
        tokens += length(slices[i])
    return tokens


@helper
def _first_slice(queue: Any, rows_ahead: int) -> int:
    """The index of the first slice of the row that comes `rows_ahead` after the queue's next row."""
    boundaries = array_at(queue["boundaries_address"], queue["end_row"] + 1, np.int64)
    return int64(boundaries[queue["next_row"] + rows_ahead])


@helper
def _comes_before(a: Any, b: Any) -> bool:
    """Compare two heap items by `served / weight`, and then by queue number."""
    if _ratio_below(a["served"], a["weight"], b["served"], b["weight"]):
        return True
    return a["queue"] < b["queue"] and not _ratio_below(b["served"], b["weight"], a["served"], a["weight"])


@helper
def _push(heap: Array, size: int, served: int, weight: int, queue: int) -> None:
    """Add an item to a binary heap that has `size` items."""
    item = heap[len(heap) - 1]
    item["served"] = served
    item["weight"] = weight
    item["queue"] = queue
    hole = size
    while hole and _comes_before(item, heap[(hole - 1) >> 1]):
        heap[hole] = heap[(hole - 1) >> 1]
        hole = (hole - 1) >> 1
    heap[hole] = item


@helper
def _pop(heap: Array, size: int) -> None:
    """Remove the top of a binary heap that has `size` items."""
    last = heap[size - 1]
    hole = 0
    child = 1
    while child < size - 1:
        if child + 1 < size - 1 and _comes_before(heap[child + 1], heap[child]):
            child += 1
        if not _comes_before(heap[child], last):
            break
        heap[hole] = heap[child]
        hole = child
        child = 2 * hole + 1
    heap[hole] = last
