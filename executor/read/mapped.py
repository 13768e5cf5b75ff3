"""One process's access to a plan: it runs kernels on a batch's rows, and says what is damaged."""

import mmap
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np

from planfeed.executor.read import kernel_helpers as fetch
from planfeed.executor.read.by_range import ROW_FILES, read_digest, read_shares, refuse_rows
from planfeed.executor.read.kernel_helpers import (
    ALL_SHARDS,
    BAD_READ,
    BAD_ROW,
    BAD_SLICE,
    BAD_STEP,
    FINE,
    NOT_OPEN,
)
from planfeed.executor.read.mixed_files import MixedFilesGuard
from planfeed.executor.read.open_shards import OpenShards
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import END, RECORD, SHARD, START, TARGETS
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.row_block import RowBlock

Kernel: TypeAlias = Callable[..., tuple[int, int]]


class Reader:
    """It checks the rows of any plan, and reads the tokens of one that can be mapped."""

    def __init__(self, plan: Plan, *, mapped: bool = True, cap: int | None = None) -> None:
        self._plan, manifest = plan, plan.manifest
        self._shards = OpenShards(plan, mapped=mapped, cap=cap)
        self._guard = MixedFilesGuard(plan)
        self._sides = manifest.layout.sides
        longest = max(
            sum(field.size for field in manifest.layout.fields), *(stage.seq_len for stage in manifest.stages)
        )
        self._buffer = np.empty(0 if mapped else longest, np.int64)
        self._direct: dict[Kernel, Kernel] = {}
        self._lock = threading.Lock()  # A shard must not be closed under another thread's kernel.

    def run(self, kernel: Kernel, slot: ScheduledBatch, *arguments: object) -> int:
        """Run a batch kernel, opening the shards that it needs, and return its number."""
        request = (slot.step, slot.first_row, slot.last_row, self._sides * slot.stage.seq_len, 0, ALL_SHARDS)
        plan, handles, direct = self._plan.whole, self._shards.handles, self._direct.get(kernel)
        with self._lock:
            status, number = (direct or kernel)(plan, handles, self._buffer, request, *arguments)
            if not direct:
                self._direct[kernel] = _without_dispatch(kernel)
            if status == NOT_OPEN:
                groups = self._shard_groups(slot)
                highs = [*(min(later) for later in groups[1:]), ALL_SHARDS]
                for group, high in zip(groups, highs, strict=True):
                    self._shards.ensure(group)
                    request = (*request[:4], min(group), high)
                    status, number = kernel(plan, handles, self._buffer, request, *arguments)
                    if status != FINE:
                        break
        if status != FINE:
            self._refuse(plan, status, number)
        return number

    def advise(self, slot: ScheduledBatch) -> None:
        """Have the system start reading a batch that is not yet due. Its faults can wait until it is."""
        rows = (slot.first_row, slot.last_row, self._sides * slot.stage.seq_len)
        arguments = (self._plan.whole, self._shards.handles, *rows, mmap.PAGESIZE)
        with self._lock:
            for group in self._shard_groups(slot) if fetch.advise(*arguments) else []:
                try:
                    self._shards.ensure(group)
                except PlanfeedError:
                    return
                fetch.advise(*arguments)

    def excerpt(self, slot: ScheduledBatch) -> RowBlock:
        """A slot's rows and its step, checked, and read by range."""
        self._guard.check()
        return read_shares(self._plan, [slot])[0].excerpt

    def row_lengths(self, slot: ScheduledBatch) -> Array:
        """The positions that each of a batch's rows fills, for outputs whose shape depends on them."""
        self.hash_rows(slot)
        rows = self._around(slot)
        boundaries = rows.boundaries[slot.first_row - rows.first_row : slot.last_row - rows.first_row + 1]
        slices, align = rows.samples[boundaries[0] : boundaries[-1]].astype(np.int64), slot.stage.align
        ends = np.cumsum(np.append(0, -((slices[:, START] - slices[:, END]) // align) * align))
        return np.asarray(np.diff(ends[boundaries - boundaries[0]]))

    def loss_tokens(self, slot: ScheduledBatch) -> int:
        """Call after `run`, which checks the step, and before the batch is handed over."""
        self._guard.check()
        rows = self._around(slot)
        return int(rows.steps.item(slot.step - rows.first_step, TARGETS))

    def hash_rows(self, slot: ScheduledBatch) -> int:
        rows, most_tokens = self._around(slot), self._sides * slot.stage.seq_len
        first, last = slot.first_row - rows.first_row, slot.last_row - rows.first_row
        status, number = fetch.hash_rows(rows, first, last, most_tokens)
        if status != FINE:
            self._refuse(rows, status, number)
        return number

    def digest_before(self, step: int) -> int:
        self._guard.check()
        return read_digest(self._plan, step - 1) if step else 0

    def close(self) -> None:
        with self._lock:
            self._shards.close()

    def _shard_groups(self, slot: ScheduledBatch) -> list[dict[int, int]]:
        """The shards of rows that were checked, in order, in groups that can be open together.

        Each comes with the position of its first slice in these rows.
        """
        first, last = self._plan.boundaries[[slot.first_row, slot.last_row]]
        shards, positions = self._plan.samples[first:last, SHARD], self._plan.positions[first:last]
        firsts = dict(zip(shards[::-1].tolist(), positions[::-1].tolist(), strict=True))
        needed, cap = sorted(firsts.items()), self._shards.cap
        return [dict(needed[at : at + cap]) for at in range(0, len(needed), cap)]

    def _around(self, slot: ScheduledBatch) -> RowBlock:
        """An excerpt that includes a slot's rows."""
        return self._plan.whole if isinstance(self._plan.path, Path) else self.excerpt(slot)

    def _refuse(self, rows: RowBlock, status: int, number: int) -> NoReturn:
        plan = self._plan
        if status in (BAD_STEP, BAD_ROW):
            refuse_rows(plan, status, number + (rows.first_step if status == BAD_STEP else rows.first_row))
        path = plan.payload(plan.shard(int(rows.samples[number, SHARD])))
        if status == BAD_SLICE:
            row = rows.first_row + int(np.searchsorted(rows.boundaries, number, side="right")) - 1
            plan.refuse(f"a slice of row {row:,} lies outside {path}", *ROW_FILES)
        problem = "could not be read in full" if status == BAD_READ else "holds a value that is no token id"
        raise PlanfeedError(
            f"{path} is damaged: record {rows.samples[number, RECORD]} {problem}. Put back the file that "
            "was planned."
        )


def _without_dispatch(kernel: Any) -> Kernel:
    """A kernel that has been called, without numba's look at the types of its arguments.

    That takes a tenth of a small batch's time, and a form always passes the same types.
    """
    only, *others = kernel.overloads.values()
    return cast(Kernel, kernel if others else only.entry_point)
