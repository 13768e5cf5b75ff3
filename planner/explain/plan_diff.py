"""What differs between two plans' settings and files, for `planfeed diff` and `--keep`."""

import bisect
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.names import parents_of
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.exclusions import (
    ENTRIES_KEY,
    ENTRY,
    RECORD,
    SHARD,
    STAGE,
    WHOLE_FILE,
    recorded_entries,
)
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.planner.config.groups import mixed_sources
from planfeed.planner.config.mix import entries_of
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.recorded_settings import config_from
from planfeed.planner.corpus.setting_changes import changed_settings, is_same_setting, shown

# Settings that change no step's digest, or whose effect shows in another setting or in a file's content.
_HARMLESS = {
    "columns",
    "mesh",
    "micro_batch_size",
    "name",
    "max_epochs",
    "tokenizer",
    "tokenizer_revision",
    "on_error",
    "checks",
    "listing_version",
}
_LENGTH_KEYS = "steps", "tokens", "epochs", "stop_after"
_RECORDS_LISTED = 5
_NEVER = 2**63 - 1  # as a step


@dataclass(frozen=True)
class Outline:
    """All that decides a plan's steps. The plan may be unfinished."""

    settings: dict[str, Any]
    lines: Sequence[ShardLine]
    exclusions: Array
    stage_starts: Sequence[int]  # the first step of each stage that has begun
    steps: int | None  # None while more may come
    first_weights: dict[str, int] | None = None  # the first stage's mix as it was used, if that is known

    @classmethod
    def of(cls, plan: Plan) -> Self:
        starts = [stage.first_step for stage in plan.manifest.stages]
        return cls(
            plan.manifest.settings,
            plan.lines(),
            plan.exclusions,
            starts,
            plan.manifest.steps,
            plan.manifest.stages[0].mix,
        )

    @cached_property
    def config(self) -> Config:
        return config_from(self.settings)

    def stage_at(self, step: int) -> int:
        return bisect.bisect_right(self.stage_starts, step) - 1


def differences(old: Plan, new: Outline, step: int) -> list[str]:
    """The settings, exclusions and files that differ from the old plan's, and could change its `step`."""
    was = Outline.of(old)
    stages = range(was.stage_at(step) + 1)
    sources = list(dict.fromkeys(source for stage in stages for source in mixed_sources(was.config, stage)))
    has_ended = step in (was.steps, new.steps)
    last_shared = step - 1 if has_ended else step  # the last step to look at that both plans have

    causes = [
        *_changes(
            "", _without(was.settings, "sources", "stages"), _without(new.settings, "sources", "stages")
        ),
        *_stage_changes(was, new, last_shared),
        *_order_version_changes(was, new, last_shared),
        *changed_exclusion_files(was.settings, new.settings, was.stage_at(last_shared) + 1),
        *_exclusion_changes(was, new, sources, last_shared),
        *_default_mix_changes(was, new),
        *_joined_groups(was, new, last_shared),
        *_source_changes(was, new, sources),
    ]
    # Beside another cause, lengths would mislead: the same steps may only have been cut into other stages.
    if has_ended or not causes:
        causes += _length_changes(was, new, step)
    return list(dict.fromkeys(causes))


def _without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _length_of(plan: Outline, stage: int) -> dict[str, Any]:
    return {key: plan.settings["stages"][stage].get(key) for key in _LENGTH_KEYS}


def _step_settings(plan: Outline, step: int) -> dict[str, Any]:
    """The settings of a step's stage that may decide what each of its steps holds."""
    stage = plan.settings["stages"][plan.stage_at(step)]
    return _without(stage, "stop_after", *_HARMLESS, "exclude", "order_version", ENTRIES_KEY)


def _order_version_changes(old: Outline, new: Outline, last_step: int) -> Iterator[str]:
    """The first stage that begins under another `order_version`, which matters from the second stage on."""
    for stage in range(1, new.stage_at(last_step) + 1):
        was = old.config.stage_order_version(old.stage_at(new.stage_starts[stage]))
        now = new.config.stage_order_version(stage)
        if was != now:
            yield (
                f"stages[{stage}] began under order_version {was}, and begins under {now}. Change it only on "
                "a stage that is still to come"
            )
            return


