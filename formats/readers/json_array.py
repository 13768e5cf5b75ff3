"""A .json file, streamed: an array of objects, indented objects one after another, or JSON Lines.

With `records_key` it is one object that holds such an array, and is read whole.
"""

import dataclasses
import re
from collections.abc import Iterator

import msgspec
import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import kernel
from planfeed.formats.errors import PlanfeedError, RecordError, brief, choices
from planfeed.formats.readers import jsonl
from planfeed.formats.readers.base import Column, DataFile
from planfeed.formats.readers.record_codec import Codec, RawRecord, codec_format, value_at
from planfeed.formats.readers.text_stream import peek, read_whole, utf8_chunks

_HEAD_BYTES = 1 << 16  # in which the first record must start
_MULTILINE_START = re.compile(rb"\s*(\[|\{[ \t\r]*\n)")  # of an array or an indented object, not JSON Lines

_QUOTE, _BACKSLASH, _COMMA_BYTE, _OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b'"\\,[]{}'
_SPACE, _LF, _CR, _TAB = b" \n\r\t"

# Indices into the scanner's state, which lasts from one chunk to the next. _FIRST_LINE is the line where the
# current record starts, or 0 between records.
_IS_ARRAY, _DEPTH, _IN_STRING, _ESCAPED, _LINE, _FIRST_LINE, _EXPECTS = _STATE = range(7)
# The values of _EXPECTS: what may come next between records.
_START, _FIRST_VALUE, _VALUE, _COMMA, _NOTHING = range(5)
_SYNTAX_ERRORS = {
    _START: "a record is missing",
    _FIRST_VALUE: "a record is missing",
    _VALUE: "a record is missing after a comma",
    _COMMA: "a comma is missing between two records",
    _NOTHING: "more follows the end of the array. If each line is a list of messages, set `format: jsonl`",
}


def _start(file: DataFile) -> tuple[Iterator[RawRecord], Codec]:
    def open_record(record: tuple[bytes, int]) -> dict[str, msgspec.Raw]:
        try:
            return jsonl.open_record(record[0])
        except (
            jsonl.JsonSyntaxError
        ) as error:  # Fatal, since a missing quote may have swallowed many records.
            raise PlanfeedError(f"{file.path}, the record at line {record[1]}: {error}. Mend it.") from error

    def decode_texts(records: list[tuple[bytes, int]], names: tuple[str, ...]) -> dict[str, Column] | None:
        return jsonl.text_columns([record for record, _ in records], names)

    if file.options.records_key:
        return _under_key(file, file.options.records_key), jsonl.CODEC
    head, chunks = peek(utf8_chunks(file), _HEAD_BYTES)
    if not _MULTILINE_START.match(head):
        return jsonl.json_lines(file, chunks), jsonl.CODEC
    return _values(file, chunks), dataclasses.replace(
        jsonl.CODEC, open=open_record, decode_texts=decode_texts
    )


def _under_key(file: DataFile, key: str) -> Iterator[RawRecord]:
    """The records of the array at `key`, in a file that is one object."""
    text = read_whole(file, "the file, which `records_key` reads whole,")
    try:
        values = jsonl.split_object(msgspec.Raw(text))
        array = value_at(values, key, jsonl.CODEC)
    except RecordError as error:
        raise PlanfeedError(f"{file.path}: {error}. `records_key` is for a file of one object.") from error
    if array is None:
        raise PlanfeedError(f"{file.path} has no key {key!r} for `records_key`. {choices(key, values)}")
    view = memoryview(array)
    if view[0] != _OPEN_ARRAY:
        found = brief(str(view[:100], errors="replace"))
        raise PlanfeedError(f"{file.path}: {key!r} holds {found}, and `records_key` must name a list.")
    chunks = (bytes(view[at : at + file.chunk_bytes]) for at in range(0, len(view), file.chunk_bytes))
    file.hold("the whole file", len(text))
    for (record, _), size, _ in _values(file, chunks):  # These line numbers start at the array, so omit them.
        yield record, size, None


