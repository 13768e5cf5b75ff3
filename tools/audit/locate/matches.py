"""Where token sequences occur in a plan's records. A cut that packing made hides no match."""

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
from planfeed.formats.plan.checksums import END, RECORD, SHARD, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.key_collisions import KeyCollisionGuard
from planfeed.formats.plan.payloads import PayloadFile, Payloads
from planfeed.formats.shards.shard import read_index
from planfeed.tools.audit.locate.ngrams import Patterns, search
from planfeed.tools.baking.parts import Part, Parts

_MOST_MATCHES = 20_000_000
_TOKENS_AT_ONCE = 1 << 22
_READS_AHEAD = 2
_MOST_FLAGS = 268_435_399  # for records that may be cut; a prime, so that both halves of a key count
_TOKEN = np.dtype([("key", "<i8"), ("place", "<u4"), ("id", "<i4")])  # its record, and its place there


def matches_in(plan: Plan, patterns: Patterns) -> Array:
    """Sorted, as int64 `[n, 4]`: shard << 32 | record, start, end, pattern."""
    found, count = [np.zeros((0, 4), np.int64)], 0
    for matches in (_in_baked_rows if plan.manifest.baked else _in_shards)(plan, patterns):
        found.append(matches)
        if (count := count + len(matches)) > 2 * _MOST_MATCHES:  # Some may have been found twice.
            found = [_distinct(found)]
            count = len(found[0])
    return _distinct(found)


def _distinct(found: list[Array]) -> Array:
    matches = np.concatenate(found)
    matches = matches[np.lexsort(matches.T[::-1])]
    matches = matches[np.diff(matches, axis=0, prepend=-1).any(axis=1)]
    if len(matches) > _MOST_MATCHES:
        raise PlanfeedError(f"The queries match more than {_MOST_MATCHES:,} times. Use longer ones.")
    return matches


def _ids(data: Array | memoryview, width: int) -> Array:
    ids = np.frombuffer(data, f"<{'u' if width < 4 else 'i'}{width}").astype(np.int32)
    return ids ^ (ids >> 31) if width == 4 else ids  # One that is no target is stored as `~id`.


def _in_shards(plan: Plan, patterns: Patterns) -> Iterator[Array]:
    """Records are whole there."""
    payloads = Payloads(plan)
    for number, line in enumerate(plan.lines()):
        folder, shard = plan.described_shard(line)
        offsets, file = read_index(folder, shard).offsets, payloads.file(number)
        firsts, width = range(0, shard.tokens, _TOKENS_AT_ONCE), shard.payload.width
        starts = [shard.payload.first_byte + first * width for first in firsts]
        end = shard.payload.first_byte + shard.tokens * width
        read = partial(_read_ids, file, width, (_TOKENS_AT_ONCE + patterns.reach) * width, end)
        with threaded_map(read, starts, _READS_AHEAD) as pieces:
            for first, ids in zip(firsts, pieces, strict=True):
                for matches in search(patterns, ids, offsets, first):
                    matches[:, 0] |= number << 32
                    yield matches


def _read_ids(file: PayloadFile, width: int, most: int, end: int, start: int) -> Array:
    return _ids(file.read(start, min(start + most, end)), width)


def _in_baked_rows(plan: Plan, patterns: Patterns) -> Iterator[Array]:
    """First inside slices. The tokens beside cuts are set aside by record, and then searched together."""
    KeyCollisionGuard(plan).check(plan.samples)
    parts = Parts.of(plan)
    lines = plan.array("baked")
    size = min(_MOST_FLAGS, 16 * plan.manifest.slices + 1)
    may_be_cut, cuts = np.zeros(size, bool), 0  # by a hash of the record
    for steps in PlanView(plan):
        later = steps.samples[steps.samples[:, START] > 0]
        may_be_cut[_keys(later) % size] = True
        cuts += len(later)
    # A cut has two slices, each with two ends of `reach` tokens. A pile must fit in memory.
    piles = 1 + min(4 * cuts * patterns.reach, plan.manifest.tokens) // _TOKENS_AT_ONCE

    def read(number: int) -> tuple[Part, Array]:
        part = parts.part(number)
        return part, part.read(plan.path, lines[part.rows])

    with (
        explaining("write to", tempfile.gettempdir()),
        tempfile.TemporaryDirectory() as folder,
        threaded_map(read, range(len(parts)), _READS_AHEAD) as contents,
    ):
        for part, data in contents:
            samples = plan.samples[part.slices].astype(np.int64)
            widths = plan.shards["width"][samples[:, SHARD]]
            slice_bytes = (samples[:, END] - samples[:, START]) * widths
            for width in np.unique(widths).tolist():
                own = samples[widths == width]
                is_all = len(own) == len(samples)
                ids = _ids(data if is_all else data[np.repeat(widths == width, slice_bytes)], width)
                keys, offsets = _keys(own), np.append(0, np.cumsum(own[:, END] - own[:, START]))
                yield from _in_pieces(patterns, ids, offsets, keys, own[:, START])
                chosen = np.flatnonzero(may_be_cut[keys % size])
                _pile_up(_ends_of(own[chosen], offsets[chosen], ids, patterns.reach), Path(folder), piles)
        for name in os.listdir(folder):
            yield from _in_tokens(patterns, np.fromfile(Path(folder, name), _TOKEN))


def _keys(samples: Array) -> Array:
    return np.asarray(samples[:, SHARD].astype(np.int64) << 32 | samples[:, RECORD])


def _in_pieces(patterns: Patterns, ids: Array, offsets: Array, keys: Array, starts: Array) -> Iterator[Array]:
    """Each piece is of the record that its key names, from its start on."""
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
    own = np.repeat(np.tile(np.arange(len(samples)), 2), counts)
    places = ranges_of(np.append(0 * heads, lengths - tails), counts)
    tokens = np.empty(len(own), _TOKEN)
    tokens["key"], tokens["place"] = _keys(samples)[own], samples[own, START] + places
    tokens["id"] = ids[firsts[own] + places]
    return tokens


def _pile_up(tokens: Array, folder: Path, piles: int) -> None:
    numbers = (tokens["key"] + (tokens["key"] >> 32)) % piles
    order = np.argsort(numbers, kind="stable")
    used, firsts = np.unique(numbers[order], return_index=True)
    for number, own in zip(used.tolist(), np.split(tokens[order], firsts)[1:], strict=True):
        with (folder / str(number)).open("ab") as file:
            file.write(own.tobytes())


def _in_tokens(patterns: Patterns, tokens: Array) -> Iterator[Array]:
    """Put single tokens back into pieces of their records."""
    tokens = tokens[np.lexsort([tokens["place"], tokens["key"]])]
    keys, places = tokens["key"], tokens["place"].astype(np.int64)
    is_new = (np.diff(keys, prepend=-1) != 0) | (np.diff(places, prepend=-1) != 0)
    keys, places, ids = keys[is_new], places[is_new], tokens["id"][is_new]
    firsts = np.flatnonzero((np.diff(keys, prepend=-1) != 0) | (np.diff(places, prepend=-1) != 1))
    return _in_pieces(patterns, ids, np.append(firsts, len(ids)), keys[firsts], places[firsts])
