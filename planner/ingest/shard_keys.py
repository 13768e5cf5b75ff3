"""The shards that inputs had in an old plan or lock, which their files keep when ingest is corrected.

A key is made of a file's content, its recipe and some versions. So a file and its settings are unchanged
exactly if today's key, with older versions in it, is one that the input had.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.shard import FORMAT_VERSION, Shard, read_shard
from planfeed.formats.shards.store import Store
from planfeed.planner.ingest.preprocess.function import Preprocess
from planfeed.planner.ingest.recipe import Recipe
from planfeed.planner.ingest.versions import SECOND_TRY


def shard_key(origin: str, recipe: Mapping[str, Any]) -> str:
    return digest_of(FORMAT_VERSION, origin, recipe)


def is_unread(shard: Shard) -> bool:
    return shard.notes.get("bad_records") == shard.records > 0


@dataclass(frozen=True)
class EarlierShards:
    """Those of one input."""

    store: Store
    contents: Mapping[str, str]  # by key

    def older_key(self, origin: str, recipe: dict[str, Any], preprocess: Preprocess | None) -> str | None:
        """The key of this file's shard, if the input had one and older code made it."""
        if self._first_of(origin, [recipe | SECOND_TRY, recipe]):
            return None
        older = _at_any_version(recipe, preprocess)
        return self._first_of(origin, (each | tried for each in older for tried in (SECOND_TRY, {})))

    def unread_key(self, origin: str, recipe: dict[str, Any], preprocess: Preprocess | None) -> str | None:
        """Likewise, if that shard has no good record and had no second try."""
        key = self._first_of(origin, _at_any_version(recipe, preprocess))
        return key if key and self.store.has(key) and is_unread(read_shard(self.store.folder(key))) else None

    def _first_of(self, origin: str, recipes: Iterable[Mapping[str, Any]]) -> str | None:
        return next((key for each in recipes if (key := shard_key(origin, each)) in self.contents), None)

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """The columns that were read of each file, by its origin. This reads every shard's description."""
        found = {}
        for key in self.contents:
            with suppress(PlanfeedError):  # The store may have lost it.
                shard = read_shard(self.store.folder(key), needs_payload=False)
                found[shard.origin] = list(msgspec.convert(shard.recipe, Recipe).columns)
        return found


def _at_any_version(recipe: Mapping[str, Any], preprocess: Preprocess | None) -> Iterator[dict[str, Any]]:
    latest = recipe.get("versions", {})
    plain = {key: value for key, value in recipe.items() if key != "versions"}
    recipes = [plain, plain | {"preprocess": preprocess.digest_without_imports}] if preprocess else [plain]
    for numbers in itertools.product(*(range(1, version + 1) for version in latest.values())):
        versions = {name: number for name, number in zip(latest, numbers, strict=True) if number > 1}
        yield from (each | {"versions": versions} if versions else each for each in recipes)
