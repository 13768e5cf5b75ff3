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

_SPARE_PER_WORKER = 2  # extra chunks in flight, shared by all files. A file may always have one chunk.
_LOOKUPS = 16  # files whose finished work is looked up in a remote store at once


class Workers:
    """Works on several files at once, and shares all cores among the chunks of those still open."""

    def __init__(self, count: int, *, is_remote: bool = False) -> None:
        """With files or a store at a URL, more files are open, so that the cores work while some wait."""
        self.count = count
        self.open_files = 2 * count if is_remote else count
        self._file_threads = max(self.open_files, _LOOKUPS if is_remote else 1)
        self._open_permits = threading.Semaphore(self.open_files)
        self._chunks = DaemonPool("planfeed-chunk", count)
        self._spare_chunks = threading.Semaphore(_SPARE_PER_WORKER * count)

    def map_files(self, function: Callable[[A], B], files: Sequence[A]) -> list[B]:
        """Apply `function` to each file. An error or Ctrl-C stops them all. Call this only once."""
        with self._chunks, DaemonPool("planfeed-file", self._file_threads) as pool:
            futures = [pool.submit(function, file) for file in files]
            return list(map(result_of, futures))

    @contextmanager
    def opening_file(self) -> Iterator[None]:
        """Wait until fewer than `open_files` files are open, and count as one of them inside."""
        with self._open_permits:
            raise_if_stopped()
            yield

    def map_chunks(self, function: Callable[[A], B], chunks: Iterable[A]) -> Iterator[B]:
        """Yield `function` of each chunk, in order, with a bounded number of chunks in memory."""
        pending: deque[Future[B]] = deque()
        borrowed = 0
        try:
            for chunk in chunks:
                raise_if_stopped()
                pending.append(self._chunks.submit(function, chunk))
                if self._spare_chunks.acquire(blocking=False):
                    borrowed += 1
                else:
                    yield result_of(pending.popleft())
                    if borrowed > _SPARE_PER_WORKER:  # Hand a spare back, so that other files get some.
                        yield result_of(pending.popleft())
                        borrowed -= 1
                        self._spare_chunks.release()
            while pending:
                yield result_of(pending.popleft())
        finally:
            for future in pending:
                future.cancel()
            if borrowed:
                self._spare_chunks.release(borrowed)
