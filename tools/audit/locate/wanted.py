"""What `locate` is asked for, as numbered ranges of tokens in records."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.errors import PlanfeedError, brief, choices, explaining
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.locations import joined, location, relative
from planfeed.formats.storage.npy import map_file
from planfeed.planner.explain import RecordSearch, Tokenizer, tokenizer_of
from planfeed.tools.audit.locate.matches import matches_in
from planfeed.tools.audit.locate.ngrams import Patterns
from planfeed.tools.audit.locate.queries import Query

_END_OF_ANY_RECORD = 2**32 - 1
_Encode = Callable[[list[str]], tuple[Array, Array]]  # as `Tokenizer.encode`


@dataclass(frozen=True)
class Ranges:
    """Ranges of tokens in records, each with the number of the query that it answers."""

    keys: Array  # shard << 32 | record
    starts: Array
    ends: Array
    queries: Array


class Wanted(Protocol):
    """The ranges to look for. They are numbered in the order of their record keys, and then their starts."""

    @property
    def shards(self) -> Array:
        """The shards that hold any of the ranges."""

    def __len__(self) -> int: ...

    def __getitem__(self, numbers: Array) -> Ranges: ...

    def count_by_query(self, queries: int) -> list[int]: ...

    def first_in_record(self, numbers: Array) -> Array:
        """For each range, the number of the first range in its record."""

    def near(self, keys: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
        """For each slice, the numbers `first:last` of the ranges that may share tokens with the slice."""


class WholeRecords:
    """Consecutive whole records in each of some shards. They may be billions, so none is stored."""

    def __init__(self, shards: Array, first_record: int, counts: Array) -> None:
        self.shards = shards
        self._first_keys = shards << 32 | first_record
        self._counts = counts
        self._first_numbers = np.cumsum(counts) - counts

    def __len__(self) -> int:
        return int(self._counts.sum())

    def __getitem__(self, numbers: Array) -> Ranges:
        runs = np.searchsorted(self._first_numbers, numbers, side="right") - 1
        return _whole(self._first_keys[runs] + numbers - self._first_numbers[runs])

    def count_by_query(self, queries: int) -> list[int]:
        return [len(self)]

    def first_in_record(self, numbers: Array) -> Array:
        return numbers

    def near(self, keys: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
        runs = np.maximum(np.searchsorted(self._first_keys, keys, side="right") - 1, 0)
        in_run = keys - self._first_keys[runs]
        first = self._first_numbers[runs] + in_run
        return first, first + ((in_run >= 0) & (in_run < self._counts[runs]))


class ListedRecords:
    """Whole records, by their sorted keys. They too may be billions, so `keys` may map a file."""

    def __init__(self, shards: Array, keys: Array) -> None:
        self.shards = shards
        self._keys = keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, numbers: Array) -> Ranges:
        return _whole(self._keys[numbers])

    def count_by_query(self, queries: int) -> list[int]:
        return [len(self)]

    def first_in_record(self, numbers: Array) -> Array:
        return numbers

    def near(self, keys: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
        order = np.argsort(keys)  # In order, the searches go through the file once.
        first = np.empty_like(keys)
        first[order] = np.searchsorted(self._keys, keys[order])
        return first, first + (self._keys.take(first, mode="clip") == keys)


def _whole(keys: Array) -> Ranges:
    zeros = np.broadcast_to(0, keys.shape)
    return Ranges(keys, zeros, np.broadcast_to(_END_OF_ANY_RECORD, keys.shape), zeros)


class Matches:
    """The ranges that a search found."""

    def __init__(self, ranges: Ranges) -> None:
        self.shards = np.unique(ranges.keys >> 32)
        self._ranges = ranges
        self._longest = int((ranges.ends - ranges.starts).max(initial=0))
        # A record and a start, as one sortable number. A key fills all 64 bits, so the number of the record's
        # first range stands in for it.
        self._sorted_starts = np.searchsorted(ranges.keys, ranges.keys) << 32 | ranges.starts

    def __len__(self) -> int:
        return len(self._ranges.keys)

    def __getitem__(self, numbers: Array) -> Ranges:
        ranges = self._ranges
        return Ranges(
            ranges.keys[numbers], ranges.starts[numbers], ranges.ends[numbers], ranges.queries[numbers]
        )

    def count_by_query(self, queries: int) -> list[int]:
        return list(np.bincount(self._ranges.queries, minlength=queries).tolist())

    def first_in_record(self, numbers: Array) -> Array:
        return np.asarray(self._sorted_starts[numbers] >> 32)

    def near(self, keys: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
        """Only the matches that start close to the slice: a long record may have a million of both."""
        record = np.searchsorted(self._ranges.keys, keys)
        has_any = record < np.searchsorted(self._ranges.keys, keys, side="right")
        first = np.searchsorted(self._sorted_starts, record << 32 | np.maximum(starts - self._longest, 0))
        last = np.searchsorted(self._sorted_starts, record << 32 | ends)
        return first, np.where(has_any, last, first)


def records_of(plan: Plan, file: str, record: int | None) -> WholeRecords:
    """All the records of a file, or one."""
    shards = np.array(_shards_of(plan, file))
    counts = np.array([plan.shard(shard).records for shard in shards.tolist()])
    if record is None:
        return WholeRecords(shards, 0, counts)
    most = int(counts.max())
    if record >= most:
        raise PlanfeedError(f"{file} has no record {record:,}. It has {most:,}, numbered from 0.")
    shards = shards[record < counts]  # Two sources may cut one file into different records.
    return WholeRecords(shards, record, np.ones_like(shards))


def records_passing(search: RecordSearch, shards: Array, record: int | None, path: Path) -> ListedRecords:
    """The records of some shards that pass a condition, or only record `record`. Their keys go to `path`."""
    found = set()
    with explaining("write to", path.parent), path.open("wb") as file:
        for shard in shards.tolist():
            for records in search.passing(shard):
                chosen = records if record is None else records[records == record]
                if len(chosen):
                    found.add(shard)
                    file.write((shard << 32 | chosen).tobytes())
    return ListedRecords(np.array(sorted(found), np.int64), map_file(path).view(np.int64))


def _shards_of(plan: Plan, file: str) -> list[int]:
    """The shards that were made from a file, which is named by its path or by the end of its path."""
    lines = plan.lines()
    path = location(file, Path.cwd(), plan.storage)
    names_by_shard = [(line.file, line.payload or line.file) for line in lines]
    paths = {relative(each, root) for each in (path, path.resolve()) for root in plan.data_folders}
    shards = [number for number, names in enumerate(names_by_shard) if paths.intersection(names)]
    # A path that exists names that very file, so it is not tried as the end of another path.
    if not shards and not os.path.exists(file):
        end = os.sep + os.path.normpath(file)
        root = plan.data_folders[-1]
        shards = [
            number
            for number, names in enumerate(names_by_shard)
            if any(str(joined(root, name, plan.storage)).endswith(end) for name in names)
        ]
        candidates = sorted({lines[shard].file for shard in shards})
        if len(candidates) > 1:
            raise PlanfeedError(f"{file} could be several of the plan's files. {choices(file, candidates)}")
    if not shards:
        raise PlanfeedError(
            f"The plan does not read {file}. {choices(file, (line.file for line in lines), 10)}"
        )
    return shards


def matches_of(plan: Plan, asked: list[Query], ngram: int | None, tokenizer_name: str | None) -> Matches:
    """Search the plan's records for each query, or for any `ngram` consecutive tokens of it."""
    if plan.manifest.layout.fields or not asked:
        raise PlanfeedError("There is nothing to search: the plan holds fields, or no query was given.")
    tokenizer = tokenizer_of(plan, tokenizer_name) if any(isinstance(each, str) for each in asked) else None
    encoders = _encoders_of(plan, tokenizer) if tokenizer else []
    tokens, lengths = [], []  # of each query's patterns
    for number, query in enumerate(asked):
        forms = _forms_of(query, encoders)
        if not len(forms[0]):
            raise PlanfeedError(f"Query {number}, {brief(query)}, has no tokens.")
        windows = (sliding_window_view(form, min(ngram or len(form), len(form))) for form in forms)
        distinct = dict.fromkeys(tuple(window) for each in windows for window in each.tolist())
        tokens.append(np.fromiter(itertools.chain.from_iterable(distinct), np.int32))
        lengths.append(np.fromiter(map(len, distinct), np.int64))

    patterns = Patterns.of(np.concatenate(tokens), np.concatenate(lengths))
    query_of_pattern = np.repeat(np.arange(len(asked)), list(map(len, lengths)))
    keys, starts, ends, pattern = matches_in(plan, patterns).T.copy()
    return Matches(Ranges(keys, starts, ends, query_of_pattern[pattern]))


