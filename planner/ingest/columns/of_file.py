"""The columns of one file: their keys, and the reading that stores those which the store lacks."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
import pyarrow as pa

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import ABSENT, STORED, Column, RecordFormat, Records, Wanted
from planfeed.formats.shards.columns import FORMAT_VERSION, read_column_info
from planfeed.formats.shards.store import COLUMN_FILE, column_name
from planfeed.planner.ingest.columns.writer import ColumnWriter
from planfeed.planner.ingest.ingested_file import FoundColumn
from planfeed.planner.ingest.job import FileJob
from planfeed.planner.ingest.versions import raised_versions

# Dolma and Marin keep a record's attributes under this key. In an attribute file it may be left out of a
# column's name, or added to it.
ATTRIBUTES = "attributes."
_MOST_NAMES = 200  # of a file's other columns, which are kept for a message


class FileColumns:
    """Some columns of one file. The pass that makes its shard stores them, or else `find` does."""

    def __init__(
        self, job: FileJob, origin: str, names: Sequence[str], *, holds_attributes: bool = False
    ) -> None:
        self.origin = origin
        self._names = names
        self._job = job
        self._reader = FORMATS[job.file.format]
        self._holds_attributes = holds_attributes
        self._writers: dict[str, ColumnWriter] = {}
        if self._names:
            job.store.use([column_name(self._key(name)) for name in self._names])

    def find(self, records: int = 0) -> dict[str, FoundColumn]:
        """The columns, after storing any that are missing. `records` is needed for a file of bare tokens."""
        job = self._job
        with self.storing() as wanted:
            if wanted and isinstance(self._reader, RecordFormat):
                for chunk in job.map_chunks(lambda each: each.decode(), self._reader.read(job.data, wanted)):
                    self.add(chunk)
            elif wanted:
                self.add(Records(records, {}))
        keys = {name: self._key(name) for name in self._names}
        return {
            name: FoundColumn(key, read_column_info(job.store.column_folder(key)))
            for name, key in keys.items()
        }

    @contextmanager
    def storing(self) -> Iterator[Wanted]:
        """Yield what to ask of the reader for the missing columns, and publish them on a clean exit."""
        job = self._job
        is_untyped = isinstance(self._reader, RecordFormat) and self._reader.is_untyped
        with ExitStack() as drafts:
            self._writers = {}
            for name in self._names:
                folder = job.store.column_folder(self._key(name))
                if not (folder / COLUMN_FILE).is_file():
                    job.access.begin()
                    draft = drafts.enter_context(job.store.publishing(folder, COLUMN_FILE))
                    self._writers[name] = ColumnWriter(draft, job.file.path, name, is_untyped=is_untyped)
            yield {STORED + path: "scalar" for name in self._writers for path in self._paths(name)}
            for writer in self._writers.values():
                writer.finish(lambda: (sampled_names(job, self.origin) or [])[:_MOST_NAMES])
            if self._writers:
                job.access.check_unchanged()

    def add(self, records: Records) -> None:
        """Store the columns of the file's next records."""
        for name, writer in self._writers.items():
            paths = [STORED + path for path in self._paths(name)]
            found = [records.columns[path] for path in paths if path in records.columns]
            if found and self._holds_attributes:
                found = [_attribute_values(found)]
            writer.add(found[0] if found else None, records.count)

    def _paths(self, name: str) -> list[str]:
        if not self._holds_attributes:
            return [name]
        return [name, name.removeprefix(ATTRIBUTES) if name.startswith(ATTRIBUTES) else ATTRIBUTES + name]

    def _key(self, name: str) -> str:
        file = self._job.file
        reader = [file.format, msgspec.to_builtins(file.options), raised_versions(file.format, "columns")]
        return digest_of("column", FORMAT_VERSION, self.origin, reader, self._paths(name))


def sampled_names(job: FileJob, origin: str) -> list[str] | None:
    """The names of the columns near the start of a file, or None if it shows none."""
    reader = FORMATS[job.file.format]
    return job.recall_names(origin, reader.columns) if isinstance(reader, RecordFormat) else None


def split_off_stored(records: Records) -> tuple[Records, Records]:
    """The records with the columns that tokens or fields are made of, and with those to be stored."""
    stored = {name: column for name, column in records.columns.items() if name.startswith(STORED)}
    others = {name: column for name, column in records.columns.items() if name not in stored}
    return dataclasses.replace(records, columns=others), dataclasses.replace(records, columns=stored)


def _attribute_values(found: list[Column]) -> Column:
    """Each record's value at the first path that it has. A Dolma attribute of one span gives its score."""
    values = found[0]
    if isinstance(values, list):
        values = [second if first is ABSENT else first for first, second in zip(*found, strict=True)]
    elif pa.types.is_nested(values.type):
        values = values.to_pylist()
    else:
        return values
    return [_score_of(value) if type(value) is list else value for value in values]


def _score_of(value: Any) -> Any:
    """Dolma writes an attribute as a list of spans, each `[start, end, score]`."""
    match value:
        case []:
            return None
        case [[int() | float(), int() | float(), score]]:
            return score
    return value
