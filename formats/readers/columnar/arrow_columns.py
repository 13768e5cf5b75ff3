"""What the Parquet and Arrow readers share: dotted paths, conversion to Python values, and chunking."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from planfeed.formats.errors import PlanfeedError, RecordError
from planfeed.formats.readers.base import (
    OPTIONAL,
    RECORD_OVERHEAD,
    STORED,
    WHOLE_RECORD,
    Chunk,
    Column,
    DataFile,
    Faults,
    Records,
    Wanted,
)
from planfeed.formats.readers.jsonl import parse_json
from planfeed.formats.readers.record_codec import not_utf8

_JSON = "arrow.json"  # text that holds JSON: how Hugging Face's datasets stores values of mixed types
_AS_TEXT = [
    (pa.binary(), pa.string()),
    (pa.large_binary(), pa.large_string()),
    (pa.binary_view(), pa.string_view()),
]


class ColumnPath(NamedTuple):
    """A wanted column of a table: its name and the struct fields below that, and whether text is wanted."""

    keys: tuple[str, ...]
    is_text: bool


@contextmanager
def reporting_damage(file: DataFile) -> Iterator[None]:
    """Report an error of pyarrow's, or of a parser of sizes, as damage to the file."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise file.damaged(error) from error


def key_paths(fields: Iterable[pa.Field], above: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
    """The keys that lead to each column, and to each field of a struct."""
    found = []
    for field in fields:
        found.append((*above, field.name))
        if pa.types.is_struct(field.type):
            found += key_paths(field.type, found[-1])
    return found


def _locate(file: DataFile, schema: pa.Schema, name: str) -> tuple[str, ...]:
    """The keys that a dotted path stands for. At each level, the longest literal key wins."""
    fits = [keys for keys in key_paths(schema) if ".".join(keys) == name]
    best = max(fits, key=lambda keys: list(map(len, keys)))
    if fits.count(best) > 1:
        raise PlanfeedError(f"{file.path} has more than one column named {name!r}. Rename all but one.")
    return best


def locate_all(file: DataFile, schema: pa.Schema, wanted: Wanted) -> dict[str, ColumnPath]:
    """The path of each wanted column, except optional and stored ones that the file lacks."""
    known = {".".join(keys) for keys in key_paths(schema)}
    kinds = dict.fromkeys(schema.names if WHOLE_RECORD in wanted else [], "value") | dict(wanted)
    kinds.pop(WHOLE_RECORD, None)
    paths = {name: name.removeprefix(STORED) if kind == "scalar" else name for name, kind in kinds.items()}
    return {
        name: ColumnPath(_locate(file, schema, paths[name]), kind in ("text", "optional text", "scalar"))
        for name, kind in kinds.items()
        if kind not in (*OPTIONAL, "scalar") or paths[name] in known
    }


def column_at(table: pa.RecordBatch | pa.Table, path: ColumnPath) -> pa.Array:
    """The column at a path, as one array."""
    column = table.column(path.keys[0])
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    for key in path.keys[1:]:
        column = pc.struct_field(column, [key])
    if isinstance(column, pa.ExtensionArray) and not _is_json(column.type):
        column = column.storage
    return _as_text(column) if path.is_text else column


def _as_text(column: pa.Array) -> pa.Array:
    """View a binary column as text, which is how Impala stores it. UTF-8 is checked when values are used."""
    if pa.types.is_dictionary(column.type):
        return pa.DictionaryArray.from_arrays(column.indices, _as_text(column.dictionary), safe=False)
    return next((column.view(text) for binary, text in _AS_TEXT if column.type == binary), column)


def plain_values(column: Column, name: str, faults: Faults) -> list[Any]:
    """A column as the Python values that JSON would give. An unreadable value becomes None and a fault."""
    if isinstance(column, list):
        return column
    values = _stored_values(column, name, faults)
    if (convert := _converter(column.type)) is not _unchanged:
        for position, value in enumerate(values):
            try:
                values[position] = convert(value)
            except RecordError as error:
                values[position] = None
                faults.setdefault(position, f"in {name!r}, {error}")
    return values


def _converter(kind: pa.DataType) -> Callable[[Any], Any]:
    """A function from pyarrow's Python value of this type to the value that JSON would give. Nulls stay."""

    def unless_null(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda value: None if value is None else convert(value)

    if _is_json(kind):
        return unless_null(lambda text: parse_json(text.encode()))
    if pa.types.is_struct(kind):  # Arrow fills the keys that a record lacks with nulls, so drop nulls.
        converters = {field.name: _converter(field.type) for field in kind}
        return unless_null(
            lambda row: {key: converters[key](item) for key, item in row.items() if item is not None}
        )
    if pa.types.is_map(kind) and not pa.types.is_nested(kind.key_type):
        inner = _converter(kind.item_type)
        return unless_null(lambda pairs: {key: inner(item) for key, item in pairs})
    is_view = pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind)
    if (is_list(kind) or is_view) and (inner := _converter(kind.value_type)) is not _unchanged:
        return unless_null(lambda items: list(map(inner, items)))
    return _unchanged


def _unchanged(value: Any) -> Any:
    return value


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == _JSON


def _stored_values(column: pa.Array, name: str, faults: Faults) -> list[Any]:
    """pyarrow's Python values of a column. If it fails, they are read one by one to find the bad ones."""
    with suppress(ValueError, OverflowError, pa.ArrowException):
        return list(column.to_pylist())
    values = [None] * len(column)
    for position, scalar in enumerate(column):
        try:
            values[position] = scalar.as_py()
        except UnicodeDecodeError as error:  # Arrow does not check strings as it reads them.
            faults.setdefault(position, not_utf8(error))
        except (ValueError, OverflowError, pa.ArrowException) as error:
            faults.setdefault(position, f"{name!r} cannot be read ({error})")
    return values


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def expanded_bytes(array: pa.Array) -> int:
    """The bytes of an array's values, with a dictionary's entries counted each time that they are used."""
    kind = array.type
    if is_list(kind) or pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        return 4 * len(array) + expanded_bytes(array.flatten())
    if pa.types.is_struct(kind):
        return len(array) + sum(map(expanded_bytes, array.flatten()))
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return int(array.cast(pa.large_binary()).nbytes)
    if pa.types.is_dictionary(kind):
        if kind.value_type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            return 8 * len(array)
        return 4 * len(array) + (pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    return max(int(array.nbytes), len(array))


def chunks_without_columns(count: int) -> Iterator[Chunk]:
    """Records of a file that has none of the wanted columns."""
    yield Chunk(partial(Records, count, {}), 0)


def split_into_chunks(file: DataFile, columns: Mapping[str, pa.Array], first_record: int) -> Iterator[Chunk]:
    """Halve decoded columns until each chunk is of an ordinary size, or is a single record."""
    count = len(next(iter(columns.values())))
    size = sum(map(expanded_bytes, columns.values()))
    if count == 1 and size > file.max_record_bytes:
        raise file.too_large(f"record {first_record}", "max_record_bytes")
    if count > 1 and (size + RECORD_OVERHEAD * count > file.room // 2 or size > file.max_record_bytes):
        for start, end in (0, count // 2), (count // 2, count):
            half = {name: column[start:end] for name, column in columns.items()}
            yield from split_into_chunks(file, half, first_record + start)
    elif count:
        yield Chunk(partial(Records, count, columns), size)
