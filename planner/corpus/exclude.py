"""The files and records that stages exclude: from the config's entries to arrays, and looking them up."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, choices
from planfeed.formats.plan.exclusions import (
    RECORD,
    SHARD,
    STAGE,
    WHOLE_FILE,
    RecordedEntry,
    exclusions_of,
    joined_exclusions,
)
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.locations import Location, location, relative
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.run import Config, Stage
from planfeed.planner.discovery.paths import KnownFiles, without_secrets
from planfeed.planner.ingest.ingested_file import IngestedFile, data_folder_of
from planfeed.planner.selection.exclusion_matches import Matcher

_HASHED_AT_ONCE = 1 << 14  # records
_RECORD_BITS = 33  # of a key: room for any record's number, and for WHOLE_FILE


def list_exclusions(
    config: Config, base: Path, store: Store, shards: Sequence[IngestedFile]
) -> tuple[Array, list[list[RecordedEntry]]]:
    """What the config's stages leave out, as `formats/plan/exclusions.py` describes it, and their entries."""
    files = _NamedFiles(shards, base, config.storage)
    matcher = Matcher(config, base, store, shards)
    parts = []
    recorded: list[list[RecordedEntry]] = [[] for _ in config.stages]
    for stage_number, stage in enumerate(config.stages):
        for shard, records in _records_of_named_files(stage, stage_number, files, shards).items():
            parts.append(exclusions_of(stage_number, shard, np.array(records)))
        for number, entry in enumerate(stage.exclude):
            if not entry.file:
                matches, described = matcher.match(entry, number, f"stages[{stage_number}].exclude[{number}]")
                parts += [exclusions_of(stage_number, *match, number) for match in matches]
                recorded[stage_number].append(described)
    return joined_exclusions(parts), recorded


def _records_of_named_files(
    stage: Stage, stage_number: int, files: "_NamedFiles", shards: Sequence[IngestedFile]
) -> dict[int, list[int]]:
    """The records that one stage's entries with a `file` name, by the number of their shard."""
    found: dict[int, list[int]] = defaultdict(list)
    for entry_number, entry in enumerate(stage.exclude):
        if not entry.file:
            continue
        key_path = f"stages[{stage_number}].exclude[{entry_number}]"
        records = entry.records or [WHOLE_FILE]
        for shard in files.shards_of(entry.file, key_path):
            count = shards[shard].shard.records
            if max(records) >= count:
                raise PlanfeedError(
                    f"{key_path}: {shards[shard].path} has no record {max(records)}. "
                    f"It has {count:,}, numbered from 0."
                )
            found[shard] += records
    return found


class _NamedFiles:
    """Finds the shards of the file that an entry of `exclude` names."""

    def __init__(self, shards: Sequence[IngestedFile], base: Path, storage: Storage) -> None:
        self._shards = shards
        self._base = base
        self._storage = storage
        self._found: dict[str, list[int]] = {}  # A file may be named once for each of its records.

    def shards_of(self, name: str, key_path: str) -> list[int]:
        if name not in self._found:
            self._found[name] = self._known.owners(self._from_config(name)) or self._as_printed(
                name, key_path
            )
        return self._found[name]

    def _from_config(self, name: str) -> Location:
        return location(name, self._base, self._storage)

    def _as_printed(self, name: str, key_path: str) -> list[int]:
        """The shards of a path that an audit printed, which starts at its plan's data folder.

        That folder moves up when a config gains data, so the end of a path is enough if only one file has it.
        """
        same_name = self._by_file_name.get(posixpath.basename(name), {})
        if name in same_name:
            return same_name[name]
        fitting = [
            path
            for path, numbers in same_name.items()
            if str(self._shards[numbers[0]].path).endswith(f"/{name}")
        ]
        if not fitting or self._from_config(name).is_file():  # Then the user meant a file that is unused.
            raise PlanfeedError(
                f"{key_path}: no source reads {without_secrets(name)}: no file matches it. Give its path "
                f"from {self._base}, or as `planfeed show` prints it."
            )
        if len(fitting) > 1:
            raise PlanfeedError(f"{key_path}: {name} could be several files. {choices(name, fitting)}")
        return same_name[fitting[0]]

    @cached_property
    def _known(self) -> KnownFiles:
        return KnownFiles([each.parts for each in self._shards])

    @cached_property
    def _by_file_name(self) -> dict[str, dict[str, list[int]]]:
        """The shards, by the name of their file and then by its path from the data folder."""
        folder = data_folder_of(self._shards)
        found: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for number, each in enumerate(self._shards):
            found[each.path.name].setdefault(relative(each.path, folder), []).append(number)
        return found


