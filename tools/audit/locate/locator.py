"""Where a plan trains on some ranges of tokens, and why it leaves out the rest of them."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from planfeed.executor.view import PlanView, StepBlock, as_dicts
from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.plan.checksums import END, RECORD, SHARD, START
from planfeed.planner.explain import Absence, Gaps, TokenRanges
from planfeed.tools.audit.locate.spill import PARTITION_SIZE, SpilledRanges
from planfeed.tools.audit.locate.wanted import Wanted

_SKIPPED_AT_ONCE = 1 << 18
_CACHED_SHARD_LINES = 1 << 14


class Locator:
    """Looks for the wanted ranges in one pass over a plan.

    Iterating `places()` makes the pass. Read `not_trained()`, `counts` and `first_steps` only after it ends.
    """

    def __init__(self, view: PlanView, wanted: Wanted, limit: int | None, scratch: Path) -> None:
        self.counts = Counter[int]()  # of places, by query
        self.first_steps: dict[int, int] = {}  # by query
        self._view = view
        self._wanted = wanted
        self._limit = limit
        self._trained = SpilledRanges(scratch / "trained")
        self._skipped = SpilledRanges(scratch / "skipped")
        self._line = lru_cache(_CACHED_SHARD_LINES)(view.plan.shard)
        self._is_wanted_shard = np.zeros(view.plan.manifest.shards, bool)
        self._is_wanted_shard[wanted.shards] = True

    def places(self) -> Iterator[dict[str, Any]]:
        """Each overlap of a slice with a wanted range, in the order of training, up to the limit."""
        for block in self._view:
            slices, numbers, starts, ends = self._overlaps(block.samples)
            if not len(slices):
                continue
            most = None if self._limit is None else max(0, self._limit - self.counts.total())
            self._count(block, slices, self._wanted[numbers].queries)
            self._trained.add(numbers, starts, ends)

            slices, numbers, starts, ends = (each[:most] for each in (slices, numbers, starts, ends))
            ranges = self._wanted[numbers]
            coordinates = self._view.slice_coordinates(block, slices)
            coordinates["column"] += starts - block.samples[slices, START]
            columns = {
                "query": ranges.queries,
                "key": ranges.keys,
                **coordinates,
                "start": starts,
                "end": ends,
            }
            for place in as_dicts(columns):
                yield self._origin(place.pop("query"), place.pop("key")) | place

    def not_trained(self) -> Iterator[dict[str, Any]]:
        """The parts of the ranges that no step holds, each with its reason."""
        return itertools.islice(self._not_trained(), self._limit)

    def _not_trained(self) -> Iterator[dict[str, Any]]:
        skipped = self._view.plan.skipped
        for first in range(0, len(skipped), _SKIPPED_AT_ONCE):
            _, numbers, starts, ends = self._overlaps(skipped[first : first + _SKIPPED_AT_ONCE])
            self._skipped.add(numbers, starts, ends)
        for partition in range(-(-len(self._wanted) // PARTITION_SIZE)):
            numbers, starts, ends, is_skipped = self._gaps(partition)
            ranges = self._wanted[numbers]
            shards, firsts = np.unique(ranges.keys >> 32, return_index=True)
            by_shard = np.split(np.arange(len(numbers)), firsts)[1:]
            for shard, chosen in zip(shards.tolist(), by_shard, strict=True):
                gaps = Gaps(
                    ranges.keys[chosen] & 0xFFFFFFFF, starts[chosen], ends[chosen], is_skipped[chosen]
                )
                for gap, reason in self._absence.reasons(shard, gaps):
                    yield (
                        self._origin(int(ranges.queries[chosen[gap]]), int(ranges.keys[chosen[gap]])) | reason
                    )

    @cached_property
    def _absence(self) -> Absence:
        return Absence(self._view.plan)

    def _overlaps(self, samples: Array) -> tuple[Array, Array, Array, Array]:
        """Find the slices and wanted ranges that share tokens: (slice, range number, start, end) arrays."""
        slices = np.flatnonzero(self._is_wanted_shard[samples[:, SHARD]])
        candidates = samples[slices].astype(np.int64)
        keys = candidates[:, SHARD] << 32 | candidates[:, RECORD]
        first, last = self._wanted.near(keys, candidates[:, START], candidates[:, END])
        slices = np.repeat(slices, last - first)
        numbers = ranges_of(first, last - first)
        ranges = self._wanted[numbers]
        starts = np.maximum(samples[slices, START], ranges.starts)
        ends = np.minimum(samples[slices, END], ranges.ends)
        do_overlap = starts < ends
        return slices[do_overlap], numbers[do_overlap], starts[do_overlap], ends[do_overlap]

    def _count(self, block: StepBlock, slices: Array, queries: Array) -> None:
        """Add some overlaps to `counts` and `first_steps`."""
        distinct, firsts, counts = np.unique(queries, return_index=True, return_counts=True)
        rows = block.rows_of(slices[firsts])
        for query, row, count in zip(distinct.tolist(), rows.tolist(), counts.tolist(), strict=True):
            self.first_steps.setdefault(query, block.first_step + row // block.batch_size)
            self.counts[query] += count

    def _gaps(self, partition: int) -> tuple[Array, Array, Array, Array]:
        """The untrained parts of a partition's ranges: (range number, start, end, is skipped) arrays."""
        first = partition * PARTITION_SIZE
        numbers = np.arange(first, min(first + PARTITION_SIZE, len(self._wanted)))
        ranges = self._wanted[numbers]
        wanted = TokenRanges.of(numbers - first, ranges.starts, ranges.ends)
        trained = self._trained.union(partition)
        skipped = self._skipped.union(partition)
        # An edge is `number << 32 | token`. No set begins or ends between two neighbouring edges.
        edges = np.sort(np.concatenate([wanted.edges, trained.edges, skipped.edges]))
        lows = edges[:-1]
        highs = edges[1:]
        is_gap = (lows < highs) & wanted.holds(lows) & ~trained.holds(lows)
        in_partition, starts = np.divmod(lows[is_gap].astype(np.int64), 2**32)
        ends = highs[is_gap].astype(np.int64) % 2**32
        return first + in_partition, starts, ends, skipped.holds(lows[is_gap])

    def _origin(self, query: int, key: int) -> dict[str, Any]:
        shard, record = divmod(key, 2**32)
        line = self._line(shard)
        return {"query": query, "source": line.source, "file": line.file, "record": record}
