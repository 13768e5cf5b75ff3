"""Read-ahead: the plan says which bytes come next, so the system is asked for exactly those."""

import resource
import time

from planfeed.executor.read.mapped import Reader
from planfeed.executor.schedule import Schedule

_TOKENS_AHEAD = 1 << 20
_MOST_BATCHES_AHEAD = 256
_SECONDS_BETWEEN_LOOKS = 1e-3  # at an idle disk. One batch that has to wait for it takes longer.


class PageAdvisor:
    """Advice costs more than copying warm data does, so it is given only while the disk is in use.

    Advising a batch takes about as long as waiting for a page, so each page read pays for one batch.
    """

    def __init__(self, reader: Reader, schedule: Schedule) -> None:
        self._reader, self._schedule = reader, schedule
        self._reads = _pages_read()
        self._credit = 0  # batches to advise before the disk has to show activity again
        self._advised = range(0)
        self._next_look = 0.0

    def before(self, number: int) -> None:
        """Call before building each batch."""
        if (now := time.perf_counter()) < self._next_look:
            return
        reads, before = _pages_read(), self._reads
        if reads == before and not self._credit:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            return
        slot = self._schedule.slot(number)
        depth = max(2, min(_MOST_BATCHES_AHEAD, _TOKENS_AHEAD // (slot.rows * slot.stage.seq_len)))
        self._reads, self._credit = reads, min(depth, self._credit + reads - before - 1)
        first = self._advised.stop if number in self._advised else number
        # Go two ahead for each one used, so that no single batch waits for the whole lead.
        self._advised = range(number, min(first + 2, number + depth, self._schedule.batches))
        for ahead in range(first, self._advised.stop):
            self._reader.advise(self._schedule.slot(ahead))

    def close(self) -> None:
        """Advice holds nothing that must be let go of."""


def _pages_read() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock // 8 + usage.ru_majflt  # Blocks have 512 bytes. Not all file systems count them.
