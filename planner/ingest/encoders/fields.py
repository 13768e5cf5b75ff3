"""Records to fixed-shape fields, a batch at a time. docs/data-files.md gives the rules of conversion.

Padding can make a record far larger than its data, so it is added last, to a few records at a time.
"""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import kernel
from planfeed.formats.errors import brief
from planfeed.formats.readers.base import Column, Faults, Records
from planfeed.formats.readers.columnar.arrow_columns import is_list, plain_values
from planfeed.formats.shards.shard import FIELD_DTYPES
from planfeed.planner.config.inputs import Field


@dataclass(frozen=True)
class _Runs:
    """The values of one field that are kept: one run for each innermost list."""

    places: Array  # where each run starts in the flattened `[records, *dims]`, in order
    counts: Array
    values: Array  # end to end
    is_cut: Array  # for each record


@dataclass(frozen=True)
class Projected:
    fields: Sequence[Field]
    runs: list[_Runs]
    is_good: Array
    faults: Faults
    notes: Mapping[str, int]

    def blocks(self, most_bytes: int) -> Iterator[tuple[Array, Array]]:
        """For some records at a time: which are good, and the bytes of those, as `[records, width]`."""
        blank = np.concatenate([_padding(field) for field in self.fields])
        at_once = max(1, most_bytes // len(blank))
        bounds = [np.cumsum(np.append(0, runs.counts)) * runs.values.itemsize for runs in self.runs]
        for first in range(0, len(self.is_good), at_once):
            is_good = self.is_good[first : first + at_once]
            rows, offset = np.tile(blank, (len(is_good), 1)), 0
            for field, runs, sources in zip(self.fields, self.runs, bounds, strict=True):
                size, width = math.prod(field.dims), runs.values.itemsize
                low, high = np.searchsorted(runs.places, [first * size, (first + len(is_good)) * size])
                record, within = np.divmod(runs.places[low:high], size)
                targets = (record - first) * len(blank) + offset + within * width
                _copy_runs(runs.values.view(np.uint8), sources[low : high + 1], rows.ravel(), targets)
                offset += size * width
            yield is_good, rows if is_good.all() else rows[is_good]


def record_width(fields: Sequence[Field]) -> int:
    return sum(math.prod(field.dims) * FIELD_DTYPES[field.dtype].itemsize for field in fields)


def project(records: Records, fields: Sequence[Field]) -> Projected:
    faults = dict(records.faults)
    runs = [_runs(records.columns[field.column], field, faults) for field in fields]
    is_good = np.ones(records.count, bool)
    is_good[list(faults)] = False
    cut = sum(int((each.is_cut & is_good).sum()) for each in runs)
    return Projected(fields, runs, is_good, faults, {"values_cut_to_fit": cut})


def _padding(field: Field) -> Array:
    pad, _ = _from_python([field.pad], FIELD_DTYPES[field.dtype])
    return np.repeat(pad, math.prod(field.dims)).view(np.uint8)


def _runs(column: Column, field: Field, faults: Faults) -> _Runs:
    dtype = FIELD_DTYPES[field.dtype]
    found = None if isinstance(column, list) else _walk_arrow(column, field.dims)
    if found is None:
        places, counts, given, is_cut = _walk_python(
            plain_values(column, field.column, faults), field, faults
        )
        values, is_wrong = _from_python(given, dtype)
    else:
        places, counts, given, is_cut = found
        values, is_wrong = _convert(given, dtype)
    wrong = np.flatnonzero(is_wrong)
    owners = places[np.searchsorted(np.cumsum(counts), wrong, side="right")] // math.prod(field.dims)
    for record, first in zip(*np.unique(owners, return_index=True), strict=True):
        value = given[wrong[first]] if found is None else given.item(wrong[first])
        problem = f"does not fit {field.dtype}" if type(value) in (int, float) else "is not a number"
        verb = "holds" if field.dims else "is"
        faults.setdefault(int(record), f"{field.column!r} {verb} {brief(value)}, which {problem}")
    return _Runs(places, counts, values, is_cut)


def _walk_arrow(column: pa.Array, dims: tuple[int, ...]) -> tuple[Array, Array, Any, Array] | None:
    """What `_Runs` holds, not yet converted. None unless all that is kept is a number at the right depth."""
    places, counts = np.arange(len(column)), np.ones(len(column), np.int64)
    is_cut = np.zeros(len(column), bool)
    for axis, dim in enumerate(dims):
        if not is_list(column.type) or column.null_count:
            return None
        if axis:  # Each item of a run is now a list of its own.
            places = np.repeat(places, counts) + _ranks(counts)
        lengths = column.value_lengths().to_numpy().astype(np.int64)
        column, counts = column.flatten(), np.minimum(lengths, dim)
        if (lengths > dim).any():
            is_cut[places[lengths > dim] // math.prod(dims[:axis])] = True
            column = column.filter(_ranks(lengths) < dim)
        places = places * dim
    kind = column.type
    if column.null_count or not (
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    ):
        return None
    return places, counts, column.to_numpy(zero_copy_only=False), is_cut


def _ranks(counts: Array) -> Array:
    """Each item's place in its own list.

    >>> _ranks(np.array([2, 0, 3])).tolist()
    [0, 1, 0, 1, 2]
    """
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def _walk_python(values: list[Any], field: Field, faults: Faults) -> tuple[Array, Array, Any, Array]:
    """Slower than `_walk_arrow`, but it takes any values, and says which records are bad."""
    dims, is_cut = field.dims, np.zeros(len(values), bool)
    if not dims:
        return np.arange(len(values)), np.ones(len(values), np.int64), values, is_cut
    places, counts = array("q"), array("q")
    kept: list[Any] = []

    def walk(value: Any, axis: int, place: int, record: int) -> None:
        if not isinstance(value, list):
            problem = f"{'holds' if axis else 'is'} {brief(value)} where the shape {list(dims)} needs a list"
            faults.setdefault(record, f"{field.column!r} {problem}")
            return
        if len(value) > dims[axis]:
            is_cut[record], value = True, value[: dims[axis]]
        if axis + 1 < len(dims):
            for number, item in enumerate(value):
                walk(item, axis + 1, place * dims[axis] + number, record)
        else:
            places.append(place * dims[axis])
            counts.append(len(value))
            kept.extend(value)

    for record, value in enumerate(values):
        walk(value, 0, record, record)
    return np.array(places, np.int64), np.array(counts, np.int64), kept, is_cut


def _from_python(given: list[Any], dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Integers never pass through floats, which would round the large ones."""
    kinds = set(map(type, given))
    if kinds == {float}:
        return _convert(np.array(given, np.float64), dtype)
    if kinds <= {int, bool} and min(given, default=0) >= -(2**63) and max(given, default=0) < 2**63:
        return _convert(np.array(given, np.int64), dtype)
    values, is_wrong = np.zeros(len(given), dtype), np.ones(len(given), bool)
    whole = [at for at, value in enumerate(given) if isinstance(value, int) and -(2**63) <= value < 2**63]
    values[whole], is_wrong[whole] = _convert(np.array([given[at] for at in whole], np.int64), dtype)
    real = (float,) if dtype.kind == "i" else (float, int)
    rest = [at for at in np.flatnonzero(is_wrong).tolist() if isinstance(given[at], real)]
    values[rest], is_wrong[rest] = _convert(np.array([_as_float(given[at]) for at in rest]), dtype)
    return values, is_wrong


def _as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _convert(given: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """A new array of `dtype`, and which values do not fit it."""
    is_wrong = np.zeros(len(given), bool)
    if dtype.kind == "i" and not np.can_cast(given.dtype, dtype):
        given = np.trunc(given.astype(np.float64)) if given.dtype.kind == "f" else given
        end = 2 ** (8 * dtype.itemsize - 1)
        is_wrong = ~((given >= -end) & (given < end))
    with np.errstate(over="ignore", invalid="ignore"):
        return given.astype(dtype), is_wrong


@kernel
def _copy_runs(source: Array, bounds: Array, out: Array, targets: Array) -> None:
    for run in range(len(targets)):
        given, target = source[bounds[run] : bounds[run + 1]], out[targets[run] :]
        for at in range(len(given)):
            target[at] = given[at]
