"""A source as an endless stream of rows, which depends on no other source and on no weight.

The mixer looks ahead, and gives rows back. Neither may leave a trace, so the stream keeps a `Cursor`
after each window and can return to the last one that has given a row.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import key_of
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.config.run import Config, WindowShuffle
from planfeed.planner.corpus.exclude import Excluded
from planfeed.planner.drop_reasons import DROP_RULES, EXCLUDE, NOT_DRAWN, RECORDS, no_drops
from planfeed.planner.slices import SLICE, Rows, join, lengths
from planfeed.planner.steps.order import draw, shuffle_code
from planfeed.planner.steps.pack import RowShape, pack, slices_of_records

_UNLUCKY_EPOCHS = 200  # A small sample may by chance hold only records that are left out.
# Tiny windows take far more memory apart than joined. Joins get rarer as the queue grows, to stay linear.
_WINDOWS_APART = 64


@dataclass(frozen=True)
class Cursor:
    """Where a stream stands between two windows."""

    rows: int  # made so far
    epoch: int
    windows: int  # packed in this epoch
    place: int  # in this epoch's order
    visited: int  # the tokens in the slots before that place
    carried: Array  # slices that are drawn and in no row
    repack: bool  # whether those slices are a window of their own
    drops: Array  # so far


def window_records(config: Config, name: str) -> int:
    """Rows are shuffled within a window, so it must not outgrow the shuffle's, which keeps reads local."""
    if isinstance(shuffle := config.sources[name].shuffle, WindowShuffle):
        return min(config.pack_window, shuffle.window)
    return config.pack_window


