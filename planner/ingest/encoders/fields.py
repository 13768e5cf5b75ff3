"""Encodes records as fixed-shape fields. docs/data-files.md gives the rules of conversion.

Padding can make a record far larger than its data. So a field's values are first kept unpadded, as runs, and
padded last, a few records at a time. In the shape [2, 2], the record [[1, 2, 3], [4]] has two runs: the
values 1 2 at offset 0, and the value 4 at offset 2.
"""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.common.jit import kernel
from planfeed.formats.errors import brief
from planfeed.formats.readers.base import Column, Faults, Records
from planfeed.formats.readers.columnar.arrow_columns import is_list, plain_values
from planfeed.formats.shards.shard import FIELD_DTYPES
from planfeed.planner.config.inputs import Field


@dataclass(frozen=True)
class _Runs:
    """The values of one field that are kept: one run for each innermost list."""

    starts: Array  # each run's offset in the flattened `[records, *dims]`, ascending
    counts: Array  # of values in each run
    values: Array  # end to end
    is_cut: Array  # for each record, whether it had more values than fit


@dataclass(frozen=True)
class Projected:
    """A batch of records as fields, not yet padded."""

    fields: Sequence[Field]
    runs: list[_Runs]  # for each field
    is_good: Array
    faults: Faults
    notes: Mapping[str, int]

    def blocks(self, most_bytes: int) -> Iterator[tuple[Array, Array]]:
        """Pad about `most_bytes` of records at a time.

        Yields which of those records are good, and the bytes of the good ones, as `[records, width]`.
        """
        blank = np.concatenate([_padding(field) for field in self.fields])
        at_once = max(1, most_bytes // len(blank))
        bounds = [np.cumsum(np.append(0, runs.counts)) * runs.values.itemsize for runs in self.runs]
        for first in range(0, len(self.is_good), at_once):
            is_good = self.is_good[first : first + at_once]
            rows = np.tile(blank, (len(is_good), 1))
            offset = 0  # of the field in a record's bytes
            for field, runs, sources in zip(self.fields, self.runs, bounds, strict=True):
                size = math.prod(field.dims)
                width = runs.values.itemsize
                low, high = np.searchsorted(runs.starts, [first * size, (first + len(is_good)) * size])
                record, within = np.divmod(runs.starts[low:high], size)
                targets = (record - first) * len(blank) + offset + within * width
                _copy_runs(runs.values.view(np.uint8), sources[low : high + 1], rows.ravel(), targets)
                offset += size * width
            yield is_good, rows if is_good.all() else rows[is_good]


def project(records: Records, fields: Sequence[Field]) -> Projected:
    """Convert the columns of a batch to the fields' types, and cut them to the fields' shapes."""
    faults = dict(records.faults)
    runs = [_runs(records.columns[field.column], field, faults) for field in fields]
    is_good = np.ones(records.count, bool)
    is_good[list(faults)] = False
    cut = sum(int((each.is_cut & is_good).sum()) for each in runs)
    return Projected(fields, runs, is_good, faults, {"values_cut_to_fit": cut})


def _padding(field: Field) -> Array:
    """The bytes of a field that holds only padding."""
    pad, _ = _from_python([field.pad], FIELD_DTYPES[field.dtype])
    return np.repeat(pad, math.prod(field.dims)).view(np.uint8)


def _runs(column: Column, field: Field, faults: Faults) -> _Runs:
    """One field's runs. A record with a value that does not fit the field's type gets a fault."""
    dtype = FIELD_DTYPES[field.dtype]
    found = None if isinstance(column, list) else _walk_arrow(column, field.dims)
    if found is None:
        starts, counts, given, is_cut = _walk_python(
            plain_values(column, field.column, faults), field, faults
        )
        values, is_wrong = _from_python(given, dtype)
    else:
        starts, counts, given, is_cut = found
        values, is_wrong = _convert(given, dtype)
    wrong = np.flatnonzero(is_wrong)
    owners = starts[np.searchsorted(np.cumsum(counts), wrong, side="right")] // math.prod(field.dims)
    for record, first in zip(*np.unique(owners, return_index=True), strict=True):
        value = given[wrong[first]] if found is None else given.item(wrong[first])
        problem = f"does not fit {field.dtype}" if type(value) in (int, float) else "is not a number"
        verb = "holds" if field.dims else "is"
        # NumPy 1 prints its scalars as plain numbers, which would hide what is wrong with them.
        shown = f"np.{value.dtype}({value})" if isinstance(value, np.number) else brief(value)
        faults.setdefault(int(record), f"{field.column!r} {verb} {shown}, which {problem}")
    return _Runs(starts, counts, values, is_cut)


def _walk_arrow(column: pa.Array, dims: tuple[int, ...]) -> tuple[Array, Array, Any, Array] | None:
    """The four arrays of `_Runs` for an Arrow column, with the values in their stored type.

    None if any value that would be kept is not a number, or is at the wrong depth.
    """
    starts = np.arange(len(column))
    counts = np.ones(len(column), np.int64)
    is_cut = np.zeros(len(column), bool)
    for axis, dim in enumerate(dims):
        if not is_list(column.type) or column.null_count:
            return None
        if axis:  # Each item of a run is now a list of its own.
            starts = np.repeat(starts, counts) + _indices_in_lists(counts)
        lengths = column.value_lengths().to_numpy().astype(np.int64)
        column = column.flatten()
        counts = np.minimum(lengths, dim)
        if (lengths > dim).any():
            is_cut[starts[lengths > dim] // math.prod(dims[:axis])] = True
            column = column.filter(_indices_in_lists(lengths) < dim)
        starts = starts * dim
    kind = column.type
    if column.null_count or not (
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    ):
        return None
    return starts, counts, column.to_numpy(zero_copy_only=False), is_cut


def _indices_in_lists(counts: Array) -> Array:
    """The index of each item in its list, given the lengths of the lists."""
    return ranges_of(np.zeros_like(counts), counts)


def _walk_python(values: list[Any], field: Field, faults: Faults) -> tuple[Array, Array, Any, Array]:
    """Like `_walk_arrow`, but slower. It takes any Python values, and gives bad records a fault."""
    dims = field.dims
    is_cut = np.zeros(len(values), bool)
    if not dims:
        return np.arange(len(values)), np.ones(len(values), np.int64), values, is_cut
    starts = array("q")
    counts = array("q")
    kept: list[Any] = []

    def walk(value: Any, axis: int, position: int, record: int) -> None:
        if not isinstance(value, list):
            problem = f"{'holds' if axis else 'is'} {brief(value)} where the shape {list(dims)} needs a list"
            faults.setdefault(record, f"{field.column!r} {problem}")
            return
        if len(value) > dims[axis]:
            is_cut[record] = True
            value = value[: dims[axis]]
        if axis + 1 < len(dims):
            for number, item in enumerate(value):
                walk(item, axis + 1, position * dims[axis] + number, record)
        else:
            starts.append(position * dims[axis])
            counts.append(len(value))
            kept.extend(value)

    for record, value in enumerate(values):
        walk(value, 0, record, record)
    return np.array(starts, np.int64), np.array(counts, np.int64), kept, is_cut


def _from_python(given: list[Any], dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """`_convert` for a list of Python values. Integers never pass through floats, which round large ones."""
    kinds = set(map(type, given))
    if kinds == {float}:
        return _convert(np.array(given, np.float64), dtype)
    if kinds <= {int, bool} and min(given, default=0) >= -(2**63) and max(given, default=0) < 2**63:
        return _convert(np.array(given, np.int64), dtype)
    values = np.zeros(len(given), dtype)
    is_wrong = np.ones(len(given), bool)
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
    """Copy each run, `source[bounds[run] : bounds[run + 1]]`, to its offset `targets[run]` in `out`."""
    for run in range(len(targets)):
        given = source[bounds[run] : bounds[run + 1]]
        target = out[targets[run] :]
        for at in range(len(given)):
            target[at] = given[at]
