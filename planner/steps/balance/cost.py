"""The cost of a row: a whole number in proportion to the time that a transformer takes for it.

A layer of hidden size h takes about 12 h^2 L operations for the matrix products of a slice of L tokens, and
2 h L^2 for its attention. Divided by 2h, that is 6hL + L^2. Without a hidden size, only attention is counted.
The config's limits on `seq_len` and `hidden_size` keep a row's cost below 2^54.
"""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.planner.slices import Rows, lengths


def slice_costs(tokens: Array, hidden_size: int | None) -> Array:
    """The cost of slices with so many tokens, which are int64 or float."""
    return np.asarray(tokens * (6 * (hidden_size or 0) + tokens))


def row_costs(rows: Rows, hidden_size: int | None) -> Array:
    totals = np.zeros(len(rows.slices) + 1, np.int64)
    np.cumsum(slice_costs(lengths(rows.slices), hidden_size), out=totals[1:])
    return np.diff(totals[rows.boundaries])  # The totals may wrap around, but their differences are exact.
