"""The hot path: one call checks a batch's rows, fetches their tokens, and writes every output."""

from planfeed.executor.read.kernel_helpers import (
    ALL_SHARDS,
    BAD_ROW,
    CACHE_LINE,
    FINE,
    Request,
    check_request,
    fetch_ids,
    slice_length,
    warm,
)
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import helper, int64, lean_kernel
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.row_block import RowBlock

# The outputs with an integer for each position are the planes of one array. The ids are always the first.
PLANES = ("input_ids", "labels", "position_ids", "shift_labels", "attention_mask", "sequence_id")
_IDS, _LABELS, _POSITIONS, _SHIFTED, _ATTENTION, _SEQUENCE = range(6)


@helper
def _derive(kind: int, ids: Array, tokens: int, number: int, ignore: int, out: Array) -> None:
    """Write one plane of a segment from its ids, in which a token that is no target is still `~id`."""
    if kind == _POSITIONS:
        for i in range(len(out)):
            out[i] = i
    elif kind >= _ATTENTION:
        for i in range(len(out)):
            out[i] = i < tokens if kind == _ATTENTION else number
    else:
        shift = int64(kind == _SHIFTED)
        for i in range(len(out) - shift):
            label = ids[i + shift]
            out[i] = label if label >= 0 else ignore
        out[len(out) - 1 if shift else 0] = ignore


@helper
def _weigh(ids: Array, loss_mask: Array) -> None:
    for i in range(len(ids) - 1):
        loss_mask[i] = ids[i + 1] >= 0
    loss_mask[-1] = 0


@helper
def _set(out: Array, value: int) -> None:
    for i in range(len(out)):
        out[i] = value


@helper
def _unmark(ids: Array) -> None:
    for i in range(len(ids)):
        value = ids[i]
        ids[i] = value ^ value >> 31


@helper
def _aligned(tokens: int, align: int) -> int:
    return tokens if align == 1 else (tokens + align - 1) // align * align


@lean_kernel
def fill(
    plan: RowBlock,
    handles: Array,
    buffer: Array,
    request: Request,
    style: tuple[int, int, int, int, int, int],
    kinds: Array,
    planes: Array,
    loss_mask: Array,
    cu_seqlens: Array,
    source_id: Array,
) -> tuple[int, int]:
    """Fill the planes, of these `kinds`, and the other outputs that have elements. Returns the segments.

    Rows past the request's are empty. A flattened batch has its rows end to end, and pads only the last.
    """
    boundaries, samples, shards = plan.boundaries, plan.samples, plan.shards
    _, first_row, last_row, _, low, high = request
    rows, align, flattens, pads_left, pad_id, ignore = style
    status, number = check_request(plan, handles, request)
    if status != FINE:
        return status, number

    width, last_slice = planes.shape[2], boundaries[last_row]
    segments = end = int64(0)  # With a literal here, helpers would be compiled twice.
    for row in range(rows):
        first = last = last_slice
        if first_row + row < last_row:
            first, last = boundaries[first_row + row], boundaries[first_row + row + 1]
        line, end = (0, end) if flattens else (row, 0)
        padding = width - end
        for i in range(first, last):
            padding -= _aligned(slice_length(samples, i), align)
        if padding < 0:
            return BAD_ROW, first_row + row
        if flattens and row < rows - 1:
            padding = 0
        for i in range(first - pads_left, last + 1 - pads_left):  # One turn is for the padding.
            is_slice = first <= i < last
            tokens = slice_length(samples, i) if is_slice else 0
            start, end = end, end + (_aligned(tokens, align) if is_slice else padding)
            ids = planes[0, line, start:end]
            if is_slice and low <= samples[i, SHARD] < high:
                if i + 1 < last_slice:
                    warm(plan, handles, i + 1, CACHE_LINE)
                status = fetch_ids(plan, handles, buffer, i, ids[:tokens])
                if status != FINE:
                    return status, i
            if high < ALL_SHARDS or start == end:
                continue
            pads = ids[tokens:]
            _set(pads, ~pad_id)
            number = -1 if not is_slice else segments if flattens else i - first
            for plane in range(1, len(kinds)):
                _derive(kinds[plane], ids, tokens, number, ignore, planes[plane, line, start:end])
            if len(loss_mask):
                _weigh(ids, loss_mask[line, start:end])
            _unmark(ids if is_slice and shards[samples[i, SHARD]]["masked"] else pads)
            segments += 1
            if len(cu_seqlens):
                cu_seqlens[segments] = line * width + end
        if len(source_id):
            source_id[row] = int64(shards[samples[first, SHARD]]["source"]) if last > first else -1
    return FINE, segments
