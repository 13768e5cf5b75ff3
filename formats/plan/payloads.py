"""Reading any part of a shard's payload, checked against the hashes of its pages."""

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

_HASHES_A_GROUP = 512  # A short read fetches its whole group, which spares its neighbours a request.
_MOST_GROUPS = 4096  # in memory, over all of a plan's payloads


@dataclass(frozen=True)
class PayloadFile:
    path: Location
    size: int
    pages: NpyFile | None  # None under `identity: index`: then nothing can be checked
    key: int
    remedy: str
    groups: Memo[Array]

    def read(self, start: int, end: int) -> memoryview:
        first, last = start - start % PAGE_BYTES, min(end + -end % PAGE_BYTES, self.size)

        def attempt() -> bytes:
            data = read_range(self.path, first, last)
            if self.pages and len(wrong := self.wrong_pages(first, data)):
                self.groups.clear()  # They came over the same network.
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
        """Those of some whole pages, counted from `start`, that are not known to be as they were planned."""
        found = page_hashes(data) ^ self.key
        if self.pages is None:
            return np.arange(len(found))
        return np.flatnonzero(found != self._planned(self.pages, start // PAGE_BYTES, len(found)))

    def _planned(self, pages: NpyFile, first: int, count: int) -> Array:
        if not 0 < 4 * count < _HASHES_A_GROUP:
            return pages.read(first, first + count)
        skipped = first % _HASHES_A_GROUP
        starts = range(first - skipped, first + count, _HASHES_A_GROUP)
        return np.concatenate([self._group(pages, start) for start in starts])[skipped : skipped + count]

    def _group(self, pages: NpyFile, start: int) -> Array:
        """Kept by file, not by content: damage in one of two equal shards must be laid to that one."""
        read = partial(pages.read, start, min(start + _HASHES_A_GROUP, *pages.shape))
        return self.groups.get((pages.path, start), read)


class Payloads:
    """A plan's payloads, by the number of their shard. Each is looked for once. Any thread may ask."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._files, self._groups = plan, Memo[PayloadFile](), Memo[Array](_MOST_GROUPS)

    def file(self, shard: int) -> PayloadFile:
        return self._files.get(shard, partial(self._find, shard))

    def _find(self, shard: int) -> PayloadFile:
        plan = self._plan
        path, line, size = plan.checked_payload(shard), plan.shard(shard), int(plan.entries()["size"][shard])
        pages, remedy = None, "Put back the file that was planned."
        if line.hashed:
            folder = plan.shard_folder(line)
            pages = NpyFile(folder / PAGES, np.dtype("<i8"), (-(-size // PAGE_BYTES),), remedy_for(folder))
            remedy = remedy if line.payload else pages.remedy
        return PayloadFile(path, size, pages, key_of(line.content), remedy, self._groups)
