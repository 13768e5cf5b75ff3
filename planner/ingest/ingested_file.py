"""The result of ingest for one data file: its shard, and which input it belongs to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from planfeed.formats.plan.column_notes import UNUSED
from planfeed.formats.readers.base import DEFAULT_RECORD_LENGTH
from planfeed.formats.shards.columns import ColumnInfo
from planfeed.formats.shards.shard import ColumnType, Shard, StoredColumn
from planfeed.formats.storage.locations import Location
from planfeed.planner.config.run import InputKey

CUT_BY_DEFAULT = f"files_cut_into_records_of_{DEFAULT_RECORD_LENGTH}_tokens"  # one of a shard's notes


@dataclass(frozen=True)
class FoundColumn:
    """What the store holds of a column that was looked for in a file."""

    key: str
    info: ColumnInfo
    attribute_file: Location | None = None  # if the column is from one

    @property
    def is_present(self) -> bool:
        return self.info.other_names is None

    def stored_as(self, kind: ColumnType) -> StoredColumn:
        return StoredColumn(self.key, self.info.digest, kind)


@dataclass(frozen=True)
class IngestedFile:
    source: str
    input: int  # its number in the source
    path: Location  # of its data file
    parts: list[Location]  # All parts of the data file. The last holds the records.
    key: str  # of its shard
    folder: Location  # of its shard
    shard: Shard
    listing_version: int | None = None  # of the rules that chose the file, if it is a data set's
    columns: Mapping[str, StoredColumn] = field(default_factory=dict)  # All files of an input have the same.
    # Every column that was looked for, as a lock records it. `with_typed_columns` makes `columns` of these.
    found_columns: Mapping[str, FoundColumn] = field(default_factory=dict)

    def with_notes(self, notes: Mapping[str, int]) -> "IngestedFile":
        shard = msgspec.structs.replace(self.shard, notes={**self.shard.notes, **notes})
        return replace(self, shard=shard)


def files_by_input(files: Sequence[IngestedFile]) -> dict[InputKey, list[IngestedFile]]:
    found = defaultdict(list)
    for file in files:
        found[file.source, file.input].append(file)
    return found


def with_unused_columns_noted_once(files: Sequence[IngestedFile]) -> Iterator[IngestedFile]:
    """Only an input's first file with an unused column keeps the note, so that a lock stays small."""
    noted = defaultdict[InputKey, set[str]](set)
    for file in files:
        earlier = noted[file.source, file.input]
        notes = {note: count for note, count in file.shard.notes.items() if note not in earlier}
        earlier.update(note for note in notes if note.startswith(UNUSED))
        yield replace(file, shard=msgspec.structs.replace(file.shard, notes=notes))


def data_folder_of(files: Sequence[IngestedFile]) -> Location:
    """The deepest folder that holds all local files, or if there are none, all files of the first bucket."""
    folders = {part.parent for file in files for part in file.parts}
    root = min(folder.parts[0] for folder in folders)  # "/" sorts before any URL's scheme.
    under_root = [folder for folder in folders if folder.parts[0] == root]
    candidates = [under_root[0], *under_root[0].parents]
    return next(
        top for top in candidates if all(folder.parts[: len(top.parts)] == top.parts for folder in under_root)
    )
