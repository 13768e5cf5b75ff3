"""Batches for encoder-decoder models. A row is two slices of one record: a context and a target."""

from collections.abc import Collection
from typing import Any

import numpy as np

from planfeed.executor.collate.options import TRIM_MULTIPLE, BatchOptions, round_up
from planfeed.executor.read.kernel_helpers import (
    BAD_SLICE,
    FINE,
    PlainTuple,
    Request,
    check_request,
    fetch_ids,
    make_ids_plain,
    record_slices,
    slice_length,
    slice_source,
)
from planfeed.executor.read.reader import Reader
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.checksums import END, START
from planfeed.formats.plan.manifest import Layout
from planfeed.formats.plan.row_block import RowBlock

_CONTEXT, _TARGET = range(2)  # the sides of a row
_PADDING = -1


class EncoderDecoderCollator:
    def __init__(self, layout: Layout, names: Collection[str], options: BatchOptions) -> None:
        options.refuse("encoder-decoder pairs", "flatten", "context_split")
        self._layout = layout
        self._names = names
        self._options = options

    def arrays(self, reader: Reader, scheduled: ScheduledBatch) -> dict[str, Any]:
        layout = self._layout
        options = self._options
        seq_len = scheduled.stage.seq_len
        pads_left = options.padding_side == "left"
        sides = np.full((2, scheduled.rows, seq_len), _PADDING)
        source_id = np.full(scheduled.rows, -1)
        reader.run(_fetch_pairs, scheduled, pads_left, layout.eos_id, sides, source_id)
        context, target = sides
        if options.trim:
            longest = (sides >= 0).sum(axis=2).max(axis=1, initial=1)
            widths = [min(seq_len, round_up(int(tokens), TRIM_MULTIPLE)) for tokens in longest]
            context = context[:, -widths[_CONTEXT] :] if pads_left else context[:, : widths[_CONTEXT]]
            target = target[:, : widths[_TARGET]]
        decoder_input_ids = np.roll(np.where(target >= 0, target, layout.pad_id), 1, axis=1)
        decoder_input_ids[:, 0] = layout.decoder_start_id
        arrays = {
            "input_ids": np.where(context >= 0, context, layout.pad_id),
            "attention_mask": context >= 0,
            "labels": np.where(target >= 0, target, options.ignore_index),
            "decoder_input_ids": decoder_input_ids,
            "decoder_attention_mask": target >= 0,
            "source_id": source_id,
        }
        if "slice_id" in self._names:  # It has the shape of `input_ids`, so it numbers the contexts.
            context_slices = 2 * (np.cumsum(source_id >= 0) - 1)
            arrays["slice_id"] = np.where(context >= 0, context_slices[:, None], -1)
        return {name: arrays[name].astype(options.dtype, copy=False) for name in self._names}


@lean_kernel
def _fetch_pairs(
    block_values: PlainTuple,
    handles: Array,
    buffer: Array,
    request_values: PlainTuple,
    pads_left: bool,
    eos_id: int,
    sides: Array,
    source_id: Array,
) -> tuple[int, int]:
    """Write each row's context and target to `sides`, and leave the padding as it is."""
    block = RowBlock(*block_values)
    request = Request(*request_values)
    samples = block.samples
    seq_len = sides.shape[2]
    status, index = check_request(block, handles, request)
    if status != FINE:
        return status, index
    for row in range(len(source_id)):
        first, last = record_slices(block, request, row)
        if first == last:
            continue
        for side in range(2):
            if last - first != 2 or slice_length(samples, first + side) > seq_len:
                return BAD_SLICE, first
            tokens = slice_length(samples, first + side)
            start = seq_len - tokens if pads_left and side == _CONTEXT else 0
            ids = sides[side, row, start : start + tokens]
            status = fetch_ids(block, handles, buffer, first + side, ids)
            if status != FINE:
                return status, first + side
            make_ids_plain(ids)
            # A truncated side gets EOS as its last token. A whole target ends in EOS anyway, and a
            # context is whole if it ends where the target starts.
            if side == _TARGET or samples[first, END] < samples[first + 1, START]:
                ids[tokens - 1] = eos_id
        source_id[row] = slice_source(block, first)
    return FINE, 0
