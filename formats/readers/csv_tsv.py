"""CSV and TSV with a header. Blank lines and rows of empty cells are not records.

A cell is text. Where a number or a list is wanted, it is read as JSON.
"""

import csv
import importlib.util
import itertools
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from planfeed.formats.errors import PlanfeedError, RecordError, brief
from planfeed.formats.plan.ingest_notes import JOINED_ROWS
from planfeed.formats.readers.base import DataFile, Kind, RecordFormat
from planfeed.formats.readers.jsonl import JsonSyntaxError, parse_json
from planfeed.formats.readers.record_codec import Codec, Found, as_text, object_format
from planfeed.formats.readers.text_stream import numbered_lines, utf8_chunks

_DELIMITERS = ",\t;|"
_WORDS = {
    "": None,
    "true": True,
    "false": False,
    "nan": float("nan"),
    "inf": float("inf"),
    "-inf": -float("inf"),
}
_ADVICE = (
    "If a title stands above the header, set `header_line`; if the cells are not told apart, `delimiter`."
)
_EXCEL_FIRST_LINE = re.compile(rb'"?sep=([ -~\t])"?\r?')
_TWICE = object()  # stands for the cells under a name that the header repeats

_Lines = Iterator[tuple[int, bytes]]


def _own_csv_parser() -> ModuleType:
    """Another instance of the module that parses for `csv`, with no limit on the size of a cell.

    The default limit is less than many a document, and that of `csv` itself belongs to the caller.
    """
    spec = importlib.util.find_spec(csv.reader.__module__)
    assert spec
    assert spec.loader
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(2**31 - 1)
    return parser


_PARSER = _own_csv_parser()


def _rows(file: DataFile, usual: str) -> Iterator[Found]:
    """The header, and then each record, as lists of cells."""
    numbered: _Lines = itertools.islice(
        numbered_lines(file, utf8_chunks(file)), (file.options.header_line or 1) - 1, None
    )
    header, numbered = _from_first_text(numbered)
    delimiter = file.options.delimiter
    if said := _EXCEL_FIRST_LINE.fullmatch(header):
        delimiter = delimiter or said[1].decode()
        header, numbered = _from_first_text(itertools.islice(numbered, 1, None))
    unquoted = re.sub(r'"[^"]*"', "", header.decode(errors="replace"))
    delimiter = delimiter or _delimiter(file, header, unquoted, usual)
    # A header typed as `id, text` shows that the spaces after delimiters are not part of the cells.
    is_spaced = delimiter != " " and 0 < unquoted.count(f"{delimiter} ") == unquoted.count(delimiter)
    return _parse(file, numbered, delimiter, is_spaced)


def _from_first_text(numbered: _Lines) -> tuple[bytes, _Lines]:
    """The first line that is not blank, and the lines from that one on."""
    for number, line in numbered:
        if line.strip():
            return line, itertools.chain([(number, line)], numbered)
    return b"", iter(())


def _delimiter(file: DataFile, header: bytes, unquoted: str, usual: str) -> str:
    found = [each for each in _DELIMITERS if each in unquoted]
    if len(found) > 1 and usual not in found:
        raise PlanfeedError(
            f"{file.path}: its header, {brief(header)}, could be split at {' or '.join(map(repr, found))}. "
            "Set `delimiter`."
        )
    return found[0] if len(found) == 1 else usual


def _parse(file: DataFile, numbered: _Lines, delimiter: str, is_spaced: bool) -> Iterator[Found]:
    first = last = size = 0  # the first and last lines and the bytes of the row in hand

    def texts() -> Iterator[str]:
        nonlocal first, last, size
        for number, line in numbered:
            first = first or number
            last = number
            size += len(line) + 1
            if size > file.max_record_bytes + 1:
                raise file.too_large(f"the row at line {first}", "max_record_bytes")
            file.hold("a row", 8 * size)  # The parser keeps four bytes a character, and doubles its buffer.
            yield line.decode(errors="surrogateescape") + "\n"

    quoting = csv.QUOTE_NONE if file.options.quotes is False else csv.QUOTE_MINIMAL
    rows = _PARSER.reader(
        texts(), delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
    # Commas are common in text, and writers of comma-separated files quote them.
    may_be_unquoted = delimiter != "," and file.options.quotes is None
    width = 0  # of the header
    try:
        for cells in rows:
            if may_be_unquoted and last > first and _is_several_rows(cells, delimiter, width):
                file.note(JOINED_ROWS)
            is_quoted_empty = cells == [""] and not is_spaced  # as a file of one column has an empty text
            if is_quoted_empty or any(cell.strip() for cell in cells):
                width = width or len(cells)
                yield cells, size + 8 * len(cells), first  # with a pointer for each cell
            first = size = 0
    except _PARSER.Error as error:
        raise PlanfeedError(
            f"{file.path}, the row at line {first}: a quote or a line end is out of place, or the file is "
            f"cut short ({str(error).partition(' - ')[0]}). Mend it, or set `quotes: false` if quotes are "
            "plain text."
        ) from error


def _is_several_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether each of a row's lines would be a whole row, if its quotes were plain text."""
    own_lines = filter(str.strip, delimiter.join(cells).split("\n"))
    counts = [line.count(delimiter) + 1 for line in own_lines]
    return width > 1 and len(counts) > 1 and set(counts) == {width}


def _header(rows: Iterator[Found]) -> list[str]:
    cells: list[str] = next(rows, ([],))[0]
    return [cell.strip().encode(errors="surrogateescape").decode(errors="replace") for cell in cells]


def _start(file: DataFile, usual: str) -> tuple[Iterator[Found], Codec]:
    rows = _rows(file, usual)
    header = _header(rows)
    repeated = {name: _TWICE for place, name in enumerate(header) if name and name in header[:place]}

    def open_row(cells: list[str]) -> dict[str, Any]:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise RecordError(f"it has {len(cells)} cells, and the header has {len(header)}")
        if _is_header(cells, header):
            raise RecordError("it repeats the header, as where files were joined")
        return dict(zip(header, cells, strict=False)) | repeated

    def decode(cell: Any, kind: Kind) -> Any:
        if cell is _TWICE:
            names = ", ".join(map(repr, repeated))
            raise PlanfeedError(f"{file.path}: its header has {names} more than once. Rename all but one.")
        text = cell if cell.isascii() else as_text(cell.encode(errors="surrogateescape"))
        return text if kind == "text" else _value(text)

    return rows, Codec(open_row, decode)


def _is_header(cells: list[str], header: list[str]) -> bool:
    """In a file of one column, the name may well be a text too."""
    if len(header) < 2 or cells[1].strip() != header[1]:
        return False
    first = cells[0]
    if first.startswith("\ufeff"):  # The parser takes quotes after a byte-order mark for plain text.
        first = first[1:].strip('"')
    return [cell.strip() for cell in (first, *cells[1:])] == header


def _value(text: str) -> Any:
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    try:
        return parse_json(text.encode())
    except JsonSyntaxError:
        pass
    try:  # Python's spelling of a list of flags
        return parse_json(word.encode()) if re.fullmatch(r"(true|false|[][,\s])+", word) else text
    except JsonSyntaxError:
        return text


def _format(usual: str, *suffixes: str) -> RecordFormat:
    return object_format(
        lambda file: _start(file, usual),
        columns=lambda file: _header(_rows(file, usual)) or None,
        suffixes=suffixes,
        options=("delimiter", "header_line", "quotes", "encoding"),
        advice=_ADVICE,
    )


CSV = _format(",", ".csv")
TSV = _format("\t", ".tsv", ".tab")
