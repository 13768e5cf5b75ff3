"""Running a batch kernel on a copy of the batch's bytes, and not on open shards."""

import numpy as np

from planfeed.executor.read.kernel_helpers import FINE, Request
from planfeed.executor.read.reader import Kernel
from planfeed.executor.read.rows import RowReader
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.formats.plan.row_block import RowBlock

_UNUSED = np.empty(0, np.int64)  # in place of the shards' handles and of the buffer for plain reads


def run_on_gathered(
    kernel: Kernel,
    scheduled: ScheduledBatch,
    arguments: tuple[object, ...],
    rows: RowReader,
    block: RowBlock,
    gathered: bytes,
) -> int:
    """Do what `Reader.run` does, given a block of just the batch's rows and its slices' bytes end to end."""
    data = np.frombuffer(gathered, np.uint8)
    sizes = slice_sizes(block)
    assert sizes.sum() == len(data)
    block = block._replace(addresses=data.ctypes.data + sizes.cumsum() - sizes)
    request = Request(
        step=0, first_row=0, last_row=len(block.checksums), max_row_tokens=rows.max_row_tokens(scheduled)
    )
    status, result = kernel(tuple(block), _UNUSED, _UNUSED, tuple(request), *arguments)
    if status != FINE:
        rows.refuse(block, status, result)
    return result


def slice_sizes(block: RowBlock) -> Array:
    """The bytes of each slice in a block."""
    samples = block.samples
    return np.asarray((samples[:, END] - samples[:, START]) * block.shards["width"][samples[:, SHARD]])
