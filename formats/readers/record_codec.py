"""What formats share whose records come one by one, each a set of named values.

Such a format finds its records and says how to open one. Batching, dotted paths and the blame for
bad records are here.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from planfeed.formats.errors import RecordError, brief
from planfeed.formats.readers.base import (
    RECORD_OVERHEAD,
    WHOLE_RECORD,
    Chunk,
    Column,
    DataFile,
    Faults,
    Kind,
    RecordFormat,
    Records,
    Wanted,
)
from planfeed.formats.readers.charsets import undecodable

# A record that is not yet opened, its size in bytes, and its first line if the file has lines.
Found: TypeAlias = tuple[Any, int, int | None]

_SAMPLE_BYTES, _SAMPLE_RECORDS = 1 << 20, 1000  # where columns are looked for
_DEEPEST_PATH = 16
_ABSENT = object()


@dataclass(frozen=True)
class Codec:
    """How to read a found record. Its values stay encoded until they are wanted."""

    open: Callable[[Any], Mapping[str, Any]]
    decode: Callable[[Any, Kind], Any]
    inside: Callable[[Any], Mapping[str, Any] | None] = lambda _: None  # a value's own, if it is an object
    decode_all: Callable[[list[Any]], "Column | None"] = lambda _: None  # a faster way, if it applies
    # Likewise for whole records, which it need not open: columns that hold text in all of them.
    texts: Callable[[list[Any], tuple[str, ...]], Mapping[str, Column] | None] = lambda *_: None


def object_format(start: Callable[[DataFile], tuple[Iterator[Found], Codec]], **keys: Any) -> RecordFormat:
    keys.setdefault("columns", lambda file: _columns(*start(file)))
    return RecordFormat(read=lambda file, wanted: _chunks(file, *start(file), wanted), **keys)


def as_text(data: bytes | memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from error


def not_utf8(error: UnicodeDecodeError) -> str:
    return (
        f"it is not UTF-8 ({undecodable(error)}). If this is a text file in another encoding, set `encoding`"
    )


def _columns(found: Iterator[Found], codec: Codec) -> list[str] | None:
    names: dict[str, None] = {}
    seen = 0
    for number, (record, size, _) in enumerate(found, 1):
        try:
            names |= dict.fromkeys(_paths(codec.open(record), codec, _DEEPEST_PATH))
        except RecordError:
            size += RECORD_OVERHEAD
        seen += size
        if seen >= _SAMPLE_BYTES or (names and number >= _SAMPLE_RECORDS):
            break
    return list(names) or None


def _paths(values: Mapping[str, Any], codec: Codec, depth: int) -> Iterator[str]:
    for name, value in values.items():
        yield name
        if depth and (inner := codec.inside(value)):
            yield from (f"{name}.{path}" for path in _paths(inner, codec, depth - 1))


def _chunks(file: DataFile, found: Iterator[Found], codec: Codec, wanted: Wanted) -> Iterator[Chunk]:
    batch, size, enough = [], 0, file.chunk_bytes
    for each in found:
        batch.append(each)
        size += each[1] + RECORD_OVERHEAD
        if size >= enough:
            yield Chunk(partial(_decode, batch, codec, wanted), size)
            batch, size = [], 0
    if batch:
        yield Chunk(partial(_decode, batch, codec, wanted), size)


def _decode(batch: list[Found], codec: Codec, wanted: Wanted) -> Records:
    records = [record for record, _, _ in batch]
    lines = [line for _, _, line in batch if line is not None] or None
    if set(wanted.values()) == {"text"} and (texts := codec.texts(records, tuple(wanted))):
        return Records(len(batch), texts, {}, lines)
    faults: Faults = {}
    encoded: dict[str, list[Any]] = {name: [_ABSENT] * len(batch) for name in wanted}
    for place, record in enumerate(records):
        try:
            values = codec.open(record)
            if WHOLE_RECORD in wanted:
                values = {WHOLE_RECORD: {name: codec.decode(value, "text") for name, value in values.items()}}
            for name, column in encoded.items():
                column[place] = values[name] if name in values else _follow(values, name, codec)
                if column[place] is _ABSENT and wanted[name] != "optional":
                    raise RecordError(f"it has no column {name!r}, only {brief(list(values), 200)}")
        except RecordError as error:
            faults[place] = str(error)
    columns = {
        name: encoded[name] if name == WHOLE_RECORD else _column(encoded[name], kind, codec, faults)
        for name, kind in wanted.items()
    }
    return Records(len(batch), columns, faults, lines)


def value_at(values: Mapping[str, Any], path: str, codec: Codec) -> Any:
    """The value at a dotted path, still encoded, or None if there is none."""
    return None if (value := _follow(values, path, codec)) is _ABSENT else value


def _follow(values: Mapping[str, Any], path: str, codec: Codec) -> Any:
    """The value at a dotted path. At each level, the longest literal key wins."""
    if path in values:
        return values[path]
    end = len(path)
    while (end := path.rfind(".", 0, end)) >= 0:
        inner = codec.inside(values[path[:end]]) if path[:end] in values else None
        if inner and (value := _follow(inner, path[end + 1 :], codec)) is not _ABSENT:
            return value
    return _ABSENT


def _column(encoded: list[Any], kind: Kind, codec: Codec, faults: Faults) -> Column:
    if not faults and kind in ("tokens", "value") and (column := codec.decode_all(encoded)) is not None:
        return column
    values = [None] * len(encoded)
    for place, value in enumerate(encoded):
        try:
            values[place] = None if place in faults or value is _ABSENT else codec.decode(value, kind)
        except RecordError as error:
            faults[place] = str(error)
    return values
