"""From places in a text to places in its tokens, without the offsets that tokenizers 1.x lacks.

Each token has a spelling, so the tokens of a text are a ruler. Most spell the text itself, and a place
on the ruler is then a count of bytes. Where the tokenizer changes the text, by normalizing it or by
adding or dropping spaces, the text up to a place is measured by encoding it.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import RecordError

_CONTEXT = 64  # characters before a place that may change how the text after it is spelled
_JOINED = 1 << 16  # tokens at a time, since `bytes.join` takes 80 bytes for each piece
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def spell_vocabulary(spec: Mapping[str, Any]) -> list[bytes]:
    """The text that each id of a tokenizer.json stands for."""
    model = spec["model"]
    pieces = model.get("vocab", {})
    if isinstance(pieces, list):  # Unigram
        pieces = {piece: number for number, (piece, _) in enumerate(pieces)}
    steps = json.dumps([spec.get(part) for part in ("normalizer", "pre_tokenizer", "decoder")])
    prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    # Byte-level vocabularies write the unprintable bytes as the characters from U+0100 on.
    unprintable = {256 + n: byte for n, byte in enumerate([*range(33), *range(127, 161), 173])}

    def spell(piece: str) -> bytes:
        piece = piece.removeprefix(prefix).removesuffix(suffix) or piece
        if model.get("byte_fallback") and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if '"ByteLevel"' in steps:
            return piece.translate(unprintable).encode("latin-1", "replace")
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    known = {number: spell(piece) for piece, number in pieces.items()}
    known |= {token["id"]: token["content"].encode() for token in spec.get("added_tokens") or []}
    return [known.get(number, b"?") for number in range(max(known, default=0) + 1)]


class Ruler:
    def __init__(
        self, spellings: Sequence[bytes], encode: Callable[[list[str]], tuple[Array, Array]]
    ) -> None:
        self._spellings = np.array(spellings, object)
        self._widths = np.array(list(map(len, spellings)))
        self._encode = encode

    def cover(self, text: str, ids: Array, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """For each span of the text's characters, in order, the span of its tokens that overlap it."""
        cuts = [0, *(place for span in spans for place in span), len(text)]
        ends = self._widths.take(ids, mode="clip").cumsum()
        if self._spell(ids) == text.encode():
            widths = (len(text[start:end].encode()) for start, end in pairwise(cuts))
            places = cuts if text.isascii() else [0, *accumulate(widths)]
        else:
            places = self._measure(text, cuts)
            if places[-1] != (ends[-1] if len(ends) else 0):
                raise RecordError("the tokenizer changes the text too much to tell where the responses are")
        firsts = ends.searchsorted(places[1:-1:2], "right").tolist()
        lasts = ends.searchsorted(places[2:-1:2], "left").tolist()
        return [(first, min(last + 1, len(ids))) for first, last in zip(firsts, lasts, strict=True)]

    def _spell(self, ids: Array) -> bytes:
        runs = (ids[at : at + _JOINED] for at in range(0, len(ids), _JOINED))
        return b"".join(b"".join(self._spellings.take(run, mode="clip").tolist()) for run in runs)

    def _measure(self, text: str, cuts: list[int]) -> list[int]:
        """The width of the text up to each cut: the sum of what each piece adds to the words before it."""
        windows = [text[max(a - _CONTEXT, 0) : end] for a, b in pairwise(cuts) for end in (a, b)]
        lengths, ids = self._encode(windows)
        totals = np.append(0, self._widths.take(ids, mode="clip").cumsum())[np.append(0, lengths.cumsum())]
        without, with_piece = np.diff(totals).reshape(-1, 2).T
        return [0, *(with_piece - without).cumsum().tolist()]
