"""Tables, progress bars and JSON on a terminal."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from planfeed.formats.errors import brief
from planfeed.tools.progress import Progress
from planfeed.tools.text import printable

_LONGEST_VALUE = 300  # characters. JSON and Parquet have all of it.


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, with the first column aligned left. No cell is cut to fit the terminal."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for first, *rest in cells:
        padded = [" " * (width - cell_len(cell)) + cell for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first + " " * (widths[0] - cell_len(first)), *padded]))
    return lines


def columns_text(columns: Mapping[str, Any]) -> str:
    """A record's stored columns, for the end of its line. Text is quoted, so it cannot pass for a column."""
    return printable("".join(f"  {name}={brief(value, _LONGEST_VALUE)}" for name, value in columns.items()))


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each phase, on standard error if that is a terminal."""
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    bars = Bars(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    tasks: dict[str, TaskID] = {}

    def update(phase: str, done: float, total: float | None) -> None:
        if phase not in tasks:
            tasks[phase] = bars.add_task(phase)
        bars.update(tasks[phase], completed=done, total=total)

    with bars:
        yield update


def print_json(fields: Mapping[str, Any]) -> None:
    """Print one object. A field that is an iterator is streamed, one item a line."""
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
