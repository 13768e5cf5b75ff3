"""Parquet: one record a row."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from planfeed.formats.readers.base import RECORD_OVERHEAD, Chunk, DataFile, RecordFormat, Records, Wanted
from planfeed.formats.readers.columnar.arrow_columns import (
    ColumnPath,
    chunks_without_columns,
    column_at,
    expanded_bytes,
    key_paths,
    locate_all,
    reporting_damage,
    split_into_chunks,
)
from planfeed.formats.readers.columnar.parquet_sizes import Leaf, read_pages, row_groups
from planfeed.formats.storage.npy import map_file

_ColumnPaths = Mapping[str, ColumnPath]

_HEADER_BYTES = 256  # of a page's header, which a row needs if it has a page to itself
_COUNTED_ROWS = 1024  # read at a time while measuring what a dictionary expands to
_ROWS_BY_RANGE = 16  # decoded at a time, where the rows' sizes are not known


@dataclass(frozen=True)
class _RowGroup:
    number: int
    first: int  # the number of its first row in the file
    rows: int
    leaves: list[Leaf]  # of the columns that are wanted
    data: memoryview  # the whole file


@contextmanager
def _opened(file: DataFile, **options: Any) -> Iterator[pq.ParquetFile]:
    # By default pyarrow holds all it has read, and ignores the checksums of pages.
    usual = {"pre_buffer": False, "buffer_size": file.chunk_bytes, "page_checksum_verification": True}
    source = file.open() if file.by_range else file.local()
    with reporting_damage(file), pq.ParquetFile(source, **usual | options) as table:
        yield table


def _columns(file: DataFile) -> list[str] | None:
    if file.path.stat().st_size == 0:
        raise file.damaged("it is empty, and even a Parquet file of no rows has a footer")
    with _opened(file) as table:
        return [".".join(keys) for keys in key_paths(table.schema_arrow)] if table.metadata.num_rows else None


def _read(file: DataFile, wanted: Wanted) -> Iterator[Chunk]:
    return _read_by_range(file, wanted) if file.by_range else _read_mapped(file, wanted)


def _read_by_range(file: DataFile, wanted: Wanted) -> Iterator[Chunk]:
    """Read a few rows at a time. Measuring the pages first would take a request for each."""
    with _opened(file) as table:
        total = table.metadata.num_rows
        located = locate_all(file, table.schema_arrow, wanted) if total else {}
        if not located:
            yield from chunks_without_columns(total)
            return
        done = 0
        for batch in table.iter_batches(_ROWS_BY_RANGE, columns=_names(located), use_threads=False):
            columns = {name: column_at(batch, path) for name, path in located.items()}
            yield from split_into_chunks(file, columns, done)
            done += batch.num_rows


def _read_mapped(file: DataFile, wanted: Wanted) -> Iterator[Chunk]:
    data = map_file(file.local()).data
    with _opened(file) as table:
        total = table.metadata.num_rows
        done = 0
        located = locate_all(file, table.schema_arrow, wanted) if total else {}
        prefixes = tuple(f"{name}." for name in _names(located))
        for number, (rows, leaves) in enumerate(row_groups(data)):
            if not 0 <= rows <= total - done or number >= table.num_row_groups:
                raise file.damaged(f"its row groups hold more than the {total:,} rows that its footer counts")
            if rows:
                wanted_leaves = [leaf for leaf in leaves if f"{leaf.path}.".startswith(prefixes)]
                yield from _chunks(file, table, _RowGroup(number, done, rows, wanted_leaves, data), located)
                done += rows
                file.advance(done / total)
        if done != total:
            raise file.damaged(f"its footer counts {total:,} rows, and it holds {done:,}")


def _names(located: _ColumnPaths) -> list[str]:
    return list(dict.fromkeys(".".join(path.keys) for path in located.values()))


def _chunks(
    file: DataFile, table: pq.ParquetFile, group: _RowGroup, located: _ColumnPaths
) -> Iterator[Chunk]:
    """A small row group is one chunk, which any worker decodes. A large one is streamed, to bound memory."""
    if not located:
        yield from chunks_without_columns(group.rows)
        return
    size = sum(leaf.size for leaf in group.leaves)
    row_bytes = size // group.rows + RECORD_OVERHEAD  # an estimate, raised below for dictionaries
    for leaf in group.leaves:
        if leaf.is_text and size <= file.max_row_group_bytes:
            repeated, over_rows = _repeated_bytes(file, table.metadata, group, leaf)
            size += repeated
            row_bytes += repeated // over_rows
    if size > file.max_row_group_bytes:
        raise file.too_large(f"row group {group.number}", "max_row_group_bytes")
    if row_bytes * group.rows <= file.room and size <= file.max_record_bytes:
        yield Chunk(partial(_read_group, file, table.metadata, group, located), size)
        return

    if size > 2 * group.rows * (file.max_record_bytes + _HEADER_BYTES):  # No encoding adds that much.
        raise file.too_large(f"a record in row group {group.number}", "max_record_bytes")
    file.hold("its pages", sum(2 * read_pages(group.data, leaf).largest for leaf in group.leaves))
    file.hold("a record", 4 * row_bytes)
    done = group.first
    at_once = max(1, file.room // 4 // row_bytes)
    for batch in table.iter_batches(at_once, [group.number], _names(located), use_threads=False):
        file.hold("a batch of rows", batch.nbytes)
        yield from split_into_chunks(file, {name: column_at(batch, located[name]) for name in located}, done)
        done += batch.num_rows
        file.advance(min(done / table.metadata.num_rows, 1))
    _check_rows(file, group, done - group.first)


def _repeated_bytes(
    file: DataFile, metadata: pq.FileMetaData, group: _RowGroup, leaf: Leaf
) -> tuple[int, int]:
    """The bytes that a column's dictionary expands to beyond its stored size, and the rows that use it.

    A small file can refer to one long text in a million rows, and its footer does not show that.
    """
    pages = read_pages(group.data, leaf)
    if (pages.dictionary_uses - pages.dictionary_entries) * pages.dictionary_bytes <= file.chunk_bytes:
        return 0, 1
    file.hold("its pages", 3 * pages.largest)
    size = done = 0
    # Errors are ignored: pyarrow cannot read every encoding as a dictionary, and real damage will show later.
    with (
        _opened(file, metadata=metadata, read_dictionary=[leaf.path]) as table,
        suppress(pa.ArrowException, OSError),
    ):
        for batch in table.iter_batches(_COUNTED_ROWS, [group.number], [leaf.path], use_threads=False):
            size += sum(map(expanded_bytes, batch.columns))
            done += batch.num_rows
            if done * leaf.values >= pages.dictionary_uses * group.rows or size > file.max_row_group_bytes:
                break
    return max(size - pages.dictionary_bytes, 0), max(done, 1)


def _read_group(
    file: DataFile, metadata: pq.FileMetaData, group: _RowGroup, located: _ColumnPaths
) -> Records:
    # The row group is small, so each column is read at once, and not copied through a buffer.
    with _opened(file, metadata=metadata, buffer_size=0) as table:
        rows = table.read_row_group(group.number, _names(located), use_threads=False)
        _check_rows(file, group, rows.num_rows)
        return Records(group.rows, {name: column_at(rows, located[name]) for name in located})


def _check_rows(file: DataFile, group: _RowGroup, found: int) -> None:
    if found != group.rows:
        raise file.damaged(f"row group {group.number} does not hold the rows that its footer counts")


FORMAT = RecordFormat(columns=_columns, read=_read, suffixes=(".parquet", ".pq"))