class SourceStream:
    """Rows are numbered from the start of the run.

    `queue` holds some of those that are made, from `first_row` on, and `fill_queue` adds the rest.
    """

    def __init__(self, config: Config, name: str, catalog: Catalog) -> None:
        self.name = name
        self.source = catalog.sources[name]
        self.max_epochs = config.sources[name].max_epochs
        self.queue, self.first_row = Rows.none(), 0
        self._unqueued: list[Rows] = []  # Joining each window as it comes would copy the queue each time.
        self.taken = 0
        self.last_round = -1  # the epoch that the latest round of an `epochs` stage went to the end of
        self.offered = 0  # the rows up to that end
        self._catalog = catalog
        self._shuffle = shuffle_code(config.sources[name].shuffle)
        self._window = window_records(config, name)
        self._order_key = key_of(config.seed, "order", name)
        self._rows_key = key_of(config.seed, "rows", name)
        self._shape, self._excluded = RowShape(0, "", 1), Excluded(np.zeros(0), np.zeros(0))
        self._marks = [Cursor(0, 0, 0, 0, 0, self.queue.slices, False, no_drops())]

    def reshape(self, shape: RowShape, excluded: Excluded | None) -> None:
        """Make rows by new rules. The open window's unused slices are packed again as they are."""
        excluded = excluded or self._excluded
        if (shape, len(excluded)) == (self._shape, len(self._excluded)):
            return
        self._shape, self._excluded = shape, excluded
        mark = self._open_mark()
        unused = self.unused(mark)
        self._marks = [replace(mark, rows=self.taken, carried=unused, repack=len(unused) > 0)]
        self.queue, self.first_row = Rows.none(), self.taken

    def look_ahead(self, rows: int, last_epoch: int | None = None, keep: int = 0) -> None:
        """Make `rows` rows ready, or all up to the end of `last_epoch`. `keep` may yet be given back."""
        barren = 0  # epochs begun since the last row
        while (mark := self._marks[-1]).rows < self.taken + rows:
            if self._ends_epoch(mark):
                if last_epoch is not None and mark.epoch >= last_epoch:
                    return
                if (barren := barren + 1) > (_UNLUCKY_EPOCHS if mark.drops[NOT_DRAWN, RECORDS] else 1):
                    raise self._no_rows_error(mark)
                mark = replace(mark, epoch=mark.epoch + 1, windows=0, place=0, visited=0)
            window, mark = self._next_window(mark)
            barren = 0 if len(window) else barren
            if mark.epoch <= self.last_round:  # If a new shape packs them again, their number changes.
                self.offered = mark.rows
            if len(window):
                self._unqueued.append(window)
            if len(self._unqueued) > _WINDOWS_APART + len(self.queue) // _WINDOWS_APART:
                self.fill_queue()
            del self._marks[: self._first_mark_with(self.taken - keep)]
            self._marks.append(mark)

    def has_rows_in_first_epoch(self) -> bool:
        self.look_ahead(1, last_epoch=0)
        return self.rows_through(0) > 0

    def fill_queue(self) -> None:
        """Put all the rows that are made and not taken in `queue`."""
        if self._unqueued:
            rest = self.queue.between(self.taken - self.first_row, len(self.queue))
            self.queue = Rows.joined([rest, *self._unqueued])
            self.first_row = self.taken
            self._unqueued = []

    def give_back(self, rows: Sequence[Rows]) -> None:
        """Undo the taking of the latest rows."""
        self.queue = Rows.joined([*rows, self._untaken()])
        self.first_row = self.taken = self.taken - sum(map(len, rows))

    def rows_through(self, epoch: int | None) -> int:
        """How many rows are known to lie in epochs up to this one."""
        if epoch is None:
            return self._marks[-1].rows
        count = bisect.bisect_right(self._marks, epoch, key=lambda mark: mark.epoch)
        return self._marks[count - 1].rows if count else 0

    def epoch_of(self, row: int) -> int:
        return self._marks[self._first_mark_with(row + 1)].epoch

    def final_mark(self) -> Cursor:
        """The open window's mark, moved over what its epoch is known to lose before another row."""
        opened = self._open_mark()
        same = [mark for mark in self._marks if (mark.rows, mark.epoch) == (opened.rows, opened.epoch)]
        return same[-1]

    def unused(self, mark: Cursor) -> Array:
        """The slices that were drawn before a mark and have not been taken."""
        return join([self._untaken().between(0, mark.rows - self.taken).slices, mark.carried])

    def _untaken(self) -> Rows:
        self.fill_queue()
        return self.queue.between(self.taken - self.first_row, len(self.queue))

    def _open_mark(self) -> Cursor:
        return self._marks[self._first_mark_with(self.taken)]

    def _first_mark_with(self, rows: int) -> int:
        """The index of the first mark by which at least so many rows were made."""
        return bisect.bisect_left(self._marks, rows, key=lambda mark: mark.rows)

    def _ends_epoch(self, mark: Cursor) -> bool:
        return mark.place == self.source.slots and not len(mark.carried)

    def _next_window(self, mark: Cursor) -> tuple[Rows, Cursor]:
        source, drops = self.source, mark.drops.copy()
        drawn = np.empty(0 if mark.repack else min(self._window, source.slots - mark.place), SLICE)
        count, place, visited = draw(
            self._catalog.entries,
            source.inputs,
            source.slots,
            self._shuffle,
            self._order_key,
            mark.epoch,
            mark.place,
            drawn,
            drops,
        )
        slices = slices_of_records(drawn[:count], self._catalog)
        if len(mark.carried):
            slices = join([mark.carried, slices])
        if len(self._excluded):
            is_out = self._excluded.covers(slices)
            drops[EXCLUDE] += (
                lengths(slices[is_out]).sum(),
                len(np.unique(slices[is_out][["shard", "record"]])),
            )
            slices = slices[~is_out]
        shuffle = (self._rows_key, mark.epoch, mark.windows) if self._shuffle else None
        is_last = place == source.slots
        rows, carried = pack(slices, self._catalog, self._shape, shuffle, drops, is_last=is_last)
        return rows, Cursor(
            rows=mark.rows + len(rows),
            epoch=mark.epoch,
            windows=mark.windows + 1,
            place=place,
            visited=mark.visited + visited,
            carried=carried,
            repack=False,
            drops=drops,
        )

    def _no_rows_error(self, mark: Cursor) -> PlanfeedError:
        dropped = (self.source.drops + mark.drops)[:, RECORDS]
        reasons = ", ".join(rule.name for rule, records in zip(DROP_RULES, dropped, strict=True) if records)
        cause = f"all its records are left out ({reasons})" if reasons else "its files hold no records"
        return PlanfeedError(
            f"sources.{self.name}: an epoch has no rows at seq_len {self._shape.seq_len:,}: {cause}. "
            "Check its files and options, or take it out of the mix."
        )
