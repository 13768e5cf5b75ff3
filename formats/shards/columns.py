"""A stored column: one value or null for each record of a file. It is a folder in the store.

    column.json   a `ColumnInfo`
    values.bin    blocks of consecutive records, end to end. Each is read and checked alone

A block starts with a bit for each record, which is 0 for a null, padded to 8 bytes. Its values follow in
Arrow's layout: numbers little-endian, Booleans as bits, and text as int32 offsets and then UTF-8.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.column_types import ARROW_TYPES, Example, convert
from planfeed.formats.shards.shard import ColumnType, StoredColumn, remedy_for
from planfeed.formats.shards.store import COLUMN_FILE, Store
from planfeed.formats.storage.checked_json import encode_checked_json, read_checked_json
from planfeed.formats.storage.locations import Location, read_range, retries_for, size_if_present
from planfeed.formats.storage.retry import CorruptError, rereading

FORMAT_VERSION = 1
VALUES = "values.bin"
COLUMN_FILES = (COLUMN_FILE, VALUES)
BLOCK_RECORDS = 1 << 16  # A block ends at each multiple of this, and sooner if it holds much text.


class Block(msgspec.Struct, frozen=True, array_like=True):
    records: int
    size: int  # in bytes
    digest: str


class ColumnInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What column.json holds."""

    format_version: int = FORMAT_VERSION
    name: str
    records: int
    type: ColumnType  # of values.bin. The input's type may be wider.
    blocks: list[Block]  # none if the type is null
    examples: list[Example]  # the first value of each kind, from which the input's type follows
    is_untyped: bool  # whether the values are a CSV's cells, which are text that may spell numbers
    other_names: list[str] | None  # set if the file lacks the column: the names that it has
    unreadable: int  # how many values are null because they could not be read
    first_unreadable: str | None  # the first of those records, and why

    @property
    def digest(self) -> str:
        return _digest(self.type, self.records, self.blocks)


class ColumnChunk(NamedTuple):
    """The values of a file's records `start:end`."""

    start: int
    end: int
    columns: dict[str, pa.Array]


def column_chunks(
    store: Store, columns: Mapping[str, StoredColumn], records: int, start: int = 0
) -> Iterator[ColumnChunk]:
    """Columns of a file's records `start:records`, in their input's types and in bounded memory."""
    readers = {name: _Reader(store, column) for name, column in columns.items()}
    while start < records:
        rests = {name: reader.rest_of_block(start) for name, reader in readers.items()}
        count = min([records - start, BLOCK_RECORDS, *map(len, rests.values())])
        yield ColumnChunk(start, start + count, {name: rest[:count] for name, rest in rests.items()})
        start += count


def columns_at(
    store: Store, columns: Mapping[str, StoredColumn], records: Sequence[int] | Array
) -> dict[str, pa.Array]:
    """Columns of some records of one file, in the order given. Only the blocks that hold them are read."""
    numbers = np.asarray(records, np.int64)
    return {name: _Reader(store, column).take(numbers) for name, column in columns.items()}


def is_all_null(column: StoredColumn, records: int) -> bool:
    """Whether a file of so many records lacks the column, or has only nulls in it. Nothing is read."""
    return column.digest == _digest("null", records, [])


def _digest(kind: ColumnType, records: int, blocks: Sequence[Block]) -> str:
    return digest_of(kind, records, [block.digest for block in blocks])


def check_column(store: Store, column: StoredColumn, *, deep: bool) -> None:
    """Check a column's description and size, and if `deep` all its values."""
    reader = _Reader(store, column)
    for _ in reader.blocks() if deep else ():
        pass


def column_files(store: Store, column: StoredColumn) -> dict[str, Iterable[bytes]]:
    """The checked content of a column's files, in the order in which to copy them."""
    reader = _Reader(store, column)
    return {VALUES: reader.blocks(), COLUMN_FILE: [encode_checked_json(reader.info)]}


def read_column_info(folder: Location, digest: str | None = None) -> ColumnInfo:
    """Read column.json. `digest` is the one that a plan or a lock recorded."""
    if not (folder / COLUMN_FILE).is_file():
        raise PlanfeedError(
            f"{folder}, a stored column, is missing. If the store has moved, give --store; otherwise plan or "
            "ingest again from the config."
        )
    info = read_checked_json(folder / COLUMN_FILE, ColumnInfo, FORMAT_VERSION, remedy_for(folder))
    if digest not in (None, info.digest):
        raise PlanfeedError(f"{folder} holds other values of the column {info.name!r} than were recorded.")
    return info


