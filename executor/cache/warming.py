"""Filling a node's cache before its job starts."""

import secrets
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from planfeed.executor.cache.blocks import block_sizes, one_per_block
from planfeed.executor.cache.eviction import WANT
from planfeed.executor.cache.reader import cache_settings
from planfeed.executor.read.by_range import read_batch_rows
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.formats.plan.directory import Plan
from planfeed.formats.topology import Topology

_SLICES_AT_ONCE = 1 << 16


class Warmed(NamedTuple):
    """What the cache holds of the steps that were asked for."""

    blocks: int
    bytes: int
    fetched_bytes: int  # of the blocks that were not there before


class CacheFullError(Exception):
    """The steps before `end_step` do not all fit in `capacity` bytes, or on the cache's disk."""

    def __init__(self, end_step: int, capacity: int) -> None:
        super().__init__(end_step, capacity)
        self.end_step = end_step
        self.capacity = capacity


def warm_cache(
    plan: Plan,
    folder: str,
    cache_bytes: int | None,
    *,
    steps: range,
    mesh: dict[str, int],
    ranks: Iterable[int],
    on_steps_done: Callable[[int], None],
) -> Warmed:
    """Fetch every block that some ranks of a mesh read in some steps."""
    num_data_ranks = Topology.from_mesh(mesh, 0).data_parallel_size
    schedules = [
        Schedule(plan.manifest, data_rank, num_data_ranks, None, pads=True)
        for data_rank in sorted({Topology.from_mesh(mesh, rank).data_rank for rank in ranks})
    ]
    fetcher = cache_settings(plan, folder, cache_bytes).open(plan)
    cache = fetcher.cache
    loop_id = secrets.randbits(62)  # To the cache, this is one more loop.
    wants = np.zeros(0, WANT)
    total_bytes = fetched_bytes = 0
    steps_at_once = max(1, _SLICES_AT_ONCE * plan.manifest.steps // max(plan.manifest.slices, 1))
    try:
        for done in range(0, len(steps), steps_at_once):
            chunk = steps[done : done + steps_at_once]
            batches = [batch for step in chunk for batch in _rows_of(schedules, step)]
            new = one_per_block(fetcher.source.ranges(read_batch_rows(plan, batches)))
            new = new[~np.isin(new["key"], wants["key"])]
            keys = new["key"].tolist()
            sizes = block_sizes(new)
            wants = np.append(wants, np.array([(key, 0) for key in keys], WANT))
            cache.set_wants(loop_id, wants)  # so that later steps evict no block of the earlier ones
            total_bytes += int(sizes.sum())
            fetched_bytes += int(sizes[[not cache.has(key) for key in keys]].sum())
            if not fetcher.ensure_cached(new):
                raise CacheFullError(chunk.stop, cache.capacity)
            on_steps_done(done + len(chunk))
    finally:
        cache.set_wants(loop_id, None)
    return Warmed(len(wants), total_bytes, fetched_bytes)


def _rows_of(schedules: list[Schedule], step: int) -> list[ScheduledBatch]:
    """The rows of a step that some data ranks read. Those of neighbouring ranks are joined in one batch."""
    batches: list[ScheduledBatch] = []
    for schedule in schedules:
        first = schedule.batch(schedule.number(step))
        last = schedule.batch(schedule.number(step + 1) - 1)
        if batches and batches[-1].last_row == first.first_row:
            first = batches.pop()
        batches.append(first.through(last.last_row))
    return batches