def _is_grouped(plan: Outline, step: int) -> bool:
    balance = _step_settings(plan, step).get("balance")
    return isinstance(balance, dict) and balance["group"] is not None


def _shares_of(plan: Outline, step: int) -> dict[str, tuple[Fraction, float | None]]:
    """The share and temperature of each name in the mix at a step. Without a `mix`, a plan mixes by size."""
    mix = plan.config.stages[plan.stage_at(step)].mix or plan.first_weights
    entries = entries_of(mix, "mix") if mix else []
    return {each.name: (each.share, each.temperature) for each in entries if each.share}


def _names_in_mixes(plan: Outline, step: int) -> set[str]:
    ramp_to = plan.config.stages[plan.stage_at(step)].ramp_to
    at_end = entries_of(ramp_to, "ramp_to") if ramp_to else []
    return {*_shares_of(plan, step), *(each.name for each in at_end if each.share)}


def _joined_groups(old: Outline, new: Outline, last_step: int) -> Iterator[str]:
    """The sources that are in a group of some step's mix only in the new plan."""
    seen: set[str] = set()
    for start in sorted({start for start in (*old.stage_starts, *new.stage_starts) if start <= last_step}):
        stage = new.stage_at(start)
        named = _names_in_mixes(new, start)
        groups = named & _names_in_mixes(old, start)
        known = {*seen, *named, *mixed_sources(old.config, old.stage_at(start))}
        for name in mixed_sources(new.config, stage):
            if name not in known and groups.intersection(parents_of(name)):
                seen.add(name)
                since = new.config.sources[name].since
                advice = "Give it `since: STAGE`, with a stage that is still to come"
                yield (
                    f"sources.{name} joins its group at step {start:,}, which changes the group's weights. "
                    + (f"It has `since: {since}`" if since else advice)
                )


def _stage_changes(old: Outline, new: Outline, last_step: int) -> Iterator[str]:
    """The stage settings that differ at some step up to `last_step`.

    Stages are paired by their steps, since splitting a stage in two shifts the numbers of the later ones.
    """
    changes_before: list[str] = []
    for start in sorted({start for start in (*old.stage_starts, *new.stage_starts) if start <= last_step}):
        ignored = ["mix"] if _shares_of(old, start) == _shares_of(new, start) else []
        if not _is_grouped(old, start) and not _is_grouped(new, start):
            ignored.append("balance")  # It then only orders the rows within a step.
        if not all(_step_settings(plan, start).get("ramp_to") for plan in (old, new)):
            ignored += _LENGTH_KEYS  # Only a ramp's length matters, since it sets the slope.
        settings = (_without(_step_settings(plan, start), *ignored) for plan in (old, new))
        changes = list(_changes("stage", *settings))
        if changes == changes_before:
            continue
        changes_before = changes
        if changes and (start in old.stage_starts) != (start in new.stage_starts):
            # The stage before ends here in only one plan, and that is what brings the changes in.
            was = old.stage_at(start - 1)
            now = new.stage_at(start - 1)
            yield from _changes(f"stages[{now}]", _length_of(old, was), _length_of(new, now))
        number = new.stage_at(start)
        prefix = "" if number == old.stage_at(start) else f"from step {start:,}, "
        yield from (f"{prefix}stages[{number}]{change.removeprefix('stage')}" for change in changes)


def _length_changes(old: Outline, new: Outline, step: int) -> Iterator[str]:
    """The stages up to `step` that differ in length, or that only one plan has."""
    old_count, new_count = (len(plan.settings["stages"]) for plan in (old, new))
    for number in range(max(old.stage_at(step), new.stage_at(step)) + 1):
        if number >= new_count:
            yield f"stages[{number}] is gone"
        elif number >= old_count:
            yield f"stages[{number}] is new"
        else:
            yield from _changes(f"stages[{number}]", _length_of(old, number), _length_of(new, number))


def changed_exclusion_files(old: dict[str, Any], new: dict[str, Any], stages: int) -> Iterator[str]:
    """The `from` files of the first `stages` stages of one plan's settings that differ in another's."""
    digests = {
        entry.file: entry.digest
        for stage in range(len(new["stages"]))
        for entry in recorded_entries(new, stage).values()
    }
    for stage in range(stages):
        for number, entry in recorded_entries(old, stage).items():
            if digests.get(entry.file, entry.digest) != entry.digest:
                yield (
                    f"stages[{stage}].exclude[{number}]: {entry.file} has changed. Keep that file as it was, "
                    "and put later exclusions in a new file and a new stage"
                )


