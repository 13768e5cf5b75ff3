"""A loop's future: one thread reads the plan ahead, and another tells the cache and fetches the blocks."""

import bisect
import math
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress

from planfeed.executor.cache.eviction import ALL_WANTED
from planfeed.executor.cache.fetcher import Supply
from planfeed.executor.cache.upcoming import (
    MOST_BYTES,
    MOST_PIECES,
    FolderPaths,
    Reach,
    Rows,
    Stretch,
    reach_of,
    read_stretches,
    stretch_batches,
    wants_of,
)
from planfeed.executor.schedule import Schedule
from planfeed.formats.common.parallel import start_daemon, wait_briefly
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.client import UnreachableError

# Counts of stretches, from the one in use.
_FIRST_LEAD, _LEAD = 4, 16  # fetched ahead
_NEAR = 48  # whose blocks may come with those of the lead
_HORIZON, _SMALL_HORIZON = 128, 512  # known ahead, of full stretches and of small ones
_LEAD_GROWTH, _HORIZON_GROWTH = 2, 8  # for each one used

_NEAR_PIECES = 8192  # enough to meet nearly every block of a shuffle window
_CHEAP_TO_CHECK = 512  # blocks
# Parts of the cache.
_NEARING_EVICTION = 1 / 4  # Once this much is in use, it is time to look as far as the horizon.
_ROOM_AHEAD = 0.8  # for the near blocks. The rest is for bookkeeping, and for evicting many at once.


