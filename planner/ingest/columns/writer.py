"""Writing one column of one file, in bounded memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from planfeed.formats.errors import PlanfeedError, RecordError
from planfeed.formats.readers.base import ABSENT, Column
from planfeed.formats.shards.column_types import Example, ValueKind, common_type, convert, examples_in
from planfeed.formats.shards.columns import BLOCK_RECORDS, VALUES, Block, ColumnInfo, encode_block
from planfeed.formats.shards.shard import ColumnType
from planfeed.formats.shards.store import COLUMN_FILE
from planfeed.formats.storage.checked_json import write_checked_json
from planfeed.formats.storage.locations import Location
from planfeed.planner.ingest.columns.values import NoScalarError, arrays_of, from_arrow

_BLOCK_TEXT_BYTES = 1 << 20  # A block ends with the record that brings its text to this size.


class ColumnWriter:
    """Fills a draft folder. The type is known only at the end, so values wait in a scratch file."""

    def __init__(self, folder: Path, path: Location, name: str, *, is_untyped: bool) -> None:
        """`path` is the file that the column is from."""
        self._folder = folder
        self._scratch = folder / "scratch.arrows"
        self._path = path
        self._name = name
        self._is_untyped = is_untyped
        self._records = 0
        self._arrays = 0  # in the scratch file
        self._is_present = False
        self._has_values = False
        self._examples: dict[ValueKind, Example] = {}
        self._unreadable = 0
        self._first_unreadable: str | None = None

    def add(self, column: "Column | None", count: int) -> None:
        """Add the next `count` records' values as a reader gives them. None is a column that is absent."""
        if column is None:
            self._append(pa.nulls(count))
            return
        if not isinstance(column, list):
            self._is_present = True
            column = from_arrow(column, self._name)
        try:
            for array in arrays_of(self._with_nulls(column)) if isinstance(column, list) else [column]:
                if isinstance(array, RecordError):
                    self._count_unreadable(self._records, array)
                    array = pa.nulls(1)
                self._append(array)
        except NoScalarError as error:
            raise PlanfeedError(
                f"{self._path}, record {self._records}: the column {self._name!r} is {error}."
            ) from None

    def finish(self, names: Callable[[], Sequence[str]]) -> None:
        """Write the column's files. `names` gives the file's other columns, in case it lacks this one."""
        kind = "text" if self._is_untyped and self._has_values else common_type(self._examples)
        assert kind
        blocks = []
        with (self._folder / VALUES).open("wb") as file:
            for values in _cut_into_blocks(self._read_scratch(kind)) if kind != "null" else ():
                data = encode_block(values)
                file.write(data)
                blocks.append(Block(len(values), len(data), xxhash.xxh3_128_hexdigest(data)))
        self._scratch.unlink(missing_ok=True)
        info = ColumnInfo(
            name=self._name,
            records=self._records,
            type=kind,
            blocks=blocks,
            examples=list(self._examples.values()),
            is_untyped=self._is_untyped,
            other_names=None if self._is_present else list(names()),
            unreadable=self._unreadable,
            first_unreadable=self._first_unreadable,
        )
        write_checked_json(self._folder / COLUMN_FILE, info)

    def _with_nulls(self, values: list[Any]) -> list[Any]:
        """The values, with None for those that are absent or unreadable."""
        gaps = [at for at, value in enumerate(values) if value is ABSENT or isinstance(value, RecordError)]
        self._is_present |= len(gaps) < len(values)
        for at in gaps:
            if values[at] is not ABSENT:
                self._count_unreadable(self._records + at, values[at])
            values[at] = None
        return values

    def _count_unreadable(self, record: int, error: RecordError) -> None:
        self._unreadable += 1
        self._first_unreadable = self._first_unreadable or f"record {record}: {error}"

    def _append(self, array: pa.Array) -> None:
        for example in examples_in(array, self._records, is_untyped=self._is_untyped):
            self._examples.setdefault(example.kind, example)
        if not (self._is_untyped or common_type(self._examples)):
            raise mixed_types_error(self._name, [(self._path, each) for each in self._examples.values()])
        batch = pa.record_batch([array], ["values"])
        with self._scratch.open("ab") as file, pa.ipc.new_stream(file, batch.schema) as stream:
            stream.write_batch(batch)
        self._has_values |= array.null_count < len(array)
        self._records += len(array)
        self._arrays += 1

    def _read_scratch(self, kind: ColumnType) -> Iterator[pa.Array]:
        """The values in the type `kind`. Small arrays are joined."""
        waiting = []
        size = 0
        with self._scratch.open("rb") as file:
            for number in range(1, self._arrays + 1):
                (batch,) = pa.ipc.open_stream(file)
                waiting.append(convert(batch.column(0), kind))
                size += waiting[-1].nbytes + 64
                if size >= _BLOCK_TEXT_BYTES or number == self._arrays:
                    yield pa.concat_arrays(waiting)
                    waiting = []
                    size = 0


def _cut_into_blocks(arrays: Iterable[pa.Array]) -> Iterator[pa.Array]:
    """The same values in blocks, whose ends do not depend on where the arrays end."""
    rest = None
    done = 0
    for array in arrays:
        rest = array if rest is None else pa.concat_arrays([rest, array])
        while True:
            count = BLOCK_RECORDS - done % BLOCK_RECORDS
            if rest.type == pa.string():
                ends = np.cumsum(pc.binary_length(rest[:count]).fill_null(0).to_numpy(), dtype=np.int64)
                count = min(count, int(np.searchsorted(ends, _BLOCK_TEXT_BYTES)) + 1)
            if count > len(rest):
                break
            yield rest[:count]
            rest = rest[count:]
            done += count
    if rest is not None and len(rest):
        yield rest


def mixed_types_error(name: str, examples: Sequence[tuple[Location, Example]]) -> PlanfeedError:
    """The error for values that have no common type. `examples` has the first of each kind, and its file."""
    (first_path, first), (path, other) = next(
        pair
        for pair in itertools.combinations(examples, 2)
        if not common_type([example.kind for _, example in pair])
    )
    first_record = f"record {first.record}" + ("" if first_path == path else f" of {first_path}")
    return PlanfeedError(
        f"{path}, record {other.record}: the column {name!r} is {other.value}, and in {first_record} it is "
        f"{first.value}. A column has one type in an input, and none holds both. Write them alike, with "
        "null for a missing value."
    )
