"""The arithmetic of a stage: the sizes of its steps."""

import itertools
from collections.abc import Iterator

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import StepRun
from planfeed.planner.config.run import Config, Ramp, Stage

_ENDLESS = 2**62


def step_runs(stage: Stage, ramp_steps: int) -> Iterator[StepRun]:
    """The stage's steps, in runs of one batch size, if earlier stages made `ramp_steps` steps of its ramp.

    Under `epochs` the data decides the stage's end, so the last run may be endless.
    """
    every = _steps_per_size(stage)
    steps_left = min(_ENDLESS if stage.steps is None else stage.steps, stage.stop_after or _ENDLESS)
    rows_left = _ENDLESS if stage.tokens is None else stage.tokens // stage.seq_len
    while True:
        batch_size = _batch_size(stage, ramp_steps)
        until_next_size = _ENDLESS if batch_size == stage.batch_sizes[-1] else every - ramp_steps % every
        steps = min(steps_left, rows_left // batch_size, until_next_size)
        if not steps:
            return
        yield StepRun(steps, batch_size)
        steps_left -= steps
        rows_left -= steps * batch_size
        ramp_steps += steps


def rows_in_first_steps(stage: Stage, steps: int) -> int:
    """The rows in a stage's first `steps` steps. It has more if an earlier stage began its ramp."""
    every = _steps_per_size(stage)
    sizes = stage.batch_sizes
    sizes_finished = min(steps // every, len(sizes) - 1)
    rows_finished = every * sizes_finished * (sizes[0] + sizes[sizes_finished - 1]) // 2  # Sizes rise evenly.
    return rows_finished + (steps - sizes_finished * every) * sizes[sizes_finished]


def _steps_per_size(stage: Stage) -> int:
    return stage.global_batch_size.every_steps if isinstance(stage.global_batch_size, Ramp) else _ENDLESS


def _batch_size(stage: Stage, ramp_steps: int) -> int:
    return stage.batch_sizes[min(ramp_steps // _steps_per_size(stage), len(stage.batch_sizes) - 1)]


def no_steps_error(name: str, stage: Stage, rows: int, ramp_steps: int) -> PlanfeedError:
    remedy = "Make it longer"
    if stage.epochs:
        remedy = "Add data, lower global_batch_size or seq_len, or set `drop_last: false`"
    in_groups = ""
    if stage.epochs and stage.group_size:
        in_groups = f" in full groups of {stage.group_size:,} (`balance.group`)"
    return PlanfeedError(
        f"Stage {name} has no steps: it has {rows:,} rows of {stage.seq_len:,} tokens, and a step needs "
        f"{_batch_size(stage, ramp_steps):,} rows{in_groups}. {remedy}."
    )


def total_steps(config: Config) -> int | None:
    """The steps that the plan will have, or None if a stage of `epochs` leaves that to the data."""
    if any(stage.epochs for stage in config.stages):
        return None
    total = 0
    for _, stages in itertools.groupby(config.stages, lambda stage: stage.global_batch_size):
        ramp_start = total
        for stage in stages:
            total += sum(run.steps for run in step_runs(stage, total - ramp_start))
    edges = [min(edge, total) for edge in skipped_edges(config)]
    return total - (sum(edges[1::2]) - sum(edges[::2]))


def skipped_edges(config: Config) -> list[int]:
    """The ranges of `skip_steps`, sorted and joined: start, end, start, end, ..."""
    edges: list[int] = []
    for start, end in sorted(config.skip_steps):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += [start, end]
    return edges
