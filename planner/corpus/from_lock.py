"""Reading a lock in place of ingest: it is checked against the config and the store, and no data is read."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.ingest_notes import KEPT_SHARD
from planfeed.formats.readers import FORMATS
from planfeed.formats.shards.columns import read_column_info
from planfeed.formats.shards.shard import bad_records, read_shard
from planfeed.formats.shards.store import COLUMN_FILE, Store
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import Config
from planfeed.planner.config.stored_columns import columns_to_store
from planfeed.planner.corpus.lock_file import (
    LockedFile,
    LockedInput,
    load_lock,
    location_in_lock,
    match_inputs,
)
from planfeed.planner.corpus.lock_settings import (
    Asked,
    asked_of_config,
    asked_of_inputs,
    describe_changes,
    lacks_imports,
    uris_of,
)
from planfeed.planner.corpus.needs import needs_of_lock
from planfeed.planner.corpus.past import with_listing_version
from planfeed.planner.corpus.setting_changes import is_same_setting
from planfeed.planner.discovery.listing import inputs_of, with_inputs
from planfeed.planner.discovery.paths import without_secrets
from planfeed.planner.ingest.ingested_file import FoundColumn, IngestedFile
from planfeed.planner.ingest.record_files import bad_record_error
from planfeed.planner.ingest.versions import with_versions
from planfeed.planner.tokenizer.load import TokenizerFacts

_REMEDY = "Run `planfeed ingest` on the config"
_MOST_SHOWN = 50  # problems of one input


def read_lock(
    path: Path, config: Config, base: Path, store: Store
) -> tuple[Config, list[IngestedFile], TokenizerFacts | None]:
    """What ingest would give: the resolved config, its files and its tokenizer. One error lists all gaps."""
    if not os.path.lexists(path):
        raise PlanfeedError(f"{path} does not exist. {_REMEDY}, which writes it.")
    lock = load_lock(path, f"{_REMEDY}.")
    store.use(needs_of_lock(lock))
    problems = list(describe_changes("", lock.asked, asked_of_config(config, base)))
    asked_inputs = asked_of_inputs(config, base)
    matched = match_inputs(lock, asked_inputs)
    by_settings = {digest_of(locked.asked.settings): locked for locked in lock.inputs}
    locate = partial(location_in_lock, base=base, storage=config.storage)
    inputs = []
    ingested_files = []
    for source, number, key_path, settings in inputs_of(config):
        asked = asked_inputs[source, number]
        locked = matched.get((source, number))
        if not (locked and is_same_setting(locked.asked.settings, asked.settings)):
            locked = by_settings.get(digest_of(asked.settings), locked)  # The input may be listed twice.
        if locked is None:
            uris = ", ".join(map(without_secrets, uris_of(settings)[:_MOST_SHOWN]))
            problems.append(f"{key_path}: this input ({uris}) is not in the lock.")
            continue
        input_problems = list(describe_changes(f"{key_path}.", locked.asked, asked))
        names = columns_to_store(config, source, settings).names
        locked_names = [name for name in names if all(name in file.columns for file in locked.files)]
        input_problems += [
            f"{key_path}: the column {name!r} is not in the lock."
            for name in names
            if name not in locked_names
        ]
        find = partial(_find_shard, source, number, settings, locked_names, locate, store)
        for found in in_parallel(find, locked.files):
            if isinstance(found, str):
                input_problems.append(f"{key_path}: {found}")
            else:
                ingested_files.append(_with_notes_on_age(found, locked, asked))
        problems += input_problems[:_MOST_SHOWN]
        if len(input_problems) > _MOST_SHOWN:
            problems.append(f"{key_path}: and {len(input_problems) - _MOST_SHOWN:,} more.")
        inputs.append(replace(settings, **locked.resolved))
    if problems:
        raise PlanfeedError(
            f"{path} and the store {store.root} do not hold what the config needs. {_REMEDY}. Missing or out "
            "of date:" + "".join(f"\n  {problem}" for problem in problems)
        )
    return with_inputs(config, inputs), ingested_files, lock.tokenizer


def _with_notes_on_age(file: IngestedFile, locked: LockedInput, asked: Asked) -> IngestedFile:
    """Note if older code made the file's shard, or older rules chose the file."""
    shard = file.shard
    is_current = with_versions(shard.recipe, in_place=shard.payload.in_place) == shard.recipe
    if not is_current or lacks_imports(locked.asked, asked):
        file = file.with_notes({KEPT_SHARD: 1})
    return with_listing_version(file, locked.listing_version) if "dataset" in asked.settings else file


def _find_shard(
    source: str,
    number: int,
    settings: Input,
    column_names: list[str],
    locate: Callable[[str], Location],
    store: Store,
    file: LockedFile,
) -> IngestedFile | str:
    """A locked file with its shard and columns from the store, or a message that says what is wrong."""
    parts = [locate(part.uri) for part in file.parts]
    path = parts[FORMATS[file.format].named_by]
    folder = store.folder(file.key)
    try:
        shard = read_shard(folder, needs_payload=False)
        if shard.content != file.content:
            return f"{folder} holds other content than was locked for {path}."
        if absent := [name for name in shard.digests if not (folder / name).is_file()]:
            return f"the shard of {path} lacks {' and '.join(absent)}. Delete {folder}."
        bad = next(bad_records(folder, shard), None) if settings.on_error == "fail" else None
        columns = {}
        for name in column_names:
            column = file.columns[name]
            column_folder = store.column_folder(column.key)
            if not (column_folder / COLUMN_FILE).is_file():
                return f"the column {name!r} of {path} is missing: {column_folder}"
            info = read_column_info(column_folder, column.digest)
            attribute_file = locate(column.attribute_file) if column.attribute_file else None
            columns[name] = FoundColumn(column.key, info, attribute_file)
    except PlanfeedError as error:
        if isinstance(error.__cause__ or error, FileNotFoundError):
            return f"the shard of {path} is missing: {folder}"
        if isinstance(folder, Remote) and not isinstance(error, CorruptError):
            raise  # A refused login or a lost network would be reported again for every file.
        return str(error)
    if bad:
        return str(bad_record_error(path, bad))
    return IngestedFile(
        source, number, path, parts, file.key, folder, replace(shard, notes=file.notes), found_columns=columns
    )
