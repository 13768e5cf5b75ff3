"""A bound on ingest's buffers.

Ordinary work has a bound that is known before it starts, whatever the files hold. A reader that
meets something larger, such as one long record, asks for the memory before it takes it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from planfeed.formats.common.machine import spare_memory
from planfeed.formats.common.stopping import raise_if_stopped
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.locations import Location
from planfeed.planner.config.inputs import Limits
from planfeed.planner.config.limits import memory_limit, require_memory
from planfeed.planner.ingest.workers import Workers
from planfeed.planner.tokenizer.long_texts import SMALLER_RECORDS

_MOST_ROOM = 8 << 20
_LEAST_ROOM = 64 << 10
_BUFFERS = 1 << 20  # bytes for each open file, and its decompressor
_STOP_CHECK_SECONDS = 0.1


class Budget:
    """The memory that the files of one ingest share.

    `room` is the largest size of an ordinary chunk. It shrinks to fit the limit, which changes no shard.
    """

    # Bytes for each byte of a chunk while it is worked on. JSON of empty lists needs about that.
    WORK = 32
    _QUEUED = 8  # the same for an open file's reader and its queued chunks

    def __init__(self, limits: Limits, workers: Workers, report: Callable[[int], None]) -> None:
        self._limits = limits
        self._limit = memory_limit(limits)
        self._report = report
        self.room = _MOST_ROOM
        per_room = workers.count * self.WORK + workers.open_files * self._QUEUED
        # Ordinary chunks get half of the limit, and large records the other half.
        while self.room > _LEAST_ROOM and 2 * per_room * self.room > self._limit:
            self.room //= 2
        self._ordinary_bytes = self._bound = per_room * self.room + workers.open_files * _BUFFERS
        require_memory(limits, self._bound, f"Ingest with {workers.count} workers", "use fewer `workers`")
        report(self._bound)
        self._spare = spare_memory()  # Large records must fit in this, however high the limit is set.
        self._held: dict[object, int] = {}  # the bytes of large records, by file
        self._waiting: set[object] = set()
        self._changed = threading.Condition()

    @contextmanager
    def account(self, path: Location) -> Iterator[Callable[[str, int], None]]:
        """Give one file its `DataFile.hold`. All that the file holds is released on leaving."""
        owner = object()
        sizes: dict[str, int] = {}

        def hold(name: str, size: int) -> None:
            size = size if size > self.room else 0
            if size != sizes.get(name, 0):
                sizes[name] = size
                self._set_held(owner, sum(sizes.values()), f"{path}: with {name}, ingest")

        try:
            yield hold
        finally:
            self._set_held(owner, 0, "")

    def _set_held(self, owner: object, size: int, work: str) -> None:
        with self._changed:
            if size > self._held.get(owner, 0):
                self._wait_for_memory(owner, size, work)
            else:
                self._waiting.clear()  # A file that is woken no longer counts as stuck.
                self._changed.notify_all()
            self._held[owner] = size
            if not size:
                del self._held[owner]

    def _wait_for_memory(self, owner: object, size: int, work: str) -> None:
        """Wait until other files release enough. If they all wait too, none ever will, so raise an error."""
        while True:
            others = self._held.keys() - {owner}
            large = size + sum(self._held[other] for other in others)
            total = self._ordinary_bytes + large
            if (total <= self._limit and large <= self._spare) or others <= self._waiting:
                break
            self._waiting.add(owner)
            raise_if_stopped()
            self._changed.wait(_STOP_CHECK_SECONDS)
        self._waiting.discard(owner)
        remedy = "use fewer `workers`" if others else SMALLER_RECORDS
        if large > self._spare:
            raise PlanfeedError(
                f"{work} may need {large:,} bytes, and this process has {self._spare:,} to spare. "
                f"Give it more memory, or {remedy}."
            )
        require_memory(self._limits, total, work, remedy)
        if total > self._bound:
            self._bound = total
            self._report(total)
