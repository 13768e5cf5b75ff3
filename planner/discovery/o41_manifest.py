"""Reading an o41 manifest, which lists the files of each split and of the split's curriculum stages."""

import json
from pathlib import Path

import msgspec

from planfeed.formats.errors import PlanfeedError, choices, explaining
from planfeed.formats.readers import FORMATS, format_named
from planfeed.formats.storage.locations import Location, location
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.inputs import FileEntry, Input
from planfeed.planner.config.schema import Name, Number
from planfeed.planner.discovery.paths import without_secrets


class _Shard(msgspec.Struct, frozen=True):
    uri: Name
    records: Number
    size_bytes: Number
    etag: str | None = None


class _Selection(msgspec.Struct):
    shards: list[_Shard]
    records: Number | None = None


class _Split(_Selection):
    curriculum: dict[str, _Selection] = {}


class _Manifest(msgspec.Struct):
    version: int
    data_format: str
    splits: dict[str, _Split]


def resolve_manifest(settings: Input, base: Path, storage: Storage, key_path: str) -> Input:
    """The input with the `files`, `format` and `split` that its o41 manifest gives."""
    assert settings.manifest
    path = manifest_file(location(settings.manifest, base, storage))
    manifest = _read(path)
    name = settings.split or "train"
    if not (format_name := format_named(manifest.data_format)):
        raise PlanfeedError(f"{path}: its data_format is unknown. {choices(manifest.data_format, FORMATS)}")
    if settings.format not in (None, format_name):
        raise PlanfeedError(
            f"{key_path}.format: it is {settings.format}, and {path} says {format_name}. Leave it out."
        )
    if name not in manifest.splits:
        raise PlanfeedError(
            f"{key_path}.split: {path} has no split {name!r}. {choices(name, manifest.splits)}"
        )

    split = manifest.splits[name]
    for stage in settings.curriculum_stages:
        if stage not in split.curriculum:
            raise PlanfeedError(
                f"{key_path}.curriculum_stages: split {name!r} of {path} has no stage {stage!r}. "
                + choices(stage, split.curriculum)
            )
    selected = {f"stage {stage!r}": split.curriculum[stage] for stage in settings.curriculum_stages}
    shards: list[_Shard] = []
    for what, selection in (selected or {f"split {name!r}": split}).items():
        total = sum(shard.records for shard in selection.shards)
        if selection.records not in (None, total) or not selection.shards:
            raise PlanfeedError(
                f"{path}: {what} is declared with {selection.records or 0:,} records, and lists "
                f"{len(selection.shards):,} shards with {total:,}. Write the manifest again."
            )
        earlier = set(shards)  # Stages may overlap.
        shards += [shard for shard in selection.shards if shard not in earlier]
    files = [
        FileEntry(
            uri=_located(shard.uri, path, storage),
            rows=shard.records,
            size_bytes=shard.size_bytes,
            etag=shard.etag,
        )
        for shard in shards
    ]
    return msgspec.structs.replace(settings, files=files, format=format_name, split=name)


def manifest_file(path: Location) -> Location:
    """`manifest` may name the file, or the folder that holds it."""
    return path / "data-manifest-v1.json" if not path.is_file() and path.is_dir() else path


def _read(path: Location) -> _Manifest:
    with explaining("read", path):
        text = path.read_bytes()
    try:
        manifest = msgspec.convert(json.loads(text), _Manifest)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise PlanfeedError(
            f"{path} is not a manifest: {error}. Mend it, or list the data in `files`."
        ) from error
    if manifest.version != 1:
        raise PlanfeedError(
            f"{path} has version {manifest.version}, and planfeed reads manifests of version 1."
        )
    return manifest


def _located(uri: str, manifest: Location, storage: Storage) -> str:
    try:
        return str(location(uri, manifest.parent, storage))
    except PlanfeedError as error:
        raise PlanfeedError(f"{manifest} lists {without_secrets(uri)}: {error}") from error