def _exclusion_changes(old: Outline, new: Outline, sources: list[str], last_step: int) -> Iterator[str]:
    """The records that one plan excludes sooner than the other, grouped by stage and file."""
    file_numbers: dict[tuple[str, str, int], int] = {}
    was, now = (_Excluded.of(plan, last_step, file_numbers) for plan in (old, new))
    for name, plan, excluded, other in [("new", new, now, was), ("old", old, was, now)]:
        only_here = excluded.exclusions[excluded.steps < other.first_steps_of(excluded.keys)]
        only_here = only_here[np.argsort(only_here[:, STAGE], kind="stable")]
        group_starts = np.flatnonzero(np.diff(only_here[:, [STAGE, SHARD]], axis=0, prepend=-1).any(axis=1))
        for group in np.split(only_here, group_starts)[1:]:
            stage = int(group[0, STAGE])
            line = plan.lines[group[0, SHARD]]
            if line.source in sources:
                entries = recorded_entries(plan.settings, stage)
                by = "".join(
                    f", by {entries[each]}" for each in np.unique(group[:, ENTRY]) if each in entries
                )
                yield (
                    f"stages[{stage}].exclude: from step {plan.stage_starts[stage]:,}, only the {name} plan "
                    f"leaves out {_records_text(group[:, RECORD])} of {line.file}{by}"
                )


@dataclass(frozen=True)
class _Excluded:
    """A plan's exclusions up to some step, with keys that are equal in two plans for the same record."""

    exclusions: Array
    keys: Array
    steps: Array  # the step from which each exclusion holds

    @classmethod
    def of(cls, plan: Outline, last_step: int, file_numbers: dict[tuple[str, str, int], int]) -> Self:
        """Give both plans one `file_numbers`, in which this numbers the files that it has not seen.

        Files may move, so a file is known by its source, its content, and which copy of that content it is.
        """
        seen = Counter[tuple[str, str]]()
        files = []
        for line in plan.lines:
            seen[line.source, line.content] += 1
            name = line.source, line.content, seen[line.source, line.content]
            files.append(file_numbers.setdefault(name, len(file_numbers)))
        begun = plan.exclusions[plan.exclusions[:, STAGE] <= plan.stage_at(last_step)]
        keys = np.array(files)[begun[:, SHARD]] << 32 | (begun[:, RECORD] - WHOLE_FILE)
        return cls(begun, keys, np.array(plan.stage_starts)[begun[:, STAGE]])

    def first_steps_of(self, keys: Array) -> Array:
        """The step from which each of some records is left out, or `_NEVER`."""
        order = np.lexsort((self.steps, self.keys))
        known = np.append(self.keys[order], _NEVER)
        nearest = np.searchsorted(known, keys)
        return np.where(known[nearest] == keys, np.append(self.steps[order], _NEVER)[nearest], _NEVER)


def _records_text(records: Array) -> str:
    if WHOLE_FILE in records:
        return "all"
    listed = ", ".join(map(str, records[:_RECORDS_LISTED].tolist()))
    more = f" and {len(records) - _RECORDS_LISTED:,} more" if len(records) > _RECORDS_LISTED else ""
    return f"record{'s' if len(records) > 1 else ''} {listed}{more}"


def _default_mix_changes(old: Outline, new: Outline) -> Iterator[str]:
    """Changes that come of a first stage without a `mix`, which takes all sources by size."""
    before = old.settings
    if new.settings["stages"][0]["mix"] is None:
        for name in sorted(new.settings["sources"].keys() - before["sources"].keys()):
            yield f"sources.{name} is new, and a stage without a mix takes all sources. Add it in a new stage"
    elif before["stages"][0]["mix"] is None and _shares_of(old, 0) != _shares_of(new, 0):
        yield f"stages[0] mixed by size, which is `mix: {json.dumps(old.first_weights)}`"


