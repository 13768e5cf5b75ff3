"""Where token sequences occur in a plan's records, even if packing cut a record through a match.

A match is a line of an int64 `[n, 4]` array: record key, start, end, pattern.
"""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from planfeed.executor.view import PlanView
from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.common.parallel import threaded_map
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.key_collisions import KeyCollisionGuard
from planfeed.formats.plan.payloads import PayloadFile, Payloads
from planfeed.formats.shards.shard import SEQUENCES, read_index
from planfeed.tools.audit.locate.ngrams import Patterns, search
from planfeed.tools.audit.locate.spill import spill
from planfeed.tools.audit.record_columns import record_keys
from planfeed.tools.baking.parts import Part, Parts, baked_lines

_MOST_MATCHES = 20_000_000
_TOKENS_AT_ONCE = 1 << 22
_READING_THREADS = 2
_MOST_CUT_FLAGS = 268_435_399  # a prime, so that a key's remainder depends on its shard and on its record
_TOKEN = np.dtype([("key", "<i8"), ("position", "<u4"), ("id", "<i4")])  # `position` counts in the record.


def matches_in(plan: Plan, patterns: Patterns) -> Array:
    """All the matches of some patterns, sorted and distinct."""
    found = [np.zeros((0, 4), np.int64)]
    count = 0
    for matches in (_in_baked_rows if plan.manifest.baked else _in_shards)(plan, patterns):
        found.append(matches)
        count += len(matches)
        if count > 2 * _MOST_MATCHES:  # Some may have been found twice.
            found = [_distinct(found)]
            count = len(found[0])
    return _within_sequences(plan, _distinct(found))


def _within_sequences(plan: Plan, matches: Array) -> Array:
    """Leave out the matches that run from one sequence of a record into the next: no model sees those."""
    shards, firsts = np.unique(matches[:, 0] >> 32, return_index=True)
    kept = [matches[:0]]
    for number, found in zip(shards.tolist(), np.split(matches, firsts)[1:], strict=True):
        folder, shard = plan.described_shard(plan.shard(number))
        if SEQUENCES in shard.digests:
            index = read_index(folder, shard)
            starts, ends = found[:, 1:3].T + index.offsets[found[:, 0] & 0xFFFFFFFF]
            first, last = np.searchsorted(index.sequence_starts, [starts, ends - 1], side="right")
            found = found[first == last]
        kept.append(found)
    return np.concatenate(kept)


def _distinct(found: list[Array]) -> Array:
    matches = np.concatenate(found)
    matches = matches[np.lexsort(matches.T[::-1])]
    matches = matches[np.diff(matches, axis=0, prepend=-1).any(axis=1)]
    if len(matches) > _MOST_MATCHES:
        raise PlanfeedError(f"The queries match more than {_MOST_MATCHES:,} times. Use longer ones.")
    return matches


def _ids(data: Array | memoryview, width: int) -> Array:
    """Decode stored tokens of `width` bytes each, as int32."""
    ids = np.frombuffer(data, f"<{'u' if width < 4 else 'i'}{width}").astype(np.int32)
    return ids ^ (ids >> 31) if width == 4 else ids  # A token that is no target is stored as `~id`.


def _in_shards(plan: Plan, patterns: Patterns) -> Iterator[Array]:
    """Search each shard's payload, in chunks that overlap so that no match falls between two."""
    payloads = Payloads(plan)
    for number, line in enumerate(plan.lines()):
        folder, shard = plan.described_shard(line)
        offsets = read_index(folder, shard).offsets
        file = payloads.file(number)
        width = shard.payload.width
        firsts = range(0, shard.tokens, _TOKENS_AT_ONCE)
        starts = [shard.payload.first_byte + first * width for first in firsts]
        end = shard.payload.first_byte + shard.tokens * width
        read = partial(_read_ids, file, width, (_TOKENS_AT_ONCE + patterns.reach) * width, end)
        with threaded_map(read, starts, _READING_THREADS) as chunks:
            for first, ids in zip(firsts, chunks, strict=True):
                for matches in search(patterns, ids, offsets, first):
                    matches[:, 0] |= number << 32
                    yield matches


def _read_ids(file: PayloadFile, width: int, chunk_bytes: int, end: int, start: int) -> Array:
    return _ids(file.read(start, min(start + chunk_bytes, end)), width)


