"""The threads of ingest. Tokenizers, pyarrow, decompression and our kernels all release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from planfeed.formats.machine import usable_cores as usable_cores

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
        self._chunks = ThreadPoolExecutor(count, "planfeed-chunk")
        self._spare = threading.Semaphore(_SPARE_PER_WORKER * count)
        self._stopping = threading.Event()

    def map_files(self, function: Callable[[A], B], files: Sequence[A]) -> list[B]:
        """Call once. On an error or Ctrl-C, the files in hand stop at their next chunk."""
        with self._chunks, ThreadPoolExecutor(self._file_threads, "planfeed-file") as pool:
            try:
                return list(pool.map(function, files))
            finally:
                self._stopping.set()
                pool.shutdown(cancel_futures=True)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Be one of the open files."""
        with self._turns:
            self.raise_if_stopping()
            yield

    def map_chunks(self, function: Callable[[A], B], chunks: Iterable[A]) -> Iterator[B]:
        """Results in order, with a bounded number of chunks in memory."""
        pending: deque[Future[B]] = deque()
        borrowed = 0
        try:
            for chunk in chunks:
                self.raise_if_stopping()
                pending.append(self._chunks.submit(function, chunk))
                if self._spare.acquire(blocking=False):
                    borrowed += 1
                else:
                    yield pending.popleft().result()
                    if borrowed > _SPARE_PER_WORKER:  # Give the other files their turn.
                        yield pending.popleft().result()
                        borrowed -= 1
                        self._spare.release()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
            if borrowed:
                self._spare.release(borrowed)

    def raise_if_stopping(self) -> None:
        if self._stopping.is_set():
            raise CancelledError
