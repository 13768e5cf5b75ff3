"""MosaicML's MDS. An index.json lists the shards, which may be compressed whole. A shard is little-endian:

    u32 n, u32[n + 1] offsets from the start of the file, its columns as JSON, n samples

A sample is a u32 size for each column that has no fixed one, and then each column's bytes.
"""

import math
import struct
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, RecordError, explaining
from planfeed.formats.readers import jsonl
from planfeed.formats.readers.base import DataFile, Declared, Kind, Schema
from planfeed.formats.readers.compression import COMPRESSED, ByteReader, decompressed
from planfeed.formats.readers.record_codec import Codec, RawRecord, as_text, codec_format
from planfeed.formats.storage.locations import Location

# An array's dtype byte is its bits, plus 0 if it is unsigned, 1 if signed and 2 if float.
_DTYPE_CODES = {
    bits + kind: f"{name}{bits}"
    for bits in (8, 16, 32, 64)
    for kind, name in enumerate(("uint", "int", "float"))
    if (name, bits) != ("float", 8)
}
_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in _DTYPE_CODES.values()}
_LARGEST_HEADER = 1 << 20

_Value = tuple[str, bytes]  # an encoding, and bytes in it


class _Columns(msgspec.Struct):
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[Annotated[int, msgspec.Meta(ge=0)] | None]

    def schema(self) -> Schema:
        return tuple(zip(self.column_names, self.column_encodings, self.column_sizes, strict=True))


class _Stored(msgspec.Struct):
    basename: str
    bytes: int
    hashes: dict[str, str] = {}


class _Shard(_Columns):
    format: str
    samples: int
    raw_data: _Stored
    zip_data: _Stored | None = None


class _Index(msgspec.Struct):
    version: int
    shards: list[_Shard]


def _read_index(path: Location) -> list[Declared] | None:
    """The shards that an index.json lists, or None if the file is not an MDS index."""
    with explaining("read", path), path.open("rb") as file:
        head = file.read(1 << 12)
        if b'"shards"' not in head and not any(".mds" in each.name for each in path.parent.iterdir()):
            return None
        try:
            index = msgspec.json.decode(head + file.read(), type=_Index)
            if index.version != 2 or any(shard.format != "mds" for shard in index.shards):
                raise ValueError("only version 2, with shards in format `mds`, can be read")
            return [_declared(path, shard) for shard in index.shards]
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            raise PlanfeedError(
                f"{path} is not a sound MDS index: {error}. Copy or write it again."
            ) from error


def _declared(index: Location, shard: _Shard) -> Declared:
    """A shard's file: the plain one if it is there, and else the compressed one."""
    stored = shard.raw_data
    if shard.zip_data and not (index.parent / stored.basename).is_file():
        stored = shard.zip_data
        if not stored.basename.endswith(COMPRESSED):
            raise PlanfeedError(
                f"{index}: planfeed cannot decompress {stored.basename}. It reads plain, zstd, gz and bz2 "
                "shards: decompress them, or write them again."
            )
    path = index.parent / stored.basename
    return Declared(path, shard.samples, stored.bytes, hashes=stored.hashes, schema=shard.schema())


def _read_header(file: DataFile, reader: ByteReader) -> tuple[Array, Schema]:
    """The size of each sample, and the columns."""
    count = int.from_bytes(reader.take(4, "its header"), "little")
    first = int.from_bytes(reader.take(4, "its header"), "little")
    json_bytes = first - 4 * (count + 2)
    if not 0 <= json_bytes <= _LARGEST_HEADER:
        raise file.damaged(f"it counts {count:,} samples, which do not start at byte {first:,}")
    file.hold("its offsets", 3 * 8 * count)  # as int64: the ends, their copy in `diff`, and the sizes
    ends = np.frombuffer(reader.take(4 * count, "its offsets"), "<u4").astype(np.int64)
    sizes = np.diff(ends, prepend=first)
    if (sizes < 0).any():
        raise file.damaged("its samples are out of order")
    described = reader.take(json_bytes, "its header")
    try:
        return sizes, file.options.schema or msgspec.json.decode(described, type=_Columns).schema()
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise file.damaged(f"its header does not describe its columns ({error})") from error


