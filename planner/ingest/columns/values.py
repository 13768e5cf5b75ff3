"""From the values that a reader gives to arrays of the types that columns have."""

import datetime
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planfeed.formats.errors import RecordError, brief
from planfeed.formats.readers.base import Column, Faults
from planfeed.formats.readers.columnar.arrow_columns import plain_values

# The Arrow types to try for a list of Python values, by the Python types that it holds.
_FITS: dict[frozenset[type], list[pa.DataType]] = {
    frozenset(): [pa.null()],
    frozenset([bool]): [pa.bool_()],
    frozenset([int]): [pa.int64(), pa.uint64()],
    frozenset([float]): [pa.float64()],
    frozenset([int, float]): [pa.float64()],
    frozenset([np.float32]): [pa.float32()],
    frozenset([str]): [pa.string()],
    frozenset([bytes]): [pa.string()],
    frozenset([datetime.datetime]): [pa.timestamp("us", "UTC")],  # MessagePack's
}


class NoScalarError(Exception):
    """A value that no column can hold. The message says what it is."""


def from_arrow(array: pa.Array, name: str) -> Column:
    """An array in a column's type, or else its Python values, with a `RecordError` for an unreadable one."""
    with suppress(pa.ArrowException):
        if (converted := _converted(array)) is not None:
            return converted
    faults: Faults = {}
    values = plain_values(array, name, faults)
    return [RecordError(faults[at]) if at in faults else value for at, value in enumerate(values)]


def _converted(array: pa.Array) -> "pa.Array | None":
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _converted(array.dictionary_decode())
    if kind in (pa.null(), pa.bool_(), pa.uint64(), pa.float32(), pa.float64()):
        return array
    if pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale <= 0):
        return array.cast(pa.int64())
    if pa.types.is_decimal(kind):  # A direct cast may miss the nearest float.
        return array.cast(pa.string()).cast(pa.float64())
    if kind == pa.float16():  # By way of its digits, so that 0.7 stays 0.7.
        digits = array.to_numpy(zero_copy_only=False).astype(str)
        return pa.array(digits.astype(np.float32), mask=array.is_null().to_numpy(zero_copy_only=False))
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        array.validate(full=True)  # Readers do not check that it is UTF-8.
        return array.cast(pa.string())
    if pa.types.is_date(kind) or pa.types.is_time(kind) or pa.types.is_timestamp(kind):
        return _as_iso_text(array)
    return None


def _as_iso_text(array: pa.Array) -> pa.Array:
    """Dates and times as JSON would hold them: `2024-01-05T12:30:00`, or with a zone in UTC and with `Z`."""
    has_zone = bool(getattr(array.type, "tz", None))
    text = (array.cast(pa.timestamp(array.type.unit)) if has_zone else array).cast(pa.string())
    text = pc.replace_substring_regex(pc.replace_substring(text, " ", "T"), r"\.0+$", "")
    return pc.binary_join_element_wise(text, "Z", "") if has_zone else text


def arrays_of(values: list[Any]) -> Iterator["pa.Array | RecordError"]:
    """Python values as one array if they have one type, or else as an array or an error for each."""
    if (array := _as_array(values)) is not None:
        yield array
        return
    for value in values:
        if (array := _as_array([value])) is not None:
            yield array
        elif isinstance(value, str):
            yield RecordError(f"{brief(value)} is not valid Unicode")
        else:
            raise NoScalarError(_why_refused(value))


def _as_array(values: list[Any]) -> "pa.Array | None":
    for kind in _FITS.get(frozenset(map(type, values)) - {type(None)}, []):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return _converted(pa.array(values, kind))
    return None


def _why_refused(value: Any) -> str:
    if isinstance(value, dict):
        return f"{brief(value)}, which has keys of its own. Name one of those, by a dotted path"
    if isinstance(value, int):
        return f"{brief(value)}, which does not fit in 64 bits. Write it as text"
    what = "a list, " if isinstance(value, list) else ""
    return f"{what}{brief(value)}. A column holds one number, Boolean or text for each record"
