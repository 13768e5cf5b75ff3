"""The default reader: kernels read tokens straight from local shards, by maps or by plain reads."""

import mmap
import threading

import numpy as np

from planfeed.executor.read import kernel_helpers
from planfeed.executor.read.kernel_helpers import ALL_SHARDS, FINE, NOT_OPEN, PlainTuple, Request
from planfeed.executor.read.open_shards import OpenShards
from planfeed.executor.read.page_advice import PageAdvisor
from planfeed.executor.read.reader import Kernel
from planfeed.executor.read.rows import RowReader
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.directory import Plan


class MappedReader:
    """A `Reader` for a plan whose files are all local. Without `use_maps`, it reads each slice by `pread`."""

    def __init__(self, plan: Plan, *, use_maps: bool, max_open_shards: int | None) -> None:
        self.rows = RowReader(plan)
        self._plan = plan
        self._block = tuple(plan.whole)
        self._layout = plan.manifest.layout
        self._shards = OpenShards(plan, use_maps=use_maps, cap=max_open_shards)
        record_bytes = sum(field.size for field in plan.manifest.layout.fields)
        longest_slice = max(record_bytes, *(stage.seq_len for stage in plan.manifest.stages))
        self._buffer = np.empty(0 if use_maps else longest_slice, np.int64)
        self._lock = threading.Lock()  # A shard must not be closed under another thread's kernel.

    def run(self, kernel: Kernel, scheduled: ScheduledBatch, *arguments: object) -> int:
        request = self._request(scheduled)
        with self._lock:
            status, result = kernel(self._block, self._shards.handles, self._buffer, request, *arguments)
            if status == NOT_OPEN:
                status, result = self._open_and_run(kernel, Request(*request), arguments)
        if status != FINE:
            self.rows.refuse(self._plan.whole, status, result)
        return result

    def read_ahead(self, schedule: Schedule, stride: int) -> PageAdvisor:
        return PageAdvisor(self._advise, schedule)

    def close(self) -> None:
        with self._lock:
            self._shards.close()

    def _request(self, scheduled: ScheduledBatch) -> PlainTuple:
        """The values of the `Request` for a whole batch."""
        max_row_tokens = self._layout.row_positions(scheduled.stage.seq_len)
        return scheduled.step, scheduled.first_row, scheduled.last_row, max_row_tokens, 0, ALL_SHARDS

    def _open_and_run(
        self, kernel: Kernel, request: Request, arguments: tuple[object, ...]
    ) -> tuple[int, int]:
        """Open a batch's shards, and call the kernel once for each group that can be open together."""
        groups = self._shard_groups(request)
        edges = [*map(min, groups), ALL_SHARDS]
        for number, group in enumerate(groups):
            self._shards.ensure_open(group)
            request = request._replace(first_shard=edges[number], last_shard=edges[number + 1])
            status, result = kernel(
                self._block, self._shards.handles, self._buffer, tuple(request), *arguments
            )
            if status != FINE:
                break
        return status, result

    def _advise(self, scheduled: ScheduledBatch) -> None:
        """Ask the system to start reading a coming batch. Errors are left for when that batch is due."""
        request = Request(*self._request(scheduled))
        arguments = (self._plan.whole, self._shards.handles, request, mmap.PAGESIZE)
        with self._lock:
            slices_in_closed_shards = kernel_helpers.advise(*arguments)
            if not slices_in_closed_shards:
                return
            for group in self._shard_groups(request):
                try:
                    self._shards.ensure_open(group)
                except PlanfeedError:
                    return
                kernel_helpers.advise(*arguments)

    def _shard_groups(self, request: Request) -> list[dict[int, int]]:
        """The shards that some checked rows need, in rising order, in groups that fit the cap.

        A group maps each shard to the position of its first slice in these rows.
        """
        first, last = self._plan.boundaries[[request.first_row, request.last_row]]
        shards = self._plan.samples[first:last, SHARD]
        positions = self._plan.positions[first:last]
        # Reversed, so that a shard's first slice is the entry that stays.
        first_positions = dict(zip(shards[::-1].tolist(), positions[::-1].tolist(), strict=True))
        needed = sorted(first_positions.items())
        cap = self._shards.cap
        return [dict(needed[start : start + cap]) for start in range(0, len(needed), cap)]
