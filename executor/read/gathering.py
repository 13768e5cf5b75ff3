"""Building a batch from a copy of its slices' bytes, and not from open shards."""

import numpy as np

from planfeed.executor.read.kernel_helpers import ALL_SHARDS, FINE
from planfeed.executor.read.mapped import Kernel, Reader
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.formats.plan.row_block import RowBlock


class GatheringReader(Reader):
    def _run_on(
        self, gathered: bytes, excerpt: RowBlock, kernel: Kernel, slot: ScheduledBatch, *arguments: object
    ) -> int:
        """As `run`, given an excerpt of just the slot's rows, and their bytes end to end."""
        data, sizes = np.frombuffer(gathered, np.uint8), slice_sizes(excerpt)
        assert sizes.sum() == len(data)
        excerpt = excerpt._replace(addresses=data.ctypes.data + sizes.cumsum() - sizes)
        request = (0, 0, len(excerpt.checksums), self._sides * slot.stage.seq_len, 0, ALL_SHARDS)
        status, number = kernel(excerpt, self._shards.handles, self._buffer, request, *arguments)
        if status != FINE:
            self._refuse(excerpt, status, number)
        return number


def slice_sizes(excerpt: RowBlock) -> Array:
    """In bytes."""
    samples = excerpt.samples
    return np.asarray((samples[:, END] - samples[:, START]) * excerpt.shards["width"][samples[:, SHARD]])
