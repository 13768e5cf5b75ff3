"""Reads a file as chunks of decompressed bytes. A compressed stream that is cut short is an error."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

import pyarrow as pa
import zstandard

from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.readers.archives import ZIP_MAGICS, zip_chunks
from planfeed.formats.readers.base import DataFile

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip")
LARGEST_WINDOW = 2**31  # bytes of history that a zstd frame may ask for

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_XZ_MAGIC = b"\xfd7zXZ\0"
_GZIP_MAGIC = b"\x1f\x8b"
_LZ4_MAGIC = b"\x04\x22\x4d\x18"
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_LONGEST_MAGIC = 10  # bzip2's
_XZ_DICTIONARY = 65 << 20  # the memory that xz's highest preset needs


def decompressed(file: DataFile, *, is_plain: bool = False) -> Iterator[bytes]:
    """The content of a plain, gzip, zstd, bzip2, xz, LZ4 or zip file, told apart by its first bytes.

    `is_plain` skips that test, for binary formats whose first bytes may look like a compressor's magic.
    """
    with explaining("read", file.path), file.open() as raw:
        size = raw.seek(0, io.SEEK_END)
        raw.seek(0)
        head = b"" if is_plain else raw.read(_LONGEST_MAGIC)
        raw.seek(0)
        chunks = _chunks(file, raw, head)
        try:
            for chunk in filter(None, chunks):
                file.advance(min(raw.tell() / max(size, 1), 1))
                yield chunk
        except (EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError) as error:
            # The system's errors have an errno. gzip and bz2 report damage as an OSError without one.
            if getattr(error, "errno", None):
                raise
            raise file.damaged(error) from error


class ByteReader:
    """Takes exact numbers of bytes from a stream of chunks."""

    def __init__(self, file: DataFile, chunks: Iterator[bytes]) -> None:
        self._file = file
        self._chunks = chunks
        self._rest = memoryview(b"")  # of the current chunk

    def at_end(self) -> bool:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        return not self._rest

    def take(self, count: int, what: str) -> bytes:
        """The next `count` bytes. `what` names them in the error if the file ends first."""
        taken = []
        while count:
            if self.at_end():
                raise self._file.damaged(f"it ends inside {what}")
            taken.append(self._rest[:count])
            self._rest = self._rest[count:]
            count -= len(taken[-1])
        return b"".join(taken)


def zstd_blocks(file: DataFile, raw: BinaryIO) -> Iterator[bytes]:
    """Decompress a zstd file one of its blocks at a time. A block expands to at most 128 KiB.

    The library's stream readers take a cut file for a shorter one. Its `decompressobj` can tell the two
    apart, but puts no bound on its output, so it is fed single blocks.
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
            prefix = take(3)  # the block's header
            bits = int.from_bytes(prefix, "little")
            is_last = bool(bits & 1)
            is_run = (bits >> 1) & 3 == 1  # A run stores one byte, which it repeats `size` times.
            size = bits >> 3
            checksum = 4 if is_last and parameters.has_checksum else 0
            yield frame.decompress(prefix + take((1 if is_run else size) + checksum))


def _chunks(file: DataFile, raw: BinaryIO, head: bytes) -> Iterator[bytes]:
    """Decompress `raw` in the way that its first bytes, `head`, call for."""
    if head.startswith(_ZSTD_MAGIC) or _SKIPPABLE_FRAME.match(head):
        return zstd_blocks(file, raw)
    if _BZIP2.match(head):
        return _members(file, raw, bz2.BZ2Decompressor)
    if head.startswith(_XZ_MAGIC):
        file.hold("its xz dictionary", _XZ_DICTIONARY)
        return _members(file, raw, lzma.LZMADecompressor)
    if head.startswith(_LZ4_MAGIC):
        frames = pa.CompressedInputStream(raw, "lz4")
        return iter(lambda: frames.read(file.chunk_bytes), b"")
    if head.startswith(ZIP_MAGICS):
        return zip_chunks(file, raw)
    is_gzip = head.startswith(_GZIP_MAGIC)
    if not is_gzip and file.path.suffix.lower() in COMPRESSED:
        raise PlanfeedError(
            f"{file.path} is named as a compressed file, and {'is not one' if head else 'is empty'}. "
            f"Copy it again, or if it is plain, take {file.path.suffix} off its name."
        )
    stream = gzip.GzipFile(fileobj=raw) if is_gzip else raw
    return iter(lambda: stream.read(file.chunk_bytes), b"")


def _members(
    file: DataFile, raw: BinaryIO, new_decompressor: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]
) -> Iterator[bytes]:
    """Decompress the concatenated streams ("members") of a bzip2 or xz file.

    `bz2.open` and `lzma.open` would take a damaged later member for the end of the file.
    """
    data = raw.read(file.chunk_bytes)
    while data:
        member = new_decompressor()
        while not member.eof:
            if member.needs_input and not data:
                data = raw.read(file.chunk_bytes)
                if not data:
                    raise EOFError("it ends inside a compressed stream")
            yield member.decompress(data, file.chunk_bytes)
            data = b""
        data = member.unused_data or raw.read(file.chunk_bytes)
        if isinstance(member, lzma.LZMADecompressor):
            data = _after_padding(file, raw, data)


def _after_padding(file: DataFile, raw: BinaryIO, data: bytes) -> bytes:
    """Skip the zeros that xz allows after a member, four at a time. Returns the bytes that follow them."""
    zeros = 0
    while data and not data.lstrip(b"\0"):
        zeros += len(data)
        data = raw.read(file.chunk_bytes)
    rest = data.lstrip(b"\0")
    if (zeros + len(data) - len(rest)) % 4:
        raise EOFError("the zeros after a compressed stream do not come in fours")
    return rest
