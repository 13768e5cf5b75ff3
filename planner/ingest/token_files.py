"""Ingest of files that hold bare tokens: indexed in place, or read as records if their tokens must change."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cache, partial

import msgspec
import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers.base import (
    RECORD_OVERHEAD,
    Chunk,
    DataFile,
    Records,
    TokenFormat,
    TokenLayout,
    Wanted,
)
from planfeed.formats.readers.tokens.flat import read_head, read_tokens
from planfeed.formats.shards.shard import MAX_TOKEN_ID, Payload, ShardWriter
from planfeed.formats.storage.locations import Location
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.ingested_file import CUT_BY_DEFAULT
from planfeed.planner.ingest.job import FileJob, ShardSpec
from planfeed.planner.ingest.recipe import Recipe, make_recipe
from planfeed.planner.ingest.record_files import copy_records
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.versions import raised_versions

_MASK_COLUMN = "loss_mask"


class _Outline(msgspec.Struct, frozen=True):
    """The facts of a file's layout that decide its shard. The store remembers them for the next run."""

    dtype: str
    first_byte: int
    is_masked: bool
    is_cut_by_default: bool
    digest: str  # of the file's size and header. Under `identity: index`, it stands for the content.


def spec_of_token_file(job: FileJob, reader: TokenFormat) -> ShardSpec:
    file = job.file
    access = job.access
    *sidecars, path = file.parts
    size = access.stamps[path].size
    layout = cache(partial(reader.layout, job.data))  # Read only if the store lacks an answer or the shard.
    read_as = [file.format, msgspec.to_builtins(file.options), *raised_versions(file.format).items()]
    found = access.recall("outline", None, lambda: msgspec.to_builtins(_outline_of(layout(), size)), *read_as)
    outline = msgspec.convert(found, _Outline)
    recipe = recipe_of_token_file(file, outline.dtype, job.resources, is_masked=outline.is_masked)

    # A file that is copied, or searched for a separator, is read in full anyway. Its shard then depends on
    # its tokens, so it is identified by them even under `identity: index`.
    by_index = file.settings.identity == "index" and recipe.keeps_tokens and file.options.separator is None
    id_check = _IdCheck(outline)
    if by_index:
        digest = outline.digest
    else:
        digest = access.recall("digest", path, lambda: access.hashes(path, id_check)[0])
    origin = digest_of([*map(access.digest, sidecars), digest])
    notes = (CUT_BY_DEFAULT,) if outline.is_cut_by_default else ()
    if not recipe.keeps_tokens:
        copy = partial(
            copy_records, job, recipe, lambda data, wanted: as_chunks(layout(), data, wanted), None
        )
        return ShardSpec(origin, recipe, copy, notes=notes)

    def write_index(writer: ShardWriter) -> Array | None:
        page_hashes = None if by_index else access.hashes(path, id_check)[1]
        _index_in_place(job.data, layout(), writer, by_index=by_index)
        id_check.raise_if_failed(path)
        return page_hashes

    width = np.dtype(outline.dtype).itemsize
    payload = Payload(digest, size, width, outline.first_byte, in_place=True, hashed=not by_index)
    return ShardSpec(origin, recipe, write_index, payload, notes)


def recipe_of_token_file(file: ListedFile, dtype: str, resources: Resources, *, is_masked: bool) -> Recipe:
    if file.options.dtype not in (None, dtype):
        raise PlanfeedError(
            f"{file.path} says that it holds {dtype}, and `dtype` is {file.options.dtype}. Leave `dtype` out."
        )
    if file.settings.preprocess:
        raise PlanfeedError(f"{file.path} holds bare tokens, and `preprocess` maps records. Unset it there.")
    columns = [file.settings.tokens or "tokens", *([_MASK_COLUMN] if is_masked else [])]
    return make_recipe(file, columns, resources)


def _outline_of(layout: TokenLayout, size: int) -> _Outline:
    digest = digest_of("index", size, read_head(layout.path, layout.first_byte).hex())
    return _Outline(layout.dtype.name, layout.first_byte, bool(layout.mask), layout.is_cut_by_default, digest)


class _IdCheck:
    """Looks for a value that is no token id while a file is hashed, which saves a second reading."""

    def __init__(self, outline: _Outline) -> None:
        self._dtype = np.dtype(outline.dtype).newbyteorder("<")
        self._first_byte = outline.first_byte
        self._rest = b""  # the start of a token that the previous chunk ended in
        self._problem: str | None = None

    def __call__(self, at: int, data: memoryview) -> None:
        """Check the chunk that starts at byte `at`."""
        if at == 0:  # A failed reading starts again.
            self._rest = b""
            self._problem = None
        if self._problem or self._dtype in (np.uint8, np.uint16):  # In these, every value is an id.
            return
        width = self._dtype.itemsize
        body = data[max(0, self._first_byte - at) :]
        body = memoryview(self._rest + body) if self._rest else body
        ids = np.frombuffer(body, self._dtype, len(body) // width)
        self._rest = bytes(body[ids.nbytes :])
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) <= MAX_TOKEN_ID:
            position = int(np.argmax((ids < 0) | (ids > MAX_TOKEN_ID)))
            self._problem = f"token {max(0, at - self._first_byte) // width + position}: {ids[position]}"

    def raise_if_failed(self, path: Location) -> None:
        if self._problem:
            raise PlanfeedError(
                f"{path}, {self._problem} is not a token id. The file is damaged, its ids overflowed when it "
                f"was written, or they are not {self._dtype.name}."
            )


def _index_in_place(file: DataFile, layout: TokenLayout, writer: ShardWriter, *, by_index: bool) -> None:
    """Write the records' lengths. The tokens stay in the data file."""
    for lengths in layout.lengths():
        writer.add_lengths(lengths)
    if file.options.separator is not None and writer.records == 1:
        is_ended = read_tokens(file, layout, layout.tokens - 1, layout.tokens)[0] == file.options.separator
        writer.notes["files_that_never_hold_the_separator"] = int(not is_ended)
    writer.notes["files_identified_by_index_only"] = int(by_index)


def as_chunks(layout: TokenLayout, file: DataFile, wanted: Wanted) -> Iterator[Chunk]:
    """Read a file of tokens as chunks of records, as a reader of records would give them."""
    mask = layout.mask and dataclasses.replace(layout, path=layout.mask, dtype=np.dtype("u1"), first_byte=0)

    def decode(offsets: Array) -> Records:
        start, end = int(offsets[0]), int(offsets[-1])
        columns = {}
        for name in wanted:
            values = read_tokens(file, mask if mask and name == _MASK_COLUMN else layout, start, end)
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
        end = offsets[-1]
        records += len(lengths)
