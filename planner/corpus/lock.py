"""Writing a lock, and keeping the files and shards of the lock that it replaces."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.ingest_notes import RUN_NOTES, remedy_suffix
from planfeed.formats.readers import FORMATS
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.lock_file import (
    FORMAT_VERSION,
    Lock,
    LockedColumn,
    LockedFile,
    LockedInput,
    LockedPart,
    check_replaceable,
    load_lock,
    location_in_lock,
    match_inputs,
    save_lock,
    top_folder,
    uri_in_lock,
)
from planfeed.planner.corpus.lock_settings import asked_of_config, asked_of_inputs, have_imports_changed
from planfeed.planner.corpus.past import Past, PastInput
from planfeed.planner.discovery.listing import inputs_of
from planfeed.planner.ingest.file_access import stamp_of
from planfeed.planner.ingest.ingested_file import IngestedFile, files_by_input
from planfeed.planner.tokenizer.load import TokenizerFacts


class Totals(msgspec.Struct, frozen=True):
    files: int
    records: int
    bad_records: int
    tokens: int


class Ingested(msgspec.Struct, frozen=True):
    """The summary of an ingest that wrote a lock."""

    lock: str
    sources: dict[str, Totals]
    notes: list[str] = []  # on what was kept of the lock that was there


def past_of_lock(path: Path, config: Config, base: Path) -> tuple[Past, list[str]]:
    """What the lock that is about to be replaced has of the config's inputs, and notes for the user.

    A file at `path` that is no lock is refused here, before ingest does any work.
    """
    check_replaceable(path)
    if not (os.path.exists(path) and path.stat().st_size):
        return {}, []
    try:
        lock = load_lock(path, remedy="")
    except PlanfeedError as error:
        return {}, [f"Nothing was kept of the old lock: {str(error).strip()}"]
    asked = asked_of_inputs(config, base)
    past = {}
    for key, locked in match_inputs(lock, asked).items():
        if have_imports_changed(locked.asked, asked[key]):  # An older shard's key would not show this edit.
            continue
        uris = [file.parts[FORMATS[file.format].named_by].uri for file in locked.files]
        past[key] = PastInput(
            settings=locked.asked.settings | locked.resolved,
            listing_version=locked.listing_version,
            files=[location_in_lock(uri, base, config.storage) for uri in uris],
            records=sum(file.records for file in locked.files),
            shards={file.key: file.content for file in locked.files},
        )
    return past, []


def write_lock(
    path: Path,
    asked: Config,
    resolved: Config,
    base: Path,
    ingested_files: Sequence[IngestedFile],
    tokenizer: TokenizerFacts | None,
    notes: Sequence[str],
) -> Ingested:
    """Lock the files of a config. `asked` is the config as written, and `resolved` as ingest filled it in."""
    of_input = files_by_input(ingested_files)
    asked_inputs = asked_of_inputs(asked, base)
    inputs = []
    for source, number, _, before in inputs_of(asked):
        after = resolved.sources[source].inputs[number]
        files = of_input[source, number]
        top = top_folder(before, base)
        filled_in = [
            key for key in ("format", "split", "revision") if getattr(after, key) != getattr(before, key)
        ]
        locked = LockedInput(
            source=source,
            input=number,
            asked=asked_inputs[source, number],
            resolved={key: getattr(after, key) for key in filled_in},
            files=[_locked_file(file, base, top) for file in files],
            listing_version=files[0].listing_version or 1,
        )
        inputs.append(locked)
    save_lock(path, Lock(FORMAT_VERSION, asked_of_config(asked, base), tokenizer, inputs))
    return Ingested(str(path), _totals(ingested_files), [*notes, *_notes_on_run(ingested_files)])


def _locked_file(file: IngestedFile, base: Path, top: Path | None) -> LockedFile:
    parts = []
    for part in file.parts:
        stamp = stamp_of(part)
        etag = stamp.version.strip('"') if isinstance(stamp.version, str) else None
        parts.append(LockedPart(uri_in_lock(part, base, top), stamp.size, etag))
    shard = file.shard
    columns = {
        name: LockedColumn(
            found.key,
            found.info.digest,
            uri_in_lock(found.attribute_file, base, top) if found.attribute_file else None,
        )
        for name, found in file.found_columns.items()
    }
    return LockedFile(
        parts,
        shard.recipe["format"],
        shard.origin,
        shard.records,
        file.key,
        shard.content,
        shard.notes,
        columns,
    )


def _totals(files: Sequence[IngestedFile]) -> dict[str, Totals]:
    of_source = defaultdict(list)
    for file in files:
        of_source[file.source].append(file.shard)
    return {
        source: Totals(
            files=len(shards),
            records=sum(shard.records for shard in shards),
            bad_records=sum(shard.notes.get("bad_records", 0) for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
        )
        for source, shards in of_source.items()
    }


def _notes_on_run(files: Sequence[IngestedFile]) -> list[str]:
    counts = Counter((file.source, note) for file in files for note in RUN_NOTES if note in file.shard.notes)
    return [
        f"{source}: ingest noted {count:,} {note.replace('_', ' ')}{remedy_suffix(note)}"
        for (source, note), count in counts.items()
    ]
