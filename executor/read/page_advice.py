"""Telling the operating system which bytes come next. The plan knows them exactly."""

import resource
import time
from collections.abc import Callable

from planfeed.executor.schedule import Schedule, ScheduledBatch

_TOKENS_AHEAD = 1 << 20
_MAX_BATCHES_AHEAD = 256
# How often to look for disk activity while there is none. A batch that waits for the disk takes longer.
_IDLE_POLL_SECONDS = 1e-3
_BLOCKS_PER_PAGE = 8  # `getrusage` counts blocks of 512 bytes.


class PageAdvisor:
    """The `ReadAhead` of local files. It calls `advise` for coming batches, but only while the disk is busy.

    On warm data, advice costs more than copying the tokens does. Advising one batch takes about as long
    as waiting for one page, so each page that the process reads from disk earns credit for one batch.
    """

    def __init__(self, advise: Callable[[ScheduledBatch], None], schedule: Schedule) -> None:
        self._advise = advise
        self._schedule = schedule
        self._pages_read = _pages_read()
        self._credit = 0  # batches to advise before the disk has to show activity again
        self._advised = range(0)
        self._next_poll = 0.0

    def before(self, number: int) -> None:
        now = time.perf_counter()
        if now < self._next_poll:
            return
        new_pages = _pages_read() - self._pages_read
        if not new_pages and not self._credit:
            self._next_poll = now + _IDLE_POLL_SECONDS
            return
        scheduled = self._schedule.batch(number)
        depth = max(2, min(_MAX_BATCHES_AHEAD, _TOKENS_AHEAD // (scheduled.rows * scheduled.stage.seq_len)))
        self._pages_read += new_pages
        self._credit = min(depth, self._credit + new_pages - 1)
        first = self._advised.stop if number in self._advised else number
        # Advise two batches for each one built. The lead then grows gradually, and no batch pays for it all.
        self._advised = range(number, min(first + 2, number + depth, self._schedule.batches))
        for coming in range(first, self._advised.stop):
            self._advise(self._schedule.batch(coming))

    def close(self) -> None:
        """There is nothing to release."""


def _pages_read() -> int:
    """A count that grows when this process reads from disk. Not all file systems count blocks."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock // _BLOCKS_PER_PAGE + usage.ru_majflt
