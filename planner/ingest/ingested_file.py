"""A shard, as one of a plan's."""

from dataclasses import dataclass, replace

import msgspec

from planfeed.formats.readers.base import DEFAULT_RECORD_LENGTH
from planfeed.formats.shards.shard import Shard
from planfeed.formats.storage.locations import Location

CUT_BY_DEFAULT = f"files_cut_into_records_of_{DEFAULT_RECORD_LENGTH}_tokens"  # one of a shard's notes


@dataclass(frozen=True)
class IngestedFile:
    source: str
    input: int
    path: Location  # of its data file
    parts: list[Location]  # All that file's parts. The last holds the records.
    key: str
    folder: Location
    shard: Shard
    listing_version: int | None = None  # of the rules that chose the file, if it is a data set's

    def with_note(self, note: str) -> "IngestedFile":
        shard = msgspec.structs.replace(self.shard, notes=self.shard.notes | {note: 1})
        return replace(self, shard=shard)
