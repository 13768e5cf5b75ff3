"""Reads a text file as chunks of UTF-8 or as lines, whatever its compression, encoding and line ends."""

import codecs
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planfeed.formats.common.arrays import Array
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


@dataclass(frozen=True)
class Lines:
    """Some whole lines of a text file. Each is `data[start:end]`, and has an LF after it."""

    data: bytes
    starts: Array
    ends: Array
    numbers: Array  # in the file, from 1

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | Array) -> "Lines":
        return Lines(self.data, self.starts[which], self.ends[which], self.numbers[which])

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        """Each line's number, and the line."""
        for number, start, end in zip(self.numbers.data, self.starts.data, self.ends.data, strict=True):
            yield number, self.data[start:end]


def numbered_lines(file: DataFile, chunks: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each line's number, from 1, and the line without its LF."""
    return itertools.chain.from_iterable(blocks_of_lines(file, chunks))


def blocks_of_lines(file: DataFile, chunks: Iterator[bytes]) -> Iterator[Lines]:
    """The lines that end in each chunk."""
    pending: list[bytes] = []  # the start of a line that continues in the next chunk
    pending_bytes = 0
    number = 1
    for chunk in itertools.chain(chunks, [b"\n"]):
        ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n"))
        pending.append(chunk)
        if len(ends):
            data = b"".join(pending)
            pending = [chunk[ends[-1] + 1 :]]
            ends += pending_bytes
            pending_bytes = len(pending[0])
            lines = Lines(data, np.append(0, ends[:-1] + 1), ends, np.arange(number, number + len(ends)))
            if len(too_long := np.flatnonzero(ends - lines.starts > file.max_record_bytes)):
                yield lines[: too_long[0]]
                raise file.too_large(f"line {number + too_long[0]}", "max_record_bytes")
            yield lines
            number += len(lines)
            del data, lines  # A large record's memory is released before the next is read.
        else:
            pending_bytes += len(chunk)
        file.admit(pending_bytes, f"line {number}")


def joined(chunks: Iterator[bytes], size: int) -> Iterator[bytes]:
    """The same bytes, in chunks of at least `size` but for the last. zstd's own are small."""
    while True:
        some = []
        missing = size
        while missing > 0 and (chunk := next(chunks, None)) is not None:
            some.append(chunk)
            missing -= len(chunk)
        if not some:
            return
        yield b"".join(some)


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
