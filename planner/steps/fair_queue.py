"""Worst-case fair queueing (WF2Q), in exact integers and O(log sources) a row.

Each source has a lane. A lane is ready while it has had no more than its share of all that was
served. Of the ready lanes, the one whose next turn would finish first, in its own time, goes next.
"""

from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import array_at, int64, product_below
from planfeed.formats.common.jit import helper, lean_kernel
from planfeed.planner.slices import SLICE, length

# A lane takes rows `cursor:stop` of the `Rows` whose two arrays are at these addresses.
LANE = np.dtype([(name, "i8") for name in ("weight", "served", "cursor", "stop", "boundaries", "slices")])
# `heaps` has a row for the waiting lanes and a row for the ready ones, each by `due / weight`.
ITEM = np.dtype([(name, "i8") for name in ("due", "weight", "lane")])
# `rows` counts the output. `waiting` is -1 when the lanes have changed and the heaps must be made again.
STATE = np.dtype([(name, "i8") for name in ("waiting", "ready", "weight", "served", "rows")])

# What `serve` returns, other than the number of a lane that has less than a turn left.
DONE, NEEDS_ROOM = -1, -2


@helper
def _before(a: Any, b: Any) -> bool:
    if product_below(a["due"], b["weight"], b["due"], a["weight"]):
        return True
    return a["lane"] < b["lane"] and not product_below(b["due"], a["weight"], a["due"], b["weight"])


@helper
def _push(heap: Array, size: int, due: int, weight: int, lane: int) -> None:
    item = heap[len(heap) - 1]  # The last place is spare.
    item["due"], item["weight"], item["lane"] = due, weight, lane
    while size and _before(item, heap[(size - 1) >> 1]):
        heap[size] = heap[(size - 1) >> 1]
        size = (size - 1) >> 1
    heap[size] = item


@helper
def _pop(heap: Array, size: int) -> None:
    last, hole, child = heap[size - 1], 0, 1
    while child < size - 1:
        if child + 1 < size - 1 and _before(heap[child + 1], heap[child]):
            child += 1
        if not _before(heap[child], last):
            break
        heap[hole] = heap[child]
        hole, child = child, 2 * child + 1
    heap[hole] = last


@helper
def _first_slice(lane: Any, rows: int) -> int:
    """Of the row that comes `rows` after the lane's cursor."""
    return int64(array_at(lane["boundaries"], lane["stop"] + 1, np.int64)[lane["cursor"] + rows])


@helper
def _next_tokens(lane: Any) -> int:
    slices = array_at(lane["slices"], _first_slice(lane, 1), SLICE)
    tokens = 0
    for i in range(_first_slice(lane, 0), len(slices)):
        tokens += length(slices[i])
    return tokens


@lean_kernel
def serve(
    lanes: Array,
    heaps: Array,
    states: Array,
    turn: int,
    seq_len: int,
    by_rows: bool,
    batch_size: int,
    enough_slices: int,
    out_boundaries: Array,
    out_slices: Array,
) -> int:
    """Append rows to the output, `turn` at a time, until it is full or a step ends with enough slices."""
    state, waiting, ready = states[0], heaps[0], heaps[1]
    if state["waiting"] < 0:
        state["waiting"] = state["ready"] = state["weight"] = state["served"] = 0
        for number in range(len(lanes)):
            if lanes[number]["weight"]:
                _push(waiting, state["waiting"], lanes[number]["served"], lanes[number]["weight"], number)
                state["waiting"] += 1
                state["weight"] += lanes[number]["weight"]
                state["served"] += lanes[number]["served"]

    while state["rows"] < len(out_boundaries) - 1:
        used = out_boundaries[state["rows"]]
        if used >= enough_slices and state["rows"] % batch_size == 0:
            break
        while state["waiting"] and not product_below(
            waiting[0]["weight"], state["served"], waiting[0]["due"], state["weight"]
        ):
            number = waiting[0]["lane"]
            lane = lanes[number]
            # A turn of a whole step is booked as full, and charged for what it holds.
            cost = turn if by_rows else turn * seq_len if turn > 1 else _next_tokens(lane)
            _push(ready, state["ready"], lane["served"] + cost, lane["weight"], number)
            _pop(waiting, state["waiting"])
            state["waiting"], state["ready"] = state["waiting"] - 1, state["ready"] + 1

        number = ready[0]["lane"]
        lane = lanes[number]
        is_alone = state["waiting"] + state["ready"] == 1  # Then the rest of the step is its own.
        rows = min(
            batch_size - state["rows"] % batch_size if is_alone else turn, lane["stop"] - lane["cursor"]
        )
        first, last = _first_slice(lane, 0), _first_slice(lane, rows)
        slices = array_at(lane["slices"], last, SLICE)
        if used + last - first > len(out_slices):
            return NEEDS_ROOM
        tokens = 0
        for i in range(first, last):
            out_slices[used + i - first] = slices[i]
            tokens += length(slices[i])
        for row in range(1, max(turn, rows) + 1):  # A short turn is filled with empty rows.
            out_boundaries[state["rows"] + row] = used + _first_slice(lane, min(row, rows)) - first
        cost = rows if by_rows else tokens
        state["rows"] += max(turn, rows)
        state["served"] += cost
        lane["served"] += cost
        lane["cursor"] += rows

        _pop(ready, state["ready"])
        _push(waiting, state["waiting"], lane["served"], lane["weight"], number)
        state["waiting"], state["ready"] = state["waiting"] + 1, state["ready"] - 1
        if lane["stop"] - lane["cursor"] < turn:
            return int64(number)
    return DONE
