"""The guard for a run in flight: the steps that it has trained on must come out the same."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import CheckFailedError, PlanfeedError
from planfeed.formats.plan.checksums import DIGEST
from planfeed.formats.plan.directory import PathLike, Plan
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.storage.settings import Storage
from planfeed.formats.topology import whole_number
from planfeed.planner.corpus.past import Past, past_of_plan
from planfeed.planner.explain.plan_diff import Outline, differences, doubts

_MOST_CAUSES = 12


class Keeper:
    """Compares a new plan's steps, as they are made, with an old plan's steps before `until`."""

    def __init__(self, old: PathLike, until: int, storage: Storage) -> None:
        self._old = Plan(old, storage=storage)
        self._until = whole_number("The step to keep up to", until, least=0)
        self._seen = 0
        self._stage_starts: list[int] = []
        if until > self._old.manifest.steps:
            raise PlanfeedError(f"Cannot keep {until:,} steps of {old}: it has {self._old.manifest.steps:,}.")
        if self._old.damaged("steps.npy"):
            self._old.refuse("it does not match its digest", "steps.npy")

    def begin_stage(self) -> None:
        self._stage_starts.append(self._seen)

    def past(self) -> Past:
        return past_of_plan(self._old)

    def warn_of_source_ids(self, sources: Sequence[str]) -> None:
        """A step's digest does not cover `source_id`, which numbers the sources as the config lists them."""
        manifest = self._old.manifest
        stages = [stage for stage in manifest.stages if stage.first_step < self._until]
        trained = {name for stage in stages for name, tokens in stage.tokens.items() if tokens}
        moves = [
            f"{name} was {number}, and is {sources.index(name)}"
            for number, name in enumerate(manifest.settings["sources"])
            if name in trained and name in sources and sources.index(name) != number
        ]
        if moves:
            warnings.warn(
                f"The kept steps have the same tokens, but another `source_id`: {'; '.join(moves)}. To keep "
                "the numbers, list the old sources in their old order, and new ones after them.",
                stacklevel=1,
            )

    def check(
        self, steps: Array | None, settings: dict[str, Any], lines: Sequence[ShardLine], exclusions: Array
    ) -> None:
        """Compare the next steps. None says that there are no more."""
        old = self._old.steps[self._seen : self._until, DIGEST]
        if steps is None:
            changed = np.arange(len(old))  # All that are left are missing.
        else:
            changed = np.flatnonzero(old[: len(steps)] != steps[: len(old), DIGEST])
        if len(changed):
            step = self._seen + int(changed[0])
            new = Outline(settings, lines, exclusions, self._stage_starts, step if steps is None else None)
            causes = differences(self._old, new, step)[:_MOST_CAUSES]
            symptom = f"the new plan ends at step {step:,}" if steps is None else f"step {step:,} changes"
            raise CheckFailedError(
                f"The steps before {self._until:,} of {self._old.path} are not kept: {symptom}. No plan was "
                "written. What differs:" + "".join(f"\n  {cause}" for cause in causes or ["nothing recorded"])
            )
        if steps is None and self._until and self._old.manifest.unhashed_files:
            for doubt in doubts(self._old.lines(), lines):
                warnings.warn(doubt, stacklevel=1)
        self._seen += 0 if steps is None else len(steps)
