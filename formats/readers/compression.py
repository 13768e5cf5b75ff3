"""A file as blocks of bytes: decompressed, in UTF-8, and as lines."""

import bz2
import codecs
import gzip
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

import pyarrow as pa
import zstandard

from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.readers.archives import ZIP_MAGICS, refuse_archive, zip_blocks
from planfeed.formats.readers.base import DataFile
from planfeed.formats.readers.charsets import in_utf8

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip")
LARGEST_WINDOW = 2**31

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_LZ4_MAGIC = b"\x04\x22\x4d\x18"
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_LONGEST_MAGIC = 10  # bzip2's
_XZ_DICTIONARY = 65 << 20  # at the highest preset
_HEAD_BYTES = 1 << 16  # in which the encoding and the kind of line end show


def decompressed(file: DataFile, *, is_plain: bool = False) -> Iterator[bytes]:
    """The content of a plain, gzip, zstd, bzip2, xz, LZ4 or zip file, told apart by its first bytes."""
    with explaining("read", file.path), file.local().open("rb") as raw:
        size = os.fstat(raw.fileno()).st_size
        blocks = _blocks(file, raw, b"" if is_plain else raw.peek(_LONGEST_MAGIC)[:_LONGEST_MAGIC])
        try:
            for block in filter(None, blocks):
                file.advance(min(raw.tell() / max(size, 1), 1))
                yield block
        except (EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError) as error:
            if getattr(error, "errno", None):  # The system's. gzip and bz2 raise OSError without one.
                raise
            raise file.damaged(error) from error


def utf8(file: DataFile) -> Iterator[bytes]:
    """The content of a text file in UTF-8, without a byte-order mark. If its lines end in CR, they get LF."""
    head, blocks = peek(decompressed(file), _HEAD_BYTES)
    refuse_archive(file, head)
    head, blocks = peek(in_utf8(file, head, blocks), _HEAD_BYTES)
    blocks = itertools.chain([next(blocks).removeprefix(codecs.BOM_UTF8)], blocks)
    if b"\r" in head[:-1] and b"\n" not in head:
        return (block.replace(b"\r", b"\n") for block in blocks)
    return blocks


