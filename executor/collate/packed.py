"""Batches for decoder-only models: of packed tokens, or of preference pairs.

B rows of one pair each give a batch of 2B rows, with all the chosen sequences first.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from planfeed.executor.collate.options import TRIM_MULTIPLE, BatchOptions, round_up
from planfeed.executor.collate.outputs import outputs_of
from planfeed.executor.collate.packed_kernel import PLANES, FillOptions, fill
from planfeed.executor.read.reader import Reader
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import Layout


class PackedCollator:
    """Allocates the chosen outputs, and has one kernel call fill them."""

    def __init__(self, layout: Layout, names: Collection[str], options: BatchOptions) -> None:
        if layout.holds_pairs:
            options.refuse("preference pairs, whose loss needs whole sequences", "context_split")
        if layout.one_pair_a_row and options.flatten:
            raise PlanfeedError(
                "flatten= does not apply to pairs under `packing: none`, whose sides are told apart by their "
                "rows. Leave it out, or plan with `packing: best_fit`."
            )
        if options.context_split and "labels" in names:
            raise PlanfeedError(
                "A model that shifts `labels` after a context split gets wrong targets at each cut. "
                "Ask for `shift_labels` instead."
            )
        if options.flatten:
            options.refuse("flattened batches, which have no padding", "padding_side", "trim")
        self._options = options
        self._outputs = outputs = outputs_of(layout)
        self._sides = layout.sides
        self._shape_varies = options.trim or options.flatten
        fill_options = FillOptions(
            flattens=int(options.flatten),
            pads_left=int(options.padding_side == "left"),
            sides=layout.sides,
            pad_id=layout.pad_id,
            ignore_index=int(options.ignore_index),
        )
        self._fill_options = tuple(fill_options)
        self._aliases = {name: source for name in names if (source := outputs[name].alias_of)}

        needed = {"input_ids", *names, *self._aliases.values()}
        self._plane_names = [name for name in PLANES if name in needed]
        self._plane_kinds = np.array([PLANES.index(name) for name in self._plane_names])
        self._needs_loss_mask = "loss_mask" in needed
        self._needs_source_id = "source_id" in needed
        self._needs_segments = bool(needed & {"cu_seqlens", "max_seqlen"} or options.context_split)
        # The kernel skips an output whose array is empty.
        self._skipped = (np.empty((0, 0), np.float32), np.empty(0, np.int32), np.empty(0, options.dtype))

    def arrays(self, reader: Reader, scheduled: ScheduledBatch) -> dict[str, Any]:
        options = self._options
        stage = scheduled.stage
        all_rows = self._sides * scheduled.rows  # before any flattening
        rows, width = (
            self._fitted_shape(reader, scheduled) if self._shape_varies else (all_rows, stage.seq_len)
        )
        planes = np.empty((len(self._plane_names), rows, width), options.dtype)
        arrays: dict[str, Any] = {}
        for plane, name in enumerate(self._plane_names):  # Indexing is quicker than iterating over an array.
            arrays[name] = planes[plane]
        loss_mask, cu_seqlens, source_id = self._skipped
        if self._needs_loss_mask:
            arrays["loss_mask"] = loss_mask = np.empty((rows, width), np.float32)
        if self._needs_source_id:
            arrays["source_id"] = source_id = np.empty(all_rows, options.dtype)
        if self._needs_segments:
            cu_seqlens = np.empty(rows * width + 1, np.int32)  # room for a segment at every position
            cu_seqlens[0] = 0

        segments = reader.run(
            fill,
            scheduled,
            self._fill_options,
            scheduled.rows,
            stage.align,
            self._plane_kinds,
            planes,
            loss_mask,
            cu_seqlens,
            source_id,
        )

        if self._needs_segments:
            arrays["cu_seqlens"] = cu_seqlens = cu_seqlens[: segments + 1].copy()
            arrays["max_seqlen"] = np.asarray(np.diff(cu_seqlens).max())
        if options.context_split:
            kept = options.context_split.kept_positions(width, cu_seqlens)
            for name, array in arrays.items():
                if self._outputs[name].per == "position":
                    arrays[name] = array.take(kept).reshape(rows, -1)
        for alias, source in self._aliases.items():  # transformers takes int32 arrays and plain integers.
            array = arrays[source]
            arrays[alias] = array.astype(np.int32) if array.ndim else int(array)
        return arrays

    def _fitted_shape(self, reader: Reader, scheduled: ScheduledBatch) -> tuple[int, int]:
        """The rows and width of a trimmed or flattened batch, before any context split."""
        options = self._options
        lengths = reader.rows.row_lengths(scheduled)
        split = options.context_split
        multiple = math.lcm(scheduled.stage.align, split.parts if split else 1)
        if options.flatten:  # A batch of empty rows keeps some padding, since models need a token.
            return 1, round_up(max(1, int(lengths.sum())), multiple)
        longest = round_up(int(lengths.max(initial=1)), math.lcm(multiple, TRIM_MULTIPLE))
        return self._sides * scheduled.rows, min(longest, scheduled.stage.seq_len)
