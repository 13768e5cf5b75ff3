"""How long work reports its progress, without knowing who draws it."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from planfeed.formats.common.parallel import in_parallel

A = TypeVar("A")
B = TypeVar("B")
Progress = Callable[[str, float, float | None], None]  # a phase, how much of it is done, and its total


def no_progress(phase: str, done: float, total: float | None) -> None:
    """The `Progress` of a caller who does not watch."""


def in_parallel_with_progress(
    function: Callable[[A], B], items: Sequence[A], threads: int, phase: str, progress: Progress
) -> list[B]:
    """Map `function` over `items` on threads, and report each item that is done."""
    counter = itertools.count(1)

    def call_and_report(item: A) -> B:
        result = function(item)
        progress(phase, next(counter), len(items))
        return result

    progress(phase, 0, len(items))
    return in_parallel(call_and_report, items, threads)
