"""Overlapping phases of work. Results and errors come in the order that one thread would give."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from planfeed.formats.common.parallel import DaemonPool

A = TypeVar("A")
B = TypeVar("B")


class SerialWorker:
    """Makes calls in turn on a thread of its own, at most `lag` of them behind the caller.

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
        while len(self._pending) > but:
            self._pending.popleft().result()

    def _make(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if not self._has_failed:
            self._has_failed = True
            function(*arguments)
            self._has_failed = False


@contextmanager
def threaded_map(function: Callable[[A], B], items: Iterable[A], lead: int) -> Iterator[Iterator[B]]:
    """`map(function, items)`, with up to `lead` more results made on threads while one is used."""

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
