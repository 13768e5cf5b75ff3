"""The corpus of an existing plan, from which the plan can be made again without reading data."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from planfeed.formats.common.decode import fields
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.column_notes import UNUSED, ignored_column
from planfeed.formats.plan.directory import PathLike, candidates, read_exclusions, read_manifest
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.plan.shard_table import SHARD_LINES, ShardLine
from planfeed.formats.shards.shard import SHARD_FILE, read_shard
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location, first_present, joined, url_scheme
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.corpus.needs import needs_of_plan
from planfeed.planner.corpus.recorded_settings import config_from
from planfeed.planner.ingest.ingested_file import IngestedFile

_KEY = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class OldPlan:
    """A plan that is to be made again. Its *.npy may be gone."""

    folder: Location
    manifest: Manifest
    lines: list[ShardLine]
    store: Store
    storage: Storage

    def corpus(self, ingested_files: list[IngestedFile]) -> Corpus:
        manifest = self.manifest
        config = config_from(manifest.settings)
        exclusions = read_exclusions(self.folder, manifest)
        return Corpus(config, manifest.settings, manifest.layout, self.store, ingested_files, exclusions)


def read_old_plan(
    folder: Location, store_folder: PathLike | None, storage: Storage, *, will_ingest: bool
) -> OldPlan:
    """Read a plan's plan.json and shards.jsonl, and find its store.

    A plan may come from anyone, so the store that it names is taken only if one of its shards is there.
    """
    manifest = read_manifest(folder)
    table = folder / SHARD_LINES
    if manifest.imported:
        raise PlanfeedError(f"{folder} has an imported order, which no settings describe. Import it again.")
    if file_digest(table) != manifest.files[table.name]:
        raise PlanfeedError(f"{table} is damaged, so the plan cannot be rebuilt. Plan again from its config.")
    lines = list(map(ShardLine.decode, table.read_bytes().splitlines()))
    if not all(_KEY.fullmatch(line.key) for line in lines):
        raise PlanfeedError(f"{table} has a `key` that is no digest. Plan again from its config.")
    stores = [Store(root) for root in candidates(folder, manifest.store, store_folder, storage)]
    if not will_ingest:
        store = next((each for each in stores if each.has(lines[0].key)), None)
        if store is None:
            raise _missing_error(lines[0], stores[0].folder(lines[0].key))
    elif store_folder is not None:
        store = stores[0]
    else:
        usable = (each for each in stores if not manifest.baked and _has_any(each, lines))
        store = next(usable, Store(Path(fields(Config)["store"].default).absolute()))
    return OldPlan(folder, manifest, lines, store, storage)


def _has_any(store: Store, lines: list[ShardLine]) -> bool:
    with suppress(PlanfeedError, OSError):  # It may be in someone else's bucket.
        return (store.root / "shards").is_dir() and any(store.has(line.key) for line in lines)
    return False


def recall_files(plan: OldPlan) -> list[IngestedFile]:
    """A plan's files, with their shards from the store."""
    storage = plan.storage
    if not plan.manifest.baked:
        plan.store.use(needs_of_plan(plan.manifest, plan.lines))
    # The data folder is the first candidate that has one of the plan's files.
    roots = candidates(plan.folder, plan.manifest.data, None, storage)
    name = next((line.file for line in plan.lines if not url_scheme(line.file)), "")
    files = [joined(root, name, storage) for root in roots]
    data = roots[files.index(first_present(files))]

    def recall_file(line: ShardLine) -> IngestedFile:
        path = joined(data, line.file, storage)
        payload = joined(data, line.payload or line.file, storage)
        return _recall_file(line, plan.store.folder(line.key), path, payload)

    return list(_with_column_notes(in_parallel(recall_file, plan.lines), plan.manifest))


def _with_column_notes(files: list[IngestedFile], manifest: Manifest) -> Iterator[IngestedFile]:
    """Give each source's first file the old plan's notes on columns, which the store does not hold."""
    accounts = manifest.listed_accounts
    for file in files:
        if account := accounts.pop(file.source, None):
            warnings = {note: count for note, count in account.notes.items() if ignored_column(note)}
            yield file.with_notes(warnings | {UNUSED + name: 1 for name in account.unused_columns})
        else:
            yield file


def _missing_error(line: ShardLine, folder: Location) -> PlanfeedError:
    return PlanfeedError(
        f"{folder}, the shard of {line.file}, is missing. If the store has moved, give --store; otherwise "
        "give --data to ingest the files again, or plan again from the config."
    )


def _recall_file(line: ShardLine, folder: Location, path: Location, payload: Location) -> IngestedFile:
    if not (folder / SHARD_FILE).is_file():
        raise _missing_error(line, folder)
    shard = read_shard(folder, needs_payload=False)  # A baked plan's store has none.
    if shard.content != line.content:
        raise PlanfeedError(f"{folder} holds other content than was planned for {line.file}.")
    return IngestedFile(
        line.source, line.input, path, [path, payload], line.key, folder, shard, columns=line.columns
    )
