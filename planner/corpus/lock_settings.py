"""What a lock records of a config's settings, and how a later config differs from that record."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location, is_local_file, url_scheme
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import Config, InputKey
from planfeed.planner.corpus.recorded_settings import NOT_IN_SHARDS, as_json
from planfeed.planner.corpus.setting_changes import changed_settings, shown
from planfeed.planner.discovery.listing import inputs_of
from planfeed.planner.discovery.o41_manifest import manifest_file
from planfeed.planner.discovery.paths import local_path, without_secrets
from planfeed.planner.ingest.preprocess.function import digest_of_imports, file_beside
from planfeed.planner.tokenizer.files import read_tokenizer

_IMPORTS = "preprocess imports"  # the key in `Asked.digests` for the local modules that `preprocess` imports


class Asked(msgspec.Struct, frozen=True):
    """What a config asked for, as far as ingest depends on it."""

    settings: dict[str, Any]  # without those that have their default
    digests: dict[str, str]  # of the local files that settings name, such as a chat template, by setting


def asked_of_config(config: Config, base: Path) -> Asked:
    """The top-level settings."""
    settings = {"tokenizer": config.tokenizer, "tokenizer_revision": config.tokenizer_revision}
    digests = {}
    path = None if config.tokenizer == "bytes" else _existing_path(config.tokenizer, base)
    with _unless_forbidden():
        if path and (files := read_tokenizer(str(path), base, config.storage, None)):
            digests["tokenizer"] = files.digest
    return Asked({key: without_secrets(value) for key, value in settings.items() if value}, digests)


@contextmanager
def _unless_forbidden() -> Iterator[None]:
    """Pass over a file that may not be read, like one that is absent: a lock must work without it."""
    try:
        yield
    except (PlanfeedError, PermissionError) as error:
        if not isinstance(error.__cause__ or error, PermissionError):
            raise


def asked_of_inputs(config: Config, base: Path) -> dict[InputKey, Asked]:
    return {
        (source, number): _asked_of_input(settings, base) for source, number, _, settings in inputs_of(config)
    }


def _asked_of_input(settings: Input, base: Path) -> Asked:
    given = as_json(settings)
    given["files"] = [
        {key: value for key, value in entry.items() if value is not None}
        | {"uri": without_secrets(entry["uri"])}
        for entry in given["files"]
    ]
    for key in "manifest", "dataset", "chat_template":
        given[key] = given[key] and without_secrets(given[key])
    given["attributes"] = settings.attributes and list(map(without_secrets, settings.attributes))
    changes = changed_settings(as_json(Input()), given, ignored=NOT_IN_SHARDS)
    return Asked({key: value for key, _, value in changes}, _digests_of_named_files(settings, base))


def _digests_of_named_files(settings: Input, base: Path) -> dict[str, str]:
    named: dict[str, Location | None] = {"chat_template": _existing_path(settings.chat_template, base)}
    if manifest := _existing_path(settings.manifest, base):
        named["manifest"] = manifest_file(manifest)
    if module := (settings.preprocess or "").rpartition(":")[0]:
        named["preprocess"] = file_beside(module, base)
    digests = {key: file_digest(path) for key, path in named.items() if is_local_file(path)}
    if module and (imports := digest_of_imports(module, base)):
        digests[_IMPORTS] = imports
    return digests


def _existing_path(uri: str | None, base: Path) -> Path | None:
    """The file or folder that a setting names, if it is on this machine's disk."""
    path = local_path(uri, base) if uri and url_scheme(uri) in (None, "file") else None
    return path if path and os.path.exists(path) else None


def uris_of(settings: Input) -> list[str]:
    """Where the config says that an input's data is."""
    return [entry.uri for entry in settings.files] or [settings.manifest or settings.dataset or ""]


def describe_changes(prefix: str, locked: Asked, asked: Asked) -> Iterator[str]:
    """A message for each setting, or file named by one, that differs. `prefix` starts the key's path."""
    changes = {key: (old, new) for key, old, new in changed_settings(locked.settings, asked.settings)}
    for key, value in (locked.settings | asked.settings).items():
        if key not in changes:
            if _has_file_changed(locked, asked, key):
                yield f"{prefix}{key}: {value} has changed since it was locked."
            continue
        old, new = changes[key]
        if key == "files":
            yield from (f"{prefix}files: {change}" for change in _file_changes(old or [], new or []))
        else:
            yield f"{prefix}{key}: it is {_shown(new)}, and was {_shown(old)} in the lock."
    if have_imports_changed(locked, asked):
        yield f"{prefix}preprocess: a module that it imports has changed since it was locked."


def have_imports_changed(locked: Asked, asked: Asked) -> bool:
    return _has_file_changed(locked, asked, _IMPORTS)


def lacks_imports(locked: Asked, asked: Asked) -> bool:
    """Whether `preprocess` imports local modules, and the lock does not record them."""
    return _IMPORTS in asked.digests and _IMPORTS not in locked.digests


def _has_file_changed(locked: Asked, asked: Asked, key: str) -> bool:
    """A file that is absent on either side counts as unchanged: a lock must work without the files."""
    return key in locked.digests and key in asked.digests and locked.digests[key] != asked.digests[key]


def _file_changes(was: list[dict[str, Any]], now: list[dict[str, Any]]) -> list[str]:
    before = {entry["uri"]: entry for entry in was}
    after = {entry["uri"]: entry for entry in now}
    changes = [f"{uri} is not in the lock." for uri in after if uri not in before]
    changes += [f"{uri} is in the lock, and no longer in the config." for uri in before if uri not in after]
    changes += [
        f"{_shown(entry)} was {_shown(before[uri])} in the lock."
        for uri, entry in after.items()
        if before.get(uri, entry) != entry
    ]
    return changes or ["they are listed in another order than in the lock."]


def _shown(value: Any) -> str:
    return "unset" if value is None else shown(value)