def _start(file: DataFile) -> tuple[Iterator[RawRecord], Codec]:
    # The name decides, because a plain shard's first bytes, its count, may equal a compressor's magic.
    reader = ByteReader(file, decompressed(file, is_plain=file.path.suffix.lower() not in COMPRESSED))
    sizes, schema = _read_header(file, reader)
    size_header = struct.Struct(f"<{sum(size is None for _, _, size in schema)}I")
    if file.options.dtype:  # Older sets hold tokens as bare bytes.
        typed = f"ndarray:{file.options.dtype}:-1"
        schema = tuple((name, typed if kind == "bytes" else kind, size) for name, kind, size in schema)

    def samples() -> Iterator[RawRecord]:
        for number, size in enumerate(map(int, sizes)):
            file.admit(size, f"record {number}")
            yield (number, reader.take(size, f"record {number}")), size, None
        if not reader.at_end():
            raise file.damaged("other bytes follow its last sample")

    def open_sample(sample: tuple[int, bytes]) -> dict[str, _Value]:
        number, data = sample
        stored_sizes = iter(size_header.unpack_from(data.ljust(size_header.size)))
        values = {}
        at = size_header.size
        for name, encoding, fixed in schema:
            size = next(stored_sizes) if fixed is None else fixed
            values[name] = (encoding, data[at : at + size])
            at += size
        if at != len(data):
            raise file.damaged(f"the columns of record {number} do not add up to its size")
        return values

    return samples(), Codec(open_sample, partial(_decode, file), _open_nested, _arrays)


def _open_nested(value: _Value) -> dict[str, _Value] | None:
    inner = jsonl.inner_object(value[1]) if value[0] == "json" else None
    return {name: ("json", bytes(raw)) for name, raw in inner.items()} if inner else None


def _decode(file: DataFile, value: _Value, kind: Kind) -> Any:
    encoding, data = value
    try:
        match encoding.partition(":")[0]:
            case "str":
                return as_text(data)
            case "json":
                return jsonl.parse_json(data)
            case "str_int":
                return int(data)
            case "str_float" | "str_decimal":
                return float(data)
            case "ndarray":
                return _ndarray(encoding, data).tolist()
            case "float16" | "float32" if kind == "scalar":  # By way of its digits, so that 0.7 stays 0.7.
                (number,) = np.frombuffer(data, _DTYPES[encoding])
                return np.float32(str(number))
            case name if name in _DTYPES or name == "int":
                return np.frombuffer(data, _DTYPES.get(name, _DTYPES["int64"])).item()
    except (ValueError, LookupError, OverflowError) as error:
        raise RecordError(f"a value is not valid {encoding} ({error})") from error
    remedies = {
        "pkl": "Unpickling can run any code, so planfeed never does it. Write the column as ndarray or json",
        "bytes": "If they are token ids, set `dtype`",
    }
    remedy = remedies.get(encoding, "Choose a column of text, numbers or JSON")
    raise PlanfeedError(f"{file.path}: a column to be read has the encoding {encoding!r}. {remedy}.")


def _ndarray(encoding: str, data: bytes) -> Array:
    """Decode `ndarray[:dtype[:shape]]`. A dtype or shape that is omitted there precedes the data."""
    _, *given = encoding.split(":")
    dtype = _DTYPES[given[0] if given else _DTYPE_CODES[data[0]]]
    at = 0 if given else 1
    if len(given) > 1:
        shape = [int(size) for size in given[1].split(",")]
    else:
        axes = data[at] >> 2
        width = 1 << (data[at] & 3)  # the bytes of each axis's length
        shape = np.frombuffer(data, f"<u{width}", axes, at + 1).tolist()
        at += 1 + axes * width
    if not math.prod(shape):
        raise ValueError(f"its shape is {shape}")
    return np.frombuffer(data, dtype, offset=at).reshape(shape)


def _arrays(values: list[_Value]) -> "pa.Array | None":
    """A column as one Arrow array, if all its values are one-dimensional ndarrays of one dtype."""
    if not all(encoding.startswith("ndarray") for encoding, _ in values):
        return None
    try:
        arrays = [_ndarray(*value) for value in values]
    except (ValueError, LookupError, OverflowError):
        return None
    if any(array.ndim != 1 or array.dtype != arrays[0].dtype for array in arrays):
        return None
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), np.concatenate(arrays))


FORMAT = codec_format(_start, suffixes=(".mds",), options=("dtype",), indexes={"index.json": _read_index})
