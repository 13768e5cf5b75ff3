"""Reading the file that an entry of `exclude` names in `from`: a list of values, or a table of records."""

import ctypes
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.readers.base import DataFile, Options
from planfeed.formats.readers.text_stream import numbered_lines, utf8_chunks
from planfeed.formats.shards.shard import ColumnType
from planfeed.formats.storage.locations import Location
from planfeed.planner.config.inputs import Limits
from planfeed.planner.config.limits import require_memory

Value: TypeAlias = bool | int | float | str

_BUFFER_BYTES = 1 << 20
_BYTES_PER_VALUE = 300  # beside its text: Python's objects for it, and its entry in a dict
_LINES_BETWEEN_CHECKS = 1 << 14  # of memory
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_TABLE_TYPES = {"file_digest": pa.string(), "record": pa.int64(), "file": pa.string()}
_TABLE_REMEDY = "Write it with `planfeed locate -o FILE.parquet`. For a list of values, add `column`."


@contextmanager
def local_file(path: Location) -> Iterator[Path]:
    """The file itself, or a download of it."""
    with explaining("read", path):
        if isinstance(path, Path):
            yield path
            return
        with tempfile.NamedTemporaryFile() as copy:
            path.download(copy)
            yield Path(copy.name)


def read_values(path: Location, local: Path, limits: Limits) -> dict[str, int]:
    """Each distinct line that is not blank, and the number of the first line that has it."""
    most = limits.max_record_bytes, limits.max_row_group_bytes
    file = DataFile(path, Options(), *most, _BUFFER_BYTES, copy=lambda _: local)
    lines: dict[str, int] = {}
    size = 0
    for number, line in numbered_lines(file, utf8_chunks(file)):
        try:
            text = line.decode().removesuffix("\r").removeprefix("\ufeff")  # Joined files have many BOMs.
        except UnicodeDecodeError:
            raise PlanfeedError(
                f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8, with a value on "
                "each line. For a table that `locate -o` wrote, leave out `column`."
            ) from None
        if text.strip():
            lines.setdefault(text, number)
            size += len(line) + _BYTES_PER_VALUE
        if number % _LINES_BETWEEN_CHECKS == 0:
            require_memory(limits, size, f"Reading {path}", "split the file over several entries")
    return lines


def values_of(line: str, kind: ColumnType) -> tuple[Value, ...]:
    """What a line stands for in a column of this type. Text stands with and without the spaces around it.

    >>> values_of("7.0 ", "int64"), values_of("7.5", "int64"), values_of("7.0 ", "text")
    ((7,), (), ('7.0 ', '7.0'))
    """
    word = line.strip()
    if kind == "text":
        return (line,) if word == line else (line, word)
    try:
        return (_PARSERS[kind](word),)
    except (ArithmeticError, KeyError, ValueError):
        return ()


def _whole_number(word: str) -> int:
    """It may be written as `7.0` or `1e3`, as programs that hold ids in floats write it."""
    if word.isdecimal():
        return int(word)
    number = Decimal(word)
    if abs(number) >= 2**64 or number != int(number):
        raise ValueError(word)
    return int(number)


_PARSERS: dict[ColumnType, Callable[[str], Value]] = {
    "bool": lambda word: _BOOLEANS[word.lower()],
    "int64": _whole_number,
    "uint64": _whole_number,
    "float32": lambda word: ctypes.c_float(float(word)).value,
    "float64": float,
}


def read_table(path: Location, local: Path) -> pa.Table:
    """The columns `file_digest` and `record` of a Parquet file, and `file` if it has that."""
    try:
        with pq.ParquetFile(local) as file:
            schema = pa.schema(each for each in _TABLE_TYPES.items() if each[0] in file.schema_arrow.names)
            table = file.read(schema.names).select(schema.names).cast(schema)
    except pa.ArrowException as error:
        raise PlanfeedError(f"{path} is not a Parquet table of records ({error}). {_TABLE_REMEDY}") from None
    for name in "file_digest", "record":
        if name not in table.column_names:
            raise PlanfeedError(f"{path} has no column `{name}`. {_TABLE_REMEDY}")
        if table[name].null_count:
            raise PlanfeedError(f"{path} has rows without a `{name}`. Fill them in, or remove them.")
    return table
