"""Ingest: each data file becomes a shard in the store. No other step reads records."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.stopping import raise_if_stopped
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.kept_notes import KEPT_SHARD
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import (
    WHOLE_RECORD,
    Chunk,
    DataFile,
    RecordFormat,
    Records,
    TokenFormat,
    TokenLayout,
    Wanted,
)
from planfeed.formats.shards.shard import (
    BadRecord,
    Payload,
    Shard,
    ShardWriter,
    bad_records,
    read_shard,
)
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.locations import Location, consume
from planfeed.formats.storage.remote import Remote
from planfeed.planner.config.inputs import Input, Limits
from planfeed.planner.discovery.declared import check, check_etag, check_hashes, hash_file
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.encoders.documents import Encoded, encode
from planfeed.planner.ingest.encoders.examples import encode_examples
from planfeed.planner.ingest.encoders.fields import Projected, project
from planfeed.planner.ingest.file_access import Reading, stamp_of
from planfeed.planner.ingest.ingested_file import CUT_BY_DEFAULT, IngestedFile
from planfeed.planner.ingest.memory_budget import Budget
from planfeed.planner.ingest.recipe import Recipe, make_recipe
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.shard_keys import EarlierShards, is_unread, shard_key
from planfeed.planner.ingest.token_files import (
    MASK_COLUMN,
    IdCheck,
    Outline,
    as_chunks,
    index_in_place,
    outline_of,
)
from planfeed.planner.ingest.versions import SECOND_TRY, raised, with_versions
from planfeed.planner.ingest.workers import Workers
from planfeed.planner.tokenizer.load import one_thread_a_call
from planfeed.planner.tokenizer.long_texts import TextTooLongError

# Called with the name of a phase, how much of it is done, and its size if that is known.
Progress = Callable[[str, float, float | None], None]

# For each input that an old plan or lock has, by its source and its number there.
Earlier = Mapping[tuple[str, int], EarlierShards]

_LFS_POINTER = b"version https://git-lfs"
_LONGEST_POINTER = 200  # bytes: it holds just that line, a hash and a size
_WHOLE: Wanted = {WHOLE_RECORD: "value"}


@dataclass(frozen=True)
class Ingest:
    """What the work on every file shares."""

    store: Store
    resources: Resources
    budget: Budget
    workers: Workers
    rehash: bool
    earlier: Earlier

    def earlier_of(self, file: ListedFile) -> EarlierShards:
        return self.earlier.get((file.source, file.input)) or EarlierShards(self.store, {})


@dataclass(frozen=True)
class _Making:
    """What names a file's shard, and how to make it if the store lacks it."""

    origin: str
    recipe: Recipe
    fill: Callable[[ShardWriter], Array | None]  # It gives the hashes of a payload that stays in place.
    in_place: Payload | None = None
    remarks: tuple[str, ...] = ()  # notes that come from the config, and so are not in the shard


def make_ingest(
    store: Store,
    resources: Resources,
    files: Sequence[ListedFile],
    limits: Limits,
    threads: int,
    rehash: bool,
    earlier: Earlier,
    progress: Progress,
) -> Ingest:
    is_remote = any(isinstance(each, Remote) for each in (store.root, *(file.path for file in files)))
    workers = Workers(threads, is_remote=is_remote and len(files) > 1)
    budget = Budget(limits, workers, lambda bound: progress("memory", bound, None))
    return Ingest(store, resources, budget, workers, rehash, earlier)


