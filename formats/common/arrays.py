"""The type of an array, and small operations on arrays that NumPy lacks."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def read_only(array: Array) -> Array:
    """Make a read-only view. It has the numba type of a mapped array, so one compiled kernel serves both."""
    view = array.view()
    view.flags.writeable = False
    return view


def ranges_of(starts: Array, counts: Array) -> Array:
    """Concatenate `range(start, start + count)` for each start and its count."""
    return np.asarray(np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts))
