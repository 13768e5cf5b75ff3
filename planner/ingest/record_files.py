"""Ingest of files that hold records, and the one pass over a file that copies its records into a shard."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import msgspec

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers.base import WHOLE_RECORD, Chunk, DataFile, RecordFormat, Records, Wanted
from planfeed.formats.shards.shard import BadRecord, ShardWriter
from planfeed.formats.storage.locations import Location
from planfeed.planner.config.inputs import Input
from planfeed.planner.ingest.encoders.documents import Encoded, encode
from planfeed.planner.ingest.encoders.examples import encode_examples
from planfeed.planner.ingest.encoders.fields import Projected, project
from planfeed.planner.ingest.job import FileJob, ShardSpec
from planfeed.planner.ingest.memory_budget import Budget
from planfeed.planner.ingest.recipe import Recipe, make_recipe
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.shard_keys import EarlierShards
from planfeed.planner.ingest.versions import SECOND_TRY, raised_versions
from planfeed.planner.tokenizer.long_texts import TextTooLongError

_ALL_COLUMNS: Wanted = {WHOLE_RECORD: "value"}
_COPIES_OF_FIELDS = 3  # of one record's fields, in memory at once


def spec_of_record_file(job: FileJob, reader: RecordFormat, earlier: EarlierShards) -> ShardSpec:
    origin = digest_of([job.access.digest(part) for part in job.file.parts])
    try:
        columns = _column_names(job, reader, origin)
    except PlanfeedError:  # A corrected reader may refuse a file that has an earlier shard to keep.
        columns = earlier.columns.get(origin)
        if columns is None:
            raise
    recipe = make_recipe(job.file, columns, job.resources)
    ignored = recipe.ignored_columns(columns or [])
    notes = tuple(f"files_whose_column_{name}_is_ignored" for name in ignored)
    return ShardSpec(origin, recipe, partial(copy_records, job, recipe, reader.read), notes=notes)


def _column_names(job: FileJob, reader: RecordFormat, origin: str) -> list[str] | None:
    """The file's columns after `preprocess`, or None if it shows none. The store remembers the answer."""
    file = job.file
    preprocess = job.resources.preprocess(file.settings)
    # This reading reports no progress, but still calls `advance`, which is where Ctrl-C stops it.
    quiet = dataclasses.replace(job.data, advance=lambda _: job.data.advance(0))

    def find() -> list[str] | None:
        job.access.begin()
        return preprocess.columns(reader.read(quiet, _ALL_COLUMNS)) if preprocess else reader.columns(quiet)

    question = ["columns", origin, file.format, msgspec.to_builtins(file.options)]
    question += raised_versions(file.format).items()
    if preprocess:
        question += [preprocess.digest, *raised_versions("preprocess").items()]
    columns = job.store.recall(question, find)
    if columns is None:
        columns = job.store.recall([*question, SECOND_TRY], find)
    return columns


def copy_records(
    job: FileJob, recipe: Recipe, read: Callable[[DataFile, Wanted], Iterator[Chunk]], writer: ShardWriter
) -> None:
    """Read a file's chunks, encode them on the workers' threads, and write them to the shard in order."""

    def encode_chunk(chunk: Chunk) -> tuple[Encoded | Projected, Sequence[int] | None]:
        records = chunk.decode()
        try:
            return _encode_records(records, recipe, job.resources, job.file.settings), records.lines
        except TextTooLongError as error:
            raise PlanfeedError(f"{job.file.path}: {error}") from error

    job.data.hold("a record's fields", _COPIES_OF_FIELDS * (recipe.width or 0))
    data = dataclasses.replace(job.data, note=lambda name: writer.notes.update([name]))
    chunks = read(data, _ALL_COLUMNS if recipe.preprocess else recipe.columns)
    for is_large, group in itertools.groupby(chunks, lambda chunk: chunk.size > data.room):
        if not is_large:
            for result in job.workers.map_chunks(encode_chunk, group):
                _write_chunk(job, recipe, writer, *result)
            continue
        for chunk in group:  # One at a time, and only when there is memory for it.
            purpose = f"a record of some {chunk.size:,} bytes"
            data.hold(purpose, Budget.WORK * chunk.size)
            _write_chunk(job, recipe, writer, *encode_chunk(chunk))
            data.hold(purpose, 0)


def _encode_records(
    records: Records, recipe: Recipe, resources: Resources, settings: Input
) -> Encoded | Projected:
    left_out: list[int] = []
    if preprocess := resources.preprocess(settings):
        records, left_out = preprocess.apply(records, recipe.columns)
    encoded: Encoded | Projected
    if recipe.fields:
        encoded = project(records, recipe.fields)
    elif recipe.holds_examples:
        chat_tokenizer = resources.chat_tokenizer() if recipe.tokenizer else None
        encoded = encode_examples(
            records, recipe, chat_tokenizer, resources.template(settings) if recipe.messages else None
        )
    else:
        encoded = encode(records, recipe, resources.tokenizer)
    for position in left_out:  # These were encoded as bad records, to be empty, but are not reported.
        del encoded.faults[position]
    return dataclasses.replace(
        encoded, notes={**encoded.notes, "records_that_preprocess_leaves_out": len(left_out)}
    )


def _write_chunk(
    job: FileJob,
    recipe: Recipe,
    writer: ShardWriter,
    encoded: Encoded | Projected,
    lines: Sequence[int] | None,
) -> None:
    """Append encoded records to the shard. `lines` has their line numbers, if the format has lines."""
    bad = [
        BadRecord(writer.records + position, lines[position] if lines else None, reason)
        for position, reason in sorted(encoded.faults.items())
    ]
    if bad and job.file.settings.on_error == "fail":
        raise bad_record_error(job.file.path, bad[0])
    writer.list_bad(bad)
    writer.notes.update(encoded.notes)
    if isinstance(encoded, Encoded):
        tokenizer = job.resources.tokenizer
        if recipe.tokenizer and tokenizer and tokenizer.unknown is not None:
            writer.notes["unknown_tokens"] += int((encoded.tokens == tokenizer.unknown).sum())
        writer.add(encoded.lengths, encoded.tokens, encoded.is_target)
    else:
        for is_good, rows in encoded.blocks(job.data.room):
            writer.add_rows(is_good, rows)


def bad_record_error(path: Location, bad: BadRecord) -> PlanfeedError:
    return PlanfeedError(f"{path}, {bad}. Mend it, or set `on_error: skip` to count and list bad records.")
