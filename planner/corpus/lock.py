"""The lock: which files each input had and which shards they became, so that planning needs no data.

It is JSON with a line for each file. Nothing in it tells when or where it was written.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.ingest_notes import KEPT_NOTES, KEPT_SHARD, remedy_suffix
from planfeed.formats.readers import FORMATS
from planfeed.formats.shards.shard import bad_records, read_shard
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.atomic import drafting, sync
from planfeed.formats.storage.checked_json import read_checked_json
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location, is_local_file, joined, url_scheme
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.past import FolderPaths, Past, PastInput, with_listing_version
from planfeed.planner.corpus.recorded_settings import AFTER_INGEST, as_json
from planfeed.planner.discovery.listing import inputs_of, with_inputs
from planfeed.planner.discovery.o41_manifest import manifest_file
from planfeed.planner.discovery.paths import local_path, without_secrets
from planfeed.planner.ingest.file_access import stamp_of
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.ingest.preprocess.function import digest_of_imports, file_beside
from planfeed.planner.ingest.record_files import bad_record_error
from planfeed.planner.ingest.versions import with_versions
from planfeed.planner.tokenizer.files import read_tokenizer
from planfeed.planner.tokenizer.load import TokenizerFacts

FORMAT_VERSION = 1
_REMEDY = "Run `planfeed ingest` on the config"
_MOST_SHOWN = 50  # problems of one input
_IMPORTS = "preprocess imports"  # among the digests of named files
# How a lock starts, even one that is damaged: cut short, formatted anew, or with a merge's markers.
_START = re.compile(r'(<<<<<<<.*)?\s*\{\s*("format_version":\s*\d+,\s*"asked"|"asked":\s*\{\s*"digests")')
_START_BYTES = 1024


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    uri: str
    size_bytes: int
    etag: str | None = None


class Pinned(msgspec.Struct, frozen=True, omit_defaults=True):
    """A data file, and its shard."""

    parts: list[Part]
    format: str
    digest: str  # of the parts' bytes
    records: int
    key: str
    content: str
    notes: dict[str, int] = {}


class Asked(msgspec.Struct, frozen=True):
    """What a config said, as far as ingest depends on it."""

    settings: dict[str, Any]  # but for defaults
    digests: dict[str, str]  # of the local files other than data that they name, by key


class LockedInput(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str
    input: int
    asked: Asked
    resolved: dict[str, str | None]  # what ingest filled in, such as a data set's commit
    files: list[Pinned]
    listing_version: int = 1  # of the rules that chose a data set's files


class Lock(msgspec.Struct, frozen=True):
    format_version: int
    asked: Asked
    tokenizer: TokenizerFacts | None
    inputs: list[LockedInput]


class Totals(msgspec.Struct, frozen=True):
    files: int
    records: int
    bad_records: int
    tokens: int


class Ingested(msgspec.Struct, frozen=True):
    lock: str
    sources: dict[str, Totals]
    notes: list[str] = []  # on what was kept of the lock that was there


def check_replaceable(path: Path) -> None:
    """Refuse a place that holds anything but a lock or an empty file."""
    if not os.path.exists(path):
        return
    if path.is_file():
        with explaining("read", path), path.open("rb") as file:
            start = file.read(_START_BYTES)
        if not start or _START.match(start.decode(json.detect_encoding(start), "replace")):
            return
    raise PlanfeedError(
        f"{path} exists and is not a planfeed lock, so it will not be replaced. Move it, or give the lock "
        "another name: it is named after its config."
    )


def past_of_lock(path: Path, config: Config, base: Path) -> tuple[Past, list[str]]:
    """What the lock that is about to be replaced has of the config's inputs, and notes for the user."""
    if not (os.path.exists(path) and path.stat().st_size):
        return {}, []
    try:
        lock = read_checked_json(path, Lock, FORMAT_VERSION, "")
    except PlanfeedError as error:
        return {}, [f"Nothing was kept of the old lock: {str(error).strip()}"]
    asked = {(source, number): _asked_of_input(each, base) for source, number, _, each in inputs_of(config)}
    past = {}
    for place, locked in _followed(lock, asked).items():
        if not _have_imports_changed(locked.asked, asked[place]):  # An older shard's key does not show that.
            named = (file.parts[FORMATS[file.format].named_by] for file in locked.files)
            past[place] = PastInput(
                settings=locked.asked.settings | locked.resolved,
                listing_version=locked.listing_version,
                files=[_located(part.uri, base, config.storage) for part in named],
                records=sum(file.records for file in locked.files),
                shards={file.key: file.content for file in locked.files},
            )
    return past, []


