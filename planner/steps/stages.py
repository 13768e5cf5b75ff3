"""The arithmetic of a stage: its weights, and the sizes of its steps."""

import itertools
import math
from collections.abc import Iterator, Mapping

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import StepRun
from planfeed.planner.catalog.build import SourceCatalog
from planfeed.planner.config.run import Config, Ramp, Stage
from planfeed.planner.config.schema import exact

_ENDLESS = 2**62
_MOST_WEIGHT = 2**62


def whole_weights(stage: Stage, sources: Mapping[str, SourceCatalog]) -> dict[str, int]:
    """The stage's mix as integers in lowest terms, without the sources of weight 0."""
    # With no mix, weights go by size. An empty source gets one too, so that it is reported and not ignored.
    mix = stage.mix or {name: source.size or 1 for name, source in sources.items()}
    shares = {name: exact(weight) for name, weight in mix.items() if weight}
    total = sum(shares.values())
    denominator = math.lcm(*((share / total).denominator for share in shares.values()))
    # Rounding to 62 bits moves a share by less than one token in 10^18.
    total_weight = min(denominator, _MOST_WEIGHT)
    return {name: max(1, math.floor(share / total * total_weight)) for name, share in shares.items()}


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
