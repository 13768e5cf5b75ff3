"""The types of stored columns: which one some values have in common, and conversion to it."""

from collections.abc import Collection
from contextlib import suppress
from typing import Literal, TypeAlias

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from planfeed.formats.errors import brief
from planfeed.formats.shards.shard import ColumnType

ARROW_TYPES: dict[ColumnType, pa.DataType] = {
    "null": pa.null(),
    "bool": pa.bool_(),
    "int64": pa.int64(),
    "uint64": pa.uint64(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "text": pa.string(),
}

# The kinds of a column's values decide its type. An "int64" is not negative, so a uint64 could hold it too.
ValueKind: TypeAlias = Literal["bool", "negative", "int64", "uint64", "float32", "float64", "text"]

# The spellings in a CSV's cells. Case and surrounding spaces are ignored. `007` and `+1` spell no number.
_NO_VALUE = r"^(|null|none|na|n/a|\\n)$"
_BOOLEAN = r"^(true|false)$"
_INTEGER = r"^-?(0|[1-9]\d*)$"
_FLOAT = r"^-?(((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"


class Example(msgspec.Struct, frozen=True):
    """A file's first value of one kind."""

    kind: ValueKind
    record: int
    value: str  # as a message shows it


def common_type(kinds: Collection[ValueKind]) -> ColumnType | None:
    """The type that holds values of all these kinds, or None if there is none.

    >>> common_type(["int64", "float32"]), common_type(["int64", "uint64"]), common_type(["int64", "text"])
    ('float64', 'uint64', None)
    """
    types: set[ColumnType] = {"int64" if kind == "negative" else kind for kind in kinds}
    if len(types) <= 1:
        return next(iter(types), "null")
    if types & {"text", "bool"}:
        return None
    if types & {"float32", "float64"}:
        return "float64"
    return None if "negative" in kinds else "uint64"


def examples_in(values: pa.Array, first_record: int, *, is_untyped: bool) -> list[Example]:
    """The first value of each kind, in an array of one of `ARROW_TYPES`."""
    masks: dict[ValueKind, pa.Array]
    if values.null_count == len(values):
        return []
    if is_untyped:
        masks = _kinds_of_cells(values)
    elif values.type == pa.int64():
        masks = {"negative": pc.less(values, 0), "int64": pc.greater_equal(values, 0)}
    elif values.type == pa.uint64():
        is_large = pc.greater_equal(values, pa.scalar(2**63, pa.uint64()))
        masks = {"uint64": is_large, "int64": pc.invert(is_large)}
    else:
        kind = next(name for name, arrow_type in ARROW_TYPES.items() if arrow_type == values.type)
        assert kind != "null"
        masks = {kind: values.is_valid()}
    firsts = sorted((pc.index(mask, True).as_py(), kind) for kind, mask in masks.items())
    return [Example(kind, first_record + at, brief(values[at].as_py())) for at, kind in firsts if at >= 0]


def _kinds_of_cells(cells: pa.Array) -> dict[ValueKind, pa.Array]:
    """For each kind, which cells spell a value of it. An integer of over 64 bits is text, as ids are."""
    words = _words(cells)
    is_boolean = pc.match_substring_regex(words, _BOOLEAN)
    is_integer = pc.match_substring_regex(words, _INTEGER)
    is_number = pc.match_substring_regex(words, _FLOAT)
    is_negative = pc.starts_with(words, "-")
    digits = pc.utf8_lpad(pc.utf8_ltrim(words, "-"), 21, "0")  # Of one length, they compare as numbers do.
    is_short = pc.and_(is_integer, pc.equal(pc.binary_length(digits), 21))

    def integers_below(limit: int) -> pa.Array:
        return pc.and_(is_short, pc.less(digits, f"{limit:021}"))

    masks: dict[ValueKind, pa.Array] = {
        "bool": is_boolean,
        "negative": pc.and_(integers_below(2**63 + 1), is_negative),
        "int64": pc.and_not(integers_below(2**63), is_negative),
        "uint64": pc.and_not(pc.and_not(integers_below(2**64), integers_below(2**63)), is_negative),
        "float64": pc.and_not(is_number, is_integer),
    }
    is_text = words.is_valid()
    for mask in masks.values():
        is_text = pc.and_not(is_text, mask)
    return masks | {"text": is_text}


def _words(cells: pa.Array) -> pa.Array:
    """Cells in lower case and without spaces around them, with null for those that spell no value."""
    words = pc.ascii_lower(pc.ascii_trim_whitespace(cells))
    return pc.if_else(pc.match_substring_regex(words, _NO_VALUE), None, words)


def convert(values: pa.Array, to: ColumnType) -> pa.Array:
    """Convert values to a type that holds them all. The only text that needs this is a CSV's cells."""
    target = ARROW_TYPES[to]
    if values.type == target:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    if values.type == pa.string():
        with suppress(pa.ArrowInvalid):  # This is several times as fast, where the cells are tidy.
            return values.cast(target)
        return _words(values).cast(target)
    if values.type == pa.float32():  # By way of its digits, so that 0.7 stays 0.7 and passes `>= 0.7`.
        return values.cast(pa.string()).cast(target)
    return values.cast(target, safe=False)
