"""`planfeed export`: a plan in other programs' formats."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from planfeed.executor.view import PlanView, Steps
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import END, RECORD, SHARD, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.npy import NpyWriter
from planfeed.tools.outputs import Kind, outside_of, writing

_PACKS = Kind("a folder", marker="paths.json")


class XTunerSettings(NamedTuple):
    """What an XTuner job must be given to train on exported packs."""

    pack_max_length: int
    global_batch_size: int
    data_ranks: int
    short_pack_strategy: str


def export_parquet(plan: Plan, output: str, *, mesh: dict[str, int] | None, force: bool) -> None:
    scan = PlanView(plan, mesh)
    with writing(outside_of(plan, output), Kind("an exported table", _is_table), force=force) as path:
        _write_parquet(scan, path)


def export_xtuner(plan: Plan, output: str, *, mesh: dict[str, int] | None, force: bool) -> XTunerSettings:
    scan = PlanView(plan, mesh)
    with writing(outside_of(plan, output), _PACKS, force=force) as path:
        return _write_xtuner(scan, path)


def _is_table(path: Location) -> bool:
    """A Parquet file with other columns may be training data. One that cannot be read goes by its name."""
    try:
        with path.open("rb") as file:
            return {"step", "stage", "source", "file", "shard"} <= set(pq.read_schema(file).names)
    except pa.ArrowInvalid:
        return path.suffix.lower() == ".parquet"


def _write_parquet(scan: PlanView, path: Path) -> None:
    tables = (_table(scan, steps) for steps in scan)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema, compression="zstd", store_schema=False) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _table(scan: PlanView, steps: Steps) -> pa.Table:
    samples = steps.samples.astype(np.int64)
    shards, own = np.unique(samples[:, SHARD], return_inverse=True)
    lines = [scan.plan.shard(shard) for shard in shards.tolist()]

    def names(values: list[str], places: Array) -> pa.Array:
        distinct = {value: number for number, value in enumerate(dict.fromkeys(values))}
        texts = pa.array(
            [value.encode(errors="backslashreplace").decode() for value in distinct], pa.string()
        )
        return pa.DictionaryArray.from_arrays(
            np.array([distinct[value] for value in values], np.int32)[places], texts
        )

    return pa.table(
        {
            **scan.places(steps, np.arange(len(samples))),
            "stage": names([steps.slot.stage.name], np.zeros(len(samples), int)),
            "source": names([line.source for line in lines], own),
            "file": names([line.file for line in lines], own),
            "shard": samples[:, SHARD],
            "record": samples[:, RECORD],
            "start": samples[:, START],
            "end": samples[:, END],
        }
    )


def _write_xtuner(scan: PlanView, folder: Path) -> XTunerSettings:
    plan, ranks = scan.plan, scan.topology.data_parallel_size
    stages = plan.manifest.stages
    shapes = {
        (stage.seq_len, stage.align, span.global_batch_size) for stage in stages for span in stage.spans
    }
    (seq_len, align, batch_size), *others = shapes
    if others or align > 1 or batch_size % ranks or plan.manifest.layout.kind != "decoder_only":
        raise PlanfeedError(
            "XTuner takes packed tokens with one seq_len, one batch size that the data ranks divide, and no "
            "`align`. This plan is not like that. Export it --to parquet."
        )
    folder.mkdir()
    boundaries, samples = (
        NpyWriter(folder / "boundaries.npy", "<i8"),
        NpyWriter(folder / "samples.npy", "<i8", 6),
    )
    order = NpyWriter(folder / "order.npy", "<i8")
    boundaries.append(np.zeros(1))
    for steps in scan:
        boundaries.append(samples.count + steps.boundaries[1:])
        samples.append(np.insert(steps.samples.astype(np.int64), [START, START], -1, axis=1))
        # There rank r reads every `ranks`-th pack from r on. Here it reads one run of rows.
        rows = np.arange(steps.slot.first_row, steps.slot.last_row).reshape(-1, ranks, batch_size // ranks)
        order.append(rows.transpose(0, 2, 1).ravel())
    for writer in (boundaries, samples, order):
        writer.finish()
    paths = [str(plan.data_file(line)) for line in plan.lines()]
    (folder / "paths.json").write_text(json.dumps(paths, indent=1))
    short = "padding" if plan.manifest.padding else "error"
    return XTunerSettings(seq_len, batch_size, ranks, short)
