"""A plan in other programs' formats: a table of its slices, or XTuner's packs."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from planfeed.executor.view import PlanView, StepBlock
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import END, RECORD, SHARD, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.npy import NpyWriter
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
    plan: Plan, *, steps: list[range] | None, rank: int | None, mesh: dict[str, int] | None
) -> pa.Table:
    """The lines of the Parquet export that belong to some sorted ranges of steps and to one rank."""
    view = PlanView(plan, mesh)
    data_rank = None if rank is None else view.data_rank_of(rank)
    num_steps = plan.manifest.steps
    if steps and steps[-1].stop > num_steps:
        raise PlanfeedError(f"There is no step {steps[-1][-1]:,}: the plan has {num_steps:,}, from 0.")

    def table_of(block: StepBlock) -> pa.Table:
        slices = np.arange(len(block.samples))
        if rank is None:
            return _table(view, block, slices)
        is_wanted = view.row_coordinates(block, block.rows_of(slices))["data_rank"] == data_rank
        table = _table(view, block, slices[is_wanted])
        return table.set_column(table.column_names.index("rank"), "rank", [np.full(len(table), rank)])

    ranges = [range(num_steps)] if steps is None else steps
    tables = [table_of(block) for each in ranges for block in view.blocks(each)]
    table = pa.concat_tables(tables) if tables else table_of(view.step(0)).slice(0, 0)
    types = [pa.string() if pa.types.is_dictionary(each) else each for each in table.schema.types]
    return table.cast(pa.schema(zip(table.column_names, types, strict=True)))


def export_parquet(plan: Plan, output: str, *, mesh: dict[str, int] | None, force: bool) -> None:
    view = PlanView(plan, mesh)
    with writing(outside_of(plan, output), TABLE, force=force) as path:
        _write_parquet(view, path)


def export_xtuner(plan: Plan, output: str, *, mesh: dict[str, int] | None, force: bool) -> XTunerSettings:
    view = PlanView(plan, mesh)
    with writing(outside_of(plan, output), PACKS, force=force) as path:
        return _write_xtuner(view, path)


def _write_parquet(view: PlanView, path: Path) -> None:
    tables = (_table(view, block, np.arange(len(block.samples))) for block in view)
    first = next(tables)
    # Without the stored schema, a reader gets plain strings and not dictionaries.
    with pq.ParquetWriter(path, first.schema, compression="zstd", store_schema=False) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _table(view: PlanView, block: StepBlock, slices: Array) -> pa.Table:
    """A line for each of some slices of a block."""
    samples = block.samples[slices].astype(np.int64)
    shards, shard_of_slice = np.unique(samples[:, SHARD], return_inverse=True)
    lines = [view.plan.shard(shard) for shard in shards.tolist()]
    return pa.table(
        {
            **view.slice_coordinates(block, slices),
            "stage": _name_column([block.stage.name], np.zeros(len(samples), int)),
            "source": _name_column([line.source for line in lines], shard_of_slice),
            "file": _name_column([line.file for line in lines], shard_of_slice),
            "shard": samples[:, SHARD],
            "record": samples[:, RECORD],
            "start": samples[:, START],
            "end": samples[:, END],
        }
    )


def _name_column(names: list[str], indices: Array) -> pa.Array:
    """`names[indices]`, dictionary-encoded. A file name that is not UTF-8 is written with escapes."""
    codes = {name: code for code, name in enumerate(dict.fromkeys(names))}
    texts = pa.array([name.encode(errors="backslashreplace").decode() for name in codes], pa.string())
    return pa.DictionaryArray.from_arrays(np.array([codes[name] for name in names], np.int32)[indices], texts)


def _write_xtuner(view: PlanView, folder: Path) -> XTunerSettings:
    plan = view.plan
    ranks = view.data_ranks
    stages = plan.manifest.stages
    shapes = {(stage.seq_len, stage.align, run.global_batch_size) for stage in stages for run in stage.spans}
    (seq_len, align, batch_size), *others = shapes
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
