"""One rank, and a consumer that does no work. Name parts to run them alone: `loading.py warm checks`."""

import itertools
import json
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import corpora
import loaders
import numpy as np
from measure import drop_from_page_cache, medians, print_table, private_mib, process_age, read_into_page_cache
from plot import bar_chart, figure

BATCH_TOKENS = corpora.BATCH_SIZE * corpora.SEQ_LEN
MOST_SECONDS, COLD_BATCHES = 3, 1000
PLOT = corpora.ROOT / "docs" / "loading.svg"

MEGATRON, LITDATA, BARE = "megatron-core", "litdata", "a bare numba loop"
IDS_ALONE, PLAIN_READS = "planfeed, `input_ids` alone", 'planfeed, `io="read"`'
UNCACHED = "planfeed, no kernel cache"
GRAIN, ZEPHON, FROM_PARQUET = "grain", "zephon", "zephon, from Parquet"
# Which form of each is the fastest depends on the machine.
PIPELINES = {
    GRAIN: loaders.grain,
    "grain, with workers": loaders.grain_with_workers,
    ZEPHON: loaders.zephon,
    FROM_PARQUET: loaders.zephon_from_parquet,
}
LOADERS = {
    MEGATRON: loaders.megatron,
    **PIPELINES,
    BARE: loaders.bare,
    "planfeed": loaders.planfeed,
    "planfeed, int32": partial(loaders.planfeed, dtype="int32"),
    PLAIN_READS: partial(loaders.planfeed, io="read"),
    LITDATA: loaders.litdata,
    IDS_ALONE: partial(loaders.planfeed, outputs=["input_ids"]),
}


CHECKS = {
    "no check, under `identity: index`": ("index", {}),
    "a few pages of each shard (the default)": ("content", {}),
    "`check_tokens=True`": ("content", {"check_tokens": True}),
}
CHECKED_CORPORA = {"W": corpora.corpus_w, "2,000 small files": corpora.corpus_of_small_files}


def corpus_w7():
    """4.1 GB of real bytes."""
    return corpora.corpus("W7", 2_800_000)


def files_of(name):
    prefix = corpora.corpus_w()
    if name == LITDATA:
        return sorted(loaders.litdata_folder(prefix).glob("*.bin"))
    if name == FROM_PARQUET:
        return sorted(path for path in loaders.zephon_cache(prefix).rglob("*") if path.is_file())
    return [f"{prefix}.bin"]


def measure_warm(name):
    for file in files_of(name):  # Mapping a page costs less if it came into the cache with its neighbours.
        drop_from_page_cache(file)
        read_into_page_cache(file)
    batches = LOADERS[name](corpora.corpus_w())
    next(batches)
    for file in files_of(name):  # Some systems take idle pages back within seconds.
        read_into_page_cache(file)
    started, count, memory = time.perf_counter(), 0, 0
    for count, _ in enumerate(batches, 1):
        if count % 1000 == 0:
            memory = max(memory, private_mib())
            if time.perf_counter() - started > MOST_SECONDS:
                break
    return {"rate": count * BATCH_TOKENS / (time.perf_counter() - started) / 1e6, "memory": memory}


def measure_cold(name):
    batches = LOADERS[name](corpus_w7())
    next(batches)
    started, blocks = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    tokens = BATCH_TOKENS * sum(1 for _ in itertools.islice(batches, COLD_BATCHES))
    return {
        "rate": tokens / (time.perf_counter() - started) / 1e6,
        "read": (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks) * 512 / (2 * tokens),
    }


def measure_start(name):
    with tempfile.TemporaryDirectory() as empty:
        if name == UNCACHED:
            name, os.environ["NUMBA_CACHE_DIR"] = "planfeed", empty
        batches = LOADERS[name](corpora.corpus_w())
        next(batches)
        seconds = process_age()
        del batches  # Its thread may still be saving a kernel.
    return {"seconds": seconds}


def checked_plan(corpus, identity):
    prefix = CHECKED_CORPORA[corpus]()
    return prefix.with_name(f"{prefix.name}-plan-by-{identity}")


def measure_checks(name, corpus):
    """In processor time, with the opening of shards and without the loading of kernels."""
    from planfeed.executor import Loader

    identity, options = CHECKS[name]
    plan = checked_plan(corpus, identity)
    next(iter(Loader(plan, **options)))
    started = time.process_time()
    tokens = 0
    for _ in Loader(plan, **options):
        tokens += BATCH_TOKENS
        if time.process_time() - started > MOST_SECONDS:
            break
    return {"rate": tokens / (time.process_time() - started) / 1e6}


