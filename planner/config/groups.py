"""The sources that the names in a mix stand for, and the checks of those names.

Sources whose names share a prefix up to a `/` form a group. A source with `split_by` is a group too. Its
members are known only after ingest, and until then it stands for each of them.
"""

from collections.abc import Mapping

from planfeed.formats.common.names import parents_of
from planfeed.formats.errors import PlanfeedError, choices
from planfeed.planner.config.mix import Mix, MixEntry, entries_of
from planfeed.planner.config.run import Config, Source


def sources_by_name(sources: Mapping[str, Source]) -> dict[str, list[str]]:
    """The sources that each name in a mix stands for. If a source has a group's name, it is meant."""
    found = {name: [name] for name in sources}
    for name in sources:
        for group in parents_of(name):
            if group not in sources or sources[group].split_by:
                found.setdefault(group, []).append(name)
    return found


def split_source_of(name: str, sources: Mapping[str, Source]) -> str | None:
    """The source with `split_by` that may turn out to have a member of this name."""
    group, slash, _ = name.rpartition("/")
    return group if slash and name not in sources and group in sources and sources[group].split_by else None


def mixed_sources(config: Config, stage: int) -> list[str]:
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


def late_sources(config: Config, stage: int) -> set[str]:
    """The sources whose `since` is a later stage."""
    later_stages = set(config.stage_names[stage + 1 :])
    return {name for name, source in config.sources.items() if source.since in later_stages}


def check_mix(config: Config, stage: int, mix: Mix, key_path: str) -> None:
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


def _sources_for(entry: MixEntry, config: Config, sources_of: Mapping[str, list[str]]) -> list[str]:
    """The config's sources that an entry draws on."""
    if entry.name in sources_of:
        return sources_of[entry.name]
    if group := split_source_of(entry.name, config.sources):
        return [group]
    raise PlanfeedError(f"{entry.key_path}: there is no such source. {choices(entry.name, sources_of)}")


def _refuse_overlaps(entries: list[MixEntry], groups: Mapping[str, MixEntry]) -> None:
    """Only a group's own inner mix may name its members."""
    for entry in entries:
        for group in filter(None, map(groups.get, parents_of(entry.name))):
            if not entry.key_path.startswith(f"{group.key_path}.mix."):
                raise PlanfeedError(
                    f"{entry.key_path}: the mix names both {entry.name} and its group, {group.name}. Name "
                    "only one, or give the group an inner `mix`."
                )
