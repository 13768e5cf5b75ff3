"""What differs between two plans' settings and files, for `planfeed diff` and `--keep`."""

import bisect
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.exclusions import RECORD, SHARD, STAGE, WHOLE_FILE
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.planner.config.schema import exact

# Settings that change no step's digest, or whose effect shows in another one.
_HARMLESS = {
    "mesh",
    "micro_batch_size",
    "name",
    "max_epochs",
    "tokenizer",
    "tokenizer_revision",
    "on_error",
    "balance",
    "checks",
    "listing_version",
}
_LENGTHS = "steps", "tokens", "epochs", "stop_after"
_RECORDS_LISTED = 5
_NEVER = 2**63 - 1


@dataclass(frozen=True)
class Outline:
    """What decides a plan's steps. The plan may still be in the making."""

    settings: dict[str, Any]
    lines: Sequence[ShardLine]
    exclusions: Array
    stage_starts: Sequence[int]  # the first step of each stage that has begun
    steps: int | None  # if it has ended
    first_weights: dict[str, int] | None = None  # those that its first stage used, if they are known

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

    def stage_at(self, step: int) -> int:
        return bisect.bisect_right(self.stage_starts, step) - 1


def differences(old: Plan, new: Outline, step: int) -> list[str]:
    """The settings, exclusions and files that differ from the old plan's, and could change its `step`."""
    was = Outline.of(old)
    stages = old.manifest.stages[: was.stage_at(step) + 1]
    sources = list(dict.fromkeys(source for stage in stages for source in stage.mix))
    has_ended = step in (was.steps, new.steps)
    last_shared = step - has_ended

    causes = [
        *_changes(
            "", _without(was.settings, "sources", "stages"), _without(new.settings, "sources", "stages")
        ),
        *_stage_changes(was, new, last_shared),
        *_exclusion_changes(was, new, sources, last_shared),
        *_default_mix_changes(was, new),
        *_source_changes(was, new, sources),
    ]
    if has_ended or not causes:  # Otherwise the same steps may only have been cut into other stages.
        causes += _length_changes(was, new, step)
    return list(dict.fromkeys(causes))


def _without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _length_of(plan: Outline, stage: int) -> dict[str, Any]:
    return {key: plan.settings["stages"][stage].get(key) for key in _LENGTHS}


def _rules_of(plan: Outline, step: int) -> dict[str, Any]:
    """The settings of a step's stage that decide what each of its steps holds."""
    stage = plan.settings["stages"][plan.stage_at(step)]
    return _without(stage, *_LENGTHS, *_HARMLESS, "exclude")


def _shares_of(plan: Outline, step: int) -> dict[str, Fraction]:
    """The mix at a step, however it is written. Only a plan's only stage may leave it out."""
    weights = _rules_of(plan, step)["mix"] or plan.first_weights or {}
    total = sum(map(exact, weights.values()))
    return {source: exact(weight) / total for source, weight in weights.items() if weight}


def _stage_changes(old: Outline, new: Outline, last_step: int) -> Iterator[str]:
    """Stages are paired by their steps, not by their numbers, which a split shifts."""
    changes_before: list[str] = []
    for start in sorted({start for start in (*old.stage_starts, *new.stage_starts) if start <= last_step}):
        ignored = ["mix"] if _shares_of(old, start) == _shares_of(new, start) else []
        rules = (_without(_rules_of(plan, start), *ignored) for plan in (old, new))
        changes = list(_changes("stage", *rules))
        if changes == changes_before:
            continue
        changes_before = changes
        if changes and (start in old.stage_starts) != (start in new.stage_starts):
            # The stage before ends here in only one plan, and that is what brings the changes in.
            was, now = old.stage_at(start - 1), new.stage_at(start - 1)
            yield from _changes(f"stages[{now}]", _length_of(old, was), _length_of(new, now))
        number = new.stage_at(start)
        lead = "" if number == old.stage_at(start) else f"from step {start:,}, "
        yield from (f"{lead}stages[{number}]{change.removeprefix('stage')}" for change in changes)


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


def _exclusion_changes(old: Outline, new: Outline, sources: list[str], last_step: int) -> Iterator[str]:
    """What one plan leaves out at a step at which the other does not, by stage and file."""
    file_numbers: dict[tuple[str, str, int], int] = {}
    was, now = (_Excluded.of(plan, last_step, file_numbers) for plan in (old, new))
    for name, plan, own, other in [("new", new, now, was), ("old", old, was, now)]:
        only_here = own.exclusions[own.steps < other.first_steps_of(own.keys)]
        only_here = only_here[np.argsort(only_here[:, STAGE], kind="stable")]
        firsts = np.flatnonzero(np.diff(only_here[:, [STAGE, SHARD]], axis=0, prepend=-1).any(axis=1))
        for group in np.split(only_here, firsts)[1:]:
            stage, line = int(group[0, STAGE]), plan.lines[group[0, SHARD]]
            if line.source in sources:
                yield (
                    f"stages[{stage}].exclude: from step {plan.stage_starts[stage]:,}, only the {name} plan "
                    f"leaves out {_records_text(group[:, RECORD])} of {line.file}"
                )


