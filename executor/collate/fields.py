"""Batches of fixed-shape fields, for models of any kind."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from planfeed.executor.batch import BatchOptions, chosen_outputs
from planfeed.executor.read.kernel_helpers import BAD_READ, BAD_SLICE, FINE, Request, check_request, locate
from planfeed.executor.read.mapped import Reader
from planfeed.executor.read.record_rows import slices_due
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import array_at, lean_kernel
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.manifest import Layout
from planfeed.formats.plan.row_block import RowBlock
from planfeed.formats.shards.shard import FIELD_DTYPES


class FieldCollator:
    def __init__(self, layout: Layout, outputs: Iterable[str] | None, style: BatchOptions) -> None:
        default = (*(field.name for field in layout.fields), "row_mask")
        self.names = chosen_outputs(outputs, default, dict.fromkeys([*default, "source_id"]))
        style.refuse("fields", "padding_side", "trim", "flatten", "context_split")
        self._fields, self._dtype = layout.fields, style.dtype
        self._sizes = np.array([field.size for field in layout.fields])

    def arrays(self, reader: Reader, slot: ScheduledBatch) -> dict[str, Any]:
        values = [np.zeros((slot.rows, *field.shape), FIELD_DTYPES[field.dtype]) for field in self._fields]
        source_id = np.full(slot.rows, -1)
        reader.run(_gather, slot, self._sizes, np.array([each.ctypes.data for each in values]), source_id)
        arrays = {field.name: each for field, each in zip(self._fields, values, strict=True)}
        return {"source_id": source_id.astype(self._dtype), "row_mask": source_id >= 0, **arrays}


@lean_kernel
def _gather(
    plan: RowBlock,
    handles: Array,
    buffer: Array,
    request: Request,
    sizes: Array,
    addresses: Array,
    source_id: Array,
) -> tuple[int, int]:
    """Deal each row's one record out to the arrays at `addresses`, `sizes` bytes to each."""
    status, number = check_request(plan, handles, request)
    if status != FINE:
        return status, number
    width = 0
    for size in sizes:
        width += size
    for row in range(len(source_id)):
        i, last = slices_due(plan, request, row)
        if i == last:
            continue
        shard, address = plan.shards[plan.samples[i, SHARD]], locate(plan, handles, buffer, i)
        if shard["width"] != width:
            return BAD_SLICE, i
        if not address:
            return BAD_READ, i
        for field in range(len(sizes)):
            source = array_at(address, sizes[field], np.uint8)
            out = array_at(addresses[field] + row * sizes[field], sizes[field], np.uint8)
            for byte in range(len(out)):
                out[byte] = source[byte]
            address += sizes[field]
        source_id[row] = shard["source"]
    return FINE, 0
