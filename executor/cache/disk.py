"""A cache in a folder, which the ranks of a node share.

    planfeed.ledger   see ledger.py
    blocks/KEY        a block's pages, each followed by its hash
    wants/OWNER       what a running loop will need, as an array of WANT

Readers take no lock. A writer counts its bytes before it writes them and renames the file into place, so
a kill leaves at worst a count that is too high, until the next eviction counts again.
"""

import itertools
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

from planfeed.executor.cache.eviction import HELD, WANT, victims
from planfeed.executor.cache.ledger import open_ledger
from planfeed.executor.read.file_ranges import read_ranges
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.shards.pages import PAGE_BYTES, cache_cost

_HASH_BYTES = 8
_STORED_PAGE = PAGE_BYTES + _HASH_BYTES
_OURS = re.compile(r"[0-9a-f]{16}")  # Nothing else in the folder is ever removed.
_FOLDERS_AND_LEDGER = 4 * 4096
_MOST_FILES = 1 << 20
_BLOCKS_LOOKED_AT = 16  # in a folder that has no ledger
_WANTS_SHARE = 64  # of the capacity, for each loop
_SPARE_NONE = -1  # steps: a loop's wants may push out any block


class DiskCache:
    is_shared = True

    def __init__(self, folder: Path, capacity: int) -> None:
        self.capacity = capacity
        self._folder, self._blocks, self._wants = folder, f"{folder}/blocks", f"{folder}/wants"
        self._damaged: set[int] = set()
        self._owners: set[int] = set()
        self._has_warned = False
        with explaining("use the cache", folder):
            os.makedirs(self._blocks, exist_ok=True)
            self._check_ours()
            os.makedirs(self._wants, exist_ok=True)
            self._ledger = open_ledger(folder / "planfeed.ledger")
            with self._ledger.locked():  # which fails here, and not later, where there are no locks
                pass

    def used(self) -> int:
        return self._ledger.used() or 0

    def cost(self, size: int) -> int:
        return max(cache_cost(size), self.capacity // _MOST_FILES)

    def has(self, key: int) -> bool:
        return key not in self._damaged and os.access(f"{self._blocks}/{key:016x}", os.R_OK)

    def get(self, pieces: Array) -> list[bytes | None]:
        first, last = pieces["start"] // PAGE_BYTES, -(-pieces["end"] // PAGE_BYTES)
        wanted = pieces[["key", "start", "end"]].tolist()
        paths = [f"{self._blocks}/{key:016x}" for key, _, _ in wanted]
        found = read_ranges(paths, first * _STORED_PAGE, (last - first) * _STORED_PAGE)
        return [
            None if stored is None else self._checked(stored, *piece)
            for stored, piece in zip(found, wanted, strict=True)
        ]

    def make_room(self, cost: int, spare: int) -> bool:
        with self._writing():
            return self._make_room(cost, spare)
        return False

    def put(self, blocks: Mapping[int, bytes]) -> None:
        files = {f"{self._blocks}/{key:016x}": _with_hashes(block, key) for key, block in blocks.items()}
        with self._writing():
            self._write(files, sum(self.cost(len(block)) for block in blocks.values()), 0)
            self._damaged -= blocks.keys()

    def claim(self, key: int) -> bool:
        return self._ledger.claim(key)

    def release(self, key: int) -> None:
        self._ledger.release(key)

    def want(self, owner: int, wants: Array | None) -> None:
        """A loop holds the claim of its own number, which tells others that it is alive."""
        path = f"{self._wants}/{owner:016x}"
        if wants is not None and owner not in self._owners and self.claim(owner):
            self._owners.add(owner)
        with self._writing():
            self._remove(path)
            if wants is not None:
                data = wants[: max(self.capacity // _WANTS_SHARE, PAGE_BYTES) // WANT.itemsize].tobytes()
                self._write({path: data}, self._file_cost(len(data)), _SPARE_NONE, wants)
        if wants is None and owner in self._owners:
            self._owners.remove(owner)
            self.release(owner)

    def _check_ours(self) -> None:
        """Eviction goes by a file's name, and another program's `blocks` may have such names too."""
        sample = list(itertools.islice(_listing(self._blocks), _BLOCKS_LOOKED_AT))
        if not sample or (self._folder / "planfeed.ledger").exists():
            return
        for key, _ in sample:
            with suppress(OSError), open(f"{self._blocks}/{key:016x}", "rb") as file:
                stored = file.read(_STORED_PAGE)
                if stored[-_HASH_BYTES:] == _page_hash(stored[:-_HASH_BYTES], key, 0):
                    return
        raise PlanfeedError(
            f"{self._blocks} holds files that are not a planfeed cache's. Give the cache a folder of its own."
        )

    def _checked(self, stored: memoryview, key: int, start: int, end: int) -> bytes | None:
        """Pages are checked again, since nothing is synced and a disk may lose or spoil them."""
        first, last, pages = start // PAGE_BYTES, -(-end // PAGE_BYTES), []
        for number, at in enumerate(range(0, len(stored), _STORED_PAGE), first):
            whole = stored[at : at + _STORED_PAGE]
            if whole[-_HASH_BYTES:] == _page_hash(page := whole[:-_HASH_BYTES], key, number):
                pages.append(page)
        data = b"".join(pages)[start - first * PAGE_BYTES : end - first * PAGE_BYTES]
        if len(pages) == last - first and len(data) == end - start:
            return data
        self._damaged.add(key)
        return None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A full or lost disk costs downloads, and does not end the run."""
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

    def _write(self, files: Mapping[str, bytes], cost: int, spare: int, *wants: Array) -> None:
        """All the files if there is room, or else none. `wants` count besides those in the folder."""
        if self._make_room(cost, spare, *wants):
            self._ledger.set_used(self.used() + cost)
            incoming = self._folder / "planfeed.incoming"
            try:
                for path, data in files.items():
                    incoming.write_bytes(data)
                    incoming.replace(path)
            except OSError:  # Under the lock, since afterwards the file may be another writer's.
                incoming.unlink(missing_ok=True)
                raise

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            size = os.stat(path).st_size
            os.unlink(path)
            if (used := self._ledger.used()) is not None:
                self._ledger.set_used(used - self._file_cost(size))

    def _make_room(self, cost: int, spare: int, *own_wants: Array) -> bool:
        used = self._ledger.used()
        if used is not None and used + cost <= self.capacity:
            return True
        wants = list(self._live_wants())
        files = _listing(self._blocks)
        held = np.array([(key, self._file_cost(each.st_size), each.st_mtime_ns) for key, each in files], HELD)
        bookkeeping = _FOLDERS_AND_LEDGER + sum(self._file_cost(each.nbytes) for each in wants)
        used = bookkeeping + int(held["cost"].sum())
        missing = used + cost - self.capacity
        found = (
            victims(held, [*wants, *own_wants], missing, self.capacity, spare) if missing > 0 else held[:0]
        )
        for key, freed, _ in [] if found is None else found.tolist():
            with suppress(FileNotFoundError):
                os.unlink(f"{self._blocks}/{key:016x}")
            used -= freed
        self._ledger.set_used(used)
        return found is not None

    def _live_wants(self) -> Iterator[Array]:
        for owner, _ in list(_listing(self._wants)):
            path = Path(f"{self._wants}/{owner:016x}")
            if self.claim(owner):  # Its process is gone.
                self.release(owner)
                path.unlink(missing_ok=True)
            else:
                data = path.read_bytes()
                yield np.frombuffer(data, WANT, len(data) // WANT.itemsize)

    def _file_cost(self, stored: int) -> int:
        return self.cost(-(-stored // _STORED_PAGE) * PAGE_BYTES)


def default_capacity(folder: Path) -> int:
    """Half of what the cache could have of its disk."""
    held = DiskCache(folder, 0).used()
    return (shutil.disk_usage(folder).free + held) // 2


def _listing(folder: str) -> Iterator[tuple[int, os.stat_result]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if _OURS.fullmatch(entry.name) and int(entry.name, 16) < 2**63 - 1:
                with suppress(FileNotFoundError):
                    yield int(entry.name, 16), entry.stat()


def _page_hash(page: bytes | memoryview, key: int, number: int) -> bytes:
    """Seeded by the page's place, so that a sound page fails in any other."""
    return xxhash.xxh3_64_digest(page, (key + (number << 40)) % 2**64)


def _with_hashes(block: bytes, key: int) -> bytes:
    pages = (block[at : at + PAGE_BYTES] for at in range(0, len(block), PAGE_BYTES))
    return b"".join(page + _page_hash(page, key, number) for number, page in enumerate(pages))
