"""Ingest: its speed beside the libraries under it, and its peak memory beside its bound as a file grows.

Parts: parquet, text-fast, text-1.x, text-0.x, memory.
"""

import gzip
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import corpora
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import in_own_process, medians, print_table, private_mib, read_into_page_cache

FOLDER = corpora.FOLDER / "ingest"
TOKENIZER = "openai-community/gpt2"
CORES, ROUNDS = len(os.sched_getaffinity(0)), 3
TOKEN_RECORDS, DOCUMENTS = 300_000, 60_000  # in a large file
FEW = 100  # records, which are enough to load all that their ingest needs
THINNED = 32  # tokenizers 0.x is so slow that it gets only one document of this many.


def token_table(records):
    rng = np.random.default_rng(0)
    ends = np.cumsum([0, *corpora.web_lengths(records, rng)])
    return pa.table(
        {"tokens": pa.LargeListArray.from_arrays(ends, rng.integers(0, corpora.EOS, ends[-1], "i4"))}
    )


def texts(records):
    """That many documents of corpus R, evenly spaced."""
    documents = corpora.corpus_r(DOCUMENTS)
    return documents[:: len(documents) // records][:records]


def write_jsonl(file, records):
    with file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts(records))


WRITERS = {
    "tokens.parquet": lambda path, n: pq.write_table(token_table(n), path, row_group_size=1024),
    "tokens-in-one-row-group.parquet": lambda path, n: pq.write_table(token_table(n), path),
    "text.jsonl": lambda path, n: write_jsonl(path.open("w"), n),
    "text.jsonl.gz": lambda path, n: write_jsonl(gzip.open(path, "wt", 1), n),  # noqa: SIM115
    "text.json": lambda path, n: path.write_text(json.dumps([{"text": text} for text in texts(n)])),
}


def data_file(name, records):
    path = FOLDER / f"{records}-{name}"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        WRITERS[name](FOLDER / "part", records)
        (FOLDER / "part").rename(path)
    return path


def ingest(path, tokenizer, progress):
    """Plan `path` into an empty store, after a small file of its kind has loaded all that is needed."""
    from planfeed.planner import build_plan

    shutil.rmtree(FOLDER / "store", ignore_errors=True)
    config = {"seq_len": 4096, "global_batch_size": 1, "stages": {"steps": 1}, "tokenizer": tokenizer}
    config["store"] = str(FOLDER / "store")
    build_plan(config | {"sources": {"a": data_file(Path(path).name.partition("-")[2], FEW)}}, None)
    made = build_plan(config | {"sources": {"a": path}}, None, progress=progress)
    shutil.rmtree(FOLDER / "store")
    return made


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def figures(tokens, seconds):
    return {"rate": tokens / seconds[0] / 1e6, "cpu": seconds[1] / tokens * 1e9}


def planfeed(path):
    """From the first byte hashed to the shard published."""
    events = []
    made = ingest(
        path,
        "bytes" if path.endswith(".parquet") else TOKENIZER,
        lambda phase, *_: events.append((phase, clocks())),
    )
    end = next(at for phase, at in reversed(events) if phase == "ingest")
    return figures(made.sources["a"].tokens_in, end - events[0][1])


def without_the_extra(path):
    sys.modules["gigatoken"] = None
    return planfeed(thinned_for_0x(path))


