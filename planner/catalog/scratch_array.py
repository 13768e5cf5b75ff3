"""Arrays that grow in a nameless file, and are then mapped. Only a few chunks are ever in memory."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import SerialWorker
from planfeed.formats.storage.npy import map_open_file

# Linux can cache and map writes of this size as huge pages, which halves the cost of a random read.
_CHUNK_BYTES = 2 << 20
_CHUNKS_QUEUED = 2  # for the writing thread
_SORTED_AT_ONCE = 1 << 18  # items


class Scratch(ExitStack):
    """An array to append to, which a thread writes to a temporary file in `folder`."""

    def __init__(self, folder: Path, dtype: DTypeLike) -> None:
        super().__init__()
        self.count = 0  # items so far
        self._dtype = np.dtype(dtype)
        self._file = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._writer = self.enter_context(SerialWorker("scratch", _CHUNKS_QUEUED))
        self._chunk = np.empty(_CHUNK_BYTES, np.uint8)
        self._filled = 0  # bytes of the chunk

    def append(self, array: Array) -> None:
        """Copy items to the end. The caller may reuse `array` afterwards."""
        self.count += len(array)
        data = np.ascontiguousarray(array, self._dtype.base).reshape(-1).view(np.uint8)
        while self._filled + len(data) >= _CHUNK_BYTES:
            room = _CHUNK_BYTES - self._filled
            self._chunk[self._filled :] = data[:room]
            data = data[room:]
            self._writer.call(self._write, self._chunk)
            self._chunk = np.empty(_CHUNK_BYTES, np.uint8)
            self._filled = 0
        self._chunk[self._filled : self._filled + len(data)] = data
        self._filled += len(data)

    def finish(self) -> Array:
        """Map all the items, read-only. The map stays valid after the `with` block."""
        self._writer.wait()
        self._write(self._chunk[: self._filled])
        self._file.flush()
        return np.frombuffer(map_open_file(self._file), self._dtype)

    def _write(self, chunk: Array) -> None:
        self._file.write(chunk.data)


class GroupedScratch(ExitStack):
    """An array to append to, whose items each have a group, and end up sorted by it."""

    def __init__(self, folder: Path, dtype: DTypeLike, groups: int) -> None:
        super().__init__()
        self._items = self.enter_context(Scratch(folder, dtype))
        self._groups = self.enter_context(Scratch(folder, np.min_scalar_type(groups)))  # for a radix sort
        self._sorted = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._sizes = np.zeros(groups, np.int64)

    def append(self, items: Array, groups: Array) -> None:
        self._items.append(items)
        self._groups.append(groups)
        self._sizes += np.bincount(groups, minlength=len(self._sizes))

    def first_positions(self) -> Array:
        """Where each group starts, once the items are sorted."""
        return np.asarray(np.cumsum(self._sizes) - self._sizes)

    def finish(self) -> Array:
        """Map all the items, group after group, and within a group in the order of appending."""
        items = self._items.finish()
        groups = self._groups.finish()
        next_positions = self.first_positions()
        for start in range(0, len(items), _SORTED_AT_ONCE):
            chunk = slice(start, start + _SORTED_AT_ONCE)
            in_order = items[chunk].take(np.argsort(groups[chunk], kind="stable"))
            counts = np.bincount(groups[chunk], minlength=len(self._sizes))
            ends = np.cumsum(counts)
            for group in np.flatnonzero(counts).tolist():
                self._sorted.seek(next_positions[group] * items.itemsize)
                self._sorted.write(in_order[ends[group] - counts[group] : ends[group]].data)
            next_positions += counts
        self._sorted.flush()
        return np.frombuffer(map_open_file(self._sorted), items.dtype)
