"""Hashes of a payload's pages, so that any range of it can be checked without the rest."""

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
FIRST_HASH = len(npy_header(np.dtype("<i8"), (0,)))  # the offset of the first hash in pages.npy
_BOOKKEEPING_BYTES = 128  # for each block in a cache


def page_hashes(data: bytes | memoryview) -> Array:
    """Hash each page of some bytes. The last page may be short."""
    view = memoryview(data)
    hash_of = xxhash.xxh3_64_intdigest
    hashes = [hash_of(view[at : at + PAGE_BYTES]) for at in range(0, len(view), PAGE_BYTES)]
    return np.array(hashes, "<u8").view("<i8")


def spot_pages(size: int) -> set[int]:
    """A few pages that tell a file from another of its size: the first, the middle one and the last."""
    last = (size - 1) // PAGE_BYTES
    return {0, last // 2, last} if size else set()


def cache_cost(size: _Size) -> _Size:
    """The bytes of a cache that a block of this size takes: its pages, their hashes and its bookkeeping."""
    cost: _Size = -(-size // PAGE_BYTES) * (PAGE_BYTES + HASH_BYTES) + _BOOKKEEPING_BYTES
    return cost


class PayloadHasher:
    """Computes a payload's file digest and its pages' hashes in one pass, from chunks of any size."""

    def __init__(self, keep: Callable[[bytes], object], watch: _Watch | None = None) -> None:
        """`keep` is called with the hashes' bytes, and `watch` with each run of pages and its offset."""
        self._keep = keep
        self._watch = watch
        self._state = xxhash.xxh3_128()
        self._rest = b""  # the start of a page that is not yet complete
        self._done = 0  # bytes hashed

    def add(self, chunk: bytes | memoryview) -> None:
        data = np.frombuffer(chunk, np.uint8).data
        lacking = -len(self._rest) % PAGE_BYTES  # Only the page that two chunks share is copied.
        self._rest += data[:lacking]
        data = data[lacking:]
        if len(self._rest) == PAGE_BYTES:
            self._hash(memoryview(self._rest))
            self._rest = b""
        whole = len(data) - len(data) % PAGE_BYTES
        self._hash(data[:whole])
        self._rest += data[whole:]

    def finish(self) -> str:
        """Hash the last page, and return the digest."""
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

    def hash_all(chunks: Iterator[bytes]) -> tuple[str, Array]:
        with explaining("write to", tempfile.gettempdir()):
            hashes = tempfile.TemporaryFile()  # noqa: SIM115
        with hashes:
            hasher = PayloadHasher(hashes.write, watch)
            for chunk in chunks:
                on_read(len(chunk))
                hasher.add(chunk)
            digest = hasher.finish()
            hashes.flush()
            return digest, map_open_file(hashes).view("<i8")

    return consume(path, hash_all)