def thinned_for_0x(path):
    is_slow = path.endswith(".jsonl") and importlib.metadata.version("tokenizers").startswith("0.")
    return str(data_file("text.jsonl", DOCUMENTS // THINNED)) if is_slow else path


def timed(count_tokens, batches, *, on_threads):
    started = clocks()
    with ThreadPoolExecutor(CORES) as pool:
        tokens = sum((pool.map if on_threads else map)(count_tokens, batches))
    return figures(tokens, clocks() - started)


def iter_batches(path):
    batches = pq.ParquetFile(path).iter_batches(1024)
    return timed(lambda batch: len(batch["tokens"].flatten()), batches, on_threads=False)


def row_groups_on_threads(path):
    metadata = pq.read_metadata(path)

    def read(group):
        table = pq.ParquetFile(path, metadata=metadata).read_row_group(group, use_threads=False)
        return sum(len(chunk.flatten()) for chunk in table["tokens"].chunks)

    return timed(read, range(metadata.num_row_groups), on_threads=True)


def bare_tokenizer(path, *, on_threads):
    """From texts in memory to each one's ids, which are thrown away."""
    import tokenizers
    from huggingface_hub import hf_hub_download

    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):
        tokenizers.set_max_threads(1 if on_threads else CORES)
        encode, ids_of = tokenizer.compile().encode_batch, lambda each: np.from_dlpack(each.ids_dlpack)
    else:
        os.environ["TOKENIZERS_PARALLELISM"] = str(not on_threads).lower()
        encode, ids_of = tokenizer.encode_batch_fast, lambda each: each.ids
    return timed(
        lambda batch: sum(len(ids_of(each)) for each in encode(batch, add_special_tokens=False)),
        batches_of_texts(thinned_for_0x(path), 250),
        on_threads=on_threads,
    )


def bare_gigatoken(path, *, parallel):
    """From texts in memory to one array of their ids, which is thrown away."""
    import gigatoken
    from huggingface_hub import hf_hub_download

    tokenizer = gigatoken.Tokenizer(hf_hub_download(TOKENIZER, "tokenizer.json"))
    encode = partial(tokenizer.encode_batch, parallel=parallel)
    encode(["This imports what it needs."])
    return timed(
        lambda batch: len(encode(batch).layout.content), batches_of_texts(path, 2000), on_threads=False
    )


def batches_of_texts(path, size):
    with open(path, "rb") as file:
        given = [msgspec.json.decode(line)["text"] for line in file]
    return [given[at : at + size] for at in range(0, len(given), size)]


def memory_of(path):
    events, sizes, is_done = [], [], threading.Event()

    def watch():
        while not is_done.wait(0.002):
            sizes.append((time.perf_counter(), private_mib()))

    threading.Thread(target=watch).start()
    ingest(path, "bytes", lambda phase, amount, _: events.append((time.perf_counter(), phase, amount)))
    is_done.set()
    start, end = events[0][0], max(at for at, phase, _ in events if phase == "ingest")
    before = max(each for each in sizes if each[0] <= start)[1]
    return {
        "peak": max(size for at, size in sizes if start <= at <= end) - before,
        "bound": max(amount for at, phase, amount in events if phase == "memory" and at <= end) / 2**20,
    }


JOBS = {
    "pyarrow, `iter_batches`": iter_batches,
    "pyarrow, row groups on threads": row_groups_on_threads,
    "tokenizers, its own threads": partial(bare_tokenizer, on_threads=False),
    "tokenizers, batches on threads": partial(bare_tokenizer, on_threads=True),
    "gigatoken, its own threads": partial(bare_gigatoken, parallel=True),
    "gigatoken, one thread": partial(bare_gigatoken, parallel=False),
    "planfeed": without_the_extra,
    "planfeed with `fast`": planfeed,
    "memory": memory_of,
}
PARQUET, TEXT = ("tokens.parquet", TOKEN_RECORDS), ("text.jsonl", DOCUMENTS)
# The work, its file, planfeed's job, its peers, and the Makefile's environment that has the right releases.
SPEEDS = {
    "parquet": ("token Parquet", PARQUET, "planfeed", ["pyarrow"], ".venv"),
    "text-fast": ("R", TEXT, "planfeed with `fast`", ["tokenizers", "gigatoken"], ".venv-peers"),
    "text-1.x": ("R", TEXT, "planfeed", ["tokenizers"], ".venv"),
    "text-0.x": ("R", TEXT, "planfeed", ["tokenizers"], ".venv-peers"),
}


def speed_rows(work, file, ours, libraries, environment):
    python, path = corpora.ROOT / environment / "bin" / "python", data_file(*file)
    jobs = {library: [job for job in JOBS if job.startswith(library)] for library in libraries}
    prepare = partial(read_into_page_cache, path)
    runs = medians(__file__, [*chain(*jobs.values()), ours], ROUNDS, path, prepare=prepare, python=python)

    def row(way, run, *ratios):
        return [work, way, f"{run['rate']:.1f}", f"{run['cpu']:.1f}", *ratios]

    by_clock, by_cpu = [], []
    for library, peers in jobs.items():
        ask = f"import importlib.metadata as m; print(m.version({library!r}))"
        version = subprocess.check_output([python, "-c", ask], text=True).strip()
        yield from (row(job.replace(library, f"{library} {version}"), runs[job], "", "") for job in peers)
        by_clock.append(runs[ours]["rate"] / max(runs[job]["rate"] for job in peers))
        by_cpu.append(min(runs[job]["cpu"] for job in peers) / runs[ours]["cpu"])
    yield row(ours, runs[ours], *("; ".join(f"{ratio:.2f}" for ratio in each) for each in (by_clock, by_cpu)))


def memory():
    rows = []
    for name in WRITERS:
        large = TOKEN_RECORDS if name.startswith("tokens") else DOCUMENTS
        paths = [data_file(name, records) for records in (large // 10, large)]
        runs = [in_own_process(__file__, "memory", path) for path in paths]
        assert all(run["peak"] < run["bound"] for run in runs), (name, runs)
        sizes = [path.stat().st_size / 2**20 for path in paths]
        columns = sizes, [run["peak"] for run in runs], [run["bound"] for run in runs]
        rows.append([f"`{name}`", *("; ".join(f"{value:.0f}" for value in pair) for pair in columns)])
    header = ["a small file; a large one", "its MiB", "peak private MiB that ingest adds", "its bound, MiB"]
    print_table("Ingest's memory", header, rows)


def main(parts):
    if rows := [row for part in parts if part in SPEEDS for row in speed_rows(*SPEEDS[part])]:
        header = ["work", f"median of {ROUNDS}", "million tokens/s", "CPU ns a token"]
        header += ["x each library's faster way", "the same, by CPU time"]
        print_table("Ingest", header, rows)
    if "memory" in parts:
        memory()


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] in JOBS and os.path.isfile(sys.argv[2]):
        print(json.dumps(JOBS[sys.argv[1]](sys.argv[2])))
    elif set(sys.argv[1:]) - {*SPEEDS, "memory"}:
        sys.exit(__doc__)
    else:
        main(sys.argv[1:] or [*SPEEDS, "memory"])