def describe_exclusions(
    exclusions: Array, stages: int, shards: Sequence[IngestedFile]
) -> Iterator[str | None]:
    """For each stage, the counts and a digest of the exclusions that it adds, as plan.json records them."""
    contents, content_numbers = np.unique([each.shard.content for each in shards], return_inverse=True)
    for group in _groups(exclusions, exclusions[:, STAGE], stages):
        if not len(group):
            yield None
            continue
        numbers = content_numbers[group[:, SHARD]]
        records = group[:, RECORD]
        order = np.lexsort((records, numbers))
        digest = _digest_of_pairs(contents, numbers[order], records[order])
        files = int((records == WHOLE_FILE).sum())
        yield f"{files} files and {len(group) - files} records ({digest[:8]})"


def _digest_of_pairs(contents: Array, numbers: Array, records: Array) -> str:
    """What `digest_of` gives for the list of all `(contents[number], record)`, without making that list."""
    state = xxhash.xxh3_128(b"[[")
    for at in range(0, len(records), _HASHED_AT_ONCE):
        some = slice(at, at + _HASHED_AT_ONCE)
        pairs = zip(contents[numbers[some]].tolist(), records[some].tolist(), strict=True)
        text = ",".join(f'["{content}",{record}]' for content, record in pairs)
        state.update((f",{text}" if at else text).encode())
    state.update(b"]]")
    return state.hexdigest()


@dataclass(frozen=True)
class Excluded:
    """What is left out of one source in one stage. All its stages share the two arrays."""

    keys: Array  # from `_keys`, sorted: each file and record that any stage excludes
    first_stages: Array  # the first stage that excludes each of them
    stage: int = 0
    count: int = 0  # of the keys that this stage or an earlier one excludes

    def covers(self, slices: Array) -> Array:
        """For each slice, whether its record or its whole file is excluded."""
        if not self.count:
            return np.zeros(len(slices), bool)
        shards = slices["shard"].astype(np.int64)
        return np.asarray(self._has(_keys(shards, WHOLE_FILE)) | self._has(_keys(shards, slices["record"])))

    def __len__(self) -> int:
        return self.count

    def _has(self, keys: Array) -> Array:
        at = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.asarray((self.keys[at] == keys) & (self.first_stages[at] <= self.stage))


def excluded_by_source(config: Config, exclusions: Array, source_of_shard: Array) -> list[Iterator[Excluded]]:
    """For each of the config's sources, what is left out of it in one stage after another."""
    sources = source_of_shard[exclusions[:, SHARD]]
    return [
        _by_stage(group, len(config.stages)) for group in _groups(exclusions, sources, len(config.sources))
    ]


def _by_stage(exclusions: Array, stages: int) -> Iterator[Excluded]:
    keys, firsts = np.unique(_keys(exclusions[:, SHARD], exclusions[:, RECORD]), return_index=True)
    first_stages = exclusions[firsts, STAGE]
    counts = np.bincount(first_stages, minlength=stages).cumsum()
    return (Excluded(keys, first_stages, stage, int(count)) for stage, count in enumerate(counts))


def _keys(shards: Array, records: Array | int) -> Array:
    """One integer for each record. A shard's WHOLE_FILE comes just before its record 0."""
    return np.asarray((shards << _RECORD_BITS) + records)


def _groups(items: Array, numbers: Array, count: int) -> Iterator[Array]:
    """Split `items` into `count` groups by their `numbers`, keeping their order within a group."""
    order = np.argsort(numbers, kind="stable")
    for group in np.split(order, np.searchsorted(numbers[order], np.arange(1, count))):
        yield items[group]
