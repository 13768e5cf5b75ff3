"""A loop's coming batches, and the blocks that they need.

Batches may be tiny or huge, so the future is measured in `BatchRun`s: consecutive batches of one loop that
have about a MiB of tokens together.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from planfeed.executor.cache.block_cache import BlockCache
from planfeed.executor.cache.blocks import BLOCK_RANGE, BlockSource, block_sizes, one_per_block
from planfeed.executor.cache.eviction import WANT
from planfeed.executor.read.by_range import BatchRows, read_batch_rows
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.directory import Plan
from planfeed.formats.shards.pages import cache_cost

# A run stays within these limits, by the plan's averages, unless a single batch is larger.
RUN_BYTES = 1 << 20
RUN_RANGES = 1 << 12
_RUN_BATCHES = 64
_RUNS_PER_CACHE = 64  # for each rank that shares the cache
_RANKS_PER_NODE = 8  # a guess, which only sizes runs

BatchKey: TypeAlias = tuple[int, int, int]


class BatchRanges(NamedTuple):
    """All that a batch is built from, but for its tokens: its rows of the plan, and their BLOCK_RANGEs."""

    rows: BatchRows
    ranges: Array


@dataclass(frozen=True)
class BatchRun:
    numbers: range  # of its batches
    batches: list[ScheduledBatch]
    by_batch: dict[BatchKey, BatchRanges]
    blocks: Array  # one range for each block that its batches need
    range_count: int  # of all its batches
    size: int  # the bytes in those ranges


class FittingRuns(NamedTuple):
    """A loop's next runs, whose blocks fit in the cache together."""

    runs: Sequence[BatchRun]
    blocks: Array  # one range for each block, in the order of the runs that first need them
    first_run: Array  # for each block, the index of the first run that needs it


def batch_key(batch: ScheduledBatch) -> BatchKey:
    return batch.step, batch.first_row, batch.last_row


def read_batch_ranges(plan: Plan, source: BlockSource, batch: ScheduledBatch) -> BatchRanges:
    (rows,) = read_batch_rows(plan, [batch])
    return BatchRanges(rows, source.ranges([rows]))


def read_runs(
    plan: Plan, source: BlockSource, schedule: Schedule, numbers: Sequence[range]
) -> list[BatchRun]:
    """Read a run for each range of batch numbers. All the runs share one round of requests to the plan."""
    batches_by_run = [list(map(schedule.batch, each)) for each in numbers]
    rows = iter(read_batch_rows(plan, list(itertools.chain(*batches_by_run))))
    return [
        _make_run(run_numbers, batches, list(itertools.islice(rows, len(batches))), source)
        for run_numbers, batches in zip(numbers, batches_by_run, strict=True)
    ]


def batches_per_run(plan: Plan, cache: BlockCache, batch: ScheduledBatch, ranks: int) -> int:
    """How many batches like this one make a run, which should take little of the cache and of memory."""
    manifest = plan.manifest
    sharers = min(ranks, _RANKS_PER_NODE) if cache.is_shared else 1
    run_bytes = min(RUN_BYTES, cache.capacity // (_RUNS_PER_CACHE * sharers))
    row_bytes = sum(field.size for field in manifest.layout.fields) or 2 * batch.stage.seq_len  # as uint16
    rows = min(run_bytes // row_bytes, RUN_RANGES * manifest.rows // max(manifest.slices, 1))
    return max(1, min(_RUN_BATCHES, rows // batch.rows))


def wants_of(runs: Sequence[BatchRun]) -> Array:
    """A WANT for each block: the steps from the start of the first run to that of the first that needs it."""
    keys = np.concatenate([run.blocks["key"] for run in runs])
    first_uses, first_run = _first_uses(keys, runs)
    first_steps = np.array([run.batches[0].step for run in runs])
    wants = np.empty(len(first_uses), WANT)
    wants["key"] = keys[first_uses]
    wants["steps"] = first_steps[first_run] - first_steps[0]
    return wants


def runs_that_fit(runs: Sequence[BatchRun], room: float) -> FittingRuns:
    """As many of the first runs as `room` bytes of a cache can hold at once, but at least one."""
    blocks = np.concatenate([run.blocks for run in runs], dtype=BLOCK_RANGE)
    first_uses, first_run = _first_uses(blocks["key"], runs)
    blocks = blocks[first_uses]
    fits = cache_cost(block_sizes(blocks)).cumsum() <= room
    count = len(runs) if fits.all() else max(1, int(first_run[fits.argmin()]))
    is_kept = first_run < count
    return FittingRuns(runs[:count], blocks[is_kept], first_run[is_kept])


def _first_uses(keys: Array, runs: Sequence[BatchRun]) -> tuple[Array, Array]:
    """The index at which each key first occurs in `keys`, and the index of the run that it occurs in.

    `keys` has the keys of the runs' blocks, end to end.
    """
    first_uses = np.sort(np.unique(keys, return_index=True)[1])
    run_of_key = np.repeat(np.arange(len(runs)), [len(run.blocks) for run in runs])
    return first_uses, run_of_key[first_uses]


def _make_run(
    numbers: range, batches: list[ScheduledBatch], rows: list[BatchRows], source: BlockSource
) -> BatchRun:
    ranges = source.ranges(rows)
    batch_starts = np.searchsorted(ranges["row"], [batch.first_row for batch in batches[1:]])
    by_batch = {
        batch_key(batch): BatchRanges(batch_rows, batch_ranges)
        for batch, batch_rows, batch_ranges in zip(batches, rows, np.split(ranges, batch_starts), strict=True)
    }
    size = int((ranges["end"] - ranges["start"]).sum())
    return BatchRun(numbers, batches, by_batch, one_per_block(ranges), len(ranges), size)
