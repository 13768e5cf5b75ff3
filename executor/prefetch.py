"""Building batches in the background, while the trainer works on the one before."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from planfeed.formats.common.parallel import DaemonPool

T = TypeVar("T")

# Waking a thread takes about as long as building a batch, so the thread helps only if the caller
# spends longer than this between two batches.
_WORTH_A_THREAD_SECONDS = 1e-3


class Prefetcher(Generic[T]):
    """Gives `build(number)` for numbers below `count`, and builds the next `depth` batches on a thread.

    An error in a batch that was built ahead is raised when that batch is due.
    """

    def __init__(
        self, build: Callable[[int], T], count: int, depth: int, on_close: Callable[[], None]
    ) -> None:
        self._build = build
        self._count = count
        self._depth = depth
        self._on_close = on_close
        self._pool = DaemonPool("planfeed-prefetch")  # Its thread starts with the first task.
        self._pending: deque[Future[T]] = deque()  # consecutive batches, from `_next_number` on
        self._next_number = -1
        self._returned_at = -1.0

    def get(self, number: int) -> T:
        caller_was_busy = time.perf_counter() - self._returned_at > _WORTH_A_THREAD_SECONDS
        if number != self._next_number:
            self._discard()
        try:
            batch = self._pending.popleft().result() if self._pending else self._build(number)
        except BaseException:  # Otherwise a retry of this number would get the following batch.
            self._discard()
            raise
        self._next_number = number + 1
        if caller_was_busy:
            self._submit_more()
        self._returned_at = time.perf_counter()
        return batch

    def close(self) -> None:
        self._discard()
        try:
            self._pool.shutdown()
        finally:
            self._on_close()

    def _submit_more(self) -> None:
        first = self._next_number + len(self._pending)
        for number in range(first, min(self._next_number + self._depth, self._count)):
            try:
                self._pending.append(self._pool.submit(self._build, number))
            except RuntimeError:  # The interpreter is exiting, or no thread can start.
                self._depth = 0
                return

    def _discard(self) -> None:
        while self._pending:
            self._pending.pop().cancel()
