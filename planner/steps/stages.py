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
    """The stage's mix in lowest terms, without the sources of weight 0."""
    # A source with nothing in it gets a weight too, so that it is reported and not passed over.
    mix = stage.mix or {name: source.size or 1 for name, source in sources.items()}
    shares = {name: exact(weight) for name, weight in mix.items() if weight}
    total = sum(shares.values())
    unit = math.lcm(*((share / total).denominator for share in shares.values()))
    # Rounding to 62 bits moves a share by less than one token in 10^18.
    return {
        name: max(1, math.floor(share / total * min(unit, _MOST_WEIGHT))) for name, share in shares.items()
    }


def spans(stage: Stage, ramped: int) -> Iterator[StepRun]:
    """The stage's steps, after `ramped` steps of its ramp. Under `epochs` the last span is endless."""
    every, last_size = _steps_per_size(stage), stage.batch_sizes[-1]
    steps = min(_ENDLESS if stage.steps is None else stage.steps, stage.stop_after or _ENDLESS)
    rows = _ENDLESS if stage.tokens is None else stage.tokens // stage.seq_len
    while True:
        batch_size = _batch_size(stage, ramped)
        until_next_size = _ENDLESS if batch_size == last_size else every - ramped % every
        count = min(steps, rows // batch_size, until_next_size)
        if not count:
            return
        yield StepRun(count, batch_size)
        steps, rows, ramped = steps - count, rows - count * batch_size, ramped + count


def rows_in_first_steps(stage: Stage, steps: int) -> int:
    """If the stage's ramp starts from its first size. A ramp that an earlier stage began gives more."""
    every, sizes = _steps_per_size(stage), stage.batch_sizes
    finished = min(steps // every, len(sizes) - 1)
    in_finished = every * finished * (sizes[0] + sizes[finished - 1]) // 2
    return in_finished + (steps - finished * every) * sizes[finished]


def _steps_per_size(stage: Stage) -> int:
    return stage.global_batch_size.every_steps if isinstance(stage.global_batch_size, Ramp) else _ENDLESS


def _batch_size(stage: Stage, ramped: int) -> int:
    return stage.batch_sizes[min(ramped // _steps_per_size(stage), len(stage.batch_sizes) - 1)]


def no_steps_error(name: str, stage: Stage, rows: int, ramped: int) -> PlanfeedError:
    remedy = "Make it longer"
    if stage.epochs:
        remedy = "Add data, lower global_batch_size or seq_len, or set `drop_last: false`"
    return PlanfeedError(
        f"Stage {name} has no steps: it has {rows:,} rows of {stage.seq_len:,} tokens, and a step needs "
        f"{_batch_size(stage, ramped):,} rows. {remedy}."
    )


def total_steps(config: Config) -> int | None:
    """The steps that the plan will have, unless the data decides."""
    if any(stage.epochs for stage in config.stages):
        return None
    total = 0
    for _, stages in itertools.groupby(config.stages, lambda stage: stage.global_batch_size):
        first = total
        for stage in stages:
            total += sum(span.steps for span in spans(stage, total - first))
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
