"""The columns of a whole input: each must be in some file, and gets one type for all of them."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from planfeed.formats.errors import PlanfeedError, choices
from planfeed.formats.plan.ingest_notes import UNREADABLE_VALUES
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import TokenFormat
from planfeed.formats.shards.column_types import Example, ValueKind, common_type
from planfeed.formats.shards.shard import ColumnType
from planfeed.formats.storage.locations import Location
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import Config
from planfeed.planner.config.stored_columns import columns_to_store
from planfeed.planner.discovery.listing import inputs_of
from planfeed.planner.ingest.columns.writer import mixed_types_error
from planfeed.planner.ingest.ingested_file import IngestedFile, files_by_input


def with_typed_columns(config: Config, ingested_files: Sequence[IngestedFile]) -> list[IngestedFile]:
    """The files with their `columns`, which are those of their `found_columns` that the input has."""
    of_input = files_by_input(ingested_files)
    typed = []
    for source, number, key_path, settings in inputs_of(config):
        files = [_check_readable(file, settings) for file in of_input[source, number]]
        asked = columns_to_store(config, source, settings)
        has_records = any(file.shard.records for file in files)
        types = {}
        for name in asked.names:
            if any(file.found_columns[name].is_present for file in files):
                types[name] = _type_in_input(name, files)
            elif name in asked.required and has_records:
                raise _unknown_name_error(key_path, name, asked.required[name], files, settings)
            elif name in asked.required:
                types[name] = "null"
        for file in files:
            columns = {name: file.found_columns[name].stored_as(kind) for name, kind in types.items()}
            typed.append(dataclasses.replace(file, columns=columns) if columns else file)
    return typed


def _check_readable(file: IngestedFile, settings: Input) -> IngestedFile:
    """Refuse a value that cannot be read, or under `on_error: skip` note it."""
    most = 0
    for name, column in file.found_columns.items():
        if column.info.unreadable and settings.on_error == "fail":
            raise PlanfeedError(
                f"{column.attribute_file or file.path}, {column.info.first_unreadable}. So the column "
                f"{name!r} cannot be read there. Mend it, or set `on_error: skip` to take it as null."
            )
        already_counted = 0 if column.attribute_file else file.shard.notes.get("bad_records", 0)
        most = max(most, column.info.unreadable - already_counted)
    # A lock has the count for the columns that it was written with, which may be others.
    notes = {note: count for note, count in file.shard.notes.items() if note != UNREADABLE_VALUES}
    notes |= {UNREADABLE_VALUES: most} if most else {}
    return dataclasses.replace(file, shard=msgspec.structs.replace(file.shard, notes=notes))


def _type_in_input(name: str, files: Sequence[IngestedFile]) -> ColumnType:
    firsts: dict[ValueKind, tuple[Location, Example]] = {}
    declared: set[ValueKind] = set()  # the kinds in files that have types, unlike a CSV
    has_text = False
    for file in files:
        column = file.found_columns[name]
        has_text |= column.info.type == "text"
        for example in column.info.examples:
            firsts.setdefault(example.kind, (column.attribute_file or file.path, example))
            declared |= set() if column.info.is_untyped else {example.kind}
    kind = common_type(firsts)
    if kind in (None, "null") and has_text and declared <= {"text"}:
        return "text"  # A CSV's cells are stored as they are written, so `7` can stand beside `007`.
    if kind is None:
        raise mixed_types_error(name, list(firsts.values()))
    return kind


@contextmanager
def naming_stray_cells(files: Sequence[IngestedFile]) -> Iterator[None]:
    """To an error about an input's column, add the CSV cell that keeps it from being a column of numbers."""
    try:
        yield
    except PlanfeedError as error:
        for name in filter(str(error).__contains__, files[0].found_columns):
            examples = [
                (column.attribute_file or file.path, example)
                for file in files
                if (column := file.found_columns[name]).info.is_untyped
                for example in column.info.examples
            ]
            texts = [(path, example) for path, example in examples if example.kind == "text"]
            if texts and any(re.search(r"\d", example.value) for _, example in examples):
                path, example = texts[0]
                raise PlanfeedError(
                    f"{error}\nThe column {name!r} is text, since {path}, record {example.record} has "
                    f"{example.value}. A number is written like -1234.5, and a missing one as an empty cell."
                ) from error
        raise


def _unknown_name_error(
    key_path: str, name: str, key: str, files: Sequence[IngestedFile], settings: Input
) -> PlanfeedError:
    names = dict.fromkeys(each for file in files for each in file.found_columns[name].info.other_names or [])
    remedy = choices(name, names)
    if not settings.attributes and isinstance(FORMATS[files[0].shard.recipe["format"]], TokenFormat):
        remedy = "Files of bare tokens get their columns from `attributes`."
    elif settings.preprocess:
        remedy += " A column is the file's own, from before `preprocess`."
    return PlanfeedError(f"{key_path}: no file has the column {name!r}, which `{key}` names. {remedy}")
