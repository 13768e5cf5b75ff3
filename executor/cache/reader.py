"""A reader that gathers each batch's bytes from blocks, and then runs the usual kernel on them."""

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from planfeed.executor.cache.blocks import BakedBlocks, ShardBlocks
from planfeed.executor.cache.disk import DiskCache, default_capacity
from planfeed.executor.cache.fetcher import BlockFetcher
from planfeed.executor.cache.memory import MemoryCache
from planfeed.executor.cache.prefetch_threads import PrefetchThreads
from planfeed.executor.cache.upcoming import BatchKey, BatchRanges, batch_key, read_batch_ranges
from planfeed.executor.read.gathering import run_on_gathered
from planfeed.executor.read.reader import Kernel
from planfeed.executor.read.rows import RowReader
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.formats.common.parallel import once_by_exit
from planfeed.formats.plan.checksums import DIGEST
from planfeed.formats.plan.directory import PathLike, Plan
from planfeed.formats.plan.row_block import RowBlock
from planfeed.formats.storage.locations import local_folder

# The default capacities of a cache in memory.
_MEMORY_BYTES = 256 << 20
_BAKED_MEMORY_BYTES = 64 << 20
_LARGEST_CAPACITY = 1 << 62  # Bytes are counted in 64 bits, and a larger cap is as good as none.


@dataclass(frozen=True)
class CacheSettings:
    """Where a cache is, and its size. Each process opens the cache for itself."""

    folder: Path | None  # None for a cache in memory
    capacity: int

    def open(self, plan: Plan) -> BlockFetcher:
        cache = DiskCache(self.folder, self.capacity) if self.folder else MemoryCache(self.capacity)
        is_short = self.capacity < plan.manifest.cache_bytes
        source = BakedBlocks(plan) if plan.manifest.baked else ShardBlocks(plan, single_pages=is_short)
        return BlockFetcher(source, cache, plan.storage.timeout)


def cache_settings(plan: Plan, folder: PathLike | None, capacity: int | None) -> CacheSettings:
    """The settings for a user's `cache` and `cache_bytes`, with the default capacity filled in."""
    if folder is None:
        path = None
        default = _BAKED_MEMORY_BYTES if plan.manifest.baked else _MEMORY_BYTES
    else:
        path = local_folder(folder, "The cache")
        default = default_capacity(path)  # This refuses a folder that cannot be used.
    return CacheSettings(path, min(capacity or default, _LARGEST_CAPACITY))


def warn_if_short(plan: Plan, settings: CacheSettings) -> None:
    needed = plan.manifest.cache_bytes
    if settings.capacity < needed:
        where = settings.folder or "memory"
        warnings.warn(
            f"The cache in {where} holds {settings.capacity:,} bytes, and {plan.path} needs {needed:,} to "
            "fetch each block once a pass, so loading may be slow. Raise cache_bytes=, with cache=DIR for a "
            "disk; or plan with `shuffle: {window: N}`; or use `planfeed bake`.",
            stacklevel=3,
        )


class _CachedRowReader(RowReader):
    """Remembers the digests of the latest steps, so that saving a checkpoint waits for no request."""

    def __init__(self, plan: Plan, fetched: Callable[[ScheduledBatch], RowBlock]) -> None:
        super().__init__(plan, fetched)
        self._digests: deque[tuple[int, int]] = deque(maxlen=64)

    def remember(self, block: RowBlock) -> None:
        self._digests.append((block.first_step, int(block.steps[0, DIGEST])))

    def digest_before(self, step: int) -> int:
        known = dict(self._digests.copy()).get(step - 1)
        return super().digest_before(step) if known is None else known


class CachedReader:
    """A `Reader` for a plan or tokens at a URL, for a baked plan, and for any plan under `cache=`."""

    def __init__(self, plan: Plan, settings: CacheSettings) -> None:
        reader = weakref.proxy(self)  # A reference cycle would keep a dropped loader's cache in memory.
        self.rows = _CachedRowReader(plan, lambda scheduled: reader._batch_ranges(scheduled).rows.block)
        self._plan = plan
        self._fetcher = settings.open(plan)
        self._running: set[PrefetchThreads] = set()  # one for each loop. Other threads change it.
        self._latest: dict[BatchKey, BatchRanges] = {}  # the last batch that no loop had read ahead

    def run(self, kernel: Kernel, scheduled: ScheduledBatch, *arguments: object) -> int:
        rows, ranges = self._batch_ranges(scheduled)
        data = self._fetcher.gather(ranges)
        result = run_on_gathered(kernel, scheduled, arguments, self.rows, rows.block, data)
        self.rows.remember(rows.block)
        return result

    def read_ahead(self, schedule: Schedule, stride: int) -> "BlockPrefetcher":
        return BlockPrefetcher(self, schedule, stride)

    def start_threads(self, schedule: Schedule, first: int, stride: int) -> PrefetchThreads:
        """Work ahead of a loop from batch `first` on, as far as the plan has tokens."""
        self._plan.require_tokens(schedule.batch(first).step)
        numbers = range(first, schedule.number(self._plan.manifest.loadable_steps.stop), stride)
        threads = PrefetchThreads(self._plan, self._fetcher, schedule, numbers)
        self._running.add(threads)
        return threads

    def stop_threads(self, threads: PrefetchThreads) -> None:
        self._running.discard(threads)
        threads.close()

    def close(self) -> None:
        for threads in self._running.copy():
            self.stop_threads(threads)

    def _batch_ranges(self, scheduled: ScheduledBatch) -> BatchRanges:
        """A batch's rows and ranges. The plan is read only if they are not already at hand."""
        key = batch_key(scheduled)
        if found := self._latest.get(key):
            return found
        for threads in self._running.copy():
            if found := threads.find(key):
                return found
        found = read_batch_ranges(self._plan, self._fetcher.source, scheduled)
        self._latest = {key: found}
        return found


class BlockPrefetcher:
    """A `ReadAhead` that fills the cache ahead of one loop. It starts new threads wherever the loop jumps."""

    def __init__(self, reader: CachedReader, schedule: Schedule, stride: int) -> None:
        """The loop takes every `stride`-th batch."""
        self._reader = reader
        self._schedule = schedule
        self._stride = stride
        self._threads: PrefetchThreads | None = None
        self._is_closed = False
        self._close_once = once_by_exit(self._close)
        self._lock = threading.Lock()  # After a seek, the thread that builds ahead may not have stopped yet.

    def before(self, number: int) -> None:
        with self._lock:
            if self._threads and self._threads.advance_to(number):
                return
            self._stop_threads()
            if not self._is_closed:
                self._threads = self._reader.start_threads(self._schedule, number, self._stride)
                if self._is_closed:  # Another thread has closed this meanwhile, and missed the new threads.
                    self._stop_threads()
                self._threads.advance_to(number)

    def close(self) -> None:
        self._close_once()

    def _close(self) -> None:
        self._is_closed = True
        self._stop_threads()

    def _stop_threads(self) -> None:
        if self._threads:
            self._reader.stop_threads(self._threads)
