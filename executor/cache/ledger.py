"""The one file through which the processes that share a cache agree. It holds the bytes in use.

A lock on byte 0 guards every write to the cache. A lock on byte `1 + key` is the claim of that key.

All locks are POSIX locks on its bytes: the system lifts them when a process ends, however it ends, and a
forked child inherits none. But they belong to the process, so its threads need locks of their own, and
closing any descriptor of the file would lift them all, so the one descriptor stays open for good.
"""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Ledger:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._thread_lock = threading.Lock()
        self._claims: dict[int, object] = {}  # of this process's threads

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the cache's only writer, among all threads and processes."""
        with self._thread_lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, 0)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, 0)

    def used(self) -> int | None:
        """The bytes in use, or None if the count was never written or its two copies differ."""
        data = os.pread(self._descriptor, 16, 0)
        return int.from_bytes(data[:8], "little") if len(data) == 16 and data[:8] == data[8:] else None

    def set_used(self, count: int) -> None:
        os.pwrite(self._descriptor, 2 * max(count, 0).to_bytes(8, "little"), 0)

    def claim(self, key: int) -> bool:
        """Take a key, without waiting. Returns False if another thread or process holds it."""
        ticket = object()
        if self._claims.setdefault(key, ticket) is not ticket:  # `setdefault` is atomic.
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 1 + key)
        except (BlockingIOError, PermissionError):
            del self._claims[key]
            return False
        except OSError:  # The system has no more locks. At worst a block is fetched twice.
            pass
        return True

    def release(self, key: int) -> None:
        with suppress(OSError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, 1 + key)
        del self._claims[key]


_ledgers: dict[tuple[int, int, int], Ledger] = {}  # by process, device and inode


def open_ledger(path: Path) -> Ledger:
    """This process's one `Ledger` for a file, which is created if need be."""
    with suppress(FileNotFoundError):
        status = path.stat()
        if known := _ledgers.get((os.getpid(), status.st_dev, status.st_ino)):
            return known
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    status = os.fstat(descriptor)
    return _ledgers.setdefault((os.getpid(), status.st_dev, status.st_ino), Ledger(descriptor))
