"""Raw values become a `Config`, with the checks between its top level, sources and stages."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from planfeed.formats.common.decode import ConfigValue, build, plain
from planfeed.formats.errors import PlanfeedError, choices
from planfeed.formats.plan.batch_columns import OUTPUT_NAMES
from planfeed.formats.storage.settings import Storage, storage_from
from planfeed.formats.topology import DATA_DIMS
from planfeed.planner.config.groups import check_mix, mixed_sources, sources_by_name, split_source_of
from planfeed.planner.config.run import Config, Stage, data_parallel_size
from planfeed.planner.config.schema import exact
from planfeed.planner.layouts import layout_for


def parse_config(raw: Any, overrides: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Config:
    """Check a config's values. `overrides` replace its top-level keys, and single keys of `storage`.

    `defaults` stand in for top-level keys that it lacks.
    """
    given = {**defaults, **{name: entry.value for name, entry in ConfigValue(raw, "").entries().items()}}
    storage = storage_of(given, overrides)
    rest = {name: value for name, value in {**given, **overrides}.items() if name != "storage"}
    config = replace(build(Config, ConfigValue(rest, ""), {}), storage=storage)
    if not config.sources:
        raise PlanfeedError("sources: there are none. Add one, such as `web: {files: data/*.jsonl}`.")
    if config.mesh == {}:
        raise PlanfeedError("mesh: it is empty. Give it a dimension, such as {dp: 8}, or leave it out.")
    if config.checks.max_imbalance and not set(config.mesh or ()).intersection(DATA_DIMS):
        raise PlanfeedError("checks.max_imbalance: it is between data ranks, so `mesh` needs a `dp`.")
    if sum(map(exact, config.holdout.values())) >= 1:
        raise PlanfeedError("holdout: the shares add up to 1 or more, which leaves nothing to train on.")
    for number, (start, end) in enumerate(config.skip_steps):
        if start >= end:
            raise PlanfeedError(
                f"skip_steps[{number}]: [{start}, {end}] holds no step. Ranges are half-open, "
                f"so [{start}, {start + 1}] skips step {start}."
            )
    names = config.stage_names
    for name, source in config.sources.items():
        if source.since and source.since not in names:
            raise PlanfeedError(
                f"sources.{name}.since: there is no such stage. {choices(source.since, names)}"
            )
    for number, (name, stage) in enumerate(zip(names, config.stages, strict=True)):
        if name in names[:number]:
            raise PlanfeedError(f"stages[{number}].name: an earlier stage is named {name!r} too. Rename one.")
        _check_mix(config, number, f"stages[{number}].mix" if "stages" in given else "mix")
        _check_where(config, stage, f"stages[{number}].where")
        _check_batch(config, stage, name)
        _check_grouping(config, number, name)
        layout_for(config.layout, config.fields).check_stage(config, stage, name)
    return _with_batch_columns_on_stages(config)


def _with_batch_columns_on_stages(config: Config) -> Config:
    """Give each stage its `batch_columns`, sorted: its own, or else those of the stage before."""
    outputs = OUTPUT_NAMES | {each.name for each in config.fields or []}
    names = config.batch_columns or []
    stages: list[Stage] = []
    for stage in config.stages:
        names = sorted(set(names if stage.batch_columns is None else stage.batch_columns))
        if clash := min(outputs.intersection(names), default=None):
            raise PlanfeedError(
                f"batch_columns: {clash!r} is the name of an output of batches. Give the column another "
                "name, in its files or in `attributes`."
            )
        # An empty list stays only where it ends earlier columns, so other plans' settings stay equal.
        follows_columns = bool(stages and stages[-1].batch_columns)
        stages.append(replace(stage, batch_columns=names if names or follows_columns else None))
    return replace(config, batch_columns=None, stages=stages)


def check_names(config: Config) -> None:
    """Check the sources and groups that stages name, once `split_by` has made its members."""
    for number, stage in enumerate(config.stages):
        _check_mix(config, number, f"stages[{number}].mix")
        _check_where(config, stage, f"stages[{number}].where")


def storage_of(*layers: Mapping[str, Any]) -> Storage:
    """The storage settings of a config's top-level keys and its overrides. A later layer's keys win."""
    return storage_from(
        {key: value for layer in layers for key, value in _storage(layer.get("storage")).items()}
    )


def _storage(value: Any) -> dict[str, Any]:
    """The keys of one `storage` value. An access key that is made of digits stays text."""
    if value is None:
        return {}
    if not (given := ConfigValue(value, "storage", is_secret=True)).is_mapping:
        raise given.error("expected keys and values, such as {credentials: environment}.")
    return {
        name: plain(entry) if entry.is_mapping else entry.value for name, entry in given.entries().items()
    }


def _check_mix(config: Config, stage: int, key_path: str) -> None:
    mix = config.stages[stage].mix
    if mix is not None:
        check_mix(config, stage, mix, key_path)
    elif len(config.stages) > 1:
        raise PlanfeedError(
            f"{key_path}: each of several stages needs a mix, so that a source added later cannot "
            "change it. `planfeed info --json` gives the weights that an existing plan used."
        )
    if (ramp_to := config.stages[stage].ramp_to) is not None:
        check_mix(config, stage, ramp_to, f"stages[{stage}].ramp_to")


def _check_grouping(config: Config, number: int, name: str) -> None:
    stage = config.stages[number]
    if stage.group_size is None:
        return
    subject = f"Stage {name}: `balance.group`"
    for size in stage.batch_sizes[:2]:
        if size % stage.group_size:
            raise PlanfeedError(
                f"{subject} is {stage.group_size}, which does not divide a global_batch_size of {size}. "
                "Change one of the two."
            )
    if stage.batching == "per_source":
        raise PlanfeedError(f"{subject} joins rows of any sources, so it excludes `batching: per_source`.")
    for source in mixed_sources(config, number):
        if not config.sources[source].shuffle:
            raise PlanfeedError(
                f"{subject} moves rows to later steps, and source {source} has `shuffle: false`. "
                "Leave one of the two out."
            )


def _check_where(config: Config, stage: Stage, key_path: str) -> None:
    if not stage.where:
        return
    known = sources_by_name(config.sources)
    for name in stage.where:
        if name not in known and not split_source_of(name, config.sources):
            raise PlanfeedError(
                f"{key_path}.{name}: there is no such source or group. {choices(name, known)}"
            )


def _check_batch(config: Config, stage: Stage, name: str) -> None:
    ranks = data_parallel_size(config)
    sizes = stage.batch_sizes
    for size in sizes[:2]:  # If the first two sizes of a ramp divide, all do.
        if size % ranks:
            raise PlanfeedError(
                f"Stage {name}: a global_batch_size of {size} does not split over the mesh's {ranks} "
                f"data ranks. Use a multiple of {ranks}."
            )
    # A stage with small steps may inherit a micro-batch size that is meant for the other stages, so it is
    # enough that the size divides a rank's share in one of the stages that have it.
    micro = stage.micro_batch_size
    shares = [other.batch_sizes[-1] // ranks for other in config.stages if other.micro_batch_size == micro]
    if micro and all(share % micro for share in shares):
        raise PlanfeedError(
            f"Stage {name}: micro_batch_size {micro} does not divide the {sizes[-1] // ranks} rows that "
            f"a data rank gets in a step ({sizes[-1]} rows over {ranks}). Change one of the two sizes."
        )
