"""Ingest of files that hold records, and the one pass over a file that copies its records into a shard."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import islice
from typing import Any, Protocol, cast

from planfeed.formats.errors import PlanfeedError, RecordError
from planfeed.formats.plan.ingest_notes import TEMPLATE_UNUSED
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import WHOLE_RECORD, Chunk, DataFile, RecordFormat, Records, Wanted
from planfeed.formats.readers.columnar.arrow_columns import plain_values
from planfeed.formats.shards.shard import BadRecord, ShardWriter
from planfeed.formats.storage.locations import Location
from planfeed.planner.config.inputs import Input
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.columns.of_file import FileColumns, split_off_stored
from planfeed.planner.ingest.columns.unused import notes_on_columns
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
from planfeed.planner.tokenizer.fast import FileEncoder
from planfeed.planner.tokenizer.long_texts import TextTooLongError

ALL_COLUMNS: Wanted = {WHOLE_RECORD: "value"}
_FORM_SAMPLE = 100  # records, in which a column's form is looked for
_COPIES_OF_FIELDS = 3  # of one record's fields, in memory at once


class Look(Protocol):
    """Gives what `sample` finds at the start of a file, or recalls it. `more` has what else decides that."""

    def __call__(self, sample: Callable[[DataFile], list[str] | None], *more: object) -> list[str] | None: ...


def spec_of_record_file(
    job: FileJob, reader: RecordFormat, stored: FileColumns, earlier: EarlierShards
) -> ShardSpec:
    origin = stored.origin
    look = partial(job.recall_names, origin)
    try:
        columns = column_names(job.file, job.resources, look)
    except PlanfeedError:  # A corrected reader may refuse a file that has an earlier shard to keep.
        columns = earlier.columns.get(origin)
        if columns is None:
            raise
    recipe, notes = recipe_and_notes(job.file, columns, job.resources, look)
    return ShardSpec(origin, recipe, partial(copy_records, job, recipe, reader.read, stored), notes=notes)


def recipe_and_notes(
    file: ListedFile, columns: Sequence[str] | None, resources: Resources, look: Look
) -> tuple[Recipe, tuple[str, ...]]:
    """The recipe of a file with these columns, and notes on what it leaves unused."""
    recipe = make_recipe(file, columns, resources, cache(partial(_form_of, file, resources, look)))
    notes = notes_on_columns(columns or [], recipe, file.columns)
    if file.settings.chat_template and (recipe.prompt or recipe.chosen) and not recipe.template:
        notes.append(TEMPLATE_UNUSED)
    return recipe, tuple(notes)


def column_names(file: ListedFile, resources: Resources, look: Look) -> list[str] | None:
    """The file's columns after `preprocess`, or None if it shows none."""
    reader = _reader_of(file)
    preprocess = resources.preprocess(file.settings)
    if not preprocess:
        return look(reader.columns)
    return look(
        lambda data: preprocess.columns(reader.read(data, ALL_COLUMNS)),
        preprocess.digest,
        *raised_versions("preprocess").items(),
    )


def _reader_of(file: ListedFile) -> RecordFormat:
    reader = FORMATS[file.format]
    assert isinstance(reader, RecordFormat)
    return reader


def _form_of(file: ListedFile, resources: Resources, look: Look, column: str) -> Form:
    """What a column holds in most of the file's first records."""
    reader = _reader_of(file)
    preprocess = resources.preprocess(file.settings)
    wanted: Wanted = {column: "text"}

    def values(data: DataFile) -> Iterator[Any]:
        for chunk in reader.read(data, ALL_COLUMNS if preprocess else wanted):
            records = preprocess.apply(chunk.decode(), wanted)[0] if preprocess else chunk.decode()
            found = plain_values(records.columns[column], column, {})
            yield from (value for position, value in enumerate(found) if position not in records.faults)

    def sample(data: DataFile) -> list[str]:
        forms = Counter(_form(value) for value in islice(values(data), _FORM_SAMPLE) if value)
        return [max(forms, key=forms.__getitem__, default="other")]

    found = look(sample, "form", column, preprocess and preprocess.digest)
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
    tokenizer = job.resources.tokenizer
    fast = FileEncoder(tokenizer.fast) if tokenizer and tokenizer.fast else None

    def encode_chunk(chunk: Chunk) -> tuple[Encoded | Projected, Records]:
        records, stored_values = split_off_stored(chunk.decode())
        try:
            return encode_records(records, recipe, job.resources, job.file.settings, fast), stored_values
        except TextTooLongError as error:
            raise PlanfeedError(f"{job.file.path}: {error}") from error

    job.data.hold("a record's fields", _COPIES_OF_FIELDS * (recipe.width or 0))
    data = dataclasses.replace(job.data, note=lambda name: writer.notes.update([name]))
    wanted = ALL_COLUMNS if recipe.preprocess else recipe.columns
    with ExitStack() as drafts:
        also_wanted = drafts.enter_context(stored.storing()) if stored else {}
        for encoded, stored_values in job.map_chunks(encode_chunk, read(data, {**wanted, **also_wanted})):
            _write_chunk(job, writer, encoded, stored_values.lines)
            if stored:
                stored.add(stored_values)
            del encoded, stored_values  # A large record's memory is released before the next is read.
        if fast:
            fast.check_trust()


def encode_records(
    records: Records, recipe: Recipe, resources: Resources, settings: Input, fast: FileEncoder | None = None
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
        encoded = encode(records, recipe, resources, fast)
    for position in left_out:  # These were encoded as bad records, to be empty, but are not reported.
        del encoded.faults[position]
    notes = {**encoded.notes, "records_that_preprocess_leaves_out": len(left_out)}
    unknown = resources.tokenizer.unknown if resources.tokenizer and recipe.tokenizer else None
    if isinstance(encoded, Encoded) and unknown is not None:
        notes["unknown_tokens"] = int((encoded.tokens == unknown).sum())
    return dataclasses.replace(encoded, notes=notes)


def _write_chunk(
    job: FileJob, writer: ShardWriter, encoded: Encoded | Projected, lines: Sequence[int] | None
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
        writer.add(encoded.lengths, encoded.tokens, encoded.is_target, encoded.sequence_starts)
    else:
        for is_good, rows in encoded.blocks(job.data.room):
            writer.add_rows(is_good, rows)


def bad_record_error(path: Location, bad: BadRecord) -> PlanfeedError:
    return PlanfeedError(f"{path}, {bad}. Mend it, or set `on_error: skip` to count and list bad records.")
