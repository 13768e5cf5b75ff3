"""The text on which two tokenizing libraries are likely to differ: texts to try, and characters to avoid."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import lean_kernel

_PLANES_IN_USE = 0x20000  # code points. Those above are rare, and all count as doubtful.
_MOST_ADDED = 64  # added tokens that are tried, of those with the same flags
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")

_WORDS = (
    *("Hello", "world's", "DON'T", "we'LL", "i'\u017f", "'tis", "camelCaseHTTPName", "snake_case", "x86"),
    *("1234567", "3.14159", "1,000", "\u0663\u0664\u0665\u0666", "x\u00b2", "\u00bd", "\u2167"),
    *("...", "?!", "a/b/", "<p>", "();", "$5", "\\n", "\0", "\x1b[0m", "\x7f", "<0x41>", "\u2581", "\u0120"),
    *("na\u00efve", "cafe\u0301", "a\u0323\u0307\u0334", "\u212b", "\ufb01n", "\uff21\uff11", "\u0130\u00df"),
    *("Привет", "Ελλάδα", "مَرْحَبًا", "שָׁלוֹם", "हिन्दी", "ภาษาไทย", "한국어", "\u1112\u1161\u11ab"),
    *("東京タワーへ行く。", "中文abc", "🙂", "👩\u200d💻", "❤\ufe0f", "🇫🇷", "\ufeff", "\ufffd", "\ue000"),
)
_GAPS = (
    "",
    " ",
    "  ",
    "\t",
    "\n",
    "\n\n",
    "\r\n",
    " \n ",
    "\n    ",
    "\x0b",
    "\x1c",
    "\x85",
    "\xa0",
    "\u3000",
)


def hard_texts(added_tokens: Sequence[Mapping[str, Any]]) -> list[str]:
    """Words of many kinds and the tokenizer's added tokens, alone and between all kinds of white space."""
    by_flags = defaultdict(list)
    for token in added_tokens:
        by_flags[tuple(map(token.get, _FLAGS))].append(token["content"])
    words = [
        *_WORDS,
        *(word for alike in by_flags.values() for word in alike[:: len(alike) // _MOST_ADDED + 1]),
    ]
    between_gaps = ["".join(gap + word for gap in _GAPS) + " a" for word in words]
    neighbours = [first + second for first, second in zip(words, words[7:] + words[:7], strict=True)]
    runs = [each * count for each in " \n=a1é" for count in (2, 3, 4, 15, 16, 17, 65, 300)]
    endings = [f"a{gap}" for gap in _GAPS]
    return [*words, *_GAPS, *between_gaps, *neighbours, *runs, *endings, *_overlaps(added_tokens)]


def _overlaps(added_tokens: Sequence[Mapping[str, Any]]) -> list[str]:
    """Texts in which an added token that tokenizers seeks first starts inside one that it seeks later."""
    first = [token["content"] for token in added_tokens if not token.get("normalized")]
    later = [token["content"] for token in added_tokens if token.get("normalized")]
    by_start = {word[:length]: word for word in first for length in range(1, len(word) + 1)}
    return [
        word[:at] + by_start[word[at:]]
        for word in later
        for at in range(1, len(word))
        if word[at:] in by_start
    ]


def doubtful_characters(*, with_numerals: bool) -> Array:
    """For each code point, whether two libraries may treat it differently. The last is for all later ones.

    Each library has the tables of some version of Unicode. They agree on the characters of version 3.2,
    and on later symbols that do not decompose, which they all treat as they treat an unassigned one.
    """

    def is_doubtful(character: str) -> bool:
        category = unicodedata.category(character)
        if with_numerals and category[0] == "N":
            return True
        if unicodedata.ucd_3_2_0.category(character) != "Cn":
            return False
        return category[0] not in "PS" or bool(unicodedata.decomposition(character))

    return np.array([*map(is_doubtful, map(chr, range(_PLANES_IN_USE))), True])


@lean_kernel
def mark_doubtful(data: Array, offsets: Array, doubtful: Array, is_marked: Array) -> None:
    """Mark each text that has a doubtful character outside ASCII. `data` is valid UTF-8."""
    for number in range(len(is_marked)):
        text = data[offsets[number] : offsets[number + 1]]
        bits = np.uint8(0)
        for at in range(len(text)):
            bits = np.uint8(bits | text[at])
        if bits < 0x80:
            continue
        for at in range(len(text)):
            if text[at] >= 0xC0:
                more = 1 + (text[at] >= 0xE0) + (text[at] >= 0xF0)  # bytes after the first
                code = int64(text[at]) & (0x3F >> more)
                for later in range(at + 1, at + 1 + more):
                    code = (code << 6) | (int64(text[later]) & 0x3F)
                is_marked[number] |= doubtful[min(code, len(doubtful) - 1)]
