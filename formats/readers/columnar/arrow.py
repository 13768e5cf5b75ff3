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
from planfeed.formats.readers.columnar.arrow_columns import column_at, locate_all, paths, pieces, reporting
from planfeed.formats.readers.columnar.arrow_sizes import FILE_MAGIC, batch_sizes
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.npy import map_file

_BATCH_OVERHEAD = 16 * RECORD_OVERHEAD  # pyarrow's objects for one batch, so that a run of tiny ones is short


@contextmanager
def _opened(file: DataFile, **options: Any) -> Iterator[Any]:
    data = map_file(file.local())
    if not len(data):
        raise file.damaged("it is empty, and even an Arrow file of no rows has a schema")
    opener = pa.ipc.open_file if data[: len(FILE_MAGIC)].tobytes() == FILE_MAGIC else pa.ipc.open_stream
    with reporting(file):
        yield opener(pa.py_buffer(data), options=pa.ipc.IpcReadOptions(use_threads=False, **options))


def _columns(file: DataFile) -> list[str] | None:
    with _opened(file) as reader:
        return [".".join(keys) for keys in paths(reader.schema)] or None


def _read(file: DataFile, wanted: Wanted) -> Iterator[Chunk]:
    with _opened(file) as reader:
        schema, is_file = reader.schema, isinstance(reader, pa.ipc.RecordBatchFileReader)
    total = _check_sizes(file)
    if not len(schema):
        return
    places = locate_all(file, schema, wanted)
    outermost = {place.keys[0] for place in places.values()}
    fields = [number for number, name in enumerate(schema.names) if name in outermost]
    has_bare_ids = len(schema) == 1 and pa.types.is_integer(schema.types[0])
    by_batch = is_file and has_bare_ids and set(wanted.values()) == {"tokens"}
    with _opened(file, included_fields=fields) as reader:
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        done = 0
        for run in _runs(file, batches, total):
            columns = {name: _joined([column_at(each, places[name]) for each in run]) for name in places}
            if by_batch:
                ends = np.cumsum([0, *map(len, run)])
                columns = {name: pa.LargeListArray.from_arrays(ends, columns[name]) for name in places}
            yield from pieces(file, columns, done)
            done += len(run) if by_batch else sum(map(len, run))


def _check_sizes(file: DataFile) -> int:
    """Ask for the memory that the largest batch needs, and count the batches."""
    count = largest = 0
    with reporting(file):
        for size, is_compressed in batch_sizes(map_file(file.local()).data):
            if size > file.max_row_group_bytes:
                raise file.too_large(f"batch {count}", "max_row_group_bytes")
            count, largest = count + 1, max(largest, size * is_compressed)
    file.hold("its batches", 2 * largest)  # Chunks of one are in hand while the next is expanded.
    return count


def _runs(file: DataFile, batches: Iterator[pa.RecordBatch], total: int) -> Iterator[list[pa.RecordBatch]]:
    """Small batches together, and each large one alone."""
    run: list[pa.RecordBatch] = []
    size = 0
    for number, batch in enumerate(batches):
        batch.validate(full=True)  # pyarrow would follow a damaged offset out of its buffer.
        own = batch.get_total_buffer_size() + _BATCH_OVERHEAD
        if run and size + own > file.chunk_bytes:
            file.advance(number / total)
            yield run
            run, size = [], 0
        run.append(batch)
        size += own
    if run:
        yield run


def _joined(arrays: list[pa.Array]) -> pa.Array:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


class _Saved(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    files: list[_Saved] = msgspec.field(name="_data_files")


def _read_state(path: Location) -> list[Declared] | None:
    """A saved data set's files in row order. Those beside them are caches."""
    with explaining("read", path), path.open("rb") as file:
        if b'"_data_files"' not in file.read(1 << 12) and not path.with_name("dataset_info.json").is_file():
            return None
    return [Declared(path.parent / each.filename) for each in _read_json(path, _State).files]


def _read_splits(path: Location) -> list[Declared] | None:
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