class Lookahead:
    """For a loop over these numbers of batches.

    A fault that its threads meet is left for the batch that it concerns, which meets it again when it is due.
    """

    def __init__(self, plan: Plan, supply: Supply, schedule: Schedule, numbers: range) -> None:
        self._plan, self._supply, self._schedule = plan, supply, schedule
        self._changed = threading.Condition()  # guards all that follows
        self._stretches: list[Stretch] = []  # from the one in use on. It is replaced, never changed.
        self._unread = numbers
        self._used = 0  # stretches
        self._allowed: float = 0  # stretches that the loop may use, counted from the start
        self._is_closed = False
        self._is_new = True  # until the loop asks for its first batch
        self._outage: UnreachableError | None = None
        self._threads = [start_daemon(work, "planfeed-lookahead") for work in (self._look, self._fetch)]

    def reach(self, number: int) -> bool:
        """Move on to a batch, and wait until it is known. False if it never will be."""
        with self._changed:
            passed = bisect.bisect_left(self._stretches, number, key=lambda stretch: stretch.numbers[-1])
            if passed:
                self._stretches, self._used = self._stretches[passed:], self._used + passed
                self._changed.notify_all()
            is_new, self._is_new = self._is_new, False  # Its threads may have given up already.
            if not self._stretches and (is_new or number in self._unread[:1]):
                self._wait(lambda: self._stretches or not self._unread)
                if self._outage and not self._stretches:  # The loop has sat through its retries.
                    raise self._outage
            is_known = bool(self._stretches) and number in self._stretches[0].numbers
            return is_known and self._wait(lambda: self._used < self._allowed)

    def rows(self, place: FolderPaths) -> Rows | None:
        return next((each.rows[place] for each in self._stretches[:1] if place in each.rows), None)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        wait_briefly(self._threads)

    def _wait(self, condition: Callable[[], object]) -> bool:
        """False once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or condition())
            return not self._is_closed

    def _lead(self) -> int:
        return min(_LEAD, _FIRST_LEAD + _LEAD_GROWTH * self._used)

    def _lacking(self) -> int:
        """The stretches to read. Beyond the near ones, the future only serves to choose what to evict."""
        cache, known, wanted = self._supply.cache, self._stretches, self._lead()
        if known and not self._plan.manifest.baked:
            pieces, size = max(known[0].pieces, 1), max(known[0].size, 1)
            wanted = min(_NEAR, wanted + -(-_NEAR_PIECES // pieces))
            if cache.used() > _NEARING_EVICTION * cache.capacity:
                fitting = max(_HORIZON, min(_HORIZON * MOST_PIECES // pieces, _HORIZON * MOST_BYTES // size))
                wanted = min(_SMALL_HORIZON, fitting, wanted + _HORIZON_GROWTH * self._used)
        return max(0, wanted - len(known)) if self._unread else 0

    def _look(self) -> None:
        try:
            while self._wait(self._lacking):
                new, unread = self._read(min(self._lacking(), _LEAD))
                with self._changed:
                    self._stretches, self._unread = self._stretches + new, unread
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._unread = range(0)
                self._changed.notify_all()

    def _read(self, count: int) -> tuple[list[Stretch], range]:
        """The next stretches, and the numbers that are left to read."""
        spans, unread, schedule = list[range](), self._unread, self._schedule
        while unread and len(spans) < count:
            length = stretch_batches(
                self._plan, self._supply.cache, schedule.batch(unread[0]), schedule.ranks
            )
            spans.append(unread[:length])
            unread = unread[length:]
        try:
            return read_stretches(self._plan, self._supply.blocks, schedule, spans), unread
        except UnreachableError as error:
            self._outage = error
            return [], range(0)
        except PlanfeedError:  # Damage. Close in on it, so that the batches before it keep their pace.
            return [], self._unread[: (len(self._unread) - len(unread)) // 2]

    def _fetch(self) -> None:
        """Fetch the lead, each time that it moves.

        The loop may not pass the lead. If it did, the cache would go by wants that are out of date, keep
        blocks that were used, and evict those that come next.
        """
        cache, owner = self._supply.cache, secrets.randbits(62)
        tried, fetched = range(0), 0  # Stretches are numbered from the start.

        def lead() -> range:
            return range(self._used, self._used + min(self._lead(), len(self._stretches)))

        def has_work() -> bool:
            return len(lead()) > 0 and lead() != tried

        try:
            self._wait(lambda: not self._lacking())
            while self._wait(has_work):
                with self._changed:
                    tried, known = lead(), self._stretches
                if not known:  # The loop has just moved on.
                    continue
                cache.want(owner, wants_of(known))  # First, or what is fetched would look unwanted.
                reach = reach_of(known[:_NEAR], _ROOM_AHEAD * cache.capacity)
                count = min(len(tried), len(reach.stretches))
                if self._allowed:  # The first batch waits for the whole lead, so that later ones need not.
                    self._allow(tried.start + count)
                with suppress(PlanfeedError):
                    if self._fetch_stretches(reach, max(0, fetched - tried.start), count):
                        fetched = max(fetched, tried.start + count)
                self._allow(tried.start + count)
        finally:
            self._allow(math.inf)
            cache.want(owner, None)

    def _allow(self, stretches: float) -> None:
        with self._changed:
            self._allowed = max(self._allowed, stretches)
            self._changed.notify_all()

    def _fetch_stretches(self, reach: Reach, first: int, last: int) -> bool:
        """Fetch the stretches `first:last` of a reach. False if the cache runs out of room."""
        near, blocks, owners = reach
        # Some may have been evicted since, and should come back before later ones fill the room.
        if sum(len(stretch.blocks) for stretch in near[:first]) <= _CHEAP_TO_CHECK:
            first = 0
        due, urgent = near[0].slots[-1], near[:_FIRST_LEAD][-1].slots[-1]
        steps = near[-1].slots[-1].step + 1 - near[0].slots[0].step

        def spare(row: int) -> int:
            """The sooner a row is due, the more it may push out. That has to be fetched again."""
            return 0 if row < due.last_row else steps if row < urgent.last_row else ALL_WANTED

        return self._supply.fetch_ahead(
            blocks[(first <= owners) & (owners < last)],
            blocks[:0] if self._plan.manifest.baked else blocks[last <= owners],
            spare,
            lambda: self._is_closed,
        )
