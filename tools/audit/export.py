"""A plan as a table of its slices."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from planfeed.executor.view import PlanView, StepBlock
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import END, RECORD, SHARD, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.shards.shard import ColumnType
from planfeed.planner.explain import check_stored
from planfeed.tools.audit.record_columns import RecordColumns, column_types, record_keys
from planfeed.tools.audit.tables import name_column, write_parquet
from planfeed.tools.output_kinds import TABLE
from planfeed.tools.outputs import outside_of, writing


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
