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
class ShardTable:
    entries: Array
    lines: list[ShardLine]
    text: bytes
    data_folder: Location

    @property
    def payloads(self) -> list[Literal["store", "data", "url"]]:
        paths = [line.payload for line in self.lines]
        return sorted({"store" if path is None else "url" if url_scheme(path) else "data" for path in paths})


def make_shard_table(shards: Sequence[IngestedFile], sources: Sequence[str]) -> ShardTable:
    folder = data_folder_of(shards)
    identities = {name: (number, key_of(name)) for number, name in enumerate(sources)}
    entries, lines, text = np.zeros(len(shards), SHARD_ENTRY), [], bytearray()
    for number, each in enumerate(shards):
        shard, payload = each.shard, each.shard.payload
        lines.append(
            ShardLine(
                source=each.source,
                input=each.input,
                file=relative(each.path, folder),
                key=each.key,
                content=shard.content,
                records=shard.records,
                payload=relative(each.parts[-1], folder) if payload.in_place else None,
                hashed=payload.hashed,
            )
        )
        line = lines[-1].encode()
        entries[number] = (
            *(*identities[each.source], key_of(shard.content)),
            *(shard.tokens, payload.width, shard.masked, payload.first_byte, payload.size),
            *(len(text), len(text) + len(line), 0),
        )
        entries["checksum"][number] = entry_checksum(entries[number], line)
        text += line
    return ShardTable(entries, lines, bytes(text), folder)


def folder_paths(folder: Location, plan: Location) -> FolderPaths:
    folder = folder.resolve()
    return FolderPaths(relative(folder, plan), str(folder))