def _values(file: DataFile, chunks: Iterator[bytes]) -> Iterator[RawRecord]:
    """The top-level values of a JSON stream, or the elements of its array, each with its first line."""
    state = np.zeros(len(_STATE), np.int64)
    state[_LINE] = 1
    pending: list[bytes] = []  # the start of a record that continues in the next chunk
    size = 0
    for chunk in chunks:
        ranges = np.empty((len(chunk) // 2 + 2, 3), np.int64)  # A record takes two bytes at least.
        count, start, is_valid = _scan(np.frombuffer(chunk, np.uint8), state, ranges)
        for first, last, line in ranges[:count].tolist():
            if size + last - first > file.max_record_bytes:
                raise file.too_large(f"the record at line {line}", "max_record_bytes")
            record = b"".join([*pending, chunk[first:last]])
            pending = []
            size = 0
            yield (record, line), len(record), line
        if not is_valid:
            problem = _SYNTAX_ERRORS[state[_EXPECTS]]
            raise PlanfeedError(
                f"{file.path}, line {state[_LINE]}: it is not valid JSON: {problem}. Mend it."
            )
        if state[_FIRST_LINE]:
            pending.append(chunk[start:])
            size += len(chunk) - start
        file.admit(size, f"the record at line {state[_FIRST_LINE]}")
    if state[_FIRST_LINE]:
        raise file.damaged(f"the record at line {state[_FIRST_LINE]} does not end")
    if state[_IS_ARRAY] and state[_EXPECTS] != _NOTHING:
        raise file.damaged("its array does not end")


@kernel
def _scan(text: Array, state: Array, ranges: Array) -> tuple[int, int, bool]:
    """Write to `ranges` the start, end and first line of each record that ends in this chunk.

    Returns their count, the start of the unfinished record, and whether the syntax between records is valid.
    Inside a record only strings and brackets are tracked: the JSON parser checks the rest.
    """
    is_array, depth, in_string, escaped, line, first_line, expects = state
    count = start = 0
    is_valid = True
    for at in range(len(text)):
        byte = text[at]
        line += byte == _LF
        if in_string:
            in_string = 0 if byte == _QUOTE and not escaped else 1
            escaped = 1 if byte == _BACKSLASH and not escaped else 0
            continue
        opens = byte in (_OPEN_ARRAY, _OPEN_OBJECT)
        closes = byte in (_CLOSE_ARRAY, _CLOSE_OBJECT)
        is_comma = byte == _COMMA_BYTE
        if first_line and not depth and (closes or is_comma):  # A number, a string or a word ends here.
            ranges[count] = start, at, first_line
            count += 1
            first_line = 0
        if not first_line:
            if byte in (_SPACE, _LF, _CR, _TAB):
                continue
            if expects == _START and byte == _OPEN_ARRAY:
                is_array = 1
                expects = _FIRST_VALUE
                continue
            if is_array and expects == _COMMA and is_comma:
                expects = _VALUE
                continue
            if is_array and byte == _CLOSE_ARRAY and expects in (_COMMA, _FIRST_VALUE):
                expects = _NOTHING
                continue
            if closes or is_comma or expects in (_COMMA, _NOTHING):
                is_valid = False
                break
            start = at
            first_line = line
            expects = _COMMA if is_array else _FIRST_VALUE
        in_string = 1 if byte == _QUOTE else 0
        depth += 1 if opens else -1 if closes else 0
        if closes and not depth:
            ranges[count] = start, at + 1, first_line
            count += 1
            first_line = 0
    state[:] = is_array, depth, in_string, escaped, line, first_line, expects
    return count, start, is_valid


FORMAT = codec_format(
    _start,
    suffixes=(".json",),
    options=("encoding", "records_key"),
    advice="If its records are a list under one key, name that key as `records_key`.",
)
