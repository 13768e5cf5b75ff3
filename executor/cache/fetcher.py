"""Getting blocks: from the cache, or else downloaded by whichever thread of the node first claims them.

`gather` serves a batch that is due, and always gets its bytes. `prefetch` fills the cache for later
batches, and gives up when the cache has no room. Both download neighbouring blocks together: a `request` is
an array with one BLOCK_RANGE for each of some consecutive blocks of a file.
"""

import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from planfeed.executor.cache.block_cache import BlockCache
from planfeed.executor.cache.blocks import BlockSource, block_sizes, cut_ranges, one_per_block
from planfeed.executor.cache.eviction import PROTECT_CURRENT
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import in_parallel

_REQUESTS_AT_ONCE = 32
# A request ends at a multiple of a size: the cache's capacity over `_REQUESTS_PER_CACHE`, within these bytes.
_REQUESTS_PER_CACHE = 16
_LEAST_REQUEST_BYTES = 1 << 16
_MOST_REQUEST_BYTES = 4 << 20
_POLL_SECONDS = 0.002


class _NoRoomError(Exception):
    pass


class BlockFetcher:
    def __init__(self, source: BlockSource, cache: BlockCache, claim_timeout: float) -> None:
        """`claim_timeout` is the seconds to wait for another claimant of a block, which may hang."""
        self.source = source
        self.cache = cache
        self._claim_timeout = claim_timeout
        self._reserved = 0  # bytes of the cache, for the prefetches that this object has in flight
        self._lock = threading.Lock()

    def gather(self, ranges: Array) -> bytes:
        """The bytes of these ranges, end to end. This works even if the cache can keep none of the blocks."""
        found = self.cache.get(ranges)
        deadline = time.monotonic() + self._claim_timeout
        while missing := [number for number, data in enumerate(found) if data is None]:
            fetch = partial(self._fetch, ignore_claims=time.monotonic() > deadline)
            fetched: dict[int, bytes] = {}
            for blocks in in_parallel(fetch, self._requests(ranges[missing]), _REQUESTS_AT_ONCE):
                fetched |= blocks
            if not fetched:  # Others have claimed all that is missing.
                time.sleep(_POLL_SECONDS)
            for number, data in zip(missing, cut_ranges(ranges[missing], fetched), strict=True):
                found[number] = data
            left_to_others = [number for number in missing if found[number] is None]
            for number, data in zip(left_to_others, self.cache.get(ranges[left_to_others]), strict=True):
                found[number] = data
        return b"".join(filter(None, found))

    def prefetch(
        self,
        ranges: Array,
        optional: Array,
        protected_steps: Callable[[int], int],
        is_stopped: Callable[[], bool],
    ) -> bool:
        """Bring the blocks of `ranges` into the cache, the earliest row's first. Returns whether all fit.

        The blocks of `optional` ranges come too, where they need no further request. `protected_steps(row)`
        limits what may be evicted for a request whose earliest row is `row`.
        """
        blocks = self._uncached(one_per_block(ranges))
        if len(blocks) and len(optional):
            neighbours = self._sharing_a_request(one_per_block(np.concatenate([blocks, optional])), blocks)
            # A neighbour that is cached splits its request, and may cut off the neighbours beyond it.
            blocks = self._sharing_a_request(self._uncached(neighbours), blocks)
        is_full = False

        def fetch(request: Array) -> None:
            nonlocal is_full
            if not (is_full or is_stopped()):
                try:
                    self._fetch(request, protected_steps(_earliest_row(request)))
                except _NoRoomError:
                    is_full = True

        in_parallel(fetch, self._requests(blocks), _REQUESTS_AT_ONCE)
        return not is_full

    def ensure_cached(self, ranges: Array) -> bool:
        """Prefetch these ranges' blocks, and wait for those that others claimed. Returns whether all fit."""
        if not self.prefetch(ranges, ranges[:0], lambda _: PROTECT_CURRENT, lambda: False):
            return False
        self.gather(self._uncached(ranges))
        return not len(self._uncached(ranges))

    def _uncached(self, ranges: Array) -> Array:
        is_cached = np.array([self.cache.has(key) for key in ranges["key"].tolist()], bool)
        return np.asarray(ranges[~is_cached])

    def _fetch(
        self, request: Array, protected_steps: int | None = None, *, ignore_claims: bool = False
    ) -> dict[int, bytes]:
        """Claim and download the request's blocks, but for those that are cached or claimed by another.

        Under `ignore_claims`, download them all. Only a prefetch has `protected_steps`.
        """
        claimed = []
        fetched: dict[int, bytes] = {}
        try:
            for key in request["key"].tolist():
                if self.cache.claim(key):
                    claimed.append(key)
            # Look only once the claims are held, since a claimant caches a block before it releases it.
            ours = [key for key in claimed if not self.cache.has(key)]
            for remaining in self._requests(
                request if ignore_claims else request[np.isin(request["key"], ours)]
            ):
                fetched |= self._download(remaining, protected_steps)
        finally:
            for key in claimed:
                self.cache.release(key)
        return fetched

    def _download(self, request: Array, protected_steps: int | None) -> dict[int, bytes]:
        """Download a request's blocks, and offer them to the cache.

        A prefetch first reserves cache space, so that the download is not thrown away.
        """
        reserved = 0 if protected_steps is None else self._reserve(request, protected_steps)
        blocks: dict[int, bytes] = {}
        try:
            blocks = dict(zip(request["key"].tolist(), self.source.download(request), strict=True))
        finally:
            # Under one lock: blocks that counted as both reserved and cached would evict others for nothing.
            with self._lock:
                self._reserved -= reserved
                self.cache.put(blocks)
        return blocks

    def _reserve(self, request: Array, protected_steps: int) -> int:
        """Make room for a request beside those in flight, and return the bytes reserved."""
        cost = sum(map(self.cache.cost, block_sizes(request).tolist()))
        with self._lock:
            if not self.cache.make_room(self._reserved + cost, protected_steps):
                raise _NoRoomError
            self._reserved += cost
        return cost

    def _requests(self, ranges: Array) -> list[Array]:
        """The requests that fetch these ranges' blocks, the earliest row's first."""
        blocks = one_per_block(ranges)
        if not len(blocks):
            return []
        starts = np.flatnonzero(np.diff(self._request_numbers(blocks))) + 1
        return sorted(np.split(blocks, starts), key=_earliest_row)

    def _sharing_a_request(self, blocks: Array, required: Array) -> Array:
        """Those of `blocks` that would be in one request with a block of `required`."""
        numbers = self._request_numbers(blocks)
        required_numbers = numbers[np.isin(blocks["key"], required["key"])]
        return np.asarray(blocks[np.isin(numbers, required_numbers)])

    def _request_numbers(self, blocks: Array) -> Array:
        """The number of each block's request. `blocks` is as `one_per_block` gives them."""
        size = min(_MOST_REQUEST_BYTES, max(_LEAST_REQUEST_BYTES, self.cache.capacity // _REQUESTS_PER_CACHE))
        starts_request = (
            (np.diff(blocks["key"]) != 1)
            | (np.diff(blocks["file"]) != 0)
            | (np.diff(blocks["block_start"] // size) != 0)
        )
        return np.append(0, starts_request.cumsum())[: len(blocks)]


def _earliest_row(request: Array) -> int:
    return int(request["row"].min())
