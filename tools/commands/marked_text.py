"""Printing a text with its targets marked, or a record's fields, as `show` and `preview` do."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click

from planfeed.tools.text import printable

# The brackets around a target. Neither pair can come from a text: see `_escaped`.
_BRACKETS = "⟦", "⟧"
_ASCII_BRACKETS = "\\[", "\\]"


def _brackets() -> tuple[str, str]:
    """The brackets that standard output can print."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = "".join(_BRACKETS)
    return _BRACKETS if text.encode(encoding, "ignore").decode(encoding) == text else _ASCII_BRACKETS


def marked_text(shown: Mapping[str, Any], longest_run: int | None = None) -> str:
    """One line, from `text` and `target_characters`. A longer run than `longest_run` loses its middle."""
    opening, closing = _brackets()
    edges = [0, *itertools.chain(*shown["target_characters"]), len(shown["text"])]
    runs = (_shortened(shown["text"][start:end], longest_run) for start, end in itertools.pairwise(edges))
    return "".join(
        opening + run + closing if number % 2 else click.style(run, dim=True)
        for number, run in enumerate(runs)
    )


def sequence_label(side: str | None, number: int, count: int) -> str:
    """What a sequence is called within its record, if it is not the only one. `number` counts from 0."""
    return side or (f"sequence {number + 1} of {count}" if count > 1 else "")


def field_lines(fields: Mapping[str, Any]) -> Iterator[str]:
    return (printable(f"    {name}: {value}") for name, value in fields.items())


def _shortened(text: str, longest: int | None) -> str:
    if longest is None or len(text) <= longest:
        return _escaped(text)
    kept = longest // 3  # at each end
    return f"{_escaped(text[:kept])}\\({len(text) - 2 * kept:,} more characters\\){_escaped(text[-kept:])}"


def _escaped(text: str) -> str:
    """Escape backslashes, control characters and our brackets, so that no two texts print alike."""
    return printable(text.replace("\\", "\\\\")).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")
