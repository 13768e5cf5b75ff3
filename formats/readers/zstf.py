"""msgpack.zstf, a shard format of the o41-training-data loader.

Each record is a big-endian u64 size, and a zstd frame of that size that holds a MessagePack map.
"""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import zstandard

from planfeed.formats.errors import RecordError
from planfeed.formats.readers.base import DataFile, Kind
from planfeed.formats.readers.compression import LARGEST_WINDOW, ByteReader, decompressed, zstd_blocks
from planfeed.formats.readers.record_codec import Codec, RawRecord, codec_format

_split_map = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode
_FLOAT32 = 0xCA  # the first byte of such a value
_ERRORS = (ValueError, TypeError, OverflowError, msgspec.MsgspecError, RecursionError)


def _records(file: DataFile) -> Iterator[RawRecord]:
    reader = ByteReader(file, decompressed(file, is_plain=True))
    file_size = file.path.stat().st_size
    context = zstandard.ZstdDecompressor(max_window_size=LARGEST_WINDOW)
    for number in itertools.count():
        if reader.at_end():
            return
        what = f"record {number}"
        size = int.from_bytes(reader.take(8, what), "big")
        if not 0 < size <= file_size:
            raise file.damaged(f"{what} claims {size:,} of its {file_size:,} bytes")
        file.admit(size - size // 128 - 64, what)  # A frame can be a little larger than its content.
        try:
            record = _expand(file, context, reader.take(size, what), what)
        except (zstandard.ZstdError, EOFError) as error:
            raise file.damaged(f"{what} is not one whole zstd frame ({error})") from error
        yield record, 2 * len(record), None  # It decodes to as many objects as JSON of twice its size.


def _expand(file: DataFile, context: zstandard.ZstdDecompressor, frame: bytes, what: str) -> bytes:
    """Decompress one record: at once if its frame states its size, and else block by block."""
    if (size := zstandard.frame_content_size(frame)) > 0:
        file.admit(size, what)
        return context.decompress(frame, allow_extra_data=False)
    blocks = []
    size = 0
    for block in zstd_blocks(file, io.BytesIO(frame)):
        size += len(block)
        file.admit(size, what)
        blocks.append(block)
    return b"".join(blocks)


def _open(record: bytes) -> dict[str, msgspec.Raw]:
    try:
        return _split_map(record)
    except _ERRORS as error:
        raise _fault("a MessagePack map with text keys", error) from error


def _open_nested(value: msgspec.Raw) -> dict[str, msgspec.Raw] | None:
    try:
        return _split_map(value)
    except _ERRORS:
        return None


def _decode(value: msgspec.Raw, kind: Kind) -> Any:
    try:
        decoded = msgspec.msgpack.decode(value)
    except _ERRORS as error:
        raise _fault("valid MessagePack", error) from error
    return np.float32(decoded) if kind == "scalar" and memoryview(value)[0] == _FLOAT32 else decoded


def _fault(expected: str, error: Exception) -> RecordError:
    is_deep = isinstance(error, RecursionError)
    return RecordError("it is nested too deeply" if is_deep else f"it is not {expected} ({error})")


FORMAT = codec_format(lambda file: (_records(file), Codec(_open, _decode, _open_nested)), suffixes=(".zstf",))