def ingest_files(job: Ingest, files: Sequence[ListedFile], progress: Progress) -> list[IngestedFile]:
    sizes = list(map(size_of, files))
    done, lock, total = 0.0, threading.Lock(), sum(sizes)

    def ingest_one(number: int) -> IngestedFile:
        file, reached = files[number], 0.0

        def advance(share: float) -> None:
            nonlocal done, reached
            raise_if_stopped()
            if share >= reached:
                with lock:
                    done, reached = done + (share - reached) * sizes[number], share
                    progress("ingest", min(done, total), total)

        with (
            Reading(file, job.store, job.workers, rehash=job.rehash) as reading,
            job.budget.account(file.path) as hold,
        ):
            data = DataFile(
                path=file.path,
                options=file.options,
                max_record_bytes=job.budget.limits.max_record_bytes,
                max_row_group_bytes=job.budget.limits.max_row_group_bytes,
                room=job.budget.room,
                hold=hold,
                advance=advance,
                parts=file.parts,
                copy=reading.copy,
                fetch=reading.fetch,
            )
            ingested = _ingest(job, file, data, reading)
        advance(1.0)
        return ingested

    with one_thread_a_call:
        return job.workers.map_files(ingest_one, range(len(files)))


def size_of(file: ListedFile) -> int:
    return sum(stamp_of(part).size for part in file.parts)


def _ingest(job: Ingest, file: ListedFile, data: DataFile, reading: Reading) -> IngestedFile:
    remarks = _check_file(job, file, reading)
    reader = FORMATS[file.format]
    if isinstance(reader, TokenFormat):
        making = _from_tokens(job, file, data, cache(partial(reader.layout, data)), reading)
    else:
        making = _from_records(job, file, data, reader, reading)
    described = with_versions(msgspec.to_builtins(making.recipe), in_place=making.in_place is not None)
    remarks += making.remarks
    older = _older_key(job, file, making.origin, described)
    if older and job.store.has(older):
        folder = job.store.folder(older)
        return _accept(file, older, folder, read_shard(folder), (*remarks, KEPT_SHARD))
    key, shard = _stored(job, making, described, reading)
    if is_unread(shard):
        key, shard = _stored(job, making, described | SECOND_TRY, reading)
    if older and shard.content != job.earlier_of(file).contents[older]:
        raise PlanfeedError(
            f"{job.store.folder(older)}, the shard that {file.path} had, is missing, and this planfeed makes "
            "other tokens of that file. To go on with a run, put the folder back, or make it again with the "
            "planfeed that planned the run. For a new run, delete any lock and plan without --keep."
        )
    return _accept(file, key, job.store.folder(key), shard, remarks)


def _older_key(job: Ingest, file: ListedFile, origin: str, described: dict[str, Any]) -> str | None:
    """The key of the shard that older code made of this file and its settings, if the input had one."""
    earlier = job.earlier_of(file)
    if not earlier.contents:
        return None
    preprocess = job.resources.preprocess(file.settings)
    if key := earlier.older_key(origin, described, preprocess):
        return key
    try:  # Older code may have read no record of it, and so have found no columns.
        blind = make_recipe(file, None, job.resources)
    except PlanfeedError:
        return None
    return earlier.unread_key(origin, with_versions(msgspec.to_builtins(blind)), preprocess)


def _stored(job: Ingest, making: _Making, described: dict[str, Any], reading: Reading) -> tuple[str, Shard]:
    """A shard's key and description. It is made if the store lacks it."""
    key = shard_key(making.origin, described)
    if not job.store.has(key):
        reading.begin()
        with job.store.making(key) as draft:
            writer = ShardWriter(draft, masked=making.recipe.masked, width=making.recipe.width)
            pages = making.fill(writer)
            reading.check_unchanged()
            writer.finish(making.origin, described, making.recipe.meaning, making.in_place, pages)
    return key, read_shard(job.store.folder(key))


