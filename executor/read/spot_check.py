"""Checking a few pages of a shard, to tell the planned file from another one of the same size."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import xxhash

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.payloads import Payloads
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.shards.pages import FIRST_HASH, HASH_BYTES, PAGE_BYTES, PAGES, spot_pages
from planfeed.formats.shards.store import shard_name
from planfeed.formats.storage.locations import Location, retries_for
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import rereading

_REQUESTS_AT_ONCE = 16
_HASHES_IN_ONE_READ = 2048


class SpotCheck:
    """Checks shards as a process opens them. A plan may have thousands, so each check must be cheap."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stores = plan.store_folders
        self._retries = retries_for(self._stores[-1])
        # How many shards are worth checking at once.
        self.threads = _REQUESTS_AT_ONCE if isinstance(self._stores[-1], Remote) else 1
        self._stamps: dict[int, int] = {}  # by shard: a hash of the inode and times of the file that passed
        self._has_warned = False

    def check(self, shard: int, line: ShardLine, descriptor: int, wanted_byte: int) -> None:
        """Refuse an open file unless its pages match. A file that passed and is untouched is skipped."""
        status = os.fstat(descriptor)
        stamp = hash((status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
        if self._stamps.get(shard) == stamp:
            return
        if line.hashed:
            pages = sorted({wanted_byte // PAGE_BYTES, *spot_pages(status.st_size)})
            rereading(lambda: self._compare(shard, line, descriptor, pages), self._retries)
        self._stamps[shard] = stamp

    def _compare(self, shard: int, line: ShardLine, descriptor: int, pages: list[int]) -> None:
        key = self._plan.shards["content"].item(shard) % 2**64
        for page, planned in zip(pages, self._planned_hashes(line, pages), strict=False):
            found = xxhash.xxh3_64_intdigest(os.pread(descriptor, PAGE_BYTES, page * PAGE_BYTES))
            if found ^ key != int.from_bytes(planned, "little"):
                raise Payloads(self._plan).file(shard).mismatch(page * PAGE_BYTES)

    def _planned_hashes(self, line: ShardLine, pages: list[int]) -> list[bytes]:
        """Read the hashes of some pages from the store.

        If that fails, warn once and return none, since files that are read in place train without a store.
        """
        failure = None
        for store in self._stores:
            try:
                return _read_hashes(store, f"{shard_name(line.key)}/{PAGES}", pages)
            except (OSError, PlanfeedError) as error:
                failure = error
        if failure and not self._has_warned:
            self._has_warned = True
            # Give up on remote stores, so that later shards do not wait through the same retries.
            self._stores = [store for store in self._stores if isinstance(store, Path)]
            warnings.warn(
                f"{self._plan.payload(line)} is read unchecked, and so may other token files be, since the "
                f"store does not give the hashes of its pages ({failure}). If the store has moved, pass "
                "store= or --store. One at a URL may need storage=.",
                stacklevel=1,
            )
        return []


def _read_hashes(store: Location, name: str, pages: list[int]) -> list[bytes]:
    """Read the hashes of `pages`, which are in rising order, from a file in the store."""
    if isinstance(store, Remote):
        file = store / name
        return _hashes_of(pages, lambda size, start: file.read(start, start + size))
    descriptor = os.open(f"{store}/{name}", os.O_RDONLY | os.O_NONBLOCK)
    try:
        return _hashes_of(pages, partial(os.pread, descriptor))
    finally:
        os.close(descriptor)


def _hashes_of(pages: list[int], read: Callable[[int, int], bytes]) -> list[bytes]:
    """Get the hashes through `read(size, first_byte)`, in one read if they are all near the start."""
    if pages[-1] >= _HASHES_IN_ONE_READ:
        return [read(HASH_BYTES, FIRST_HASH + page * HASH_BYTES) for page in pages]
    data = read((pages[-1] + 1) * HASH_BYTES, FIRST_HASH)
    return [data[page * HASH_BYTES : (page + 1) * HASH_BYTES] for page in pages]
