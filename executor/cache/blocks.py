"""Blocks, which are the unit that is downloaded, checked and cached, and the blocks that hold given rows.

A shard's payload is cut into blocks of a whole number of pages. In a baked plan, each row is one block.
A block's key stands for its content, and the blocks of one file have consecutive keys.
"""

import secrets
from collections.abc import Mapping, Sequence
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
from planfeed.formats.plan.key_collisions import KeyCollisionGuard
from planfeed.formats.plan.payloads import Payloads
from planfeed.formats.plan.row_block import RowBlock
from planfeed.formats.shards.pages import PAGE_BYTES
from planfeed.formats.storage.locations import Location, read_range, retries_for
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError, rereading

# The bytes that one row needs of one block.
BLOCK_RANGE = np.dtype(
    [
        ("row", "i8"),
        ("key", "i8"),  # of the block
        ("file", "i8"),  # the number of a shard, or of a baked part
        ("block_start", "i8"),  # The block is bytes `block_start:block_end` of the file.
        ("block_end", "i8"),
        ("start", "i8"),  # The range is bytes `start:end` of the block.
        ("end", "i8"),
        ("hash", "i8"),  # of a baked row
    ]
)


class BlockSource(Protocol):
    """The files that a plan's tokens come from, seen as blocks."""

    def ranges(self, batches: Sequence[BatchRows]) -> Array:
        """The BLOCK_RANGEs that make up these batches' rows, in order."""

    def download(self, request: Array) -> list[bytes]:
        """Read and check consecutive blocks of one file, which `request` gives by one range each."""


class ShardBlocks:
    """The blocks of a plan's shards."""

    def __init__(self, plan: Plan, *, single_pages: bool) -> None:
        """Blocks of `single_pages` suit a small cache, which would evict larger ones half used."""
        self._plan = plan
        self._single_pages = single_pages
        self._payloads = Payloads(plan)
        # By shard. Both are 0 until a row needs the shard.
        self._first_keys = np.zeros(plan.manifest.shards, np.int64)
        self._block_bytes = np.zeros(plan.manifest.shards, np.int64)

    def ranges(self, batches: Sequence[BatchRows]) -> Array:
        row_blocks = [batch.block for batch in batches]
        slices_per_row = np.concatenate([np.diff(each.boundaries) for each in row_blocks])

        # These arrays have an item for each slice, which is bytes `start:end` of its shard's file.
        rows = np.repeat(_row_numbers(row_blocks), slices_per_row)
        shards = np.concatenate([each.samples[:, SHARD] for each in row_blocks])
        self._assign_keys(np.unique(shards[self._block_bytes[shards] == 0]).tolist())
        entries = row_blocks[0].shards[shards]
        positions = np.concatenate([each.positions for each in row_blocks])
        start = entries["first_byte"] + positions * entries["width"]
        end = start + np.concatenate([slice_sizes(each) for each in row_blocks])
        is_outside = (start < 0) | (end <= start) | (end > entries["size"])
        if is_outside.any():
            self._plan.refuse(f"row {rows[is_outside.argmax()]:,} lies outside its shard", *ROW_FILES)
        block_bytes = self._block_bytes[shards]
        first_block = start // block_bytes
        blocks_per_slice = (end - 1) // block_bytes - first_block + 1

        # These have an item for each block of each slice.
        slice_of = np.repeat(np.arange(len(shards)), blocks_per_slice)
        block_in_file = ranges_of(first_block, blocks_per_slice)
        block_start = block_in_file * block_bytes[slice_of]
        block_end = np.minimum(block_start + block_bytes[slice_of], entries["size"][slice_of])
        ranges = np.zeros(len(slice_of), BLOCK_RANGE)
        ranges["row"] = rows[slice_of]
        ranges["key"] = self._first_keys[shards[slice_of]] + block_in_file
        ranges["file"] = shards[slice_of]
        ranges["block_start"] = block_start
        ranges["block_end"] = block_end
        ranges["start"] = np.maximum(start[slice_of], block_start) - block_start
        ranges["end"] = np.minimum(end[slice_of], block_end) - block_start
        return ranges

    def download(self, request: Array) -> list[bytes]:
        file = self._payloads.file(int(request["file"][0]))
        return _split_blocks(file.read(*_byte_range(request)), request)

    def _assign_keys(self, shards: list[int]) -> None:
        """Key these shards' blocks by content, so that plans can share a cache.

        A file that was never hashed is also keyed by its location and version.
        """
        lines = {shard: self._plan.shard(shard) for shard in shards}
        unhashed = [shard for shard, line in lines.items() if not line.hashed]
        found = in_parallel(lambda shard: _version(self._payloads.file(shard).path), unhashed)
        versions = dict(zip(unhashed, found, strict=True))
        for shard, line in lines.items():
            size = PAGE_BYTES if self._single_pages else self._plan.manifest.caching[line.source].block_bytes
            self._first_keys[shard] = _first_key(line.content, size, versions.get(shard))
            self._block_bytes[shard] = size  # last, since it tells other threads that the key is set


