"""Token ids end to end: NumPy's .npy, llm.c's .bin, and the bare files of OLMo and nanoGPT.

The content tells them apart, not the name: OLMo's .npy has no header. llm.c's header is 256 int32,
of which the first three are a magic number, a version and the count of tokens.
"""

import dataclasses
import io
import math
import re
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, brief, explaining
from planfeed.formats.readers.base import DEFAULT_RECORD_LENGTH, DataFile, TokenFormat, TokenLayout
from planfeed.formats.readers.compression import COMPRESSED
from planfeed.formats.readers.text_stream import numbered_lines, utf8_chunks
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError, rereading

_LLMC_HEADER = 1024  # bytes
_LLMC_START = struct.Struct("<3I")  # magic, version, count of tokens
# By magic number. One fork writes uint32 under uint16's magic, so the file's size decides.
_LLMC_DTYPES = {20240520: ["<u2", "<u4"], 20240801: ["<u4"]}
# Zip's magic alone could be two tokens, so this also matches the version, flags and compression after it.
_ZIP_START = re.compile(rb"PK\x03\x04[\0-\x3f]\0..[\0\x08\x0c\x0e\x5d]\0", re.DOTALL)
_LARGEST_HEADER = 10_240  # NumPy refuses a longer header.
_SIDECAR = ".csv.gz"  # Dolma's list of documents: lines that begin `start,end`


def read_tokens(file: DataFile, layout: TokenLayout, start: int, end: int) -> Array:
    """The tokens [start, end) of a token file, local or at a URL."""
    path = layout.path
    dtype = layout.dtype
    first_byte = layout.first_byte
    if isinstance(path, Remote):
        data = file.fetch(path, first_byte + start * dtype.itemsize, first_byte + end * dtype.itemsize)
        return np.frombuffer(data, dtype)
    with explaining("read", path):
        tokens = np.fromfile(path, dtype, end - start, offset=first_byte + start * dtype.itemsize)
    if len(tokens) < end - start:
        raise PlanfeedError(f"{path} changed while it was read. Plan again when it is complete.")
    return tokens


def read_head(path: Location, count: int) -> bytes:
    """Up to `count` first bytes of a file. No hash covers them yet, so at a URL two reads must agree."""
    if not isinstance(path, Remote):
        with explaining("read", path), path.open("rb") as raw:
            return raw.read(count)
    end = min(count, path.stat().st_size)

    def twice() -> bytes:
        if (head := path.read(0, end)) != path.read(0, end):
            raise CorruptError(f"{path} gives other bytes each time that it is read. Check its server.")
        return head

    return rereading(twice, path.storage.retries)


def _tokens_beside(path: Location) -> Location | None:
    """The .npy file that `path` is the Dolma sidecar of, if it is one."""
    tokens = path.with_name(path.name.removesuffix(_SIDECAR) + ".npy")
    return tokens if path.name.endswith(_SIDECAR) and tokens.is_file() else None


def _parts(path: Location) -> list[Location]:
    path = _tokens_beside(path) or path
    sidecar = path.with_suffix(_SIDECAR)
    return [sidecar, path] if path.suffix == ".npy" and sidecar.is_file() else [path]


def _layout(file: DataFile) -> TokenLayout:
    """Records end at a `separator`, else as a sidecar lists them, else at a fixed length."""
    if file.path.suffix.lower() in COMPRESSED:
        raise PlanfeedError(f"{file.path} is compressed, and token files are read in place. Decompress it.")
    dtype, first_byte, shape = _header(file)
    tokens = math.prod(shape)
    options = file.options
    parts = file.parts
    length = options.record_length or (shape[1] if len(shape) > 1 else DEFAULT_RECORD_LENGTH)
    layout = TokenLayout(
        file.path, dtype, first_byte, tokens, partial(_fixed_lengths, file, tokens, length or 1)
    )
    if options.separator is not None:
        if options.separator > np.iinfo(dtype).max:
            raise PlanfeedError(
                f"{file.path} holds {dtype.name}, so `separator` cannot be {options.separator}."
            )
        return dataclasses.replace(layout, lengths=partial(_lengths_by_separator, file, layout))
    if len(parts) > 1 and not options.record_length:
        sidecar = dataclasses.replace(file, path=parts[0])
        return dataclasses.replace(layout, lengths=partial(_lengths_in_sidecar, sidecar, layout))
    return dataclasses.replace(layout, is_cut_by_default=len(shape) == 1 and not options.record_length)


