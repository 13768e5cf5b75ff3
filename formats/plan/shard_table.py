"""A plan's table of shards: shards.npy for kernels, and for each entry a line of shards.jsonl."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import NoReturn, Self

import msgspec
import numpy as np
import xxhash

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.plan.exclusions import exclusions_of, joined_exclusions
from planfeed.formats.shards.shard import StoredColumn
from planfeed.formats.storage.npy import NpyFile, map_file
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import rereading

# One entry of shards.npy. The checksum covers the other fields and the shard's line in shards.jsonl.
SHARD_ENTRY = np.dtype(
    [
        ("source", "<i8"),  # the source's number
        ("source_key", "<i8"),  # a hash of the source's name
        ("content", "<i8"),  # a hash of the shard's content
        ("tokens", "<i8"),
        ("width", "<i8"),  # bytes a token
        ("masked", "<i8"),  # whether the payload holds `~id` for a token that is no target
        ("first_byte", "<i8"),  # of the tokens, in the payload's file
        ("size", "<i8"),  # of the payload's file, in bytes
        ("line_start", "<i8"),  # the byte range of the shard's line
        ("line_end", "<i8"),
        ("checksum", "<i8"),
    ]
)

SHARD_LINES = "shards.jsonl"

_SHARDS_AT_ONCE = 64  # from a table that is read by range
# In format version 1 a line ends with its shard's exclusions. No JSON string can hold these bare quotes.
_EXCLUDED = b', "excluded": '


class ShardLine(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of shards.jsonl. A path that is no URL starts at the plan's data folder."""

    source: str
    input: int
    file: str
    key: str
    content: str
    records: int
    payload: str | None = None  # if it is not in the store
    hashed: bool = True  # whether the shard has pages.npy
    columns: dict[str, StoredColumn] = {}  # by name

    @classmethod
    def decode(cls, line: bytes) -> Self:
        # A line of version 1 may list millions of exclusions. Training needs none, so they are not parsed.
        head, is_cut, _ = line.partition(_EXCLUDED)
        return msgspec.convert(json.loads(head + b"}" if is_cut else line), cls)

    def encode(self) -> bytes:
        # The standard library's JSON, because it carries file names that are not valid Unicode.
        return json.dumps(msgspec.to_builtins(self)).encode() + b"\n"


def exclusions_in_lines(lines: Iterable[bytes]) -> Array:
    """The exclusions of a plan of format version 1, whose lines list pairs of a stage and a record."""
    found = []
    for shard, line in enumerate(lines):
        if _EXCLUDED in line:
            pairs = np.array(json.loads(line)["excluded"], np.int64).reshape(-1, 2)
            found.append(exclusions_of(pairs[:, 0], shard, pairs[:, 1]))
    return joined_exclusions(found)


def entry_checksum(entry: Array, line: bytes) -> int:
    """Hash an entry, but for its last field, with its line. The shift makes the result fit in an int64."""
    return xxhash.xxh3_64_intdigest(entry.tobytes()[:-8] + line) >> 1


class ShardTable:
    """A local table is mapped. One at a URL is read by range, in groups, as its shards are asked for."""

    def __init__(self, file: NpyFile, key: int, refuse: Callable[[str, str, str], NoReturn]) -> None:
        self._file = file
        self._key = key
        self._refuse = refuse
        self.lines_file = file.path.with_name(SHARD_LINES)
        # For each group that was read from a URL: where its lines start in shards.jsonl, and their bytes.
        self._groups: dict[int, tuple[int, Array]] = {}
        if isinstance(file.path, Remote):
            self._entries = np.zeros(file.shape, SHARD_ENTRY)  # Pages that stay zero take no memory.
        else:
            self._entries = file.view(map_file(file.path))
            self._text = map_file(self.lines_file)

    def entries(self, numbers: Iterable[int] = ()) -> Array:
        """Return the whole table. At a URL, an entry may be zeros until some call names it in `numbers`."""
        lines = self.lines_file
        if isinstance(lines, Remote):
            groups = {number // _SHARDS_AT_ONCE for number in numbers}
            reads = [partial(self._read_group, lines, each) for each in groups if each not in self._groups]
            in_parallel(partial(rereading, retries=lines.storage.retries), reads)
        return read_only(self._entries)

    def line(self, number: int) -> ShardLine:
        entry = self.entries([number])[number]
        start, text = self._groups[number // _SHARDS_AT_ONCE] if self._groups else (0, self._text)
        return ShardLine.decode(self._checked_line(number, entry, start, text))

    def _read_group(self, lines: Remote, group: int) -> None:
        first = group * _SHARDS_AT_ONCE
        entries = self._file.read(first, min(first + _SHARDS_AT_ONCE, len(self._entries)))
        start = int(entries[0]["line_start"])
        end = int(entries[-1]["line_end"])
        is_inside = 0 <= start <= end <= lines.stat().st_size
        text = np.frombuffer(lines.read(start, end) if is_inside else b"", np.uint8)
        for number, entry in enumerate(entries, first):
            self._checked_line(number, entry, start, text)
        self._entries[first : first + len(entries)] = entries
        self._groups[group] = start, text

    def _checked_line(self, number: int, entry: Array, start: int, text: Array) -> bytes:
        line = text[int(entry["line_start"]) - start : int(entry["line_end"]) - start].tobytes()
        if entry_checksum(entry, line) ^ self._key != entry["checksum"]:
            self._refuse(f"shard {number} does not match its checksum", self._file.path.name, SHARD_LINES)
        return line
