"""A shard: one data file in a form that can be mapped. It is a folder in the store.

    shard.json     a `Shard`
    offsets.npy    int64 [records + 1]: record i is tokens offsets[i]:offsets[i + 1] of the payload
    targets.npy    int64 [spans, 2], if masked: the sorted ranges of tokens that are targets
    sequences.npy  int64, if any record has several sequences: where each but its first starts, sorted
    skipped.jsonl  if any record was bad: one `BadRecord` a line. Those records are empty
    pages.npy      int64 [pages]: the hash of each page of the payload, xor the key of the shard's content
    payload.bin    the tokens, little-endian; absent if the data file itself is the payload

A masked payload is int32 and holds `~id` for a token that is no target, so that training needs one
range of bytes for a slice and planning needs none.

With fields, a record is one "token" of `Payload.width` bytes: its fields in C order, end to end.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of, key_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.pages import PAGES, PayloadHasher
from planfeed.formats.storage.checked_json import read_checked_json, write_checked_json
from planfeed.formats.storage.digests import file_digest, map_checked
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.npy import NpyFile, NpyWriter, npy_header
from planfeed.formats.storage.retry import CorruptError

FORMAT_VERSION = 1
SHARD_FILE = "shard.json"
PAYLOAD = "payload.bin"
OFFSETS = "offsets.npy"
TARGETS = "targets.npy"
SEQUENCES = "sequences.npy"
SKIPPED = "skipped.jsonl"
INDEX_FILES = (OFFSETS, TARGETS, SEQUENCES, SKIPPED)  # those that `Shard.digests` may name
SHARD_FILES = (SHARD_FILE, *INDEX_FILES, PAGES, PAYLOAD)
MAX_TOKEN_ID = 2**31 - 1
_WORTH_A_WRITE = 1 << 16  # bytes
_HASHES_AT_ONCE = 1 << 16
_INT64 = np.dtype("<i8")
FIELD_DTYPES: dict[str, np.dtype[Any]] = {
    "i32": np.dtype("<i4"),
    "i64": np.dtype("<i8"),
    "f32": np.dtype("<f4"),
    "f64": np.dtype("<f8"),
    "bool": np.dtype("?"),
}


class Payload(msgspec.Struct, frozen=True):
    """Where in a file the tokens are."""

    digest: str
    size: int  # of the whole file, in bytes
    width: int  # bytes a token
    first_byte: int = 0
    in_place: bool = False  # whether the payload is the user's data file, not a file of the store
    hashed: bool = True  # False under `identity: index`: then `digest` is not that of the file's bytes


class Shard(msgspec.Struct, frozen=True, kw_only=True):
    """What shard.json holds."""

    format_version: int = FORMAT_VERSION
    content: str  # a digest of the tokens and their meaning, whatever file they came from
    origin: str  # a digest of the bytes of the data file
    recipe: dict[str, Any]
    records: int
    tokens: int
    masked: bool
    spans: int  # the target ranges in targets.npy
    payload: Payload
    digests: dict[str, str]  # of the index files
    pages: str | None  # the digest of pages.npy, which only a payload that is hashed has
    notes: dict[str, int]  # what ingest left out or changed, by reason


ColumnType: TypeAlias = Literal["null", "bool", "int64", "uint64", "float32", "float64", "text"]


class StoredColumn(msgspec.Struct, frozen=True):
    """A column beside a shard, as a plan refers to it. columns.py reads it."""

    key: str
    digest: str  # of its values
    type: ColumnType  # in its input, which is the same for all files there


class BadRecord(msgspec.Struct, frozen=True):
    record: int
    line: int | None
    reason: str

    def __str__(self) -> str:
        where = f"record {self.record}" if self.line is None else f"line {self.line} (record {self.record})"
        return f"{where}: {self.reason}"


@dataclass(frozen=True)
class Index:
    """A shard's offsets.npy, targets.npy and sequences.npy. A file that it lacks gives an empty array."""

    offsets: Array
    targets: Array
    sequence_starts: Array


