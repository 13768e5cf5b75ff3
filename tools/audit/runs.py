"""A boolean mask as the ranges where it is true, and back."""

from collections.abc import Iterable

import numpy as np

from planfeed.formats.common.arrays import Array

Runs = tuple[tuple[int, int], ...]  # half-open ranges


def runs_of(mask: Array) -> Runs:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def mask_of(runs: Iterable[tuple[int, int]], count: int) -> Array:
    mask = np.zeros(count, bool)
    for start, end in runs:
        mask[start:end] = True
    return mask
