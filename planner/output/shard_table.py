"""The table of a plan's shards, and how the plan finds their files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import key_of
from planfeed.formats.plan.manifest import FolderPaths
from planfeed.formats.plan.shard_table import SHARD_ENTRY, ShardLine, entry_checksum
from planfeed.formats.storage.locations import Location, relative, url_scheme
from planfeed.planner.ingest.ingested_file import IngestedFile, data_folder_of


@dataclass(frozen=True)
class DraftShardTable:
    """The shard table of a plan that is being made."""

    entries: Array  # of shards.npy
    lines: list[ShardLine]
    text: bytes  # of shards.jsonl: the lines, encoded
    data_folder: Location  # where the lines' relative paths start

    @property
    def payloads(self) -> list[Literal["store", "data", "url"]]:
        """The kinds of location that the shards' tokens lie in."""
        paths = [line.payload for line in self.lines]
        return sorted({"store" if path is None else "url" if url_scheme(path) else "data" for path in paths})


def make_shard_table(files: Sequence[IngestedFile], sources: Sequence[str]) -> DraftShardTable:
    folder = data_folder_of(files)
    number_and_key = {name: (number, key_of(name)) for number, name in enumerate(sources)}
    entries = np.zeros(len(files), SHARD_ENTRY)
    lines = []
    text = bytearray()
    for number, file in enumerate(files):
        shard = file.shard
        payload = shard.payload
        line = ShardLine(
            source=file.source,
            input=file.input,
            file=relative(file.path, folder),
            key=file.key,
            content=shard.content,
            records=shard.records,
            payload=relative(file.parts[-1], folder) if payload.in_place else None,
            hashed=payload.hashed,
            columns=dict(file.columns),
        )
        encoded = line.encode()
        identity = (*number_and_key[file.source], key_of(shard.content))
        geometry = (shard.tokens, payload.width, shard.masked, payload.first_byte, payload.size)
        line_range = (len(text), len(text) + len(encoded))
        entries[number] = (*identity, *geometry, *line_range, 0)
        entries["checksum"][number] = entry_checksum(entries[number], encoded)
        lines.append(line)
        text += encoded
    return DraftShardTable(entries, lines, bytes(text), folder)


def folder_paths(folder: Location, plan: Location) -> FolderPaths:
    """The two paths by which a plan at `plan` finds a folder."""
    folder = folder.resolve()
    return FolderPaths(relative(folder, plan), str(folder))
