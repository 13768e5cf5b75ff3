"""The sizes in a Parquet file's footer and page headers, which are compact Thrift.

pyarrow does not show page headers, and its view of a column's part of a damaged footer aborts the
process. A struct's fields have the numbers that parquet.thrift gives them. Nonsense raises ValueError.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_BOOLEAN, _INT64, _DOUBLE, _BYTE_ARRAY = 0, 2, 5, 6  # types of value
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3  # kinds of page
_BY_DICTIONARY = (2, 8)  # encodings
_ROW_GROUPS = 4  # the footer's field
# Thrift's own types.
_TRUE, _FALSE, _I8, _I16, _I32, _I64, _F64, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_STEPPED_OVER = {_TRUE: 1, _FALSE: 1, _I8: 1, _F64: 8}  # bytes of the values that nothing here needs


@dataclass(frozen=True)
class Leaf:
    """One column of plain values, in one row group."""

    path: str
    is_text: bool
    values: int
    size: int  # decoded, if a dictionary of texts is counted once
    first_byte: int


@dataclass
class Pages:
    largest: int = 0  # bytes, stored and expanded together
    dictionary_bytes: int = 0
    dictionary_entries: int = 0
    dictionary_uses: int = 0


def row_groups(data: memoryview) -> Iterator[tuple[int, list[Leaf]]]:
    """Each row group's count of rows, and its columns."""
    with _parsing("its footer"):
        _, at = _struct(data, len(data) - 8 - int.from_bytes(data[-8:-4], "little"), until=_ROW_GROUPS)
        count, _, at = _list_header(data, at)
        for _ in range(count):
            group, at = _struct(data, at)
            columns, rows = group[1], group[3]
            yield int(rows), [_leaf(column[3]) for column in columns]


def _leaf(meta: dict[int, Any]) -> Leaf:
    kind, keys, values, expanded, first_data_page = meta[1], meta[3], meta[5], meta[6], meta[9]
    first_byte = min(first_data_page, meta.get(11) or first_data_page)  # A dictionary's page may come first.
    width = {_BOOLEAN: 1, _INT64: 8, _DOUBLE: 8}.get(kind, 4)
    size = max(expanded, width * values, 0)
    return Leaf(b".".join(keys).decode(), kind == _BYTE_ARRAY, values, size, first_byte)


def read_pages(data: memoryview, leaf: Leaf) -> Pages:
    pages, at, values = Pages(), leaf.first_byte, leaf.values
    with _parsing("a page header"):
        while values > 0:
            header, at = _struct(data, at)
            kind, expanded, stored = header[1], header[2], header[3]
            if min(expanded, stored) < 0:
                raise ValueError("a page has a negative size")
            at += stored
            pages.largest = max(pages.largest, expanded + stored)
            if kind == _DICTIONARY:
                pages.dictionary_bytes, pages.dictionary_entries = expanded, int(header[7][1])
            elif kind in (_DATA, _DATA_V2):
                own = header[5] if kind == _DATA else header[8]
                count, encoding = own[1], own[2] if kind == _DATA else own[4]
                pages.dictionary_uses += count if encoding in _BY_DICTIONARY else 0
                values -= count
    return pages


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{what} cannot be read") from error


def _struct(data: memoryview, at: int, until: int | None = None) -> tuple[dict[int, Any], int]:
    """A struct's fields by number, and where it ends, or where the value of field `until` starts."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := data[at]:
        step, kind, at = byte >> 4, byte & 15, at + 1
        number, at = (number + step, at) if step else _value(data, at, _I16)
        if number == until:
            return fields, at
        fields[number], at = (kind == _TRUE, at) if kind in (_TRUE, _FALSE) else _value(data, at, kind)
    return fields, at + 1


def _value(data: memoryview, at: int, kind: int) -> tuple[Any, int]:
    if kind in (_I16, _I32, _I64):
        number, at = _unsigned(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == _STRUCT:
        return _struct(data, at)
    if kind == _BINARY:
        size, at = _unsigned(data, at)
        return data[at : at + size], at + size
    if kind in (_LIST, _SET):
        count, kind, at = _list_header(data, at)
        items = []
        for _ in range(count):
            item, at = _value(data, at, kind)
            items.append(item)
        return items, at
    return data[at], at + _STEPPED_OVER[kind]


def _list_header(data: memoryview, at: int) -> tuple[int, int, int]:
    count, end = _unsigned(data, at + 1) if data[at] >> 4 == 15 else (data[at] >> 4, at + 1)
    return count, data[at] & 15, end


def _unsigned(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 127 and shift < 63:
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1
