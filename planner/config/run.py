"""The config of a run: its top level, sources and stages, and the rules between their keys."""

import math
from collections.abc import Container, Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from planfeed.formats.common.decode import ConfigValue, build, fields, plain
from planfeed.formats.errors import PlanfeedError, choices
from planfeed.formats.plan.batch_columns import OUTPUT_NAMES
from planfeed.formats.storage.settings import Storage, storage_from
from planfeed.formats.topology import DATA_DIMS
from planfeed.planner.config.condition import parse_condition
from planfeed.planner.config.inputs import Field, Input, InputOptions, Limits, SharedInputOptions
from planfeed.planner.config.mix import (
    Mix,
    check_mix,
    groups_above,
    mixed_sources,
    sources_by_name,
    split_source_of,
)
from planfeed.planner.config.schema import (
    ConditionText,
    Count,
    Name,
    Number,
    Settings,
    Size,
    TokenId,
    Uri,
    exact,
)
from planfeed.planner.layouts import layout_for

InputKey = tuple[str, int]  # an input's source, and its number in that source


class WindowShuffle(Settings, frozen=True, kw_only=True):
    window: Size


class SourceOptions(Settings, frozen=True, kw_only=True):
    """Keys of a source that may also stand at the top level."""

    shuffle: bool | WindowShuffle = True
    max_epochs: Count | None = None


class Source(SourceOptions, frozen=True, kw_only=True):
    passes_down: ClassVar = (SharedInputOptions,)

    inputs: Annotated[list[Input], Meta(min_length=1)]
    where: ConditionText | None = None  # It holds beside each input's own, so it is not passed down.
    since: Name | None = None  # a stage
    split_by: Name | None = None  # a column

    def __post_init__(self) -> None:
        if self.split_by and any(each.choose for each in self.inputs):
            raise ValueError("`split_by` and `choose` exclude each other. Use `repeat` or `subsample`.")

    @staticmethod
    def expand(given: ConfigValue) -> dict[str, ConfigValue]:
        """A source of one input is written as that input, or as its files alone."""
        entries = given.entries() if given.is_mapping else {"files": given}
        if "inputs" in entries:
            _refuse_input_keys(entries, fields(SharedInputOptions) | fields(Source))
            return entries
        valid = fields(Input) | fields(Source)
        for name, entry in entries.items():
            if name not in valid:
                raise entry.error(f"unknown key. {choices(name, valid)}")
        source_options = {name: entries.pop(name) for name in list(entries) if name not in fields(Input)}
        return {
            **source_options,
            "inputs": ConfigValue({name: entry.value for name, entry in entries.items()}, given.path),
        }


class Ramp(Settings, frozen=True, kw_only=True):
    start: Size
    end: Size
    increment: Size
    every_steps: Count

    def __post_init__(self) -> None:
        if self.end < self.start or (self.end - self.start) % self.increment:
            raise ValueError(
                f"steps of {self.increment} from {self.start} do not arrive at {self.end}. "
                "Make `end` equal `start` plus a multiple of `increment`."
            )


class Exclusion(Settings, frozen=True, kw_only=True):
    """A file or some of its records, a condition, a column and a list of its values, or a table."""

    file: Uri | None = None
    records: Annotated[list[Number], Meta(min_length=1)] | None = None
    where: ConditionText | None = None
    column: Name | None = None
    from_: Uri | None = field(default=None, name="from")

    def __post_init__(self) -> None:
        kinds = [self.file, self.where, self.from_]
        if sum(map(bool, kinds)) != 1 or (self.records and not self.file) or (self.column and not self.from_):
            raise ValueError(
                "expected one of these: a path, {file: PATH, records: [...]}, {where: CONDITION}, "
                "{column: NAME, from: FILE} or {from: TABLE}."
            )

    @property
    def columns(self) -> list[str]:
        """The stored columns that it reads."""
        if self.where:
            return parse_condition(self.where).columns
        return [self.column] if self.column else []

    @staticmethod
    def expand(given: ConfigValue) -> dict[str, ConfigValue]:
        return given.entries() if given.is_mapping else {"file": given}


class Balance(Settings, frozen=True, kw_only=True):
    hidden_size: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    group: Size | None = None


class StageOptions(Settings, frozen=True, kw_only=True):
    """Keys of a stage that may also stand at the top level."""

    seq_len: Annotated[int, Meta(ge=1, le=2**26)]
    global_batch_size: Size | Ramp
    micro_batch_size: Size | None = None
    packing: Literal["best_fit", "concat", "none"] = "best_fit"
    mix: Mix | None = None
    mix_by: Literal["tokens", "rows"] = "tokens"
    batching: Literal["mixed", "per_source"] = "mixed"
    drop_last: bool = True
    balance: bool | Balance = True
    align: Size = 1

    @property
    def batch_sizes(self) -> range:
        """The global batch sizes that the stage goes through, in order."""
        size = self.global_batch_size
        if isinstance(size, Ramp):
            return range(size.start, size.end + 1, size.increment)
        return range(size, size + 1)

    @property
    def hidden_size(self) -> int | None:
        return self.balance.hidden_size if isinstance(self.balance, Balance) else None

    @property
    def group_size(self) -> int | None:
        """The rows in a group of like cost, if the stage groups its rows."""
        return self.balance.group if isinstance(self.balance, Balance) else None


