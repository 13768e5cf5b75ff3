"""Checks of what a program passes to `build_plan` and `build_lock`, before any work is done."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from types import NoneType
from typing import Any

from planfeed.formats.common.values import whole_number
from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.storage.remote import Remote
from planfeed.planner.ingest.run import Progress

_PATH = (str, os.PathLike, Remote)

# The types of each argument, and how a message describes them.
_EXPECTED: dict[str, tuple[tuple[type, ...], str]] = {
    "config": ((*_PATH, Mapping), "a path or a dict"),
    "output": ((*_PATH, NoneType), "a path"),
    "data": ((*_PATH, NoneType), "a path"),
    "overrides": ((Mapping, NoneType), 'a dict, such as {"seed": 2}'),
    "holdout": ((str, NoneType), "the name of a held-out part"),
    "expect": ((str, NoneType), "a fingerprint, as text"),
    "locked": ((*_PATH, bool, NoneType), "True, or the path of a lock"),
}


def check_arguments(**given: Any) -> None:
    """Check each argument against its types in `_EXPECTED`."""
    for name, value in given.items():
        kinds, expected = _EXPECTED[name]
        if not isinstance(value, kinds):  # The value is not quoted, since it may hold a secret.
            raise PlanfeedError(f"{name}: expected {expected}, not a value of type {type(value).__name__}.")
    for name in "output", "data":
        if given.get(name) == "":  # An unset shell variable gives this.
            raise PlanfeedError(f"{name}: expected a path, and it is empty.")


def check_keep(keep: object) -> None:
    is_pair = isinstance(keep, tuple | list) and len(keep) == 2 and isinstance(keep[0], _PATH)
    if not (is_pair or keep in (None, False, ())):
        raise PlanfeedError(
            f'keep: expected an old plan and a step, such as ("plan", 600), not {brief(keep)}.'
        )


def check_work(workers: int | None, executor: Executor | None) -> None:
    if workers is not None:
        whole_number("workers", workers, least=1)
    if executor is not None and not isinstance(executor, Executor):
        raise PlanfeedError(
            f"executor: expected a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For a Dask client, give `client.get_executor(pure=False)`."
        )


def progress_or_silence(progress: Progress | None) -> Progress:
    if progress is None:
        return lambda phase, done, total: None
    if not callable(progress):
        raise PlanfeedError(
            f"progress: expected a function of a phase, the amount done and the total, not {brief(progress)}."
        )
    return progress
