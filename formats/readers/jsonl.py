"""JSON Lines: one object a line, or one list of messages. Blank lines are not records."""

import codecs
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import kernel
from planfeed.formats.errors import RecordError, brief
from planfeed.formats.readers.base import RECORD_OVERHEAD, Chunk, Column, DataFile, Records, Wanted
from planfeed.formats.readers.json_text import text_at
from planfeed.formats.readers.record_codec import Codec, RawRecord, codec_format, decode_batch, not_utf8
from planfeed.formats.readers.text_stream import Lines, blocks_of_lines, joined, utf8_chunks

_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"})  # OpenAI's and ShareGPT's
_STARTS_A_JSON_FILE = re.compile(rb"\s*(\[\s*\{|[\[{]\s*$)")
_JOINED_FILES_HINT = (
    ". A second record starts there, as where files without a last newline were joined. Each needs a line "
    "of its own"
)

_NUL, _SPACE, _MINUS, _COMMA, _OPEN_LIST, _CLOSE_LIST, _ZERO, _NINE = b"\0 -,[]09"
_SAFE_DIGITS = 18  # A number of more digits may overflow int64.


class JsonSyntaxError(RecordError):
    pass


def json_lines(file: DataFile, chunks: Iterator[bytes]) -> Iterator[RawRecord]:
    return itertools.chain.from_iterable(map(_raw_records, _without_blanks(file, chunks)))


def _raw_records(lines: Lines) -> Iterator[RawRecord]:
    return ((line, len(line), number) for number, line in lines)


def _without_blanks(file: DataFile, chunks: Iterator[bytes]) -> Iterator[Lines]:
    for lines in blocks_of_lines(file, chunks):
        is_record = lines.ends > lines.starts
        may_be_blank = is_record & (np.frombuffer(lines.data, np.uint8)[lines.starts] <= _SPACE)
        is_record[may_be_blank] = [not line.isspace() for _, line in lines[may_be_blank]]
        yield lines[is_record]


