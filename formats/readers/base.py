"""The interface between ingest and the readers.

A reader is given a `DataFile`. A `RecordFormat` yields `Chunk`s, which worker threads decode into `Records`.
A `TokenFormat` returns a `TokenLayout`, which says where the tokens lie in the file.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.ranged_file import open_by_range
from planfeed.formats.storage.remote import Remote

RECORD_OVERHEAD = 64  # bytes added to each record's size, so that a chunk of tiny records is bounded
# Tokens in a record of a flat file that has no boundaries. It is not `seq_len`, because record numbers decide
# the holdout, which must be the same at any row length.
DEFAULT_RECORD_LENGTH = 8192

# One value for each record: an Arrow array where the format has them, else Python values.
Column: TypeAlias = "pa.Array | list[Any]"
# What a column should hold, for formats that store no types.
Kind: TypeAlias = Literal["text", "tokens", "value", "optional", "optional text", "scalar"]
OPTIONAL = ("optional", "optional text")  # a value, or a text, that a record may lack
# The columns to read. A name may be a dotted path.
Wanted: TypeAlias = Mapping[str, Kind]
# As the only wanted name, this asks for every column. A format without a schema gives each record as a dict.
WHOLE_RECORD = "\0"
# Before a wanted name, with the kind "scalar", this asks for a column that is stored beside the shard. Such a
# column makes no record bad. A format with a schema leaves it out if the file lacks it. Other formats give
# `ABSENT` for a record that lacks it, and a `RecordError` for a value that cannot be read.
STORED = "\1"
ABSENT = object()
# Why records are bad, by their position in a batch.
Faults: TypeAlias = dict[int, str]
# The name, encoding and fixed size (or None) of each column, as an MDS index gives them.
Schema: TypeAlias = tuple[tuple[str, str, int | None], ...]


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the config says about a file's format. docs/data-files.md explains each key."""

    dtype: str | None = None
    separator: int | None = None
    record_length: int | None = None
    records: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    quotes: bool | None = None
    schema: Schema | None = None
    encoding: str | None = None
    records_key: str | None = None


@dataclass(frozen=True)
class DataFile:
    """A file to read, with its limits, and callbacks for memory, progress and downloads."""

    path: Location
    options: Options
    max_record_bytes: int
    max_row_group_bytes: int
    room: int  # the bytes that a buffer or a chunk may take without a call of `hold`
    hold: Callable[[str, int], None] = lambda *_: None  # reserves bytes for the named buffer; 0 frees them
    advance: Callable[[float], None] = lambda _: None  # reports the fraction of the file that has been read
    parts: Sequence[Location] = ()  # the files that make up this one: see `Format.parts`
    copy: Callable[[Location], Location] = lambda part: part  # a part's local path; a URL is downloaded once
    fetch: Callable[[Remote, int, int], bytes] = Remote.read  # a checked byte range of a part at a URL
    note: Callable[[str], None] = lambda _: None  # adds one to the summary's count of this name
    by_range: bool = False  # The file is at a URL and only its start is wanted, so it must not be downloaded.

    def open(self) -> BinaryIO:
        if self.by_range:
            assert isinstance(self.path, Remote)
            return open_by_range(self.path)
        return self.local().open("rb")

    def local(self) -> Location:
        """The local path from which to read the whole file. Messages should name `path` instead."""
        return self.copy(self.path)

    @property
    def chunk_bytes(self) -> int:
        """About how much to hand to a worker at once."""
        return self.room // 4

    @property
    def chunk_numbers(self) -> int:
        """How many int64 fit in `chunk_bytes`."""
        return self.chunk_bytes // 8

    def admit(self, size: int, what: str) -> None:
        """Check `size` bytes of one record against the limit, and reserve memory for them."""
        if size > self.max_record_bytes:
            raise self.too_large(what, "max_record_bytes")
        self.hold("a record", 2 * size)  # Its chunks and their joined copy exist at the same time.

    def damaged(self, problem: object) -> PlanfeedError:
        reason = str(problem).strip().rstrip(".")
        return PlanfeedError(f"{self.path} is damaged or cut short: {reason}. Copy or write it again.")

    def too_large(self, what: str, setting: str) -> PlanfeedError:
        limit = getattr(self, setting)
        return PlanfeedError(
            f"{self.path}: {what} is larger than limits.{setting}, {limit:,} bytes. "
            "Raise that limit if the file is what you meant."
        )


@dataclass(frozen=True)
class Records:
    """Consecutive records of a file. The values of one that has a fault must not be used."""

    count: int
    columns: Mapping[str, Column]
    faults: Mapping[int, str] = field(default_factory=dict)
    lines: Sequence[int] | None = None  # in a text file, the line where each record starts, from 1


@dataclass(frozen=True)
class Chunk:
    """Consecutive records that are not yet decoded. One thread finds chunks, and any thread decodes them."""

    decode: Callable[[], Records]
    size: int  # in bytes, decompressed


@dataclass(frozen=True)
class Declared:
    """A file, and what a config, an o41 manifest or an index says of it."""

    path: Location
    rows: int | None = None
    size_bytes: int | None = None
    etag: str | None = None
    hashes: Mapping[str, str] = field(default_factory=dict)  # by hashlib's or xxhash's name
    schema: Schema | None = None


@dataclass(frozen=True, kw_only=True)
class Format:
    """How to recognise a format's files."""

    suffixes: tuple[str, ...]
    # Whether a file is in this format, where only the files beside it show that. It overrides `suffixes`.
    claims: Callable[[Location], bool] = lambda _: False
    options: tuple[str, ...] = ()  # the keys of `Options` that the format uses
    # Readers of the index files that list a folder's data, by file name. A reader returns None if the file
    # only has that name, and is no such index.
    indexes: Mapping[str, Callable[[Location], list[Declared] | None]] = field(default_factory=dict)
    # Given any part of a data file, such as Megatron's .idx, all its parts. The last holds the records.
    parts: Callable[[Location], list[Location]] = lambda path: [path]
    named_by: int = -1  # the index of the part whose name is used in messages and plans


@dataclass(frozen=True, kw_only=True)
class RecordFormat(Format):
    """A format whose records have named columns."""

    # The names and dotted paths near the start of a file, or None if it has no readable record there.
    columns: Callable[[DataFile], list[str] | None]
    read: Callable[[DataFile, Wanted], Iterator[Chunk]]
    advice: str = ""  # added to the error when a wanted column is not found
    is_untyped: bool = False  # whether every value is text, which may spell a number


@dataclass(frozen=True)
class TokenLayout:
    """Tokens that lie end to end in a file."""

    path: Location
    dtype: np.dtype[Any]
    first_byte: int
    tokens: int
    lengths: Callable[[], Iterator[Array]]  # yields the records' lengths, in chunks
    mask: Location | None = None  # a byte for each token, 1 if it is a target
    is_cut_by_default: bool = False  # Nothing ends its records, so they have DEFAULT_RECORD_LENGTH tokens.


@dataclass(frozen=True, kw_only=True)
class TokenFormat(Format):
    """A format that training can map as it is."""

    layout: Callable[[DataFile], TokenLayout]