def encode_block(values: pa.Array) -> bytes:
    """A block's bytes. They depend on the values alone, and not on how Arrow holds them."""
    head = _bits(values.is_valid())
    if values.type == pa.bool_():
        return head + _bits(values.fill_null(False))
    if values.type != pa.string():
        return bytes(head + values.fill_null(0).to_numpy().tobytes())
    texts = values.fill_null("")
    _, offsets_buffer, data = texts.buffers()
    offsets = np.frombuffer(offsets_buffer, "<i4")[texts.offset :][: len(texts) + 1]
    return b"".join([head, (offsets - offsets[0]).tobytes(), data[offsets[0] : offsets[-1]]])


def _bits(flags: pa.Array) -> bytes:
    packed = np.packbits(flags.to_numpy(zero_copy_only=False), bitorder="little")
    return packed.tobytes().ljust(_bitmap_bytes(len(flags)), b"\0")


def _bitmap_bytes(count: int) -> int:
    return -(-count // 64) * 8


def _decode_block(data: bytes, count: int, kind: ColumnType) -> pa.Array:
    whole = pa.py_buffer(data)
    head = _bitmap_bytes(count)
    buffers = [whole[:head], whole[head:]]
    if kind == "text":
        buffers.append(whole[head + 4 * (count + 1) :])
    values = pa.Array.from_buffers(ARROW_TYPES[kind], count, buffers)
    values.validate(full=kind == "text")  # Anyone can write a digest, and pyarrow would follow a bad offset.
    return values


class _Reader:
    """Reads one column by block, and keeps the last block."""

    def __init__(self, store: Store, column: StoredColumn) -> None:
        self._folder = store.column_folder(column.key)
        self._path = self._folder / VALUES
        self._type = column.type
        self.info = info = read_column_info(self._folder, column.digest)
        self._first_records = np.cumsum([0, *(block.records for block in info.blocks)])
        self._first_bytes = np.cumsum([0, *(block.size for block in info.blocks)]).tolist()
        self._last: tuple[int, pa.Array] | None = None
        if info.blocks and size_if_present(self._path) != self._first_bytes[-1]:
            raise self._damaged()

    def rest_of_block(self, record: int) -> pa.Array:
        """The values from `record` to the end of its block."""
        if not self.info.blocks:
            return pa.nulls(BLOCK_RECORDS, ARROW_TYPES[self._type])
        number = int(np.searchsorted(self._first_records, record, "right")) - 1
        return self._block(number)[record - int(self._first_records[number]) :]

    def take(self, records: Array) -> pa.Array:
        if not (self.info.blocks and len(records)):
            return pa.nulls(len(records), ARROW_TYPES[self._type])
        order = np.argsort(records, kind="stable")
        in_order = records[order]
        numbers, starts = np.unique(np.searchsorted(self._first_records, in_order, "right") - 1, True)
        taken = [
            self._block(number).take(some - self._first_records[number])
            for number, some in zip(numbers.tolist(), np.split(in_order, starts[1:]), strict=True)
        ]
        return pa.concat_arrays(taken).take(np.argsort(order))

    def blocks(self) -> Iterator[bytes]:
        return map(self._read, range(len(self.info.blocks)))

    def _block(self, number: int) -> pa.Array:
        if self._last is None or self._last[0] != number:
            try:
                values = _decode_block(self._read(number), self.info.blocks[number].records, self.info.type)
                self._last = number, convert(values, self._type)
            except pa.ArrowException as error:
                raise self._damaged() from error
        return self._last[1]

    def _read(self, number: int) -> bytes:
        def attempt() -> bytes:
            data = read_range(self._path, self._first_bytes[number], self._first_bytes[number + 1])
            if xxhash.xxh3_128_hexdigest(data) != self.info.blocks[number].digest:
                raise self._damaged()
            return data

        return rereading(attempt, retries_for(self._path))

    def _damaged(self) -> CorruptError:
        return CorruptError(
            f"{self._path}, the column {self.info.name!r}, is missing or damaged. {remedy_for(self._folder)}"
        )
