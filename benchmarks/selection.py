"""What selecting records by their columns adds to planning, from a filled store."""

import json
import shutil
import sys

import corpora
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import medians, print_table
from planning import PLAN, timed

from planfeed.planner import build_plan

LANGUAGES = ["en", "zh", "de", "fr"]
CORPORA = {"small": 5000, "W1": 1_000_000, "W10": 10_000_000}
# The condition that keeps every record is the costliest, since it leaves all the later work.
KEYS = {
    "no selection": {},
    "`where` keeps all": {"where": f"score >= 0 and language in {LANGUAGES}"},
    "`where` keeps 40%": {"where": f"score >= 1 and language in {LANGUAGES[:2]}"},
    "`upsample` by 1": {"upsample": {f"score >= 1 and language in {LANGUAGES[:2]}": 1}},
    "`holdout_by`": {"holdout_by": "site"},
}


def attributes(name):
    """A Parquet file of a float, a short text and an integer for each record."""
    path = corpora.FOLDER / f"{name}-attributes.parquet"
    if not path.exists():
        rng = np.random.default_rng(0)
        columns = {
            "score": 5 * rng.random(CORPORA[name], np.float32),
            "language": pa.array(LANGUAGES).take(rng.integers(0, len(LANGUAGES), CORPORA[name])),
            "site": rng.integers(0, 1_000_000, CORPORA[name]),
        }
        pq.write_table(pa.table(columns), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return str(path)


def config_of(name, label):
    prefix = corpora.corpus(name, CORPORA[name], sparse=name != "small")
    keys = KEYS[label] and KEYS[label] | {"attributes": attributes(name)}
    holdout = {"val": 0.001} if "holdout_by" in keys else {}
    source = {"files": f"{prefix}.idx", **keys}
    return corpora.plan_config(prefix, sources={"web": source}, identity="index", holdout=holdout)


def measure(job):
    """Imports and the loading of kernels are not timed: a small corpus comes first."""
    name, label = job.split(" ", 1)
    shutil.rmtree(PLAN, ignore_errors=True)
    build_plan(config_of("small", label), None)
    config = config_of(name, label)
    return timed(lambda: build_plan(config, PLAN))


def main(rounds=3):
    jobs = [f"W10 {label}" for label in KEYS] + [f"W1 {label}" for label in list(KEYS)[:2]]
    for job in jobs:
        build_plan(config_of(*job.split(" ", 1)) | {"stages": {"steps": 1}}, None)
    found = medians(__file__, jobs, rounds, "--measure")
    rows = []
    for job, run in found.items():
        name, label = job.split(" ", 1)
        plain = found[f"{name} no selection"]
        times = [f"{run[key]:.2f} ({run[key] / plain[key] - 1:+.0%})" for key in ("seconds", "cpu")]
        rows.append([f"{CORPORA[name]:,}", label, *times, f"{run['growth']:.0f}"])
    header = ["records", f"median of {rounds}", "seconds", "CPU seconds", "growth of private MiB"]
    print_table("Planning with a selection", header, rows)


if __name__ == "__main__":
    if sys.argv[2:] == ["--measure"]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        main()
