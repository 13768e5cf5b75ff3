"""NPY files that are written a chunk at a time, and mapped only if they have the expected shape."""

import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import DTypeLike

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.storage.locations import Location, read_range

_LENGTH_DIGITS = 21  # the room in a header for the array's length


class NpyWriter:
    """Grows an array of `[n, *trailing]` on disk. `numpy.load` reads it after each `finish`."""

    def __init__(self, path: Path, dtype: DTypeLike, *trailing: int) -> None:
        self.path = path
        self.count = 0
        self._dtype = np.dtype(dtype)
        self._trailing = trailing
        path.write_bytes(bytes(len(self._header())))

    def append(self, array: Array) -> None:
        with self.path.open("ab") as file:
            file.write(np.ascontiguousarray(array, self._dtype).reshape(-1).view(np.uint8).data)
        self.count += len(array)

    def finish(self) -> None:
        with self.path.open("r+b") as file:
            file.write(self._header())

    def _header(self) -> bytes:
        return npy_header(self._dtype, (self.count, *self._trailing))


def npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Write an NPY header. NumPy's own would make a file's bytes depend on NumPy's version."""
    description = npy_format.dtype_to_descr(dtype)
    text = f"{{'descr': {description!r}, 'fortran_order': False, 'shape': {shape!r}, }}"
    # The header has one size for any length of the array, so that it can be rewritten in place.
    longest = len(text) - len(str(shape[0])) + _LENGTH_DIGITS
    # With the 10 bytes before it and its line end, the text is padded to a multiple of 64.
    size = -(-(10 + longest + 1) // 64) * 64 - 10
    return b"\x93NUMPY\x01\x00" + size.to_bytes(2, "little") + text.ljust(size - 1).encode() + b"\n"


def map_file(path: Location) -> Array:
    """Map a file's bytes, read-only. A file at a URL is first downloaded whole."""
    with explaining("read", path), path.open("rb") as file:
        return map_open_file(file)


def map_open_file(file: IO[bytes]) -> Array:
    size = os.fstat(file.fileno()).st_size
    return np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if size else b"", np.uint8)


@dataclass(frozen=True)
class NpyFile:
    """A file that `NpyWriter` wrote, and what it should hold. Nothing in it is parsed."""

    path: Location
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    remedy: str

    @property
    def item_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def check_size(self, found: int) -> None:
        size = len(npy_header(self.dtype, self.shape)) + self.shape[0] * self.item_bytes
        if found != size:
            raise PlanfeedError(
                f"{self.path} is damaged: it has {found:,} bytes instead of {size:,}. {self.remedy}"
            )

    def view(self, data: Array) -> Array:
        """View the file's bytes as the array, after checking their size and header."""
        self.check_size(len(data))
        header = npy_header(self.dtype, self.shape)
        if data[: len(header)].tobytes() != header:
            raise PlanfeedError(
                f"{self.path} is damaged: its header is not that of a {self.shape} array. {self.remedy}"
            )
        return data[len(header) :].view(self.dtype).reshape(self.shape)

    def read(self, first: int, last: int) -> Array:
        """Read items `first:last` by range. Nothing checks their content."""
        start = len(npy_header(self.dtype, self.shape))
        data = read_range(self.path, start + first * self.item_bytes, start + last * self.item_bytes)
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])