def lines(file: DataFile, blocks: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each line's number, and the line without its LF."""
    pieces: list[bytes] = []  # of a line that has not ended
    size, number = 0, 1
    for block in itertools.chain(blocks, [b"\n"]):
        start = 0
        while (end := block.find(b"\n", start)) >= 0:  # `split` looks at a byte at a time.
            line, start = block[start:end], end + 1
            if pieces:
                line, pieces, size = b"".join([*pieces, line]), [], 0
            if len(line) > file.max_record_bytes:
                raise file.too_large(f"line {number}", "max_record_bytes")
            yield number, line
            number += 1
        pieces.append(block[start:])
        size += len(block) - start
        file.admit(size, f"line {number}")


def peek(blocks: Iterator[bytes], count: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `count` bytes, and all the blocks again. The first of them holds those bytes."""
    head = b""
    while len(head) < count and (block := next(blocks, None)) is not None:
        head += block
    return head[:count], itertools.chain([head], blocks)


class Cursor:
    """Takes exact numbers of bytes from blocks."""

    def __init__(self, file: DataFile, blocks: Iterator[bytes]) -> None:
        self._file, self._blocks = file, blocks
        self._rest = memoryview(b"")

    def at_end(self) -> bool:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        return not self._rest

    def take(self, count: int, what: str) -> bytes:
        pieces = []
        while count:
            if self.at_end():
                raise self._file.damaged(f"it ends inside {what}")
            pieces.append(self._rest[:count])
            self._rest, count = self._rest[count:], count - len(pieces[-1])
        return b"".join(pieces)


def zstd_blocks(file: DataFile, raw: BinaryIO) -> Iterator[bytes]:
    """Decode one zstd block at a time.

    The library's own readers take a cut file for a shorter one, and its one reader that can tell
    puts no bound on its output. A block expands to at most 128 KiB.
    """

    def take(count: int) -> bytes:
        data = raw.read(count)
        if len(data) < count:
            raise EOFError("it ends inside a zstd frame")
        return data

    context = zstandard.ZstdDecompressor(max_window_size=LARGEST_WINDOW)
    while first := raw.read(1):
        magic = first + take(3)
        if _SKIPPABLE_FRAME.match(magic):
            size = int.from_bytes(take(4), "little")
            for done in range(0, size, file.chunk_bytes):
                take(min(file.chunk_bytes, size - done))
            continue
        if magic != _ZSTD_MAGIC:
            raise EOFError("it has bytes that are no zstd frame")
        header = magic + take(1)
        header += take(zstandard.frame_header_size(header) - len(header))
        parameters = zstandard.get_frame_parameters(header)
        file.hold("its zstd window", min(parameters.window_size, LARGEST_WINDOW))
        frame = context.decompressobj()
        frame.decompress(header)
        is_last = False
        while not is_last:
            prefix = take(3)  # From the lowest bit: is_last, two of kind, and the size. A run is one byte.
            bits = int.from_bytes(prefix, "little")
            is_last, is_run, size = bool(bits & 1), bits >> 1 & 3 == 1, bits >> 3
            checksum = 4 if is_last and parameters.has_checksum else 0
            yield frame.decompress(prefix + take((1 if is_run else size) + checksum))


def _blocks(file: DataFile, raw: BinaryIO, head: bytes) -> Iterator[bytes]:
    if head.startswith(_ZSTD_MAGIC) or _SKIPPABLE_FRAME.match(head):
        return zstd_blocks(file, raw)
    if _BZIP2.match(head):
        return _members(file, raw, bz2.BZ2Decompressor)
    if head.startswith(b"\xfd7zXZ\0"):
        file.hold("its xz dictionary", _XZ_DICTIONARY)
        return _members(file, raw, lzma.LZMADecompressor)
    if head.startswith(_LZ4_MAGIC):
        frames = pa.CompressedInputStream(raw, "lz4")
        return iter(lambda: frames.read(file.chunk_bytes), b"")
    if head.startswith(ZIP_MAGICS):
        return zip_blocks(file, raw)
    is_gzip = head.startswith(b"\x1f\x8b")
    if not is_gzip and file.path.suffix.lower() in COMPRESSED:
        raise PlanfeedError(
            f"{file.path} is named as a compressed file, and {'is not one' if head else 'is empty'}. "
            f"Copy it again, or if it is plain, take {file.path.suffix} off its name."
        )
    stream = gzip.GzipFile(fileobj=raw) if is_gzip else raw
    return iter(lambda: stream.read(file.chunk_bytes), b"")


def _members(
    file: DataFile, raw: BinaryIO, begin: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]
) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` take a damaged later member for the end of the file."""
    data = raw.read(file.chunk_bytes)
    while data:
        member = begin()
        while not member.eof:
            if member.needs_input and not (data := data or raw.read(file.chunk_bytes)):
                raise EOFError("it ends inside a compressed stream")
            yield member.decompress(data, file.chunk_bytes)
            data = b""
        data = member.unused_data or raw.read(file.chunk_bytes)
        if isinstance(member, lzma.LZMADecompressor):
            data = _after_padding(file, raw, data)


def _after_padding(file: DataFile, raw: BinaryIO, data: bytes) -> bytes:
    """xz allows zeros after a member, four at a time."""
    zeros = 0
    while data and not data.lstrip(b"\0"):
        zeros, data = zeros + len(data), raw.read(file.chunk_bytes)
    rest = data.lstrip(b"\0")
    if (zeros + len(data) - len(rest)) % 4:
        raise EOFError("the zeros after a compressed stream do not come in fours")
    return rest
