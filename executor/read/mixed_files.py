"""Noticing that a plan of format version 1 holds files of another plan.

Version 1's checksums do not include the plan's key, so another plan's rows and steps pass them. Checking
all rows against the fingerprint would take as long as `planfeed verify`, so this checks a sample.
"""

from pathlib import Path

import numpy as np

from planfeed.executor.read.by_range import ROW_FILES, read_batch_rows, read_digest
from planfeed.executor.schedule import Schedule
from planfeed.formats.common.hashing import as_hex, fold
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.checksums import DIGEST, hash_row, with_row
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.row_block import RowBlock

_STEPS_CHECKED = 16  # of a local plan. At a URL each costs requests, so only the last is checked.
_ROWS_WATCHED = 32


class MixedFilesGuard:
    """Refuses a version 1 plan whose files do not belong together. Later versions need no guard."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._is_keyed = plan.manifest.format_version > 1
        self._is_local = isinstance(plan.path, Path)
        self._stride = max(1, plan.manifest.rows // _ROWS_WATCHED)
        self._seen: bytes | None = None

    def check(self) -> None:
        """Check the files against plan.json on the first call, and afterwards that they have not changed."""
        if self._is_keyed:
            return
        watched = self._watched_bytes()
        if self._seen is None:
            self._check_steps()
            self._seen = watched
        elif watched != self._seen:
            self._plan.refuse("the plan changed while it was read", *ROW_FILES, "steps.npy")

    def _watched_bytes(self) -> bytes:
        """A sample of the mapped files, which changes if they are overwritten. URLs are pinned instead."""
        if not self._is_local:
            return b""
        return self._plan.checksums[:: self._stride].tobytes() + self._plan.steps[-1:].tobytes()

    def _check_steps(self) -> None:
        """Check that the last digest is the fingerprint, and recompute some digests from their rows."""
        plan = self._plan
        manifest = plan.manifest
        if as_hex(read_digest(plan, manifest.steps - 1)) != manifest.fingerprint:
            plan.refuse("its steps are not those of plan.json", "steps.npy")
        schedule = Schedule(manifest, 0, 1, None, pads=True)
        steps = np.linspace(manifest.steps - 1, 0, _STEPS_CHECKED if self._is_local else 1, dtype=int)
        for step in np.unique(steps).tolist():
            scheduled = schedule.whole_step(step)
            rows = read_batch_rows(plan, [scheduled])[0].block
            before = read_digest(plan, step - 1) if step else 0
            shape_key = manifest.layout.shape_key(scheduled.stage.seq_len, scheduled.stage.align)
            if _digest_after(before, rows, shape_key) != rows.steps[0, DIGEST]:
                plan.refuse(f"the rows of step {step:,} are not those of plan.json", *ROW_FILES)


@lean_kernel
def _digest_after(before: int, step: RowBlock, shape_key: int) -> int:
    """Extend the digest `before` by one step, whose rows have been checked."""
    step_hash = 0
    for row in range(len(step.checksums)):
        first, last = step.boundaries[row], step.boundaries[row + 1]
        content_hash, _ = hash_row(
            step.samples, step.positions, step.cells, step.sources, step.shards, first, last
        )
        step_hash = with_row(step_hash, content_hash, shape_key, 0)
    return fold(before, step_hash)
