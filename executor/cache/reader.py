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
from planfeed.executor.cache.fetcher import Supply
from planfeed.executor.cache.prefetch_threads import Lookahead
from planfeed.executor.cache.memory import MemoryCache
from planfeed.executor.cache.upcoming import FolderPaths, Rows, folder_paths, read_rows
from planfeed.executor.read.gathering import run_on_gathered
from planfeed.executor.read.reader import Kernel
from planfeed.executor.read.rows import RowReader
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.formats.common.parallel import once_by_exit
from planfeed.formats.plan.checksums import DIGEST
from planfeed.formats.plan.directory import PathLike, Plan
from planfeed.formats.plan.row_block import RowBlock
from planfeed.formats.storage.locations import local_folder

_MEMORY_BYTES, _BAKED_MEMORY_BYTES = 256 << 20, 64 << 20
_LARGEST_CAPACITY = 1 << 62  # Bytes are counted in 64 bits, and a larger cap is as good as none.


@dataclass(frozen=True)
class CacheSettings:
    folder: Path | None
    capacity: int

    def open(self, plan: Plan) -> Supply:
        cache = DiskCache(self.folder, self.capacity) if self.folder else MemoryCache(self.capacity)
        is_short = self.capacity < plan.manifest.cache_bytes
        blocks = BakedBlocks(plan) if plan.manifest.baked else ShardBlocks(plan, are_small=is_short)
        return Supply(blocks, cache, plan.storage.timeout)


def cache_settings(plan: Plan, folder: PathLike | None, capacity: int | None) -> CacheSettings:
    if folder is None:
        path, default = None, _BAKED_MEMORY_BYTES if plan.manifest.baked else _MEMORY_BYTES
    else:
        path = local_folder(folder, "The cache")
        default = default_capacity(path)  # This refuses a folder that cannot be used.
    return CacheSettings(path, min(capacity or default, _LARGEST_CAPACITY))


def warn_if_short(plan: Plan, settings: CacheSettings) -> None:
    if settings.capacity < (needed := plan.manifest.cache_bytes):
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
        self.rows = _CachedRowReader(plan, lambda scheduled: reader._rows(scheduled).share.block)
        self._plan = plan
        self._supply = settings.open(plan)
        self._lookaheads: set[Lookahead] = set()  # one for each running loop
        self._latest: dict[FolderPaths, Rows] = {}  # the last rows that no loop had read ahead

    def run(self, kernel: Kernel, scheduled: ScheduledBatch, *arguments: object) -> int:
        (block, _), pieces = self._rows(scheduled)
        result = run_on_gathered(kernel, scheduled, arguments, self.rows, block, self._supply.gather(pieces))
        self.rows.remember(block)
        return result

    def read_ahead(self, schedule: Schedule, stride: int) -> "BlockPrefetcher":
        return BlockPrefetcher(self, schedule, stride)

    def look_ahead(self, schedule: Schedule, numbers: range) -> Lookahead:
        self._lookaheads.add(lookahead := Lookahead(self._plan, self._supply, schedule, numbers))
        return lookahead

    def end(self, lookahead: Lookahead) -> None:
        self._lookaheads.discard(lookahead)
        lookahead.close()

    def close(self) -> None:
        for lookahead in self._lookaheads.copy():
            self.end(lookahead)

    def _rows(self, slot: ScheduledBatch) -> Rows:
        place = folder_paths(slot)
        known = (lookahead.rows(place) for lookahead in self._lookaheads.copy())
        rows = self._latest.get(place) or next(filter(None, known), None)
        if rows is None:
            rows = read_rows(self._plan, self._supply.blocks, slot)
            self._latest = {place: rows}
        return rows


class BlockPrefetcher:
    """What `PageAdvisor` is to a mapped plan. It looks ahead afresh wherever a loop jumps to."""

    def __init__(self, reader: CachedReader, schedule: Schedule, stride: int) -> None:
        """The loop takes every `stride`-th batch."""
        self._reader, self._schedule, self._stride = reader, schedule, stride
        self._lookahead: Lookahead | None = None
        self._is_closed, self._close_once = False, once_by_exit(self._close)
        self._lock = threading.Lock()  # After a seek, the thread that builds ahead may not have stopped yet.

    def before(self, number: int) -> None:
        with self._lock:
            if self._lookahead and self._lookahead.reach(number):
                return
            self._end()
            if not self._is_closed:
                numbers = range(number, self._schedule.batches, self._stride)
                self._lookahead = lookahead = self._reader.look_ahead(self._schedule, numbers)
                if self._is_closed:  # meanwhile, by another thread
                    self._end()
                lookahead.reach(number)

    def close(self) -> None:
        self._close_once()

    def _close(self) -> None:
        self._is_closed = True
        self._end()

    def _end(self) -> None:
        if self._lookahead:
            self._reader.end(self._lookahead)
