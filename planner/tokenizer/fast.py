"""Tokenizes documents with gigatoken, the extra `fast`, and holds it to the ids of tokenizers, the reference.

Each tokenizer is first tried on hard texts. The reference then encodes the texts that gigatoken may get
wrong, and a sample of each file's others, to compare.
"""

import random
import threading
import time
import warnings
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np
import tokenizers

from planfeed.formats.common.arrays import Array
from planfeed.planner.chat.char_to_token import Encode
from planfeed.planner.tokenizer.gigatoken_adapter import Gigatoken
from planfeed.planner.tokenizer.hard_texts import hard_texts
from planfeed.planner.tokenizer.texts import Texts, as_arrow, as_list

_WORTH_LOADING = 256 << 10  # bytes of text
_LONG_INGEST = 30.0  # seconds
# A file's sample: its first tokens to compare, and the share of all later ones. The reference may be
# a hundred times slower, so even this share takes a twentieth of the time.
_FIRST_SAMPLE = 1000
_SAMPLE_SHARE = 1 / 2000
_UPGRADE = " In an environment with tokenizers 1.x, ingest is many times faster than with this 0.x."


class IdsDifferError(Exception):
    """gigatoken gave other ids than the reference, and is now off. A file that used it starts again."""


class FastTokenizer:
    """gigatoken for one tokenizer. It is loaded once there is enough text, and dropped if it ever differs."""

    def __init__(self, tokenizer_json: str, reference: Encode) -> None:
        self.reference = reference
        self.has_differed = False
        self._tokenizer_json = tokenizer_json
        self._loaded: Gigatoken | None = None
        self._advice: str | None = None  # why it is not used, and what would help
        self._bytes = 0
        self._advise_at: float | None = None
        self._lock = threading.Lock()

    def for_text_of(self, size: int) -> Gigatoken | None:
        """gigatoken, to encode `size` more bytes. None if the reference must, which a long ingest is told."""
        with self._lock:
            self._bytes += size
            if self._bytes >= _WORTH_LOADING and not (self._loaded or self._advice):
                self._load()
            if self._advise_at is not None and time.monotonic() >= self._advise_at:
                self._advise_at = None
                warnings.warn(f"Tokenizing could be faster. {self._advice}", stacklevel=1)
            return self._loaded

    def distrust(self) -> None:
        with self._lock:
            self.has_differed = True
            self._go_without("gigatoken is off, since it gave other ids than tokenizers for a record.")

    def _load(self) -> None:
        if not find_spec("gigatoken"):
            self._go_without(
                'For most BPE tokenizers, `pip install "planfeed[fast]"` gives the same ids sooner.'
            )
            return
        try:
            self._loaded = Gigatoken(self._tokenizer_json)
            texts = hard_texts(self._loaded.added_tokens)
            problem = _first_difference(self._loaded, self.reference, texts)
        except Exception as error:  # The libraries raise plain `Exception`.
            problem = str(error).partition("\n")[0]
        if problem is not None:
            self._go_without(f"gigatoken cannot stand in for this tokenizer ({problem}).")

    def _go_without(self, reason: str) -> None:
        self._loaded = None
        self._advice = reason + (_UPGRADE if tokenizers.__version__.startswith("0.") else "")
        self._advise_at = time.monotonic() + _LONG_INGEST


def _first_difference(fast: Gigatoken, reference: Encode, texts: list[str]) -> str | None:
    lengths, tokens, is_doubtful = fast.encode(as_arrow(texts))
    expected = _each_text(*reference(texts))
    for text, ids, right, skip in zip(texts, _each_text(lengths, tokens), expected, is_doubtful, strict=True):
        if not skip and not np.array_equal(ids, right):
            return f"it gives other ids for {text[:40]!a}"
    return None


def _each_text(lengths: Array, tokens: Array) -> list[Array]:
    return np.split(tokens, np.cumsum(lengths)[:-1])


class FileEncoder:
    """Encodes the documents of one file, on any threads, and compares a sample with the reference's ids."""

    def __init__(self, fast: FastTokenizer) -> None:
        self._fast = fast
        self._is_used = False
        self._tokens_owed = float(_FIRST_SAMPLE)  # to the sample
        self._random = random.Random(0)
        self._lock = threading.Lock()

    def encode(self, texts: Texts, spelled: Sequence[int]) -> tuple[Array, Array] | None:
        """The reference's lengths and ids. None if it must make them itself, and find any bad record.

        `spelled` lists the texts that spell a special token.
        """
        try:
            return self._encode(texts, spelled)
        except (IdsDifferError, Warning):
            raise
        except Exception:  # A text is not Unicode, or a library refuses it.
            return None

    def check_trust(self) -> None:
        if self._is_used and self._fast.has_differed:
            raise IdsDifferError

    def _encode(self, texts: Texts, spelled: Sequence[int]) -> tuple[Array, Array] | None:
        self.check_trust()
        fast = self._fast.for_text_of(sum(map(len, texts)) if isinstance(texts, list) else texts.nbytes)
        if fast is None:
            return None
        self._is_used = True
        texts = as_arrow(texts)
        lengths, tokens, is_doubtful = fast.encode(texts)
        is_doubtful[list(spelled)] = True
        starts = np.append(0, np.cumsum(lengths))

        if sample := self._sample(lengths, np.flatnonzero(~is_doubtful)):
            expected = _each_text(*self._fast.reference(as_list(texts.take(sample))))
            if not all(map(np.array_equal, expected, (tokens[starts[n] : starts[n + 1]] for n in sample))):
                self._fast.distrust()
                raise IdsDifferError

        if not is_doubtful.any():
            return lengths, tokens
        doubtful = np.flatnonzero(is_doubtful)
        lengths[doubtful], right = self._fast.reference(as_list(texts.take(doubtful)))
        parts = np.split(tokens, np.stack([starts[doubtful], starts[doubtful + 1]], axis=1).ravel())
        parts[1::2] = _each_text(lengths[doubtful], right)
        return lengths, np.concatenate(parts)

    def _sample(self, lengths: Array, candidates: Array) -> list[int]:
        """Draw texts until the file's sample has its share of the tokens so far."""
        with self._lock:
            self._tokens_owed += _SAMPLE_SHARE * lengths.sum()
            sample = []
            left = candidates.tolist() if self._tokens_owed > 0 else []
            while left and self._tokens_owed > 0:
                sample.append(left.pop(self._random.randrange(len(left))))
                self._tokens_owed -= lengths[sample[-1]] + 1
            return sample
