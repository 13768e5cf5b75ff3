"""Computing a config's conditions over the stored columns of one file, a chunk of records at a time.

`columns` is the file's `IngestedFile.columns` or `ShardLine.columns`, and `offsets` is from its shard's
index. `key_path` is where the config has the condition, and starts every error.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.decode import naming_key
from planfeed.formats.shards.column_types import ARROW_TYPES
from planfeed.formats.shards.columns import ColumnChunk, column_chunks, columns_at
from planfeed.formats.shards.shard import StoredColumn, read_index
from planfeed.formats.shards.store import Store
from planfeed.planner.config.condition import NUM_TOKENS, parse_condition
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.selection.evaluate import check_types, passing


def check_condition(text: str, key_path: str, columns: Mapping[str, StoredColumn]) -> None:
    """Refuse a condition that does not fit the types of an input's columns. No value is read."""
    types = {name: ARROW_TYPES[column.type] for name, column in columns.items()}
    with naming_key(key_path):
        check_types(parse_condition(text), types | {NUM_TOKENS: pa.int64()})


def chunks_of(
    store: Store,
    columns: Mapping[str, StoredColumn],
    offsets: Array,
    names: Iterable[str],
    records: range | None = None,
) -> Iterator[ColumnChunk]:
    """The named columns of all the file's records, or of some. `num_tokens` may be one of the names."""
    names = set(names)
    stored = {name: columns[name] for name in names - {NUM_TOKENS}}
    records = range(len(offsets) - 1) if records is None else records
    for chunk in column_chunks(store, stored, records.stop, records.start):
        if NUM_TOKENS in names:
            chunk.columns[NUM_TOKENS] = pa.array(np.diff(offsets[chunk.start : chunk.end + 1]))
        yield chunk


def passing_in_chunk(text: str, key_path: str, chunk: ColumnChunk) -> Array:
    """Whether each record of a chunk passes a condition."""
    with naming_key(key_path):
        return passing(parse_condition(text), chunk.columns, chunk.end - chunk.start)


def passing_at(
    store: Store,
    columns: Mapping[str, StoredColumn],
    offsets: Array,
    text: str,
    key_path: str,
    records: Array,
) -> Array:
    """Whether each of some records of a file passes a condition."""
    condition = parse_condition(text)
    values = columns_at(store, {name: columns[name] for name in condition.columns}, records)
    values[NUM_TOKENS] = pa.array(offsets[records + 1] - offsets[records])
    with naming_key(key_path):
        return passing(condition, values, len(records))


def passing_in_file(
    store: Store, file: IngestedFile, conditions: Mapping[str, str]
) -> Iterator[tuple[int, Array]]:
    """For each chunk of a file, the number of its first record, and which records pass all `conditions`.

    The conditions are given by their key paths.
    """
    names = [name for text in conditions.values() for name in parse_condition(text).names]
    for chunk in chunks_of(store, file.columns, read_index(file.folder, file.shard).offsets, names):
        passes = [passing_in_chunk(text, key_path, chunk) for key_path, text in conditions.items()]
        yield chunk.start, np.all(passes, axis=0)
