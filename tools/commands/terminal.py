"""Writing to a terminal, where users' text must stay text."""

import itertools
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TimeRemainingColumn

from planfeed.formats.common.parallel import in_parallel

A = TypeVar("A")
B = TypeVar("B")
Show = Callable[[str, float, float | None], None]  # a phase, what is done of it, and its total


def printable(text: str) -> str:
    """Text with escapes in place of the characters that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned lines, with the first column to the left. Unlike a fitted table, it cuts no figure."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for first, *rest in cells:
        padded = [" " * (width - cell_len(cell)) + cell for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first + " " * (widths[0] - cell_len(first)), *padded]))
    return lines


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "row"), counted(1000, "row")
    ('1 row', '1,000 rows')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    """
    >>> size(3 * 2**19)
    '1.5 MiB'
    """
    power = min(4, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count:.0f} bytes"


@contextmanager
def progress_bars() -> Iterator[Show]:
    """A bar for each phase, on standard error if that is a terminal."""
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    bars = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    tasks: dict[str, TaskID] = {}

    def update(phase: str, done: float, total: float | None) -> None:
        if phase not in tasks:
            tasks[phase] = bars.add_task(phase)
        bars.update(tasks[phase], completed=done, total=total)

    with bars:
        yield update


def in_parallel_showing(
    function: Callable[[A], B], items: Sequence[A], width: int, phase: str, show: Show
) -> list[B]:
    counter = itertools.count(1)

    def shown(item: A) -> B:
        result = function(item)
        show(phase, next(counter), len(items))
        return result

    show(phase, 0, len(items))
    return in_parallel(shown, items, width)


def print_json(fields: Mapping[str, Any]) -> None:
    """Print one object. A field that is an iterator is written as it yields, an item a line."""
    write = sys.stdout.write
    for number, (name, value) in enumerate(fields.items()):
        write(f"{',' if number else '{'}\n {json.dumps(name)}: ")
        if isinstance(value, Iterator):
            write("[")
            for count, item in enumerate(value):
                write(f"{',' if count else ''}\n  {json.dumps(item)}")
            write("]")
        else:
            write(json.dumps(value))
    write("\n}\n")
