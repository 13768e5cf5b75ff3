"""The catalog's entries: the slice of each kept record, in as few bits as its neighbours allow.

Entries lie in blocks of 128, all of one class of one input. A block's header has the least shard, record and
position among them. An entry has its distance from each of these, and its length. The header also says how
many bits each of those four fields takes in this block, so any slice fits, and any entry is found without
a search. Consecutive records of web text take about 7 bits for the record, 17 for the position, 13 for the
length and none for the shard: 5 bytes with their share of the header.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.intrinsics import int64, prefetch
from planfeed.formats.common.jit import helper, inlined_helper, lean_kernel
from planfeed.planner.catalog.scratch_array import GroupedScratch, Scratch
from planfeed.planner.slices import SLICE, length

_BLOCK_BITS = 7
_BLOCK = 1 << _BLOCK_BITS  # entries
WAITING_BYTES = _BLOCK * SLICE.itemsize  # in memory, for each class of the input that is being written
_BLOCKS_AT_ONCE = 512
_MOST_BLOCK_WORDS = _BLOCK * (32 + 32 + 63 + 32) // 64
_READ_AT_ONCE = 1 << 16  # entries
_WORD_BYTES = 8

_HEADER = np.dtype(
    [
        ("first_word", "i8"),
        ("position", "i8"),
        ("shard", "u4"),
        ("record", "u4"),
        # It is 0, except where an input of a single record holds out its tail. So a block has only one.
        ("start", "u4"),
        # An entry begins with its shard. These are the bits at which its other fields begin, and its size.
        *((name, "u1") for name in ("record_at", "position_at", "length_at", "bits")),
    ]
)
_HEADER_BYTES = _HEADER.itemsize


class Entries(NamedTuple):
    """Entry i is in block `i // 128`. A class starts a block, so the numbers after its last may be unused."""

    headers: Array  # of _HEADER, by block
    words: Array  # of int64. A block's entries lie end to end, from the lowest bit of its first word on.

    def chunks(self, first: int, count: int) -> Iterator[Array]:
        """The slices of some consecutive entries of one class, a chunk at a time."""
        for start in range(first, first + count, _READ_AT_ONCE):
            slices = np.empty(min(_READ_AT_ONCE, first + count - start), SLICE)
            _read_consecutive(self, start, slices)
            yield slices


NO_ENTRIES = Entries(read_only(np.zeros(0, _HEADER)), read_only(np.zeros(0, np.int64)))


class _Blocks(NamedTuple):
    """Room for the blocks that one call of the kernel finishes."""

    headers: Array
    classes: Array
    words: Array


class EntryWriter(ExitStack):
    """Writes entries to scratch files in `folder`. Blocks stay where they are written: only headers move."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._headers = self.enter_context(Scratch(folder, _HEADER))
        self._words = self.enter_context(Scratch(folder, np.int64))
        self._finished = _Blocks(
            headers=np.empty(_BLOCKS_AT_ONCE, _HEADER),
            classes=np.empty(_BLOCKS_AT_ONCE, np.int64),
            words=np.empty(_BLOCKS_AT_ONCE * _MOST_BLOCK_WORDS + 1, np.int64),
        )

    def add_input(self, chunks: Iterable[tuple[Array, Array]], classes: int) -> list[int]:
        """Write an input's kept records, and return the number of the first entry of each class.

        A chunk has slices in the order of shard and record, and their classes as int32 if there are several.
        """
        first_block = self._headers.count
        if classes == 1:
            self._write_blocks(chunks, classes, lambda headers, _: self._headers.append(headers))
            return [first_block * _BLOCK]
        with GroupedScratch(self._folder, _HEADER, classes) as by_class:
            self._write_blocks(chunks, classes, by_class.append)
            self._headers.append(by_class.finish())
            return [(first_block + block) * _BLOCK for block in by_class.first_positions().tolist()]

    def finish(self) -> Entries:
        self._words.append(np.zeros(2, np.int64))  # Reading a field touches the word after it.
        return Entries(self._headers.finish(), self._words.finish())

    def _write_blocks(
        self, chunks: Iterable[tuple[Array, Array]], classes: int, add_headers: Callable[[Array, Array], None]
    ) -> None:
        """Write each block's words once it is full, or at the end, and hand on its header and its class."""
        waiting = np.empty((classes, _BLOCK), SLICE)
        sizes = np.zeros(classes, np.int64)
        finished = self._finished

        def write_some(slices: Array, slice_classes: Array) -> int:
            taken, blocks, words = _fill_blocks(slices, slice_classes, waiting, sizes, finished)
            finished.headers["first_word"][:blocks] += self._words.count
            self._words.append(finished.words[:words])
            add_headers(finished.headers[:blocks], finished.classes[:blocks])
            return taken

        for slices, slice_classes in chunks:
            done = 0
            while done < len(slices):
                done += write_some(slices[done:], slice_classes[done:])
        while sizes.any():
            write_some(np.zeros(0, SLICE), np.zeros(0, np.int32))


