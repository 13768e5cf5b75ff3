"""The stored columns of a plan's records, in any order: as a table for Parquet, or as dicts for JSON.

Records are named by their keys, `shard << 32 | record`.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import explaining
from planfeed.formats.plan.checksums import RECORD, SHARD
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.shards.column_types import ARROW_TYPES, convert
from planfeed.formats.shards.columns import BLOCK_RECORDS, column_chunks, columns_at
from planfeed.formats.shards.shard import ColumnType, StoredColumn
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.locations import first_present
from planfeed.formats.storage.remote import Remote
from planfeed.planner.explain import member_name

_FIRST_BATCH = 1 << 12  # records. The size of their values decides how many are read at once after that.
_BYTES_AT_ONCE = 1 << 26
_DICTS_AT_ONCE = 1 << 14
_REQUESTS_AT_ONCE = 16
_READS_BEFORE_COPY = 3  # how often a shard's columns are read over, before a local copy is cheaper


def record_keys(samples: Array) -> Array:
    """The key of each slice's record."""
    return np.asarray(samples[:, SHARD].astype(np.int64) << 32 | samples[:, RECORD])


def source_of(plan: Plan, line: ShardLine, columns: Mapping[str, Any]) -> str:
    """The source of a record with these stored columns. It is the group, if its value made no member."""
    manifest = plan.manifest
    if line.source not in manifest.groups:
        return line.source
    member = member_name(line.source, columns[manifest.settings["sources"][line.source]["split_by"]])
    return (
        member if member in manifest.sources and member not in manifest.settings["sources"] else line.source
    )


def column_types(plan: Plan) -> dict[str, ColumnType]:
    """Each column that any input stores, with a type that holds the values of all inputs."""
    found: dict[str, set[ColumnType]] = {}
    for line in plan.lines():
        for name, column in line.columns.items():
            found.setdefault(name, set()).add(column.type)
    return {name: _shared_type(types - {"null"}) for name, types in found.items()}


def _shared_type(types: set[ColumnType]) -> ColumnType:
    if len(types) == 1:
        return types.pop()
    return "float64" if types & {"float32", "float64"} and not types & {"bool", "text"} else "text"


class _Copy(NamedTuple):
    """A shard's columns in a temporary Arrow file."""

    path: Path
    starts: Array  # the first record of each chunk


