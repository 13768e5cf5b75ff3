"""Ingest of files that hold bare tokens: indexed in place, or read as records if their tokens must change."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers.base import RECORD_OVERHEAD, Chunk, DataFile, Records, TokenLayout, Wanted
from planfeed.formats.readers.tokens.flat import read_head, read_tokens
from planfeed.formats.shards.shard import MAX_TOKEN_ID, ShardWriter
from planfeed.formats.storage.locations import Location

MASK_COLUMN = "loss_mask"


class Outline(msgspec.Struct, frozen=True):
    """What of a file's layout goes into its shard's key. It is remembered, so a second run reads nothing."""

    dtype: str
    first_byte: int
    is_masked: bool
    is_cut_by_default: bool
    digest: str  # what stands for its content under `identity: index`: of its size and its header


def outline_of(layout: TokenLayout, size: int) -> Outline:
    digest = digest_of("index", size, read_head(layout.path, layout.first_byte).hex())
    return Outline(layout.dtype.name, layout.first_byte, bool(layout.mask), layout.is_cut_by_default, digest)


class IdCheck:
    """Watches a file's bytes go by, so that finding a value that is no token id takes no second reading."""

    def __init__(self, outline: Outline) -> None:
        self._dtype, self._first_byte = np.dtype(outline.dtype).newbyteorder("<"), outline.first_byte
        self._rest = b""  # of a token that the last run cut
        self._problem: str | None = None

    def __call__(self, at: int, data: memoryview) -> None:
        if not at:
            self._rest, self._problem = b"", None
        if self._problem or self._dtype in (np.uint8, np.uint16):  # In these, every value is an id.
            return
        width, body = self._dtype.itemsize, data[max(0, self._first_byte - at) :]
        body = memoryview(self._rest + body) if self._rest else body
        ids = np.frombuffer(body, self._dtype, len(body) // width)
        self._rest = bytes(body[ids.nbytes :])
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) <= MAX_TOKEN_ID:
            place = int(np.argmax((ids < 0) | (ids > MAX_TOKEN_ID)))
            self._problem = f"token {max(0, at - self._first_byte) // width + place}: {ids[place]}"

    def raise_if_failed(self, path: Location) -> None:
        if self._problem:
            raise PlanfeedError(
                f"{path}, {self._problem} is not a token id. The file is damaged, its ids overflowed when it "
                f"was written, or they are not {self._dtype.name}."
            )


def index_in_place(file: DataFile, layout: TokenLayout, writer: ShardWriter, *, by_index: bool) -> None:
    for lengths in layout.lengths():
        writer.add_lengths(lengths)
    if file.options.separator is not None and writer.records == 1:
        is_ended = read_tokens(file, layout, layout.tokens - 1, layout.tokens)[0] == file.options.separator
        writer.notes["files_that_never_hold_the_separator"] = int(not is_ended)
    writer.notes["files_identified_by_index_only"] = int(by_index)


def as_chunks(layout: TokenLayout, file: DataFile, wanted: Wanted) -> Iterator[Chunk]:
    mask = layout.mask and dataclasses.replace(layout, path=layout.mask, dtype=np.dtype("u1"), first_byte=0)

    def decode(offsets: Array) -> Records:
        start, end = int(offsets[0]), int(offsets[-1])
        columns = {}
        for name in wanted:
            values = read_tokens(file, mask if mask and name == MASK_COLUMN else layout, start, end)
            columns[name] = pa.LargeListArray.from_arrays(offsets - start, values)
        return Records(len(offsets) - 1, columns)

    end = records = 0
    for lengths in filter(len, layout.lengths()):
        sizes = lengths * layout.dtype.itemsize
        if sizes.max() > file.max_record_bytes:
            raise file.too_large(f"record {records + sizes.argmax()}", "max_record_bytes")
        offsets = np.cumsum(np.append(end, lengths))
        chunk_of = np.cumsum(sizes + RECORD_OVERHEAD) // file.chunk_bytes
        cuts = [0, *np.flatnonzero(np.diff(chunk_of)) + 1, len(lengths)]
        for first, last in itertools.pairwise(cuts):
            yield Chunk(partial(decode, offsets[first : last + 1]), int(sizes[first:last].sum()))
            file.advance(offsets[last] / max(layout.tokens, 1))
        end, records = offsets[-1], records + len(lengths)