@lean_kernel
def _fill_blocks(
    slices: Array, classes: Array, waiting: Array, sizes: Array, out: _Blocks
) -> tuple[int, int, int]:
    """Add slices to those `waiting` in their classes, and encode each full block, until `out` is full.

    Given no slices, it encodes the blocks that are not full. Returns the slices taken, and the blocks and
    words in `out`.
    """
    taken = blocks = words = number = 0
    while blocks < len(out.headers):
        if len(slices):
            taken, number = _fill_one(slices, classes, taken, waiting, sizes)
            if sizes[number] < _BLOCK:
                break
        else:
            while number < len(sizes) and sizes[number] == 0:
                number += 1
            if number == len(sizes):
                break
        _describe(waiting[number], sizes[number], out.headers[blocks])
        out.headers[blocks]["first_word"] = words
        words = _encode(waiting[number], sizes[number], out.headers[blocks], out.words)
        out.classes[blocks] = number
        sizes[number] = 0
        blocks += 1
    return taken, blocks, words


@helper
def _fill_one(slices: Array, classes: Array, taken: int, waiting: Array, sizes: Array) -> tuple[int, int]:
    """Move slices until a block is full, or none is left. Returns the new `taken`, and the latest class."""
    if not len(classes):
        count = min(_BLOCK - sizes[0], len(slices) - taken)
        given, free = slices[taken:], waiting[0, sizes[0] :]
        for i in range(count):
            free[i] = given[i]
        sizes[0] += count
        return taken + count, 0
    number = 0
    while taken < len(slices) and sizes[number] < _BLOCK:
        number = int64(classes[taken])
        waiting[number, sizes[number]] = slices[taken]
        sizes[number] += 1
        taken += 1
    return taken, number


@helper
def bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@helper
def _describe(slices: Array, count: int, header: Any) -> None:
    """Set the header for the first `count` slices."""
    first, last = slices[0], slices[count - 1]
    record, position = int64(first["record"]), first["position"]
    last_record, last_position = int64(last["record"]), last["position"]
    if first["shard"] != last["shard"]:  # Records and positions rise only within a shard.
        for i in range(count):
            record = min(record, int64(slices[i]["record"]))
            position = min(position, slices[i]["position"])
            last_record = max(last_record, int64(slices[i]["record"]))
            last_position = max(last_position, slices[i]["position"])
    lengths = 0
    for i in range(count):
        lengths |= length(slices[i])
    header["shard"] = first["shard"]
    header["record"] = record
    header["position"] = position
    header["start"] = first["start"]
    header["record_at"] = bit_length(int64(last["shard"]) - int64(first["shard"]))
    header["position_at"] = header["record_at"] + bit_length(last_record - record)
    header["length_at"] = header["position_at"] + bit_length(last_position - position)
    header["bits"] = header["length_at"] + bit_length(lengths)


@inlined_helper
def _field_starts(header: Any) -> tuple[int, int, int, int]:
    return (
        int64(header["record_at"]),
        int64(header["position_at"]),
        int64(header["length_at"]),
        int64(header["bits"]),
    )