def _followed(lock: Lock, asked: dict[FolderPaths, Asked]) -> dict[FolderPaths, LockedInput]:
    """The locked input that each one continues: one that has its settings, or else the one in its place.

    None is continued twice, so an input that is listed again in a new source starts afresh.
    """
    left = {(each.source, each.input): each for each in lock.inputs}
    followed = {}
    for place, each in asked.items():
        if place in left and _is_same(left[place].asked.settings, each.settings):
            followed[place] = left.pop(place)
    moved = {digest_of(each.asked.settings): place for place, each in left.items()}
    for place, each in asked.items():
        if place not in followed and (old_place := moved.pop(digest_of(each.settings), None)):
            followed[place] = left.pop(old_place)
    return {place: each for place, each in left.items() if place in asked} | followed


def write_lock(
    path: Path,
    asked: Config,
    resolved: Config,
    base: Path,
    ingested_files: Sequence[IngestedFile],
    tokenizer: TokenizerFacts | None,
    notes: Sequence[str],
) -> Ingested:
    of_input, of_source = defaultdict(list), defaultdict(list)
    for each in ingested_files:
        of_input[each.source, each.input].append(each)
        of_source[each.source].append(each.shard)
    inputs = []
    for (source, number, _, before), (*_, after) in zip(inputs_of(asked), inputs_of(resolved), strict=True):
        filled = {key: getattr(after, key) for key in ("format", "split", "revision")}
        filled = {key: value for key, value in filled.items() if value != getattr(before, key)}
        top = _top(before, base)
        files = [_pin(each, base, top) for each in of_input[source, number]]
        version = of_input[source, number][0].listing_version or 1
        inputs.append(LockedInput(source, number, _asked_of_input(before, base), filled, files, version))
    body = as_json(Lock(FORMAT_VERSION, _asked_of_all(asked, base), tokenizer, inputs))
    check_replaceable(path)
    with explaining("write the lock", path), drafting(path.parent) as draft:
        (draft / "lock").write_text(_text(body | {"checksum": digest_of(body)}) + "\n")
        sync(draft / "lock")
        (draft / "lock").replace(path)
    totals = {
        name: Totals(
            len(shards),
            sum(shard.records for shard in shards),
            sum(shard.notes.get("bad_records", 0) for shard in shards),
            sum(shard.tokens for shard in shards),
        )
        for name, shards in of_source.items()
    }
    kept = Counter(
        (each.source, note) for each in ingested_files for note in KEPT_NOTES if note in each.shard.notes
    )
    advice = [
        f"{source}: ingest noted {count:,} {note.replace('_', ' ')}{remedy_suffix(note)}"
        for (source, note), count in kept.items()
    ]
    return Ingested(str(path), totals, [*notes, *advice])