class ShardWriter:
    """Fills a draft folder with records, in bounded memory."""

    def __init__(self, folder: Path, *, masked: bool, width: int | None = None) -> None:
        """`width` is the size of a record of fields."""
        self.records = 0
        self.notes: Counter[str] = Counter()
        self._folder = folder
        self._tokens = 0
        self._width = width
        self._dtype = np.dtype("<i4" if masked else "<u2")
        self._targets = NpyWriter(folder / TARGETS, "<i8", 2) if masked else None
        self._sequences: NpyWriter | None = None
        self._offsets = NpyWriter(folder / OFFSETS, "<i8")
        self._offsets.append(np.zeros(1))
        self._payload = _PayloadWriter(folder / PAYLOAD)

    def add(
        self,
        lengths: Array,
        tokens: Array,
        is_target: Array | None = None,
        sequence_starts: Array | None = None,
    ) -> None:
        """Add records whose tokens lie end to end in `tokens`.

        `sequence_starts` are the sorted positions in `tokens` where a record's later sequences start.
        """
        ends = np.cumsum(lengths)
        if sequence_starts is not None and len(sequence_starts):
            self._sequences = self._sequences or NpyWriter(self._folder / SEQUENCES, "<i8")
            self._sequences.append(self._tokens + sequence_starts.astype(np.int64))
            ends = np.concatenate([ends, sequence_starts])
        if self._targets is not None:
            assert is_target is not None
            self._add_targets(self._targets, ends, is_target)
            tokens = np.where(is_target, tokens, ~tokens.astype(np.int32))
        elif self._dtype.itemsize == 2 and tokens.itemsize > 2 and tokens.max(initial=0) > 0xFFFF:
            self._widen()
        self._payload.append(np.ascontiguousarray(tokens, self._dtype))
        self.add_lengths(lengths)

    def add_rows(self, is_good: Array, rows: Array) -> None:
        """Add records of fields. `rows` holds the bytes of the good ones."""
        self._payload.append(rows.ravel())
        self.add_lengths(is_good)

    def add_lengths(self, lengths: Array) -> None:
        """Add records whose tokens are already in the payload."""
        self._offsets.append(self._tokens + np.cumsum(lengths, dtype=np.int64))
        self._tokens += int(lengths.sum(dtype=np.int64))
        self.records += len(lengths)

    def list_bad(self, bad: list[BadRecord]) -> None:
        if bad:
            with (self._folder / SKIPPED).open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(bad))
            self.notes["bad_records"] += len(bad)

    def finish(
        self,
        origin: str,
        recipe: Mapping[str, Any],
        meaning: object,
        payload: Payload | None = None,
        pages: Array | None = None,
    ) -> None:
        """Finish the files, and write shard.json.

        `meaning` is what the ids stand for, such as a tokenizer's digest. `payload` and the hashes of its
        `pages` are given for a file that is read in place.
        """
        for writer in filter(None, [self._offsets, self._targets, self._sequences]):
            writer.finish()
        digests = {p.name: file_digest(p) for p in sorted(self._folder.iterdir()) if p.stem != "payload"}
        hashes: Iterable[Array] | None = None
        if payload is None:
            payload = Payload(self._payload.finish(), self._payload.size, self._width or self._dtype.itemsize)
            hashes = self._payload.take_hashes()
        elif pages is not None:
            hashes = (pages[at : at + _HASHES_AT_ONCE] for at in range(0, len(pages), _HASHES_AT_ONCE))
        boundaries = [digests[name] for name in (OFFSETS, SEQUENCES) if name in digests]
        content = digest_of(payload.digest, payload.width, *boundaries, meaning)
        shard = Shard(
            content=content,
            origin=origin,
            recipe=dict(recipe),
            records=self.records,
            tokens=self._tokens,
            masked=self._targets is not None,
            spans=self._targets.count if self._targets else 0,
            payload=payload,
            digests=digests,
            pages=None if hashes is None else self._write_pages(hashes, content),
            notes={reason: count for reason, count in sorted(self.notes.items()) if count},
        )
        write_checked_json(self._folder / SHARD_FILE, shard)

    def _write_pages(self, hashes: Iterable[Array], content: str) -> str:
        """Write pages.npy, and return its digest.

        Each hash is xored with a key of the content, so that another shard's payload fails its check even
        if that shard's pages.npy was copied with it.
        """
        writer = NpyWriter(self._folder / PAGES, "<i8")
        for some in hashes:
            writer.append(some ^ key_of(content))
        writer.finish()
        return file_digest(self._folder / PAGES)

    def _add_targets(self, writer: NpyWriter, ends: Array, is_target: Array) -> None:
        # Runs break at each sequence's end, so the file does not depend on how records were batched.
        joined = np.zeros(len(is_target) + 1, bool)  # token i carries on the run of token i - 1
        joined[1:-1] = is_target[1:] & is_target[:-1]
        joined[ends] = False
        runs = [np.flatnonzero(is_target & ~joined[:-1]), np.flatnonzero(is_target & ~joined[1:]) + 1]
        writer.append(self._tokens + np.stack(runs, axis=1))

    def _widen(self) -> None:
        """Rewrite the payload so far as int32, for an id that does not fit in uint16."""
        path = self._folder / PAYLOAD
        path.touch()
        narrow = path.replace(self._folder / "narrow")
        self._dtype = np.dtype("<i4")
        self._payload = _PayloadWriter(path)
        for tokens in _drain(narrow, "<u2"):
            self._payload.append(tokens.astype(self._dtype))


