"""What `where`, `upsample` and `holdout_by` make of each record of an input. The catalog acts on it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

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


class Labels(NamedTuple):
    """What the columns say of a file's records `start:end`."""

    start: int
    end: int
    # Each record's class, as an int32. It is `~k` if the first `where` that the record fails is number k.
    classes: Array
    value_hashes: Array  # of the `holdout_by` column. It is empty if there is none.


@dataclass(frozen=True)
class InputSelection:
    """An input's records are divided into classes, and each class is an input of its own in an epoch.

    There is a class for each condition of `upsample`, and a last one for the records that pass none.
    """

    key_path: str
    options: Input
    where: dict[str, str]  # the conditions of the source and of the input, by their keys' paths

    @property
    def upsample(self) -> dict[str, float]:
        return self.options.upsample or {}

    @property
    def repeats(self) -> list[Fraction]:
        """The `repeat` of each class."""
        return [exact(self.options.repeat or 1) * exact(factor) for factor in [*self.upsample.values(), 1]]

    def check(self, columns: Mapping[str, StoredColumn]) -> None:
        """Refuse a condition that does not fit the types of the input's columns."""
        for key_path, text in self._conditions():
            check_condition(text, key_path, columns)

    def labels(
        self, store: Store, columns: Mapping[str, StoredColumn], offsets: Array, records: range | None = None
    ) -> Iterator[Labels]:
        """The labels of one file's records, or of some `records`, a chunk at a time."""
        holdout_by = self.options.holdout_by
        names = [name for _, text in self._conditions() for name in parse_condition(text).names]
        for chunk in chunks_of(
            store, columns, offsets, [*names, holdout_by] if holdout_by else names, records
        ):
            hashes = hash_values(chunk.columns[holdout_by]) if holdout_by else _NO_HASHES
            yield Labels(chunk.start, chunk.end, self._classes(chunk), hashes)

    def _conditions(self) -> list[tuple[str, str]]:
        """Each condition, after its key's path."""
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


def selections_of(config: Config) -> dict[InputKey, InputSelection]:
    selections = {}
    for source, number, key_path, options in inputs_of(config):
        shared = config.sources[source].where
        own_path = f"sources.{source}.inputs[{number}]" if shared else key_path
        keys = {f"sources.{source}.where": shared, f"{own_path}.where": options.where}
        where = {path: text for path, text in keys.items() if text}
        selections[source, number] = InputSelection(key_path, options, where)
    return selections
