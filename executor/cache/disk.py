"""A block cache in a folder, which the processes of a node share.

    planfeed.ledger     the bytes in use, and the locks: see ledger.py
    planfeed.incoming   the one file that is being written
    blocks/KEY          a block's pages, each followed by its hash
    wants/LOOP_ID       what a running loop will need, as an array of WANT

Readers take no lock. A writer holds the ledger's lock, counts its bytes before it writes them, and renames
each file into place. So a kill leaves at worst a count that is too high, until the next eviction recounts.
"""

import itertools
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

from planfeed.executor.cache.eviction import (
    HELD_BLOCK,
    PROTECT_CURRENT,
    PROTECT_NOTHING,
    WANT,
    choose_victims,
)
from planfeed.executor.cache.ledger import open_ledger
from planfeed.executor.read.file_ranges import read_ranges
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.shards.pages import PAGE_BYTES, cache_cost

_LEDGER = "planfeed.ledger"
_HASH_BYTES = 8
_STORED_PAGE = PAGE_BYTES + _HASH_BYTES
_KEY_NAME = re.compile(r"[0-9a-f]{16}")  # A file with any other name is never removed.
_FIXED_COST = 4 * 4096  # of the three folders and the ledger
_MOST_FILES = 1 << 20  # An eviction lists them all.
_BLOCKS_SAMPLED = 16  # to tell whether a folder with no ledger is a cache
_WANTS_DIVISOR = 64  # A loop's wants take at most the capacity divided by this.