@dataclass(frozen=True)
class _Excluded:
    """A plan's exclusions up to some step, with keys that are equal in two plans for the same record."""

    exclusions: Array
    keys: Array
    steps: Array  # from which each holds

    @classmethod
    def of(cls, plan: Outline, last_step: int, file_numbers: dict[tuple[str, str, int], int]) -> Self:
        """Files may move, so `file_numbers` knows each by its source, content and place among equals."""
        seen = Counter[tuple[str, str]]()
        files = []
        for line in plan.lines:
            seen[line.source, line.content] += 1
            name = line.source, line.content, seen[line.source, line.content]
            files.append(file_numbers.setdefault(name, len(file_numbers)))
        own = plan.exclusions[plan.exclusions[:, STAGE] <= plan.stage_at(last_step)]
        keys = np.array(files)[own[:, SHARD]] << 32 | (own[:, RECORD] - WHOLE_FILE)
        return cls(own, keys, np.array(plan.stage_starts)[own[:, STAGE]])

    def first_steps_of(self, keys: Array) -> Array:
        """The step from which each of some records is left out, or `_NEVER`."""
        order = np.lexsort((self.steps, self.keys))
        known = np.append(self.keys[order], _NEVER)
        places = np.searchsorted(known, keys)
        return np.where(known[places] == keys, np.append(self.steps[order], _NEVER)[places], _NEVER)


def _records_text(records: Array) -> str:
    if WHOLE_FILE in records:
        return "all"
    listed = ", ".join(map(str, records[:_RECORDS_LISTED].tolist()))
    more = f" and {len(records) - _RECORDS_LISTED:,} more" if len(records) > _RECORDS_LISTED else ""
    return f"record{'s' if len(records) > 1 else ''} {listed}{more}"


def _default_mix_changes(old: Outline, new: Outline) -> Iterator[str]:
    before = old.settings
    if new.settings["stages"][0]["mix"] is None:
        for name in sorted(new.settings["sources"].keys() - before["sources"].keys()):
            yield f"sources.{name} is new, and a stage without a mix takes all sources. Add it in a new stage"
    elif before["stages"][0]["mix"] is None and _shares_of(old, 0) != _shares_of(new, 0):
        yield f"stages[0] mixed by size, which is `mix: {json.dumps(old.first_weights)}`"


def _source_changes(old: Outline, new: Outline, sources: list[str]) -> Iterator[str]:
    old_files, new_files = _by_source(old.lines), _by_source(new.lines)
    for name in sources:
        if name not in new.settings["sources"]:
            yield f"sources.{name} is gone. A source's name decides its order, so keep it"
            continue
        yield from _changes(f"sources.{name}", old.settings["sources"][name], new.settings["sources"][name])
        yield from _file_changes(name, old_files[name], new_files[name])


def doubts(old_lines: Iterable[ShardLine], lines: Iterable[ShardLine]) -> Iterator[str]:
    """For each source, the first file that stands in another's place with no digest to show it."""
    new_files = _by_source(lines)
    for source, old_files in _by_source(old_lines).items():
        for was, now in zip(old_files, new_files[source], strict=False):
            # Paths start at the folder that a plan's files share, which is higher if more were added.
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


def _changes(path: str, was: Any, now: Any) -> Iterator[str]:
    if was == now:
        return
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            if key not in _HARMLESS or path.endswith(".mix"):
                yield from _changes(f"{path}.{key}".lstrip("."), was.get(key), now.get(key))
    elif path.endswith(".inputs") and len(was) == len(now):
        for number, pair in enumerate(zip(was, now, strict=True)):
            yield from _changes(f"{path}[{number}]" if len(was) > 1 else path.removesuffix(".inputs"), *pair)
    elif path.endswith(".inputs"):
        yield f"{path}: there were {len(was)}, and there are {len(now)}. Put new data in a new source"
    else:
        yield f"{path} was {json.dumps(was)[:200]}, and is {json.dumps(now)[:200]}"


def _file_changes(source: str, was: list[ShardLine], now: list[ShardLine]) -> Iterator[str]:
    """Files are told apart by content, since they may have moved."""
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


def _identity(line: ShardLine) -> tuple[str, ...]:
    """Under `identity: index`, files of one size and index have one `content`."""
    return (line.content,) if line.hashed else (line.content, _name(line))


def _name(line: ShardLine) -> str:
    return line.file.rpartition("/")[2]