class BakedBlocks:
    """The rows of a baked plan, as blocks."""

    def __init__(self, plan: Plan) -> None:
        assert plan.manifest.baked
        self._plan = plan
        self._rows_per_part = plan.manifest.baked.rows_per_part
        self._first_key = _first_key(plan.manifest.files["baked.npy"])
        # A part at a URL remembers its version, which fsspec would otherwise ask for before each read.
        self._parts: dict[int, Location] = {}
        self._key_collisions = KeyCollisionGuard(plan)

    def ranges(self, batches: Sequence[BatchRows]) -> Array:
        row_blocks = [batch.block for batch in batches]
        for each in row_blocks:
            self._plan.require_tokens(each.first_step)
            self._key_collisions.check(each.samples)
        baked = np.concatenate([batch.baked for batch in batches if batch.baked is not None])
        rows = _row_numbers(row_blocks)
        sizes = np.concatenate([_row_sizes(each) for each in row_blocks])
        ranges = np.zeros(len(rows), BLOCK_RANGE)
        ranges["row"] = rows
        ranges["key"] = self._first_key + rows
        ranges["file"] = rows // self._rows_per_part
        ranges["block_start"] = baked[:, PART_BYTE]
        ranges["block_end"] = baked[:, PART_BYTE] + sizes
        ranges["end"] = sizes
        ranges["hash"] = baked[:, TOKENS_HASH]
        return np.asarray(ranges[sizes > 0])

    def download(self, request: Array) -> list[bytes]:
        part = int(request["file"][0])
        path = self._parts.setdefault(part, self._plan.path / part_name(part))

        def read() -> list[bytes]:
            blocks = _split_blocks(read_range(path, *_byte_range(request)), request)
            for block, (row, baked_hash) in zip(blocks, request[["row", "hash"]].tolist(), strict=True):
                if xxhash.xxh3_64_intdigest(block) != baked_hash % 2**64:
                    raise CorruptError(
                        f"{path} is damaged: row {row:,} is not what was baked. Copy or bake the plan again."
                    )
            return blocks

        try:
            return rereading(read, retries_for(path))
        except PlanfeedError:
            self._parts.pop(part, None)  # Forget the version, since the next try may find the part mended.
            raise


def one_per_block(ranges: Array) -> Array:
    """The first range of each block, sorted by key. Such an array stands for a set of blocks."""
    return np.asarray(ranges[np.unique(ranges["key"], return_index=True)[1]])


def block_sizes(ranges: Array) -> Array:
    """The bytes in each range's whole block."""
    return np.asarray(ranges["block_end"] - ranges["block_start"])


def cut_ranges(ranges: Array, blocks: Mapping[int, bytes]) -> list[bytes | None]:
    """The bytes of each range, or None where `blocks` lacks its key."""
    found = []
    for key, start, end in ranges[["key", "start", "end"]].tolist():
        block = blocks.get(key)  # One look, since another thread may be evicting.
        found.append(None if block is None else block[start:end])
    return found


def _row_numbers(row_blocks: Sequence[RowBlock]) -> Array:
    return np.concatenate([np.arange(len(each.checksums)) + each.first_row for each in row_blocks])


def _row_sizes(rows: RowBlock) -> Array:
    """The bytes in each row."""
    return np.diff(np.append(0, slice_sizes(rows).cumsum())[rows.boundaries])


def _first_key(*identity: object) -> int:
    """The key of a file's first block. Later keys count up from it, and each must be a valid file offset."""
    return key_of(*identity) % 2**62


def _version(path: Location) -> object:
    """A file's location and version. With no ETag it is random, so that no earlier download can match."""
    if isinstance(path, Remote):
        return str(path), path.stat().etag or secrets.token_hex()
    return str(path), path.stat().st_mtime_ns


def _byte_range(request: Array) -> tuple[int, int]:
    return int(request["block_start"][0]), int(request["block_end"][-1])


def _split_blocks(data: bytes | memoryview, request: Array) -> list[bytes]:
    """Cut the bytes that were read for a request into its blocks."""
    offset = int(request["block_start"][0])
    bounds = request[["block_start", "block_end"]].tolist()
    return [bytes(data[start - offset : end - offset]) for start, end in bounds]
