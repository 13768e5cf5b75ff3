"""Ingest of files that hold records, and the one pass over a file that copies its records into a shard."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import islice
from typing import Any, cast

from planfeed.formats.errors import PlanfeedError, RecordError
from planfeed.formats.plan.ingest_notes import TEMPLATE_UNUSED
from planfeed.formats.readers.base import WHOLE_RECORD, Chunk, DataFile, RecordFormat, Records, Wanted
from planfeed.formats.readers.columnar.arrow_columns import plain_values
from planfeed.formats.shards.shard import BadRecord, ShardWriter
from planfeed.formats.storage.locations import Location
from planfeed.planner.config.inputs import Input
from planfeed.planner.ingest.columns.of_file import FileColumns, sampled_names, split_off_stored
from planfeed.planner.ingest.encoders.documents import Encoded, encode
from planfeed.planner.ingest.encoders.examples import encode_examples
from planfeed.planner.ingest.encoders.fields import Projected, project
from planfeed.planner.ingest.encoders.messages import messages_in
from planfeed.planner.ingest.encoders.pairs import encode_pairs
from planfeed.planner.ingest.job import FileJob, ShardSpec
from planfeed.planner.ingest.recipe import Recipe, make_recipe
from planfeed.planner.ingest.recognition import Form
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.shard_keys import EarlierShards
from planfeed.planner.ingest.versions import raised_versions
from planfeed.planner.tokenizer.long_texts import TextTooLongError

_ALL_COLUMNS: Wanted = {WHOLE_RECORD: "value"}
_FORM_SAMPLE = 100  # records, in which a column's form is looked for
_COPIES_OF_FIELDS = 3  # of one record's fields, in memory at once


def spec_of_record_file(
    job: FileJob, reader: RecordFormat, stored: FileColumns, earlier: EarlierShards
) -> ShardSpec:
    origin = stored.origin
    try:
        columns = _column_names(job, reader, origin)
    except PlanfeedError:  # A corrected reader may refuse a file that has an earlier shard to keep.
        columns = earlier.columns.get(origin)
        if columns is None:
            raise
    recipe = make_recipe(job.file, columns, job.resources, cache(partial(_form_of, job, reader, origin)))
    ignored = recipe.ignored_columns(columns or [])
    notes = tuple(f"files_whose_column_{name}_is_ignored" for name in ignored)
    if job.file.settings.chat_template and (recipe.prompt or recipe.chosen) and not recipe.template:
        notes += (TEMPLATE_UNUSED,)
    return ShardSpec(origin, recipe, partial(copy_records, job, recipe, reader.read, stored), notes=notes)


def _column_names(job: FileJob, reader: RecordFormat, origin: str) -> list[str] | None:
    """The file's columns after `preprocess`, or None if it shows none. The store remembers the answer."""
    preprocess = job.resources.preprocess(job.file.settings)
    if not preprocess:
        return sampled_names(job, origin)
    return job.recall_names(
        origin,
        lambda data: preprocess.columns(reader.read(data, _ALL_COLUMNS)),
        preprocess.digest,
        *raised_versions("preprocess").items(),
    )


def _form_of(job: FileJob, reader: RecordFormat, origin: str, column: str) -> Form:
    """What a column holds in most of the file's first records. The store remembers the answer."""
    preprocess = job.resources.preprocess(job.file.settings)
    wanted: Wanted = {column: "text"}

    def values(data: DataFile) -> Iterator[Any]:
        for chunk in reader.read(data, _ALL_COLUMNS if preprocess else wanted):
            records = preprocess.apply(chunk.decode(), wanted)[0] if preprocess else chunk.decode()
            found = plain_values(records.columns[column], column, {})
            yield from (value for position, value in enumerate(found) if position not in records.faults)

    def sample(data: DataFile) -> list[str]:
        forms = Counter(_form(value) for value in islice(values(data), _FORM_SAMPLE) if value)
        return [max(forms, key=forms.__getitem__, default="other")]

    found = job.recall_names(origin, sample, "form", column, preprocess and preprocess.digest)
    assert found
    return cast(Form, found[0])


def _form(value: Any) -> Form:
    with suppress(RecordError):
        if messages_in(value) is not None:
            return "json" if isinstance(value, str) else "messages"
    return "other"


def copy_records(
    job: FileJob,
    recipe: Recipe,
    read: Callable[[DataFile, Wanted], Iterator[Chunk]],
    stored: FileColumns | None,
    writer: ShardWriter,
) -> None:
    """Read a file's chunks, encode them on the workers' threads, and write them to the shard in order.

    Those of the `stored` columns that the store lacks are taken from the same reading.
    """

    def encode_chunk(chunk: Chunk) -> tuple[Encoded | Projected, Records]:
        records, stored_values = split_off_stored(chunk.decode())
        try:
            return _encode_records(records, recipe, job.resources, job.file.settings), stored_values
        except TextTooLongError as error:
            raise PlanfeedError(f"{job.file.path}: {error}") from error

    job.data.hold("a record's fields", _COPIES_OF_FIELDS * (recipe.width or 0))
    data = dataclasses.replace(job.data, note=lambda name: writer.notes.update([name]))
    wanted = _ALL_COLUMNS if recipe.preprocess else recipe.columns
    with ExitStack() as drafts:
        also_wanted = drafts.enter_context(stored.storing()) if stored else {}
        for encoded, stored_values in job.map_chunks(encode_chunk, read(data, {**wanted, **also_wanted})):
            _write_chunk(job, recipe, writer, encoded, stored_values.lines)
            if stored:
                stored.add(stored_values)
            del encoded, stored_values  # A large record's memory is released before the next is read.


def _encode_records(
    records: Records, recipe: Recipe, resources: Resources, settings: Input
) -> Encoded | Projected:
    left_out: list[int] = []
    if preprocess := resources.preprocess(settings):
        records, left_out = preprocess.apply(records, recipe.columns)
    encoded: Encoded | Projected
    if recipe.fields:
        encoded = project(records, recipe.fields)
    elif recipe.chosen:
        template = resources.template(settings) if recipe.template else None
        encoded = encode_pairs(records, recipe, resources.chat_tokenizer(), template)
    elif recipe.holds_examples:
        chat_tokenizer = resources.chat_tokenizer() if recipe.tokenizer else None
        encoded = encode_examples(
            records, recipe, chat_tokenizer, resources.template(settings) if recipe.messages else None
        )
    else:
        encoded = encode(records, recipe, resources)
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
        writer.add(encoded.lengths, encoded.tokens, encoded.is_target, encoded.sequence_starts)
    else:
        for is_good, rows in encoded.blocks(job.data.room):
            writer.add_rows(is_good, rows)


def bad_record_error(path: Location, bad: BadRecord) -> PlanfeedError:
    return PlanfeedError(f"{path}, {bad}. Mend it, or set `on_error: skip` to count and list bad records.")