class DiskCache:
    """Implements `BlockCache`."""

    is_shared = True

    def __init__(self, folder: Path, capacity: int) -> None:
        self.capacity = capacity
        self._folder = folder
        self._blocks_folder = f"{folder}/blocks"
        self._wants_folder = f"{folder}/wants"
        self._damaged: set[int] = set()  # keys that count as missing until their blocks are written again
        self._loop_ids: set[int] = set()  # of the loops that run on this object
        self._has_warned = False
        with explaining("use the cache", folder):
            os.makedirs(self._blocks_folder, exist_ok=True)
            self._refuse_foreign_files()
            os.makedirs(self._wants_folder, exist_ok=True)
            self._ledger = open_ledger(folder / _LEDGER)
            with self._ledger.locked():  # A file system without locks should fail here, and not in mid-run.
                pass

    def used(self) -> int:
        return self._ledger.used() or 0

    def cost(self, size: int) -> int:
        return max(cache_cost(size), self.capacity // _MOST_FILES)

    def has(self, key: int) -> bool:
        return key not in self._damaged and os.access(self._block_path(key), os.R_OK)

    def get(self, ranges: Array) -> list[bytes | None]:
        first_pages = ranges["start"] // PAGE_BYTES
        page_counts = -(-ranges["end"] // PAGE_BYTES) - first_pages
        wanted = ranges[["key", "start", "end"]].tolist()
        paths = [self._block_path(key) for key, _, _ in wanted]
        found = read_ranges(paths, first_pages * _STORED_PAGE, page_counts * _STORED_PAGE)
        return [
            None if stored is None else self._checked_bytes(stored, key, start, end)
            for stored, (key, start, end) in zip(found, wanted, strict=True)
        ]

    def make_room(self, cost: int, protected_steps: int) -> bool:
        with self._writing():
            return self._make_room(cost, protected_steps)
        return False  # The disk failed.

    def put(self, blocks: Mapping[int, bytes]) -> None:
        files = {self._block_path(key): _with_hashes(block, key) for key, block in blocks.items()}
        cost = sum(self.cost(len(block)) for block in blocks.values())
        with self._writing():
            if self._make_room(cost, PROTECT_CURRENT):
                self._write(files, cost)
            self._damaged -= blocks.keys()

    def claim(self, key: int) -> bool:
        return self._ledger.claim(key)

    def release(self, key: int) -> None:
        self._ledger.release(key)

    def set_wants(self, loop_id: int, wants: Array | None) -> None:
        """A running loop holds the claim of its id, which tells other processes that the loop is alive."""
        path = f"{self._wants_folder}/{loop_id:016x}"
        if wants is not None and loop_id not in self._loop_ids and self.claim(loop_id):
            self._loop_ids.add(loop_id)
        with self._writing():
            self._remove(path)
            if wants is not None:
                most_bytes = max(self.capacity // _WANTS_DIVISOR, PAGE_BYTES)
                data = wants[: most_bytes // WANT.itemsize].tobytes()
                cost = self._file_cost(len(data))
                if self._make_room(cost, PROTECT_NOTHING, unwritten_wants=[wants]):
                    self._write({path: data}, cost)
        if wants is None and loop_id in self._loop_ids:
            self._loop_ids.remove(loop_id)
            self.release(loop_id)

    def _block_path(self, key: int) -> str:
        return f"{self._blocks_folder}/{key:016x}"

    def _refuse_foreign_files(self) -> None:
        """Refuse another program's `blocks` folder, whose files eviction would remove by their names."""
        sample = list(itertools.islice(_listing(self._blocks_folder), _BLOCKS_SAMPLED))
        if not sample or (self._folder / _LEDGER).exists():
            return
        for key, _ in sample:
            with suppress(OSError), open(self._block_path(key), "rb") as file:
                stored = file.read(_STORED_PAGE)
                if stored[-_HASH_BYTES:] == _page_hash(stored[:-_HASH_BYTES], key, 0):
                    return
        raise PlanfeedError(
            f"{self._blocks_folder} holds files that are not a planfeed cache's. "
            "Give the cache a folder of its own."
        )

    def _checked_bytes(self, stored: memoryview, key: int, start: int, end: int) -> bytes | None:
        """Bytes `start:end` of a block, from the stored pages that hold them, or None if a page is damaged.

        Pages are checked at every read, since no write is synced and a disk may spoil them.
        """
        first_page = start // PAGE_BYTES
        page_count = -(-end // PAGE_BYTES) - first_page
        pages = []
        for number, offset in enumerate(range(0, len(stored), _STORED_PAGE), first_page):
            with_hash = stored[offset : offset + _STORED_PAGE]
            page = with_hash[:-_HASH_BYTES]
            if with_hash[-_HASH_BYTES:] == _page_hash(page, key, number):
                pages.append(page)
        skipped = first_page * PAGE_BYTES
        data = b"".join(pages)[start - skipped : end - skipped]
        if len(pages) == page_count and len(data) == end - start:
            return data
        self._damaged.add(key)
        return None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the writers' lock. A full or failed disk gives one warning, and does not end the run."""
        try:
            with self._ledger.locked():
                yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"Cannot write to the cache {self._folder}: {error.strerror}. Reading goes on without.",
                    stacklevel=1,
                )

    # The methods below run inside `_writing`.

    def _write(self, files: Mapping[str, bytes], cost: int) -> None:
        self._ledger.set_used(self.used() + cost)
        incoming = self._folder / "planfeed.incoming"
        try:
            for path, data in files.items():
                incoming.write_bytes(data)
                incoming.replace(path)
        except OSError:  # Clean up under the lock, since afterwards the file may be another writer's.
            incoming.unlink(missing_ok=True)
            raise

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            size = os.stat(path).st_size
            os.unlink(path)
            if (used := self._ledger.used()) is not None:
                self._ledger.set_used(used - self._file_cost(size))

    def _make_room(self, cost: int, protected_steps: int, unwritten_wants: Sequence[Array] = ()) -> bool:
        """If the ledger shows no room for `cost`, recount the folder, and evict by all loops' wants."""
        used = self._ledger.used()
        if used is not None and used + cost <= self.capacity:
            return True
        wants = list(self._wants_of_live_loops())
        held = self._held()
        used = _FIXED_COST + sum(self._file_cost(each.nbytes) for each in wants) + int(held["cost"].sum())
        shortfall = used + cost - self.capacity
        victims: Array | None = held[:0]
        if shortfall > 0:
            wants += unwritten_wants
            victims = choose_victims(held, wants, shortfall, self.capacity, protected_steps)
        if victims is not None:
            for key in victims["key"].tolist():
                with suppress(FileNotFoundError):
                    os.unlink(self._block_path(key))
            used -= int(victims["cost"].sum())
        self._ledger.set_used(used)
        return victims is not None

    def _held(self) -> Array:
        files = _listing(self._blocks_folder)
        held = [(key, self._file_cost(status.st_size), status.st_mtime_ns) for key, status in files]
        return np.array(held, HELD_BLOCK)

    def _wants_of_live_loops(self) -> Iterator[Array]:
        """The wants of each running loop. The files of loops that were killed are removed."""
        for loop_id, _ in list(_listing(self._wants_folder)):
            path = Path(f"{self._wants_folder}/{loop_id:016x}")
            if self.claim(loop_id):  # A live loop would hold this claim.
                self.release(loop_id)
                path.unlink(missing_ok=True)
            else:
                data = path.read_bytes()
                yield np.frombuffer(data, WANT, len(data) // WANT.itemsize)

    def _file_cost(self, file_size: int) -> int:
        return self.cost(-(-file_size // _STORED_PAGE) * PAGE_BYTES)


def default_capacity(folder: Path) -> int:
    """Half of the room that the cache could have: the disk's free bytes, and those that it holds."""
    held = DiskCache(folder, 0).used()
    return (shutil.disk_usage(folder).free + held) // 2


def _listing(folder: str) -> Iterator[tuple[int, os.stat_result]]:
    """The key and the status of each file that is named by a key."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if _KEY_NAME.fullmatch(entry.name) and int(entry.name, 16) < 2**63 - 1:
                with suppress(FileNotFoundError):
                    yield int(entry.name, 16), entry.stat()


def _page_hash(page: bytes | memoryview, key: int, number: int) -> bytes:
    """The seed is the block's key and the page's number, so that a sound page fails anywhere else."""
    return xxhash.xxh3_64_digest(page, (key + (number << 40)) % 2**64)


def _with_hashes(block: bytes, key: int) -> bytes:
    """A block as it is stored."""
    pages = (block[offset : offset + PAGE_BYTES] for offset in range(0, len(block), PAGE_BYTES))
    return b"".join(page + _page_hash(page, key, number) for number, page in enumerate(pages))
