"""Finding a plan's records by a condition on their stored columns, for `locate --where`."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, choices
from planfeed.formats.plan.directory import Plan
from planfeed.formats.shards.column_types import ARROW_TYPES
from planfeed.formats.shards.shard import read_index
from planfeed.planner.config.condition import NUM_TOKENS, ConditionError, parse_condition
from planfeed.planner.selection.chunks import chunks_of
from planfeed.planner.selection.evaluate import check_types, passing


def check_stored(names: Iterable[str], stored: Collection[str]) -> None:
    """Refuse the name of a column that is not stored."""
    for name in names:
        if name not in stored:
            others = choices(name, stored) if stored else "No column is."
            raise PlanfeedError(
                f"The column {name!r} is not stored. {others} To store it, list it under the source's "
                "`columns:` and plan again, which keeps the order and tokenizes nothing."
            )


class RecordSearch:
    """A condition over some shards, whose inputs may differ in their columns.

    A column is null in an input that does not store it. An input whose types do not fit the condition has no
    record that passes. `notes` tells of both, and either is an error if it is true of every input.
    """

    def __init__(self, plan: Plan, text: str, shards: Iterable[int]) -> None:
        self._plan = plan
        self._condition = condition = parse_condition(text)
        self._unfit_inputs: set[tuple[str, int]] = set()
        self.notes: list[str] = []

        inputs = {(line.source, line.input): line.columns for line in map(plan.shard, shards)}
        check_stored(condition.columns, sorted({name for columns in inputs.values() for name in columns}))
        for name in condition.columns:
            sources = [source for (source, _), columns in inputs.items() if name not in columns]
            if sources:
                self.notes.append(
                    f"The column {name!r} counts as null in the inputs that do not store it, of these "
                    f"sources: {', '.join(dict.fromkeys(sources))}. "
                    "If the files have it, list it under `columns:` and plan again."
                )

        defaults = dict.fromkeys(condition.columns, pa.null()) | {NUM_TOKENS: pa.int64()}
        for (source, number), columns in inputs.items():
            types = {name: ARROW_TYPES[column.type] for name, column in columns.items()}
            try:
                check_types(condition, defaults | types)
            except ConditionError as error:
                self._unfit_inputs.add((source, number))
                self.notes.append(f"Input {number} of {source} was not searched: {error.args[-1]}")
                misfit = error
        # An input with none of the columns fits any condition, so it must not hide a mistake.
        with_columns = {key for key, columns in inputs.items() if columns.keys() & condition.columns}
        if self._unfit_inputs and self._unfit_inputs >= with_columns:
            raise misfit

    def passing(self, shard: int) -> Iterator[Array]:
        """The numbers of a shard's records that pass, in order, a chunk at a time."""
        plan = self._plan
        line = plan.shard(shard)
        if (line.source, line.input) in self._unfit_inputs:
            return
        absent = set(self._condition.columns) - line.columns.keys()
        offsets = read_index(*plan.described_shard(line)).offsets
        present = set(self._condition.names) - absent
        for chunk in chunks_of(plan.store_of(line), line.columns, offsets, present):
            count = chunk.end - chunk.start
            columns = chunk.columns | dict.fromkeys(absent, pa.nulls(count))
            yield chunk.start + np.flatnonzero(passing(self._condition, columns, count))