def rehearse(prefix, names):
    """Make the plan and the peers' files, and fill numba's cache."""
    from planfeed.planner import build_plan

    build_plan(corpora.plan_config(prefix, identity="index"), loaders.plan_of(prefix), force=True)
    drop_from_page_cache(f"{prefix}.bin")  # So that planfeed reads ahead, which has a kernel of its own.
    for name in names:
        list(itertools.islice(LOADERS[name](prefix), 100))
    if BARE in names:
        for ours, bare in itertools.islice(
            zip(loaders.planfeed(prefix), loaders.bare(prefix), strict=True), 500
        ):
            assert all(map(np.array_equal, ours.values(), bare))


def prepare(prefix, names):
    """In a process of its own, since pages that this one had mapped could not be dropped."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(rehearse, prefix, list(names)).result()


def warm():
    prepare(corpora.corpus_w(), LOADERS)
    runs = medians(__file__, LOADERS, 5, "--warm")
    rates = {name: run["rate"] for name, run in runs.items()}
    pipeline = max(rates[name] for name in PIPELINES)
    print_table(
        "Warm",
        [
            "W, warm page cache, median of 5",
            "million tokens/s",
            "x Megatron",
            "x the faster of Grain and Zephon",
            "x the bare loop",
            "x litdata",
            "private MiB",
        ],
        [
            [
                name,
                figure(rate),
                f"{rate / rates[MEGATRON]:.1f}",
                f"{rate / pipeline:.1f}",
                f"{rate / rates[BARE]:.2f}" if name in (BARE, "planfeed") else "",
                f"{rate / rates[LITDATA]:.2f}",
                f"{runs[name]['memory']:.0f}",
            ]
            for name, rate in rates.items()
        ],
    )
    groups = {
        "Ids, labels and positions": [MEGATRON, "planfeed", BARE],
        "Ids and positions": sorted(PIPELINES, key=rates.get),  # The bar of each is its faster form's.
        "Ids alone": [LITDATA, IDS_ALONE],
    }
    bars = {title: {name.split(",")[0]: rates[name] for name in names} for title, names in groups.items()}
    PLOT.write_text(bar_chart("Million tokens a second, one rank, warm page cache", bars, ours="planfeed"))


def cold():
    prefix, names = corpus_w7(), [MEGATRON, "planfeed", PLAIN_READS]
    prepare(prefix, names)
    runs = medians(__file__, names, 3, "--cold", prepare=lambda: drop_from_page_cache(f"{prefix}.bin"))
    peer = runs[MEGATRON]["rate"]
    print_table(
        "Cold",
        [
            "W7, cold page cache, median of 3",
            "million tokens/s",
            "x Megatron",
            "bytes read for each one used",
        ],
        [
            [name, f"{run['rate']:.1f}", f"{run['rate'] / peer:.1f}", f"{run['read']:.1f}"]
            for name, run in runs.items()
        ],
    )


def start():
    names = [MEGATRON, LITDATA, GRAIN, ZEPHON, "planfeed"]
    prepare(corpora.corpus_w(), names)
    runs = medians(__file__, [*names, UNCACHED], 3, "--start")
    peer = runs[LITDATA]["seconds"]
    print_table(
        "Start",
        ["process start to first batch, median of 3", "seconds", "x litdata's time"],
        [[name, f"{run['seconds']:.2f}", f"{run['seconds'] / peer:.2f}"] for name, run in runs.items()],
    )


def checks():
    from planfeed.planner import build_plan

    runs = []
    for corpus, make in CHECKED_CORPORA.items():
        prefix = make()
        files = prefix / "*" if prefix.is_dir() else prefix
        for identity in ("index", "content"):
            build_plan(
                corpora.plan_config(files, identity=identity), checked_plan(corpus, identity), force=True
            )
        runs.append(medians(__file__, CHECKS, 3, corpus, "--checks"))
    print_table(
        "Checked tokens",
        ["million tokens a second of processor time, median of 3", *CHECKED_CORPORA],
        [[name, *(f"{run[name]['rate']:,.0f}" for run in runs)] for name in CHECKS],
    )


PARTS = {"warm": warm, "cold": cold, "start": start, "checks": checks}
MEASURES = {
    "--warm": measure_warm,
    "--cold": measure_cold,
    "--start": measure_start,
    "--checks": measure_checks,
}

if __name__ == "__main__":
    if sys.argv[-1] in MEASURES:
        print(json.dumps(MEASURES[sys.argv[-1]](*sys.argv[1:-1])))
    elif set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    else:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
