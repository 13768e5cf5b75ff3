"""What a reader is given, and what it gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote

RECORD_OVERHEAD = 64  # bytes that a record counts beyond its own, so that a chunk of tiny ones is small too
# Not `seq_len`: record numbers decide the holdout, which must be the same at any row length.
DEFAULT_RECORD_LENGTH = 8192

# One value for each record: an Arrow array where the format has them, else Python values.
Column: TypeAlias = "pa.Array | list[Any]"
# The columns to read, and what each should hold, for formats that do not say. A name may be a dotted path.
# An optional column is a value, or None where a record lacks it.
Kind: TypeAlias = Literal["text", "tokens", "value", "optional"]
Wanted: TypeAlias = Mapping[str, Kind]
# Wanted alone, this asks for every column. Where records may differ in their columns, each comes as a dict.
WHOLE_RECORD = "\0"
# Why records are bad, by their place in a batch.
Faults: TypeAlias = dict[int, str]
# The name, encoding and fixed size of each column, where an index gives them.
Schema: TypeAlias = tuple[tuple[str, str, int | None], ...]


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a file does not say of itself. docs/data-files.md explains each key."""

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
    path: Location
    options: Options
    max_record_bytes: int
    max_row_group_bytes: int
    room: int  # the bytes that a buffer or a chunk may have without asking
    hold: Callable[[str, int], None]  # call before the buffer of this name takes this size; 0 frees it
    advance: Callable[[float], None]  # call with the share of the file that has been read
    parts: Sequence[Location] = ()  # as the format's `parts` gave them
    copy: Callable[[Location], Location] = lambda part: part  # a part at a URL, downloaded once
    fetch: Callable[[Remote, int, int], bytes] = Remote.read  # a range of one, checked
    note: Callable[[str], None] = lambda _: None  # call to count one more under this name in the summary

    def local(self) -> Location:
        """From where to read the whole file. Messages name `path`."""
        return self.copy(self.path)

    @property
    def chunk_bytes(self) -> int:
        """About how much to hand to a worker at once."""
        return self.room // 8

    @property
    def chunk_numbers(self) -> int:
        """As many int64 as that holds."""
        return self.chunk_bytes // 8

    def admit(self, size: int, what: str) -> None:
        """Call before holding `size` bytes of one record."""
        if size > self.max_record_bytes:
            raise self.too_large(what, "max_record_bytes")
        self.hold("a record", 2 * size)  # its pieces, and the whole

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
    """Consecutive records of a file. One that cannot be read has None in each column."""

    count: int
    columns: Mapping[str, Column]
    faults: Mapping[int, str] = field(default_factory=dict)
    lines: Sequence[int] | None = None  # where each starts, from 1, in a text file


@dataclass(frozen=True)
class Chunk:
    """Some records, not yet decoded: a reader finds them in turn, and any thread decodes them."""

    decode: Callable[[], Records]
    size: int  # in bytes, decompressed


@dataclass(frozen=True)
class Declared:
    """A file, and what a config, a manifest or an index says of it."""

    path: Location
    rows: int | None = None
    size_bytes: int | None = None
    etag: str | None = None
    hashes: Mapping[str, str] = field(default_factory=dict)  # by hashlib's or xxhash's name
    schema: Schema | None = None


@dataclass(frozen=True, kw_only=True)
class Format:
    suffixes: tuple[str, ...]
    claims: Callable[[Location], bool] = lambda _: False  # for files that only their neighbours identify
    options: tuple[str, ...] = ()  # those that it reads
    # By the name of a file that lists its folder's data: what it lists, or None if it is no such index.
    indexes: Mapping[str, Callable[[Location], list[Declared] | None]] = field(default_factory=dict)
    # All the files of the data file that a path belongs to. The last holds the records.
    parts: Callable[[Location], list[Location]] = lambda path: [path]
    named_by: int = -1  # the part that messages and plans call it by


@dataclass(frozen=True, kw_only=True)
class RecordFormat(Format):
    """A format whose records have named columns."""

    # The names and dotted paths near the start of a file, or None if it has no readable record there.
    columns: Callable[[DataFile], list[str] | None]
    read: Callable[[DataFile, Wanted], Iterator[Chunk]]
    advice: str = ""  # for one who finds other columns than expected


@dataclass(frozen=True)
class TokenLayout:
    """Tokens that lie end to end in a file."""

    path: Location
    dtype: np.dtype[Any]
    first_byte: int
    tokens: int
    lengths: Callable[[], Iterator[Array]]  # of the records, some at a time
    mask: Location | None = None  # a byte for each token, 1 if it is a target
    is_cut_by_default: bool = False  # into records of DEFAULT_RECORD_LENGTH, since nothing else ends them


@dataclass(frozen=True, kw_only=True)
class TokenFormat(Format):
    """A format that training can map as it is."""

    layout: Callable[[DataFile], TokenLayout]