def matches_passing(search: RecordSearch, matches: Matches) -> Matches:
    """The matches in records that pass a condition."""
    keys = matches[np.arange(len(matches))].keys
    kept = [np.zeros(0, np.int64)]
    for shard in matches.shards.tolist():
        for records in search.passing(shard):
            first = np.searchsorted(keys, shard << 32 | records)
            last = np.searchsorted(keys, shard << 32 | records, side="right")
            kept.append(ranges_of(first, last - first))
    return Matches(matches[np.concatenate(kept)])


def _encoders_of(plan: Plan, tokenizer: Tokenizer) -> list[_Encode]:
    """The ways in which the plan's inputs turn text into tokens."""
    inputs = (each for source in plan.manifest.settings["sources"].values() for each in source["inputs"])
    if any(each.get("special_tokens") for each in inputs):
        return [tokenizer.encode, tokenizer.load_chat_tokenizer().encode]
    return [tokenizer.encode]


def _forms_of(query: Query, encoders: list[_Encode]) -> list[Array]:
    """The token sequences as which a query may appear in a record."""
    if not isinstance(query, str):
        return [np.array(query)]
    if not encoders:
        raise PlanfeedError("The plan was made from token ids. Name their tokenizer with --tokenizer.")
    text = query.encode(errors="replace").decode()
    forms = []
    for encode in encoders:
        plain, spaced = (encode([each])[1] for each in (text, " " + text))
        # After a space a word often has other tokens. If the space only adds a token, `plain` finds both.
        forms += [plain] if spaced[-len(plain) :].tolist() == plain.tolist() else [plain, spaced]
    return forms
