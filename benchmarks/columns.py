"""Storing three columns: with a first ingest, and beside shards that exist. `columns.py [RECORDS]`"""

import json
import shutil
import sys
import time

import corpora
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from measure import PeakMemory, print_table

from planfeed.planner import build_lock

FOLDER = corpora.FOLDER / "columns"
NAMES = ["id", "score", "language"]


def write_jsonl(table, path):
    with path.open("w") as file:
        for batch in table.to_batches(10_000):
            file.writelines(json.dumps(record) + "\n" for record in batch.to_pylist())


WRITERS = {"parquet": pq.write_table, "jsonl": write_jsonl, "csv": pyarrow.csv.write_csv}


def table_of(records):
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "text": pa.repeat("word " * 100, records),
            "id": [f"document-{number}" for number in range(records)],
            "score": 5 * rng.random(records),
            "language": rng.choice(["en", "zh", "de"], records),
        }
    )


def ingest(path, columns, *, is_first):
    """The CPU seconds and the added MiB of one ingest. The tokenizer `bytes` costs next to nothing."""
    if is_first:
        shutil.rmtree(FOLDER / "store", ignore_errors=True)
    config = {"seq_len": 4096, "global_batch_size": 1, "tokenizer": "bytes", "store": FOLDER / "store"}
    with PeakMemory() as memory:
        started = time.process_time()
        build_lock(config | {"sources": {"a": path}, "columns": columns}, FOLDER / "run.lock")
        return time.process_time() - started, memory.growth()


def main(records):
    FOLDER.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, write in WRITERS.items():
        path = FOLDER / f"data.{name}"
        write(table_of(10), path)
        ingest(path, NAMES, is_first=True)  # This loads all that is needed.
        write(table_of(records), path)
        runs = [ingest(path, NAMES, is_first=True), ingest(path, [], is_first=True)]
        runs.append(ingest(path, NAMES, is_first=False))
        microseconds = [f"{seconds / records * 1e6:.1f}" for seconds, _ in runs]
        rows.append([name, *microseconds, f"{max(growth for _, growth in runs):.0f}"])
    shutil.rmtree(FOLDER)
    header = ["CPU µs a record", "tokens and columns", "tokens alone", "columns later", "most MiB added"]
    print_table(f"Storing three columns of {records:,} records", header, rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 500_000)
