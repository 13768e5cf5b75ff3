"""A data file's columns together with those of its attribute file, which must hold the same records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import pyarrow.compute as pc

from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.shards.column_types import common_type
from planfeed.formats.shards.columns import column_chunks
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.locations import Location
from planfeed.planner.ingest.columns.of_file import ATTRIBUTES, FileColumns, sampled_names
from planfeed.planner.ingest.ingested_file import FoundColumn
from planfeed.planner.ingest.job import FileJob

_ID = "id"
_SAME_ORDER = "Each data file needs an attribute file with the same records, and both in the same order."


@dataclass(frozen=True)
class Attributes:
    """The stored columns of one attribute file: those that its input asks for, and `id`."""

    path: Location
    columns: Mapping[str, FoundColumn]


def read_attributes(job: FileJob, names: Sequence[str]) -> Attributes:
    columns = FileColumns(job, job.record_file_origin(), sorted({*names, _ID}), holds_attributes=True)
    return Attributes(job.file.path, columns.find())


def columns_of_data_file(job: FileJob, origin: str, attributes: Attributes | None) -> FileColumns:
    """The columns to take from a data file: those that its attribute file lacks, and those to compare."""
    asked = job.file.columns
    if attributes is None:
        return FileColumns(job, origin, asked)
    in_data = [name for name in sampled_names(job, origin) or [] if not name.startswith(ATTRIBUTES)]
    of_attributes = attributes.columns
    return FileColumns(
        job,
        origin,
        [name for name in of_attributes if name in (in_data if of_attributes[name].is_present else asked)],
    )


def find_columns(
    job: FileJob, records: int, data_columns: FileColumns, attributes: Attributes | None
) -> dict[str, FoundColumn]:
    """The columns of a data file of `records` records, each from its attribute file if that has it."""
    path = job.file.path
    of_data = data_columns.find(records)
    for name, column in of_data.items():
        if column.info.records != records:
            raise PlanfeedError(
                f"{path} has {column.info.records:,} values of {name!r}, and its shard has {records:,} "
                "records, so they cannot be matched. Give its columns in `attributes`."
            )
    if attributes is None:
        return of_data
    of_attributes = attributes.columns
    if (count := of_attributes[_ID].info.records) != records:
        raise PlanfeedError(
            f"{attributes.path} has {count:,} records, and its data file {path} has {records:,}. "
            + _SAME_ORDER
        )
    for name in sorted(of_data, key=lambda name: name != _ID):
        if difference := _first_difference(job.store, of_data[name], of_attributes[name]):
            record, in_data, in_attributes = difference
            remedy = f"Write `{ATTRIBUTES}{name}` for the attribute file's column, or rename it there."
            raise PlanfeedError(
                f"{attributes.path}, record {record}: {name!r} is {in_attributes}, and in its data file "
                f"{path} it is {in_data}. {_SAME_ORDER if name == _ID else remedy}"
            )
    return {
        name: _choose(of_data.get(name), of_attributes[name], attributes.path) for name in job.file.columns
    }


def _choose(of_data: FoundColumn | None, of_attributes: FoundColumn, path: Location) -> FoundColumn:
    """The attribute file's column if it has one, or else the data file's. `path` is the attribute file."""
    if of_data is None or of_attributes.is_present:
        return FoundColumn(of_attributes.key, of_attributes.info, path)
    if of_data.is_present:
        return of_data
    names = [*(of_data.info.other_names or []), *(of_attributes.info.other_names or [])]
    return FoundColumn(of_data.key, msgspec.structs.replace(of_data.info, other_names=names))


def _first_difference(store: Store, a: FoundColumn, b: FoundColumn) -> tuple[int, str, str] | None:
    """The first record where two columns both have a value, and not the same one. With it, the two values."""
    if a.info.digest == b.info.digest or "null" in (a.info.type, b.info.type):
        return None
    kind = common_type([example.kind for example in (*a.info.examples, *b.info.examples)]) or "text"

    def search() -> tuple[int, str, str] | None:
        for chunk in column_chunks(store, {"a": a.stored_as(kind), "b": b.stored_as(kind)}, a.info.records):
            left, right = chunk.columns.values()
            is_number = pc.or_(pc.equal(left, left), pc.equal(right, right))  # Two NaNs are alike.
            if (at := pc.index(pc.and_(pc.not_equal(left, right), is_number), True).as_py()) >= 0:
                return chunk.start + at, brief(left[at].as_py()), brief(right[at].as_py())
        return None

    return store.recall(["first difference", a.key, b.key], search) if kind != "null" else None
