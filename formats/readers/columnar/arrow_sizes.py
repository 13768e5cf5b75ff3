"""Reads the sizes of an Arrow IPC file's batches from its messages, which are FlatBuffers.

pyarrow does not show these sizes, decompresses a batch however large it is, and takes a cut stream for a
shorter one. Positions here are byte offsets in the file, and 0 stands for an absent field.
"""

import struct
from collections.abc import Iterator

FILE_MAGIC = b"ARROW1"

_CONTINUATION = b"\xff" * 4  # the marker before each message's size
_FIRST_MESSAGE = 8  # in a file: after the magic and its padding
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3  # kinds of message
# The numbers of fields, as in Message.fbs and File.fbs.
_KIND, _HEADER, _BODY_BYTES = 1, 2, 3  # of a message
_DATA = 1  # of a dictionary batch
_BUFFERS, _COMPRESSION = 2, 3  # of a record batch
_DICTIONARIES, _RECORD_BATCHES = 2, 3  # of a footer


def batch_sizes(data: memoryview) -> Iterator[tuple[int, bool]]:
    """Each batch's expanded bytes, and whether it is compressed. Raises ValueError if they make no sense."""
    try:
        is_file = data[: len(FILE_MAGIC)] == FILE_MAGIC
        for message, body in _messages_in_file(data) if is_file else _messages_in_stream(data):
            kind = _number(data, "<B", _field(data, message, _KIND))
            if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
                continue
            batch = _follow(data, _field(data, message, _HEADER))
            if kind == _DICTIONARY_BATCH:
                batch = _follow(data, _field(data, batch, _DATA))
            if not _field(data, batch, _COMPRESSION):
                yield _body_bytes(data, message), False
                continue
            # A compressed buffer begins with its expanded size, or with -1 if it was left as it is.
            buffers = _structs(data, "<qq", _field(data, batch, _BUFFERS))
            yield sum(max(_number(data, "<q", body + at), size) for at, size in buffers if size), True
    except (struct.error, OverflowError) as error:
        raise ValueError(
            "it ends before the mark that ends Arrow data, or a message is unreadable"
        ) from error


def _messages_in_file(data: memoryview) -> Iterator[tuple[int, int]]:
    """Where the header and the body of each message start, by a file's footer."""
    if data[-len(FILE_MAGIC) :] != FILE_MAGIC:
        raise ValueError("it has no footer")
    footer_end = len(data) - len(FILE_MAGIC) - 4  # Its size stands here.
    footer = _follow(data, footer_end - _number(data, "<i", footer_end))
    # The end of all known messages, of which the first is the schema.
    end = sum(_prefix(data, _FIRST_MESSAGE)) if _has_continuation(data, _FIRST_MESSAGE) else 0
    for number in _DICTIONARIES, _RECORD_BATCHES:
        for at, header_bytes, body_bytes in _structs(data, "<qi4xq", _field(data, footer, number)):
            yield _follow(data, _prefix(data, at)[0]), at + header_bytes
            end = max(end, at + header_bytes + body_bytes)
    if _has_continuation(data, end) and _prefix(data, end)[1]:
        raise ValueError("it holds a batch that its footer does not list")


def _messages_in_stream(data: memoryview) -> Iterator[tuple[int, int]]:
    """Where the header and the body of each message start, by walking a stream to its end marker."""
    at, size = _prefix(data, 0)
    while size:
        message = _follow(data, at)
        yield message, at + size
        at, size = _prefix(data, at + size + _body_bytes(data, message))
    if at != len(data):
        raise ValueError("other bytes follow the mark that ends its stream")


def _prefix(data: memoryview, at: int) -> tuple[int, int]:
    """Where a message's header starts, and its size. Old writers leave out the continuation marker."""
    at += 4 * _has_continuation(data, at)
    return at + 4, struct.unpack_from("<I", data, at)[0]


def _has_continuation(data: memoryview, at: int) -> bool:
    return data[at : at + 4] == _CONTINUATION


def _body_bytes(data: memoryview, message: int) -> int:
    return _number(data, "<Q", _field(data, message, _BODY_BYTES))


def _field(data: memoryview, table: int, number: int) -> int:
    """Where a table's field is, or 0 if it is absent."""
    vtable = table - _number(data, "<i", table)
    entry = 4 + 2 * number
    offset = _number(data, "<H", vtable + entry) if entry < _number(data, "<H", vtable) else 0
    return offset and table + offset


def _number(data: memoryview, code: str, at: int) -> int:
    """The scalar of `struct` format `code` at a position. An absent field has its default, 0."""
    return int(struct.unpack_from(code, data, at)[0]) if at else 0


def _follow(data: memoryview, at: int) -> int:
    """The position that the relative offset at `at` points to."""
    return at + _number(data, "<I", at)


def _structs(data: memoryview, code: str, at: int) -> Iterator[tuple[int, ...]]:
    """The items of the vector that the offset at `at` points to, unpacked with `code`."""
    start = _follow(data, at)
    return struct.iter_unpack(code, data[start + 4 :][: _number(data, "<I", start) * struct.calcsize(code)])
