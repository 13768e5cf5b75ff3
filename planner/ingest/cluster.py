"""Ingest as one task a file, on any `concurrent.futures.Executor`.

A task is small, and safe to repeat, since a shard appears whole or not at all. The tokenizer, the
templates and the keys of earlier shards reach the workers through the store, which they must share anyway.
"""

import os
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn
from uuid import uuid4
from weakref import WeakValueDictionary

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.stopping import heeding
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.store import Store
from planfeed.planner.config.inputs import Input, Limits
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.run import Earlier, Progress, ingest_files, make_ingest, size_of
from planfeed.planner.ingest.shard_keys import EarlierShards
from planfeed.planner.ingest.versions import VERSIONS
from planfeed.planner.tokenizer.files import TokenizerFiles
from planfeed.planner.tokenizer.load import make_tokenizer, one_thread_a_call

# Workers must make the planner's ids of this text, in which releases of tokenizers are likely to differ.
_PROBE = " Tokens don't lie: 1234567, naïve  cafe\u0301, 東京 🙂\n\n\tfor(i=0;;)"
_loading = threading.Lock()
# By the name of an ingest, what stops those of its tasks that run on threads of the planner's own process.
_stops: WeakValueDictionary[str, threading.Event] = WeakValueDictionary()


@dataclass(frozen=True)
class _Job:
    """What the tasks of one ingest share."""

    store: Store
    base: Path
    resources: str  # names the memo that holds its files, and the earlier shards
    tokenizer: str  # what the driver's tokenizer does, and the versions of its encoders
    functions: tuple[tuple[str, str], ...]  # each `preprocess`, and its digest on the driver
    limits: Limits
    workers: int
    rehash: bool


def ingest_on(
    executor: Executor,
    store: Store,
    resources: Resources,
    files: Sequence[ListedFile],
    limits: Limits,
    workers: int,
    rehash: bool,
    earlier: Earlier,
    progress: Progress,
) -> list[IngestedFile]:
    """As `ingest_files` does, with the same results and the same first error."""
    packed = _pack(resources) | {"earlier": [[*place, each.contents] for place, each in earlier.items()]}
    store.recall(["kit", name := digest_of(packed)], lambda: packed)
    functions = {
        str(file.settings.preprocess): f.digest
        for file in files
        if (f := resources.preprocess(file.settings))
    }
    job = _Job(
        store, resources.base, name, _behaviour(resources), tuple(functions.items()), limits, workers, rehash
    )
    sizes = list(map(size_of, files))
    done, total, lock = 0, sum(sizes), threading.Lock()

    def advance(size: int, future: Future[Any]) -> None:
        nonlocal done
        with lock:
            if not future.cancelled():
                progress("ingest", done := done + size, total)

    run = uuid4().hex
    stop = _stops[run] = threading.Event()
    futures: list[Future[IngestedFile | PlanfeedError]] = []
    try:
        for file, size in zip(files, sizes, strict=True):
            futures.append(executor.submit(partial(_ingest_file, job, file, run)))
            futures[-1].add_done_callback(partial(advance, size))
        return [_result(future, file) for future, file in zip(futures, files, strict=True)]
    except BrokenExecutor as error:
        futures.clear()  # It is failing them itself, and Python 3.11's pool hangs on one that is cancelled.
        raise PlanfeedError(
            "A worker died, perhaps for want of memory, and this executor does not replace it. Finished "
            "shards are kept: run again to go on."
        ) from error
    finally:
        stop.set()
        for future in futures:
            future.cancel()


def _ingest_file(job: _Job, file: ListedFile, run: str) -> IngestedFile | PlanfeedError:
    """The task. An expected failure is its result, so that a cluster neither logs nor retries it."""
    try:
        with one_thread_a_call, heeding(_stops.get(run, threading.Event())):
            with _loading:
                resources, earlier = _load(job)
            if isinstance(file.path, Path) and not os.path.exists(file.path):
                raise PlanfeedError(
                    f"{_worker()} does not see {file.path}. Put the data in a bucket, or on a file system "
                    "that all machines have at the same path."
                )
            work = make_ingest(
                job.store, resources, [file], job.limits, job.workers, job.rehash, earlier, _silent
            )
            return ingest_files(work, [file], _silent)[0]
    except PlanfeedError as error:
        return PlanfeedError(str(error))


def _silent(phase: str, done: float, total: float | None) -> None:
    pass


def _result(future: Future[IngestedFile | PlanfeedError], file: ListedFile) -> IngestedFile:
    try:
        result = future.result()
    except Exception as error:
        if type(error).__name__ not in ("KilledWorker", "CancelledError", "FutureCancelledError"):  # Dask's
            raise
        raise PlanfeedError(
            f"The cluster gave up on {file.path}: its workers died, perhaps for want of memory, or the "
            "scheduler was lost. Finished shards are kept: see to the cluster, and run again to go on."
        ) from error
    if isinstance(result, PlanfeedError):
        raise result
    return result


@lru_cache(maxsize=1)
def _load(job: _Job) -> tuple[Resources, Earlier]:
    def absent() -> NoReturn:
        raise PlanfeedError(
            f"{_worker()} does not see what the planner wrote to the store {job.store.root}. Put the store "
            "in a bucket or on a shared file system, where all can write."
        )

    packed: dict[str, Any] = job.store.recall(["kit", job.resources], absent)
    resources = _unpack(packed, job.base)
    if _behaviour(resources) != job.tokenizer:
        raise PlanfeedError(
            f"{_worker()} gets other ids from the tokenizer than the planner does, or has other "
            "encoders. Install the same releases of planfeed and tokenizers on all machines."
        )
    for name, digest in job.functions:
        if getattr(resources.preprocess(Input(preprocess=name)), "digest", None) != digest:
            raise PlanfeedError(
                f"{_worker()} has another text of `preprocess: {name}`. Copy the module there."
            )
    job.store.sweep()
    earlier = {(source, number): EarlierShards(job.store, had) for source, number, had in packed["earlier"]}
    return resources, earlier


def _worker() -> str:
    return f"The worker on {socket.gethostname()}"


def _behaviour(resources: Resources) -> str:
    tokenizer = resources.tokenizer
    return digest_of(tokenizer and [tokenizer.digest, tokenizer.encode([_PROBE])[1].tolist()], VERSIONS)


def _pack(resources: Resources) -> dict[str, Any]:
    """A kit as JSON. Latin-1 carries any bytes."""
    files = resources.tokenizer.files if resources.tokenizer else None
    return {
        "has_tokenizer": resources.tokenizer is not None,
        "path": files and files.path,
        "contents": files and {name: data.decode("latin-1") for name, data in files.contents.items()},
        "templates": {
            name: [path, None if data is None else data.decode("latin-1")]
            for name, (path, data) in resources.template_files.items()
        },
    }


def _unpack(packed: dict[str, Any], base: Path) -> Resources:
    contents = {name: text.encode("latin-1") for name, text in (packed["contents"] or {}).items()}
    files = TokenizerFiles(packed["path"], contents) if contents else None
    templates = {
        name: (path, None if text is None else text.encode("latin-1"))
        for name, (path, text) in packed["templates"].items()
    }
    return Resources(make_tokenizer(files) if packed["has_tokenizer"] else None, base, templates)
