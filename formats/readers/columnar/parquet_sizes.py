"""Reads the sizes in a Parquet file's footer and page headers, which are in Thrift's compact protocol.

pyarrow does not show page headers, and aborts the process when it reads a column's metadata from a damaged
footer. A struct is parsed into a dict by the field numbers of parquet.thrift. Bad data raises ValueError.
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
    size: int  # in bytes when decoded, with each text of a dictionary counted once
    first_byte: int


@dataclass
class Pages:
    """What the page headers of one `Leaf` show."""

    largest: int = 0  # the most bytes of one page, compressed and decompressed together
    dictionary_bytes: int = 0
    dictionary_entries: int = 0
    dictionary_uses: int = 0  # values that refer to the dictionary


def row_groups(data: memoryview) -> Iterator[tuple[int, list[Leaf]]]:
    """Each row group's count of rows, and its columns."""
    with _parsing("its footer"):
        _, at = _struct(data, len(data) - 8 - int.from_bytes(data[-8:-4], "little"), until=_ROW_GROUPS)
        count, _, at = _list_header(data, at)
        for _ in range(count):
            group, at = _struct(data, at)
            columns = group[1]
            rows = group[3]
            yield int(rows), [_leaf(column[3]) for column in columns]


def _leaf(meta: dict[int, Any]) -> Leaf:
    """A `Leaf` from a ColumnMetaData struct."""
    kind = meta[1]
    keys = meta[3]
    values = meta[5]
    expanded = meta[6]
    first_data_page = meta[9]
    dictionary_page = meta.get(11)
    first_byte = min(first_data_page, dictionary_page or first_data_page)
    width = {_BOOLEAN: 1, _INT64: 8, _DOUBLE: 8}.get(kind, 4)
    size = max(expanded, width * values, 0)
    return Leaf(b".".join(keys).decode(), kind == _BYTE_ARRAY, values, size, first_byte)


def read_pages(data: memoryview, leaf: Leaf) -> Pages:
    pages = Pages()
    at = leaf.first_byte
    values = leaf.values  # that are still to come
    with _parsing("a page header"):
        while values > 0:
            header, at = _struct(data, at)
            kind = header[1]
            expanded = header[2]
            stored = header[3]
            if min(expanded, stored) < 0:
                raise ValueError("a page has a negative size")
            at += stored
            pages.largest = max(pages.largest, expanded + stored)
            if kind == _DICTIONARY:
                pages.dictionary_bytes = expanded
                pages.dictionary_entries = int(header[7][1])
            elif kind in (_DATA, _DATA_V2):
                data_header = header[5] if kind == _DATA else header[8]
                count = data_header[1]
                encoding = data_header[2] if kind == _DATA else data_header[4]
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
        step = byte >> 4  # from the previous field's number; 0 if the number follows in full
        kind = byte & 15
        at += 1
        number, at = (number + step, at) if step else _value(data, at, _I16)
        if number == until:
            return fields, at
        fields[number], at = (kind == _TRUE, at) if kind in (_TRUE, _FALSE) else _value(data, at, kind)
    return fields, at + 1


def _value(data: memoryview, at: int, kind: int) -> tuple[Any, int]:
    """The value of a Thrift type at a position, and where it ends."""
    if kind in (_I16, _I32, _I64):
        number, at = _unsigned(data, at)
        return (number >> 1) ^ -(number & 1), at  # zigzag encoding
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
    """A list's length, the type of its items, and where the items start."""
    count, end = _unsigned(data, at + 1) if data[at] >> 4 == 15 else (data[at] >> 4, at + 1)
    return count, data[at] & 15, end


def _unsigned(data: memoryview, at: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = shift = 0
    while (byte := data[at]) > 127 and shift < 63:
        value |= (byte & 127) << shift
        shift += 7
        at += 1
    return value | byte << shift, at + 1
