"""What the kernels share whose rows hold one record each, and so come from one shard."""

from planfeed.executor.read.kernel_helpers import Request
from planfeed.formats.common.jit import helper
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.row_block import RowBlock


@helper
def slices_due(plan: RowBlock, request: Request, row: int) -> tuple[int, int]:
    """The slices `first:last` of a batch's row: none if it is empty, or if another call reads its shard."""
    _, first_row, last_row, _, low, high = request
    if first_row + row >= last_row:
        return 0, 0
    first, last = plan.boundaries[first_row + row], plan.boundaries[first_row + row + 1]
    return (first, last) if first < last and low <= plan.samples[first, SHARD] < high else (0, 0)
