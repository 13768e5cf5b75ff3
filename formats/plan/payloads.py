"""Reading any range of a shard's payload, checked against the hashes of its pages."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import key_of
from planfeed.formats.common.parallel import Memo
from planfeed.formats.plan.directory import Plan
from planfeed.formats.shards.pages import PAGE_BYTES, PAGES, page_hashes
from planfeed.formats.shards.shard import remedy_for
from planfeed.formats.storage.locations import Location, read_range, retries_for
from planfeed.formats.storage.npy import NpyFile
from planfeed.formats.storage.retry import CorruptError, rereading

_HASHES_A_GROUP = 512  # A short read fetches and keeps a whole group, so that reads nearby need no request.
_MOST_GROUPS = 4096  # in memory, over all of a plan's payloads


@dataclass(frozen=True)
class PayloadFile:
    """One shard's payload, and the hashes of its pages."""

    path: Location
    size: int
    pages: NpyFile | None  # None under `identity: index`: then nothing can be checked
    key: int  # which each stored hash is xored with
    remedy: str
    groups: Memo[Array]  # groups of hashes that were read, shared by all payloads of a plan

    def read(self, start: int, end: int) -> memoryview:
        """Read bytes `start:end`, by reading and checking the whole pages that hold them."""
        first = start - start % PAGE_BYTES
        last = min(end + -end % PAGE_BYTES, self.size)

        def attempt() -> bytes:
            data = read_range(self.path, first, last)
            if self.pages and len(wrong := self.wrong_pages(first, data)):
                self.groups.clear()  # It may be the hashes that were damaged in transfer.
                raise self.mismatch(first + wrong[0] * PAGE_BYTES)
            return data

        retries = max(retries_for(self.path), retries_for(self.pages.path) if self.pages else 0)
        return memoryview(rereading(attempt, retries))[start - first : end - first]

    def mismatch(self, start: int) -> CorruptError:
        """The error for a page that does not match its hash."""
        assert self.pages
        return CorruptError(
            f"{self.path} is damaged or has changed: its page at byte {start:,} does not match "
            f"{self.pages.path}. {self.remedy}"
        )

    def wrong_pages(self, start: int, data: bytes) -> Array:
        """Check whole pages that begin at byte `start`, and return the indexes of those that fail.

        Without hashes no page can be vouched for, so all fail.
        """
        found = page_hashes(data) ^ self.key
        if self.pages is None:
            return np.arange(len(found))
        return np.flatnonzero(found != self._planned(self.pages, start // PAGE_BYTES, len(found)))

    def _planned(self, pages: NpyFile, first: int, count: int) -> Array:
        """The stored hashes of some pages. A read of a quarter of a group or more bypasses the memo."""
        if not 0 < 4 * count < _HASHES_A_GROUP:
            return pages.read(first, first + count)
        skipped = first % _HASHES_A_GROUP
        starts = range(first - skipped, first + count, _HASHES_A_GROUP)
        return np.concatenate([self._group(pages, start) for start in starts])[skipped : skipped + count]

    def _group(self, pages: NpyFile, start: int) -> Array:
        # The memo is by file, not by content, so that of two equal shards only a damaged one is blamed.
        read = partial(pages.read, start, min(start + _HASHES_A_GROUP, *pages.shape))
        return self.groups.get((pages.path, start), read)


class Payloads:
    """A plan's payloads, by the number of their shard. Each is looked for once. It is thread-safe."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._files = Memo[PayloadFile]()
        self._groups = Memo[Array](_MOST_GROUPS)

    def file(self, shard: int) -> PayloadFile:
        return self._files.get(shard, partial(self._find, shard))

    def _find(self, shard: int) -> PayloadFile:
        plan = self._plan
        path = plan.checked_payload(shard)
        line = plan.shard(shard)
        size = int(plan.entries()["size"][shard])
        pages = None
        remedy = "Put back the file that was planned."
        if line.hashed:
            folder = plan.shard_folder(line)
            pages = NpyFile(folder / PAGES, np.dtype("<i8"), (-(-size // PAGE_BYTES),), remedy_for(folder))
            remedy = remedy if line.payload else pages.remedy
        return PayloadFile(path, size, pages, key_of(line.content), remedy, self._groups)
