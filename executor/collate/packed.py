"""Batches of packed tokens, for decoder-only models."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from planfeed.executor.batch import TRIM_MULTIPLE, BatchOptions, chosen_outputs, round_up
from planfeed.executor.collate.packed_kernel import PLANES, fill
from planfeed.executor.read.mapped import Reader
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import Layout

_OUTPUTS = (*PLANES, "loss_mask", "cu_seqlens", "max_seqlen", "source_id")
# What transformers calls some of them in a flattened batch.
_FLAT_OUTPUTS = {
    **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], "cu_seqlens"),
    **dict.fromkeys(["max_length_q", "max_length_k"], "max_seqlen"),
    "seq_idx": "sequence_id",
}


class PackedCollator:
    def __init__(self, layout: Layout, outputs: Iterable[str] | None, style: BatchOptions) -> None:
        default = ("input_ids", "shift_labels" if style.context_split else "labels", "position_ids")
        self.names = chosen_outputs(outputs, default, (*_OUTPUTS, *(_FLAT_OUTPUTS if style.flatten else ())))
        if style.context_split and "labels" in self.names:
            raise PlanfeedError(
                "A model that shifts `labels` after a context split gets wrong targets at each cut. "
                "Ask for `shift_labels` instead."
            )
        if style.flatten:
            style.refuse("flattened batches, which have no padding", "padding_side", "trim")
        needed = {"input_ids", *(_FLAT_OUTPUTS.get(name, name) for name in self.names)}
        self._planes = list(enumerate(name for name in PLANES if name in needed))
        self._kinds = np.array([PLANES.index(name) for _, name in self._planes])
        self._has_mask, self._has_sources = "loss_mask" in needed, "source_id" in needed
        self._has_segments = bool(needed & {"cu_seqlens", "max_seqlen"} or style.context_split)
        self._unwanted = (np.empty((0, 0), np.float32), np.empty(0, np.int32), np.empty(0, style.dtype))
        self._style, self._shape_varies = style, style.trim or style.flatten
        pads_left = style.padding_side == "left"
        self._options = (int(style.flatten), int(pads_left), layout.pad_id, int(style.ignore_index))

    def arrays(self, reader: Reader, slot: ScheduledBatch) -> dict[str, Any]:
        style, stage = self._style, slot.stage
        rows, width = self._shape(reader, slot) if self._shape_varies else (slot.rows, stage.seq_len)
        planes = np.empty((len(self._planes), rows, width), style.dtype)
        arrays: dict[str, Any] = {}
        for plane, name in self._planes:
            arrays[name] = planes[plane]
        loss_mask, cu_seqlens, source_id = self._unwanted
        if self._has_mask:
            arrays["loss_mask"] = loss_mask = np.empty((rows, width), np.float32)
        if self._has_segments:
            cu_seqlens = np.empty(rows * width + 1, np.int32)
            cu_seqlens[0] = 0
        if self._has_sources:
            source_id = np.empty(slot.rows, style.dtype)

        options = (slot.rows, stage.align, *self._options)
        segments = reader.run(fill, slot, options, self._kinds, planes, loss_mask, cu_seqlens, source_id)

        if self._has_segments:
            cu_seqlens = cu_seqlens[: segments + 1].copy()
            if style.context_split:
                kept = style.context_split.kept(width, cu_seqlens)
                arrays = {name: array.take(kept).reshape(rows, -1) for name, array in arrays.items()}
            arrays |= {"cu_seqlens": cu_seqlens, "max_seqlen": np.asarray(np.diff(cu_seqlens).max())}
        if self._has_sources:
            arrays["source_id"] = source_id
        for name in _FLAT_OUTPUTS.keys() & self.names if style.flatten else ():
            array = arrays[_FLAT_OUTPUTS[name]]
            arrays[name] = array.astype(np.int32) if array.ndim else int(array)
        return arrays

    def _shape(self, reader: Reader, slot: ScheduledBatch) -> tuple[int, int]:
        lengths, split = reader.row_lengths(slot), self._style.context_split
        multiple = math.lcm(slot.stage.align, split.pieces if split else 1)
        if self._style.flatten:  # A batch of empty rows keeps some padding, since models need a token.
            return 1, round_up(max(1, int(lengths.sum())), multiple)
        longest = round_up(int(lengths.max(initial=1)), math.lcm(multiple, TRIM_MULTIPLE))
        return slot.rows, min(longest, slot.stage.seq_len)
