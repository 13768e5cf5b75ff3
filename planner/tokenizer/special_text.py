"""Finds the texts that spell a special token, in a small part of the time that tokenizing them takes."""

import re
from collections.abc import Iterable
from itertools import groupby

import pyarrow.compute as pc

from planfeed.planner.tokenizer.texts import Texts, as_list

_START = 3  # characters after a token's first, which are tested before any whole token is


class SpecialText:
    """The spellings of a tokenizer's special tokens.

    >>> SpecialText(["</s>", "[INST]"]).find_in(["a <b>", "</s> [INST]", "[INST]"])
    [1, 2]
    """

    def __init__(self, spellings: Iterable[str] = ()) -> None:
        spellings = sorted(filter(None, spellings))
        starts = {"".join(f"\\x{{{ord(each):x}}}" for each in text[: 1 + _START]) for text in spellings}
        self._any_start = "|".join(sorted(starts))  # for Arrow's regular expressions
        # A pattern for each first character, since `re` is fast only at finding a fixed beginning.
        by_first = groupby(spellings, lambda spelling: spelling[0])
        self._patterns = {first: _pattern(first, [text[1:] for text in group]) for first, group in by_first}

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def find_in(self, texts: Texts) -> list[int]:
        """The positions of the texts that hold a special token."""
        if self and not isinstance(texts, list):
            likely = pc.indices_nonzero(pc.match_substring_regex(texts, self._any_start))
            return [likely[n].as_py() for n in self.find_in(as_list(texts.take(likely)))]
        found: set[int] = set()
        for first, pattern in self._patterns.items():
            found.update(n for n, text in enumerate(texts) if first in text and pattern.search(text))
        return sorted(found)


def _pattern(first: str, rests: list[str]) -> re.Pattern[str]:
    # A thousand tokens may share a few beginnings. Testing those first spares trying each at every HTML tag.
    starts = sorted({rest[:_START] for rest in rests})
    any_start, any_rest = ("|".join(map(re.escape, each)) for each in (starts, rests))
    return re.compile(f"{re.escape(first)}(?={any_start})(?:{any_rest})")
