"""Reading some of a plan's rows by byte range, and checking them. At a URL, each range is a request."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from planfeed.executor.read import kernel_helpers
from planfeed.executor.read.kernel_helpers import BAD_ROW, BAD_STEP, FINE
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.plan.arrays import ARRAYS
from planfeed.formats.plan.checksums import DIGEST, SHARD
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.row_block import NO_CELLS, NO_SOURCES, NOT_GATHERED, RowBlock
from planfeed.formats.storage.locations import retries_for
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import rereading

_ROW_ARRAYS = ("boundaries", "samples", "positions", "checksums", "shards")  # in RowBlock's order
ROW_FILES = tuple(ARRAYS[name].file for name in _ROW_ARRAYS)

# Two ranges are read in one request if the gap between them, which holds other ranks' rows, is small:
# at most one byte for this many tokens that the rank reads in a step.
_TOKENS_PER_GAP_BYTE = 64
# A baked rank's tokens take one request a step, so each request for the plan counts. There a gap may be about
# as large as the tokens, within these bytes.
_LEAST_BAKED_GAP = 1 << 14
_MOST_BAKED_GAP = 1 << 18
_REQUESTS_AT_ONCE = 32


class BatchRows(NamedTuple):
    """The checked rows of one batch."""

    block: RowBlock
    baked: Array | None  # their lines of baked.npy, if they are baked


class _Fault(NamedTuple):
    status: int
    number: int  # of the step or row in the plan


def read_batch_rows(plan: Plan, batches: Sequence[ScheduledBatch]) -> list[BatchRows]:
    """Read the rows of batches that are in rising order.

    Rows that fail their checks are read again, in case the transfer was bad.
    """
    done: dict[int, BatchRows] = {}
    fruitless_rounds = 0
    while pending := [index for index in range(len(batches)) if index not in done]:
        results = _read_once(plan, [batches[index] for index in pending])
        faults = [result for result in results if isinstance(result, _Fault)]
        fruitless_rounds = fruitless_rounds + 1 if len(faults) == len(pending) else 0
        if fruitless_rounds > retries_for(plan.path):
            refuse_rows(plan, *faults[0])
        for index, result in zip(pending, results, strict=True):
            if isinstance(result, BatchRows):
                done[index] = result
    return [done[index] for index in range(len(batches))]


def read_digest(plan: Plan, step: int) -> int:
    """Read the digest of all steps up to and including `step`."""
    no_rows = [plan.read(name, 0, 0) for name in _ROW_ARRAYS]

    def read() -> int:
        steps = plan.read("steps", step, step + 1)
        block = RowBlock._make(
            [*no_rows, steps, plan.manifest.key, 0, step, NO_CELLS, NO_SOURCES, NOT_GATHERED]
        )
        if not kernel_helpers.check_step(block, 0):
            refuse_rows(plan, BAD_STEP, step)
        return int(steps[0, DIGEST])

    return rereading(read, retries_for(plan.path))


def refuse_rows(plan: Plan, status: int, number: int) -> NoReturn:
    """Raise the error for BAD_STEP or BAD_ROW. `number` is that step's or row's in the plan."""
    if status == BAD_STEP:
        plan.refuse(f"step {number:,} does not match its checksum", "steps.npy")
    optional = [
        ARRAYS[name].file for name in ("batch_columns", "slice_sources", "baked") if name in plan.files
    ]
    plan.refuse(f"row {number:,} does not match its checksum", *ROW_FILES, *optional)


def _read_once(plan: Plan, batches: Sequence[ScheduledBatch]) -> list[BatchRows | _Fault]:
    """Read in rounds, since the rows' boundaries say which slices to read, and the slices which shards."""
    max_gap_bytes = _max_gap_bytes(plan, batches)
    rows = [(batch.first_row, batch.last_row) for batch in batches]
    baked_items = _baked_items(plan, rows)
    wanted = {
        "boundaries": [(first, last + 1) for first, last in rows],
        "checksums": rows,
        "steps": [(batch.step, batch.step + 1) for batch in batches],
        **({"baked": list(baked_items.values())} if baked_items else {}),
    }
    found = _read_ranges(plan, wanted, max_gap_bytes)
    baked = dict(zip(baked_items, found.get("baked", []), strict=True))

    max_row_tokens = [plan.manifest.layout.row_positions(batch.stage.seq_len) for batch in batches]
    slices = [
        _slice_range(boundaries, plan.manifest.slices, limit)
        for boundaries, limit in zip(found["boundaries"], max_row_tokens, strict=True)
    ]
    per_slice = [
        name for name in ("samples", "positions", "batch_columns", "slice_sources") if name in plan.files
    ]
    found |= _read_ranges(plan, dict.fromkeys(per_slice, slices), max_gap_bytes)

    if isinstance(plan.path, Remote):
        shards = np.unique(np.concatenate([samples[:, SHARD] for samples in found["samples"]]))
        plan.entries(shards[shards < plan.manifest.shards].tolist())  # This downloads those entries.
    shard_entries = plan.entries()

    results = []
    for index, batch in enumerate(batches):
        block = RowBlock(
            boundaries=read_only(found["boundaries"][index] - slices[index][0]),
            samples=found["samples"][index],
            positions=found["positions"][index],
            checksums=found["checksums"][index],
            shards=shard_entries,
            steps=found["steps"][index],
            key=plan.manifest.key,
            first_row=batch.first_row,
            first_step=batch.step,
            cells=found["batch_columns"][index] if "batch_columns" in found else NO_CELLS,
            sources=found["slice_sources"][index] if "slice_sources" in found else NO_SOURCES,
        )
        results.append(_checked(block, baked.get(index), max_row_tokens[index]))
    return results