class Stage(StageOptions, frozen=True, kw_only=True):
    name: Name | None = None
    steps: Number | None = None
    tokens: Number | None = None
    epochs: Count | None = None
    stop_after: Count | None = None
    ramp_to: Mix | None = None
    order_version: Literal[1, 2] | None = None  # `Config.stage_order_version` has the one that holds.
    exclude: list[Exclusion] = []
    where: dict[str, ConditionText] | None = None  # by source or group
    batch_columns: list[Name] | None = None  # `parse_config` fills in those that hold from before.

    def __post_init__(self) -> None:
        self._at_most_one("steps", "tokens", "epochs")
        if self.steps is self.tokens is self.epochs is None:
            raise ValueError("a stage needs a length: `steps`, `tokens` or `epochs`.")
        if self.epochs and self.ramp_to is not None:
            raise ValueError("`ramp_to` needs the stage's length in `steps` or `tokens`, and not `epochs`.")
        if self.seq_len % self.align:
            raise ValueError(f"`align` is {self.align}, which does not divide `seq_len`, {self.seq_len}.")


class Checks(Settings, frozen=True, kw_only=True):
    max_padding: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_dropped: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_imbalance: Annotated[float, Meta(ge=1)] | None = None


class Config(Settings, frozen=True, kw_only=True):
    passes_down: ClassVar = (StageOptions, SourceOptions, InputOptions)

    seed: Annotated[int, Meta(ge=0)] = 0
    order_version: Literal[1, 2] = 1
    mesh: dict[str, Size] | None = None
    tokenizer: Uri | None = None
    tokenizer_revision: Name | None = None
    layout: Literal["decoder_only", "encoder_decoder"] = "decoder_only"
    fields: Annotated[list[Field], Meta(min_length=1)] | None = None
    pad_id: TokenId | None = None
    decoder_start_id: TokenId | None = None
    pack_window: Size = 65_536
    holdout: dict[str, Annotated[float, Meta(gt=0, le=1)]] = {}
    skip_steps: list[tuple[Number, Number]] = []
    batch_columns: list[Name] | None = None  # `parse_config` moves them to the stages.
    store: Uri = ".planfeed"
    storage: Storage = Storage()
    limits: Limits = Limits()
    checks: Checks = Checks()
    sources: dict[str, Source]
    stages: Annotated[list[Stage], Meta(min_length=1)]

    @staticmethod
    def expand(given: ConfigValue) -> dict[str, ConfigValue]:
        entries = given.entries()
        if name := min(entries.keys() & {"epochs", "steps", "tokens"}, default=None):
            column = " A column of tokens is named in its input." if name == "tokens" else ""
            raise entries[name].error(f"a run's length belongs to a stage: `stages: {{{name}: N}}`.{column}")
        _refuse_input_keys(entries, fields(InputOptions))
        values = {name: entry.value for name, entry in entries.items()}
        layout = layout_for(values.get("layout"), values.get("fields"))
        defaults = {"stages": {"epochs": 1}, **layout.config_defaults}
        if values.get("fields") is not None:
            entries["seq_len"] = ConfigValue(1, "seq_len")  # A record is a row, and counts as one token.
        return {name: ConfigValue(value, given.path) for name, value in defaults.items()} | entries

    @property
    def stage_names(self) -> list[str]:
        return [stage.name or f"stage{number}" for number, stage in enumerate(self.stages)]

    @property
    def most_batch_columns(self) -> int:
        return max(len(stage.batch_columns or []) for stage in self.stages)

    def stage_order_version(self, stage: int) -> int:
        """A stage's own `order_version`, or else that of the stage before, or of the top level."""
        given = (each.order_version for each in reversed(self.stages[: stage + 1]))
        return next(filter(None, given), self.order_version)

    def stage_conditions(self, stage: int, source: str) -> dict[str, str]:
        """The conditions that a source's records must pass in a stage, by their key paths."""
        where = self.stages[stage].where or {}
        names = [*self.groups_of(source), source]
        return {f"stages[{stage}].where.{name}": where[name] for name in names if name in where}

    def groups_of(self, source: str) -> list[str]:
        """The groups that a source is in, the widest first. A name that a source has is no group."""
        return [
            group
            for group in groups_above(source)
            if group not in self.sources or self.sources[group].split_by
        ]


def _refuse_input_keys(entries: dict[str, ConfigValue], allowed: Container[str]) -> None:
    """Refuse keys such as `files` and `text` above an input, where they cannot be defaults."""
    for name, entry in entries.items():
        if name in fields(Input) and name not in allowed:
            raise entry.error("this key has no default, so it cannot stand here. Put it in each input.")


def parse_config(raw: Any, overrides: Mapping[str, Any]) -> Config:
    """Check a config's values. `overrides` replace its top-level keys, and single keys of `storage`."""
    given = {name: entry.value for name, entry in ConfigValue(raw, "").entries().items()}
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
        # An empty list is kept only where it ends the columns, so that other plans' settings stay equal.
        ends_them = bool(stages and stages[-1].batch_columns)
        stages.append(replace(stage, batch_columns=names if names or ends_them else None))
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


def data_parallel_size(config: Config) -> int:
    return math.prod(size for name, size in (config.mesh or {}).items() if name in DATA_DIMS)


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
