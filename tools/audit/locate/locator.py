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
from planfeed.planner.explain.token_ranges import TokenRanges
from planfeed.planner.explain.why_not_trained import Absence, Gaps
from planfeed.tools.audit.locate.spill import PILE_SIZE, Piles
from planfeed.tools.audit.locate.wanted import Wanted

_SKIPPED_AT_ONCE = 1 << 18
_LINES_KEPT = 1 << 14


class Whereabouts:
    """One pass over a plan. `places` makes it, and the rest holds once that has ended."""

    def __init__(self, view: PlanView, wanted: Wanted, limit: int | None, scratch: Path) -> None:
        self.counts = Counter[int]()  # of places, by query
        self.first_steps: dict[int, int] = {}  # by query
        self._view = view
        self._wanted = wanted
        self._limit = limit
        self._trained = Piles(scratch / "trained")
        self._skipped = Piles(scratch / "skipped")
        self._line = lru_cache(_LINES_KEPT)(view.plan.shard)
        self._is_wanted_shard = np.zeros(view.plan.manifest.shards, bool)
        self._is_wanted_shard[wanted.shards] = True

    def places(self) -> Iterator[dict[str, Any]]:
        for block in self._view:
            slices, numbers, starts, ends = self._overlaps(block.samples)
            if not len(slices):
                continue
            room = None if self._limit is None else max(0, self._limit - self.counts.total())
            self._count(block, slices, self._wanted[numbers].queries)
            self._trained.add(numbers, starts, ends)

            slices, numbers, starts, ends = (each[:room] for each in (slices, numbers, starts, ends))
            ranges = self._wanted[numbers]
            places = self._view.slice_coordinates(block, slices)
            places["column"] += starts - block.samples[slices, START]
            columns = {"query": ranges.queries, "key": ranges.keys, **places, "start": starts, "end": ends}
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
        for pile in range(-(-len(self._wanted) // PILE_SIZE)):
            numbers, starts, ends, is_skipped = self._gaps(pile)
            ranges = self._wanted[numbers]
            shards, firsts = np.unique(ranges.keys >> 32, return_index=True)
            for shard, own in zip(
                shards.tolist(), np.split(np.arange(len(numbers)), firsts)[1:], strict=True
            ):
                gaps = Gaps(ranges.keys[own] & 0xFFFFFFFF, starts[own], ends[own], is_skipped[own])
                for gap, reason in self._absence.reasons(shard, gaps):
                    yield self._origin(int(ranges.queries[own[gap]]), int(ranges.keys[own[gap]])) | reason

    @cached_property
    def _absence(self) -> Absence:
        return Absence(self._view.plan)

    def _overlaps(self, samples: Array) -> tuple[Array, Array, Array, Array]:
        """Each slice and wanted range that share tokens, and the start and end of those tokens."""
        slices = np.flatnonzero(self._is_wanted_shard[samples[:, SHARD]])
        own = samples[slices].astype(np.int64)
        first, last = self._wanted.near(own[:, SHARD] << 32 | own[:, RECORD], own[:, START], own[:, END])
        slices = np.repeat(slices, last - first)
        numbers = ranges_of(first, last - first)
        ranges = self._wanted[numbers]
        starts = np.maximum(samples[slices, START], ranges.starts)
        ends = np.minimum(samples[slices, END], ranges.ends)
        shares = starts < ends
        return slices[shares], numbers[shares], starts[shares], ends[shares]

    def _count(self, block: StepBlock, slices: Array, queries: Array) -> None:
        distinct, firsts, counts = np.unique(queries, return_index=True, return_counts=True)
        rows = block.rows_of(slices[firsts])
        for query, row, count in zip(distinct.tolist(), rows.tolist(), counts.tolist(), strict=True):
            self.first_steps.setdefault(query, block.first_step + row // block.batch_size)
            self.counts[query] += count

    def _gaps(self, pile: int) -> tuple[Array, Array, Array, Array]:
        """What no step holds of a pile's ranges: their numbers, starts and ends, and which were skipped."""
        first = pile * PILE_SIZE
        numbers = np.arange(first, min(first + PILE_SIZE, len(self._wanted)))
        ranges = self._wanted[numbers]
        wanted = TokenRanges.of(numbers - first, ranges.starts, ranges.ends)
        trained = self._trained.union(pile)
        skipped = self._skipped.union(pile)
        # Between two neighbouring edges, all tokens fare alike.
        edges = np.sort(np.concatenate([wanted.edges, trained.edges, skipped.edges]))
        lows, highs = edges[:-1], edges[1:]
        is_gap = (lows < highs) & wanted.holds(lows) & ~trained.holds(lows)
        in_pile, starts = np.divmod(lows[is_gap].astype(np.int64), 2**32)
        ends = highs[is_gap].astype(np.int64) % 2**32
        return first + in_pile, starts, ends, skipped.holds(lows[is_gap])

    def _origin(self, query: int, key: int) -> dict[str, Any]:
        shard, record = divmod(key, 2**32)
        line = self._line(shard)
        return {"query": query, "source": line.source, "file": line.file, "record": record}
