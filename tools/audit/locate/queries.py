"""The queries in a file of any data format, for `locate --queries`."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np

from planfeed.formats.errors import PlanfeedError, RecordError, brief, choices, explaining
from planfeed.formats.readers import FORMATS, detect
from planfeed.formats.readers.base import DataFile, Kind, Options, RecordFormat, TokenFormat
from planfeed.formats.readers.columnar.arrow_columns import plain_values
from planfeed.formats.readers.jsonl import json_lines, parse_json
from planfeed.formats.readers.text_stream import utf8_chunks
from planfeed.formats.readers.tokens.flat import read_tokens
from planfeed.formats.shards.shard import MAX_TOKEN_ID
from planfeed.planner.explain import Limits

_USUAL_COLUMNS = "text", "tokens", "input_ids"
_READER_MEMORY_BYTES = 8 << 20

Query = str | list[int]


def read_queries(path: Path, column: str | None) -> list[Query]:
    """A query for each record of a file."""
    with explaining("read", path):
        if path.is_file():
            return _read(path, path, column)
        # A pipe, as from `<(...)`, can be read only once, and readers look at a file's start first.
        with path.open("rb") as pipe, tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(pipe, copy)
            copy.flush()
            return _read(path, Path(copy.name), column)


def _read(path: Path, content: Path, column: str | None) -> list[Query]:
    """`path` gives the format, and the name for messages. `content` holds the bytes.

    If the name implies no format, each line is a text, unless all lines are JSON objects. A search for such
    lines as they stand would wrongly find that the data has none of their texts.
    """
    if name := detect(path):
        return _read_as(name, path, content, column)
    are_objects = all(map(_is_json_object, _read_as("text", path, content, None)))
    return _read_as("jsonl" if are_objects else "text", path, content, column)


def _is_json_object(line: Query) -> bool:
    try:
        return isinstance(parse_json(str(line).encode()), dict)
    except RecordError:
        return False


def _read_as(name: str, path: Path, content: Path, column: str | None) -> list[Query]:
    reader = FORMATS[name]
    parts = reader.parts(path)
    limits = Limits()
    file = DataFile(
        path=parts[reader.named_by],
        options=Options(records="line"),
        max_record_bytes=limits.max_record_bytes,
        max_row_group_bytes=limits.max_row_group_bytes,
        room=_READER_MEMORY_BYTES,
        parts=parts,
        copy=lambda _: content,
    )
    if isinstance(reader, TokenFormat):
        if column is not None:
            raise PlanfeedError(f"{path} holds token ids, and has no columns. Leave out --column.")
        return list(_token_records(file, reader))
    if name == "jsonl" and column is None:
        return list(_json_line_queries(file, reader))
    if name == "json" and column is None and (queries := _bare_json_list(file, reader)):
        return queries

    column = _column_of(file, reader, column)
    queries = list(_column_queries(file, reader, column, "text"))
    if name == "text":
        return [line for line in queries if not str(line).isspace()]
    if name in ("csv", "tsv") and all(str(cell).startswith("[") for cell in queries):
        with suppress(PlanfeedError):  # A CSV cell has no type, so only its content shows a list of ids.
            return list(_column_queries(file, reader, column, "tokens"))
    return queries


def _column_of(file: DataFile, reader: RecordFormat, named: str | None) -> str:
    """The column that was named, or else the first of the usual ones that the file has."""
    candidates = _USUAL_COLUMNS if named is None else (named,)
    found = reader.columns(file) or candidates  # If no record can be read, reading them says why.
    if column := next((each for each in candidates if each in found), None):
        return column
    raise PlanfeedError(
        f"{file.path} has no column {' or '.join(map(repr, candidates))}. Name the one that holds the "
        f"queries with --column. {choices(named, found)}"
    )


def _column_queries(file: DataFile, reader: RecordFormat, column: str, kind: Kind) -> Iterator[Query]:
    first = 0
    for chunk in reader.read(file, {column: kind}):
        records = chunk.decode()
        faults = dict(records.faults)
        for position, value in enumerate(plain_values(records.columns[column], column, faults)):
            query = _as_query(value)
            if query is None or position in faults:
                where = f"line {records.lines[position]}" if records.lines else f"record {first + position}"
                problem = faults.get(
                    position, f"{column!r} is {brief(value)}, not text or a list of token ids"
                )
                raise PlanfeedError(f"{file.path}, {where}: {problem}.")
            yield query
        first += records.count


def _json_line_queries(file: DataFile, reader: RecordFormat) -> Iterator[Query]:
    """A query for each line. Each may have `text`, or `tokens`, or be a bare string."""
    for line, _, number in json_lines(file, utf8_chunks(file)):
        try:
            value = parse_json(line)
        except RecordError as error:
            raise PlanfeedError(f"{file.path}, line {number}: {error}.") from error
        candidates = map(value.get, _USUAL_COLUMNS) if isinstance(value, dict) else [value]
        query = next((each for each in map(_as_query, candidates) if each is not None), None)
        if query is None:
            _column_of(file, reader, None)  # If no line has such a column, its error names the real ones.
            raise PlanfeedError(
                f"{file.path}, line {number}: expected an object with `text` or `tokens`, not {brief(value)}."
            )
        yield query


def _bare_json_list(file: DataFile, reader: RecordFormat) -> list[Query]:
    """The queries of a file such as `["a", "b"]`, which has no columns. For any other file, []."""
    if reader.columns(file):
        return []
    try:
        values = parse_json(b"".join(utf8_chunks(file)))
    except RecordError:
        return []
    is_bare = isinstance(values, list) and all(_as_query(each) is not None for each in values)
    return values if is_bare else []


def _token_records(file: DataFile, reader: TokenFormat) -> Iterator[Query]:
    layout = reader.layout(file)
    start = 0
    for lengths in layout.lengths():
        for length in lengths.tolist():
            query = _as_query(read_tokens(file, layout, start, start + length))
            if query is None:
                raise PlanfeedError(
                    f"{file.path} holds a number that is no token id (0 to {MAX_TOKEN_ID:,})."
                )
            yield query
            start += length


def _as_query(value: object) -> Query | None:
    """The value, if it is a text or a list of token ids."""
    match value.tolist() if isinstance(value, np.ndarray) else value:
        case str(text):
            return text
        case [*ids] if all(type(each) is int and 0 <= each <= MAX_TOKEN_ID for each in ids):
            return cast(list[int], ids)
    return None
