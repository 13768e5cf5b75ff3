"""Telling threads to stop. Ctrl-C reaches only the main thread, which passes it on to those that work for it.

Each thread watches some stop events. Once one of them is set, the functions here raise `Stopped` in that
thread, which then unwinds and removes its drafts as the main thread does.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.05
_TIDYING_SECONDS = 1.0  # how long a stopped call gets to undo its work before it is left behind


class Stopped(BaseException):
    """The thread was told to stop. As with `KeyboardInterrupt`, `except Exception` does not catch this."""


class _ThreadState(threading.local):
    events: tuple[threading.Event, ...] = ()


_this_thread = _ThreadState()


def stop_events() -> tuple[threading.Event, ...]:
    """The events that stop this thread. The threads that work for it should watch them too."""
    return _this_thread.events


@contextmanager
def stopping_on(*events: threading.Event) -> Iterator[None]:
    """Within the block, this thread also stops when any of `events` is set."""
    before = _this_thread.events
    _this_thread.events = (*before, *events)
    try:
        yield
    finally:
        _this_thread.events = before


def raise_if_stopped() -> None:
    if any(event.is_set() for event in _this_thread.events):
        raise Stopped


def pause(seconds: float) -> None:
    """Sleep, but raise `Stopped` as soon as this thread is told to stop."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        raise_if_stopped()
        time.sleep(min(left, _POLL_SECONDS))


def result_of(future: Future[T]) -> T:
    """Wait for a future's result, but raise `Stopped` as soon as this thread is told to stop."""
    while _this_thread.events and not future.done():
        raise_if_stopped()
        with suppress(TimeoutError):
            future.exception(_POLL_SECONDS)
    return future.result()


def settle(future: Future[T], call: Callable[[], T]) -> None:
    """Give a future the result or the error of a call, unless the future was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


def stoppable(call: Callable[[], T]) -> T:
    """Make a call that may stall on a server, where no other thread can interrupt it.

    In a thread that can be stopped, the call runs on a daemon thread, which a stop leaves behind.
    """
    events = _this_thread.events
    if not events:
        return call()
    raise_if_stopped()
    future: Future[T] = Future()

    def work() -> None:
        with stopping_on(*events):
            settle(future, call)

    thread = threading.Thread(target=work, name="planfeed-transfer", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # No thread can start, as when the interpreter is ending.
        return call()
    try:
        return result_of(future)
    finally:
        if not future.done():
            thread.join(_TIDYING_SECONDS)
