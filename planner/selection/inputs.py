"""What `where`, `upsample`, `holdout_by` and `split_by` make of each record of an input."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.shards.columns import ColumnChunk
from planfeed.formats.shards.shard import StoredColumn
from planfeed.formats.shards.store import Store
from planfeed.planner.config.condition import parse_condition
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import Config, InputKey
from planfeed.planner.config.schema import exact
from planfeed.planner.discovery.listing import inputs_of
from planfeed.planner.selection.chunks import check_condition, chunks_of, passing_in_chunk
from planfeed.planner.selection.value_hash import hash_values

_NO_HASHES = np.zeros(0, np.int64)

Value = str | int | bool | None  # of the column that `split_by` names


def member_name(source: str, value: Value) -> str:
    """The name of the source that `split_by` makes for a value.

    >>> [member_name("web", value) for value in ("en", "a/b", 7, True, None)]
    ['web/en', 'web/a%2Fb', 'web/7', 'web/true', 'web/null']
    """
    text = value if isinstance(value, str) else json.dumps(value)
    return f"{source}/{text.replace('/', '%2F')}"


class Labels(NamedTuple):
    """What the columns say of a file's records `start:end`."""

    start: int
    end: int
    # Each record's class, as an int32. It is `~k` if the first `where` that the record fails is number k.
    classes: Array
    value_hashes: Array  # of the `holdout_by` column. It is empty if there is none.


@dataclass(frozen=True)
class InputSelection:
    """Divides an input's records into classes. An epoch draws each class as if it were an input.

    There is a class for each condition of `upsample`, and a last one for the records that pass none.
    Under `split_by` each member has such classes, and one more at the end holds the records of no member.
    """

    source: str
    key_path: str
    options: Input
    where: dict[str, str]  # the conditions of the source and of the input, by their keys' paths
    split_by: str | None
    members: Mapping[str, int]  # the number of each, by its name

    @property
    def upsample(self) -> dict[str, float]:
        return self.options.upsample or {}

    @property
    def repeats(self) -> list[Fraction]:
        """The `repeat` of each class."""
        repeats = [exact(self.options.repeat or 1) * exact(factor) for factor in [*self.upsample.values(), 1]]
        return [*repeats * len(self.members), Fraction(1)] if self.split_by else repeats

    @property
    def classes_per_member(self) -> int:
        return len(self.upsample) + 1

    @property
    def sources_of_classes(self) -> list[str]:
        """The source or group that each class belongs to."""
        names = [name for name in self.members or [self.source] for _ in range(self.classes_per_member)]
        return [*names, self.source] if self.split_by else names

    def check(self, columns: Mapping[str, StoredColumn]) -> None:
        """Refuse a condition that does not fit the types of the input's columns."""
        for key_path, text in self._conditions():
            check_condition(text, key_path, columns)

    def labels(
        self, store: Store, columns: Mapping[str, StoredColumn], offsets: Array, records: range | None = None
    ) -> Iterator[Labels]:
        """The labels of one file's records, or of some `records`, a chunk at a time."""
        holdout_by = self.options.holdout_by
        for chunk in chunks_of(store, columns, offsets, self._columns_read(), records):
            hashes = hash_values(chunk.columns[holdout_by]) if holdout_by else _NO_HASHES
            classes = self._classes(chunk)
            if self.split_by:
                in_member, encoded = _encode(chunk, self.split_by, classes, offsets)
                numbers = [
                    self.members[member_name(self.source, value)] for value in encoded.dictionary.to_pylist()
                ]
                classes[in_member] += (
                    np.array(numbers, np.int32)[encoded.indices.to_numpy()] * self.classes_per_member
                )
            yield Labels(chunk.start, chunk.end, classes, hashes)

    def split_values(
        self, store: Store, columns: Mapping[str, StoredColumn], offsets: Array
    ) -> Iterator[list[Value]]:
        """For each chunk of a file, the distinct values of `split_by` that make a member."""
        assert self.split_by
        for chunk in chunks_of(store, columns, offsets, self._columns_read()):
            yield _encode(chunk, self.split_by, self._classes(chunk), offsets)[1].dictionary.to_pylist()

    def _columns_read(self) -> list[str]:
        names = [name for _, text in self._conditions() for name in parse_condition(text).names]
        return [*names, *filter(None, [self.options.holdout_by, self.split_by])]

    def _conditions(self) -> list[tuple[str, str]]:
        """The conditions of `where` and then of `upsample`, as (key path, text)."""
        return [*self.where.items(), *((f"{self.key_path}.upsample", text) for text in self.upsample)]

    def _classes(self, chunk: ColumnChunk) -> Array:
        classes = np.full(chunk.end - chunk.start, len(self.upsample), np.int32)
        # The first condition that applies decides, so it is written last.
        for number, (key_path, text) in reversed(list(enumerate(self._conditions()))):
            passes = passing_in_chunk(text, key_path, chunk)
            is_where = number < len(self.where)
            applies = ~passes if is_where else passes
            label = ~number if is_where else number - len(self.where)
            classes += applies * (label - classes)  # Assigning through a random mask takes ten times as long.
        return classes


def _encode(
    chunk: ColumnChunk, column: str, classes: Array, offsets: Array
) -> tuple[Array, pa.DictionaryArray]:
    """The records that have tokens and pass `where`, and their values in a column, dictionary-encoded."""
    records = np.flatnonzero((classes >= 0) & (np.diff(offsets[chunk.start : chunk.end + 1]) > 0))
    return records, chunk.columns[column].take(records).dictionary_encode(null_encoding="encode")


def selections_of(config: Config, members: Mapping[str, Sequence[str]]) -> dict[InputKey, InputSelection]:
    """`members` has the names that split.py found, for each source with `split_by`."""
    numbers = {source: {name: at for at, name in enumerate(names)} for source, names in members.items()}
    selections = {}
    for source, number, key_path, options in inputs_of(config):
        shared = config.sources[source].where
        input_path = f"sources.{source}.inputs[{number}]" if shared else key_path
        keys = {f"sources.{source}.where": shared, f"{input_path}.where": options.where}
        where = {path: text for path, text in keys.items() if text}
        selections[source, number] = InputSelection(
            source, key_path, options, where, config.sources[source].split_by, numbers.get(source, {})
        )
    return selections
