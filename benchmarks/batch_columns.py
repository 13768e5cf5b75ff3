"""What `batch_columns` and `slice_id` cost one rank. `batch_columns.py small` is a quick trial."""

import json
import sys
import time

import corpora
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import medians, print_table, read_into_page_cache

from planfeed.executor import Loader
from planfeed.planner import build_plan

CORPORA = {"small": 40_000, "W": 400_000}
COLUMNS = ["score", "weight", "label"]
SECONDS = 2
# The plan's `batch_columns`, and the loader's `extra_outputs`.
CASES = {
    "the default outputs": ([], []),
    "`slice_id`": ([], ["slice_id"]),
    "3 `batch_columns`": (COLUMNS, []),
    "3 `batch_columns` and `slice_id`": (COLUMNS, ["slice_id"]),
}


def plan_of(name, columns):
    return corpora.FOLDER / f"{name}-plan-with-{len(columns)}-columns"


def make_plans(name):
    records, rng = CORPORA[name], np.random.default_rng(0)
    prefix = corpora.corpus(name, records)
    values = [rng.random(records, np.float32), rng.random(records), rng.integers(0, 100, records)]
    attributes = corpora.FOLDER / f"{name}-labels.parquet"
    pq.write_table(pa.table(values, names=COLUMNS), attributes)
    sources = {"web": {"files": f"{prefix}.idx", "attributes": str(attributes)}}
    for columns in ([], COLUMNS):
        config = corpora.plan_config(prefix, sources=sources, identity="index", batch_columns=columns)
        build_plan(config, plan_of(name, columns), force=True)


def measure(case, name):
    """In processor time, over whole passes."""
    columns, extra_outputs = CASES[case]
    read_into_page_cache(corpora.FOLDER / f"{name}.bin")
    loader = Loader(plan_of(name, columns), extra_outputs=extra_outputs)
    loader.nth(0)
    started, tokens = time.process_time(), 0
    while time.process_time() - started < SECONDS:
        tokens += sum(batch["input_ids"].size for batch in loader)
    return {"rate": tokens / (time.process_time() - started) / 1e6}


if __name__ == "__main__":
    if sys.argv[-1] == "--measure":
        print(json.dumps(measure(*sys.argv[1:-1])))
    else:
        corpus = sys.argv[1] if sys.argv[1:] else "W"
        make_plans(corpus)
        runs = medians(__file__, CASES, 5, corpus, "--measure")
        plain = runs["the default outputs"]["rate"]
        print_table(
            "Columns in batches",
            [
                f"{corpus}, warm page cache, median of 5",
                "million tokens a second of processor time",
                "time added",
            ],
            [[case, f"{run['rate']:,.0f}", f"{plain / run['rate'] - 1:.0%}"] for case, run in runs.items()],
        )
