"""Whether the loaders of a run, taken together, delivered each step, and only once.

An attempt is the life of one loader, and leaves one trace. A share is what one loader delivers of a step: the
rows of a data rank, or under context parallelism one part of those rows.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planfeed.executor.view import PlanView, Schedule
from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.directory import Plan
from planfeed.formats.trace import Attempt
from planfeed.tools.audit.runs import Runs, mask_of, runs_of
from planfeed.tools.audit.verify.findings import Finding

_UNFINISHED_STEPS = (
    2  # Steps that may be incomplete at the end, since a kill finds ranks at different batches.
)
_MOST_SHARES = 1 << 24  # Bounds a mask's memory, since a damaged trace may claim any number of shares.


@dataclass(frozen=True)
class Trace:
    """The batches of one attempt that matched the plan."""

    attempt: Attempt
    plan: Plan  # the one that the attempt read
    schedule: Schedule
    batches: Runs  # numbered as in `schedule`
    steps: Runs  # those that have any of `batches`
    jumps: Runs  # steps that a seek to a stage passed over
    first_time: int
    last_time: int

    def delivered(self, step: int) -> list[bool]:
        """For each micro-step of a step, whether its batch was delivered."""
        numbers = range(self.schedule.number(step), self.schedule.number(step + 1))
        return [any(start <= number < end for start, end in self.batches) for number in numbers]


class _Group:
    """Attempts with the same plan and the same split of a step, whose shares therefore add up to steps."""

    def __init__(self, traces: list[Trace]) -> None:
        self._traces = traces
        self._attempt = traces[0].attempt
        self._schedule = traces[0].schedule
        self._view = PlanView(traces[0].plan)
        parts = self._attempt.context_size or 1
        self._shares = self._attempt.data_parallel_size * parts
        self._batches: dict[int, Runs] = defaultdict(tuple)  # by share
        for trace in traces:
            share = trace.attempt.data_rank * parts + (trace.attempt.context_rank or 0)
            self._batches[share] += trace.batches

    def whole_steps(self) -> Runs:
        """The steps of which every batch of every share was delivered."""
        if len(self._batches) < self._shares:
            return ()
        is_delivered = np.ones(self._schedule.batches, bool)
        for batches in self._batches.values():
            is_delivered &= mask_of(batches, self._schedule.batches)
        return tuple(self._steps_within(start, end) for start, end in runs_of(is_delivered))

    def _steps_within(self, start: int, end: int) -> tuple[int, int]:
        """The range of steps whose batches all lie in `start:end`. It may be empty."""
        first = self._schedule.batch(start)
        last = self._schedule.batch(end - 1)
        return first.step + (first.micro_step > 0), last.step + last.ends_step

    def begun(self, steps: int) -> Array:
        """A mask of the steps of which any batch was delivered."""
        return mask_of((run for trace in self._traces for run in trace.steps), steps)

    def batching_key(self, step: int) -> tuple[object, ...]:
        """A key that is equal for two groups if they cut this step into the same batches."""
        rows = self._view.hash_step(step)
        attempt = self._attempt
        micro_batch_size = self._schedule.split_of(step).micro_batch_size
        return rows, micro_batch_size, attempt.data_parallel_size, attempt.context_split, self._shares

    def lacking(self, step: int) -> set[tuple[int, int]]:
        """The batches of a step that were not delivered, each as (share, micro-step)."""
        numbers = range(self._schedule.number(step), self._schedule.number(step + 1))
        return {
            (share, micro_step)
            for share in range(self._shares)
            for micro_step, number in enumerate(numbers)
            if not any(start <= number < end for start, end in self._batches.get(share, ()))
        }

    def missing_ranks(self, done: Array) -> Iterator[Finding]:
        """Report ranks without a trace. A missing share is a fault unless its steps are `done` anyway."""
        ranks = self._attempt.ranks
        seen = len({trace.attempt.rank for trace in self._traces})
        if len(self._batches) < self._shares and not done[self.begun(len(done))].all():
            kind = "Data ranks" if self._shares == self._attempt.data_parallel_size else "Shares"
            present = mask_of(((each, each + 1) for each in self._batches), min(self._shares, _MOST_SHARES))
            yield Finding.about("missing_ranks", ~present, f"{kind} ", f" of {self._shares} left no trace.")
        elif seen < ranks:
            silent = f"{ranks - seen} of {ranks} ranks left no trace; others got the same rows."
            yield Finding("silent_ranks", silent, is_fault=False)


def _groups(traces: list[Trace]) -> list[_Group]:
    by_split = defaultdict(list)
    for trace in traces:
        attempt = trace.attempt
        split = attempt.context_split, attempt.context_size or 1
        by_split[attempt.deal, attempt.data_parallel_size, attempt.micro_batch_size, split].append(trace)
    return list(map(_Group, by_split.values()))


def _done(groups: list[_Group], steps: int) -> Array:
    """A mask of the steps that were delivered in full, by one group or by several that cut them alike."""
    done = mask_of((run for group in groups for run in group.whole_steps()), steps)
    # After a checkpoint inside a step, a group with another plan or other arguments may finish it.
    begun = np.array([group.begun(steps) for group in groups]).reshape(-1, steps)
    is_shared = begun.sum(axis=0, dtype=np.min_scalar_type(len(groups))) > 1
    for step in np.flatnonzero(is_shared & ~done).tolist():
        lacking = defaultdict(list)
        for group in itertools.compress(groups, begun[:, step]):
            lacking[group.batching_key(step)].append(group.lacking(step))
        done[step] = any(not set.intersection(*each) for each in lacking.values())
    return done


def coverage(traces: list[Trace], steps: int) -> Iterator[Finding]:
    """Report missing ranks, gaps, jumps, and how many of the plan's `steps` were delivered."""
    groups = _groups(traces)
    done = _done(groups, steps)
    for group in groups:
        yield from group.missing_ranks(done)

    reached = max((end for trace in traces for _, end in trace.steps), default=0)
    done_runs = runs_of(done)
    complete = done_runs[-1][1] if done_runs else 0
    was_killed = reached < steps and reached - complete <= _UNFINISHED_STEPS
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


def _steps_in_both(earlier: Trace, later: Trace, steps: int) -> Array:
    """A mask of the steps that both attempts delivered.

    A step does not count if `later` only finished it, after a checkpoint between two of its micro-steps.
    """
    shared = mask_of(earlier.steps, steps) & mask_of(later.steps, steps)
    if shared.any() and earlier.attempt.data_parallel_size == later.attempt.data_parallel_size:
        first = int(shared.argmax())
        before, after = earlier.delivered(first), later.delivered(first)
        shared[first] = len(before) != len(after) or np.logical_and(before, after).any()
    return shared


def repeats(traces: list[Trace], steps: int) -> Iterator[Finding]:
    """Report steps that a rank delivered in two attempts. That is a fault if the two ran at one time."""
    of_rank = defaultdict(list)
    for trace in sorted(traces, key=lambda trace: (trace.first_time, trace.last_time)):
        of_rank[trace.attempt.rank].append(trace)
    redone, doubled, from_zero = np.zeros((3, steps), bool)
    for attempts in of_rank.values():
        for earlier, later in itertools.combinations(attempts, 2):
            shared = _steps_in_both(earlier, later, steps)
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
