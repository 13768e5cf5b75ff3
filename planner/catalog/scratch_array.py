"""Arrays that grow in a nameless file, and are then mapped. Only a few pieces are ever in memory."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.threads import SerialWorker
from planfeed.formats.storage.npy import map_open_file

# Linux can keep and map what is written in such pieces as huge pages, which halves the cost of a random read.
_PIECE_BYTES = 2 << 20
_PIECES_BEHIND = 2


class Scratch(ExitStack):
    """The writing is done on a thread. A map stays valid after the `with` block."""

    def __init__(self, folder: Path, dtype: DTypeLike) -> None:
        super().__init__()
        self.count = 0  # items so far
        self._dtype = np.dtype(dtype)
        self._file = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._writer = self.enter_context(SerialWorker("scratch", _PIECES_BEHIND))
        self._piece, self._filled = np.empty(_PIECE_BYTES, np.uint8), 0

    def append(self, array: Array) -> None:
        """The caller may change `array` at once."""
        self.count += len(array)
        data = np.ascontiguousarray(array, self._dtype.base).reshape(-1).view(np.uint8)
        while len(data) >= (room := _PIECE_BYTES - self._filled):
            self._piece[self._filled :], data = data[:room], data[room:]
            self._writer.call(self._write, self._piece)
            self._piece, self._filled = np.empty(_PIECE_BYTES, np.uint8), 0
        self._piece[self._filled : self._filled + len(data)] = data
        self._filled += len(data)

    def finish(self) -> Array:
        """All the items, read-only."""
        self._writer.wait()
        self._write(self._piece[: self._filled])
        self._file.flush()
        return np.frombuffer(map_open_file(self._file), self._dtype)

    def _write(self, piece: Array) -> None:
        self._file.write(piece.data)
