"""A plan's list of exclusions.

It is int64 `[n, 4]`: a stage that leaves a record out, its shard, its number or WHOLE_FILE, and the `number`
of the `RecordedEntry` that matched it, or _NAMED_FILE. It is sorted by shard, then record, then stage.
"""

import bisect
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from planfeed.formats.common.arrays import Array

STAGE, SHARD, RECORD, ENTRY = range(4)
WHOLE_FILE = -1
# Stands for the number of an entry that names a data file. A config may have millions, so none is recorded.
_NAMED_FILE = -1
ENTRIES_KEY = "exclude_entries"  # in the settings of a stage that has a `RecordedEntry`


class RecordedEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry of `exclude` with `where` or `from`, and what it matched, as plan.json holds it."""

    number: int  # its index in the stage's `exclude`
    where: str | None = None
    column: str | None = None
    file: str | None = msgspec.field(default=None, name="from")
    digest: str | None = None  # of the `from` file
    listed: int = 0  # the file's distinct values, or its rows
    unmatched: int = 0  # how many of those match no record
    first_unmatched: int | None = None  # a line from 1, or a row from 0
    records: int = 0  # how many the entry matched
    skipped: list[str] = []  # the sources that have an input without the entry's columns

    def __str__(self) -> str:
        if self.where:
            return f"`{self.where}`"
        return f"`{self.column}` in {self.file}" if self.column else f"the table {self.file}"


def recorded_entries(settings: dict[str, Any], stage: int) -> dict[int, RecordedEntry]:
    """The recorded entries of one stage of a plan's settings, by number."""
    entries = msgspec.convert(settings["stages"][stage].get(ENTRIES_KEY, []), list[RecordedEntry])
    return {entry.number: entry for entry in entries}


def exclusions_of(stages: Array | int, shard: int, records: Array, entry: int = _NAMED_FILE) -> Array:
    """The exclusions of some records of one shard, unsorted."""
    return np.stack(np.broadcast_arrays(stages, shard, records, entry), axis=1, dtype=np.int64)


def joined_exclusions(parts: Iterable[Array]) -> Array:
    """Merge some lists into one that is sorted. If a stage has a record twice, the earlier one stays."""
    found = np.concatenate([np.zeros((0, 4), np.int64), *parts])
    found = found[np.lexsort((found[:, STAGE], found[:, RECORD], found[:, SHARD]))]
    is_new = np.ones(len(found), bool)
    is_new[1:] = (found[1:, :ENTRY] != found[:-1, :ENTRY]).any(axis=1)
    return np.asarray(found[is_new])


def of_shard(exclusions: Array, shard: int) -> Array:
    """The part of the list that concerns one shard."""
    shards = exclusions[:, SHARD]  # NumPy's own search would copy this column.
    return exclusions[bisect.bisect_left(shards, shard) : bisect.bisect_right(shards, shard)]
