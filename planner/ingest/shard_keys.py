"""Which shard a file gets: the one under today's key, or an older one that a run in flight keeps.

A key is a digest of the file's content, its recipe, and the versions of the code that follows the recipe.
When ingest is corrected, a version rises and the key changes. An old plan or lock lists the keys that each
input had. A file and its settings are unchanged exactly if today's key, computed with some older versions,
is in that list, and then the file keeps that shard.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.shard import FORMAT_VERSION, Shard, ShardWriter, read_shard
from planfeed.formats.shards.store import Store, shard_name
from planfeed.planner.ingest.job import FileJob, ShardSpec
from planfeed.planner.ingest.recipe import Recipe, make_recipe
from planfeed.planner.ingest.versions import SECOND_TRY, with_versions


class StoredShard(NamedTuple):
    key: str
    shard: Shard
    is_kept: bool = False  # whether older code made it


@dataclass(frozen=True)
class EarlierShards:
    """The shards that one input had in an old plan or lock."""

    store: Store
    contents: Mapping[str, str]  # each shard's content digest, by its key

    def find_key(self, origin: str, recipes: Iterable[Mapping[str, Any]]) -> str | None:
        """The key of the first of `recipes` that the input had a shard of, for the file `origin`."""
        keys = (_shard_key(origin, recipe) for recipe in recipes)
        return next((key for key in keys if key in self.contents), None)

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """The columns that were read of each file, by its origin. This reads every shard's description."""
        found = {}
        for key in self.contents:
            with suppress(PlanfeedError):  # The shard may be gone from the store.
                shard = read_shard(self.store.folder(key), needs_payload=False)
                found[shard.origin] = list(msgspec.convert(shard.recipe, Recipe).columns)
        return found


def find_or_make_shard(job: FileJob, spec: ShardSpec, earlier: EarlierShards) -> StoredShard:
    """A file's older shard if it has one to keep, or else today's, which is made if the store lacks it."""
    recipe = with_versions(msgspec.to_builtins(spec.recipe), in_place=spec.in_place is not None)
    older_key = _older_key(job, spec.origin, recipe, earlier)
    if older_key and _use(job.store, older_key):
        return StoredShard(older_key, read_shard(job.store.folder(older_key)), is_kept=True)
    stored = _current_shard(job, spec, recipe)
    if _has_only_bad_records(stored.shard):
        stored = _current_shard(job, spec, recipe | SECOND_TRY)
    if older_key and stored.shard.content != earlier.contents[older_key]:
        raise PlanfeedError(
            f"{job.store.folder(older_key)}, the shard that {job.file.path} had, is missing, and this "
            "planfeed makes other tokens of that file. To go on with a run, put the folder back, or make it "
            "again with the planfeed that planned the run. For a new run, delete any lock and plan without "
            "--keep."
        )
    return stored


def _use(store: Store, key: str) -> bool:
    """Whether the store has a shard. From here on it is safe from `gc`, as is one that is made now."""
    store.use([shard_name(key)])
    return store.has(key)


def _shard_key(origin: str, recipe: Mapping[str, Any]) -> str:
    return digest_of(FORMAT_VERSION, origin, recipe)


def _has_only_bad_records(shard: Shard) -> bool:
    return shard.notes.get("bad_records") == shard.records > 0


def _current_shard(job: FileJob, spec: ShardSpec, recipe: dict[str, Any]) -> StoredShard:
    key = _shard_key(spec.origin, recipe)
    if not _use(job.store, key):
        job.access.begin()
        with job.store.making(key) as draft:
            writer = ShardWriter(draft, masked=spec.recipe.masked, width=spec.recipe.width)
            page_hashes = spec.fill(writer)
            job.access.check_unchanged()
            writer.finish(spec.origin, recipe, spec.recipe.meaning, spec.in_place, page_hashes)
    return StoredShard(key, read_shard(job.store.folder(key)))


def _older_key(job: FileJob, origin: str, recipe: dict[str, Any], earlier: EarlierShards) -> str | None:
    """The key of the shard that older code made of this file and its settings, if the input had one."""
    if not earlier.contents:
        return None
    if not earlier.find_key(origin, [recipe | SECOND_TRY, recipe]):
        older = _at_every_version(recipe, job)
        if key := earlier.find_key(origin, (old | retry for old in older for retry in (SECOND_TRY, {}))):
            return key

    # Older code may have read no record of the file. It then found no columns, and used another recipe.
    try:
        without_columns = with_versions(msgspec.to_builtins(make_recipe(job.file, None, job.resources)))
    except PlanfeedError:
        return None
    key = earlier.find_key(origin, _at_every_version(without_columns, job))
    if key and _use(job.store, key) and _has_only_bad_records(read_shard(job.store.folder(key))):
        return key
    return None


def _at_every_version(recipe: Mapping[str, Any], job: FileJob) -> Iterator[dict[str, Any]]:
    """A recipe as any release may have recorded it, with each combination of versions up to today's."""
    latest = recipe.get("versions", {})
    today = {key: value for key, value in recipe.items() if key != "versions"}
    unversioned = [today, _as_first_released(today, job)]
    for numbers in itertools.product(*(range(1, version + 1) for version in latest.values())):
        versions = {name: number for name, number in zip(latest, numbers, strict=True) if number > 1}
        for plain in unversioned:
            yield plain | {"versions": versions} if versions else plain


def _as_first_released(recipe: Mapping[str, Any], job: FileJob) -> dict[str, Any]:
    """A recipe as version 0.1.0 recorded it, which saw less of `preprocess` and of a tokenizer's settings."""
    settings = job.file.settings
    old = {key: value for key, value in recipe.items() if key != "added_tokens"}
    if preprocess := job.resources.preprocess(settings):
        old["preprocess"] = preprocess.digest_without_imports
    if tokenizer := job.resources.tokenizer:
        if settings.bos is True and not tokenizer.bos and "before" in old:
            old["before"] = [tokenizer.released.named_bos]
        if settings.eos is None or settings.eos is True:
            ends = {"after": [tokenizer.released.eos], "eos": tokenizer.released.eos}
            old |= {key: value for key, value in ends.items() if key in old}
    return old
