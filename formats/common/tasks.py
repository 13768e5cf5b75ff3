"""Tasks on any `concurrent.futures.Executor`, whose workers may be threads, processes or a Dask cluster."""

import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import uuid4
from weakref import WeakValueDictionary

from planfeed.formats.common.stopping import stopping_on
from planfeed.formats.errors import PlanfeedError

T = TypeVar("T")

# An event for each running call of `run_tasks`, by its id. It stops tasks that are threads of this process.
_stop_events: WeakValueDictionary[str, threading.Event] = WeakValueDictionary()


class Task(NamedTuple, Generic[T]):
    name: str  # for errors
    size: int  # its part of the progress
    call: Callable[[], T]  # It is pickled, and must be safe to repeat.


def run_tasks(
    executor: Executor, tasks: Sequence[Task[T]], progress: Callable[[int, int], None], *, kept: str
) -> list[T]:
    """The tasks' results, or the error of the first that fails. `kept` names what a finished task leaves."""
    total = sum(task.size for task in tasks)
    done = 0
    lock = threading.Lock()

    def advance(size: int, future: Future[Any]) -> None:
        nonlocal done
        with lock:
            if not future.cancelled():
                done += size
                progress(done, total)

    run_id = uuid4().hex
    stop = _stop_events[run_id] = threading.Event()
    futures: list[Future[T | PlanfeedError]] = []
    try:
        for task in tasks:
            futures.append(executor.submit(partial(_run, task.call, run_id)))
            futures[-1].add_done_callback(partial(advance, task.size))
        return [_result(future, task.name, kept) for future, task in zip(futures, tasks, strict=True)]
    except BrokenExecutor as error:
        futures.clear()  # The pool fails them itself, and in Python 3.11 it hangs if one is cancelled.
        raise PlanfeedError(
            "A worker died, perhaps for want of memory, and this executor does not replace it. Finished "
            f"{kept} are kept: run again to go on."
        ) from error
    finally:
        stop.set()
        for future in futures:
            future.cancel()


def this_worker() -> str:
    """How a task's error names the place where it ran."""
    return f"The worker on {socket.gethostname()}"


def _run(call: Callable[[], T], run_id: str) -> T | PlanfeedError:
    """An expected error is returned, not raised, so that no cluster logs or retries it."""
    try:
        with stopping_on(_stop_events.get(run_id, threading.Event())):
            return call()
    except PlanfeedError as error:
        return PlanfeedError(str(error))


def _result(future: Future[T | PlanfeedError], name: str, kept: str) -> T:
    try:
        result = future.result()
    except Exception as error:
        if type(error).__name__ not in ("KilledWorker", "CancelledError", "FutureCancelledError"):  # Dask's
            raise
        raise PlanfeedError(
            f"The cluster gave up on {name}: its workers died, perhaps for want of memory, or the "
            f"scheduler was lost. Finished {kept} are kept: see to the cluster, and run again to go on."
        ) from error
    if isinstance(result, PlanfeedError):
        raise result
    return result
