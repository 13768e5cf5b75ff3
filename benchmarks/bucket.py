"""Training from a bucket that takes 50 ms more for each request: how long does the trainer wait?"""

import json
import os
import shutil
import subprocess
import sys
import time
import warnings

from corpora import BATCH_SIZE, FOLDER, ROOT, SEQ_LEN, corpus, plan_config
from measure import in_own_process, print_table, private_mib

RECORDS, WINDOW = 80_000, 8192
TOKENS_A_SECOND, SECONDS, DELAY = 1e6, 30, 0.05
CACHE = FOLDER / "bucket-cache"
# The plan, its data ranks, the cache as a share of the data or None for memory, and whether a loop reads it.
JOBS = {
    "window shuffle, cache a quarter of the data": ("window", 1, 1 / 4, True),
    "the same, each batch fetched when it is due": ("window", 1, 1 / 4, False),
    "full shuffle, cache larger than the data": ("full", 1, 2, True),
    "full shuffle, cache a quarter of the data": ("full", 1, 1 / 4, True),
    "baked, no disk": ("baked", 1, None, True),
    "baked, no disk, one rank of 8": ("baked", 8, None, True),
}


def consume(options, is_loop, seconds, to_the_end):
    """Sleep through each batch as if training on it, and count the rest of the time.

    `to_the_end` then takes the remaining batches, so that no request was for a batch that is not counted.
    """
    from planfeed.executor import Loader

    warnings.simplefilter("ignore")
    Loader(FOLDER / "bucket" / "full-1").batch(0)  # The kernels are not what is measured.
    started = time.perf_counter()
    loader = Loader(**options)
    batches = iter(loader) if is_loop else map(loader.nth, range(len(loader)))
    next(batches)
    first, waited, tokens = time.perf_counter(), 0.0, 0
    while (asked := time.perf_counter()) < first + seconds and (batch := next(batches, None)):
        waited += time.perf_counter() - asked
        tokens += batch["input_ids"].size
        time.sleep(batch["input_ids"].size / TOKENS_A_SECOND)
    share = waited / (time.perf_counter() - first)
    private = private_mib()
    tokens += sum(batch["input_ids"].size for batch in batches) if to_the_end else 0
    return {"first": first - started, "waiting": share, "tokens": tokens, "private": private}


def make_plans(jobs):
    from planfeed.planner import build_plan

    folder, prefix = FOLDER / "bucket", corpus("bucket/web", RECORDS)
    for name, ranks in sorted({("full", 1), *(job[:2] for job in jobs.values())}):
        shuffle = {"window": WINDOW} if name == "window" else True
        keys = {"global_batch_size": ranks * BATCH_SIZE, "stages": [{"epochs": ranks}], "shuffle": shuffle}
        output = folder / f"{'full' if name == 'baked' else name}-{ranks}"
        build_plan(plan_config(prefix, store=str(folder / "store"), **keys), output, force=True)
        if name == "baked":
            command = ["-m", "planfeed.tools", "bake", output, "-o", folder / f"baked-{ranks}", "--force"]
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return folder, prefix.with_suffix(".bin").stat().st_size


def main(chosen):
    os.environ["PLANFEED_TEST_S3"] = "seaweedfs"
    sys.path.append(str(ROOT / "tests"))
    from support.buckets import Bucket, s3_server

    (FOLDER / "bucket").mkdir(parents=True, exist_ok=True)
    jobs = {
        title: job for number, (title, job) in enumerate(JOBS.items()) if str(number) in chosen or not chosen
    }
    (folder, size), rows = make_plans(jobs), []
    with s3_server() as server, Bucket(server) as bucket:
        url, bucket.delay = bucket.upload(folder, "run"), DELAY
        for title, (name, ranks, share, is_loop) in jobs.items():
            shutil.rmtree(CACHE, ignore_errors=True)
            bucket.log.clear()
            options = {"plan": f"{url}/{name}-{ranks}", "storage": bucket.storage}
            options |= {"data_rank": 0, "data_parallel_size": ranks}
            options |= {"cache": str(CACHE), "cache_bytes": int(share * size)} if share else {}
            found = in_own_process(__file__, json.dumps([options, is_loop, SECONDS, name == "baked"]))
            requests = len(bucket.log) / (found["tokens"] / (BATCH_SIZE * SEQ_LEN))
            cells = (
                f"{found['waiting']:.2%}",
                f"{found['first']:.1f}",
                f"{requests:.2f}",
                f"{found['private']:.0f}",
            )
            rows.append([title, *cells])
    header = ["plan and cache", "time spent waiting", "first batch, s", "requests a batch", "private MiB"]
    print_table(f"{size / 1e6:.0f} MB in a bucket, {DELAY * 1000:.0f} ms added to each request", header, rows)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        print(json.dumps(consume(*json.loads(sys.argv[1]))))
    else:
        main(sys.argv[1:])
