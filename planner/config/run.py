"""The config of a run: the keys of its top level, sources and stages."""

import math
from collections.abc import Container
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field

from planfeed.formats.common.decode import ConfigValue, fields
from planfeed.formats.common.names import parents_of
from planfeed.formats.errors import choices
from planfeed.formats.storage.settings import Storage
from planfeed.formats.topology import DATA_DIMS
from planfeed.planner.config.condition import parse_condition
from planfeed.planner.config.inputs import Field, Input, InputOptions, Limits, SharedInputOptions
from planfeed.planner.config.mix import Mix
from planfeed.planner.config.schema import (
    ConditionText,
    Count,
    Name,
    Number,
    Settings,
    Size,
    TokenId,
    Uri,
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
    layout: Literal["decoder_only", "encoder_decoder", "preference"] = "decoder_only"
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
        """The groups that a source is in, the widest first. A source is a group only under `split_by`."""
        return [
            group for group in parents_of(source) if group not in self.sources or self.sources[group].split_by
        ]


def _refuse_input_keys(entries: dict[str, ConfigValue], allowed: Container[str]) -> None:
    """Refuse keys such as `files` and `text` above an input, where they cannot be defaults."""
    for name, entry in entries.items():
        if name in fields(Input) and name not in allowed:
            raise entry.error("this key has no default, so it cannot stand here. Put it in each input.")


def data_parallel_size(config: Config) -> int:
    return math.prod(size for name, size in (config.mesh or {}).items() if name in DATA_DIMS)
