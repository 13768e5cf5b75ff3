"""The run: stage after stage, from the sources' streams to finalized steps.

The calling thread orders, packs and mixes. A second thread follows it, and balances, finalizes and hands on
each chunk of steps.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import SerialWorker
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import Account, Imbalance, Layout, StageSummary, StepRun
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.stage_filter import NO_FILTER, StageFilter, epoch_size
from planfeed.planner.config.run import Config, Stage, data_parallel_size
from planfeed.planner.slices import Rows, RowShape
from planfeed.planner.steps.balance.bands import Bands
from planfeed.planner.steps.balance.within_steps import Balancer
from planfeed.planner.steps.batch_columns import BatchColumnLookup
from planfeed.planner.steps.finalize import Finalizer, FinalSteps
from planfeed.planner.steps.mix import Mixer
from planfeed.planner.steps.packing.too_long import after_dropped_starts
from planfeed.planner.steps.skip import Skipper
from planfeed.planner.steps.source_stream import SourceStream
from planfeed.planner.steps.token_accounts import close_accounts, cut_records_note, missed_shares_note
from planfeed.planner.steps.weights import Weigher

CHUNKS_BEHIND = 2  # mixed, and not yet finalized and written


@dataclass(frozen=True)
class Run:
    """What the manifest needs to know of a run, once all its steps are made."""

    stages: list[StageSummary]
    accounts: dict[str, Account]
    finalizer: Finalizer
    imbalance: Imbalance | None
    imported: dict[str, int] | None = None
    order_notes: Sequence[str] = ()
    groups: dict[str, Account] = field(default_factory=dict)  # of the sources with `split_by`


class StepSink(Protocol):
    """Receives a run as it is made. The calls come in order and never overlap, but not from one thread."""

    def begin_stage(self) -> None: ...

    def add_steps(self, steps: FinalSteps) -> None: ...

    def add_skipped(self, samples: Array) -> None:
        """Take the slices of steps in `skip_steps`, as items of skipped.npy."""


def plan_run(
    config: Config,
    catalog: Catalog,
    table: Array,
    filters: Iterable[Mapping[str, StageFilter]],
    columns: BatchColumnLookup,
    layout: Layout,
    sink: StepSink,
    holdout: str | None = None,
) -> Run:
    """Make every step, and hand them to `sink` a few at a time.

    `filters` has those of each stage, by source. `holdout` names the part that the run evaluates, if any.
    """
    streams = [SourceStream(config, name, catalog) for name in config.sources]
    mixer = Mixer(streams, catalog.membership)
    weigher = Weigher(config, catalog)
    skipper = Skipper(config, catalog.membership)
    balancer = Balancer(data_parallel_size(config))
    finalizer = Finalizer(catalog, table)

    def finish(rows: Rows, batch_size: int, stage: Stage, reorder: bool, as_mixed: Array | None) -> None:
        balanced = balancer.balance(rows, batch_size, stage, reorder=reorder, costs_as_mixed=as_mixed)
        shape_key = layout.shape_key(stage.seq_len, stage.align, columns.types)
        cells = columns.cells_of(balanced.slices)
        sink.add_steps(finalizer.finalize(balanced, batch_size, shape_key, cells, bool(stage.group_size)))
        shape = RowShape(stage.seq_len, stage.packing, stage.align)
        finalizer.count_records(after_dropped_starts(balanced.slices, catalog, shape))

    summaries = []
    order_notes = []
    stages = zip(config.stage_names, config.stages, filters, strict=True)
    for number, (name, stage, stage_filters) in enumerate(stages):
        sink.begin_stage()
        shape = RowShape(stage.seq_len, stage.packing, stage.align)
        order_version = config.stage_order_version(number)
        for stream in streams:
            stream.reshape(shape, stage_filters[stream.name], order_version)
        weights = weigher.whole_weights(number, stage_filters, stage.mix)
        if holdout is not None:
            weights = _weights_of_sources_with_rows(weights, streams, holdout)
        ramp_to = (
            weigher.whole_weights(number, stage_filters, stage.ramp_to, "ramp_to") if stage.ramp_to else {}
        )
        mixed = weights | {source: 0 for source in ramp_to if source not in weights}
        columns.begin_stage(stage, {catalog.membership.listed_as[source] for source in mixed})
        bands = Bands(stage.group_size, stage, layout.sides, config.limits) if stage.group_size else None
        is_shuffled = all(config.sources[source].shuffle for source in mixed)
        reorder = bool(stage.balance) and is_shuffled and bands is None

        first_step = finalizer.steps
        tokens_before = finalizer.tally["tokens"].copy()
        steps_of_size: dict[int, int] = defaultdict(int)
        with SerialWorker("finalize", CHUNKS_BEHIND) as follower:
            for rows, batch_size in mixer.steps(name, stage, weights, ramp_to, bands, order_version):
                for chunk, is_skipped in skipper.split(rows, batch_size):
                    as_mixed = None if bands is None else bands.take_costs_as_mixed(len(chunk))
                    if is_skipped:
                        follower.call(sink.add_skipped, _as_samples(chunk.slices))
                    else:
                        follower.call(finish, chunk, batch_size, stage, reorder, as_mixed)
                        steps_of_size[batch_size] += len(chunk) // batch_size
        tokens = dict(zip(config.sources, (finalizer.tally["tokens"] - tokens_before).tolist(), strict=True))
        summary = StageSummary(
            name=name,
            first_step=first_step,
            steps=finalizer.steps - first_step,
            seq_len=stage.seq_len,
            packing=stage.packing,
            align=stage.align,
            micro_batch_size=stage.micro_batch_size,
            hidden_size=stage.hidden_size,
            group_size=stage.group_size,
            batch_columns=columns.types,
            spans=[StepRun(steps, size) for size, steps in steps_of_size.items()],
            mix=mixed,
            ramp_to=ramp_to,
            tokens={source: tokens[source] for source in mixed},
        )
        summaries.append(_with_filtered_sizes(summary, catalog, stage_filters))
        order_notes += cut_records_note(name, streams, tokens)
    order_notes += missed_shares_note(mixer.missed_shares())
    skipper.check(finalizer.steps)

    accounts, groups = close_accounts(catalog, streams, finalizer.tally, skipper.drops)
    return Run(summaries, accounts, finalizer, balancer.imbalance(), order_notes=order_notes, groups=groups)


def _with_filtered_sizes(
    stage: StageSummary, catalog: Catalog, filters: Mapping[str, StageFilter]
) -> StageSummary:
    """Add what the summary needs to explain a stage's padding. It takes a pass over each filtered source."""
    if not stage.is_padded:
        return stage
    names = [name for name in stage.mix if not filters[name].keeps_same_records(NO_FILTER)]
    return replace(stage, filtered={name: epoch_size(catalog, name, filters[name]) for name in names})


def _as_samples(slices: Array) -> Array:
    """Slices in the form of samples.npy."""
    return np.stack([slices[name] for name in ("shard", "record", "start", "end")], axis=1)


def _weights_of_sources_with_rows(
    weights: dict[str, int], streams: Sequence[SourceStream], name: str
) -> dict[str, int]:
    """An evaluation's weights, without the sources whose held-out records are all dropped as too long."""
    with_rows = {each.name for each in streams if each.name in weights and each.has_rows_in_first_epoch()}
    if not with_rows:
        raise PlanfeedError(
            f"holdout.{name}: all its records are longer than the first stage's seq_len, and are left out. "
            "Give it a larger share, or change `too_long`."
        )
    return {source: weight for source, weight in weights.items() if source in with_rows}
