"""Batches for encoder-decoder models. A row is two slices of one record: a context and a target."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from planfeed.executor.batch import TRIM_MULTIPLE, BatchOptions, chosen_outputs, round_up
from planfeed.executor.read.kernel_helpers import (
    BAD_SLICE,
    FINE,
    Request,
    check_request,
    fetch_ids,
    slice_length,
)
from planfeed.executor.read.mapped import Reader
from planfeed.executor.read.record_rows import slices_due
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.formats.plan.manifest import Layout
from planfeed.formats.plan.row_block import RowBlock

_OUTPUTS = ("input_ids", "attention_mask", "labels", "decoder_input_ids", "decoder_attention_mask")


class EncoderDecoderCollator:
    def __init__(self, layout: Layout, outputs: Iterable[str] | None, style: BatchOptions) -> None:
        self.names = chosen_outputs(outputs, _OUTPUTS, (*_OUTPUTS, "source_id"))
        style.refuse("encoder-decoder pairs", "flatten", "context_split")
        self._layout, self._style = layout, style

    def arrays(self, reader: Reader, slot: ScheduledBatch) -> dict[str, Any]:
        layout, style, seq_len = self._layout, self._style, slot.stage.seq_len
        pads_left = style.padding_side == "left"
        sides, source_id = np.full((2, slot.rows, seq_len), -1), np.full(slot.rows, -1)
        reader.run(_fetch_pairs, slot, pads_left, layout.eos_id, sides, source_id)
        context, target = sides
        if style.trim:
            longest = (sides >= 0).sum(axis=2).max(axis=1, initial=1)
            widths = [min(seq_len, round_up(int(tokens), TRIM_MULTIPLE)) for tokens in longest]
            context = context[:, -widths[0] :] if pads_left else context[:, : widths[0]]
            target = target[:, : widths[1]]
        previous = np.roll(np.where(target >= 0, target, layout.pad_id), 1, axis=1)
        previous[:, 0] = layout.decoder_start_id
        arrays = {
            "input_ids": np.where(context >= 0, context, layout.pad_id),
            "attention_mask": context >= 0,
            "labels": np.where(target >= 0, target, style.ignore_index),
            "decoder_input_ids": previous,
            "decoder_attention_mask": target >= 0,
            "source_id": source_id,
        }
        return {name: arrays[name].astype(style.dtype, copy=False) for name in self.names}


@lean_kernel
def _fetch_pairs(
    plan: RowBlock,
    handles: Array,
    buffer: Array,
    request: Request,
    pads_left: bool,
    eos_id: int,
    sides: Array,
    source_id: Array,
) -> tuple[int, int]:
    """Write each row's context to `sides[0]` and its target to `sides[1]`, and leave the padding as it is."""
    samples, seq_len = plan.samples, sides.shape[2]
    status, number = check_request(plan, handles, request)
    if status != FINE:
        return status, number
    for row in range(len(source_id)):
        first, last = slices_due(plan, request, row)
        if first == last:
            continue
        for side in range(2):
            if last - first != 2 or slice_length(samples, first + side) > seq_len:
                return BAD_SLICE, first
            tokens = slice_length(samples, first + side)
            start = seq_len - tokens if pads_left and side == 0 else 0
            ids = sides[side, row, start : start + tokens]
            status = fetch_ids(plan, handles, buffer, first + side, ids)
            if status != FINE:
                return status, first + side
            for column in range(tokens):
                ids[column] ^= ids[column] >> 31  # A token that is no target came as `~id`.
            # A whole target ends in EOS already. A whole context ends where the target starts.
            if side == 1 or samples[first, END] < samples[first + 1, START]:
                ids[tokens - 1] = eos_id
        source_id[row] = plan.shards[samples[first, SHARD]]["source"]
    return FINE, 0
