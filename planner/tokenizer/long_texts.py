"""Guards against running out of memory while tokenizing a very long text.

The tokenizers library takes up to 300 bytes for each byte of a text, and aborts the process if an allocation
fails. Splitting a text could change its ids, so a text that does not fit is refused.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.machine import spare_memory
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.chat.char_to_token import Encode

SMALLER_RECORDS = "cut the file into smaller records, as `records: paragraph` does for plain text"

_UNCHECKED_BYTES = 64 << 20  # A text that needs less memory than this is not worth an estimate.
_SAMPLES = 32
_SAMPLE_CHARACTERS = 256


class TextTooLongError(PlanfeedError):
    """A text does not fit in memory. That depends on the machine, so `on_error: skip` must not skip it."""


@dataclass(frozen=True)
class Cost:
    """The bytes of address space that a tokenizer takes while it encodes one text."""

    per_byte: int
    per_token: int


def within_memory(encode: Encode, cost: Cost) -> Encode:
    """Wrap `encode` so that it first waits for the memory that the longest text needs, or refuses it."""

    def guarded(texts: list[str]) -> tuple[Array, Array]:
        longest = max(texts, key=len, default="")
        if len(longest) * cost.per_byte < _UNCHECKED_BYTES:
            return encode(texts)
        with _RESERVATIONS.reserving(_estimate(longest, encode, cost), len(longest)):
            return encode(texts)

    return guarded


def _estimate(text: str, encode: Encode, cost: Cost) -> int:
    """The memory that encoding a text needs, scaled up from evenly spaced samples of it."""
    samples = [text[at : at + _SAMPLE_CHARACTERS] for at in range(0, len(text), len(text) // _SAMPLES)]
    joined = "".join(samples)
    _, tokens = encode(samples)
    return (cost.per_byte * len(joined.encode()) + cost.per_token * len(tokens)) * len(text) // len(joined)


class _Reservations:
    """Makes threads with long texts wait for one another, unless the process has memory for them all."""

    def __init__(self) -> None:
        self._reserved = 0
        self._changed = threading.Condition()

    @contextmanager
    def reserving(self, size: int, characters: int) -> Iterator[None]:
        with self._changed:
            while self._reserved + size > (spare := spare_memory()):
                if not self._reserved:
                    raise TextTooLongError(
                        f"Tokenizing a text of {characters:,} characters may need {size:,} bytes, and this "
                        f"process has {spare:,} to spare. Give it more memory, or {SMALLER_RECORDS}."
                    )
                self._changed.wait()
            self._reserved += size
        try:
            yield
        finally:
            with self._changed:
                self._reserved -= size
                self._changed.notify_all()


_RESERVATIONS = _Reservations()