class _PayloadWriter:
    """Hashes a payload as it grows, so that it need not be read again. It makes no file until it is used."""

    def __init__(self, path: Path) -> None:
        self.size = 0
        self._path = path
        self._hashes = path.with_suffix(".hashes")
        self._hashes.unlink(missing_ok=True)
        self._waiting = bytearray()  # hashes that are not yet in their file
        self._hasher = PayloadHasher(self._waiting.extend)

    def append(self, values: Array) -> None:
        with self._path.open("ab") as file:
            file.write(values.data)
            # Linux starts writing the new pages out, so the final fsync has little to do. It frees those that
            # are written, so the payload reuses a few pages, and pushes no data file out of the page cache.
            if hasattr(os, "posix_fadvise") and values.nbytes >= _WORTH_A_WRITE:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._hasher.add(values.data)
        self.size += values.nbytes
        if len(self._waiting) >= _WORTH_A_WRITE:
            self._save_hashes()

    def finish(self) -> str:
        """Return the payload's digest."""
        self._path.touch()
        return self._hasher.finish()

    def take_hashes(self) -> Iterator[Array]:
        self._save_hashes()
        return _drain(self._hashes, "<i8")

    def _save_hashes(self) -> None:
        with self._hashes.open("ab") as file:
            file.write(self._waiting)
        self._waiting.clear()


def _drain(path: Path, dtype: str) -> Iterator[Array]:
    """Yield a file's values in chunks, and then delete the file."""
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            yield np.frombuffer(block, dtype)
    path.unlink()


def read_shard(folder: Location, *, needs_payload: bool = True) -> Shard:
    """Read shard.json. With `needs_payload`, check that a payload in the store has the right size."""
    shard = read_checked_json(folder / SHARD_FILE, Shard, FORMAT_VERSION, remedy_for(folder))
    path = folder / PAYLOAD
    is_expected = needs_payload and not shard.payload.in_place
    if is_expected and not (path.is_file() and path.stat().st_size == shard.payload.size):
        raise PlanfeedError(f"{path} is missing or has changed size. {remedy_for(folder)}")
    return shard


def read_index(folder: Location, shard: Shard) -> Index:
    """Map a shard's index, after checking its content."""
    files = {name: _checked(folder, shard, name) for name in shard.digests}

    def view(name: str, *shape: int) -> Array:
        return NpyFile(folder / name, _INT64, shape, remedy_for(folder)).view(files[name])

    targets = view(TARGETS, shard.spans, 2) if shard.masked else np.zeros((0, 2), np.int64)
    sequence_starts = np.zeros(0, np.int64)
    if SEQUENCES in files:
        sequence_starts = view(SEQUENCES, (len(files[SEQUENCES]) - len(npy_header(_INT64, (0,)))) // 8)
    return Index(view(OFFSETS, shard.records + 1), targets, sequence_starts)


def bad_records(folder: Location, shard: Shard) -> Iterator[BadRecord]:
    if "bad_records" in shard.notes:
        for line in re.finditer(rb".+", _checked(folder, shard, SKIPPED).data):
            yield msgspec.json.decode(line[0], type=BadRecord)


def _checked(folder: Location, shard: Shard, name: str) -> Array:
    """Map an index file of a shard, after checking its digest."""
    path = folder / name
    complaint = f"{path} is missing or damaged. {remedy_for(folder)}"
    if not path.is_file():
        raise CorruptError(complaint)
    return map_checked(path, shard.digests[name], complaint)


def remedy_for(folder: Location) -> str:
    return f"Delete {folder} and plan again, which makes it anew."
