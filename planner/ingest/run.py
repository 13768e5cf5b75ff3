"""Ingest on this machine: several files at once, each checked and then matched with its shard."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from planfeed.formats.common.stopping import raise_if_stopped
from planfeed.formats.plan.ingest_notes import KEPT_SHARD, TOKENIZED_AGAIN
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import DataFile, TokenFormat
from planfeed.formats.shards.shard import bad_records
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.locations import consume
from planfeed.formats.storage.remote import Remote
from planfeed.planner.config.inputs import Limits
from planfeed.planner.config.run import InputKey
from planfeed.planner.discovery.declared import (
    check_declared,
    check_etag,
    check_hashes,
    hash_file,
    refuse_lfs_pointer,
)
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.columns.attributes import (
    Attributes,
    columns_of_data_file,
    find_columns,
    read_attributes,
)
from planfeed.planner.ingest.file_access import FileAccess, stamp_of
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.ingest.job import FileJob
from planfeed.planner.ingest.memory_budget import Budget
from planfeed.planner.ingest.record_files import bad_record_error, spec_of_record_file
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.shard_keys import EarlierShards, find_or_make_shard
from planfeed.planner.ingest.token_files import spec_of_token_file
from planfeed.planner.ingest.workers import Workers
from planfeed.planner.tokenizer.fast import IdsDifferError
from planfeed.planner.tokenizer.load import one_thread_a_call

# Called with the name of a phase, how much of it is done, and its size if that is known.
Progress = Callable[[str, float, float | None], None]


@dataclass(frozen=True)
class Ingest:
    """What the work on all files shares."""

    store: Store
    resources: Resources
    limits: Limits
    threads: int
    rehash: bool
    earlier: Mapping[InputKey, EarlierShards]  # for the inputs that an old plan or lock has


def ingest_files(ingest: Ingest, files: Sequence[ListedFile], progress: Progress) -> list[IngestedFile]:
    """Find or make the shard of each file. Progress is counted in the files' bytes."""
    store = ingest.store
    is_remote = any(isinstance(path, Remote) for path in (store.root, *(file.path for file in files)))
    workers = Workers(ingest.threads, is_remote=is_remote and len(files) > 1)
    budget = Budget(ingest.limits, workers, lambda bound: progress("memory", bound, None))
    sizes = [size_of(file) for file in files]
    total_bytes = sum(sizes)
    done_bytes = 0.0
    lock = threading.Lock()

    @contextmanager
    def opened(file: ListedFile, advance: Callable[[float], None]) -> Iterator[FileJob]:
        with (
            FileAccess(file, store, workers, rehash=ingest.rehash) as access,
            budget.account(file.path) as hold,
        ):
            data = DataFile(
                path=file.path,
                options=file.options,
                max_record_bytes=ingest.limits.max_record_bytes,
                max_row_group_bytes=ingest.limits.max_row_group_bytes,
                room=budget.room,
                hold=hold,
                advance=advance,
                parts=file.parts,
                copy=access.local_copy,
                fetch=access.fetch,
            )
            yield FileJob(file, data, access, store, ingest.resources, workers)

    def ingest_one(number: int) -> IngestedFile:
        file = files[number]
        share_done = 0.0

        def advance(share: float) -> None:
            nonlocal done_bytes, share_done
            raise_if_stopped()
            if share >= share_done:
                with lock:
                    done_bytes += (share - share_done) * sizes[number]
                    share_done = share
                    progress("ingest", min(done_bytes, total_bytes), total_bytes)

        attributes = None
        if file.attributes:  # It is closed before the data file opens, since few files may be open at once.
            with opened(file.attributes, lambda _: advance(0)) as job:
                _check_file(job.file, job.access)
                attributes = read_attributes(job, file.columns)
        with opened(file, advance) as job:
            earlier = ingest.earlier.get((file.source, file.input)) or EarlierShards(store, {})
            ingested = _ingest_file(job, attributes, earlier)
        advance(1.0)
        return ingested

    with one_thread_a_call:
        return workers.map_files(ingest_one, range(len(files)))


def size_of(file: ListedFile) -> int:
    return sum(stamp_of(part).size for part in file.parts)


def _ingest_file(job: FileJob, attributes: Attributes | None, earlier: EarlierShards) -> IngestedFile:
    file = job.file
    file_notes = _check_file(file, job.access)
    reader = FORMATS[file.format]
    if isinstance(reader, TokenFormat):
        spec = spec_of_token_file(job, reader)
        data_columns = columns_of_data_file(job, spec.origin, attributes)
    else:
        data_columns = columns_of_data_file(job, job.record_file_origin(), attributes)
        spec = spec_of_record_file(job, reader, data_columns, earlier)
    try:
        key, shard, is_kept = find_or_make_shard(job, spec, earlier)
    except IdsDifferError:
        key, shard, is_kept = find_or_make_shard(job, spec, earlier)
        file_notes.append(TOKENIZED_AGAIN)

    # A stored shard serves any config, so what this config asks of it is checked on every run.
    folder = job.store.folder(key)
    if file.settings.on_error == "fail":
        for bad in bad_records(folder, shard):
            raise bad_record_error(file.path, bad)
    check_declared(file.declared, "rows", file.declared.rows, shard.records)

    columns = find_columns(job, shard.records, data_columns, attributes)
    notes = [*file_notes, *spec.notes, *([KEPT_SHARD] if is_kept else [])]
    ingested = IngestedFile(
        file.source, file.input, file.path, file.parts, key, folder, shard, found_columns=columns
    )
    return ingested.with_notes(dict.fromkeys(notes, 1))


def _check_file(file: ListedFile, access: FileAccess) -> list[str]:
    """Check a file's declared size, ETag and hashes, and refuse a Git LFS pointer. Returns notes."""
    # Of two equal URLs, the one among the stamps is pinned to the version that is being read.
    path = next(part for part in access.stamps if part == file.declared.path)
    declared = dataclasses.replace(file.declared, path=path)
    size = access.stamps[path].size

    def is_pointer(start: bytes) -> bool:
        return access.recall(
            "pointer", path, lambda: consume(access.local_copy(path), b"".join).startswith(start)
        )

    def hash_of(algorithm: str) -> str:
        return access.recall(
            algorithm, path, lambda: hash_file(declared, access.source(path), algorithm, raise_if_stopped)
        )

    refuse_lfs_pointer(path, size, is_pointer)
    check_declared(declared, "size_bytes", declared.size_bytes, size)
    is_etag_checked = check_etag(declared, hash_of)
    check_hashes(declared, hash_of)
    return [] if is_etag_checked else ["etags_that_cannot_be_checked"]
