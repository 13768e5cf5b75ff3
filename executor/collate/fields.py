"""Batches of fixed-shape fields, for models of any kind."""

from collections.abc import Collection
from typing import Any

import numpy as np

from planfeed.executor.collate.options import BatchOptions
from planfeed.executor.read.kernel_helpers import (
    BAD_READ,
    BAD_SLICE,
    FINE,
    PlainTuple,
    Request,
    check_request,
    locate,
    record_slices,
    slice_source,
)
from planfeed.executor.read.reader import Reader
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import array_at
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.manifest import Layout
from planfeed.formats.plan.row_block import RowBlock
from planfeed.formats.shards.shard import FIELD_DTYPES


class FieldCollator:
    def __init__(self, layout: Layout, names: Collection[str], options: BatchOptions) -> None:
        options.refuse("fields", "padding_side", "trim", "flatten", "context_split")
        self._fields = layout.fields
        self._dtype = options.dtype
        self._needs_slice_id = "slice_id" in names
        self._sizes = np.array([field.size for field in layout.fields])

    def arrays(self, reader: Reader, scheduled: ScheduledBatch) -> dict[str, Any]:
        values = [
            np.zeros((scheduled.rows, *field.shape), FIELD_DTYPES[field.dtype]) for field in self._fields
        ]
        source_id = np.full(scheduled.rows, -1)
        addresses = np.array([array.ctypes.data for array in values])
        reader.run(_copy_fields, scheduled, self._sizes, addresses, source_id)
        row_mask = source_id >= 0
        arrays = {"source_id": source_id.astype(self._dtype), "row_mask": row_mask}
        if self._needs_slice_id:
            arrays["slice_id"] = np.where(row_mask, np.cumsum(row_mask) - 1, -1).astype(self._dtype)
        return arrays | {field.name: array for field, array in zip(self._fields, values, strict=True)}


@lean_kernel
def _copy_fields(
    block_values: PlainTuple,
    handles: Array,
    buffer: Array,
    request_values: PlainTuple,
    sizes: Array,
    addresses: Array,
    source_id: Array,
) -> tuple[int, int]:
    """Copy each row's record to the fields' arrays at `addresses`. Field f takes `sizes[f]` bytes a row."""
    block = RowBlock(*block_values)
    request = Request(*request_values)
    status, index = check_request(block, handles, request)
    if status != FINE:
        return status, index
    record_bytes = 0
    for size in sizes:
        record_bytes += size
    for row in range(len(source_id)):
        i, last = record_slices(block, request, row)
        if i == last:
            continue
        shard = block.shards[block.samples[i, SHARD]]
        address = locate(block, handles, buffer, i)
        if shard["width"] != record_bytes:
            return BAD_SLICE, i
        if not address:
            return BAD_READ, i
        for field in range(len(sizes)):
            source = array_at(address, sizes[field], np.uint8)
            out = array_at(addresses[field] + row * sizes[field], sizes[field], np.uint8)
            for byte in range(len(out)):
                out[byte] = source[byte]
            address += sizes[field]
        source_id[row] = slice_source(block, i)
    return FINE, 0
