"""The hot path: one call checks a batch's rows, fetches their tokens, and writes every output.

A row is a sequence of segments: one for each slice, which includes the gap that `align` leaves after
it, and one for the row's padding. A segment's token ids are written first, with `~id` for a token that
is no target. The other outputs are derived from those ids, and the ids are then made plain.
"""

from typing import NamedTuple

from planfeed.executor.read.kernel_helpers import (
    ALL_SHARDS,
    BAD_ROW,
    CACHE_LINE,
    FINE,
    PlainTuple,
    Request,
    check_request,
    fetch_ids,
    make_ids_plain,
    prefetch_slice,
    slice_length,
    slice_source,
)
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import inlined_helper, lean_kernel
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.row_block import RowBlock

# The outputs with an integer for each position are the planes of one array. A plane's kind is its index
# here. The ids are always needed, and are the first plane.
PLANES = (
    "input_ids",
    "labels",
    "position_ids",
    "shift_labels",
    "attention_mask",
    "completion_mask",
    "sequence_id",
    "slice_id",
)
_IDS, _LABELS, _POSITIONS, _SHIFT_LABELS, _ATTENTION, _COMPLETION, _SEQUENCE_ID, _SLICE_ID = range(
    len(PLANES)
)


class FillOptions(NamedTuple):
    flattens: int  # 1 puts all rows end to end, and pads only the last
    pads_left: int  # 0 or 1
    sides: int  # 2 gives each row's first slice a row of its own, and then each row's second
    pad_id: int
    ignore_index: int


@inlined_helper
def _fill_plane(
    kind: int, ids: Array, tokens: int, sequence_id: int, slice_id: int, ignore_index: int, out: Array
) -> None:
    """Write one plane of a segment whose first `tokens` ids are real tokens."""
    if kind == _POSITIONS:
        for i in range(len(out)):
            out[i] = i
    elif kind == _ATTENTION:
        for i in range(len(out)):
            out[i] = i < tokens
    elif kind == _COMPLETION:
        for i in range(len(out)):
            out[i] = ids[i] >= 0
        out[0] = 0  # as in the labels
    elif kind == _SEQUENCE_ID:
        _fill_with(out, sequence_id)
    elif kind == _SLICE_ID:
        _fill_with(out, slice_id)
    elif kind in (_LABELS, _SHIFT_LABELS):
        shift = int64(kind == _SHIFT_LABELS)
        for i in range(len(out) - shift):
            label = ids[i + shift]
            out[i] = label if label >= 0 else ignore_index
        # Nothing predicts a segment's first token, and its last token predicts nothing.
        out[len(out) - 1 if shift else 0] = ignore_index
    else:
        raise AssertionError("A name in PLANES has no branch in _fill_plane.")


@inlined_helper
def _fill_loss_mask(ids: Array, loss_mask: Array) -> None:
    for i in range(len(ids) - 1):
        loss_mask[i] = ids[i + 1] >= 0
    loss_mask[-1] = 0


@inlined_helper
def _fill_with(out: Array, value: int) -> None:
    for i in range(len(out)):
        out[i] = value


@inlined_helper
def _aligned(tokens: int, align: int) -> int:
    return tokens if align == 1 else (tokens + align - 1) // align * align


@lean_kernel
def fill(
    block_values: PlainTuple,
    handles: Array,
    buffer: Array,
    request_values: PlainTuple,
    option_values: PlainTuple,
    rows: int,
    align: int,
    kinds: Array,
    planes: Array,
    loss_mask: Array,
    cu_seqlens: Array,
    source_id: Array,
) -> tuple[int, int]:
    """Fill `planes`, which are of these `kinds`, and the other outputs that are not empty.

    Of each side's `rows`, those beyond the request's are empty. The result is the number of segments.
    """
    block = RowBlock(*block_values)
    request = Request(*request_values)
    options = FillOptions(*option_values)
    status, index = check_request(block, handles, request)
    if status != FINE:
        return status, index

    samples = block.samples
    width = planes.shape[2]
    first_slice = block.boundaries[request.first_row]
    last_slice = block.boundaries[request.last_row]
    segments = end = int64(0)  # With a literal here, helpers would be compiled twice.
    slices_per_side = (last_slice - first_slice) // options.sides
    for row in range(options.sides * rows):
        side = int64(row >= rows)
        row_in_block = request.first_row + row - side * rows
        first = last = last_slice
        if row_in_block < request.last_row:
            first, last = block.boundaries[row_in_block], block.boundaries[row_in_block + 1]
        if options.sides == 2 and first < last:
            if last - first != 2:
                return BAD_ROW, row_in_block
            first, last = first + side, first + side + 1
        out_row = 0 if options.flattens else row
        if not options.flattens:
            end = int64(0)

        padding = width - end
        for i in range(first, last):
            padding -= _aligned(slice_length(samples, i), align)
        if padding < 0:
            return BAD_ROW, row_in_block
        if options.flattens and row < rows - 1:
            padding = 0

        # The row's slices, with one more index before or after them for the padding.
        for i in range(first - options.pads_left, last + 1 - options.pads_left):
            is_slice = first <= i < last
            tokens = slice_length(samples, i) if is_slice else 0
            start = end
            end += _aligned(tokens, align) if is_slice else padding
            ids = planes[_IDS, out_row, start:end]
            if is_slice and request.first_shard <= samples[i, SHARD] < request.last_shard:
                if i + 1 < last_slice:
                    prefetch_slice(block, handles, i + 1, CACHE_LINE)
                status = fetch_ids(block, handles, buffer, i, ids[:tokens])
                if status != FINE:
                    return status, i
            if request.last_shard < ALL_SHARDS or start == end:
                continue  # A later call derives the outputs, or the row has no padding.

            pads = ids[tokens:]
            _fill_with(pads, ~options.pad_id)
            sequence_id = slice_id = int64(-1)
            if is_slice:
                sequence_id = segments if options.flattens else i - first
                slice_id = side * slices_per_side + (i - first_slice) // options.sides
            for plane in range(1, len(kinds)):
                out = planes[plane, out_row, start:end]
                _fill_plane(kinds[plane], ids, tokens, sequence_id, slice_id, options.ignore_index, out)
            if len(loss_mask):
                _fill_loss_mask(ids, loss_mask[out_row, start:end])
            has_non_targets = is_slice and block.shards[samples[i, SHARD]]["masked"]
            make_ids_plain(ids if has_non_targets else pads)
            segments += 1
            if len(cu_seqlens):
                cu_seqlens[segments] = out_row * width + end
        if len(source_id):
            source_id[row] = slice_source(block, first) if last > first else -1
    return FINE, segments
