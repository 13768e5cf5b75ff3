"""Which records an entry of `exclude` matches, if it has a condition, a list of values or a table."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.decode import naming_key
from planfeed.formats.errors import PlanfeedError, brief, choices
from planfeed.formats.plan.exclusions import RecordedEntry
from planfeed.formats.shards.columns import column_chunks
from planfeed.formats.shards.shard import ColumnType
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location, location, relative
from planfeed.planner.config.limits import require_memory
from planfeed.planner.config.run import Config, Exclusion
from planfeed.planner.discovery.paths import without_secrets
from planfeed.planner.ingest.ingested_file import IngestedFile, data_folder_of
from planfeed.planner.selection.chunks import check_condition, passing_in_file
from planfeed.planner.selection.exclusion_files import Value, local_file, read_table, read_values, values_of

_BYTES_PER_MATCH = 200  # in all the copies that sorting and describing the exclusions take
_NOT_LISTED = -1
_TYPE_NAMES = {"bool": "true or false", "int64": "whole numbers", "uint64": "whole numbers"}


class Matcher:
    """Matches one entry after another against a corpus's files."""

    def __init__(self, config: Config, base: Path, store: Store, files: Sequence[IngestedFile]) -> None:
        self._config = config
        self._base = base
        self._store = store
        self._files = files
        self._matches: list[tuple[int, Array]] = []  # of the current entry
        self._all_matches = 0

    def match(
        self, entry: Exclusion, number: int, key_path: str
    ) -> tuple[list[tuple[int, Array]], RecordedEntry]:
        """Pairs of a shard and some of its records, and what plan.json records of the entry."""
        self._matches = []
        shards = [
            shard for shard, file in enumerate(self._files) if file.columns.keys() >= set(entry.columns)
        ]
        if not shards:
            raise self._no_column_error(entry, key_path)
        skipped = [file.source for file in self._files if not file.columns.keys() >= set(entry.columns)]
        recorded = RecordedEntry(number, entry.where, entry.column, skipped=list(dict.fromkeys(skipped)))
        if entry.where:
            self._match_condition(entry.where, key_path, shards)
        else:
            assert entry.from_
            path = location(entry.from_, self._base, self._config.storage)
            with naming_key(key_path), local_file(path) as local:
                recorded = replace(recorded, file=without_secrets(entry.from_), digest=file_digest(local))
                if entry.column:
                    listed, unmatched = self._match_values(entry.column, path, local, shards)
                else:
                    listed, unmatched = self._match_table(path, local)
            first = int(unmatched.min()) if len(unmatched) else None
            recorded = replace(recorded, listed=listed, unmatched=len(unmatched), first_unmatched=first)
        return self._matches, replace(recorded, records=sum(len(records) for _, records in self._matches))

    def _add(self, shard: int, records: Array) -> None:
        if not len(records):
            return
        self._matches.append((shard, records))
        self._all_matches += len(records)
        require_memory(
            self._config.limits,
            self._all_matches * _BYTES_PER_MATCH,
            f"Listing {self._all_matches:,} or more records for `exclude`",
            "leave them out with the `where` of a source or a stage, which lists nothing",
        )

    def _no_column_error(self, entry: Exclusion, key_path: str) -> PlanfeedError:
        stored = {name for file in self._files for name in file.columns}
        if not (missing := [name for name in entry.columns if name not in stored]):
            return PlanfeedError(
                f"{key_path}: no input has all of the columns {', '.join(entry.columns)}. Write an entry for "
                "the columns of each input."
            )
        looked_for = (file.found_columns[missing[0]].info for file in self._files)
        names = dict.fromkeys(name for info in looked_for for name in info.other_names or [])
        return PlanfeedError(
            f"{key_path}: no input has the column {missing[0]!r}. {choices(missing[0], names)}"
        )

    def _match_condition(self, text: str, key_path: str, shards: list[int]) -> None:
        for shard in shards:
            file = self._files[shard]
            where_path = f"{key_path}.where, in source {file.source}"
            check_condition(text, where_path, file.columns)
            for first, passes in passing_in_file(self._store, file, {where_path: text}):
                self._add(shard, first + np.flatnonzero(passes))

    def _match_values(self, column: str, path: Location, local: Path, shards: list[int]) -> tuple[int, Array]:
        """Returns the number of distinct values, and the line numbers of those that match nothing."""
        lines = read_values(path, local, self._config.limits)
        by_type = defaultdict(list)
        for shard in shards:
            by_type[self._files[shard].columns[column].type].append(shard)
        by_type.pop("null", None)
        is_readable = np.zeros(len(lines), bool)
        is_matched = np.zeros(len(lines), bool)
        for kind, of_type in by_type.items():
            number_of, line_indexes, value_numbers = _distinct_values(lines, kind)
            is_found = np.zeros(len(number_of), bool)
            for shard in of_type:
                for records, found_numbers in self._find_values(self._files[shard], column, number_of):
                    self._add(shard, records)
                    is_found[found_numbers] = True
            is_readable[line_indexes] = True
            is_matched[line_indexes[is_found[value_numbers]]] = True
        if by_type and not is_readable.all():
            line, number = next(itertools.compress(lines.items(), ~is_readable))
            raise PlanfeedError(
                f"{path}, line {number}: {brief(line)} cannot be a value of {column!r}, which holds "
                f"{_TYPE_NAMES.get(next(iter(by_type)), 'numbers')}. Give one value a line, with no header."
            )
        return len(lines), np.fromiter(lines.values(), np.int64)[~is_matched]

    def _find_values(
        self, file: IngestedFile, column: str, number_of: dict[Value, int]
    ) -> Iterator[tuple[Array, Array]]:
        """For each chunk of a file, the records whose value is in `number_of`, and the values' numbers."""
        for chunk in column_chunks(self._store, {column: file.columns[column]}, file.shard.records):
            values = chunk.columns[column]
            records = chunk.start + np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False))
            in_python = values.drop_null().to_numpy(zero_copy_only=False).tolist()
            found = np.fromiter(map(number_of.get, in_python, itertools.repeat(_NOT_LISTED)), np.int64)
            yield records[found != _NOT_LISTED], found[found != _NOT_LISTED]

    def _match_table(self, path: Location, local: Path) -> tuple[int, Array]:
        """Returns the number of rows, and the numbers of those that match nothing."""
        table = read_table(path, local)
        records = table["record"].to_numpy()
        keys = [name for name in ("file_digest", "file") if name in table.column_names]
        groups = table.append_column("row", pa.array(np.arange(len(table)))).group_by(keys)
        files = groups.aggregate([("row", "list")])
        is_matched = np.zeros(len(table), bool)
        by_shard = defaultdict(list)
        for named, listed in zip(files.select(keys).to_pylist(), files["row_list"], strict=True):
            rows = listed.values.to_numpy()
            for shard in self._shards_of(named["file_digest"], named.get("file"), path):
                file = self._files[shard]
                if len(wrong := rows[(records[rows] < 0) | (records[rows] >= file.shard.records)]):
                    raise PlanfeedError(
                        f"{path}, row {wrong.min()}: {file.path} has no record {records[wrong.min()]}. "
                        f"It has {file.shard.records:,}, numbered from 0."
                    )
                by_shard[shard].append(records[rows])
                is_matched[rows] = True
        for shard, parts in by_shard.items():
            self._add(shard, np.unique(np.concatenate(parts)))
        return len(table), np.flatnonzero(~is_matched)

    def _shards_of(self, digest: str, name: str | None, table: Location) -> list[int]:
        """The shards of the file that a table's row names.

        Under `identity: index` different files may share a digest, so the path must fit too. It starts at its
        plan's data folder, which moves when a config gains or loses data, so one path may end the other.
        """
        by_path = self._by_digest.get(digest, {})
        fitting = list(by_path)
        if any(not self._files[shards[0]].shard.payload.hashed for shards in by_path.values()):
            if name in by_path:
                return by_path[name]
            if name is not None:
                fitting = [path for path in fitting if path.endswith(f"/{name}") or name.endswith(f"/{path}")]
            if len(fitting) > 1:
                raise PlanfeedError(
                    f"{table}: under `identity: index`, {fitting[0]} and {fitting[1]} have the same "
                    "`file_digest`. Give each row one of these paths in a column `file`."
                )
        return [shard for path in fitting for shard in by_path[path]]

    @cached_property
    def _by_digest(self) -> dict[str, dict[str, list[int]]]:
        """The shards, by the digest of their file and then by its path from the data folder."""
        folder = data_folder_of(self._files)
        found: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for number, file in enumerate(self._files):
            found[file.shard.origin].setdefault(relative(file.path, folder), []).append(number)
        return found


def _distinct_values(lines: Iterable[str], kind: ColumnType) -> tuple[dict[Value, int], Array, Array]:
    """Number the distinct values that the lines stand for.

    Returns each value's number, and two arrays that pair a line's index with the number of one of its values.
    The values are in a dict because pyarrow's `is_in` would hash them again for every chunk of every file.
    """
    number_of: dict[Value, int] = {}
    line_indexes = []
    value_numbers = []
    for index, line in enumerate(lines):
        for value in values_of(line, kind):
            line_indexes.append(index)
            value_numbers.append(number_of.setdefault(value, len(number_of)))
    return number_of, np.array(line_indexes, np.int64), np.array(value_numbers, np.int64)
