"""Which columns an input stores. Every key that names columns adds them in `columns_to_store`."""

from dataclasses import dataclass

from planfeed.formats.errors import PlanfeedError
from planfeed.planner.config.condition import NUM_TOKENS, parse_condition
from planfeed.planner.config.groups import split_source_of
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import Config


@dataclass(frozen=True)
class ColumnsToStore:
    required: dict[str, str]  # Some file of the input must have each. The value is a key that names it.
    optional: list[str]  # The input stores each of these if it has it.

    @property
    def names(self) -> list[str]:
        return sorted({*self.required, *self.optional})


def columns_to_store(config: Config, source: str, settings: Input) -> ColumnsToStore:
    """The columns of the input `settings`, which belongs to the source named `source`."""
    required = dict.fromkeys(settings.columns or [], "columns")
    conditions = [("where", config.sources[source].where), ("where", settings.where)]
    for key, text in [*conditions, *(("upsample", text) for text in settings.upsample or {})]:
        required |= dict.fromkeys(parse_condition(text).columns if text else [], key)
    if settings.holdout_by:
        required[settings.holdout_by] = "holdout_by"
    if split_by := config.sources[source].split_by:
        required[split_by] = "split_by"
    optional: list[str] = []
    for number, stage in enumerate(config.stages):
        in_stage = config.stage_conditions(number, source)
        for name in stage.where or {}:
            if split_source_of(name, config.sources) == source:
                in_stage |= config.stage_conditions(number, name)
        for key_path, text in in_stage.items():
            required = dict.fromkeys(parse_condition(text).columns, key_path) | required
        optional += [name for entry in stage.exclude if not entry.file for name in entry.columns]
        mixes = stage.mix or {}, stage.ramp_to or {}
        if stage.mix is None or any(mix.get(source) for mix in mixes):
            required = dict.fromkeys(stage.batch_columns or [], "batch_columns") | required
        # An evaluation plan has all the sources, and the first stage's columns.
        elif (
            split_by
            or any(mix.get(group) for mix in mixes for group in config.groups_of(source))
            or (config.holdout and number == 0)
        ):
            optional += stage.batch_columns or []
    if NUM_TOKENS in required or NUM_TOKENS in optional:
        raise PlanfeedError(
            f"sources.{source}: `{NUM_TOKENS}` is named as a column, but it always means a record's count of "
            "tokens, and only a condition can read it. If the files have such a column, rename it there."
        )
    return ColumnsToStore(required, optional)
