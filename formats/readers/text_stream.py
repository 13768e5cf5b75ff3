"""Reads a text file as chunks of UTF-8 or as lines, whatever its compression, encoding and line ends."""

import codecs
import itertools
from collections.abc import Iterator

from planfeed.formats.readers.archives import refuse_archive
from planfeed.formats.readers.base import DataFile
from planfeed.formats.readers.charsets import in_utf8
from planfeed.formats.readers.compression import decompressed

_HEAD_BYTES = 1 << 16  # The encoding and the kind of line end are detected in this many first bytes.


def utf8_chunks(file: DataFile) -> Iterator[bytes]:
    """The content of a text file in UTF-8, without a byte-order mark. Lines that end in CR alone get LF."""
    head, chunks = peek(decompressed(file), _HEAD_BYTES)
    refuse_archive(file, head)
    head, chunks = peek(in_utf8(file, head, chunks), _HEAD_BYTES)
    chunks = itertools.chain([next(chunks).removeprefix(codecs.BOM_UTF8)], chunks)
    if b"\r" in head[:-1] and b"\n" not in head:
        return (chunk.replace(b"\r", b"\n") for chunk in chunks)
    return chunks


def numbered_lines(file: DataFile, chunks: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each line's number, from 1, and the line without its LF."""
    pending: list[bytes] = []  # the start of a line that continues in the next chunk
    pending_bytes = 0
    number = 1
    for chunk in itertools.chain(chunks, [b"\n"]):
        start = 0
        while (end := chunk.find(b"\n", start)) >= 0:  # faster than `split`, which tests a byte at a time
            line = chunk[start:end]
            start = end + 1
            if pending:
                line = b"".join([*pending, line])
                pending = []
                pending_bytes = 0
            if len(line) > file.max_record_bytes:
                raise file.too_large(f"line {number}", "max_record_bytes")
            yield number, line
            number += 1
        pending.append(chunk[start:])
        pending_bytes += len(chunk) - start
        file.admit(pending_bytes, f"line {number}")


def read_whole(file: DataFile, what: str) -> bytearray:
    """All of a text file, which counts as one record. `what` names it in the error if it is too large."""
    text = bytearray()
    for chunk in utf8_chunks(file):
        file.admit(len(text) + len(chunk), what)
        text += chunk
    return text


def peek(chunks: Iterator[bytes], count: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `count` bytes, and the whole stream again, with those bytes in its first chunk."""
    head = b""
    while len(head) < count and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head[:count], itertools.chain([head], chunks)