class RecordColumns:
    """Reads the named columns, or else all. Use it in a `with`, which removes its temporary files.

    The store is read by blocks of many records, and every part of a shuffled plan needs every block. So
    once a shard's columns have been read a few times over, they are copied to a file that can be mapped.
    """

    def __init__(self, plan: Plan, names: Collection[str] | None = None) -> None:
        self._plan = plan
        self._names = names
        self._batch = _FIRST_BATCH
        self._blocks_read = Counter[int]()  # by shard
        self._copies: dict[int, _Copy] = {}  # by shard
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def dicts(self, keys: Array) -> Iterator[dict[str, Any]]:
        """For each record, the columns that its input stores."""
        for by_shard, positions in self._batches(keys, _DICTS_AT_ONCE):
            dicts = []
            for count, columns in by_shard:
                lists = {name: _json_values(values) for name, values in columns.items()}
                dicts += [{name: values[at] for name, values in lists.items()} for at in range(count)]
            yield from (dicts[at] for at in positions.tolist())

    def added_to(self, table: pa.Table, keys: Array, types: Mapping[str, ColumnType]) -> Iterator[pa.Table]:
        """Add the columns in `types` to a table that has a line for each key, and yield it in parts.

        A column is null for the records whose input does not store it.
        """
        headings = _headings(types, table.column_names)
        if not (types and len(keys)):
            for name, kind in types.items():
                table = table.append_column(headings[name], pa.array([], ARROW_TYPES[kind]))
            yield table
            return
        first = 0
        for by_shard, positions in self._batches(keys, len(keys)):
            part = table.slice(first, len(positions))
            for name, kind in types.items():
                arrays = [convert(columns.get(name, pa.nulls(count)), kind) for count, columns in by_shard]
                part = part.append_column(headings[name], pa.concat_arrays(arrays).take(positions))
            yield part
            first += len(positions)

    def _batches(
        self, keys: Array, most: int
    ) -> Iterator[tuple[list[tuple[int, dict[str, pa.Array]]], Array]]:
        """Read some keys at a time, and each distinct record once.

        For each batch it yields every shard's count of records with their columns, and the position of each
        key among all those records.
        """
        first = 0
        while first < len(keys):
            distinct, positions = np.unique(keys[first : first + min(most, self._batch)], return_inverse=True)
            shards, starts = np.unique(distinct >> 32, return_index=True)
            records = np.split(distinct & 0xFFFFFFFF, starts[1:])
            self._plan.entries(shards.tolist())  # At a URL, this fetches their lines in parallel.
            wanted = list(zip(shards.tolist(), records, strict=True))
            by_shard = in_parallel(lambda each: self._read(*each), wanted, self._threads)
            size = sum(values.nbytes for columns in by_shard for values in columns.values())
            self._batch = max(1, _BYTES_AT_ONCE * len(distinct) // max(size, 1))
            yield list(zip(map(len, records), by_shard, strict=True)), positions
            first += len(positions)

    def _read(self, shard: int, records: Array) -> dict[str, pa.Array]:
        """The columns of some sorted records of one shard."""
        line = self._plan.shard(shard)
        columns = {
            name: each for name, each in line.columns.items() if self._names is None or name in self._names
        }
        if not columns:
            return {}
        if shard not in self._copies:
            store = self._plan.store_of(line)
            self._blocks_read[shard] += len(np.unique(records // BLOCK_RECORDS))
            if self._blocks_read[shard] <= _READS_BEFORE_COPY * math.ceil(line.records / BLOCK_RECORDS):
                return columns_at(store, columns, records)
            self._copies[shard] = _write_copy(self._scratch / str(shard), store, columns, line.records)
        return _read_copy(self._copies[shard], records)

    @cached_property
    def _threads(self) -> int:
        return _REQUESTS_AT_ONCE if isinstance(first_present(self._plan.store_folders), Remote) else 1

    @cached_property
    def _scratch(self) -> Path:
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="planfeed-")))


def _write_copy(path: Path, store: Store, columns: Mapping[str, StoredColumn], records: int) -> _Copy:
    schema = pa.schema({name: ARROW_TYPES[column.type] for name, column in columns.items()})
    starts = []
    with explaining("write to", path.parent), pa.ipc.new_file(str(path), schema) as writer:
        for chunk in column_chunks(store, columns, records):
            writer.write_batch(pa.record_batch(chunk.columns))
            starts.append(chunk.start)
    return _Copy(path, np.array(starts))


def _read_copy(copy: _Copy, records: Array) -> dict[str, pa.Array]:
    path, starts = copy
    chunks, firsts = np.unique(np.searchsorted(starts, records, "right") - 1, return_index=True)
    with pa.memory_map(str(path)) as file:
        reader = pa.ipc.open_file(file)
        taken = pa.concat_batches(
            [
                reader.get_batch(chunk).take(some - starts[chunk])
                for chunk, some in zip(chunks.tolist(), np.split(records, firsts[1:]), strict=True)
            ]
        )
    return dict(zip(taken.column_names, taken.columns, strict=True))


def _headings(names: Collection[str], existing: Sequence[str]) -> dict[str, str]:
    """The name of each stored column in a table that already has the columns `existing`.

    >>> _headings(["url", "source"], ["step", "source"])
    {'url': 'url', 'source': 'stored_source'}
    """
    headings = {name: name for name in names}
    for name in filter(headings.__contains__, existing):
        heading = f"stored_{name}"
        while heading in names:
            heading = f"stored_{heading}"
        headings[name] = heading
    return headings


def _json_values(values: pa.Array) -> list[Any]:
    """JSON has no NaN or infinity, so those become text."""
    if not pa.types.is_floating(values.type):
        return list(values.to_pylist())
    numbers = convert(values, "float64").to_pylist()
    return [each if each is None or math.isfinite(each) else str(each) for each in numbers]
