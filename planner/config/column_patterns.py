"""A prompt, response or message as the config gives it: a column, or text with {columns} in it."""

import string
from collections.abc import Mapping
from functools import cache
from typing import Any

from planfeed.formats.errors import RecordError, brief


def is_pattern(given: str) -> bool:
    return "{" in given


def columns_in(given: str) -> list[str]:
    """The columns that a name or a pattern uses. Raises ValueError if a pattern is malformed.

    >>> columns_in("Q: {question} {{in braces}} {meta.hint}")
    ['question', 'meta.hint']
    """
    return [column for _, column in _parse(given) if column] if is_pattern(given) else [given]


def fill(pattern: str, record: Mapping[str, Any]) -> str:
    return "".join(text + (text_in(record, column) if column else "") for text, column in _parse(pattern))


def text_in(record: Mapping[str, Any], column: str) -> str:
    if type(value := record[column]) not in (str, int, float):
        raise RecordError(f"{column!r} is {brief(value)}, not text or a number")
    return str(value)


@cache
def _parse(pattern: str) -> list[tuple[str, str | None]]:
    """A pattern as pairs: literal text, and the column that follows it, if any."""
    parsed = list(string.Formatter().parse(pattern))
    for _, column, spec, conversion in parsed:
        if column == "" or spec or conversion:
            raise ValueError("braces may hold only the name of a column")
    return [(text, column) for text, column, _, _ in parsed]
