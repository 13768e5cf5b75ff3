"""A plan in other programs' formats: a table of its slices, or XTuner's packs."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from planfeed.executor.view import PlanView, StepBlock
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import END, RECORD, SHARD, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.shards.shard import ColumnType
from planfeed.formats.storage.npy import NpyWriter
from planfeed.planner.explain import check_stored
from planfeed.tools.audit.info import splits_turns
from planfeed.tools.audit.record_columns import RecordColumns, column_types, record_keys
from planfeed.tools.audit.tables import name_column, write_parquet
from planfeed.tools.output_kinds import PACKS, TABLE
from planfeed.tools.outputs import outside_of, writing

_XTUNER_SAMPLE_COLUMNS = 6  # file, record, a range of characters and a range of tokens


class XTunerSettings(NamedTuple):
    """What an XTuner job must be given to train on exported packs."""

    pack_max_length: int
    global_batch_size: int
    data_ranks: int
    short_pack_strategy: str


def slices_table(
    plan: Plan,
    *,
    steps: list[range] | None,
    rank: int | None,
    mesh: dict[str, int] | None,
    columns: list[str] | None,
) -> pa.Table:
    """The lines of the Parquet export that belong to some sorted ranges of steps and to one rank."""
    view = PlanView(plan, mesh)
    num_steps = plan.manifest.steps
    if steps and steps[-1].stop > num_steps:
        raise PlanfeedError(f"There is no step {steps[-1][-1]:,}: the plan has {num_steps:,}, from 0.")
    types = {} if columns == [] else column_types(plan)
    if columns:
        check_stored(columns, types)
        types = {name: types[name] for name in columns}

    if steps == []:  # One step gives the table its columns.
        table = pa.concat_tables(_tables(view, [view.step(0)], rank, types)).slice(0, 0)
    else:
        blocks = (block for each in steps or [range(num_steps)] for block in view.blocks(each))
        table = pa.concat_tables(_tables(view, blocks, rank, types))
    plain = [pa.string() if pa.types.is_dictionary(each) else each for each in table.schema.types]
    return table.cast(pa.schema(zip(table.column_names, plain, strict=True)))


def export_parquet(plan: Plan, output: str, *, mesh: dict[str, int] | None, force: bool) -> None:
    view = PlanView(plan, mesh)
    with writing(outside_of(plan, output), TABLE, force=force) as path:
        write_parquet(_tables(view, view, None, column_types(plan)), path)


def export_xtuner(plan: Plan, output: str, *, mesh: dict[str, int] | None, force: bool) -> XTunerSettings:
    view = PlanView(plan, mesh)
    with writing(outside_of(plan, output), PACKS, force=force) as path:
        return _write_xtuner(view, path)


def _tables(
    view: PlanView, blocks: Iterable[StepBlock], rank: int | None, types: dict[str, ColumnType]
) -> Iterator[pa.Table]:
    """The slices of some blocks, of one rank or of all, with the stored columns that `types` names."""
    data_rank = None if rank is None else view.data_rank_of(rank)
    with RecordColumns(view.plan, types) as stored:
        for block in blocks:
            slices = np.arange(len(block.samples))
            if rank is not None:
                slices = slices[view.row_coordinates(block, block.rows_of(slices))["data_rank"] == data_rank]
            table = _table(view, block, slices)
            if rank is not None:
                table = table.set_column(
                    table.column_names.index("rank"), "rank", [np.full(len(table), rank)]
                )
            yield from stored.added_to(table, record_keys(block.samples[slices]), types)


def _table(view: PlanView, block: StepBlock, slices: Array) -> pa.Table:
    """A line for each of some slices of a block."""
    samples = block.samples[slices].astype(np.int64)
    shards, shard_of_slice = np.unique(samples[:, SHARD], return_inverse=True)
    lines = [view.plan.shard(shard) for shard in shards.tolist()]
    sources, source_of_slice = np.unique(block.sources[slices], return_inverse=True)
    names = list(view.plan.manifest.sources)
    return pa.table(
        {
            **view.slice_coordinates(block, slices),
            "stage": name_column([block.stage.name], np.zeros(len(samples), int)),
            "source": name_column([names[source] for source in sources.tolist()], source_of_slice),
            "file": name_column([line.file for line in lines], shard_of_slice),
            "shard": samples[:, SHARD],
            "record": samples[:, RECORD],
            "start": samples[:, START],
            "end": samples[:, END],
        }
    )


def _write_xtuner(view: PlanView, folder: Path) -> XTunerSettings:
    plan = view.plan
    ranks = view.data_ranks
    stages = plan.manifest.stages
    shapes = {(stage.seq_len, stage.align, run.global_batch_size) for stage in stages for run in stage.spans}
    (seq_len, align, batch_size), *others = shapes
    if plan.manifest.layout.holds_pairs or splits_turns(plan.manifest):
        raise PlanfeedError(
            "XTuner makes one sequence of each record, so it cannot take preference pairs or `split_turns`. "
            "Export this plan --to parquet."
        )
    if others or align > 1 or batch_size % ranks or not plan.manifest.layout.is_packed:
        raise PlanfeedError(
            "XTuner takes packed tokens with one seq_len, one batch size that the data ranks divide, and no "
            "`align`. This plan is not like that. Export it --to parquet."
        )
    folder.mkdir()
    boundaries = NpyWriter(folder / "boundaries.npy", "<i8")
    samples = NpyWriter(folder / "samples.npy", "<i8", _XTUNER_SAMPLE_COLUMNS)
    order = NpyWriter(folder / "order.npy", "<i8")
    boundaries.append(np.zeros(1))
    for block in view:
        boundaries.append(samples.count + block.boundaries[1:])
        # A range of characters of -1:-1 stands for the record's whole text.
        samples.append(np.insert(block.samples.astype(np.int64), [START, START], -1, axis=1))
        # In XTuner rank r reads every `ranks`-th pack from r on. In a plan it reads consecutive rows.
        rows = np.arange(block.rows.start, block.rows.stop).reshape(-1, ranks, batch_size // ranks)
        order.append(rows.transpose(0, 2, 1).ravel())
    for writer in (boundaries, samples, order):
        writer.finish()
    paths = [str(plan.data_file(line)) for line in plan.lines()]
    (folder / "paths.json").write_text(json.dumps(paths, indent=1))
    short = "padding" if plan.manifest.padding else "error"
    return XTunerSettings(seq_len, batch_size, ranks, short)
