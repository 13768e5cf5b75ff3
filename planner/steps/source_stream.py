"""One source as an endless stream of rows, which depends on no other source and on no weight.

The stream draws its records in each epoch's order (order.py), a window at a time, and packs each window into
rows (pack.py). A window never spans two epochs. Rows are numbered from the start of the run, and the mixer
takes them in that order.

Rows are made before they are taken, and the mixer may give its latest rows back. Rows that were made and not
taken must leave no trace, neither in a later stage's rows nor in the token account. So the stream keeps a
`Cursor` after each window, and can go back to the cursor of the open window: the window that holds the last
row taken. Later windows are forgotten, and drawn again. This is enough because a cursor holds its own totals
of drops, and a window depends only on the cursor before it and on the stage's row shape and filter.

Say that three windows have made 3, 2 and 4 rows, and that 4 rows are taken:

    rows      0 1 2 | 3 4 | 5 6 7 8
    taken     x x x | x   |
    cursors         3     5         9    (their `rows`)

The second window is open. If the next stage has another `seq_len`, the slices of row 4 are packed again as a
window of their own, whose first row is number 4. Then the third window's records are drawn and packed anew.

A stage's `where` passes over some of a window's records, and they count as dropped. On going back to the open
window, the stream draws it again to find them, and adds them to its unused slices for the new stage to judge.

If `seq_len` grows under `order_version` 2, the cuts that the old length made in the unused slices are undone
first (`made_whole` in too_long.py), and the records that the open window dropped for their length join them.
Version 1 keeps the cuts. The stream then measures what they cost, so that the summary can warn of it.

Invariants:

- `queue_start <= taken <= rows_made`. `queue` and then `_unqueued` hold the rows from `queue_start` on.
- `_cursors` never falls in `rows` or `epoch`. It ends with the latest window, and reaches back to the open
  window, even after the mixer gives back the rows that it has called `returnable`.
- Each token drawn before a cursor is either in one row before that cursor, or `carried`, or in its `drops`.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import key_of
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.stage_filter import NO_FILTER, StageFilter, epoch_size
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
from planfeed.planner.slices import OPAQUE, SLICE, Rows, RowShape, join, lengths
from planfeed.planner.steps.order import Drawn, EpochOrder, draw, shuffle_code
from planfeed.planner.steps.pack import RowShuffle, pack
from planfeed.planner.steps.sequences import count_responses, slices_of_records
from planfeed.planner.steps.too_long import count_truncated, made_whole, usable_lengths

# If an epoch draws only a sample of the records, it may by chance draw only ones that are dropped.
_MOST_EMPTY_SAMPLES = 200
# Many tiny windows take far more memory than one joined array, so they are joined into the queue once this
# many are waiting. A join copies the queue, so the limit grows with it, which keeps the total time linear.
_WINDOWS_APART = 64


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


class SourceStream:
    """Call `reshape` before each stage. Then `make_rows`, `fill_queue`, read `queue` and advance `taken`."""

    def __init__(self, config: Config, name: str, catalog: Catalog) -> None:
        self.name = name
        self.source = catalog.sources[name]
        self.max_epochs = config.sources[name].max_epochs
        self._catalog = catalog
        self._shuffle = shuffle_code(config.sources[name].shuffle)
        self._window_records = window_records(config, name)
        self._keeps_too_long = rows_ever_grow(config)
        self._uses_version_2 = 2 in (config.order_version, *(stage.order_version for stage in config.stages))
        self._is_in_group = bool(config.groups_of(name))
        self._order_key = key_of(config.seed, "order", name)
        self._rows_key = key_of(config.seed, "rows", name)

        # How rows are made in this stage.
        self._shape = RowShape(0, "", 1)
        self._filter = NO_FILTER
        # Only for the summary's warning. If `seq_len` grows under `order_version` 1, the open window is
        # stale: its slices stay cut for the old length.
        self._stale_tokens = 0  # of that window, less the tokens that stages have taken since
        self._stale_cut_share = 0.0  # the share of its tokens that lie in slices which version 2 would change

        self.taken = 0  # the rows that the mixer has taken, and so the number of the next
        self.queue = Rows.none()
        self.queue_start = 0  # the number of the queue's first row
        self._unqueued: list[Rows] = []  # Joining each window as it comes would copy the queue each time.
        self._cursors = [
            Cursor(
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
        ]

        # The mixer sets these for its latest round of an `epochs` stage. If the run ends with `taken` below
        # `round_end`, the token account reports the rows between them as `rows_cut_off`.
        self.round_epoch = -1  # the epoch that the round finishes
        self.round_end = 0  # the number of the row after the round's last, among the rows made so far
        self._reopened_epoch = -1  # of the latest round to which records came back after it had ended
        self._records_in_forgotten_rows = 0  # `records_cut_off`, until a later stage packs those rows again

    @property
    def rows_made(self) -> int:
        return self._cursors[-1].rows

    @property
    def rows_cut_off(self) -> int:
        """The rows that the latest round left over, unless they were packed with records that came back."""
        return 0 if self.round_epoch == self._reopened_epoch else max(0, self.round_end - self.taken)

    def records_cut_off(self) -> int:
        """The records that lie in `rows_cut_off`, wholly or in part."""
        if not self.rows_cut_off:
            return 0
        if self.round_end > self.rows_made:
            return self._records_in_forgotten_rows
        slices = self._untaken_rows().between(0, self.rows_cut_off).slices
        return len(np.unique(slices["shard"].astype(np.uint64) << np.uint64(32) | slices["record"]))

    def epoch_tokens(self) -> int:
        """The tokens to expect in an epoch, after this stage's `where` and exclusions."""
        return epoch_size(self._catalog, self.name, self._filter).tokens

    def reshape(self, shape: RowShape, stage_filter: StageFilter, order_version: int) -> None:
        """Begin a stage. If it has another row shape, `where` or exclusions, go back to the open window."""
        if shape != self._shape or not stage_filter.keeps_same_records(self._filter):
            self._reopen_window()
        if shape.seq_len != self._shape.seq_len:
            self._stale_tokens = 0
        if shape.seq_len > self._shape.seq_len and self._cursors[0].windows:
            self._grow(shape, order_version)
        self._shape = shape
        self._filter = stage_filter

    def count_tokens_left_cut(self, tokens: int) -> float:
        """Note that a stage took `tokens`, and estimate how many of them `order_version` 2 would change."""
        stale = min(tokens, self._stale_tokens)
        self._stale_tokens -= stale
        return stale * self._stale_cut_share

    def _grow(self, shape: RowShape, order_version: int) -> None:
        """Make the reopened window's records whole. Under version 1, only measure what that would change."""
        (cursor,) = self._cursors
        drops = cursor.drops.copy()
        whole = made_whole(cursor.carried, cursor.too_long, self._catalog, self.source.inputs, drops)
        if order_version == 1:
            usable = usable_lengths(whole, self._catalog, shape)
            self._stale_tokens = int(usable.sum())
            is_same = np.isin(whole.view(OPAQUE), cursor.carried.view(OPAQUE))
            self._stale_cut_share = int(usable[~is_same].sum()) / max(1, self._stale_tokens)
            return
        if len(cursor.too_long):
            whole = self._with_returned_records(whole)
        lost_responses = cursor.lost_responses - (self._responses(whole) - self._responses(cursor.carried))
        cursor = replace(cursor, drops=drops, lost_responses=lost_responses, too_long=whole[:0].copy())
        self._cursors = [replace(cursor, carried=whole, repack=len(whole) > 0)]

    def _responses(self, slices: Array) -> Array | int:
        return count_responses(slices, self._catalog) if self.source.sequences.splits_turns else 0

    def _with_returned_records(self, slices: Array) -> Array:
        """Take note that records came back into the open window, and put its slices in their order."""
        self._reopened_epoch = self.round_epoch
        return slices if self._shuffle else slices[np.lexsort((slices["record"], slices["shard"]))]

    def _reopen_window(self) -> None:
        """Forget the rows that are not taken, and carry what the open window has left into a new one."""
        self._records_in_forgotten_rows = self.records_cut_off()
        cursor = self._open_cursor()
        unused = self.unused_slices(cursor)  # This also empties `_unqueued`.
        drops = cursor.drops.copy()
        if cursor.before and self._filter.conditions:
            window_drops = no_drops()
            _, passed_over, _ = self._draw_window(cursor.before, window_drops)
            drops[WHERE] -= window_drops[WHERE]
            if len(passed_over):
                unused = self._with_returned_records(join([unused, passed_over]))
        self._cursors = [
            replace(cursor, rows=self.taken, carried=unused, repack=len(unused) > 0, drops=drops, before=None)
        ]
        self.queue = Rows.none()
        self.queue_start = self.taken

    def make_rows(self, count: int, last_epoch: int | None = None, returnable: int = 0) -> None:
        """Pack windows until `count` rows are made and not taken, or until `last_epoch` ends.

        `returnable` is how many of the taken rows the mixer may yet give back.
        """
        epochs_without_rows = 0
        while self.rows_made < self.taken + count:
            cursor = self._cursors[-1]
            if self._ends_epoch(cursor):
                if last_epoch is not None and cursor.epoch >= last_epoch:
                    return
                if epochs_without_rows:
                    self._check_rows_may_come(cursor, epochs_without_rows)
                epochs_without_rows += 1
                cursor = replace(cursor, epoch=cursor.epoch + 1, windows=0, position=0, visited_tokens=0)
            rows, cursor = self._next_window(cursor)
            if len(rows):
                epochs_without_rows = 0
                self._unqueued.append(rows)
            if len(self._unqueued) > _WINDOWS_APART + len(self.queue) // _WINDOWS_APART:
                self.fill_queue()
            if cursor.epoch <= self.round_epoch:  # Repacking a round's leftover rows changes their number.
                self.round_end = cursor.rows
            self._add_cursor(cursor, returnable)

    def _add_cursor(self, cursor: Cursor, returnable: int) -> None:
        """Add the latest window's cursor, and forget those that the stream can never go back to."""
        del self._cursors[: self._first_cursor_with(self.taken - returnable)]
        # A selective filter makes many windows without rows. Of a run of those, only the last is kept.
        if [(each.rows, each.epoch) for each in self._cursors[-2:]] == 2 * [(cursor.rows, cursor.epoch)]:
            self._cursors.pop()
        self._cursors.append(cursor)

    def has_rows_in_first_epoch(self) -> bool:
        self.make_rows(1, last_epoch=0)
        return self.rows_through(0) > 0

    def fill_queue(self) -> None:
        """Put all the rows that are made and not taken in `queue`. This may move `queue_start`."""
        if self._unqueued:
            rest = self.queue.between(self.taken - self.queue_start, len(self.queue))
            self.queue = Rows.joined([rest, *self._unqueued])
            self.queue_start = self.taken
            self._unqueued = []

    def give_back(self, rows: Sequence[Rows]) -> None:
        """Undo the taking of the latest rows, which are given in their order."""
        self.queue = Rows.joined([*rows, self._untaken_rows()])
        self.taken -= sum(map(len, rows))
        self.queue_start = self.taken

    def give_back_older(self, rows: Sequence[Rows]) -> None:
        """Undo the taking of rows of any age, as if they were the latest. They join the open window.

        Later rows than these are in steps, so the stream must never go back to an earlier window.
        """
        del self._cursors[: self._first_cursor_with(self.taken)]
        self.give_back(rows)

    def rows_through(self, epoch: int) -> int:
        """How many of the rows made lie in epochs up to this one, or 0 if its cursors are all forgotten."""
        count = bisect.bisect_right(self._cursors, epoch, key=lambda cursor: cursor.epoch)
        return self._cursors[count - 1].rows if count else 0

    def epoch_of(self, row: int) -> int:
        """The epoch of a row that is made and not taken."""
        return self._cursors[self._first_cursor_with(row + 1)].epoch

    def final_cursor(self) -> Cursor:
        """The cursor up to which the token account counts the source as read.

        It is the open window's cursor, moved past any windows of the same epoch that follow and made no rows.
        So an epoch whose last records were all dropped counts them as dropped, and not as unread.
        """
        opened = self._open_cursor()
        return [each for each in self._cursors if (each.rows, each.epoch) == (opened.rows, opened.epoch)][-1]

    def unused_slices(self, cursor: Cursor) -> Array:
        """The slices that were drawn before a cursor, and are neither dropped nor taken."""
        return join([self._untaken_rows().between(0, cursor.rows - self.taken).slices, cursor.carried])

    def _untaken_rows(self) -> Rows:
        self.fill_queue()
        return self.queue.between(self.taken - self.queue_start, len(self.queue))

    def _open_cursor(self) -> Cursor:
        """The cursor after the window that holds the last row taken."""
        return self._cursors[self._first_cursor_with(self.taken)]

    def _first_cursor_with(self, rows: int) -> int:
        """The index of the first cursor by which at least so many rows were made."""
        return bisect.bisect_left(self._cursors, rows, key=lambda cursor: cursor.rows)

    def _ends_epoch(self, cursor: Cursor) -> bool:
        return cursor.position == self.source.slots and not len(cursor.carried)

    def _next_window(self, cursor: Cursor) -> tuple[Rows, Cursor]:
        """Draw and pack the window after a cursor. Returns its rows and its cursor, and changes nothing."""
        drops = cursor.drops.copy()
        slices, _, drawn = self._draw_window(cursor, drops)
        shuffle = RowShuffle(self._rows_key, cursor.epoch, cursor.windows) if self._shuffle else None
        is_last = drawn.next_position == self.source.slots
        # Version 2 may take a truncation off the count, so a record that is truncated again must count once.
        recounts = cursor.repack and self._uses_version_2
        truncated_before = count_truncated(slices, self._catalog, self.source.inputs) if recounts else 0
        responses = self._responses(slices)
        rows, carried, too_long = pack(slices, self._catalog, self._shape, shuffle, drops, is_last=is_last)
        lost_responses = responses - self._responses(rows.slices) - self._responses(carried)
        if recounts:
            packed = join([rows.slices, carried, too_long])
            newly_truncated = count_truncated(packed, self._catalog, self.source.inputs) - truncated_before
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
            before=replace(cursor, before=None) if self._filter.conditions else None,
        )

    def _draw_window(self, cursor: Cursor, drops: Array) -> tuple[Array, Array, Drawn]:
        """The slices of the window after a cursor: those to pack, and those that `where` passes over."""
        order = EpochOrder(self.source.slots, self._shuffle, self._order_key, cursor.epoch)
        records = 0 if cursor.repack else self._window_records
        drawn = draw(self._catalog.entries, self.source.inputs, order, cursor.position, records, drops)
        slices = slices_of_records(drawn.records, self._catalog)
        if len(cursor.carried):
            slices = join([cursor.carried, slices])
        passed_over = slices[:0]
        if len(self._filter.excluded):
            slices, excluded = _divide(slices, self._filter.excluded.covers(slices))
            drops[EXCLUDE] += lengths(excluded).sum(), _count_records(excluded)
        if self._filter.conditions:
            slices, passed_over = _divide(slices, self._filter.fails(slices))
            drops[WHERE] += lengths(passed_over).sum(), _count_records(passed_over)
        return slices, passed_over, drawn

    def _check_rows_may_come(self, cursor: Cursor, epochs_without_rows: int) -> None:
        """After whole epochs without a row, refuse to go on, unless another sample may have one."""
        conditions = self._filter.conditions
        if conditions and epochs_without_rows == 1 and self.source.size and not self.epoch_tokens():
            raise PlanfeedError(
                f"{' and '.join(conditions)}: no record that {self.name} can train on passes "
                f"{' and '.join(f'`{text}`' for text in conditions.values())}. Change the condition, or take "
                "the source out of the stage's mix."
            )
        if cursor.drops[NOT_DRAWN, RECORDS] and epochs_without_rows < _MOST_EMPTY_SAMPLES:
            return
        dropped = (self.source.drops + cursor.drops)[:, RECORDS]
        reasons = ", ".join(rule.name for rule, records in zip(DROP_RULES, dropped, strict=True) if records)
        cause = f"all its records are left out ({reasons})" if reasons else "its files hold no records"
        seq_len = self._shape.seq_len
        remedy = "Check its files and options, or take it out of the mix."
        if dropped[TOO_LONG]:
            remedy = "Raise seq_len, change `too_long`, or take it out of the mix."
            if self._is_in_group:
                where = f"where: {{{self.name}: num_tokens <= {seq_len}}}"
                remedy += f" Its group gives it no share in a stage with `{where}`."
        raise PlanfeedError(
            f"sources.{self.name}: an epoch has no rows at seq_len {seq_len:,}: {cause}. {remedy}"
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
