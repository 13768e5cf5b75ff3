"""What differs between two plans' settings and files, for `planfeed diff` and `--keep`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from planfeed.formats.plan import Plan
from planfeed.formats.shard_table import ShardLine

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
}


def differences(old: Plan, settings: dict[str, Any], lines: Sequence[ShardLine], step: int) -> Iterator[str]:
    """The settings and files that differ from the old plan's, and could change its `step`."""
    before = old.manifest.settings
    last = max(number for number, stage in enumerate(old.manifest.stages) if stage.first_step <= step)
    stages = old.manifest.stages[: last + 1]

    def shared(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in ("sources", "stages")}

    yield from _changes("", shared(before), shared(settings))
    for number, was in enumerate(before["stages"][: last + 1]):
        if number < len(settings["stages"]):
            yield from _changes(f"stages[{number}]", was, settings["stages"][number])
        else:
            yield f"stages[{number}] is gone"
    if step == old.manifest.steps:
        yield from (f"stages[{number}] is new" for number in range(last + 1, len(settings["stages"])))
    if settings["stages"][0]["mix"] is None:
        for name in sorted(settings["sources"].keys() - before["sources"].keys()):
            yield f"sources.{name} is new, and a stage without a mix takes all sources. Add it in a new stage"
    elif before["stages"][0]["mix"] is None:
        yield f"stages[0] mixed by size, which is `mix: {json.dumps(stages[0].mix)}`"

    old_files, new_files = _by_source(old.lines()), _by_source(lines)
    for name in dict.fromkeys(source for stage in stages for source in stage.mix):
        if name not in settings["sources"]:
            yield f"sources.{name} is gone. A source's name decides its order, so keep it"
            continue
        yield from _changes(f"sources.{name}", before["sources"][name], settings["sources"][name])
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
