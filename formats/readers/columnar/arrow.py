"""Arrow IPC, file or stream: one record a row. Hugging Face's `save_to_disk` writes folders of streams.

In fms-fsdp's files, whose only column is bare token ids, a record is a whole record batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.readers.base import RECORD_OVERHEAD, Chunk, DataFile, Declared, RecordFormat, Wanted
from planfeed.formats.readers.columnar.arrow_columns import (
    chunks_without_columns,
    column_at,
    key_paths,
    locate_all,
    reporting_damage,
    split_into_chunks,
)
from planfeed.formats.readers.columnar.arrow_sizes import FILE_MAGIC, batch_sizes
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.npy import map_file

_BATCH_OVERHEAD = 16 * RECORD_OVERHEAD  # bytes of pyarrow's objects, which bound a group of tiny batches


@contextmanager
def _opened(file: DataFile, **options: Any) -> Iterator[Any]:
    source = file.open() if file.by_range else pa.BufferReader(pa.py_buffer(map_file(file.local())))
    if not (head := source.read(len(FILE_MAGIC))):
        raise file.damaged("it is empty, and even an Arrow file of no rows has a schema")
    source.seek(0)
    opener = pa.ipc.open_file if head == FILE_MAGIC else pa.ipc.open_stream
    with reporting_damage(file):
        yield opener(source, options=pa.ipc.IpcReadOptions(use_threads=False, **options))


def _columns(file: DataFile) -> list[str] | None:
    with _opened(file) as reader:
        return [".".join(keys) for keys in key_paths(reader.schema)] or None


def _read(file: DataFile, wanted: Wanted) -> Iterator[Chunk]:
    with _opened(file) as reader:
        schema = reader.schema
        is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
    total = None if file.by_range else _check_sizes(file)  # That would take a request for each batch.
    if not len(schema):
        return
    located = locate_all(file, schema, wanted)
    outermost = {path.keys[0] for path in located.values()}
    fields = [number for number, name in enumerate(schema.names) if name in outermost]
    has_bare_ids = len(schema) == 1 and pa.types.is_integer(schema.types[0])
    by_batch = is_file and has_bare_ids and set(wanted.values()) - {"scalar"} == {"tokens"}
    with _opened(file, included_fields=fields) as reader:
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        done = 0
        for group in _groups(file, batches, total):
            columns = {name: _joined([column_at(each, located[name]) for each in group]) for name in located}
            if by_batch:
                ends = np.cumsum([0, *map(len, group)])
                columns = {name: pa.LargeListArray.from_arrays(ends, columns[name]) for name in located}
            count = len(group) if by_batch else sum(map(len, group))
            yield from split_into_chunks(file, columns, done) if columns else chunks_without_columns(count)
            done += count


def _check_sizes(file: DataFile) -> int:
    """Check each batch against the limit, and reserve memory for the largest. Returns their count."""
    count = largest = 0
    with reporting_damage(file):
        for size, is_compressed in batch_sizes(map_file(file.local()).data):
            if size > file.max_row_group_bytes:
                raise file.too_large(f"batch {count}", "max_row_group_bytes")
            count += 1
            largest = max(largest, size * is_compressed)
    file.hold("its batches", 2 * largest)  # One batch is still in use while the next is decompressed.
    return count


def _groups(
    file: DataFile, batches: Iterator[pa.RecordBatch], total: int | None
) -> Iterator[list[pa.RecordBatch]]:
    """Group consecutive batches up to the size of a chunk. A larger batch is a group by itself."""
    group: list[pa.RecordBatch] = []
    size = 0
    for number, batch in enumerate(batches):
        batch.validate(full=True)  # pyarrow would follow a damaged offset out of its buffer.
        batch_bytes = batch.get_total_buffer_size() + _BATCH_OVERHEAD
        if group and size + batch_bytes > file.chunk_bytes:
            file.advance(number / total if total else 0)
            yield group
            group = []
            size = 0
        group.append(batch)
        size += batch_bytes
    if group:
        yield group


def _joined(arrays: list[pa.Array]) -> pa.Array:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


class _Saved(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    files: list[_Saved] = msgspec.field(name="_data_files")


def _read_state(path: Location) -> list[Declared] | None:
    """The files of a `save_to_disk` folder, in row order. Other files in the folder are caches."""
    with explaining("read", path), path.open("rb") as file:
        if b'"_data_files"' not in file.read(1 << 12) and not path.with_name("dataset_info.json").is_file():
            return None
    return [Declared(path.parent / each.filename) for each in _read_json(path, _State).files]


def _read_splits(path: Location) -> list[Declared] | None:
    """The files of a saved `DatasetDict`, which must have only one split."""
    splits = _read_json(path, dict[str, list[str]]).get("splits", [])
    if len(splits) == 1:
        return _read_state(path.parent / splits[0] / "state.json")
    raise PlanfeedError(
        f"{path.parent} holds the splits {', '.join(splits)}. Name the folder of one in `files`, or use "
        "`dataset` and `split`."
    )


def _read_json(path: Location, kind: Any) -> Any:
    with explaining("read", path):
        text = path.read_bytes()
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise PlanfeedError(f"{path} is damaged: {error}. Copy or save the data set again.") from error


FORMAT = RecordFormat(
    columns=_columns,
    read=_read,
    suffixes=(".arrow", ".arrows", ".feather", ".ipc"),
    indexes={"dataset_dict.json": _read_splits, "state.json": _read_state},
)