def _read(file: DataFile, wanted: Wanted) -> Iterator[Chunk]:
    """Cut the lines into chunks, with no Python for each line."""
    for lines in _without_blanks(file, joined(utf8_chunks(file), file.chunk_bytes)):
        sizes = np.append(0, np.cumsum(lines.ends - lines.starts + RECORD_OVERHEAD))
        count = max(1, round(sizes[-1] / file.chunk_bytes))
        firsts = np.searchsorted(sizes, np.arange(count + 1) * sizes[-1] // count)
        for first, end in itertools.pairwise(np.unique(firsts)):
            yield Chunk(partial(_decode, lines[first:end], wanted), int(sizes[end] - sizes[first]))


def _decode(lines: Lines, wanted: Wanted) -> Records:
    names = list(wanted)
    if list(wanted.values()) == ["text"] and (texts := text_at(lines, names[0])) is not None:
        return Records(len(lines), {names[0]: texts}, lines=lines.numbers.tolist())
    return decode_batch(list(_raw_records(lines)), CODEC, wanted)


def parse_json(data: bytes | msgspec.Raw) -> Any:
    """Parse with msgspec, which is fast, or else with `json`. Raises `RecordError` if both fail."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        pass
    try:  # `json` accepts the NaN that Python writes, and gives better messages.
        return json.loads(bytes(data).decode("utf-8-sig"))
    except RecursionError as error:
        raise RecordError("it is nested too deeply") from error
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from error
    except json.JSONDecodeError as error:
        found = brief(error.doc[error.pos : error.pos + 20].rstrip()) if error.doc[error.pos :] else "its end"
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}, {found}"
        is_joined = error.msg == "Extra data" and error.doc[error.pos] in "{[\ufeff"
        hint = _JOINED_FILES_HINT if is_joined else ""
        raise JsonSyntaxError(f"it is not valid JSON ({problem}){hint}") from error
    except ValueError as error:  # a number of thousands of digits
        raise RecordError(f"it cannot be read ({error})") from error


def split_object(data: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
    """An object's values, still as JSON."""
    try:
        return _split_object(data)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        found = parse_json(data)
    if not isinstance(found, dict):
        raise RecordError(f"it is {brief(found)}, not a JSON object")
    try:
        return {name: msgspec.Raw(json.dumps(value).encode()) for name, value in found.items()}
    except RecursionError as error:
        raise RecordError("it is nested too deeply") from error


def inner_object(value: bytes | msgspec.Raw) -> dict[str, msgspec.Raw] | None:
    """Like `split_object`, but None if the value is not an object."""
    return split_object(value) if bytes(memoryview(value)[:1]) == b"{" else None


def open_record(data: bytes) -> dict[str, msgspec.Raw]:
    """An object's values. A bare list of messages is the column `messages`."""
    try:
        return split_object(data)
    except RecordError:
        is_list = data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
        if not (is_list and _is_conversation(parse_json(data))):
            raise
    return {"messages": msgspec.Raw(data)}


def _is_conversation(items: list[Any]) -> bool:
    first = items[0] if items else None
    return isinstance(first, dict) and any(keys <= first.keys() for keys in _MESSAGE_KEYS)


def _open_line(line: bytes) -> dict[str, msgspec.Raw]:
    try:
        return open_record(line)
    except RecordError as error:
        if _STARTS_A_JSON_FILE.match(line):
            hint = "JSON Lines has one object a line, so an array or an indented file needs `format: json`"
            raise RecordError(f"{error}. {hint}") from error
        raise


def text_columns(records: list[bytes], names: tuple[str, ...]) -> dict[str, Column] | None:
    """Decode the named columns in one pass.

    None unless they are text in every record, and no record has a key that the first one lacks.
    """
    try:
        keys = tuple(_split_object(records[0]))
        positions = {name: keys.index(name) for name in names}
        rows = list(map(_decoder(keys, names), records))
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return None
    return {name: list(map(attrgetter(f"_{position}"), rows)) for name, position in positions.items()}


@lru_cache(maxsize=16)
def _decoder(keys: tuple[str, ...], texts: tuple[str, ...]) -> Callable[[bytes], Any]:
    """A decoder for records with these `keys`, of which `texts` must be strings. Key n becomes `_n`.

    An unknown key is an error, since msgspec would skip it without checking that it is UTF-8.
    """
    names = {f"_{position}": key for position, key in enumerate(keys)}
    fields = [(name, str) if key in texts else (name, msgspec.Raw, None) for name, key in names.items()]
    row = msgspec.defstruct("Row", fields, rename=names, kw_only=True, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(row).decode


def _integer_lists(values: list[msgspec.Raw]) -> "pa.Array | None":
    """Valid JSON values as an array, if each is a flat list of integers."""
    if memoryview(values[0])[0] != ord("["):
        return None
    text = np.frombuffer(b"\0".join([*values, b""]), np.uint8)
    numbers = np.empty(len(text) // 2, np.int64)
    ends = np.zeros(len(values) + 1, np.int64)
    if not _parse_integer_lists(text, numbers, ends):
        return None
    return pa.LargeListArray.from_arrays(ends, numbers[: ends[-1]])


@kernel
def _parse_integer_lists(text: Array, numbers: Array, ends: Array) -> bool:
    """Parse valid JSON lists, each followed by a NUL, into `numbers` and the lists' `ends`.

    Returns False if a value is anything but a flat list of integers that surely fit int64.
    """
    count = lists = digits = value = 0
    sign = 1
    inside = False
    for byte in text:
        if inside and _ZERO <= byte <= _NINE and digits < _SAFE_DIGITS:
            value = value * 10 + (int64(byte) - _ZERO)
            digits += 1
        elif inside and byte in (_COMMA, _CLOSE_LIST):
            if digits:
                numbers[count] = sign * value
                count += 1
            sign = 1
            digits = value = 0
            inside = byte == _COMMA
        elif inside and byte == _MINUS:
            sign = -1
        elif byte == _OPEN_LIST and not inside:
            inside = True
        elif byte == _NUL:
            lists += 1
            ends[lists] = count
        elif byte > _SPACE:
            return False
    return True


CODEC = Codec(_open_line, lambda value, _: parse_json(value), inner_object, _integer_lists, text_columns)
_BY_RECORD = codec_format(
    lambda file: (json_lines(file, utf8_chunks(file)), CODEC),
    suffixes=(".jsonl", ".ndjson"),
    options=("encoding",),
)
FORMAT = dataclasses.replace(_BY_RECORD, read=_read)
