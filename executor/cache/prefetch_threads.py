"""The two threads that work ahead of one loop: one reads the plan, and the other fetches the blocks.

Both count the future in runs of batches (see upcoming.py), from the run that the loop is in:

    the lead        up to 16 runs    Their blocks are fetched. The first 4 runs are urgent.
    the near runs   up to 48 runs    Their blocks come too, where a request for the lead passes by.
    the horizon     128 to 512 runs  Their blocks are only published as wants, which guide eviction.

The lead and the horizon start short, so that the first batch comes soon, and grow as the loop goes on.
The loop may not pass the lead. If it did, the cache would go by stale wants: it would keep blocks that were
already used, and evict those that come next.
"""

import bisect
import math
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress

from planfeed.executor.cache.eviction import PROTECT_ALL_WANTED, PROTECT_CURRENT
from planfeed.executor.cache.fetcher import BlockFetcher
from planfeed.executor.cache.upcoming import (
    RUN_BYTES,
    RUN_RANGES,
    BatchKey,
    BatchRanges,
    BatchRun,
    FittingRuns,
    batches_per_run,
    read_runs,
    runs_that_fit,
    wants_of,
)
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.formats.common.parallel import start_daemon, wait_briefly
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.client import UnreachableError

# Counts of runs.
_URGENT = 4  # It is also the lead at the start.
_LEAD = 16
_NEAR = 48
_HORIZON = 128
_HORIZON_OF_SMALL_RUNS = 512
_LEAD_GROWTH = 2  # for each run that the loop has finished
_HORIZON_GROWTH = 8  # likewise

_BAKED_STEPS_AT_ONCE = 64  # These share one request to each of the plan's arrays.
_NEAR_RANGES = 8192  # So many ranges beyond the lead touch nearly every block of a shuffle window.
_BLOCKS_CHEAP_TO_CHECK = 512
# Fractions of the cache's capacity.
_NEARING_EVICTION = 1 / 4  # Once this much is in use, it is time to read as far as the horizon.
_ROOM_FOR_NEAR_RUNS = 0.8  # The rest is for bookkeeping, and for evicting many blocks at once.


