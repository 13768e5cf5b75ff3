"""The type of an array, and small operations on arrays that NumPy lacks."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def read_only(array: Array) -> Array:
    """A view with the type of a map, so that a kernel need not be compiled for both."""
    view = array.view()
    view.flags.writeable = False
    return view


def ranges_of(starts: Array, counts: Array) -> Array:
    """The numbers `start:start + count` of each pair, end to end."""
    return np.asarray(np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts))
