"""The guard of `--keep`: the steps that a run in flight has trained on must come out the same."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn, Self

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.values import whole_number
from planfeed.formats.errors import CheckFailedError, PlanfeedError
from planfeed.formats.plan.checksums import DIGEST
from planfeed.formats.plan.directory import PathLike, Plan
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.storage.settings import Storage
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.explain.plan_diff import Outline, changed_exclusion_files, differences, doubts

_MOST_CAUSES = 12


@dataclass(frozen=True)
class KeptSteps:
    """The steps of an old plan before `until`."""

    plan: Plan
    until: int

    @classmethod
    def open(cls, path: PathLike, until: int, storage: Storage) -> Self:
        plan = Plan(path, storage=storage)
        kept = cls(plan, whole_number("The step to keep up to", until, least=0))
        if until > plan.manifest.steps:
            raise PlanfeedError(f"Cannot keep {until:,} steps of {path}: it has {plan.manifest.steps:,}.")
        if plan.damaged("steps.npy"):
            plan.refuse("it does not match its digest", "steps.npy")
        return kept


class KeepGuard:
    """Compares a new plan's steps with the kept steps as they are made, and stops at the first change."""

    def __init__(
        self, kept: KeptSteps, corpus: Corpus, lines: Sequence[ShardLine], sources: Iterable[str]
    ) -> None:
        self._source_ids = {name: number for number, name in enumerate(sources)}
        self._old = kept.plan
        self._until = kept.until
        self._corpus = corpus
        self._lines = lines
        self._steps_seen = 0
        self._stage_starts: list[int] = []

    def begin_stage(self) -> None:
        self._stage_starts.append(self._steps_seen)

    def check(self, steps: Array) -> None:
        """Compare the next items of the new plan's steps.npy."""
        old_digests = self._old.steps[self._steps_seen : self._until, DIGEST][: len(steps)]
        changed = np.flatnonzero(old_digests != steps[: len(old_digests), DIGEST])
        if len(changed):
            self._refuse(self._steps_seen + int(changed[0]), has_ended=False)
        self._steps_seen += len(steps)

    def finish(self) -> None:
        """Refuse a new plan that ends too soon, and warn of the changes that no step's digest shows."""
        if self._steps_seen < self._until:
            self._refuse(self._steps_seen, has_ended=True)
        if self._until and self._old.manifest.unhashed_files:
            for doubt in doubts(self._old.lines(), self._lines):
                warnings.warn(doubt, stacklevel=1)
        stages = sum(stage.first_step < self._until for stage in self._old.manifest.stages)
        for change in changed_exclusion_files(self._old.manifest.settings, self._corpus.settings, stages):
            warnings.warn(f"{change}. The kept steps are the same this time.", stacklevel=1)
        self._warn_of_source_ids()

    def _refuse(self, step: int, *, has_ended: bool) -> NoReturn:
        corpus = self._corpus
        steps = step if has_ended else None
        new = Outline(corpus.settings, self._lines, corpus.exclusions, self._stage_starts, steps)
        causes = differences(self._old, new, step)[:_MOST_CAUSES]
        symptom = f"the new plan ends at step {step:,}" if has_ended else f"step {step:,} changes"
        raise CheckFailedError(
            f"The steps before {self._until:,} of {self._old.path} are not kept: {symptom}. No plan was "
            "written. What differs:" + "".join(f"\n  {cause}" for cause in causes or ["nothing recorded"])
        )

    def _warn_of_source_ids(self) -> None:
        """A step's digest does not cover `source_id`, which numbers the sources as the config lists them."""
        manifest = self._old.manifest
        new_ids = self._source_ids
        stages = [stage for stage in manifest.stages if stage.first_step < self._until]
        trained = {name for stage in stages for name, tokens in stage.tokens.items() if tokens}
        moves = [
            f"{name} was {number}, and is {new_ids[name]}"
            for number, name in enumerate(manifest.sources)
            if name in trained and new_ids.get(name, number) != number
        ]
        if len(moves) > _MOST_CAUSES:
            moves[_MOST_CAUSES:] = [f"and {len(moves) - _MOST_CAUSES:,} more"]
        if moves:
            warnings.warn(
                f"The kept steps have the same tokens, but another `source_id`: {'; '.join(moves)}. To keep "
                "the numbers, list the old sources in their old order, and new ones after them.",
                stacklevel=1,
            )
