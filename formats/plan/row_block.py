"""A plan's arrays as kernels take them: all of a mapped plan, or some rows of one that is read by range."""

from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array

NOT_GATHERED = np.zeros(0, np.int64)


class RowBlock(NamedTuple):
    """Consecutive rows, with their slices and steps, each numbered from 0. Shards keep their numbers."""

    boundaries: Array
    samples: Array
    positions: Array
    checksums: Array
    shards: Array
    steps: Array
    key: int  # the plan's, which every checksum includes
    first_row: int = 0  # Checksums cover a row's and a step's number in the whole plan.
    first_step: int = 0
    addresses: Array = NOT_GATHERED  # of each slice's bytes, if they were brought into memory beforehand
