"""The corpus of an existing plan, from which the plan can be made again without reading data."""

from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import PathLike, candidates, read_exclusions, read_manifest
from planfeed.formats.plan.shard_table import SHARD_LINES, ShardLine
from planfeed.formats.shards.shard import SHARD_FILE, read_shard
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location, first_present, joined, url_scheme
from planfeed.formats.storage.settings import Storage
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.corpus.recorded_settings import config_from
from planfeed.planner.ingest.ingested_file import IngestedFile


def recall_corpus(folder: Location, store_folder: PathLike | None, storage: Storage) -> Corpus:
    """The corpus of a plan, from its plan.json, shards.jsonl and exclusions, and the store."""
    manifest = read_manifest(folder)
    table = folder / SHARD_LINES
    if manifest.imported:
        raise PlanfeedError(f"{folder} has an imported order, which no settings describe. Import it again.")
    if file_digest(table) != manifest.files[table.name]:
        raise PlanfeedError(f"{table} is damaged, so the plan cannot be rebuilt. Plan again from its config.")
    lines = list(map(ShardLine.decode, table.read_bytes().splitlines()))
    stores = [Store(root) for root in candidates(folder, manifest.store, store_folder, storage)]
    store = next((each for each in stores if each.has(lines[0].key)), stores[0])
    # The data folder is the first candidate that has one of the plan's files.
    roots = candidates(folder, manifest.data, None, storage)
    name = next((line.file for line in lines if not url_scheme(line.file)), "")
    files = [joined(root, name, storage) for root in roots]
    data = roots[files.index(first_present(files))]

    def recall_file(line: ShardLine) -> IngestedFile:
        path = joined(data, line.file, storage)
        payload = joined(data, line.payload or line.file, storage)
        return _recall_file(line, store.folder(line.key), path, payload)

    ingested_files = in_parallel(recall_file, lines)
    exclusions = read_exclusions(folder, manifest)
    return Corpus(
        config_from(manifest.settings), manifest.settings, manifest.layout, store, ingested_files, exclusions
    )


def _recall_file(line: ShardLine, folder: Location, path: Location, payload: Location) -> IngestedFile:
    if not (folder / SHARD_FILE).is_file():
        raise PlanfeedError(
            f"{folder}, the shard of {line.file}, is missing. If the store has moved, give --store; "
            "otherwise plan again from the config."
        )
    shard = read_shard(folder, needs_payload=False)  # A baked plan's store has none.
    if shard.content != line.content:
        raise PlanfeedError(f"{folder} holds other content than was planned for {line.file}.")
    return IngestedFile(
        line.source, line.input, path, [path, payload], line.key, folder, shard, columns=line.columns
    )
