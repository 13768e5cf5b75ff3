"""The format of a lock, which records each input's files and their shards so that planning needs no data.

It is checked JSON with a line for each data file. Nothing in it tells when or where it was written.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.storage.atomic import drafting, sync
from planfeed.formats.storage.checked_json import read_checked_json
from planfeed.formats.storage.locations import Location, joined, url_scheme
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import InputKey
from planfeed.planner.corpus.lock_settings import (
    Asked,
    uris_of,
)
from planfeed.planner.corpus.recorded_settings import as_json
from planfeed.planner.corpus.setting_changes import is_same_setting
from planfeed.planner.discovery.paths import local_path
from planfeed.planner.tokenizer.load import TokenizerFacts

FORMAT_VERSION = 1
# How a lock starts, even one that is damaged: cut short, formatted anew, or with a merge's markers.
_START = re.compile(r'(<<<<<<<.*)?\s*\{\s*("format_version":\s*\d+,\s*"asked"|"asked":\s*\{\s*"digests")')
_START_BYTES = 1024


class LockedPart(msgspec.Struct, frozen=True, omit_defaults=True):
    uri: str  # from `uri_in_lock`
    size_bytes: int
    etag: str | None = None


class LockedColumn(msgspec.Struct, frozen=True, omit_defaults=True):
    """A column that was looked for in a file. If the file lacks it, the stored column says so."""

    key: str
    digest: str
    attribute_file: str | None = None  # if the column is from one


class LockedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """A data file, and its shard."""

    parts: list[LockedPart]
    format: str
    digest: str  # of the parts' bytes
    records: int
    key: str
    content: str
    notes: dict[str, int] = {}
    columns: dict[str, LockedColumn] = {}


class LockedInput(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str
    input: int
    asked: Asked
    resolved: dict[str, str | None]  # what ingest filled in, such as a data set's commit
    files: list[LockedFile]
    listing_version: int = 1  # of the rules that chose a data set's files


class Lock(msgspec.Struct, frozen=True):
    format_version: int
    asked: Asked
    tokenizer: TokenizerFacts | None
    inputs: list[LockedInput]


def load_lock(path: Location, remedy: str) -> Lock:
    """Read a lock. `remedy` ends the message if it is damaged."""
    return read_checked_json(path, Lock, FORMAT_VERSION, remedy)


def save_lock(path: Path, lock: Lock) -> None:
    body = as_json(lock)
    check_replaceable(path)
    with explaining("write the lock", path), drafting(path.parent) as draft:
        (draft / "lock").write_text(_text(body | {"checksum": digest_of(body)}) + "\n")
        sync(draft / "lock")
        (draft / "lock").replace(path)


def check_replaceable(path: Path) -> None:
    """Refuse a path that holds anything but a lock or an empty file."""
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


def match_inputs(lock: Lock, asked: Mapping[InputKey, Asked]) -> dict[InputKey, LockedInput]:
    """The locked input that each of a config's inputs continues.

    The best match has the same key and settings, the next only the same settings, and the last only the same
    key. No locked input is matched twice, so an input that is listed again in a new source starts afresh.
    """
    unmatched = {(locked.source, locked.input): locked for locked in lock.inputs}
    matched = {}
    for key, wanted in asked.items():
        if key in unmatched and is_same_setting(unmatched[key].asked.settings, wanted.settings):
            matched[key] = unmatched.pop(key)
    key_by_settings = {digest_of(locked.asked.settings): key for key, locked in unmatched.items()}
    for key, wanted in asked.items():
        if key not in matched and (old_key := key_by_settings.pop(digest_of(wanted.settings), None)):
            matched[key] = unmatched.pop(old_key)
    return {key: locked for key, locked in unmatched.items() if key in asked} | matched


def top_folder(settings: Input, base: Path) -> Path | None:
    """The highest folder that an input's relative paths reach. What lies under it moves with the config."""
    relative = [uri for uri in uris_of(settings) if not (url_scheme(uri) or uri.startswith(("/", "~")))]
    climbs = [os.path.normpath(uri).split("/").count("..") for uri in relative]
    return local_path("../" * max(climbs) or ".", base) if climbs else None


def uri_in_lock(path: Location, base: Path, top: Path | None) -> str:
    """A file's path from the config's folder if it lies under `top`, or else its absolute path or URL."""
    if not isinstance(path, Path):
        return str(path)
    if top and path.is_relative_to(base):
        return str(path.relative_to(base))
    return os.path.relpath(path, base.resolve()) if top and path.is_relative_to(top) else str(path)


def location_in_lock(uri: str, base: Path, storage: Storage) -> Location:
    """The inverse of `uri_in_lock`."""
    return joined(base.resolve() if uri.startswith("../") else base, uri, storage)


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
