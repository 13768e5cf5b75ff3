"""Going through a plan in bounded memory, and saying where in training a slice lies."""

import bisect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from planfeed.executor import Loader
from planfeed.executor.read.mapped import Reader
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.common.parallel import threaded_map
from planfeed.formats.plan.checksums import END, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.topology import Topology

_SLICES_AT_ONCE = 1 << 19
_CHECKERS = 3
_DICTS_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class Steps:
    """Consecutive whole steps of one size, checked as training would check them."""

    slot: ScheduledBatch  # its `step` is the first
    batch_size: int
    boundaries: Array  # of its rows, in `samples`
    samples: Array


def mesh_of(plan: Plan, given: dict[str, int] | None) -> dict[str, int]:
    return given or plan.manifest.mesh or {"dp": 1}


class PlanView:
    """A plan, dealt out on the mesh that is given, or else on its own."""

    def __init__(self, plan: Plan, mesh: dict[str, int] | None = None) -> None:
        self.plan = plan
        self.mesh = mesh_of(plan, mesh)
        self.topology = Topology.from_mesh(self.mesh, 0)
        self.schedule = Schedule(plan.manifest, 0, self.topology.data_parallel_size, None, pads=True)
        self._ranks = np.array(self.topology.constructor_ranks)
        self._reader = Reader(plan)

    def __iter__(self) -> Iterator[Steps]:
        """Checking costs more than most questions do, so the next pieces are checked on threads."""
        with threaded_map(self._checked, self.pieces(), _CHECKERS) as checked:
            yield from checked

    def pieces(self) -> Iterator[ScheduledBatch]:
        """Runs of whole steps of one size."""
        manifest, step = self.plan.manifest, 0
        # Rows take memory too, even empty ones, so each counts as a slice.
        rows = _SLICES_AT_ONCE * manifest.rows // (manifest.slices + manifest.rows)
        for span in (span for stage in manifest.stages for span in stage.spans):
            end, most = step + span.steps, max(1, rows // span.global_batch_size)
            for first in range(step, end, most):
                one, count = self.schedule.whole_step(first), min(most, end - first)
                yield one.through(one.first_row + count * one.rows)
            step = end

    def step(self, number: int) -> Steps:
        return self._checked(self.schedule.whole_step(number))

    def _checked(self, slot: ScheduledBatch) -> Steps:
        rows = self._reader.excerpt(slot)
        return Steps(slot, self.schedule.deal(slot.step).global_batch_size, rows.boundaries, rows.samples)

    def row_places(self, steps: Steps, rows: Array) -> dict[str, Array]:
        """Where some rows of `steps` are trained. `row` counts in the step, and `batch_row` in the batch."""
        deal = self.schedule.deal(steps.slot.step)
        step, row = np.divmod(rows, steps.batch_size)
        data_rank, in_share = np.divmod(row, deal.micro_steps * deal.micro_batch_size)
        micro_step, batch_row = np.divmod(in_share, deal.micro_batch_size)
        return {
            "step": steps.slot.step + step,
            "row": row,
            "rank": self._ranks[data_rank],  # the first of those that get it
            "data_rank": data_rank,
            "micro_step": micro_step,
            "batch_row": batch_row,
        }

    def places(self, steps: Steps, slices: Array) -> dict[str, Array]:
        """As `row_places`, for some slices, with the column at which each starts under right padding."""
        rows = np.searchsorted(steps.boundaries, slices, side="right") - 1
        # An encoder-decoder's two slices each have an array of their own.
        is_packed = self.plan.manifest.layout.sides == 1
        columns = _columns(steps, slices, rows) if is_packed else np.zeros(len(slices), np.int64)
        return {**self.row_places(steps, rows), "column": columns}


def _columns(steps: Steps, slices: Array, rows: Array) -> Array:
    """Where slices start in their `rows`. Only those rows are summed, since a question may touch few."""
    used, own = np.unique(rows, return_inverse=True)
    firsts, align = steps.boundaries[used], steps.slot.stage.align
    counts = steps.boundaries[used + 1] - firsts
    samples = steps.samples[ranges_of(firsts, counts)]
    heads = np.cumsum(counts) - counts  # each row's first slice, in `samples`
    sizes = (samples[:, END] - samples[:, START] + (align - 1)) // align * align
    starts = np.cumsum(sizes, dtype=np.int64) - sizes
    return np.asarray(starts[slices - (firsts - heads)[own]] - starts[heads[own]])


def loader_of(plan: Plan, keywords: dict[str, Any], **options: Any) -> Loader:
    with warnings.catch_warnings():  # What it says of its cache is advice for training.
        warnings.filterwarnings("ignore", "The cache in")
        return Loader(str(plan.path), **keywords, **options)


def shared_steps(a: Plan, b: Plan) -> int:
    """The number of steps before the first that two plans do not both have."""
    readers = [Reader(plan) for plan in (a, b)]

    def differs(step: int) -> bool:  # A digest chains the one before, so this turns true only once.
        return readers[0].digest_before(step + 1) != readers[1].digest_before(step + 1)

    return bisect.bisect_left(range(min(a.manifest.steps, b.manifest.steps)), True, key=differs)


def as_dicts(columns: dict[str, Array]) -> Iterator[dict[str, int]]:
    """The rows of a table, made a few at a time: as Python objects they take many times the memory."""
    for first in range(0, max(map(len, columns.values())), _DICTS_AT_ONCE):
        lists = (column[first : first + _DICTS_AT_ONCE].tolist() for column in columns.values())
        for values in zip(*lists, strict=True):
            yield dict(zip(columns, values, strict=True))
