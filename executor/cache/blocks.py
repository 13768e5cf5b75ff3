"""Blocks are what is fetched, checked and cached: runs of a payload's pages, or the rows of a baked plan."""

import secrets
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import xxhash

from planfeed.executor.read.by_range import ROW_FILES, BatchRows
from planfeed.executor.read.gathering import slice_sizes
from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.common.hashing import key_of
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.directory import PART_BYTE, TOKENS_HASH, Plan, part_name
from planfeed.formats.plan.lookalikes import Lookalikes
from planfeed.formats.plan.payloads import Payloads
from planfeed.formats.plan.row_block import RowBlock
from planfeed.formats.shards.pages import PAGE_BYTES
from planfeed.formats.storage.locations import Location, read_range, retries_for
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError, rereading

# Some bytes of a block, for a row. The block is bytes `first:last` of a shard's payload or of a baked
# part, and the piece is its bytes `start:end`. A file's blocks have consecutive keys.
PIECE = np.dtype([(name, "i8") for name in ("row", "key", "file", "first", "last", "start", "end", "hash")])


class Blocks(Protocol):
    def pieces(self, shares: Sequence[BatchRows]) -> Array:
        """All the bytes of these rows, in order."""

    def download(self, run: Array) -> list[bytes]:
        """The checked blocks of some pieces, which have consecutive keys."""


class ShardBlocks:
    def __init__(self, plan: Plan, *, are_small: bool) -> None:
        """Blocks that `are_small` are single pages, for a cache that would lose large ones half used."""
        self._plan, self._are_small = plan, are_small
        self._first_keys, self._block_bytes = np.zeros((2, plan.manifest.shards), np.int64)
        self._payloads = Payloads(plan)

    def pieces(self, shares: Sequence[BatchRows]) -> Array:
        excerpts = [share.block for share in shares]
        shards = np.concatenate([each.samples[:, SHARD] for each in excerpts])
        slices_per_row = np.concatenate([np.diff(each.boundaries) for each in excerpts])
        rows = np.repeat(_row_numbers(excerpts), slices_per_row)
        self._name_blocks(np.unique(shards[self._block_bytes[shards] == 0]).tolist())
        entries, block = excerpts[0].shards[shards], self._block_bytes[shards]
        start = (
            entries["first_byte"] + np.concatenate([each.positions for each in excerpts]) * entries["width"]
        )
        end = start + np.concatenate([slice_sizes(each) for each in excerpts])
        if (is_outside := (start < 0) | (end <= start) | (end > entries["size"])).any():
            self._plan.refuse(f"row {rows[is_outside.argmax()]:,} lies outside its shard", *ROW_FILES)
        counts = (end - 1) // block - start // block + 1
        own, number = np.repeat(np.arange(len(shards)), counts), ranges_of(start // block, counts)
        pieces = np.zeros(len(own), PIECE)
        pieces["row"], pieces["file"] = rows[own], shards[own]
        pieces["key"] = self._first_keys[shards[own]] + number
        pieces["first"] = first = number * block[own]
        pieces["last"] = last = np.minimum(first + block[own], entries["size"][own])
        pieces["start"] = np.maximum(start[own], first) - first
        pieces["end"] = np.minimum(end[own], last) - first
        return pieces

    def download(self, run: Array) -> list[bytes]:
        file = self._payloads.file(int(run["file"][0]))
        return _cut(file.read(int(run["first"][0]), int(run["last"][-1])), run)

    def _name_blocks(self, shards: list[int]) -> None:
        """By content, so that plans share a cache. A file that was never hashed goes by its version."""
        lines = {shard: self._plan.shard(shard) for shard in shards}
        unhashed = [shard for shard, line in lines.items() if not line.hashed]
        found = in_parallel(lambda shard: _version(self._payloads.file(shard).path), unhashed)
        versions = dict(zip(unhashed, found, strict=True))
        for shard, line in lines.items():
            size = PAGE_BYTES if self._are_small else self._plan.manifest.caching[line.source].block_bytes
            self._first_keys[shard] = _first_key(line.content, size, versions.get(shard))
            self._block_bytes[shard] = size


class BakedBlocks:
    def __init__(self, plan: Plan) -> None:
        assert plan.manifest.baked
        self._plan, self._rows_per_part = plan, plan.manifest.baked.rows_per_part
        self._first_key = _first_key(plan.manifest.files["baked.npy"])
        # A part at a URL remembers its version, which fsspec would else ask for before each range.
        self._parts: dict[int, Location] = {}
        self._lookalikes = Lookalikes(plan)

    def pieces(self, shares: Sequence[BatchRows]) -> Array:
        excerpts = [share.block for share in shares]
        for each in excerpts:
            self._lookalikes.check(each.samples)
        baked = np.concatenate([share.baked for share in shares if share.baked is not None])
        sizes = np.concatenate(
            [np.diff(np.append(0, slice_sizes(each).cumsum())[each.boundaries]) for each in excerpts]
        )
        pieces = np.zeros(len(sizes), PIECE)
        pieces["row"] = _row_numbers(excerpts)
        pieces["key"], pieces["file"] = self._first_key + pieces["row"], pieces["row"] // self._rows_per_part
        pieces["first"], pieces["last"] = baked[:, PART_BYTE], baked[:, PART_BYTE] + sizes
        pieces["end"], pieces["hash"] = sizes, baked[:, TOKENS_HASH]
        return np.asarray(pieces[sizes > 0])

    def download(self, run: Array) -> list[bytes]:
        number = int(run["file"][0])
        path = self._parts.setdefault(number, self._plan.path / part_name(number))

        def read() -> list[bytes]:
            blocks = _cut(read_range(path, int(run["first"][0]), int(run["last"][-1])), run)
            for block, row, planned in zip(blocks, run["row"].tolist(), run["hash"].tolist(), strict=True):
                if xxhash.xxh3_64_intdigest(block) != planned % 2**64:
                    raise CorruptError(
                        f"{path} is damaged: row {row:,} is not what was baked. Copy or bake the plan again."
                    )
            return blocks

        try:
            return rereading(read, retries_for(path))
        except PlanfeedError:
            self._parts.pop(number, None)  # The next try may find it mended.
            raise


def _row_numbers(excerpts: Sequence[RowBlock]) -> Array:
    return np.concatenate([np.arange(len(each.checksums)) + each.first_row for each in excerpts])


def _first_key(*parts: object) -> int:
    """With room to count on, and to stand for a byte of a lock file."""
    return key_of(*parts) % 2**62


def _version(path: Location) -> object:
    """One that a server does not tell is like no other, so that no earlier download passes for this file."""
    if isinstance(path, Remote):
        return str(path), path.stat().etag or secrets.token_hex()
    return str(path), path.stat().st_mtime_ns


def _cut(data: bytes | memoryview, run: Array) -> list[bytes]:
    start = int(run["first"][0])
    return [bytes(data[first - start : last - start]) for first, last in run[["first", "last"]].tolist()]