def read_lock(
    path: Path, config: Config, base: Path, store: Store
) -> tuple[Config, list[IngestedFile], TokenizerFacts | None]:
    """What ingest would give: the resolved config, its shards and its tokenizer. One error lists all gaps."""
    if not os.path.lexists(path):
        raise PlanfeedError(f"{path} does not exist. {_REMEDY}, which writes it.")
    lock = read_checked_json(path, Lock, FORMAT_VERSION, f"{_REMEDY}.")
    problems = list(_changes("", lock.asked, _asked_of_all(config, base)))
    all_asked = {
        (source, number): _asked_of_input(each, base) for source, number, _, each in inputs_of(config)
    }
    followed = _followed(lock, all_asked)
    by_settings = {digest_of(each.asked.settings): each for each in lock.inputs}
    inputs, ingested_files, locate = [], [], partial(_located, base=base, storage=config.storage)
    for source, number, place, settings in inputs_of(config):
        asked, locked = all_asked[source, number], followed.get((source, number))
        if not (locked and _is_same(locked.asked.settings, asked.settings)):  # It may be listed twice.
            locked = by_settings.get(digest_of(asked.settings), locked)
        if locked is None:
            names = ", ".join(map(without_secrets, _places(settings)[:_MOST_SHOWN]))
            problems.append(f"{place}: this input ({names}) is not in the lock.")
            continue
        found = in_parallel(partial(_member, source, number, settings, locate, store), locked.files)
        own = [*_changes(f"{place}.", locked.asked, asked)]
        own += [f"{place}: {each}" for each in found if isinstance(each, str)]
        problems += own[:_MOST_SHOWN]
        if len(own) > _MOST_SHOWN:
            problems.append(f"{place}: and {len(own) - _MOST_SHOWN:,} more.")
        ingested_files += [_with_age(each, locked, asked) for each in found if isinstance(each, IngestedFile)]
        inputs.append(replace(settings, **locked.resolved))
    if problems:
        raise PlanfeedError(
            f"{path} and the store {store.root} do not hold what the config needs. {_REMEDY}. Missing or out "
            "of date:" + "".join(f"\n  {problem}" for problem in problems)
        )
    return with_inputs(config, inputs), ingested_files, lock.tokenizer


def _with_age(member: IngestedFile, locked: LockedInput, asked: Asked) -> IngestedFile:
    """With notes on what this planfeed might make otherwise than the one that wrote the lock."""
    shard = member.shard
    is_current = with_versions(shard.recipe, in_place=shard.payload.in_place) == shard.recipe
    if not is_current or (_IMPORTS in asked.digests and _IMPORTS not in locked.asked.digests):
        member = member.with_notes({KEPT_SHARD: 1})
    return with_listing_version(member, locked.listing_version) if "dataset" in asked.settings else member


def _member(
    source: str, number: int, settings: Input, locate: Callable[[str], Location], store: Store, file: Pinned
) -> IngestedFile | str:
    """A file's shard, or what is wrong with it."""
    parts = [locate(part.uri) for part in file.parts]
    path, folder = parts[FORMATS[file.format].named_by], store.folder(file.key)
    try:
        shard = read_shard(folder, needs_payload=False)
        if shard.content != file.content:
            return f"{folder} holds other content than was locked for {path}."
        if absent := [name for name in shard.digests if not (folder / name).is_file()]:
            return f"the shard of {path} lacks {' and '.join(absent)}. Delete {folder}."
        bad = next(bad_records(folder, shard), None) if settings.on_error == "fail" else None
    except PlanfeedError as error:
        if isinstance(error.__cause__ or error, FileNotFoundError):
            return f"the shard of {path} is missing: {folder}"
        if isinstance(folder, Remote) and not isinstance(error, CorruptError):
            raise  # A refused login or a lost network is the same for all.
        return str(error)
    if bad:
        return str(bad_record_error(path, bad))
    return IngestedFile(source, number, path, parts, file.key, folder, replace(shard, notes=file.notes))


def _pin(member: IngestedFile, base: Path, top: Path | None) -> Pinned:
    parts = []
    for part in member.parts:
        _, size, version = stamp_of(part)
        parts.append(
            Part(_written(part, base, top), size, version.strip('"') if isinstance(version, str) else None)
        )
    shard = member.shard
    return Pinned(
        parts, shard.recipe["format"], shard.origin, shard.records, member.key, shard.content, shard.notes
    )


def _places(settings: Input) -> list[str]:
    return [entry.uri for entry in settings.files] or [settings.manifest or settings.dataset or ""]


def _top(settings: Input, base: Path) -> Path | None:
    """The highest folder that an input's relative paths reach. What lies under it moves with the config."""
    relative = [uri for uri in _places(settings) if not (url_scheme(uri) or uri.startswith(("/", "~")))]
    climbs = [os.path.normpath(uri).split("/").count("..") for uri in relative]
    return local_path("../" * max(climbs) or ".", base) if climbs else None


def _written(path: Location, base: Path, top: Path | None) -> str:
    if not isinstance(path, Path):
        return str(path)
    if top and path.is_relative_to(base):
        return str(path.relative_to(base))
    return os.path.relpath(path, base.resolve()) if top and path.is_relative_to(top) else str(path)


