"""Whether a run's attempts, taken together, were handed each step, and only once."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planfeed.executor.read.mapped import Reader
from planfeed.executor.schedule import Schedule
from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.directory import Plan
from planfeed.formats.trace import Attempt
from planfeed.tools.audit.runs import Runs, mask_of, runs_of
from planfeed.tools.audit.verify.findings import Finding

_RAGGED_STEPS = 2  # When a job is killed, its ranks are not all at the same batch.
_MOST_SHARES = 1 << 24  # A damaged trace may claim any number.


@dataclass(frozen=True)
class Traced:
    """What one attempt was handed that is the plan's."""

    attempt: Attempt
    plan: Plan  # that it was replayed on
    schedule: Schedule
    batches: Runs
    steps: Runs  # those with any of the batches
    jumps: Runs
    first_time: int
    last_time: int

    def handed(self, step: int) -> list[bool]:
        """For each micro-step of a step, whether it is among the batches."""
        numbers = range(self.schedule.number(step), self.schedule.number(step + 1))
        return [any(start <= number < end for start, end in self.batches) for number in numbers]


class _Team:
    """Attempts whose batches fit together into steps. A share is a data rank, or a context piece of one."""

    def __init__(self, traces: list[Traced]) -> None:
        self._traces, self._attempt, self._schedule = traces, traces[0].attempt, traces[0].schedule
        self._reader = Reader(traces[0].plan)
        pieces = self._attempt.context_size or 1
        self._shares = self._attempt.data_parallel_size * pieces
        self._batches: dict[int, Runs] = defaultdict(tuple)  # by share
        for trace in traces:
            share = trace.attempt.data_rank * pieces + (trace.attempt.context_rank or 0)
            self._batches[share] += trace.batches

    def whole_steps(self) -> Runs:
        """The steps of which every share was handed every batch."""
        if len(self._batches) < self._shares:
            return ()
        is_handed = np.ones(self._schedule.batches, bool)
        for batches in self._batches.values():
            is_handed &= mask_of(batches, self._schedule.batches)
        return tuple(self._steps_within(start, end) for start, end in runs_of(is_handed))

    def _steps_within(self, start: int, end: int) -> tuple[int, int]:
        """The steps whose batches all lie in a range. There may be none."""
        first = self._schedule.slot(start)
        last = self._schedule.slot(end - 1)
        return first.step + (first.micro_step > 0), last.step + last.ends_step

    def touched(self, steps: int) -> Array:
        return mask_of((run for trace in self._traces for run in trace.steps), steps)

    def way_to_deal(self, step: int) -> tuple[object, ...]:
        """Equal for teams whose batches of this step are the same."""
        rows, own = self._reader.hash_rows(self._schedule.whole_step(step)), self._attempt
        micro_batch_size = self._schedule.deal(step).micro_batch_size
        return rows, micro_batch_size, own.data_parallel_size, own.context_split, self._shares

    def lacking(self, step: int) -> set[tuple[int, int]]:
        """The shares and micro-steps of a step that it was not handed."""
        numbers = range(self._schedule.number(step), self._schedule.number(step + 1))
        return {
            (share, micro_step)
            for share in range(self._shares)
            for micro_step, number in enumerate(numbers)
            if not any(start <= number < end for start, end in self._batches.get(share, ()))
        }

    def absences(self, done: Array) -> Iterator[Finding]:
        """A share without a trace is no fault if another team has `done` all these steps again."""
        ranks, seen = self._attempt.ranks, len({trace.attempt.rank for trace in self._traces})
        if len(self._batches) < self._shares and not done[self.touched(len(done))].all():
            kind = "Data ranks" if self._shares == self._attempt.data_parallel_size else "Shares"
            present = mask_of(((each, each + 1) for each in self._batches), min(self._shares, _MOST_SHARES))
            yield Finding.about("missing_ranks", ~present, f"{kind} ", f" of {self._shares} left no trace.")
        elif seen < ranks:
            silent = f"{ranks - seen} of {ranks} ranks left no trace; others got the same rows."
            yield Finding("silent_ranks", silent, is_fault=False)


