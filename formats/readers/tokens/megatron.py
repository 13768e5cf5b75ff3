"""Megatron's pair of files. A record is a document, which may hold several sequences.

The .bin is bare tokens. The .idx is little-endian and unaligned:

    magic (9 bytes), version (u64), dtype code (u8), S (u64), D (u64),
    int32[S] lengths, int64[S] byte offsets, int64[D] first sequences, and optionally int8[S] modes
"""

import struct
from collections.abc import Iterator

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers.base import DataFile, TokenFormat, TokenLayout
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.npy import map_file

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def _parts(path: Location) -> list[Location]:
    suffixes = (".IDX", ".BIN") if path.suffix.isupper() else (".idx", ".bin")
    return [path.with_suffix(suffix) for suffix in suffixes]


def _layout(file: DataFile) -> TokenLayout:
    index_path, payload = file.parts
    index = map_file(file.copy(index_path))
    if index[: len(_MAGIC)].tobytes() != _MAGIC or len(index) < _HEADER.size:
        raise file.damaged("it does not begin as a Megatron index does")
    _, version, code, sequences, num_firsts = _HEADER.unpack_from(index.data)
    if version != 1 or code not in _DTYPES:
        raise PlanfeedError(
            f"{index_path} has version {version} and dtype code {code}. planfeed reads version 1 with "
            f"integer tokens (codes {', '.join(map(str, _DTYPES))}); forks disagree about the others."
        )
    size = _HEADER.size + 12 * sequences + 8 * num_firsts
    if len(index) not in (size, size + sequences):
        raise file.damaged(f"it has {len(index):,} bytes, and its header calls for {size:,}")

    dtype = np.dtype(_DTYPES[code])
    lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
    pointers = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)
    firsts = np.frombuffer(index, "<i8", num_firsts, _HEADER.size + 12 * sequences)
    if not num_firsts or firsts[0] != 0 or firsts[-1] != sequences:
        raise file.damaged(f"its documents do not cover its {sequences:,} sequences")
    tokens = int(pointers[-1]) // dtype.itemsize + int(lengths[-1]) if sequences else 0
    if payload.stat().st_size != tokens * dtype.itemsize:
        raise PlanfeedError(
            f"{payload} has {payload.stat().st_size:,} bytes, and {index_path.name} describes "
            f"{tokens * dtype.itemsize:,}. One is cut short, or they are not a pair. Copy both again."
        )

    def document_lengths() -> Iterator[Array]:
        _check_sequences(file, lengths, pointers, dtype.itemsize)
        at_once = file.chunk_numbers
        for at in range(0, num_firsts - 1, at_once):
            chunk = firsts[at : at + at_once + 1]
            if (chunk[1:] < chunk[:-1]).any() or chunk[-1] > sequences:
                raise file.damaged("its documents are out of order")
            starts = np.full(len(chunk), tokens)
            starts[chunk < sequences] = pointers[chunk[chunk < sequences]] // dtype.itemsize
            yield np.diff(starts)

    return TokenLayout(payload, dtype, 0, tokens, document_lengths)


def _check_sequences(file: DataFile, lengths: Array, pointers: Array, width: int) -> None:
    """Check that the sequences lie end to end, so that a document is one range of the .bin."""
    tokens = 0
    at_once = file.chunk_numbers
    for at in range(0, len(lengths), at_once):
        chunk = lengths[at : at + at_once]
        ends = tokens + np.cumsum(chunk, dtype=np.int64)
        wrong = (chunk < 0) | (pointers[at : at + at_once] != (ends - chunk) * width)
        if wrong.any():
            raise file.damaged(f"sequence {at + wrong.argmax()} does not start where the one before it ends")
        tokens = int(ends[-1])


FORMAT = TokenFormat(
    layout=_layout,
    suffixes=(".idx",),
    claims=lambda path: path.suffix.lower() == ".bin" and _parts(path)[0].is_file(),
    parts=_parts,
    named_by=0,
    options=("dtype",),
)
