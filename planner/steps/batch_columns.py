"""The values of `batch_columns` for the slices of a run's steps, from the columns in the store."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.stopping import raise_if_stopped
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.batch_columns import CELL, BatchColumnType, column_views
from planfeed.formats.plan.row_block import NO_CELLS
from planfeed.formats.shards.columns import column_chunks, columns_at
from planfeed.formats.shards.shard import ColumnType, StoredColumn
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.npy import map_open_file
from planfeed.planner.config.run import Config, Stage
from planfeed.planner.ingest.ingested_file import IngestedFile

_TYPE_IN_BATCHES: dict[ColumnType, BatchColumnType] = {
    "bool": "bool",
    "int64": "int64",
    "uint64": "int64",
    "float32": "float32",
    "float64": "float32",
}
_LARGEST_EXACT = 2**24  # A float32 holds every integer up to this one.
_NOT_COPIED = -1


class BatchColumnLookup(ExitStack):
    """Gives each slice its item of batch_columns.npy.

    Slices come in shuffled order, so a file's values are copied to a mapped scratch file when they are first
    needed. There each record has its cells, and one more that is 1 if batches can carry all its values.
    """

    def __init__(self, config: Config, store: Store, files: Sequence[IngestedFile], folder: Path) -> None:
        super().__init__()
        self.types: dict[str, BatchColumnType] = {}  # of the current stage's columns
        self._width = config.most_batch_columns
        self._store = store
        self._files = files
        self._scratch = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        # For each column, the types that the stages so far have met, and a file that has each.
        self._types_met: dict[str, dict[BatchColumnType, IngestedFile]] = defaultdict(dict)
        self._table: Array  # the scratch file, mapped
        self._first_records: Array  # in the table, by shard
        self._clear()

    def begin_stage(self, stage: Stage, sources: Collection[str]) -> None:
        """Settle the types of a stage's columns. Sources that only later stages mix have no say in them."""
        files = [file for file in self._files if file.source in sources] if stage.batch_columns else []
        types = {name: self._common_type(name, files) for name in stage.batch_columns or []}
        if types != self.types:
            self.types = types
            self._clear()

    def cells_of(self, slices: Array) -> Array:
        if not self.types:
            return read_only(np.zeros((len(slices), self._width), CELL)) if self._width else NO_CELLS
        shards = slices["shard"]
        if new_shards := np.unique(shards[self._first_records[shards] == _NOT_COPIED]).tolist():
            for shard in new_shards:
                self._first_records[shard] = self._copy(self._files[shard])
            self._scratch.flush()
            self._table = np.frombuffer(map_open_file(self._scratch), CELL).reshape(-1, self._width + 1)
        found = self._table.take(self._first_records[shards] + slices["record"], axis=0)
        if not found[:, -1].all():
            faulty = found[:, -1].argmin()
            self._refuse(self._files[shards[faulty]], int(slices["record"][faulty]))
        return read_only(np.ascontiguousarray(found[:, :-1]))

    def _clear(self) -> None:
        self._table = np.zeros((0, self._width + 1), CELL)
        self._first_records = np.full(len(self._files), _NOT_COPIED)
        self._copies: dict[tuple[StoredColumn, ...], int] = {}  # Several sources may share a file.
        self._scratch.seek(0)
        self._scratch.truncate()

    def _common_type(self, name: str, files: Sequence[IngestedFile]) -> BatchColumnType:
        met = self._types_met[name]
        for file in files:
            if kind := _TYPE_IN_BATCHES.get(_stored(file, name).type):
                met.setdefault(kind, file)
        if "bool" in met and len(met) > 1:
            other = next(file for kind, file in met.items() if kind != "bool")
            raise PlanfeedError(
                f"batch_columns: {name!r} holds Booleans in {met['bool'].path}, and numbers in {other.path}. "
                "Give it one type in all sources."
            )
        return next(iter(met)) if len(met) == 1 else "float32"

    def _copy(self, file: IngestedFile) -> int:
        """Add a file's records to the scratch file, unless they are there. Returns the first one's index."""
        columns = {name: _stored(file, name) for name in self.types}
        key = tuple(columns.values())
        if key not in self._copies:
            self._copies[key] = self._scratch.tell() // (CELL.itemsize * (self._width + 1))
            for chunk in column_chunks(self._store, columns, file.shard.records):
                raise_if_stopped()
                cells = np.zeros((chunk.end - chunk.start, self._width + 1), CELL)
                cells[:, -1] = 1
                for name, view in column_views(cells, self.types).items():
                    view[:], fits = _converted(chunk.columns[name], self.types[name])
                    cells[:, -1] &= fits
                self._scratch.write(cells.data)
        return self._copies[key]

    def _refuse(self, file: IngestedFile, record: int) -> NoReturn:
        found = columns_at(self._store, {name: file.columns[name] for name in self.types}, [record])
        name = next(name for name, values in found.items() if not _converted(values, self.types[name])[1][0])
        value = found[name][0].as_py()
        if value is None:
            problem = f"has no value for {name!r}. Give it one, or add `where: {name} is not None`"
        else:
            problem = (
                f"has {value} for {name!r}, which does not fit {self.types[name]}, the column's type in "
                "batches. Change the value, or leave the record out with `where`"
            )
        raise PlanfeedError(f"batch_columns: {file.path}, record {record}, {problem}.")


def _stored(file: IngestedFile, name: str) -> StoredColumn:
    """A file's column. It must be there, and not be text."""
    if name not in file.columns:
        raise PlanfeedError(
            f"batch_columns: {file.path}, of source {file.source}, has no column {name!r}. Add it with "
            "`attributes`, or name it only in stages that do not mix this source."
        )
    if file.columns[name].type == "text":
        raise PlanfeedError(
            f"batch_columns: {name!r} is text in source {file.source}, and batches carry only numbers and "
            "Booleans. List it under `columns`, and look it up by a batch's `record_ids`."
        )
    return file.columns[name]


def _converted(values: pa.Array, to: BatchColumnType) -> tuple[Array, Array]:
    """Values in a type of batches, and which of them are not null and fit it."""
    fits = values.is_valid().to_numpy(zero_copy_only=False)
    if not fits.any():
        return np.zeros(len(values), to), fits
    given = values.fill_null(pa.scalar(0).cast(values.type)).to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):
        converted = given.astype(to)
    if given.dtype.kind == "f":
        return converted, fits & (np.isfinite(converted) == np.isfinite(given))
    if to == "float32":
        return converted, fits & (given >= -_LARGEST_EXACT) & (given <= _LARGEST_EXACT)
    return converted, fits & (converted == given)
