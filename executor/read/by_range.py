"""Some of a plan's rows, read by range and checked."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from planfeed.executor.read import kernel_helpers as fetch
from planfeed.executor.read.kernel_helpers import BAD_ROW, BAD_STEP, FINE
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.plan.arrays import ARRAYS
from planfeed.formats.plan.checksums import DIGEST, SHARD
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.row_block import NOT_GATHERED, RowBlock
from planfeed.formats.storage.locations import retries_for
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import rereading

_ROW_ARRAYS = ("boundaries", "samples", "positions", "checksums", "shards")  # in an excerpt's order
ROW_FILES = tuple(ARRAYS[name].file for name in _ROW_ARRAYS)

# To save a request, read on through the rows of other ranks while that costs a byte for this many tokens.
_TOKENS_PER_SPARE_BYTE = 64
_REQUESTS_AT_ONCE = 32


class Share(NamedTuple):
    """Consecutive rows of one step."""

    excerpt: RowBlock
    baked: Array | None  # their lines of baked.npy


def read_shares(plan: Plan, slots: Sequence[ScheduledBatch]) -> list[Share]:
    """For slots in rising order. Rows that fail their checks are read again, in case the transfer was bad."""
    shares: dict[int, Share] = {}
    failures = 0
    while pending := [number for number in range(len(slots)) if number not in shares]:
        found = _read(plan, [slots[number] for number in pending])
        good = {number: each for number, each in zip(pending, found, strict=True) if isinstance(each, Share)}
        failures = 0 if good else failures + 1
        if failures > retries_for(plan.path):
            refuse_rows(plan, *next(each for each in found if not isinstance(each, Share)))
        shares |= good
    return [shares[number] for number in range(len(slots))]


def read_digest(plan: Plan, step: int) -> int:
    """The digest of the run through a step."""
    no_rows = [plan.read(name, 0, 0) for name in _ROW_ARRAYS]

    def read() -> int:
        steps = plan.read("steps", step, step + 1)
        if not fetch.check_step(
            RowBlock._make([*no_rows, steps, plan.manifest.key, 0, step, NOT_GATHERED]), 0
        ):
            refuse_rows(plan, BAD_STEP, step)
        return int(steps[0, DIGEST])

    return rereading(read, retries_for(plan.path))


def refuse_rows(plan: Plan, status: int, number: int) -> NoReturn:
    if status == BAD_STEP:
        plan.refuse(f"step {number:,} does not match its checksum", "steps.npy")
    baked = ["baked.npy"] if plan.manifest.baked else []
    plan.refuse(f"row {number:,} does not match its checksum", *ROW_FILES, *baked)


def _read(plan: Plan, slots: Sequence[ScheduledBatch]) -> list[Share | tuple[int, int]]:
    """Each slot's share, or else a status and the step or row that is at fault."""
    sides, rows = plan.manifest.layout.sides, [(slot.first_row, slot.last_row) for slot in slots]
    tokens = sum(slot.stage.seq_len * (slot.last_row - slot.first_row) for slot in slots)
    spare = tokens // len({slot.step for slot in slots}) // _TOKENS_PER_SPARE_BYTE
    wanted = {
        "boundaries": [(first, last + 1) for first, last in rows],
        "checksums": rows,
        "steps": [(slot.step, slot.step + 1) for slot in slots],
        **({"baked": rows} if plan.manifest.baked else {}),
    }
    found = _read_ranges(plan, wanted, spare)
    slices = [
        _slices(own, plan.manifest.slices, sides * slot.stage.seq_len)
        for own, slot in zip(found["boundaries"], slots, strict=True)
    ]
    found |= _read_ranges(plan, {"samples": slices, "positions": slices}, spare)
    if isinstance(plan.path, Remote):
        shards = np.unique(np.concatenate([samples[:, SHARD] for samples in found["samples"]]))
        plan.entries(shards[shards < plan.manifest.shards].tolist())
    entries = plan.entries()

    def share(number: int, slot: ScheduledBatch) -> Share | tuple[int, int]:
        own = {name: arrays[number] for name, arrays in found.items()}
        baked, boundaries = own.pop("baked", None), read_only(own.pop("boundaries") - slices[number][0])
        excerpt = RowBlock(
            boundaries,
            **own,
            shards=entries,
            key=plan.manifest.key,
            first_row=slot.first_row,
            first_step=slot.step,
        )
        if not fetch.check_step(excerpt, 0):
            return BAD_STEP, slot.step
        status, row = fetch.hash_rows(excerpt, 0, len(boundaries) - 1, sides * slot.stage.seq_len)
        if status != FINE:
            return status, slot.first_row + row
        if baked is not None:
            is_wrong = np.bitwise_xor.reduce(baked, axis=1) != excerpt.checksums
            if is_wrong.any():
                return BAD_ROW, slot.first_row + int(is_wrong.argmax())
        return Share(excerpt, baked)

    return [share(number, slot) for number, slot in enumerate(slots)]


def _slices(boundaries: Array, count: int, most_a_row: int) -> tuple[int, int]:
    """Boundaries are not checked yet. If they cannot be right, no slice is read, and the check fails."""
    first, last = int(boundaries[0]), int(boundaries[-1])
    return (first, last) if 0 <= first <= last <= min(count, first + most_a_row * len(boundaries)) else (0, 0)


def _read_ranges(
    plan: Plan, wanted: Mapping[str, Sequence[tuple[int, int]]], spare_bytes: int
) -> dict[str, list[Array]]:
    """Ranges of several arrays, all at once, with one request for those that lie close together."""
    requests: list[tuple[str, int, int]] = []
    served_by: dict[str, list[int]] = {name: [] for name in wanted}
    for name, ranges in wanted.items():
        spare = spare_bytes // plan.files[name].item_bytes
        for first, last in ranges:
            if served_by[name] and requests[-1][1] <= first <= requests[-1][2] + spare:
                requests[-1] = name, requests[-1][1], max(last, requests[-1][2])
            else:
                requests.append((name, first, last))
            served_by[name].append(len(requests) - 1)
    width = _REQUESTS_AT_ONCE if isinstance(plan.path, Remote) else 1
    answers = in_parallel(lambda each: plan.read(*each), requests, width)
    return {
        name: [
            answers[number][first - requests[number][1] : last - requests[number][1]]
            for (first, last), number in zip(ranges, served_by[name], strict=True)
        ]
        for name, ranges in wanted.items()
    }
