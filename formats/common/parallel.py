"""Work on threads: a parallel map, a pool, and two pipelines built on the pool.

All threads here are daemons, unlike those of `concurrent.futures`, so that a stalled server cannot keep a
process from ending. They stop when the thread that started them does; stopping.py explains how.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from planfeed.formats.common.stopping import settle, stop_events, stopping_on

A = TypeVar("A")
B = TypeVar("B")

_CLOSING_SECONDS = 1.0
_UNWINDING_SECONDS = 3.0  # after Ctrl-C, for threads to remove their drafts


def start_daemon(work: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def wait_briefly(threads: Iterable[threading.Thread], seconds: float = _CLOSING_SECONDS) -> None:
    """Give threads that were told to end a short time to do so. A stalled one ends later, by itself."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread is not threading.current_thread():  # The garbage collector may end a loop anywhere.
            thread.join(max(0, deadline - time.monotonic()))


def once_by_exit(close: Callable[[], None]) -> Callable[[], object]:
    """Wrap `close` so that it runs once: at the first call, or else at exit. It never runs in a forked child.

    Threads need closing by then, since a daemon that is in a kernel while Python exits aborts the process.
    """
    owner = os.getpid()
    return weakref.finalize(close, lambda: close() if os.getpid() == owner else None)


def in_parallel(function: Callable[[A], B], items: Sequence[A], width: int = 16) -> list[B]:
    """Map on up to `width` threads, keeping the order. After an error no item is begun, and it is raised."""
    if min(len(items), width) <= 1:
        return list(map(function, items))
    results: dict[int, B] = {}
    errors: list[BaseException] = []
    numbers = iter(range(len(items)))
    stop = threading.Event()
    events = (*stop_events(), stop)
    ended = threading.Semaphore(0)

    def work() -> None:
        with stopping_on(*events):
            for number in numbers:
                try:
                    if not errors:
                        results[number] = function(items[number])
                except BaseException as error:
                    errors.append(error)
        ended.release()

    threads: list[threading.Thread] = []
    try:
        with suppress(RuntimeError):  # No thread can start, as when the interpreter is ending.
            threads.extend(start_daemon(work, "planfeed-request") for _ in items[:width])
        # Not `join`: if Ctrl-C interrupts that, Python may mark a running thread as ended.
        for _ in threads:
            ended.acquire()
        work()  # This finds items left only if no thread could start.
    except BaseException as error:  # Ctrl-C
        errors.append(error)
        stop.set()
        wait_briefly(threads, _UNWINDING_SECONDS)
        raise
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(items))]


class Memo(Generic[B]):
    """A thread-safe cache of answers. Threads that ask the same question at once share one request.

    They share its error too, or each would sit through the retries in turn. The cache is emptied when it
    holds more than `most` answers.
    """

    def __init__(self, most: int | None = None) -> None:
        self._most = most
        self._cells: dict[Hashable, tuple[threading.Lock, Future[B]]] = {}

    def get(self, question: Hashable, answer: Callable[[], B]) -> B:
        if self._most and len(self._cells) > self._most:
            self.clear()
        lock, outcome = self._cells.setdefault(question, (threading.Lock(), Future()))
        with lock:
            if not outcome.done():
                try:
                    outcome.set_result(answer())
                except Exception as error:
                    self._cells.pop(question, None)  # Whoever comes later asks afresh.
                    outcome.set_exception(error)
        return outcome.result()

    def clear(self) -> None:
        self._cells = {}


class DaemonPool:
    """A pool of threads. Leaving its `with` block stops them and waits, though only briefly after Ctrl-C."""

    def __init__(self, name: str, width: int = 1) -> None:
        self._name = name
        self._width = width
        self._threads: list[threading.Thread] = []  # Each starts when it is first needed.
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._events = (*stop_events(), self._stop)
        self.shutdown = once_by_exit(self._shut_down)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self._tell_to_stop()
            if error is None or isinstance(error, Exception):
                for thread in self._threads:
                    thread.join()
            else:
                wait_briefly(self._threads, _UNWINDING_SECONDS)
        finally:
            self._threads = []
            self.shutdown()

    def submit(self, function: Callable[..., B], *arguments: Any) -> Future[B]:
        future: Future[B] = Future()
        with self._lock:
            if self._stop.is_set():
                raise RuntimeError("The pool was shut down.")
            if len(self._threads) < self._width:
                self._threads.append(start_daemon(self._work, self._name))
            self._tasks.put((future, partial(function, *arguments)))
        return future

    def _shut_down(self) -> None:
        self._tell_to_stop()
        wait_briefly(self._threads)

    def _tell_to_stop(self) -> None:
        with self._lock:
            self._stop.set()
            for _ in range(self._width):
                self._tasks.put(None)

    def _work(self) -> None:
        with stopping_on(*self._events):
            while task := self._tasks.get():
                future, call = task
                if self._stop.is_set():
                    future.cancel()
                settle(future, call)
                del task, future, call  # An idle thread should not keep a chunk in memory.


class SerialWorker:
    """Makes calls in order on one background thread. The caller waits while `lag` calls are unfinished.

    A call's error is raised by a later `call` or `wait`, and no call is made after it.
    """

    def __init__(self, name: str, lag: int) -> None:
        self._pool = DaemonPool(f"planfeed-{name}")
        self._lag = lag
        self._pending: deque[Future[None]] = deque()
        self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, Exception):
            with self._pool:
                self.wait()
        else:  # Ctrl-C drops the calls that have not begun.
            self._pool.__exit__(kind, error, traceback)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        self.wait(but=self._lag - 1)
        self._pending.append(self._pool.submit(self._make, function, arguments))

    def wait(self, but: int = 0) -> None:
        """Wait for all calls but the last `but`."""
        while len(self._pending) > but:
            self._pending.popleft().result()

    def _make(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if not self._has_failed:
            self._has_failed = True  # It stays set if the call raises.
            function(*arguments)
            self._has_failed = False


@contextmanager
def threaded_map(function: Callable[[A], B], items: Iterable[A], lead: int) -> Iterator[Iterator[B]]:
    """A lazy `map`, in order. While the caller uses one result, threads compute up to `lead` more."""

    def results() -> Iterator[B]:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > lead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    with DaemonPool("planfeed-ahead", lead) as pool:
        yield results()
