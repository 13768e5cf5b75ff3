"""Where a plan trains on some ranges of tokens, and why it leaves out the rest of them."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from planfeed.executor.view import PlanView, StepBlock, as_dicts
from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.planner.explain import Absence, Gaps, TokenRanges
from planfeed.tools.audit.locate.spill import PARTITION_SIZE, SpilledPlaces, SpilledRanges
from planfeed.tools.audit.locate.wanted import Wanted
from planfeed.tools.audit.record_columns import record_keys

_SKIPPED_AT_ONCE = 1 << 18


class Records(NamedTuple):
    """Some of the wanted records. Record i has `places[boundaries[i] : boundaries[i + 1]]`."""

    keys: Array
    queries: Array  # of the first range in each
    places: Array
    boundaries: Array


class Locator:
    """Looks for the wanted ranges in one pass over a plan.

    Make the pass once, either by iterating `places()` or by calling `sort_by_record()`. Read `gaps()`,
    `counts` and `first_steps` only after it ends. What it yields names a record by its `key`.
    """

    def __init__(self, view: PlanView, wanted: Wanted, scratch: Path) -> None:
        self.counts = Counter[int]()  # of places, by query
        self.first_steps: dict[int, int] = {}  # by query
        self._view = view
        self._wanted = wanted
        self._trained = SpilledRanges(scratch / "trained")
        self._skipped = SpilledRanges(scratch / "skipped")
        self._by_record = SpilledPlaces(scratch / "places")
        self._is_wanted_shard = np.zeros(view.plan.manifest.shards, bool)
        self._is_wanted_shard[wanted.shards] = True

    def places(self, limit: int | None) -> Iterator[dict[str, Any]]:
        """Each overlap of a slice with a wanted range, in the order of training, up to the limit."""
        for block, overlaps in self._pass():
            slices, numbers, starts, ends = (each[:limit] for each in overlaps)
            if limit is not None:
                limit -= len(slices)
            ranges = self._wanted[numbers]
            places = self._coordinates(block, slices, starts, ends)
            yield from as_dicts({"query": ranges.queries, "key": ranges.keys, **places})

    def sort_by_record(self) -> None:
        """Make the pass, and keep the places for `records()`."""
        for block, (slices, numbers, starts, ends) in self._pass():
            places = self._coordinates(block, slices, starts, ends)
            self._by_record.add(self._wanted.first_in_record(numbers), places)

    def records(self, steps: int) -> Iterator[Records]:
        """The wanted records in the order of their keys, with a place in each of their first few steps.

        It yields at least once, even if there is no record.
        """
        for partition in range(max(1, self._partitions)):
            numbers = self._numbers(partition)
            numbers = numbers[self._wanted.first_in_record(numbers) == numbers]
            places = self._by_record.earliest(partition, steps)
            firsts = np.searchsorted(places["number"], numbers % PARTITION_SIZE)
            ranges = self._wanted[numbers]
            yield Records(ranges.keys, ranges.queries, places, np.append(firsts, len(places)))

    def gaps(self) -> Iterator[dict[str, Any]]:
        """The parts of the ranges that no step holds, in the order of their keys, each with its reason."""
        skipped = self._view.plan.skipped
        for first in range(0, len(skipped), _SKIPPED_AT_ONCE):
            _, numbers, starts, ends = self._overlaps(skipped[first : first + _SKIPPED_AT_ONCE])
            self._skipped.add(numbers, starts, ends)
        for partition in range(self._partitions):
            numbers, starts, ends, is_skipped = self._untrained(partition)
            ranges = self._wanted[numbers]
            shards, firsts = np.unique(ranges.keys >> 32, return_index=True)
            by_shard = np.split(np.arange(len(numbers)), firsts)[1:]
            for shard, chosen in zip(shards.tolist(), by_shard, strict=True):
                gaps = Gaps(
                    ranges.keys[chosen] & 0xFFFFFFFF, starts[chosen], ends[chosen], is_skipped[chosen]
                )
                for gap, reason in self._absence.reasons(shard, gaps):
                    at = chosen[gap]
                    yield {"query": int(ranges.queries[at]), "key": int(ranges.keys[at]), **reason}

    def _pass(self) -> Iterator[tuple[StepBlock, tuple[Array, Array, Array, Array]]]:
        """The blocks that hold any wanted range, with their overlaps, which are counted and kept."""
        for block in self._view:
            slices, numbers, starts, ends = overlaps = self._overlaps(block.samples)
            if len(slices):
                self._count(block, slices, self._wanted[numbers].queries)
                self._trained.add(numbers, starts, ends)
                yield block, overlaps

    def _coordinates(self, block: StepBlock, slices: Array, starts: Array, ends: Array) -> dict[str, Array]:
        coordinates = self._view.slice_coordinates(block, slices)
        coordinates["column"] += starts - block.samples[slices, START]
        return {**coordinates, "start": starts, "end": ends}

    @property
    def _partitions(self) -> int:
        return -(-len(self._wanted) // PARTITION_SIZE)

    def _numbers(self, partition: int) -> Array:
        first = partition * PARTITION_SIZE
        return np.arange(first, min(first + PARTITION_SIZE, len(self._wanted)))

    @cached_property
    def _absence(self) -> Absence:
        return Absence(self._view.plan)

    def _overlaps(self, samples: Array) -> tuple[Array, Array, Array, Array]:
        """Find the slices and wanted ranges that share tokens: (slice, range number, start, end) arrays."""
        slices = np.flatnonzero(self._is_wanted_shard[samples[:, SHARD]])
        candidates = samples[slices].astype(np.int64)
        keys = record_keys(candidates)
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

    def _untrained(self, partition: int) -> tuple[Array, Array, Array, Array]:
        """The untrained parts of a partition's ranges: (range number, start, end, is skipped) arrays."""
        first = partition * PARTITION_SIZE
        numbers = self._numbers(partition)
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
