"""Held-out data: which part of the records a plan uses, and the config of an evaluation plan."""

from fractions import Fraction

from msgspec.structs import replace

from planfeed.formats.errors import PlanfeedError, choices
from planfeed.planner.config.run import Balance, Checks, Config, Stage
from planfeed.planner.config.schema import exact


def part_of(config: Config, name: str | None) -> tuple[Fraction, Fraction]:
    """The range of [0, 1) that selects the records of a held-out part, or for None those of training.

    Each part takes the next range, in the order listed. Training has the rest.
    """
    start = Fraction(0)
    for part, share in config.holdout.items():
        if part == name:
            return start, start + exact(share)
        start += exact(share)
    if name is not None:
        raise PlanfeedError(f"The config has no holdout named {name!r}. {choices(name, config.holdout)}")
    return start, Fraction(1)


def evaluation_config(config: Config, name: str) -> Config:
    """The config of an evaluation plan: one unshuffled epoch, with the first stage's rows and batches."""
    first = config.stages[0]
    stage = Stage(
        name=name,
        epochs=1,
        drop_last=False,
        seq_len=first.seq_len,
        global_batch_size=first.batch_sizes[-1],
        micro_batch_size=first.micro_batch_size,
        packing=first.packing,
        align=first.align,
        batch_columns=first.batch_columns,
        balance=Balance(hidden_size=first.hidden_size) if first.hidden_size else True,
    )
    no_resampling = dict.fromkeys(["repeat", "choose", "upsample", "subsample"])
    sources = {
        key: replace(
            source,
            shuffle=False,
            since=None,
            inputs=[replace(each, **no_resampling) for each in source.inputs],
        )
        for key, source in config.sources.items()
    }
    return replace(config, sources=sources, stages=[stage], skip_steps=[], checks=Checks())


def without_empty_sources(config: Config, sizes: dict[str, int], name: str) -> Config:
    """An evaluation config with `sizes` as its weights. A source with no held-out record gets weight 0."""
    if not any(sizes.values()):
        raise PlanfeedError(f"holdout.{name}: no record falls in it. Give it a larger share.")
    return replace(config, stages=[replace(config.stages[0], mix=dict(sizes))])
