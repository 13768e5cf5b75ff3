"""The kinds of output that commands write, and which existing files `--force` may replace with each."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from planfeed.formats.storage.locations import Location, read_range

REPORT_START = "<!DOCTYPE html>\n<!-- A planfeed report. -->\n"
CONFIG_START = "# Imported from "

_HEAD_BYTES = 1 << 16
_TABLE_COLUMNS = {"step", "stage", "source", "file", "shard"}
_RECORDS_COLUMNS = {"file_digest", "record", "first_step"}
_PAGE = re.compile(r"\s*(<!--.*?-->\s*)*+<(!doctype html|html)", re.IGNORECASE | re.DOTALL)
_CONFIG_KEY = re.compile(r"^(sources|stages|seq_len|global_batch_size) *:", re.MULTILINE)


@dataclass(frozen=True)
class Kind:
    name: str  # for messages
    # For a file: given its path and the start of its text, whether it is of this kind, even if it was edited.
    fits: Callable[[Location, str], bool] = lambda _path, _text: False
    marker: str | None = None  # for a folder: the file without which it cannot be read

    def may_replace(self, path: Location) -> bool:
        """Whether an existing file is blank, or of this kind, or any command's earlier output."""
        text = start_of(path)
        is_output = text.startswith((REPORT_START, CONFIG_START)) or _has_columns(path, text, _TABLE_COLUMNS)
        return not text.strip() or bool(is_output) or self.fits(path, text)


def start_of(path: Location) -> str:
    """The start of a file, as text."""
    size = min(path.stat().st_size, _HEAD_BYTES)
    data = bytes(read_range(path, 0, size)) if size else b""
    return data.decode(json.detect_encoding(data), "replace")


def _has_columns(path: Location, text: str, names: set[str]) -> bool | None:
    """Whether a Parquet file has these columns. None if the file is not readable Parquet."""
    if not text.startswith("PAR1"):
        return None
    import pyarrow as pa  # It is slow to import.
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            return set(pq.read_schema(file).names) >= names
    except pa.ArrowInvalid:
        return None


def _is_table(path: Location, text: str) -> bool:
    """A Parquet file with other columns may be training data. One that cannot be read goes by its name."""
    return path.suffix.lower() == ".parquet" and _has_columns(path, text, _TABLE_COLUMNS) is not False


def _is_records(path: Location, text: str) -> bool:
    return bool(_has_columns(path, text, _RECORDS_COLUMNS))


def _is_page(path: Location, text: str) -> bool:
    return path.suffix.lower() in (".html", ".htm") or bool(_PAGE.match(text))


def _is_config(path: Location, text: str) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") or bool(_CONFIG_KEY.search(text))


TABLE = Kind("an exported table", _is_table)
RECORDS = Kind("a table that `locate` wrote", _is_records)
REPORT = Kind("a web page", _is_page)
CONFIG = Kind("a config", _is_config)
PACKS = Kind("a folder", marker="paths.json")
