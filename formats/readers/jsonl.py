"""JSON Lines: one object a line, or one list of messages. Blank lines are not records."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import kernel
from planfeed.formats.errors import RecordError, brief
from planfeed.formats.readers.base import Column, DataFile
from planfeed.formats.readers.record_codec import Codec, Found, not_utf8, object_format
from planfeed.formats.readers.text_stream import numbered_lines, utf8_chunks

_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"})  # OpenAI's and ShareGPT's
_STARTS_A_JSON_FILE = re.compile(rb"\s*(\[\s*\{|[\[{]\s*$)")
_JOINED = (
    ". A second record starts there, as where files without a last newline were joined. Each needs a line "
    "of its own"
)


class JsonSyntaxError(RecordError):
    pass


def json_lines(file: DataFile, chunks: Iterator[bytes]) -> Iterator[Found]:
    return (
        (line, len(line), number)
        for number, line in numbered_lines(file, chunks)
        if line and not line.isspace()
    )


def parse_json(data: bytes | msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        pass
    try:  # Python writes NaN, which strict JSON lacks, and its parser explains itself better.
        return json.loads(bytes(data).decode("utf-8-sig"))
    except RecursionError as error:
        raise RecordError("it is nested too deeply") from error
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from error
    except json.JSONDecodeError as error:
        found = brief(error.doc[error.pos : error.pos + 20].rstrip()) if error.doc[error.pos :] else "its end"
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}, {found}"
        is_joined = error.msg == "Extra data" and error.doc[error.pos] in "{[\ufeff"
        raise JsonSyntaxError(f"it is not valid JSON ({problem}){_JOINED if is_joined else ''}") from error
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
    return split_object(value) if bytes(memoryview(value)[:1]) == b"{" else None


def open_record(data: bytes) -> dict[str, msgspec.Raw]:
    """An object's values. A bare list of messages is the column `messages`."""
    try:
        return split_object(data)
    except RecordError:
        if not (
            data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
            and _is_conversation(parse_json(data))
        ):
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
    """Columns in one pass, if they are text in each record, and none has a key that the first lacks."""
    try:
        keys = tuple(_split_object(records[0]))
        places = {name: keys.index(name) for name in names}
        rows = list(map(_decoder(keys, names), records))
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return None
    return {name: list(map(attrgetter(f"_{place}"), rows)) for name, place in places.items()}


@lru_cache(maxsize=16)
def _decoder(keys: tuple[str, ...], texts: tuple[str, ...]) -> Callable[[bytes], Any]:
    """An unknown key is an error, since msgspec would pass over it even if it is not UTF-8."""
    names = {f"_{place}": key for place, key in enumerate(keys)}
    fields = [(name, str) if key in texts else (name, msgspec.Raw, None) for name, key in names.items()]
    row = msgspec.defstruct("Row", fields, rename=names, kw_only=True, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(row).decode


def _integer_lists(values: list[msgspec.Raw]) -> "pa.Array | None":
    """Valid JSON values as an array, if each is a flat list of integers."""
    if memoryview(values[0])[0] != ord("["):
        return None
    text = np.frombuffer(b"\0".join([*values, b""]), np.uint8)
    numbers, ends = np.empty(len(text) // 2, np.int64), np.zeros(len(values) + 1, np.int64)
    if not _parse_integer_lists(text, numbers, ends):
        return None
    return pa.LargeListArray.from_arrays(ends, numbers[: ends[-1]])


@kernel
def _parse_integer_lists(text: Array, numbers: Array, ends: Array) -> bool:
    """`text` has a NUL after each list. A number of over 18 digits, which may overflow, makes it give up."""
    count = lists = digits = value = 0
    sign, inside = 1, False
    for byte in text:
        if inside and 48 <= byte <= 57 and digits < 18:  # 0-9
            value = value * 10 + (int64(byte) - 48)
            digits += 1
        elif inside and (byte == 44 or byte == 93):  # , ]
            if digits:
                numbers[count] = sign * value
                count += 1
            sign, digits, value, inside = 1, 0, 0, byte == 44
        elif inside and byte == 45:  # -
            sign = -1
        elif byte == 91 and not inside:  # [
            inside = True
        elif byte == 0:
            lists += 1
            ends[lists] = count
        elif byte > 32:
            return False
    return True


CODEC = Codec(_open_line, lambda value, _: parse_json(value), inner_object, _integer_lists, text_columns)
FORMAT = object_format(
    lambda file: (json_lines(file, utf8_chunks(file)), CODEC),
    suffixes=(".jsonl", ".ndjson"),
    options=("encoding",),
)
