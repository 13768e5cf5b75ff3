"""The shared reader of formats whose records come one by one, each a set of named values.

Such a format splits its file into raw records, and supplies a `Codec` that decodes one. This module batches
the records, follows dotted paths, and records why a record is bad.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from planfeed.formats.errors import RecordError, brief
from planfeed.formats.readers.base import (
    ABSENT,
    OPTIONAL,
    RECORD_OVERHEAD,
    STORED,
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

# A record that is not yet decoded, its size in bytes, and its first line if the file has lines.
RawRecord: TypeAlias = tuple[Any, int, int | None]

# Column names are collected from this much of a file's start.
_SAMPLE_BYTES = 1 << 20
_SAMPLE_RECORDS = 1000
_DEEPEST_PATH = 16


@dataclass(frozen=True)
class Codec:
    """How to decode a format's records. Values stay encoded until a column is wanted."""

    open: Callable[[Any], Mapping[str, Any]]  # splits a record into its named values
    decode: Callable[[Any, Kind], Any]  # decodes one value
    open_nested: Callable[[Any], Mapping[str, Any] | None] = lambda _: None  # splits a value, if an object
    # Two optional fast paths, which return None where they do not apply. The first decodes all the values of
    # a column. The second takes unopened records, and decodes the named columns if they hold only text.
    decode_all: Callable[[list[Any]], "Column | None"] = lambda _: None
    decode_texts: Callable[[list[Any], tuple[str, ...]], Mapping[str, Column] | None] = lambda *_: None


def codec_format(start: Callable[[DataFile], tuple[Iterator[RawRecord], Codec]], **keys: Any) -> RecordFormat:
    """A format from `start`, which gives a file's raw records and codec. `keys` go to `RecordFormat`."""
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


def _columns(raw_records: Iterator[RawRecord], codec: Codec) -> list[str] | None:
    """The names and dotted paths in a file's first records, or None if none of those can be read."""
    names: dict[str, None] = {}
    seen_bytes = 0
    for number, (record, size, _) in enumerate(raw_records, 1):
        try:
            names |= dict.fromkeys(_paths(codec.open(record), codec, _DEEPEST_PATH))
        except RecordError:
            size += RECORD_OVERHEAD
        seen_bytes += size
        if seen_bytes >= _SAMPLE_BYTES or (names and number >= _SAMPLE_RECORDS):
            break
    return list(names) or None


def _paths(values: Mapping[str, Any], codec: Codec, depth: int) -> Iterator[str]:
    for name, value in values.items():
        yield name
        if depth and (inner := codec.open_nested(value)):
            yield from (f"{name}.{path}" for path in _paths(inner, codec, depth - 1))


def _chunks(
    file: DataFile, raw_records: Iterator[RawRecord], codec: Codec, wanted: Wanted
) -> Iterator[Chunk]:
    batch = []
    size = 0
    enough = file.chunk_bytes
    for each in raw_records:
        batch.append(each)
        size += each[1] + RECORD_OVERHEAD
        if size >= enough:
            yield Chunk(partial(decode_batch, batch, codec, wanted), size)
            batch, size = [], 0
    if batch:
        yield Chunk(partial(decode_batch, batch, codec, wanted), size)


def decode_batch(batch: list[RawRecord], codec: Codec, wanted: Wanted) -> Records:
    """The wanted columns of a batch. Stored columns are decoded apart, so that they change no shard."""
    records = [record for record, _, _ in batch]
    lines = [line for _, _, line in batch if line is not None] or None
    stored = [name for name, kind in wanted.items() if kind == "scalar"]
    others = {name: kind for name, kind in wanted.items() if kind != "scalar"}
    columns, faults = _decode_columns(records, codec, others) if others else ({}, {})
    return Records(len(batch), {**columns, **_decode_stored(records, codec, stored)}, faults, lines)


def _decode_stored(records: list[Any], codec: Codec, names: list[str]) -> dict[str, Column]:
    columns: dict[str, list[Any]] = {name: [] for name in names}
    by_path = [(name.removeprefix(STORED), column) for name, column in columns.items()]
    for record in records if names else ():
        try:
            values = codec.open(record)
        except RecordError as error:
            for _, column in by_path:
                column.append(RecordError(str(error)))
            continue
        for path, column in by_path:
            try:
                value = _follow(values, path, codec)
                column.append(value if value is ABSENT else codec.decode(value, "scalar"))
            except RecordError as error:
                column.append(RecordError(str(error)))  # a new one, whose traceback holds no records
    return dict(columns)


def _decode_columns(records: list[Any], codec: Codec, wanted: Wanted) -> tuple[Mapping[str, Column], Faults]:
    """Records are first split into values, and then each column is decoded."""
    if set(wanted.values()) == {"text"} and (texts := codec.decode_texts(records, tuple(wanted))):
        return texts, {}
    faults: Faults = {}
    encoded: dict[str, list[Any]] = {name: [ABSENT] * len(records) for name in wanted}
    for position, record in enumerate(records):
        try:
            values = codec.open(record)
            if WHOLE_RECORD in wanted:
                values = {WHOLE_RECORD: {name: codec.decode(value, "text") for name, value in values.items()}}
            for name, column in encoded.items():
                column[position] = values[name] if name in values else _follow(values, name, codec)
                if column[position] is ABSENT and wanted[name] not in OPTIONAL:
                    raise RecordError(f"it has no column {name!r}, only {brief(list(values), 200)}")
        except RecordError as error:
            faults[position] = str(error)
    columns = {
        name: encoded[name] if name == WHOLE_RECORD else _column(encoded[name], kind, codec, faults)
        for name, kind in wanted.items()
    }
    return columns, faults


def value_at(values: Mapping[str, Any], path: str, codec: Codec) -> Any:
    """The value at a dotted path, still encoded, or None if there is none."""
    value = _follow(values, path, codec)
    return None if value is ABSENT else value


def _follow(values: Mapping[str, Any], path: str, codec: Codec) -> Any:
    """The value at a dotted path. At each level, the longest literal key wins."""
    if path in values:
        return values[path]
    end = len(path)
    while (end := path.rfind(".", 0, end)) >= 0:
        inner = codec.open_nested(values[path[:end]]) if path[:end] in values else None
        if inner and (value := _follow(inner, path[end + 1 :], codec)) is not ABSENT:
            return value
    return ABSENT


def _column(encoded: list[Any], kind: Kind, codec: Codec, faults: Faults) -> Column:
    """Decode one column's values. An absent value, or one of a bad record, becomes None."""
    if not faults and kind in ("tokens", "value") and (column := codec.decode_all(encoded)) is not None:
        return column
    values = [None] * len(encoded)
    for position, value in enumerate(encoded):
        try:
            values[position] = None if position in faults or value is ABSENT else codec.decode(value, kind)
        except RecordError as error:
            faults[position] = str(error)
    return values
