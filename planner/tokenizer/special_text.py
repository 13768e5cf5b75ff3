"""Finds the texts that spell a special token, in a small part of the time that tokenizing them takes."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

_START = 3  # characters after a token's first, which are tested before any whole token is


class SpecialText:
    """The spellings of a tokenizer's special tokens.

    >>> SpecialText(["</s>", "[INST]"]).count_in(["a <b>", "</s> [INST]", "[INST]"])
    2
    """

    def __init__(self, spellings: Iterable[str] = ()) -> None:
        # A pattern for each first character, since `re` is fast only at finding a fixed beginning.
        by_first = groupby(sorted(filter(None, spellings)), lambda spelling: spelling[0])
        self._patterns = {first: _pattern(first, [text[1:] for text in group]) for first, group in by_first}

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def count_in(self, texts: Sequence[str]) -> int:
        """How many of the texts hold a special token."""
        found: set[int] = set()
        for first, pattern in self._patterns.items():
            found.update(n for n, text in enumerate(texts) if first in text and pattern.search(text))
        return len(found)


def _pattern(first: str, rests: list[str]) -> re.Pattern[str]:
    # A thousand tokens may share a few beginnings. Testing those first spares trying each at every HTML tag.
    starts = sorted({rest[:_START] for rest in rests})
    any_start, any_rest = ("|".join(map(re.escape, each)) for each in (starts, rests))
    return re.compile(f"{re.escape(first)}(?={any_start})(?:{any_rest})")