def _teams(traces: list[Traced]) -> list[_Team]:
    members = defaultdict(list)
    for trace in traces:
        own = trace.attempt
        split = own.context_split, own.context_size or 1
        members[own.deal, own.data_parallel_size, own.micro_batch_size, split].append(trace)
    return list(map(_Team, members.values()))


def _done(teams: list[_Team], steps: int) -> Array:
    """A step is done if, in one way of dealing it, every share of it was handed to some rank."""
    done = mask_of((run for team in teams for run in team.whole_steps()), steps)
    # After a checkpoint inside a step, a team with another plan or other arguments may finish it.
    touched = np.array([team.touched(steps) for team in teams]).reshape(-1, steps)
    is_shared = touched.sum(axis=0, dtype=np.min_scalar_type(len(teams))) > 1
    for step in np.flatnonzero(is_shared & ~done).tolist():
        lacking = defaultdict(list)
        for team in itertools.compress(teams, touched[:, step]):
            lacking[team.way_to_deal(step)].append(team.lacking(step))
        done[step] = any(not set.intersection(*each) for each in lacking.values())
    return done


def coverage(traces: list[Traced], steps: int) -> Iterator[Finding]:
    teams = _teams(traces)
    done = _done(teams, steps)
    for team in teams:
        yield from team.absences(done)

    reached = max((end for trace in traces for _, end in trace.steps), default=0)
    done_runs = runs_of(done)
    complete = done_runs[-1][1] if done_runs else 0
    was_killed = reached < steps and reached - complete <= _RAGGED_STEPS
    jumped = mask_of((jump for trace in traces for jump in trace.jumps), steps) & ~done
    gaps = ~(done | jumped)[: complete if was_killed else reached]
    if gaps.any():
        yield Finding.about("gap", gaps, "Steps ", " were not handed over in full.")
    if jumped.any():
        yield Finding.about(
            "jump", jumped, "Steps ", " were passed over by a seek to a stage.", is_fault=False
        )
    covered = f"The trace has {done.sum():,} of the plan's {steps:,} steps."
    yield Finding("covered", covered, is_fault=False, ranges=done_runs)


def _shared_steps(earlier: Traced, later: Traced, steps: int) -> Array:
    """Those in both, but for one that the later only finishes, after a checkpoint inside it."""
    shared = mask_of(earlier.steps, steps) & mask_of(later.steps, steps)
    if shared.any() and earlier.attempt.data_parallel_size == later.attempt.data_parallel_size:
        first = int(shared.argmax())
        before, after = earlier.handed(first), later.handed(first)
        shared[first] = len(before) != len(after) or np.logical_and(before, after).any()
    return shared


def repeats(traces: list[Traced], steps: int) -> Iterator[Finding]:
    """Steps that come in two attempts were done again after a restart, unless the two ran at one time."""
    of_rank = defaultdict(list)
    for trace in sorted(traces, key=lambda trace: (trace.first_time, trace.last_time)):
        of_rank[trace.attempt.rank].append(trace)
    redone, doubled, from_zero = np.zeros((3, steps), bool)
    for own in of_rank.values():
        for earlier, later in itertools.combinations(own, 2):
            shared = _shared_steps(earlier, later, steps)
            if later.first_time < earlier.last_time:
                doubled |= shared
            elif shared[0]:
                from_zero |= shared
            else:
                redone |= shared
    if doubled.any():
        lead = "Two loaders with one rank were handed steps "
        yield Finding.about("repeat", doubled, lead, " at the same time.")
    if redone.any():
        yield Finding.about("restart", redone, "Steps ", " were done again after a restart.", is_fault=False)
    if from_zero.any():
        doubt = (
            " were done again after a restart from step 0. That is right only if the model started over too."
        )
        yield Finding.about("restart", from_zero, "Steps ", doubt, is_fault=False)
