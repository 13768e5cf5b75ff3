"""A file at a URL as a file object, which fetches only the ranges that are read."""

import io
from typing import Any, BinaryIO

from planfeed.formats.storage.remote import Remote

_LEAST_REQUEST = 1 << 19  # bytes


def open_by_range(path: Remote) -> BinaryIO:
    """Open a file to read a part of it. No checksum covers the bytes, so nothing may be trained on them."""
    return io.BufferedReader(_RangedFile(path), _LEAST_REQUEST)


class _RangedFile(io.RawIOBase):
    def __init__(self, path: Remote) -> None:
        self._path = path
        self._size = path.stat().st_size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(f"there is no byte {position:,}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._path.read(self._position, min(self._position + len(buffer), self._size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
