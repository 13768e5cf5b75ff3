"""Turns character ranges of a text into token ranges, without the offsets that tokenizers 1.x lacks.

Each token id has a spelling in bytes. Adding up the lengths of the spellings gives the byte at which each
token ends, and a range then covers the tokens that overlap its bytes. Here "Hi there" is three tokens,
which end at bytes 2, 5 and 8. The characters 3 to 8, "there", overlap tokens 1 and 2:

>>> locator = TokenLocator([b"Hi", b" th", b"ere"], encode=None)
>>> locator.token_ranges("Hi there", np.array([0, 1, 2]), [(3, 8)])
[(1, 3)]

That works as it is when the spellings add up to the text. Some tokenizers change the text, by normalizing it
or by adding or dropping spaces. A character's byte offset is then measured by encoding the text before it.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import RecordError

_CONTEXT = 64  # characters before a boundary that may change how the text after it is spelled
_TOKENS_PER_JOIN = 1 << 16  # `bytes.join` takes 80 bytes of memory for each item.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Takes texts. Returns the number of tokens in each, and all their ids end to end.
Encode = Callable[[list[str]], tuple[Array, Array]]


def vocabulary_of(spec: Mapping[str, Any]) -> dict[str, int]:
    """The id of each token of the model in a tokenizer.json."""
    vocabulary = spec["model"].get("vocab", {})
    if isinstance(vocabulary, list):  # Unigram lists [token, score] in the order of ids.
        return {token: number for number, (token, _) in enumerate(vocabulary)}
    return cast(dict[str, int], vocabulary)


def spell_vocabulary(spec: Mapping[str, Any]) -> list[bytes]:
    """The bytes that each id stands for, given the content of a tokenizer.json."""
    model = spec["model"]
    steps = json.dumps([spec.get(part) for part in ("normalizer", "pre_tokenizer", "decoder")])
    prefix = model.get("continuing_subword_prefix") or ""
    suffix = model.get("end_of_word_suffix") or ""
    # Byte-level vocabularies write the unprintable bytes as the characters from U+0100 on.
    unprintable = {256 + n: byte for n, byte in enumerate([*range(33), *range(127, 161), 173])}

    def spell(token: str) -> bytes:
        token = token.removeprefix(prefix).removesuffix(suffix) or token
        if model.get("byte_fallback") and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if '"ByteLevel"' in steps:
            return token.translate(unprintable).encode("latin-1", "replace")
        return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    known = {number: spell(token) for token, number in vocabulary_of(spec).items()}
    known |= {token["id"]: token["content"].encode() for token in spec.get("added_tokens") or []}
    return [known.get(number, b"?") for number in range(max(known, default=0) + 1)]


class TokenLocator:
    """Finds the tokens that spell parts of a text."""

    def __init__(self, spellings: Sequence[bytes], encode: Encode) -> None:
        self._spellings = np.array(spellings, object)
        self._widths = np.array(list(map(len, spellings)))
        self._encode = encode

    def token_ranges(self, text: str, ids: Array, ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """For each character range, the range of `ids` that overlaps it. The ranges must be in order."""
        boundaries = [0, *(boundary for each in ranges for boundary in each), len(text)]
        token_ends = self._widths.take(ids, mode="clip").cumsum()
        if self._spell(ids) == text.encode():
            widths = (len(text[start:end].encode()) for start, end in pairwise(boundaries))
            offsets = boundaries if text.isascii() else [0, *accumulate(widths)]
        else:
            offsets = self._measure_offsets(text, boundaries)
            if offsets[-1] != (token_ends[-1] if len(token_ends) else 0):
                raise RecordError("the tokenizer changes the text too much to tell where the responses are")
        # `offsets` is [0, start, end, start, end, ..., total].
        firsts = token_ends.searchsorted(offsets[1:-1:2], "right").tolist()
        lasts = token_ends.searchsorted(offsets[2:-1:2], "left").tolist()
        return [(first, min(last + 1, len(ids))) for first, last in zip(firsts, lasts, strict=True)]

    def _spell(self, ids: Array) -> bytes:
        chunks = (ids[at : at + _TOKENS_PER_JOIN] for at in range(0, len(ids), _TOKENS_PER_JOIN))
        return b"".join(b"".join(self._spellings.take(chunk, mode="clip").tolist()) for chunk in chunks)

    def _measure_offsets(self, text: str, boundaries: list[int]) -> list[int]:
        """The offset of each boundary in the bytes that the text's tokens spell.

        Encoding the whole text before each boundary would take quadratic time. So the characters just before
        each section are encoded twice, without the section and with it, and the difference is its width.
        """
        windows = []
        for start, end in pairwise(boundaries):
            context_start = max(start - _CONTEXT, 0)
            windows += [text[context_start:start], text[context_start:end]]
        lengths, ids = self._encode(windows)
        token_offsets = np.append(0, self._widths.take(ids, mode="clip").cumsum())
        window_widths = np.diff(token_offsets[np.append(0, lengths.cumsum())])
        section_widths = window_widths[1::2] - window_widths[::2]
        return [0, *section_widths.cumsum().tolist()]
