"""A plan's arrays as kernels take them: all of a mapped plan, or some rows of one that is read by range."""

from typing import NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.plan.checksums import SHARD

NOT_GATHERED = np.zeros(0, np.int64)
NO_CELLS = read_only(np.zeros((0, 0), np.int64))
NO_SOURCES = read_only(np.zeros(0, np.uint32))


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
    cells: Array = NO_CELLS  # the slices' items of batch_columns.npy, if the plan has it
    sources: Array = NO_SOURCES  # their items of slice_sources.npy, in a plan with `split_by`
    addresses: Array = NOT_GATHERED  # of each slice's bytes, if they were brought into memory beforehand

    def sources_of(self, slices: slice) -> Array:
        """The number of each slice's source."""
        if len(self.sources):
            return self.sources[slices].astype(np.int64)
        return np.asarray(self.shards["source"][self.samples[slices, SHARD]])
