"""gigatoken, fitted to a tokenizer.json and to Arrow's buffers. It says which texts it may have got wrong."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array, read_only
from planfeed.planner.tokenizer.hard_texts import doubtful_characters, mark_doubtful

# gigatoken encodes a "parallel" batch that is smaller than this on the caller's thread, with a cache that is
# free. Batches that are not "parallel" wait for one another.
_BYTES_A_CALL = 2 << 20
# Its caches of words have no bound, so it is loaded anew once any thread has given it this much.
_BYTES_A_LOAD = 512 << 20
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
# How a byte-level vocabulary spells the 256 bytes.
_BYTE_SPELLINGS = [*map(chr, [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)])]


class Gigatoken:
    def __init__(self, tokenizer_json: str) -> None:
        """Raises ImportError without the extra, and what gigatoken raises for a tokenizer that it lacks."""
        spec = msgspec.json.decode(tokenizer_json)
        vocabulary = spec["model"]["vocab"]
        added = spec.get("added_tokens") or []
        self.added_tokens = [token for token in added if not token.get("special")]  # The others stay text.
        spec["added_tokens"] = self.added_tokens

        # Of a merge that is listed twice, it would take the first rank, and tokenizers takes the last.
        merges = {
            each if isinstance(each, str) else tuple(each): each for each in spec["model"]["merges"][::-1]
        }
        spec["model"]["merges"] = list(merges.values())[::-1]

        # It needs a token for every byte. A text that gets one of these stand-ins is doubtful.
        self._first_stand_in = 1 + max([*vocabulary.values(), *(token["id"] for token in added)])
        missing = [] if spec["model"].get("byte_fallback") else sorted({*_BYTE_SPELLINGS} - vocabulary.keys())
        vocabulary.update(zip(missing, itertools.count(self._first_stand_in)))
        self._has_stand_ins = bool(missing)

        # It cannot set each digit apart, as SmolLM2 and StarCoder do, so it gets texts that are cut there.
        steps = (spec.get("pre_tokenizer") or {}).get("pretokenizers", [])
        self._cuts_digits = len(steps) == 2 and steps[0] == _EACH_DIGIT and not spec.get("normalizer")
        if self._cuts_digits:
            spec["pre_tokenizer"] = steps[1]

        self._spec = msgspec.json.encode(spec)
        self._load()
        self._doubtful = doubtful_characters(with_numerals=self._cuts_digits)
        self._lock = threading.Lock()

    def encode(self, texts: pa.LargeStringArray) -> tuple[Array, Array, Array]:
        """The texts' lengths and ids, and for each text whether its ids are doubtful."""
        _, offsets_buffer, data_buffer = texts.buffers()
        offsets = np.frombuffer(offsets_buffer, np.int64, len(texts) + 1, 8 * texts.offset)
        data = read_only(np.frombuffer(data_buffer, np.uint8)[offsets[0] : offsets[-1]])
        offsets = offsets - offsets[0]

        cuts = _with_cuts_at_digits(data, offsets) if self._cuts_digits else offsets
        ends, tokens = self._encode_pieces(data, cuts)
        if self._cuts_digits:
            ends = ends[np.searchsorted(cuts, offsets)]

        is_doubtful = np.zeros(len(texts), bool)
        mark_doubtful(data, offsets, self._doubtful, is_doubtful)
        if self._has_stand_ins:
            stand_ins = np.flatnonzero(tokens >= self._first_stand_in)
            is_doubtful[np.searchsorted(ends, stand_ins, side="right") - 1] = True
        return np.diff(ends), tokens, is_doubtful

    def _encode_pieces(self, data: Array, cuts: Array) -> tuple[Array, Array]:
        """Encode the text between each two cuts. Returns where the cuts lie among the ids, and the ids."""
        import awkward

        tokenizer = self._tokenizer_for(len(data))
        ends = np.zeros(len(cuts), np.int64)
        parts = [np.zeros(0, np.int32)]
        for first, last in _calls(cuts):
            offsets = awkward.index.Index64(cuts[first : last + 1] - cuts[first])
            content = awkward.contents.NumpyArray(data[cuts[first] : cuts[last]])
            pieces = awkward.Array(awkward.contents.ListOffsetArray(offsets, content))
            with _panic_as_error():
                ids = tokenizer.encode_batch(pieces, parallel=len(content) < _BYTES_A_CALL).layout
            ends[first : last + 1] = ends[first] + ids.offsets.data
            parts.append(ids.content.data.view(np.int32))
        return ends, parts[1] if len(parts) == 2 else np.concatenate(parts)

    def _tokenizer_for(self, size: int) -> Any:
        with self._lock:
            if self._bytes_by_thread[threading.get_ident()] > _BYTES_A_LOAD:
                self._load()
            self._bytes_by_thread[threading.get_ident()] += size
            return self._tokenizer

    def _load(self) -> None:
        import gigatoken  # an extra, and slow to import

        with _panic_as_error():
            self._tokenizer = gigatoken.Tokenizer.from_json(self._spec)
        self._bytes_by_thread = Counter[int]()


def _calls(cuts: Array) -> Iterator[tuple[int, int]]:
    """The first and last cut of each call. It has under `_BYTES_A_CALL`, unless one piece alone is larger."""
    first = 0
    while first < len(cuts) - 1:
        last = max(first + 1, int(np.searchsorted(cuts, cuts[first] + _BYTES_A_CALL)) - 1)
        yield first, last
        first = last


@contextmanager
def _panic_as_error() -> Iterator[None]:
    """A panic in Rust is no `Exception`, and its class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise RuntimeError(str(error)) from error


def _with_cuts_at_digits(data: Array, offsets: Array) -> Array:
    """The offsets, and the places before and after each ASCII digit, in order and without repeats."""
    is_digit = data - np.uint8(ord("0")) < 10
    is_cut = np.append(is_digit, False)
    is_cut[1:] |= is_digit
    is_cut[offsets] = True
    return np.flatnonzero(is_cut)