@helper
def _encode(slices: Array, count: int, header: Any, words: Array) -> int:
    """Write the first `count` slices where their header says. Returns the index of the next free word."""
    least_shard, least_record, least_position = header["shard"], header["record"], header["position"]
    record_at, position_at, length_at, bits = _field_starts(header)
    bit = header["first_word"] << 6
    word = int64(0)
    for i in range(count):
        shard = int64(slices[i]["shard"]) - int64(least_shard)
        record = int64(slices[i]["record"]) - int64(least_record)
        position = slices[i]["position"] - least_position
        tokens = length(slices[i])
        if bits < 64:  # Nearly always, the whole entry can be written as one field.
            entry = shard | record << record_at | position << position_at | tokens << length_at
            bit, word = _put(words, bit, word, entry, bits)
        else:
            bit, word = _put(words, bit, word, shard, record_at)
            bit, word = _put(words, bit, word, record, position_at - record_at)
            bit, word = _put(words, bit, word, position, length_at - position_at)
            bit, word = _put(words, bit, word, tokens, bits - length_at)
    words[bit >> 6] = word
    return int64((bit + 63) >> 6)


@inlined_helper
def _put(words: Array, bit: int, word: int, value: int, bits: int) -> tuple[int, int]:
    """Write a field at `bit`, into the unfinished `word`. Returns the next bit, and its unfinished word."""
    shift = bit & 63
    word |= value << shift
    words[np.uint64(bit >> 6)] = word
    return bit + bits, word if shift + bits < 64 else value >> 1 >> (63 - shift)


@inlined_helper
def _get(words: Array, bit: int, bits: int) -> int:
    """The field of so many bits at `bit`. Unsigned indexes spare numba's test for negative ones."""
    low = np.uint64(words[np.uint64(bit >> 6)]) >> np.uint64(bit & 63)
    high = words[np.uint64((bit >> 6) + 1)] << 1 << (63 - (bit & 63))
    return _lowest(int64(low) | high, bits)


@inlined_helper
def _lowest(value: int, bits: int) -> int:
    return value & ~(-1 << bits)


@inlined_helper
def _first_bit(header: Any, number: int) -> int:
    return int64((header["first_word"] << 6) + (number & (_BLOCK - 1)) * int64(header["bits"]))


@inlined_helper
def read_entry(entries: Entries, number: int, out: Any) -> None:
    """Write the entry with this number to the slice `out`."""
    header = entries.headers[np.uint64(number >> _BLOCK_BITS)]
    record_at, position_at, length_at, bits = _field_starts(header)
    bit = _first_bit(header, number)
    if bits < 64:
        entry = _get(entries.words, bit, bits)
        shard = _lowest(entry, record_at)
        record = _lowest(entry, position_at) >> record_at
        position = _lowest(entry, length_at) >> position_at
        tokens = entry >> length_at
    else:
        shard = _get(entries.words, bit, record_at)
        record = _get(entries.words, bit + record_at, position_at - record_at)
        position = _get(entries.words, bit + position_at, length_at - position_at)
        tokens = _get(entries.words, bit + length_at, bits - length_at)
    out["shard"] = header["shard"] + shard
    out["record"] = header["record"] + record
    out["start"] = header["start"]
    out["end"] = header["start"] + tokens
    out["position"] = header["position"] + position


@inlined_helper
def prefetch_header(entries: Entries, number: int) -> None:
    prefetch(int64(entries.headers.ctypes.data) + (number >> _BLOCK_BITS) * _HEADER_BYTES)


@inlined_helper
def prefetch_entry(entries: Entries, number: int) -> None:
    """Start loading all the words that `read_entry` touches. It reads the entry's header."""
    header = entries.headers[np.uint64(number >> _BLOCK_BITS)]
    bit = _first_bit(header, number)
    address = int64(entries.words.ctypes.data)
    prefetch(address + (bit >> 6) * _WORD_BYTES)
    prefetch(address + (((bit + int64(header["bits"])) >> 6) + 1) * _WORD_BYTES)


@lean_kernel
def _read_consecutive(entries: Entries, first: int, out: Array) -> None:
    for i in range(len(out)):
        read_entry(entries, first + i, out[i])
