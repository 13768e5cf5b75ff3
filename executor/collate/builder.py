"""Putting a batch together: its collator's arrays, the outputs that describe its slices, and its scalars."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from planfeed.executor.batch import Batch
from planfeed.executor.collate.encoder_decoder import EncoderDecoderCollator
from planfeed.executor.collate.fields import FieldCollator
from planfeed.executor.collate.options import BatchOptions, Collator
from planfeed.executor.collate.outputs import choose_outputs, offered_outputs
from planfeed.executor.collate.packed import PackedCollator
from planfeed.executor.read.reader import Reader
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.batch_columns import column_views
from planfeed.formats.plan.checksums import RECORD, SHARD
from planfeed.formats.plan.manifest import Layout, Manifest, StageSummary
from planfeed.formats.plan.row_block import RowBlock

_COLLATORS: dict[str, Callable[[Layout, Collection[str], BatchOptions], Collator]] = {
    "decoder_only": PackedCollator,
    "preference": PackedCollator,
    "encoder_decoder": EncoderDecoderCollator,
    "fields": FieldCollator,
}


class BatchBuilder:
    """Builds batches with the chosen outputs, for one of `ranks` data ranks."""

    def __init__(
        self,
        manifest: Manifest,
        outputs: Iterable[str] | None,
        extra_outputs: Iterable[str],
        options: BatchOptions,
        ranks: int,
    ) -> None:
        offered = offered_outputs(manifest)
        self.names = choose_outputs(outputs, extra_outputs, offered, options)
        self._scalars = [name for name in self.names if offered[name].per == "step"]
        self._per_slice = [name for name in self.names if offered[name].per == "slice"]
        collated = [name for name in self.names if name not in (*self._scalars, *self._per_slice)]
        self._collator = _COLLATORS[manifest.layout.kind](manifest.layout, collated, options)
        self._dtype = options.dtype
        self._ranks = ranks
        self._stacks_sides = manifest.layout.one_pair_a_row
        # A batch lacks the columns that only other stages have.
        columns = {name for stage in manifest.stages for name in stage.batch_columns}
        self._names_in_stage = {
            stage.name: [name for name in self.names if name in stage.batch_columns or name not in columns]
            for stage in manifest.stages
        }
        # The latest block and stage, with the views of their columns. A mapped plan is always the same block.
        self._columns: tuple[RowBlock | None, StageSummary | None, dict[str, Array]] = (None, None, {})

    def build(self, reader: Reader, scheduled: ScheduledBatch) -> Batch:
        arrays = self._collator.arrays(reader, scheduled)
        if self._per_slice:
            self._describe_slices(reader, scheduled, arrays)
        batch = Batch()
        batch.step = scheduled.step
        batch.micro_step = scheduled.micro_step
        batch.ends_step = scheduled.ends_step
        batch.stage = scheduled.stage.name
        batch.loss_tokens = reader.rows.loss_tokens(scheduled)
        batch.loss_scale = self._ranks / (batch.loss_tokens or 1)
        for name in self._scalars:
            arrays[name] = np.asarray(getattr(batch, name))
        for name in self._names_in_stage[batch.stage]:
            batch[name] = arrays[name]
        return batch

    def _describe_slices(self, reader: Reader, scheduled: ScheduledBatch, arrays: dict[str, Any]) -> None:
        """Add the outputs with a value for each slice. The collator has already checked the rows."""
        block, slices = reader.rows.slices_of(scheduled)
        viewed_block, viewed_stage, columns = self._columns
        if viewed_block is not block or viewed_stage is not scheduled.stage:
            columns = column_views(block.cells, scheduled.stage.batch_columns)
            self._columns = block, scheduled.stage, columns
        for name in self._per_slice:
            if name in columns:
                arrays[name] = columns[name][slices].copy()
            elif name == "slice_source":
                arrays[name] = block.sources_of(slices).astype(self._dtype)
            elif name == "record_ids":
                arrays[name] = ids = block.samples[slices, SHARD : RECORD + 1].astype(self._dtype)
                if self._dtype == np.int32 and ids.min(initial=0) < 0:
                    raise PlanfeedError(f"record_ids of step {scheduled.step:,} need dtype=int64.")
            if self._stacks_sides:  # Slices follow the batch's rows: all the chosen, then all the rejected.
                arrays[name] = np.concatenate([arrays[name][::2], arrays[name][1::2]])
