"""Ranges of tokens that come in the order of training, set aside on disk to be read in that of records."""

import os
from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import explaining
from planfeed.planner.explain.token_ranges import TokenRanges

PILE_SIZE = 1 << 16

_ENTRY = np.dtype([("number", "<u4"), ("start", "<u4"), ("end", "<u4")])  # The number counts in its pile.
_READ_BYTES = _ENTRY.itemsize << 18


class Piles:
    """Each range has a number, and each `PILE_SIZE` numbers share a file."""

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix

    def add(self, numbers: Array, starts: Array, ends: Array) -> None:
        piles, in_pile = np.divmod(numbers, PILE_SIZE)
        entries = np.rec.fromarrays([in_pile, starts, ends], dtype=_ENTRY)
        order = np.argsort(piles, kind="stable")
        used, firsts = np.unique(piles[order], return_index=True)
        for pile, own in zip(used.tolist(), np.split(order, firsts)[1:], strict=True):
            with explaining("write to", self._prefix.parent), open(self._path(pile), "ab") as file:
                file.write(entries[own].tobytes())

    def union(self, pile: int) -> TokenRanges:
        """A pile's ranges, with each one's number in the pile as its record."""
        union = TokenRanges.none()
        if os.path.exists(self._path(pile)):
            with open(self._path(pile), "rb") as file:
                while data := file.read(_READ_BYTES):  # Each epoch adds the same ranges again.
                    entries = np.frombuffer(data, _ENTRY)
                    union |= TokenRanges.of(entries["number"], entries["start"], entries["end"])
        return union

    def _path(self, pile: int) -> str:
        return f"{self._prefix}-{pile}"
