"""What an old plan or lock had of each input, so that a run in flight survives a correction of ingest.

This module keeps the files of a data set. `ingest/shard_keys.py` keeps each file's shard.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.ingest_notes import KEPT_FILE
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.readers import detect, format_named
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.locations import Location, is_local_file, location, url_scheme
from planfeed.planner.config.inputs import FileEntry, Input
from planfeed.planner.config.run import Config, InputKey
from planfeed.planner.corpus.recorded_settings import NOT_IN_SHARDS, as_json
from planfeed.planner.corpus.setting_changes import changed_settings
from planfeed.planner.discovery.datasets import facts_of
from planfeed.planner.discovery.hub import HubDataset
from planfeed.planner.discovery.listing import data_files_of, inputs_of, resolve_input, with_inputs
from planfeed.planner.discovery.paths import matches
from planfeed.planner.discovery.table_folders import names_in, refuse_tables
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.ingest.versions import VERSIONS


@dataclass(frozen=True)
class PastInput:
    """One input, as an old plan or lock recorded it."""

    settings: Mapping[str, Any]  # as JSON, with what ingest filled in. Defaults may be left out
    listing_version: int
    files: Sequence[Location]
    records: int
    shards: Mapping[str, str]  # each shard's content digest, by its key


Past = Mapping[InputKey, PastInput]


def past_of_plan(plan: Plan) -> Past:
    return past_of_lines(plan.manifest.settings, plan.lines(), plan.data_file)


def past_of_lines(
    recorded: Mapping[str, Any], lines: Sequence[ShardLine], data_file: Callable[[ShardLine], Location]
) -> Past:
    """The past of a plan, from the settings in its plan.json and the lines of its shards.jsonl."""
    lines_of = defaultdict(list)
    for line in lines:
        lines_of[line.source, line.input].append(line)
    past = {}
    for (source, number), input_lines in lines_of.items():
        settings = dict(recorded["sources"][source]["inputs"][number])
        version = settings.pop("listing_version", 1)
        past[source, number] = PastInput(
            settings=settings,
            listing_version=version,
            files=list(map(data_file, input_lines)),
            records=sum(line.records for line in input_lines),
            shards={line.key: line.content for line in input_lines},
        )
    return past


def resolve_inputs(
    config: Config, base: Path, store: Store, past: Past
) -> tuple[Config, dict[InputKey, int | None]]:
    """The config with each input resolved, and the version of the rules that chose each input's files.

    The version is None for an input that lists its own files and keeps nothing from `past`.
    """
    inputs = []
    versions = {}
    for source, number, key_path, asked in inputs_of(config):
        old = past.get((source, number))
        if old and _may_be_corrected(asked, old):
            resolved, is_kept = _resolve_keeping(asked, old, config, base, store, key_path)
        else:
            resolved = resolve_input(asked, base, config.storage, store, key_path)
            is_kept = False
        if old and asked.files and _is_same_table(asked, old, config, base, key_path):
            resolved = _with_files(resolved, old.files)
            is_kept = True
        inputs.append(resolved)
        version = old.listing_version if old and is_kept else VERSIONS["listing"]
        versions[source, number] = version if asked.dataset or is_kept else None
    return with_inputs(config, inputs), versions


def with_listing_version(file: IngestedFile, version: int | None) -> IngestedFile:
    if version is None:
        return file
    file = dataclasses.replace(file, listing_version=version)
    return file.with_notes({KEPT_FILE: 1}) if version < VERSIONS["listing"] else file


def _may_be_corrected(asked: Input, old: PastInput) -> bool:
    """Whether the input is a data set whose settings are the old ones, and whose files older rules chose."""
    if not asked.dataset or url_scheme(asked.dataset) in ("http", "https"):  # A split at a URL is one file.
        return False
    before = as_json(Input()) | dict(old.settings)
    ignored = ["files", "attributes", *NOT_IN_SHARDS]
    changes = changed_settings(before, as_json(_filled_in(asked, old)), ignored)
    return old.listing_version < VERSIONS["listing"] and not any(changes)


def _filled_in(asked: Input, old: PastInput) -> Input:
    """The input with the keys that ingest would fill in. A branch or tag stands for the old commit."""
    is_commit = len(asked.revision or "") == len(old.settings.get("revision") or "")
    return replace(
        asked,
        format=asked.format and format_named(asked.format),
        split=asked.split or "train",
        revision=asked.revision if is_commit else old.settings.get("revision") or asked.revision,
    )


def _resolve_keeping(
    asked: Input, old: PastInput, config: Config, base: Path, store: Store, key_path: str
) -> tuple[Input, bool]:
    """Resolve a data set, and say whether it keeps its old files.

    It keeps them if today's rules refuse it, choose other files, or read its card otherwise.
    """
    kept = _filled_in(asked, old)
    try:
        today = resolve_input(asked, base, config.storage, store, key_path)
        files_today = data_files_of(today, base, config.storage, key_path)
    except PlanfeedError:
        if files := _find_again(kept, old.files, config, base, store, key_path):
            return _with_files(kept, files), True
        raise
    if today.revision != kept.revision:  # The hub has a new commit, so the data has changed.
        return today, False
    files = _find_again(kept, old.files, config, base, store, key_path)
    card = facts_of(today)
    if not files or (files == files_today and not card.keys and card.records in (None, old.records)):
        return today, False
    return _with_files(kept, files), True


def _is_same_table(asked: Input, old: PastInput, config: Config, base: Path, key_path: str) -> bool:
    """Whether the input's globs match just its old files, which today's rules refuse as a table's folder."""
    try:
        refuse_tables(old.files, names_in, key_path)
    except PlanfeedError:
        patterns = [location(entry.uri, base, config.storage) for entry in asked.files]
        matched = {
            path for each in patterns for path in matches(each, base, key_path) if detect(path) == "parquet"
        }
        return matched == set(old.files) and matched != set(patterns)  # Files that are named are not refused.
    return False


def _with_files(settings: Input, files: Sequence[Location]) -> Input:
    return replace(settings, files=[FileEntry(uri=str(path)) for path in files])


def _find_again(
    settings: Input, files: Sequence[Location], config: Config, base: Path, store: Store, key_path: str
) -> list[Location]:
    """Where a data set's old files are now, since its folder or the hub's cache may have moved.

    The list is empty if any of the files is gone.
    """
    assert settings.dataset
    if settings.revision:
        hub = HubDataset(settings.dataset, settings.revision, store, f"{key_path}.dataset")
        return [*hub.fetch(_names_in_data_set(files, set(hub.names).__contains__))]
    folder = location(settings.dataset, base, config.storage)
    if names := _names_in_data_set(files, lambda name: (folder / name).is_file()):
        return [folder / name for name in names]
    return list(files) if all(is_local_file(path) for path in files) else []


def _names_in_data_set(files: Sequence[Location], has: Callable[[str], bool]) -> list[str]:
    """The files' paths inside a data set. Leading folders are removed until it `has` all the names."""
    for depth in range(1, min(len(path.parts) for path in files)):
        names = [str(PurePosixPath(*path.parts[depth:])) for path in files]
        if has(names[0]) and all(in_parallel(has, names)):
            return names
    return []
