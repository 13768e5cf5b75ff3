"""The threads of ingest. Tokenizers, pyarrow, decompression and our kernels all release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from planfeed.formats.common.parallel import DaemonPool
from planfeed.formats.common.stopping import raise_if_stopped, result_of

A = TypeVar("A")
B = TypeVar("B")

_SPARE_PER_WORKER = 2  # chunks in flight that the files share, beside the one that each may always have
_LOOKUPS = 16  # files that ask a far store for their finished work at once


class Workers:
    """Works on several files at once, and shares all cores among the chunks of those still open."""

    def __init__(self, count: int, *, is_remote: bool = False) -> None:
        """With files or a store at a URL, more files are open, so that the cores work while some wait."""
        self.count, self.open_files = count, 2 * count if is_remote else count
        self._file_threads = max(self.open_files, _LOOKUPS if is_remote else 1)
        self._turns = threading.Semaphore(self.open_files)
        self._chunks = DaemonPool("planfeed-chunk", count)
        self._spare = threading.Semaphore(_SPARE_PER_WORKER * count)

    def map_files(self, function: Callable[[A], B], files: Sequence[A]) -> list[B]:
        """Call once. On an error or Ctrl-C, the files in hand are told to stop."""
        with self._chunks, DaemonPool("planfeed-file", self._file_threads) as pool:
            futures = [pool.submit(function, file) for file in files]
            return list(map(result_of, futures))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Be one of the open files."""
        with self._turns:
            raise_if_stopped()
            yield

    def map_chunks(self, function: Callable[[A], B], chunks: Iterable[A]) -> Iterator[B]:
        """Results in order, with a bounded number of chunks in memory."""
        pending: deque[Future[B]] = deque()
        borrowed = 0
        try:
            for chunk in chunks:
                raise_if_stopped()
                pending.append(self._chunks.submit(function, chunk))
                if self._spare.acquire(blocking=False):
                    borrowed += 1
                else:
                    yield result_of(pending.popleft())
                    if borrowed > _SPARE_PER_WORKER:  # Give the other files their turn.
                        yield result_of(pending.popleft())
                        borrowed -= 1
                        self._spare.release()
            while pending:
                yield result_of(pending.popleft())
        finally:
            for future in pending:
                future.cancel()
            if borrowed:
                self._spare.release(borrowed)