def _located(uri: str, base: Path, storage: Storage) -> Location:
    return joined(base.resolve() if uri.startswith("../") else base, uri, storage)


def _asked_of_all(config: Config, base: Path) -> Asked:
    settings = {"tokenizer": config.tokenizer, "tokenizer_revision": config.tokenizer_revision}
    digests = {}
    path = None if config.tokenizer == "bytes" else _local(config.tokenizer, base)
    if path and (files := read_tokenizer(str(path), base, config.storage, None)):
        digests["tokenizer"] = files.digest
    return Asked({key: without_secrets(value) for key, value in settings.items() if value}, digests)


def _asked_of_input(settings: Input, base: Path) -> Asked:
    given, defaults = as_json(settings), as_json(Input())
    given["files"] = [
        {key: value for key, value in entry.items() if value is not None}
        | {"uri": without_secrets(entry["uri"])}
        for entry in given["files"]
    ]
    for key in "manifest", "dataset", "chat_template":
        given[key] = given[key] and without_secrets(given[key])
    for key in *AFTER_INGEST, "on_error":
        del given[key]
    changed = {key: value for key, value in given.items() if not _is_same(value, defaults[key])}
    return Asked(changed, _digests_of_named_files(settings, base))


def _digests_of_named_files(settings: Input, base: Path) -> dict[str, str]:
    named: dict[str, Location | None] = {"chat_template": _local(settings.chat_template, base)}
    if manifest := _local(settings.manifest, base):
        named["manifest"] = manifest_file(manifest)
    if module := (settings.preprocess or "").rpartition(":")[0]:
        named["preprocess"] = file_beside(module, base)
    digests = {key: file_digest(path) for key, path in named.items() if is_local_file(path)}
    if module and (imports := digest_of_imports(module, base)):
        digests[_IMPORTS] = imports
    return digests


def _local(uri: str | None, base: Path) -> Path | None:
    """What a setting names, if it is on this machine's disk."""
    path = local_path(uri, base) if uri and url_scheme(uri) in (None, "file") else None
    return path if path and os.path.exists(path) else None


def _changes(place: str, was: Asked, now: Asked) -> Iterator[str]:
    for key in was.settings | now.settings:
        before, after = was.settings.get(key), now.settings.get(key)
        if _is_same(before, after):
            if key in was.digests and key in now.digests and was.digests[key] != now.digests[key]:
                yield f"{place}{key}: {after} has changed since it was locked."
        elif key == "files":
            yield from (f"{place}files: {change}" for change in _file_changes(before or [], after or []))
        else:
            yield f"{place}{key}: it is {_shown(after)}, and was {_shown(before)} in the lock."
    if _have_imports_changed(was, now):
        yield f"{place}preprocess: a module that it imports has changed since it was locked."


def _have_imports_changed(was: Asked, now: Asked) -> bool:
    before, after = was.digests.get(_IMPORTS), now.digests.get(_IMPORTS)
    return bool(before and after and before != after)


def _file_changes(was: list[dict[str, Any]], now: list[dict[str, Any]]) -> list[str]:
    before, after = ({entry["uri"]: entry for entry in each} for each in (was, now))
    changes = [f"{uri} is not in the lock." for uri in after if uri not in before]
    changes += [f"{uri} is in the lock, and no longer in the config." for uri in before if uri not in after]
    changes += [
        f"{_shown(entry)} was {_shown(before[uri])} in the lock."
        for uri, entry in after.items()
        if before.get(uri, entry) != entry
    ]
    return changes or ["they are listed in another order than in the lock."]


def _is_same(a: Any, b: Any) -> bool:
    return digest_of(a) == digest_of(b)  # In Python, `eos: 0` would equal `eos: false`.


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value)[:200]


def _text(value: Any, indent: str = "", key: str = "") -> str:
    """JSON in which each of the `files` has one line."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        lines = [f"{json.dumps(name)}: {_text(item, inner, name)}" for name, item in value.items()]
    elif isinstance(value, list) and value and key in ("inputs", "files"):
        lines = [json.dumps(item) if key == "files" else _text(item, inner) for item in value]
    else:
        return json.dumps(value)
    ends = "{}" if isinstance(value, dict) else "[]"
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"