def _source_changes(old: Outline, new: Outline, sources: list[str]) -> Iterator[str]:
    old_files = _by_source(old.lines)
    new_files = _by_source(new.lines)
    for name in sources:
        if name not in new.settings["sources"]:
            yield f"sources.{name} is gone. A source's name decides its order, so keep it"
            continue
        yield from _changes(f"sources.{name}", old.settings["sources"][name], new.settings["sources"][name])
        yield from _file_changes(name, old_files[name], new_files[name])
        yield from _column_changes(name, old_files[name], new_files[name])


def doubts(old_lines: Iterable[ShardLine], lines: Iterable[ShardLine]) -> Iterator[str]:
    """Warnings of files that `identity: index` takes for equal, though their names differ: one a source."""
    new_files = _by_source(lines)
    for source, old_files in _by_source(old_lines).items():
        for was, now in zip(old_files, new_files[source], strict=False):
            # Paths start at the folder that all of a plan's files share, and new files may raise it.
            shorter, longer = sorted((f"/{was.file}", f"/{now.file}"), key=len)
            if not was.hashed and was.content == now.content and not longer.endswith(shorter):
                yield (
                    f"sources.{source}: {now.file} stands where {was.file} stood. Under `identity: index` "
                    "they look alike, so steps that count as equal hold other tokens, unless it is a copy."
                )
                break


def _by_source(lines: Iterable[ShardLine]) -> dict[str, list[ShardLine]]:
    found = defaultdict(list)
    for line in lines:
        found[line.source].append(line)
    return found


def _changes(key_path: str, was: Any, now: Any) -> Iterator[str]:
    """A sentence for each value that differs in two trees of settings."""
    if is_same_setting(was, now):
        return
    if isinstance(was, dict) and isinstance(now, dict):
        # The keys of a mix and of a stage's `where` are names of sources, which may be any word.
        ignored = () if key_path.endswith((".mix", ".ramp_to", ".where")) else _HARMLESS
        for key, before, after in changed_settings(was, now, ignored):
            yield from _changes(f"{key_path}.{key}".lstrip("."), before, after)
    elif key_path.endswith(".inputs") and len(was) == len(now):
        for number, pair in enumerate(zip(was, now, strict=True)):
            input_path = f"{key_path}[{number}]" if len(was) > 1 else key_path.removesuffix(".inputs")
            yield from _changes(input_path, *pair)
    elif key_path.endswith(".inputs"):
        yield f"{key_path}: there were {len(was)}, and there are {len(now)}. Put new data in a new source"
    else:
        yield f"{key_path} was {shown(was)}, and is {shown(now)}"


def _file_changes(source: str, was: list[ShardLine], now: list[ShardLine]) -> Iterator[str]:
    """The files of a source that are new, changed, gone or reordered. A file that only moved is the same."""
    if [_identity(line) for line in was] == [_identity(line) for line in now]:
        return
    old_contents, new_contents = ({_identity(line) for line in each} for each in (was, now))
    gone = {_name(line): line.file for line in was if _identity(line) not in new_contents}
    for line in now:
        if _identity(line) in old_contents:
            continue
        if gone.pop(_name(line), None):
            yield f"sources.{source}: {line.file} gives other tokens. Put back the file or its options"
        else:
            yield (
                f"sources.{source}: {line.file} is new, which reshuffles the source. List the old files "
                "alone there, and put new ones in a new source"
            )
    for file in gone.values():
        yield f"sources.{source}: {file} is gone. Keep it listed, and `exclude` it in a new stage"
    if old_contents == new_contents:
        yield f"sources.{source}: its files come in another order or number. List them as they were"


def _column_changes(source: str, was: list[ShardLine], now: list[ShardLine]) -> Iterator[str]:
    """The stored columns that differ beside the same tokens, each with the first file where it does."""
    first_files: dict[str, str] = {}
    for old, new in zip(was, now, strict=False):
        for name in sorted(old.columns.keys() & new.columns.keys()):
            if old.content == new.content and old.columns[name].digest != new.columns[name].digest:
                first_files.setdefault(name, new.file)
    for name, file in first_files.items():
        yield (
            f"sources.{source}: the column {name!r} has other values for {file}. Put back that file or its "
            "attributes, and give new values a new name"
        )


def _identity(line: ShardLine) -> tuple[str, ...]:
    """A file's content. Under `identity: index` different files may share that, so the name is added."""
    return (line.content,) if line.hashed else (line.content, _name(line))


def _name(line: ShardLine) -> str:
    return line.file.rpartition("/")[2]