def _max_gap_bytes(plan: Plan, batches: Sequence[ScheduledBatch]) -> int:
    tokens = sum(batch.stage.seq_len * (batch.last_row - batch.first_row) for batch in batches)
    tokens_a_step = tokens // len({batch.step for batch in batches})
    if plan.manifest.baked:
        return min(max(2 * tokens_a_step, _LEAST_BAKED_GAP), _MOST_BAKED_GAP)
    return tokens_a_step // _TOKENS_PER_GAP_BYTE


def _baked_items(plan: Plan, rows: Sequence[tuple[int, int]]) -> dict[int, tuple[int, int]]:
    """Where each range of rows lies in baked.npy, by its index. Those that are not all baked are left out."""
    baked = plan.baked_rows
    return {
        index: (first - baked.start, last - baked.start)
        for index, (first, last) in enumerate(rows)
        if baked and baked.start <= first and last <= baked.stop
    }


def _checked(block: RowBlock, baked: Array | None, max_row_tokens: int) -> BatchRows | _Fault:
    if not kernel_helpers.check_step(block, 0):
        return _Fault(BAD_STEP, block.first_step)
    status, row = kernel_helpers.hash_rows(block, 0, len(block.checksums), max_row_tokens)
    if status != FINE:
        return _Fault(status, block.first_row + row)
    if baked is not None:
        is_wrong = np.bitwise_xor.reduce(baked, axis=1) != block.checksums
        if is_wrong.any():
            return _Fault(BAD_ROW, block.first_row + int(is_wrong.argmax()))
    return BatchRows(block, baked)


def _slice_range(boundaries: Array, slices_in_plan: int, max_row_tokens: int) -> tuple[int, int]:
    """The slices that some unchecked boundaries span.

    Impossible boundaries give an empty range, so that nothing huge is read before the check fails.
    """
    first, last = int(boundaries[0]), int(boundaries[-1])
    limit = min(slices_in_plan, first + max_row_tokens * len(boundaries))
    return (first, last) if 0 <= first <= last <= limit else (0, 0)


class _Read(NamedTuple):
    """One request, for items `first:last` of one of the plan's arrays."""

    array: str
    first: int
    last: int


def _read_ranges(
    plan: Plan, wanted: Mapping[str, Sequence[tuple[int, int]]], max_gap_bytes: int
) -> dict[str, list[Array]]:
    """Read ranges of several arrays at once. Ranges that lie close together share a request."""
    reads: list[_Read] = []
    served_by: dict[str, list[int]] = {name: [] for name in wanted}  # each range's index in `reads`
    for name, ranges in wanted.items():
        max_gap = max_gap_bytes // plan.files[name].item_bytes
        for first, last in ranges:
            if served_by[name] and reads[-1].first <= first <= reads[-1].last + max_gap:
                reads[-1] = _Read(name, reads[-1].first, max(last, reads[-1].last))
            else:
                reads.append(_Read(name, first, last))
            served_by[name].append(len(reads) - 1)
    is_remote = isinstance(plan.path, Remote)
    answers = in_parallel(lambda read: plan.read(*read), reads, _REQUESTS_AT_ONCE if is_remote else 1)

    def cut(first: int, last: int, index: int) -> Array:
        items = answers[index][first - reads[index].first : last - reads[index].first]
        # A view of a download would keep the other ranks' rows in memory too.
        return read_only(items.copy()) if is_remote and len(items) < len(answers[index]) else items

    return {
        name: [cut(*each, index) for each, index in zip(ranges, served_by[name], strict=True)]
        for name, ranges in wanted.items()
    }
