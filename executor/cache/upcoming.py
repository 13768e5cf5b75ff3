"""A loop's coming batches, read from the plan a stretch at a time, and the blocks that they need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from planfeed.executor.cache.blocks import PIECE, Blocks
from planfeed.executor.cache.eviction import WANT, Cache
from planfeed.executor.cache.fetcher import distinct
from planfeed.executor.read.by_range import BatchRows, read_batch_rows
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.directory import Plan
from planfeed.formats.shards.pages import cache_cost

MOST_BYTES, MOST_PIECES, _MOST_BATCHES = 1 << 20, 1 << 12, 64  # of a stretch
_STRETCHES_PER_CACHE = 64
_RANKS_PER_NODE = 8  # a guess, which only sizes stretches

FolderPaths: TypeAlias = tuple[int, int, int]


class Rows(NamedTuple):
    """All that a batch is built from, but for its tokens."""

    share: BatchRows
    pieces: Array


@dataclass(frozen=True)
class Stretch:
    numbers: range  # of its batches
    slots: list[ScheduledBatch]
    rows: dict[FolderPaths, Rows]
    blocks: Array  # a piece of each
    pieces: int  # how many its batches have
    size: int  # in bytes


class Reach(NamedTuple):
    stretches: Sequence[Stretch]
    blocks: Array  # a piece of each, in the order of their first use
    owners: Array  # for each block, the stretch that first needs it


def folder_paths(slot: ScheduledBatch) -> FolderPaths:
    return slot.step, slot.first_row, slot.last_row


def read_rows(plan: Plan, blocks: Blocks, slot: ScheduledBatch) -> Rows:
    shares = read_batch_rows(plan, [slot])
    return Rows(shares[0], blocks.pieces(shares))


def read_stretches(plan: Plan, blocks: Blocks, schedule: Schedule, spans: Sequence[range]) -> list[Stretch]:
    """Of those numbers of batches, in one round of requests."""
    slots = [list(map(schedule.batch, numbers)) for numbers in spans]
    shares = iter(read_batch_rows(plan, [slot for some in slots for slot in some]))
    return [
        _stretch(numbers, some, [next(shares) for _ in some], blocks)
        for numbers, some in zip(spans, slots, strict=True)
    ]


def stretch_batches(plan: Plan, cache: Cache, slot: ScheduledBatch, ranks: int) -> int:
    """How many batches like this one make a stretch: a small part of the cache, and of memory."""
    manifest, sharers = plan.manifest, min(ranks, _RANKS_PER_NODE) if cache.is_shared else 1
    row_bytes = sum(field.size for field in manifest.layout.fields) or 2 * slot.stage.seq_len  # as uint16
    budget = min(MOST_BYTES, cache.capacity // (_STRETCHES_PER_CACHE * sharers))
    rows = min(budget // row_bytes, MOST_PIECES * manifest.rows // max(manifest.slices, 1))
    return max(1, min(_MOST_BATCHES, rows // slot.rows))


def wants_of(stretches: Sequence[Stretch]) -> Array:
    keys = [stretch.blocks["key"] for stretch in stretches]
    (firsts, owners), steps = _first_uses(keys), np.array([stretch.slots[0].step for stretch in stretches])
    wants = np.empty(len(firsts), WANT)
    wants["key"], wants["steps"] = np.concatenate(keys)[firsts], steps[owners] - steps[0]
    return wants


def reach_of(stretches: Sequence[Stretch], room: float) -> Reach:
    """As many of these as `room` bytes of a cache can hold at once, but at least the first."""
    firsts, owners = _first_uses([stretch.blocks["key"] for stretch in stretches])
    blocks = np.concatenate([stretch.blocks for stretch in stretches], dtype=PIECE)[firsts]
    fits = cache_cost(blocks["last"] - blocks["first"]).cumsum() <= room
    count = len(stretches) if fits.all() else max(1, int(owners[fits.argmin()]))
    return Reach(stretches[:count], blocks[owners < count], owners[owners < count])


def _first_uses(parts: Sequence[Array]) -> tuple[Array, Array]:
    """Where each key first comes in these arrays laid end to end, and in which of them."""
    firsts = np.sort(np.unique(np.concatenate(parts), return_index=True)[1])
    return firsts, np.repeat(np.arange(len(parts)), list(map(len, parts)))[firsts]


def _stretch(numbers: range, slots: list[ScheduledBatch], shares: list[BatchRows], blocks: Blocks) -> Stretch:
    pieces = blocks.pieces(shares)
    parts = np.split(pieces, np.searchsorted(pieces["row"], [slot.first_row for slot in slots[1:]]))
    rows = dict(zip(map(folder_paths, slots), map(Rows, shares, parts), strict=True))
    size = int((pieces["end"] - pieces["start"]).sum())
    return Stretch(numbers, slots, rows, distinct(pieces), len(pieces), size)
