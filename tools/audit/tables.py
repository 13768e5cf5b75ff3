"""Writing the Parquet tables of `export` and of `locate -o`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from planfeed.formats.common.arrays import Array


def write_parquet(tables: Iterator[pa.Table], path: Path) -> None:
    """Write one or more tables, which have the same columns, as one file."""
    first = next(tables)
    # Without the stored schema, a reader gets plain strings and not dictionaries.
    with pq.ParquetWriter(path, first.schema, compression="zstd", store_schema=False) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def name_column(names: list[str], indices: Array) -> pa.Array:
    """`names[indices]`, dictionary-encoded. A file name that is not UTF-8 is written with escapes."""
    codes = {name: code for code, name in enumerate(dict.fromkeys(names))}
    texts = pa.array([name.encode(errors="backslashreplace").decode() for name in codes], pa.string())
    return pa.DictionaryArray.from_arrays(np.array([codes[name] for name in names], np.int32)[indices], texts)