def _in_baked_rows(plan: Plan, patterns: Patterns) -> Iterator[Array]:
    """Search a baked plan, which holds slices and not whole records.

    Each slice is searched by itself. To find the matches that span a cut, the tokens at both ends of each
    slice of a cut record are spilled to disk by record, joined again, and searched too.
    """
    KeyCollisionGuard(plan).check(plan.samples)
    parts = Parts.of(plan)
    plan.array("baked")  # This downloads it once, and not in each thread.
    may_be_cut, cuts = _cut_records(plan)
    # A cut has two slices, each with two ends of `reach` tokens. A partition must fit in memory.
    partitions = 1 + min(4 * cuts * patterns.reach, plan.manifest.tokens) // _TOKENS_AT_ONCE

    def read(number: int) -> tuple[Part, Array]:
        part = parts.part(number)
        return part, part.read(plan.path, baked_lines(plan, part))

    with (
        explaining("write to", tempfile.gettempdir()),
        tempfile.TemporaryDirectory() as folder,
        threaded_map(read, parts.numbers, _READING_THREADS) as contents,
    ):
        for part, data in contents:
            samples = plan.samples[part.slices].astype(np.int64)
            widths = plan.shards["width"][samples[:, SHARD]]
            slice_bytes = (samples[:, END] - samples[:, START]) * widths
            for width in np.unique(widths).tolist():
                slices = samples[widths == width]
                is_all = len(slices) == len(samples)
                ids = _ids(data if is_all else data[np.repeat(widths == width, slice_bytes)], width)
                keys = record_keys(slices)
                offsets = np.append(0, np.cumsum(slices[:, END] - slices[:, START]))
                yield from _in_slices(patterns, ids, offsets, keys, slices[:, START])
                cut = np.flatnonzero(may_be_cut[keys % len(may_be_cut)])
                ends = _ends_of(slices[cut], offsets[cut], ids, patterns.reach)
                spill(ends, (ends["key"] + (ends["key"] >> 32)) % partitions, Path(folder))
        for name in os.listdir(folder):
            yield from _in_tokens(patterns, np.fromfile(Path(folder, name), _TOKEN))


def _cut_records(plan: Plan) -> tuple[Array, int]:
    """Flags for the records that packing cut, and the number of cuts.

    A record's flag is at its key modulo the number of flags. A collision costs only some needless spilling.
    """
    flags = np.zeros(min(_MOST_CUT_FLAGS, 16 * plan.manifest.slices + 1), bool)
    cuts = 0
    for block in PlanView(plan).blocks(plan.manifest.loadable_steps):
        after_cut = block.samples[block.samples[:, START] > 0]
        flags[record_keys(after_cut) % len(flags)] = True
        cuts += len(after_cut)
    return flags, cuts


def _in_slices(patterns: Patterns, ids: Array, offsets: Array, keys: Array, starts: Array) -> Iterator[Array]:
    """Search slices that lie end to end in `ids`. Slice i begins at token `starts[i]` of record `keys[i]`."""
    for matches in search(patterns, ids, offsets):
        matches[:, 1:3] += starts[matches[:, :1]]
        matches[:, 0] = keys[matches[:, 0]]
        yield matches


def _ends_of(samples: Array, firsts: Array, ids: Array, reach: int) -> Array:
    """The first and the last `reach` tokens of slices that begin at `firsts` in `ids`."""
    lengths = samples[:, END] - samples[:, START]
    heads = np.minimum(lengths, reach)
    tails = np.minimum(lengths - heads, reach)
    counts = np.append(heads, tails)
    slice_of_token = np.repeat(np.tile(np.arange(len(samples)), 2), counts)
    positions = ranges_of(np.append(np.zeros_like(heads), lengths - tails), counts)
    tokens = np.empty(len(slice_of_token), _TOKEN)
    tokens["key"] = record_keys(samples)[slice_of_token]
    tokens["position"] = samples[slice_of_token, START] + positions
    tokens["id"] = ids[firsts[slice_of_token] + positions]
    return tokens


def _in_tokens(patterns: Patterns, tokens: Array) -> Iterator[Array]:
    """Join spilled tokens into slices of their records, and search those."""
    tokens = tokens[np.lexsort([tokens["position"], tokens["key"]])]
    keys = tokens["key"]
    positions = tokens["position"].astype(np.int64)
    # Each epoch spills the same tokens again.
    is_new = (np.diff(keys, prepend=-1) != 0) | (np.diff(positions, prepend=-1) != 0)
    keys = keys[is_new]
    positions = positions[is_new]
    ids = tokens["id"][is_new]
    firsts = np.flatnonzero((np.diff(keys, prepend=-1) != 0) | (np.diff(positions, prepend=-1) != 1))
    return _in_slices(patterns, ids, np.append(firsts, len(ids)), keys[firsts], positions[firsts])
