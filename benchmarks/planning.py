"""Planning from a filled store. Name parts to run them alone: `planning.py speed sources ramp`."""

import json
import shutil
import sys
import time

import corpora
from loaders import megatron_dataset
from measure import PeakMemory, medians, print_table, private_mib

from planfeed.planner import build_plan

PLAN = corpora.FOLDER / "planning"
PACKINGS = ("concat", "best_fit")
LARGE = {"W10": corpora.corpus_w10, "W100": corpora.corpus_w100}
MIXED_STEPS = 250_000


def config_of(job):
    """A job is a large corpus and a packing, or a number of sources, with or without "ramp"."""
    if job.endswith(" ramp"):
        config = config_of(job.removesuffix(" ramp"))
        (stage,) = config["stages"]
        return config | {"stages": [stage | {"ramp_to": dict.fromkeys(stage["mix"], 1)}]}
    if not job.isdigit():
        name, packing = job.split()
        return corpora.plan_config(LARGE[name](), packing=packing, identity="index")
    # Each source has its own name and so its own order, over the same small file. One has half the weight.
    names = [f"s{number}" for number in range(int(job))]
    mix = dict.fromkeys(names, 1) | {"s0": max(1, len(names) - 1)}
    prefix = corpora.corpus("small", 5000)
    sources = dict.fromkeys(names, f"{prefix}.idx")
    return corpora.plan_config(prefix, sources=sources, stages=[{"steps": MIXED_STEPS, "mix": mix}])


def timed(work):
    before = private_mib()
    with PeakMemory() as memory:
        started, busy = time.perf_counter(), time.process_time()
        work()
        figures = {"seconds": time.perf_counter() - started, "cpu": time.process_time() - busy}
    shutil.rmtree(PLAN)
    return figures | {"growth": memory.growth(), "private": before + memory.growth()}


def measure(job):
    """Imports and the loading of kernels are not timed: each planner does a small corpus first."""
    small = corpora.corpus("small", 5000)
    shutil.rmtree(PLAN, ignore_errors=True)
    if job == "megatron":
        megatron_dataset(small, "megatron")
        return timed(lambda: megatron_dataset(corpora.corpus_w10(), PLAN.name))

    build_plan(corpora.plan_config(small), None)
    config, marks = config_of(job), {}

    def progress(phase, done, total):
        if phase == "memory":  # The last of these comes when the indexes are read and packing starts.
            marks.update(bound=done / 2**20, ready=time.perf_counter())

    def plan():
        rows = build_plan(config, PLAN, progress=progress).rows
        marks["row_ns"] = (time.perf_counter() - marks.pop("ready")) / rows * 1e9

    return timed(plan) | marks


def from_filled_store(jobs, rounds):
    for job in set(jobs) - {"megatron"}:
        build_plan(config_of(job) | {"stages": {"steps": 1}}, None)
    return medians(__file__, jobs, rounds, "--measure")


def speed(rounds=5):
    labels = {"megatron": "Megatron's indices"} | {f"W10 {each}": f"`{each}`" for each in PACKINGS}
    found = from_filled_store(list(labels), rounds)
    print_table(
        "Planning beside Megatron",
        [f"W10, median of {rounds}", "seconds", "x Megatron's time", "CPU seconds", "growth of private MiB"],
        [
            [
                labels[job],
                f"{run['seconds']:.2f}",
                f"{run['seconds'] / found['megatron']['seconds']:.2f}",
                f"{run['cpu']:.2f}",
                f"{run['growth']:.0f}",
            ]
            for job, run in found.items()
        ],
    )


def scale(rounds=3):
    found = from_filled_store([f"{name} best_fit" for name in LARGE], rounds)
    print_table(
        "Planning ten times as much",
        [f"`best_fit`, median of {rounds}", "seconds", "x W10's time", "peak private MiB"],
        [
            [
                name,
                f"{run['seconds']:.2f}",
                f"{run['seconds'] / found['W10 best_fit']['seconds']:.1f}",
                f"{run['private']:.0f}",
            ]
            for name, run in zip(LARGE, found.values(), strict=True)
        ],
    )


def sources(rounds=3):
    found = from_filled_store(["1", "10", "100", "1000"], rounds)
    print_table(
        f"Planning {MIXED_STEPS * corpora.BATCH_SIZE:,} rows from many sources",
        [f"sources, median of {rounds}", "ns a row", "growth of private MiB", "the planner's bound, MiB"],
        [
            [f"{int(job):,}", *(f"{run[key]:,.0f}" for key in ("row_ns", "growth", "bound"))]
            for job, run in found.items()
        ],
    )


def ramp(rounds=3):
    found = from_filled_store(["1000", "1000 ramp"], rounds)
    print_table(
        f"Planning {MIXED_STEPS:,} steps of a ramp over 1,000 sources",
        [f"median of {rounds}", "CPU seconds", "x a fixed mix's"],
        [
            [label, f"{run['cpu']:.2f}", f"{run['cpu'] / found['1000']['cpu']:.2f}"]
            for label, run in zip(["a fixed mix", "`ramp_to`"], found.values(), strict=True)
        ],
    )


def padding():
    rows = []
    for name, prefix, seq_len in [
        ("W", corpora.corpus_w(), corpora.SEQ_LEN),
        ("W10", corpora.corpus_w10(), corpora.SEQ_LEN),
        ("S", corpora.corpus_s(), 2048),
        ("Wikipedia", corpora.corpus_wikipedia(), 512),
    ]:
        if prefix is None:
            print(
                f"\n{name} is left out: {corpora.WIKIPEDIA} is absent. PLANFEED_TEST_DATA names its folder."
            )
            continue
        plan = build_plan(corpora.plan_config(prefix, seq_len=seq_len, identity="index"), None)
        rows.append([name, f"{plan.sources['web'].records:,}", f"{seq_len:,}", f"{plan.padding:.4%}"])
    print_table("Padding", ["one epoch of `best_fit`", "records", "`seq_len`", "padding"], rows)


PARTS = {part.__name__: part for part in (speed, scale, sources, ramp, padding)}

if __name__ == "__main__":
    if sys.argv[2:] == ["--measure"]:
        print(json.dumps(measure(sys.argv[1])))
    elif set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    else:
        for name in sys.argv[1:] or PARTS:
            PARTS[name]()
