"""Hashes of a payload's pages, so that any part of it can be checked without the rest."""

import tempfile
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import numpy as np
import xxhash

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import explaining
from planfeed.formats.storage.locations import Location, consume
from planfeed.formats.storage.npy import map_open_file, npy_header

_Size = TypeVar("_Size", int, Array)
_Watch: TypeAlias = Callable[[int, memoryview], None]

PAGE_BYTES = 4088  # With its hash, a page fills one block of a disk.
PAGES = "pages.npy"
HASH_BYTES = 8
FIRST_HASH = len(npy_header(np.dtype("<i8"), (0,)))  # its byte in that file, for any number of pages


def page_hashes(data: bytes | memoryview) -> Array:
    """The last page may be short."""
    view, hash_of = memoryview(data), xxhash.xxh3_64_intdigest
    hashes = [hash_of(view[at : at + PAGE_BYTES]) for at in range(0, len(view), PAGE_BYTES)]
    return np.array(hashes, "<u8").view("<i8")


def spot_pages(size: int) -> set[int]:
    """A few pages that tell a file from another of its size: the first, the middle one and the last."""
    last = (size - 1) // PAGE_BYTES
    return {0, last // 2, last} if size else set()


def cache_cost(size: _Size) -> _Size:
    """What a block of that size counts for in a cache: its pages, and its share of the bookkeeping."""
    cost: _Size = -(-size // PAGE_BYTES) * 4096 + 128
    return cost


class PayloadHasher:
    """A payload's digest, as `file_digest` gives it, and its pages' hashes, from pieces of any size."""

    def __init__(self, keep: Callable[[bytes], object], watch: _Watch | None = None) -> None:
        """`keep` is given the hashes. `watch` sees the bytes in runs of pages, and where each starts."""
        self._keep, self._watch = keep, watch
        self._state, self._rest, self._done = xxhash.xxh3_128(), b"", 0

    def add(self, piece: bytes | memoryview) -> None:
        data = np.frombuffer(piece, np.uint8).data
        lacking = -len(self._rest) % PAGE_BYTES  # Only the page that two pieces share is copied.
        self._rest, data = self._rest + data[:lacking], data[lacking:]
        if len(self._rest) == PAGE_BYTES:
            self._hash(memoryview(self._rest))
            self._rest = b""
        whole = len(data) - len(data) % PAGE_BYTES
        self._hash(data[:whole])
        self._rest += data[whole:]

    def finish(self) -> str:
        self._hash(memoryview(self._rest))
        return self._state.hexdigest()

    def _hash(self, run: memoryview) -> None:
        self._state.update(run)
        self._keep(page_hashes(run).tobytes())
        if self._watch:
            self._watch(self._done, run)
        self._done += len(run)


def hash_payload(
    path: Location, on_read: Callable[[int], None] = lambda _: None, watch: _Watch | None = None
) -> tuple[str, Array]:
    """A file's digest and its pages' hashes. After a bad transfer, `watch` starts again at 0."""

    def hash_all(pieces: Iterator[bytes]) -> tuple[str, Array]:
        with explaining("write to", tempfile.gettempdir()):
            hashes = tempfile.TemporaryFile()  # noqa: SIM115
        with hashes:
            hasher = PayloadHasher(hashes.write, watch)
            for piece in pieces:
                on_read(len(piece))
                hasher.add(piece)
            digest = hasher.finish()
            hashes.flush()
            return digest, map_open_file(hashes).view("<i8")

    return consume(path, hash_all)