class PrefetchThreads:
    """Works ahead of a loop over the batches with these `numbers`.

    A thread that meets a damaged or missing file raises nothing. The batch that needs the file meets the
    fault again when it is due, so that all earlier batches are delivered.
    """

    def __init__(self, plan: Plan, fetcher: BlockFetcher, schedule: Schedule, numbers: range) -> None:
        self._plan = plan
        self._fetcher = fetcher
        self._schedule = schedule
        self._changed = threading.Condition()  # guards all that follows
        self._runs: list[BatchRun] = []  # from the loop's current run on. It is replaced, never mutated.
        self._unread = numbers  # of the batches that are in no run yet
        self._finished = 0  # the runs that the loop has left behind
        self._allowed: float = 0  # the runs that the loop may enter, counted from its start
        self._is_closed = False
        self._is_new = True  # until the loop asks for its first batch
        self._outage: UnreachableError | None = None
        self._threads = [
            start_daemon(work, "planfeed-lookahead") for work in (self._read_plan, self._fetch_blocks)
        ]

    # What the loop calls.

    def advance_to(self, number: int) -> bool:
        """Tell the threads that the loop is at this batch, and wait until the loop may build it.

        Returns False if the threads will never cover the batch: the loop has jumped, or they have stopped.
        """
        with self._changed:
            passed = bisect.bisect_left(self._runs, number, key=lambda run: run.numbers[-1])
            if passed:
                self._runs = self._runs[passed:]
                self._finished += passed
                self._changed.notify_all()
            # The first batch counts as next even if the reading thread has already given up on it.
            is_next_to_read = self._is_new or number in self._unread[:1]
            self._is_new = False
            if not self._runs and is_next_to_read:
                self._wait(lambda: self._runs or not self._unread)
                if self._outage and not self._runs:  # The loop has just waited through all the retries.
                    raise self._outage
            is_covered = bool(self._runs) and number in self._runs[0].numbers
            return is_covered and self._wait(lambda: self._finished < self._allowed)

    def find(self, key: BatchKey) -> BatchRanges | None:
        """A batch's rows and ranges, if the batch is in the current run."""
        runs = self._runs
        return runs[0].by_batch.get(key) if runs else None

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        wait_briefly(self._threads)

    def _wait(self, condition: Callable[[], object]) -> bool:
        """Wait until the condition holds, and return True, or until `close`, and return False."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or condition())
            return not self._is_closed

    def _lead_length(self) -> int:
        return min(_LEAD, _URGENT + _LEAD_GROWTH * self._finished)

    # The thread that reads the plan.

    def _read_plan(self) -> None:
        try:
            while self._wait(self._runs_to_read):
                runs, unread = self._read_next(self._runs_to_read())
                with self._changed:
                    self._runs = self._runs + runs
                    self._unread = unread
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._unread = range(0)
                self._changed.notify_all()

    def _runs_to_read(self) -> int:
        """How many runs to read now."""
        cache = self._fetcher.cache
        runs = self._runs
        goal = self._lead_length()
        if not self._unread:
            return 0
        if self._plan.manifest.baked:  # It reads no block twice, so its lead is enough.
            missing = max(0, goal - len(runs))
            if missing and self._finished:  # The first batch should not wait for a longer read.
                return max(missing, self._runs_for(_BAKED_STEPS_AT_ONCE))
            return missing
        if runs:
            ranges_per_run = max(runs[0].range_count, 1)
            goal = min(_NEAR, goal + math.ceil(_NEAR_RANGES / ranges_per_run))
            if cache.used() > _NEARING_EVICTION * cache.capacity:
                goal = min(_horizon(runs[0]), goal + _HORIZON_GROWTH * self._finished)
        return min(_LEAD, max(0, goal - len(runs)))

    def _runs_for(self, steps: int) -> int:
        """About how many runs the next unread steps make, but no more than a horizon has."""
        batch = self._schedule.batch(self._unread[0])
        batches = steps * self._schedule.split_of(batch.step).micro_steps
        return min(_HORIZON, math.ceil(batches / self._run_length(batch)))

    def _run_length(self, batch: ScheduledBatch) -> int:
        return batches_per_run(self._plan, self._fetcher.cache, batch, self._schedule.ranks)

    def _read_next(self, count: int) -> tuple[list[BatchRun], range]:
        """Read up to `count` runs. Returns them, and the numbers of the batches that are left to read."""
        schedule = self._schedule
        unread = self._unread
        numbers: list[range] = []
        while unread and len(numbers) < count:
            length = self._run_length(schedule.batch(unread[0]))
            numbers.append(unread[:length])
            unread = unread[length:]
        try:
            return read_runs(self._plan, self._fetcher.source, schedule, numbers), unread
        except UnreachableError as error:
            self._outage = error
            return [], range(0)
        except PlanfeedError:
            # The plan is damaged among these batches. Go on with the first half only, so that the batches
            # before the damage are still prefetched.
            return [], self._unread[: sum(map(len, numbers)) // 2]

    # The thread that fetches blocks. It numbers runs from the start of the loop.

    def _fetch_blocks(self) -> None:
        """Each time that the lead moves, publish the loop's wants and then fetch the lead's blocks."""
        cache = self._fetcher.cache
        loop_id = secrets.randbits(62)
        lead = range(0)  # as it was at the latest pass
        fetched = 0  # The runs before this one had all their blocks fetched.

        def has_lead_moved() -> bool:
            return len(self._lead()) > 0 and self._lead() != lead

        try:
            self._wait(lambda: not self._runs_to_read())
            while self._wait(has_lead_moved):
                with self._changed:
                    lead = self._lead()
                    runs = self._runs
                if not runs:  # The loop has just moved on.
                    continue
                cache.set_wants(loop_id, wants_of(runs))  # first, or the new blocks would look unwanted
                near = runs_that_fit(runs[:_NEAR], _ROOM_FOR_NEAR_RUNS * cache.capacity)
                count = min(len(lead), len(near.runs))
                if (
                    self._allowed
                ):  # Only the first batch waits for the downloads, so that later ones need not.
                    self._allow(lead.start + count)
                with suppress(PlanfeedError):
                    if self._fetch_runs(near, max(0, fetched - lead.start), count):
                        fetched = max(fetched, lead.start + count)
                self._allow(lead.start + count)
        finally:
            self._allow(math.inf)
            cache.set_wants(loop_id, None)

    def _lead(self) -> range:
        return range(self._finished, self._finished + min(self._lead_length(), len(self._runs)))

    def _allow(self, runs: float) -> None:
        with self._changed:
            self._allowed = max(self._allowed, runs)
            self._changed.notify_all()

    def _fetch_runs(self, near: FittingRuns, start: int, end: int) -> bool:
        """Fetch the blocks of `near.runs[start:end]`. Returns whether the cache had room for them all."""
        runs, blocks, first_run = near
        # Blocks of earlier runs may have been evicted, and should come back before later ones fill the room.
        if sum(len(run.blocks) for run in runs[:start]) <= _BLOCKS_CHEAP_TO_CHECK:
            start = 0
        current_end_row = runs[0].batches[-1].last_row
        urgent_end_row = runs[:_URGENT][-1].batches[-1].last_row
        near_steps = runs[-1].batches[-1].step + 1 - runs[0].batches[0].step

        def protected_steps(row: int) -> int:
            """Evicting a wanted block costs a second download, so only a row that is due soon may do so."""
            if row < current_end_row:
                return PROTECT_CURRENT
            return near_steps if row < urgent_end_row else PROTECT_ALL_WANTED

        required = blocks[(start <= first_run) & (first_run < end)]
        optional = blocks[:0] if self._plan.manifest.baked else blocks[end <= first_run]
        return self._fetcher.prefetch(required, optional, protected_steps, lambda: self._is_closed)


def _horizon(run: BatchRun) -> int:
    """How many runs like this one to know ahead: as many as hold the data of `_HORIZON` full ones."""
    by_ranges = _HORIZON * RUN_RANGES // max(run.range_count, 1)
    by_bytes = _HORIZON * RUN_BYTES // max(run.size, 1)
    return min(_HORIZON_OF_SMALL_RUNS, max(_HORIZON, min(by_ranges, by_bytes)))
