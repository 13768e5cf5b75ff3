"""Ingest as one task a file, on any `concurrent.futures.Executor`.

A task is small, and safe to repeat, since a shard appears whole or not at all. The tokenizer, the
templates and the keys of earlier shards reach the workers through the store, which they must share anyway.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.tasks import Task, run_tasks, this_worker
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.store import Store, memo_name
from planfeed.formats.storage.locations import is_missing_locally
from planfeed.planner.config.inputs import Input, Limits
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.run import Ingest, Progress, ingest_files, size_of
from planfeed.planner.ingest.shard_keys import EarlierShards
from planfeed.planner.ingest.versions import VERSIONS
from planfeed.planner.tokenizer.files import TokenizerFiles
from planfeed.planner.tokenizer.load import make_tokenizer, one_thread_a_call

# Workers must make the planner's ids of this text, in which releases of tokenizers are likely to differ.
_PROBE = " Tokens don't lie: 1234567, naïve  cafe\u0301, 東京 🙂\n\n\tfor(i=0;;)"
_MEMO = "kit"  # starts the question of the memo that carries the resources
_loading = threading.Lock()


@dataclass(frozen=True)
class _TaskContext:
    """What the tasks of one ingest share."""

    store: Store
    base: Path
    resources: str  # the name of the store's memo that holds the resources and the earlier shards
    encoding_digest: str  # the planner's, which each worker's must equal
    functions: tuple[tuple[str, str], ...]  # each `preprocess`, and its digest on the planner's machine
    limits: Limits
    threads: int
    rehash: bool


def ingest_on(
    executor: Executor, ingest: Ingest, files: Sequence[ListedFile], progress: Progress
) -> list[IngestedFile]:
    """Do what `ingest_files` does, on an executor, with the same results and the same first error."""
    context = _share(ingest, files)
    tasks = [Task(str(file.path), size_of(file), partial(_ingest_file, context, file)) for file in files]
    return run_tasks(executor, tasks, partial(progress, "ingest"), kept="shards")


def _share(ingest: Ingest, files: Sequence[ListedFile]) -> _TaskContext:
    """Write the resources and the earlier shards to the store, where `_load` finds them."""
    resources = ingest.resources
    earlier = [[*input_key, shards.contents] for input_key, shards in ingest.earlier.items()]
    packed = _pack(resources) | {"earlier": earlier}
    name = digest_of(packed)
    ingest.store.use([memo_name([_MEMO, name])])
    ingest.store.recall([_MEMO, name], lambda: packed)
    functions = {}
    for file in files:
        if preprocess := resources.preprocess(file.settings):
            functions[str(file.settings.preprocess)] = preprocess.digest
    return _TaskContext(
        store=ingest.store,
        base=resources.base,
        resources=name,
        encoding_digest=_encoding_digest(resources),
        functions=tuple(functions.items()),
        limits=ingest.limits,
        threads=ingest.threads,
        rehash=ingest.rehash,
    )


def _ingest_file(context: _TaskContext, file: ListedFile) -> IngestedFile:
    with one_thread_a_call:
        with _loading:
            ingest = _load(context)
        if is_missing_locally(file.path):
            raise PlanfeedError(
                f"{this_worker()} does not see {file.path}. Put the data in a bucket, or on a file system "
                "that all machines have at the same path."
            )
        return ingest_files(ingest, [file], _silent)[0]


def _silent(phase: str, done: float, total: float | None) -> None:
    pass


@lru_cache(maxsize=1)
def _load(context: _TaskContext) -> Ingest:
    """Rebuild the planner's `Ingest` on a worker, and check that the worker encodes alike."""

    def absent() -> NoReturn:
        raise PlanfeedError(
            f"{this_worker()} does not see what the planner wrote to the store {context.store.root}. Put the "
            "store in a bucket or on a shared file system, where all can write."
        )

    packed: dict[str, Any] = context.store.recall([_MEMO, context.resources], absent)
    resources = _unpack(packed, context.base)
    if _encoding_digest(resources) != context.encoding_digest:
        raise PlanfeedError(
            f"{this_worker()} gets other ids from the tokenizer than the planner does, or has other "
            "encoders. Install the same releases of planfeed and tokenizers on all machines."
        )
    for name, digest in context.functions:
        if getattr(resources.preprocess(Input(preprocess=name)), "digest", None) != digest:
            raise PlanfeedError(
                f"{this_worker()} has another text of `preprocess: {name}`. Copy the module there."
            )
    context.store.sweep()
    earlier = {
        (source, number): EarlierShards(context.store, contents)
        for source, number, contents in packed["earlier"]
    }
    return Ingest(context.store, resources, context.limits, context.threads, context.rehash, earlier)


def _encoding_digest(resources: Resources) -> str:
    """A digest of the tokenizer, the ids that it gives for the probe, and the versions of the encoders."""
    tokenizer = resources.tokenizer
    return digest_of(tokenizer and [tokenizer.digest, tokenizer.encode([_PROBE])[1].tolist()], VERSIONS)


def _pack(resources: Resources) -> dict[str, Any]:
    """The resources' files as JSON. They are decoded as Latin-1, which can carry any bytes."""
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