def _from_records(
    job: Ingest, file: ListedFile, data: DataFile, reader: RecordFormat, reading: Reading
) -> _Making:
    origin = digest_of(list(map(reading.digest, file.parts)))
    # A look at the columns is no progress, but can be stopped as any reading can.
    quiet = dataclasses.replace(data, advance=lambda _: data.advance(0))
    preprocess = job.resources.preprocess(file.settings)

    def find_columns() -> list[str] | None:
        reading.begin()
        return preprocess.columns(reader.read(quiet, _WHOLE)) if preprocess else reader.columns(quiet)

    question = ["columns", origin, file.format, msgspec.to_builtins(file.options)]
    question += raised(file.format).items()
    if preprocess:
        question += [preprocess.digest, *raised("preprocess").items()]
    try:
        columns = job.store.recall(question, find_columns)
        if columns is None:
            columns = job.store.recall([*question, SECOND_TRY], find_columns)
    except PlanfeedError:  # A corrected reader may refuse a file that has a shard to keep.
        if (columns := job.earlier_of(file).columns.get(origin)) is None:
            raise
    recipe = make_recipe(file, columns, job.resources)
    remarks = tuple(f"files_whose_column_{name}_is_ignored" for name in recipe.overlooked(columns or []))
    return _Making(origin, recipe, partial(_copy, job, file, data, recipe, reader.read), remarks=remarks)


def _from_tokens(
    job: Ingest, file: ListedFile, data: DataFile, layout: Callable[[], TokenLayout], reading: Reading
) -> _Making:
    *sidecars, path = file.parts
    size = reading.stamps[path].size
    how = file.format, msgspec.to_builtins(file.options), *raised(file.format).items()
    found = reading.recall("outline", None, lambda: msgspec.to_builtins(outline_of(layout(), size)), *how)
    outline = msgspec.convert(found, Outline)
    if file.options.dtype not in (None, outline.dtype):
        raise PlanfeedError(
            f"{file.path} says that it holds {outline.dtype}, and `dtype` is {file.options.dtype}. "
            "Leave `dtype` out."
        )
    if file.settings.preprocess:
        raise PlanfeedError(f"{file.path} holds bare tokens, and `preprocess` maps records. Unset it there.")
    columns = [file.settings.tokens or "tokens", *([MASK_COLUMN] if outline.is_masked else [])]
    recipe, ids = make_recipe(file, columns, job.resources), IdCheck(outline)
    # A file that is copied or searched is read in full anyway, and what is found there needs a true name.
    by_index = file.settings.identity == "index" and recipe.keeps_tokens and file.options.separator is None
    digest = (
        outline.digest if by_index else reading.recall("digest", path, lambda: reading.hashes(path, ids)[0])
    )
    origin = digest_of([*map(reading.digest, sidecars), digest])
    remarks = (CUT_BY_DEFAULT,) if outline.is_cut_by_default else ()
    if not recipe.keeps_tokens:
        copy = partial(_copy, job, file, data, recipe, lambda *asked: as_chunks(layout(), *asked))
        return _Making(origin, recipe, copy, remarks=remarks)

    def index(writer: ShardWriter) -> Array | None:
        pages = None if by_index else reading.hashes(path, ids)[1]
        index_in_place(data, layout(), writer, by_index=by_index)
        ids.raise_if_failed(path)
        return pages

    width = np.dtype(outline.dtype).itemsize
    payload = Payload(digest, size, width, outline.first_byte, in_place=True, hashed=not by_index)
    return _Making(origin, recipe, index, payload, remarks)


def _accept(
    file: ListedFile, key: str, folder: Location, shard: Shard, remarks: tuple[str, ...]
) -> IngestedFile:
    """A shard serves any config, so what one config asks of it is checked each time."""
    if file.settings.on_error == "fail":
        for bad in bad_records(folder, shard):
            raise bad_record_error(file.path, bad)
    check(file.declared, "rows", file.declared.rows, shard.records)
    shard = msgspec.structs.replace(shard, notes=shard.notes | dict.fromkeys(remarks, 1))
    return IngestedFile(file.source, file.input, file.path, file.parts, key, folder, shard)


