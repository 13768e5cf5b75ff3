"""One source as an endless stream of rows, which depends on no other source and on no weight.

The stream draws its records in each epoch's order, a window at a time, and packs each window into rows
(windows.py). A window never spans two epochs. Rows are numbered from the start of the run, and the mixer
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
first (`made_whole` in packing/too_long.py), and the records that the open window dropped for their length
join them. Version 1 keeps the cuts. The stream then measures what they cost, so that the summary can warn.

Invariants:

- `queue_start <= taken <= rows_made`. `queue` and then `_unqueued` hold the rows from `queue_start` on.
- `_cursors` never falls in `rows` or `epoch`. It ends with the latest window, and reaches back to the open
  window, even after the mixer gives back the rows that it has called `returnable`.
- Each token drawn before a cursor is either in one row before that cursor, or `carried`, or in its `drops`.
"""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.stage_filter import StageFilter
from planfeed.planner.config.run import Config
from planfeed.planner.drop_reasons import (
    WHERE,
    no_drops,
)
from planfeed.planner.slices import OPAQUE, Rows, RowShape, join
from planfeed.planner.steps.packing.too_long import made_whole, usable_lengths
from planfeed.planner.steps.windows import Cursor, WindowMaker

# Many tiny windows take far more memory than one joined array, so they are joined into the queue once this
# many are waiting. A join copies the queue, so the limit grows with it, which keeps the total time linear.
_WINDOWS_APART = 64


class SourceStream:
    """Call `reshape` before each stage. Then `make_rows`, `fill_queue`, read `queue` and advance `taken`."""

    def __init__(self, config: Config, name: str, catalog: Catalog) -> None:
        self.name = name
        self.source = catalog.sources[name]
        self.max_epochs = config.sources[name].max_epochs
        self._catalog = catalog
        self._windows = WindowMaker(config, name, catalog)

        # Only for the summary's warning. If `seq_len` grows under `order_version` 1, the open window is
        # stale: its slices stay cut for the old length.
        self._stale_tokens = 0  # of that window, less the tokens that stages have taken since
        self._stale_cut_share = 0.0  # the share of its tokens that lie in slices which version 2 would change

        self.taken = 0  # the rows that the mixer has taken, and so the number of the next
        self.queue = Rows.none()
        self.queue_start = 0  # the number of the queue's first row
        self._unqueued: list[Rows] = []  # Joining each window as it comes would copy the queue each time.
        self._cursors = [Cursor.first()]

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
        return self._windows.epoch_tokens()

    def reshape(self, shape: RowShape, stage_filter: StageFilter, order_version: int) -> None:
        """Begin a stage. If it has another row shape, `where` or exclusions, go back to the open window."""
        if shape != self._windows.shape or not stage_filter.keeps_same_records(self._windows.filter):
            self._reopen_window()
        if shape.seq_len != self._windows.shape.seq_len:
            self._stale_tokens = 0
        if shape.seq_len > self._windows.shape.seq_len and self._cursors[0].windows:
            self._grow(shape, order_version)
        self._windows.shape = shape
        self._windows.filter = stage_filter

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
        regained = self._windows.responses(whole) - self._windows.responses(cursor.carried)
        lost_responses = cursor.lost_responses - regained
        cursor = replace(cursor, drops=drops, lost_responses=lost_responses, too_long=whole[:0].copy())
        self._cursors = [replace(cursor, carried=whole, repack=len(whole) > 0)]

    def _with_returned_records(self, slices: Array) -> Array:
        """Take note that records came back into the open window, and put its slices in their order."""
        self._reopened_epoch = self.round_epoch
        return (
            slices if self._windows.is_shuffled else slices[np.lexsort((slices["record"], slices["shard"]))]
        )

    def _reopen_window(self) -> None:
        """Forget the rows that are not taken, and carry what the open window has left into a new one."""
        self._records_in_forgotten_rows = self.records_cut_off()
        cursor = self._open_cursor()
        unused = self.unused_slices(cursor)  # This also empties `_unqueued`.
        drops = cursor.drops.copy()
        if cursor.before and self._windows.filter.conditions:
            window_drops = no_drops()
            _, passed_over, _ = self._windows.draw_window(cursor.before, window_drops)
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
            if self._windows.ends_epoch(cursor):
                if last_epoch is not None and cursor.epoch >= last_epoch:
                    return
                if epochs_without_rows:
                    self._windows.check_rows_may_come(cursor, epochs_without_rows)
                epochs_without_rows += 1
                cursor = replace(cursor, epoch=cursor.epoch + 1, windows=0, position=0, visited_tokens=0)
            rows, cursor = self._windows.next_window(cursor)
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
