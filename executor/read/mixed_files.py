"""Noticing that a plan of format version 1 holds files of another plan.

Its checksums have no key, so another plan's rows and steps pass them. Checking all its rows against its
fingerprint would take as long as `planfeed verify`, so this checks a sample.
"""

from pathlib import Path

import numpy as np

from planfeed.executor.read.by_range import ROW_FILES, read_digest, read_shares
from planfeed.executor.schedule import Schedule
from planfeed.formats.common.hashing import as_hex, fold
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.plan.checksums import DIGEST, hash_row, with_row
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.row_block import RowBlock

_STEPS_CHECKED = 16  # of a local plan. At a URL each costs requests, so only the last is checked.
_ROWS_WATCHED = 32


class MixedFilesGuard:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._is_keyed = plan.manifest.format_version > 1
        self._is_local = isinstance(plan.path, Path)
        self._stride = max(1, plan.manifest.rows // _ROWS_WATCHED)
        self._seen: bytes | None = None

    def check(self) -> None:
        """The first call checks the files against plan.json, and later ones that they are still the same."""
        if self._is_keyed:
            return
        watched = self._watched_bytes()
        if self._seen is None:
            self._check_steps()
            self._seen = watched
        elif watched != self._seen:
            self._plan.refuse("the plan changed while it was read", *ROW_FILES, "steps.npy")

    def _watched_bytes(self) -> bytes:
        """A map shows what is written over its file. A file at a URL is pinned to its version."""
        if not self._is_local:
            return b""
        return self._plan.checksums[:: self._stride].tobytes() + self._plan.steps[-1:].tobytes()

    def _check_steps(self) -> None:
        """The last digest must be the fingerprint, and the digests of some steps follow from their rows."""
        plan, manifest = self._plan, self._plan.manifest
        if as_hex(read_digest(plan, manifest.steps - 1)) != manifest.fingerprint:
            plan.refuse("its steps are not those of plan.json", "steps.npy")
        schedule = Schedule(manifest, 0, 1, None, pads=True)
        steps = np.linspace(manifest.steps - 1, 0, _STEPS_CHECKED if self._is_local else 1, dtype=int)
        for step in np.unique(steps).tolist():
            slot = schedule.whole_step(step)
            rows = read_shares(plan, [slot])[0].excerpt
            before = read_digest(plan, step - 1) if step else 0
            shape_key = manifest.layout.shape_key(slot.stage.seq_len, slot.stage.align)
            if _digest_after(before, rows, shape_key) != rows.steps[0, DIGEST]:
                plan.refuse(f"the rows of step {step:,} are not those of plan.json", *ROW_FILES)


@lean_kernel
def _digest_after(before: int, step: RowBlock, shape_key: int) -> int:
    """The digest of the run through a step whose rows have been checked."""
    rows = 0
    for row in range(len(step.checksums)):
        first, last = step.boundaries[row], step.boundaries[row + 1]
        rows = with_row(rows, hash_row(step.samples, step.positions, step.shards, first, last)[0], shape_key)
    return fold(before, rows)
