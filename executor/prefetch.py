"""Building batches in the background, while the trainer works on the one before."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from planfeed.formats.common.parallel import DaemonPool

T = TypeVar("T")

_THREAD = "planfeed-prefetch"
# Waking a thread takes about as long as building a batch, so it helps only a caller that stays away.
_WORTH_A_THREAD_SECONDS = 1e-3


class Prefetcher(Generic[T]):
    """Gives `build(number)` for numbers below `count`. An error is raised when its batch is due."""

    def __init__(
        self,
        build: Callable[[int], T],
        count: int,
        depth: int,
        on_close: Callable[[], None],
        *,
        may_stall: bool,
    ) -> None:
        """A `build` that `may_stall` on a server is not waited for at the end."""
        self._build, self._count, self._depth, self._on_close = build, count, depth, on_close
        # Either starts its thread when that is first needed.
        self._pool = DaemonPool(_THREAD) if may_stall else ThreadPoolExecutor(1, _THREAD)
        self._ahead: deque[Future[T]] = deque()
        self._next = -1
        self._left_at = -1.0

    def get(self, number: int) -> T:
        was_away = time.perf_counter() - self._left_at > _WORTH_A_THREAD_SECONDS
        if number != self._next:
            self._discard()
        try:
            batch = self._ahead.popleft().result() if self._ahead else self._build(number)
        except BaseException:  # If this number is asked for again, the next batch must not pass for it.
            self._discard()
            raise
        self._next = number + 1
        if was_away:
            for ahead in range(self._next + len(self._ahead), min(self._next + self._depth, self._count)):
                try:
                    self._ahead.append(self._pool.submit(self._build, ahead))
                except RuntimeError:  # The main thread has ended, or no thread can start.
                    self._depth = 0
                    break
        self._left_at = time.perf_counter()
        return batch

    def close(self) -> None:
        self._discard()
        try:
            self._pool.shutdown()
        finally:
            self._on_close()

    def _discard(self) -> None:
        while self._ahead:
            self._ahead.pop().cancel()