def _check_file(job: Ingest, file: ListedFile, reading: Reading) -> tuple[str, ...]:
    """Check what is declared of it. Returns remarks."""
    declared = file.declared
    path = next(part for part in reading.stamps if part == declared.path)  # That one has its version pinned.
    declared, size = dataclasses.replace(declared, path=path), reading.stamps[path].size

    def is_pointer() -> bool:
        return consume(reading.copy(path), b"".join).startswith(_LFS_POINTER)

    def hash_of(algorithm: str) -> str:
        return reading.recall(
            algorithm, path, lambda: hash_file(declared, reading.source(path), algorithm, raise_if_stopped)
        )

    if len(_LFS_POINTER) <= size < _LONGEST_POINTER and reading.recall("pointer", path, is_pointer):
        raise PlanfeedError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    check(declared, "size_bytes", declared.size_bytes, size)
    is_checked = check_etag(declared, hash_of)
    check_hashes(declared, hash_of)
    return () if is_checked else ("etags_that_cannot_be_checked",)


def _copy(
    job: Ingest,
    file: ListedFile,
    data: DataFile,
    recipe: Recipe,
    read: Callable[[DataFile, Wanted], Iterator[Chunk]],
    writer: ShardWriter,
) -> None:
    def work(chunk: Chunk) -> tuple[Encoded | Projected, Sequence[int] | None]:
        records = chunk.decode()
        try:
            return _make(records, recipe, job.resources, file.settings), records.lines
        except TextTooLongError as error:
            raise PlanfeedError(f"{file.path}: {error}") from error

    def write(made: Encoded | Projected, lines: Sequence[int] | None) -> None:
        bad = [
            BadRecord(writer.records + place, lines[place] if lines else None, reason)
            for place, reason in sorted(made.faults.items())
        ]
        if bad and file.settings.on_error == "fail":
            raise bad_record_error(file.path, bad[0])
        writer.list_bad(bad)
        writer.notes.update(made.notes)
        if isinstance(made, Encoded):
            if recipe.tokenizer and job.resources.tokenizer and job.resources.tokenizer.unknown is not None:
                writer.notes["unknown_tokens"] += int((made.tokens == job.resources.tokenizer.unknown).sum())
            writer.add(made.lengths, made.tokens, made.is_target)
        else:
            for is_good, rows in made.blocks(data.room):
                writer.add_rows(is_good, rows)

    data.hold("a record's fields", 3 * (recipe.width or 0))
    data = dataclasses.replace(data, note=lambda name: writer.notes.update([name]))
    chunks = read(data, _WHOLE if recipe.preprocess else recipe.columns)
    for is_large, run in itertools.groupby(chunks, lambda chunk: chunk.size > data.room):
        if not is_large:
            for result in job.workers.map_chunks(work, run):
                write(*result)
            continue
        for chunk in run:  # One at a time, and only when there is memory for it.
            name = f"a record of some {chunk.size:,} bytes"
            data.hold(name, job.budget.WORK * chunk.size)
            write(*work(chunk))
            data.hold(name, 0)


def _make(records: Records, recipe: Recipe, resources: Resources, settings: Input) -> Encoded | Projected:
    left_out: list[int] = []
    if preprocess := resources.preprocess(settings):
        records, left_out = preprocess.apply(records, recipe.columns)
    made: Encoded | Projected
    if recipe.fields:
        made = project(records, recipe.fields)
    elif recipe.holds_examples:
        chat_tokenizer = resources.chat_tokenizer() if recipe.tokenizer else None
        made = encode_examples(
            records, recipe, chat_tokenizer, resources.template(settings) if recipe.messages else None
        )
    else:
        made = encode(records, recipe, resources.tokenizer)
    for place in left_out:  # They are empty, as bad records are, but are not bad.
        del made.faults[place]
    return dataclasses.replace(
        made, notes={**made.notes, "records_that_preprocess_leaves_out": len(left_out)}
    )


def bad_record_error(path: Location, bad: BadRecord) -> PlanfeedError:
    return PlanfeedError(f"{path}, {bad}. Mend it, or set `on_error: skip` to count and list bad records.")
