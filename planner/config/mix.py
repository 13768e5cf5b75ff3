"""A stage's mix, and the groups that it may name. steps/weights.py turns a mix into weights.

Sources whose names share a prefix up to a `/` form a group. A source with `split_by` is a group too. Its
members are known only after ingest, and until then it stands for each of them.
"""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, NamedTuple

from msgspec import Meta

from planfeed.formats.common.decode import ConfigValue
from planfeed.formats.errors import PlanfeedError, choices
from planfeed.planner.config.schema import Settings, exact

if TYPE_CHECKING:
    from planfeed.planner.config.run import Config, Source

Weight = Annotated[float, Meta(ge=0)]


class GroupWeight(Settings, frozen=True, kw_only=True):
    """A group's weight, and how it is divided among its members."""

    weight: Weight
    temperature: Annotated[float, Meta(gt=0)] | None = None
    mix: "Mix | None" = None  # Its names leave out the group's.

    def __post_init__(self) -> None:
        self._at_most_one("temperature", "mix")

    @staticmethod
    def expand(given: ConfigValue) -> dict[str, ConfigValue]:
        """The top level's `mix` is a default for stages, and must not become a group's inner one."""
        if not given.is_mapping:
            raise given.error(f"expected a number (at least 0){given.instead}.")
        return {"mix": ConfigValue(None, given.path)} | given.entries()


Mix = dict[str, Weight | GroupWeight]


class MixEntry(NamedTuple):
    """One source or group that a mix names."""

    key_path: str
    name: str  # in full
    share: Fraction  # of the whole stage
    temperature: float | None
    has_inner_mix: bool  # If so, the entries that follow divide its share.


def entries_of(
    mix: Mapping[str, float | GroupWeight], key_path: str, group: MixEntry | None = None
) -> Iterator[MixEntry]:
    """The entries of a mix and of its inner mixes. `group` is the entry that holds `mix`, if any does."""
    weights = {
        key: each if isinstance(each, GroupWeight) else GroupWeight(weight=each) for key, each in mix.items()
    }
    total = sum(exact(each.weight) for each in weights.values())
    if not total:
        raise PlanfeedError(f"{key_path}: no source has a weight above 0.")
    for key, each in weights.items():
        entry = MixEntry(
            key_path=f"{key_path}.{key}",
            name=f"{group.name}/{key}" if group else key,
            share=exact(each.weight) / total * (group.share if group else 1),
            temperature=each.temperature,
            has_inner_mix=each.mix is not None,
        )
        yield entry
        if each.mix is not None:
            yield from entries_of(each.mix, f"{entry.key_path}.mix", entry)


def groups_above(name: str) -> list[str]:
    """The groups that hold a source or group, from the outermost in.

    >>> groups_above("web/2026/en")
    ['web', 'web/2026']
    """
    return [name[:place] for place, character in enumerate(name) if character == "/"]


def sources_by_name(sources: Mapping[str, "Source"]) -> dict[str, list[str]]:
    """The sources that each name in a mix stands for. A source with exactly a group's name wins."""
    found = {name: [name] for name in sources}
    for name in sources:
        for group in groups_above(name):
            if group not in sources or sources[group].split_by:
                found.setdefault(group, []).append(name)
    return found


def split_source_of(name: str, sources: Mapping[str, "Source"]) -> str | None:
    """The source with `split_by` that may turn out to have a member of this name."""
    group, is_member, _ = name.rpartition("/")
    return (
        group if is_member and name not in sources and group in sources and sources[group].split_by else None
    )


def mixed_sources(config: "Config", stage: int) -> list[str]:
    """The sources to which a stage's `mix` or `ramp_to` gives a share, unless they are empty."""
    mix = config.stages[stage].mix
    if mix is None:
        return list(config.sources)
    sources_of = sources_by_name(config.sources)
    late = late_sources(config, stage)
    found = []
    ramp_to = config.stages[stage].ramp_to
    for entry in [*entries_of(mix, "mix"), *(entries_of(ramp_to, "ramp_to") if ramp_to else [])]:
        if entry.share and not entry.has_inner_mix:
            found += _sources_for(entry, config, sources_of)
    return [name for name in dict.fromkeys(found) if name not in late]


def late_sources(config: "Config", stage: int) -> set[str]:
    """The sources whose `since` is a later stage."""
    later_stages = set(config.stage_names[stage + 1 :])
    return {name for name, source in config.sources.items() if source.since in later_stages}


def check_mix(config: "Config", stage: int, mix: Mix, key_path: str) -> None:
    """Refuse a mix that names what does not exist yet, or names a source twice."""
    entries = list(entries_of(mix, key_path))
    sources_of = sources_by_name(config.sources)
    late = late_sources(config, stage)
    groups = {}
    for entry in entries:
        sources = _sources_for(entry, config, sources_of)
        if entry.share and late.issuperset(sources):
            raise PlanfeedError(
                f"{entry.key_path}: {sources[0]} has `since: {config.sources[sources[0]].since}`, so "
                f"{entry.name} has nothing to give in stage {config.stage_names[stage]}. Take it out of this "
                "mix, or change `since`."
            )
        if entry.name not in config.sources or config.sources[entry.name].split_by:
            groups[entry.name] = entry
        elif entry.temperature or entry.has_inner_mix:
            raise PlanfeedError(
                f"{entry.key_path}: this is a source, and only a group takes a `temperature` or an inner "
                "`mix`. Give it a weight alone, or make it a group with `split_by`."
            )
    _refuse_overlaps(entries, groups)


def _sources_for(entry: MixEntry, config: "Config", sources_of: Mapping[str, list[str]]) -> list[str]:
    """The config's sources that an entry draws on."""
    if entry.name in sources_of:
        return sources_of[entry.name]
    if group := split_source_of(entry.name, config.sources):
        return [group]
    raise PlanfeedError(f"{entry.key_path}: there is no such source. {choices(entry.name, sources_of)}")


def _refuse_overlaps(entries: list[MixEntry], groups: Mapping[str, MixEntry]) -> None:
    """Only a group's own inner mix may name its members."""
    for entry in entries:
        for group in filter(None, map(groups.get, groups_above(entry.name))):
            if not entry.key_path.startswith(f"{group.key_path}.mix."):
                raise PlanfeedError(
                    f"{entry.key_path}: the mix names both {entry.name} and its group, {group.name}. Name "
                    "only one, or give the group an inner `mix`."
                )