def _header(file: DataFile) -> tuple[np.dtype[Any], int, tuple[int, ...]]:
    """The tokens' type, their first byte and their shape."""
    raw = io.BytesIO(read_head(file.path, _LARGEST_HEADER))
    size = file.path.stat().st_size
    head = raw.read(_LLMC_START.size)
    if head.startswith(npy_format.MAGIC_PREFIX):
        dtype, shape = _npy_header(file, raw)
        if size != (expected := raw.tell() + math.prod(shape) * dtype.itemsize):
            raise file.damaged(f"it has {size:,} bytes, and its header calls for {expected:,}")
        return dtype, raw.tell(), shape
    if _ZIP_START.match(head):
        raise PlanfeedError(
            f"{file.path} is a zip archive, such as torch.save writes. Save its tokens with numpy.save."
        )
    magic, _, count = _LLMC_START.unpack(head.ljust(_LLMC_START.size, b"\0"))
    if magic in _LLMC_DTYPES:
        for dtype in map(np.dtype, _LLMC_DTYPES[magic]):
            if size == _LLMC_HEADER + count * dtype.itemsize:
                return dtype, _LLMC_HEADER, (count,)
        raise file.damaged(f"its llm.c header counts {count:,} tokens, and it has {size:,} bytes")
    if not file.options.dtype:
        raise PlanfeedError(
            f"{file.path} {'has no header and no index beside it' if size else 'is empty'}, so it does not "
            "say how wide its tokens are. Set `dtype`, such as uint16 or uint32, or put its index back."
        )
    dtype = np.dtype(file.options.dtype).newbyteorder("<")
    if size % dtype.itemsize:
        raise PlanfeedError(
            f"{file.path} has {size:,} bytes, which is no whole number of {dtype.name}. Either it is cut "
            "short, or `dtype` is wrong."
        )
    return dtype, 0, (size // dtype.itemsize,)


def _npy_header(file: DataFile, raw: BinaryIO) -> tuple[np.dtype[Any], tuple[int, ...]]:
    raw.seek(0)
    try:
        major, _ = npy_format.read_magic(raw)
        read = {1: npy_format.read_array_header_1_0, 2: npy_format.read_array_header_2_0}[min(major, 2)]
        shape, is_fortran, dtype = read(raw)
    except Exception as error:  # It parses a Python literal, which can fail in many ways.
        raise file.damaged(f"its NPY header cannot be read ({brief(str(error), 200)})") from error
    is_plain = dtype.kind in "iu" and dtype.byteorder != ">" and not (is_fortran and len(shape) > 1)
    if not is_plain or len(shape) not in (1, 2) or min(shape) < 0:
        raise PlanfeedError(
            f"{file.path} holds {dtype} of shape {shape}{' in Fortran order' * is_fortran}. Save token ids "
            "as little-endian integers in C order, in one or two dimensions. Nothing is ever unpickled."
        )
    return dtype, shape


def _fixed_lengths(file: DataFile, tokens: int, length: int) -> Iterator[Array]:
    chunk_tokens = length * file.chunk_numbers
    for start in range(0, tokens, chunk_tokens):
        end = min(start + chunk_tokens, tokens)
        yield np.diff(np.arange(start, end, length), append=end)


def _lengths_by_separator(file: DataFile, layout: TokenLayout) -> Iterator[Array]:
    """The lengths of records that each end in the separator. What follows the last one is a record too."""
    last = 0
    for start in range(0, layout.tokens, file.chunk_bytes):
        end = min(start + file.chunk_bytes, layout.tokens)
        tokens = read_tokens(file, layout, start, end)
        ends = np.flatnonzero(tokens == file.options.separator) + start + 1
        yield np.diff(ends, prepend=last)
        last = int(ends.max(initial=last))
        file.advance(end / layout.tokens)
    if last < layout.tokens:
        yield np.array([layout.tokens - last])


def _lengths_in_sidecar(sidecar: DataFile, layout: TokenLayout) -> Iterator[Array]:
    lengths = []
    last = 0  # the end of the previous document
    for number, line in numbered_lines(sidecar, utf8_chunks(sidecar)):
        if not line.strip():
            continue
        bounds = [int(cell) for cell in line.strip().split(b",", 2)[:2] if cell.isdigit() and len(cell) < 19]
        if len(bounds) < 2 or not last == bounds[0] <= bounds[1] <= layout.tokens:
            raise sidecar.damaged(f"line {number} does not go on from token {last:,} of {layout.path.name}")
        lengths.append(bounds[1] - last)
        last = bounds[1]
        if len(lengths) == sidecar.chunk_numbers:
            yield np.array(lengths, np.int64)
            lengths = []
    if last != layout.tokens:
        raise PlanfeedError(
            f"{sidecar.path} describes {last:,} tokens, and {layout.path.name} has {layout.tokens:,} of "
            f"{layout.dtype.name}. Either one is cut short, or `dtype` is wrong."
        )
    yield np.array(lengths, np.int64)


FORMAT = TokenFormat(
    layout=_layout,
    suffixes=(".npy", ".bin", ".ds"),
    claims=lambda path: _tokens_beside(path) is not None,
    parts=_parts,
    options=("dtype", "separator", "record_length"),
)
