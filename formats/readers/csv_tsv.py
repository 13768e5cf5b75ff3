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
from planfeed.formats.readers.record_codec import Codec, RawRecord, as_text, codec_format
from planfeed.formats.readers.text_stream import numbered_lines, utf8_chunks

_DELIMITERS = ",\t;|"
# Cells that stand for a value, though they may not be JSON. Case is ignored.
_LITERALS = {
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
_AMBIGUOUS = object()  # stands for the cells under a name that the header repeats

_Lines = Iterator[tuple[int, bytes]]


def _private_csv_parser() -> ModuleType:
    """A second instance of the C module behind `csv`, with no limit on the size of a cell.

    Many documents exceed the default limit. `csv.field_size_limit` would change it for the whole process.
    """
    spec = importlib.util.find_spec(csv.reader.__module__)
    assert spec
    assert spec.loader
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(2**31 - 1)
    return parser


_PARSER = _private_csv_parser()


def _rows(file: DataFile, default_delimiter: str) -> Iterator[RawRecord]:
    """The header, and then each record, as lists of cells."""
    numbered: _Lines = itertools.islice(
        numbered_lines(file, utf8_chunks(file)), (file.options.header_line or 1) - 1, None
    )
    header, numbered = _skip_blank_lines(numbered)
    delimiter = file.options.delimiter
    if declared := _EXCEL_FIRST_LINE.fullmatch(header):
        delimiter = delimiter or declared[1].decode()
        header, numbered = _skip_blank_lines(itertools.islice(numbered, 1, None))
    unquoted = re.sub(r'"[^"]*"', "", header.decode(errors="replace"))
    delimiter = delimiter or _delimiter(file, header, unquoted, default_delimiter)
    # A header typed as `id, text` shows that the spaces after delimiters are not part of the cells.
    is_spaced = delimiter != " " and 0 < unquoted.count(f"{delimiter} ") == unquoted.count(delimiter)
    return _parse(file, numbered, delimiter, is_spaced)


def _skip_blank_lines(numbered: _Lines) -> tuple[bytes, _Lines]:
    """The first line that is not blank, and the lines from that one on."""
    for number, line in numbered:
        if line.strip():
            return line, itertools.chain([(number, line)], numbered)
    return b"", iter(())


def _delimiter(file: DataFile, header: bytes, unquoted: str, default_delimiter: str) -> str:
    """The delimiter that the header shows. If it shows several, the format's default must be among them."""
    found = [each for each in _DELIMITERS if each in unquoted]
    if len(found) > 1 and default_delimiter not in found:
        raise PlanfeedError(
            f"{file.path}: its header, {brief(header)}, could be split at {' or '.join(map(repr, found))}. "
            "Set `delimiter`."
        )
    return found[0] if len(found) == 1 else default_delimiter


def _parse(file: DataFile, numbered: _Lines, delimiter: str, is_spaced: bool) -> Iterator[RawRecord]:
    """The rows that are not blank, each as a list of cells."""
    first = last = size = 0  # of the row being parsed: its first line, its last line, and its bytes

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
    # Writers of comma-separated files quote their cells. With other delimiters many do not, and a stray quote
    # in the text then joins rows.
    may_be_unquoted = delimiter != "," and file.options.quotes is None
    width = 0  # of the header
    try:
        for cells in rows:
            if may_be_unquoted and last > first and _is_several_rows(cells, delimiter, width):
                file.note(JOINED_ROWS)
            is_quoted_empty = cells == [""] and not is_spaced  # an empty text, in a file of one column
            if is_quoted_empty or any(cell.strip() for cell in cells):
                width = width or len(cells)
                yield cells, size + 8 * len(cells), first  # with a pointer for each cell
            first = size = 0
    except _PARSER.Error as error:
        raise PlanfeedError(
            f"{file.path}, the row at line {first}: a quote or a line end is out of position, or the file is "
            f"cut short ({str(error).partition(' - ')[0]}). Mend it, or set `quotes: false` if quotes are "
            "plain text."
        ) from error


def _is_several_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether each of a row's lines would be a whole row, if its quotes were plain text."""
    lines = filter(str.strip, delimiter.join(cells).split("\n"))
    counts = [line.count(delimiter) + 1 for line in lines]
    return width > 1 and len(counts) > 1 and set(counts) == {width}


def _header(rows: Iterator[RawRecord]) -> list[str]:
    cells: list[str] = next(rows, ([],))[0]
    return [cell.strip().encode(errors="surrogateescape").decode(errors="replace") for cell in cells]


def _start(file: DataFile, default_delimiter: str) -> tuple[Iterator[RawRecord], Codec]:
    """A file's rows after the header, and the codec that names their cells."""
    rows = _rows(file, default_delimiter)
    header = _header(rows)
    repeated = {
        name: _AMBIGUOUS for position, name in enumerate(header) if name and name in header[:position]
    }

    def open_row(cells: list[str]) -> dict[str, Any]:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise RecordError(f"it has {len(cells)} cells, and the header has {len(header)}")
        if _is_header(cells, header):
            raise RecordError("it repeats the header, as where files were joined")
        return dict(zip(header, cells, strict=False)) | repeated

    def decode(cell: Any, kind: Kind) -> Any:
        if cell is _AMBIGUOUS:
            names = ", ".join(map(repr, repeated))
            raise PlanfeedError(f"{file.path}: its header has {names} more than once. Rename all but one.")
        text = cell if cell.isascii() else as_text(cell.encode(errors="surrogateescape"))
        if kind in ("scalar", "optional text"):
            return text or None
        return text if kind == "text" else _value(text)

    return rows, Codec(open_row, decode)


def _is_header(cells: list[str], header: list[str]) -> bool:
    """Whether a row repeats the header. Never so with one column, where the name could well be real text."""
    if len(header) < 2 or cells[1].strip() != header[1]:
        return False
    first = cells[0]
    if first.startswith("\ufeff"):  # The parser takes quotes after a byte-order mark for plain text.
        first = first[1:].strip('"')
    return [cell.strip() for cell in (first, *cells[1:])] == header


def _value(text: str) -> Any:
    """A cell as a number, a flag or a list, if it spells one, and else as text."""
    word = text.strip().lower()
    if word in _LITERALS:
        return _LITERALS[word]
    try:
        return parse_json(text.encode())
    except JsonSyntaxError:
        pass
    try:  # Python writes a list of flags as [True, False].
        return parse_json(word.encode()) if re.fullmatch(r"(true|false|[][,\s])+", word) else text
    except JsonSyntaxError:
        return text


def _format(default_delimiter: str, *suffixes: str) -> RecordFormat:
    return codec_format(
        lambda file: _start(file, default_delimiter),
        columns=lambda file: _header(_rows(file, default_delimiter)) or None,
        suffixes=suffixes,
        options=("delimiter", "header_line", "quotes", "encoding"),
        advice=_ADVICE,
        is_untyped=True,
    )


CSV = _format(",", ".csv")
TSV = _format("\t", ".tsv", ".tab")
