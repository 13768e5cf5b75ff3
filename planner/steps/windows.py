"""One window of a source: its records are drawn (order.py), filtered for the stage, and packed (packing/).

A window depends only on the `Cursor` before it, and on the stage's row shape and filter. So it can be made
again, which source_stream.py relies on.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import key_of
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.stage_filter import NO_FILTER, epoch_size
from planfeed.planner.config.run import Config, WindowShuffle
from planfeed.planner.drop_reasons import (
    DROP_RULES,
    EXCLUDE,
    NOT_DRAWN,
    RECORDS,
    TOO_LONG,
    TRUNCATED,
    WHERE,
    no_drops,
)
from planfeed.planner.slices import SLICE, Rows, RowShape, join, lengths
from planfeed.planner.steps.order import Drawn, EpochOrder, draw, shuffle_code
from planfeed.planner.steps.packing.pack import RowShuffle, pack
from planfeed.planner.steps.packing.sequences import count_responses, slices_of_records
from planfeed.planner.steps.packing.too_long import count_truncated

# If an epoch draws only a sample of the records, it may by chance draw only ones that are dropped.
_MOST_EMPTY_SAMPLES = 200


@dataclass(frozen=True)
class Cursor:
    """Where a stream stands between two windows: all that is needed to make the next."""

    rows: int  # made so far
    epoch: int
    windows: int  # packed in this epoch
    position: int  # the next slot in this epoch's order
    visited_tokens: int  # of the records before that slot, even those that `repeat` or `choose` passed over
    # Slices that are drawn and in no row yet: the unfinished last row of `concat`, or what `reshape` took out
    # of unused rows. They lead the next window.
    carried: Array
    repack: bool  # whether those slices are the whole next window
    drops: Array  # since the start of the run
    # Under `split_turns`, the starts and the ends of responses that `too_long` has cut off since then.
    lost_responses: Array
    too_long: Array  # the slices that its window dropped for their length, in any of its packings
    before: "Cursor | None" = None  # the cursor before its window, if this stage's `where` filtered it

    @classmethod
    def first(cls) -> Self:
        return cls(
            rows=0,
            epoch=0,
            windows=0,
            position=0,
            visited_tokens=0,
            carried=np.zeros(0, SLICE),
            repack=False,
            drops=no_drops(),
            lost_responses=np.zeros(2, np.int64),
            too_long=np.zeros(0, SLICE),
        )


def window_records(config: Config, name: str) -> int:
    """The records in one of a source's windows.

    Rows are shuffled within a window, so it must not outgrow the shuffle's window, which keeps reads local.
    """
    shuffle = config.sources[name].shuffle
    return (
        min(config.pack_window, shuffle.window) if isinstance(shuffle, WindowShuffle) else config.pack_window
    )


def rows_ever_grow(config: Config) -> bool:
    """Whether `seq_len` ever grows. Only then do cursors keep the records that were dropped for length."""
    return any(before.seq_len < stage.seq_len for before, stage in itertools.pairwise(config.stages))


class WindowMaker:
    """Makes the windows of one source, by the `shape` and `filter` that are set for the stage."""

    def __init__(self, config: Config, name: str, catalog: Catalog) -> None:
        self.shape = RowShape(0, "", 1)
        self.filter = NO_FILTER
        self._name = name
        self._source = catalog.sources[name]
        self._catalog = catalog
        self._shuffle = shuffle_code(config.sources[name].shuffle)
        self._window_records = window_records(config, name)
        self._keeps_too_long = rows_ever_grow(config)
        self._uses_version_2 = 2 in (config.order_version, *(stage.order_version for stage in config.stages))
        self._is_in_group = bool(config.groups_of(name))
        self._order_key = key_of(config.seed, "order", name)
        self._rows_key = key_of(config.seed, "rows", name)

    @property
    def is_shuffled(self) -> bool:
        return bool(self._shuffle)

    def epoch_tokens(self) -> int:
        """The tokens to expect in an epoch, after this stage's `where` and exclusions."""
        return epoch_size(self._catalog, self._name, self.filter).tokens

    def responses(self, slices: Array) -> Array | int:
        """Under `split_turns`, the starts and the ends of the responses in some slices."""
        return count_responses(slices, self._catalog) if self._source.sequences.splits_turns else 0

    def ends_epoch(self, cursor: Cursor) -> bool:
        return cursor.position == self._source.slots and not len(cursor.carried)

    def next_window(self, cursor: Cursor) -> tuple[Rows, Cursor]:
        """Draw and pack the window after a cursor. Returns its rows and its cursor, and changes nothing."""
        drops = cursor.drops.copy()
        slices, _, drawn = self.draw_window(cursor, drops)
        shuffle = RowShuffle(self._rows_key, cursor.epoch, cursor.windows) if self.is_shuffled else None
        is_last = drawn.next_position == self._source.slots
        # Version 2 may take a truncation off the count, so a record that is truncated again must count once.
        recounts = cursor.repack and self._uses_version_2
        truncated_before = count_truncated(slices, self._catalog, self._source.inputs) if recounts else 0
        responses = self.responses(slices)
        rows, carried, too_long = pack(slices, self._catalog, self.shape, shuffle, drops, is_last=is_last)
        lost_responses = responses - self.responses(rows.slices) - self.responses(carried)
        if recounts:
            packed = join([rows.slices, carried, too_long])
            newly_truncated = count_truncated(packed, self._catalog, self._source.inputs) - truncated_before
            drops[TRUNCATED, RECORDS] = cursor.drops[TRUNCATED, RECORDS] + newly_truncated
        if not self._keeps_too_long:
            too_long = cursor.too_long  # which is empty
        elif cursor.repack:
            too_long = join([cursor.too_long, too_long])
        return rows, Cursor(
            rows=cursor.rows + len(rows),
            epoch=cursor.epoch,
            windows=cursor.windows + 1,
            position=drawn.next_position,
            visited_tokens=cursor.visited_tokens + drawn.visited_tokens,
            carried=carried,
            repack=False,
            drops=drops,
            lost_responses=cursor.lost_responses + lost_responses,
            too_long=too_long,
            before=replace(cursor, before=None) if self.filter.conditions else None,
        )

    def draw_window(self, cursor: Cursor, drops: Array) -> tuple[Array, Array, Drawn]:
        """The slices of the window after a cursor: those to pack, and those that `where` passes over."""
        order = EpochOrder(self._source.slots, self._shuffle, self._order_key, cursor.epoch)
        records = 0 if cursor.repack else self._window_records
        drawn = draw(self._catalog.entries, self._source.inputs, order, cursor.position, records, drops)
        slices = slices_of_records(drawn.records, self._catalog)
        if len(cursor.carried):
            slices = join([cursor.carried, slices])
        passed_over = slices[:0]
        if len(self.filter.excluded):
            slices, excluded = _divide(slices, self.filter.excluded.covers(slices))
            drops[EXCLUDE] += lengths(excluded).sum(), _count_records(excluded)
        if self.filter.conditions:
            slices, passed_over = _divide(slices, self.filter.fails(slices))
            drops[WHERE] += lengths(passed_over).sum(), _count_records(passed_over)
        return slices, passed_over, drawn

    def check_rows_may_come(self, cursor: Cursor, epochs_without_rows: int) -> None:
        """After whole epochs without a row, refuse to go on, unless another sample may have one."""
        conditions = self.filter.conditions
        if conditions and epochs_without_rows == 1 and self._source.size and not self.epoch_tokens():
            raise PlanfeedError(
                f"{' and '.join(conditions)}: no record that {self._name} can train on passes "
                f"{' and '.join(f'`{text}`' for text in conditions.values())}. Change the condition, or take "
                "the source out of the stage's mix."
            )
        if cursor.drops[NOT_DRAWN, RECORDS] and epochs_without_rows < _MOST_EMPTY_SAMPLES:
            return
        dropped = (self._source.drops + cursor.drops)[:, RECORDS]
        reasons = ", ".join(rule.name for rule, records in zip(DROP_RULES, dropped, strict=True) if records)
        cause = f"all its records are left out ({reasons})" if reasons else "its files hold no records"
        seq_len = self.shape.seq_len
        remedy = "Check its files and options, or take it out of the mix."
        if dropped[TOO_LONG]:
            remedy = "Raise seq_len, change `too_long`, or take it out of the mix."
            if self._is_in_group:
                where = f"where: {{{self._name}: num_tokens <= {seq_len}}}"
                remedy += f" Its group gives it no share in a stage with `{where}`."
        raise PlanfeedError(
            f"sources.{self._name}: an epoch has no rows at seq_len {seq_len:,}: {cause}. {remedy}"
        )


def _divide(slices: Array, is_out: Array) -> tuple[Array, Array]:
    """The slices that stay, and those that are out. For this type, `compress` is faster than indexing."""
    return slices.compress(~is_out), slices.compress(is_out)


def _count_records(slices: Array) -> int:
    """The number of records that some slices are of. One that `repeat` drew twice counts twice."""
    starts = slices["start"]
    if not starts.any():
        return len(slices)
    order = np.lexsort((starts, slices["record"], slices["shard"]))
    in_order = slices[order]
    is_first = np.ones(len(slices), bool)
    is_first[1:] = (np.diff(in_order["shard"]) != 0) | (np.diff(in_order["record"]) != 0)
    first_starts = in_order["start"][is_first][np.cumsum(is_first) - 1]
    return int((in_order["start"] == first_starts).sum())  # Each copy of a record has its first slice.
