"""What a stage's `where` and long lists for `exclude` add to planning, from a filled store."""

import json
import shutil
import sys

import corpora
from measure import medians, print_table
from planning import PLAN, timed
from selection import CORPORA, LANGUAGES, config_of

from planfeed.planner import build_plan

LISTED = 1_000_000  # `site` is under a million, so the last 100,000 of these values match.
STAGES = {
    "no selection": {},
    "`where` keeps all": {"where": {"web": f"score >= 0 and language in {LANGUAGES}"}},
    "`where` keeps 40%": {"where": {"web": f"score >= 1 and language in {LANGUAGES[:2]}"}},
    "`where` keeps 0.01%": {"where": {"web": "site < 100"}},
    "`exclude` 10% by a condition": {"exclude": {"where": "score < 0.5"}},
    "`exclude` 10% by 1,000,000 values": {
        "exclude": {"column": "site", "from": str(corpora.FOLDER / "sites.txt")}
    },
}


def staged(name, label):
    config = config_of(name, "`where` keeps all")
    del config["sources"]["web"]["where"]
    return config | {"stages": {"epochs": 1, "drop_last": False, **STAGES[label]}}


def measure(job):
    """Imports and the loading of kernels are not timed: a small corpus comes first."""
    name, label = job.split(" ", 1)
    shutil.rmtree(PLAN, ignore_errors=True)
    build_plan(staged("small", "`where` keeps 40%"), None)
    config = staged(name, label)
    return timed(lambda: build_plan(config, PLAN))


def main(rounds=3, name="W10"):
    corpora.FOLDER.mkdir(parents=True, exist_ok=True)
    (corpora.FOLDER / "sites.txt").write_text("".join(f"{900_000 + n}\n" for n in range(LISTED)))
    config = staged(name, "no selection")
    build_plan(config | {"columns": ["score", "language", "site"], "stages": {"steps": 1}}, None)
    found = medians(__file__, [f"{name} {label}" for label in STAGES], rounds, "--measure")
    rows = [
        [label, f"{run['seconds']:.2f}", f"{run['cpu']:.2f}", f"{run['growth']:.0f}"]
        for label, run in zip(STAGES, found.values(), strict=True)
    ]
    header = [f"median of {rounds}", "seconds", "CPU seconds", "growth of private MiB"]
    print_table(f"Planning one epoch of {CORPORA[name]:,} records, with a stage that selects", header, rows)


if __name__ == "__main__":
    if sys.argv[2:] == ["--measure"]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        main()
