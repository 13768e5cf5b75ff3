"""A data set's card: its subsets, their files, how to read them, and how many records they have."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import yaml

from planfeed.formats.errors import PlanfeedError, brief, explaining
from planfeed.formats.readers.charsets import check_encoding
from planfeed.formats.storage.locations import Location

T = TypeVar("T")

README = "README.md"
_YAML = ".huggingface.yaml"  # Its keys replace those of the README's header.
_OLD_COUNTS = "dataset_infos.json"
CARD_FILES = (README, _YAML, _OLD_COUNTS)

_FAMILIES = {"jsonl": "json", "tsv": "csv"}
# The options of `datasets` that change the records and have no equivalent, with their defaults. Those that
# pass over bad input, such as `on_bad_lines`, are not here: planfeed stops at such input, and says why.
_UNSUPPORTED: dict[str, dict[str, Any]] = {
    "csv": {
        **dict.fromkeys(["names", "column_names", "prefix", "usecols", "index_col", "nrows", "comment"]),
        **dict.fromkeys(["escapechar", "lineterminator", "dialect", "converters", "thousands"]),
        **dict.fromkeys(["na_values", "true_values", "false_values"]),
        "quotechar": '"',
        "doublequote": True,
        "skipinitialspace": False,
        "skip_blank_lines": True,
        "skipfooter": 0,
        "decimal": ".",
    },
    "parquet": {"filters": None, "columns": None},
    "text": {"keep_linebreaks": False},
}
_COLUMN_CHOICES = ("columns", "usecols")
_RECORDS = {"line": "line", "paragraph": "paragraph", "document": "file"}
_QUOTE_NONE = 3  # as Python's `csv` numbers it


class _SplitFiles(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str | int = "default"
    data_files: str | list[str | _SplitFiles] | dict[str, str | list[str]] | None = None
    data_dir: str | None = None
    default: bool = False


class _SplitInfo(msgspec.Struct):
    name: str | int
    num_examples: int | None = None


class _Info(msgspec.Struct):
    config_name: str | int | None = None
    splits: list[_SplitInfo] | dict[str, _SplitInfo] | None = None

    def counts(self) -> dict[str, int]:
        splits = self.splits.values() if isinstance(self.splits, dict) else self.splits or []
        return {str(each.name): each.num_examples for each in splits if each.num_examples is not None}


@dataclass(frozen=True)
class Subset:
    """An entry of a card's `configs`."""

    name: str = "default"
    folder: str = ""
    patterns: dict[str, list[str]] | None = None  # globs by split. If None, files' names give the splits.
    options: Mapping[str, Any] = field(default_factory=dict)
    is_default: bool = False


@dataclass(frozen=True)
class Card:
    name: str  # of the file that has the subsets, for messages
    subsets: dict[str, Subset]
    counts: dict[str, dict[str, int]]  # of records, by subset and split


def read_card(files: Mapping[str, Location]) -> Card:
    """Read a card from whichever of the `CARD_FILES` a data set has."""
    name = README
    subsets: dict[str, Subset] = {}
    counts = _parsed(files[_OLD_COUNTS], _old_counts) if _OLD_COUNTS in files else {}
    card_counts: dict[str, dict[str, int]] = {}
    for file_name, parse in (README, _header), (_YAML, _sections):
        found = _parsed(files[file_name], parse) if file_name in files else {}
        if "configs" in found:
            name = file_name
            subsets = found["configs"]
        card_counts = found.get("dataset_info", card_counts)
    return Card(name, subsets, counts | card_counts)


def _parsed(path: Location, parse: Callable[[str], T]) -> T:
    with explaining("read", path):
        text = path.read_bytes().decode("utf-8-sig", "replace").replace("\r\n", "\n")
    try:
        return parse(text)
    except (yaml.YAMLError, ValueError, msgspec.MsgspecError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise PlanfeedError(
            f"{path}: its subsets and splits cannot be read: {reason}. List the data in `files`."
        ) from error


def _header(text: str) -> dict[str, Any]:
    header = re.match(r"\s*---[ \t]*\n(.*?)\n---", text, re.DOTALL)
    return _sections(header[1]) if header else {}


def _sections(text: str) -> dict[str, Any]:
    """The subsets under `configs` and the counts under `dataset_info`, if the YAML has those keys."""
    values = yaml.safe_load(text)
    sections: dict[str, Any] = {}
    if not isinstance(values, dict):
        return sections
    if "configs" in values:
        entries = msgspec.convert(values["configs"] or [], list[dict[str, Any]])
        sections["configs"] = {subset.name: subset for subset in map(_subset, entries)}
    if "dataset_info" in values:
        given = msgspec.convert(values["dataset_info"] or [], _Info | list[_Info], strict=False)
        infos = given if isinstance(given, list) else [given]
        sections["dataset_info"] = {str(each.config_name or "default"): each.counts() for each in infos}
    return sections


def _old_counts(text: str) -> dict[str, dict[str, int]]:
    infos = msgspec.convert(json.loads(text), dict[str, _Info], strict=False)
    return {name if len(infos) > 1 else "default": info.counts() for name, info in infos.items()}


def _subset(entry: dict[str, Any]) -> Subset:
    config = msgspec.convert(entry, _Config)
    patterns = None if config.data_files is None else _patterns(config)
    return Subset(str(config.config_name), config.data_dir or "", patterns, entry, config.default)


def _patterns(config: _Config) -> dict[str, list[str]]:
    """Each split's globs, from any of the ways in which a card may write them."""
    given = config.data_files or []
    if isinstance(given, dict):
        entries = [_SplitFiles(split, path) for split, path in given.items()]
    else:
        listed = [given] if isinstance(given, str) else given
        entries = [_SplitFiles("train", each) if isinstance(each, str) else each for each in listed]
    patterns: dict[str, list[str]] = {}
    for entry in entries:
        paths = [entry.path] if isinstance(entry.path, str) else entry.path
        patterns.setdefault(entry.split, []).extend(paths)
    return patterns


def family_of(format_name: str) -> str:
    """The name of the reader that `datasets` uses for a format. Formats that share one share its options."""
    return _FAMILIES.get(format_name, format_name)


def input_keys(subset: Subset, format_name: str, where: str, *, names_columns: bool) -> dict[str, Any]:
    """Translate a subset's reader options into keys of an input. An option with no equivalent is refused.

    The card's choice of columns is ignored if the input names its own, which `names_columns` says.
    """
    family = family_of(format_name)
    options = subset.options

    def refusal(name: str) -> PlanfeedError:
        remedy = "Save what `datasets` loads to files, or list the data in `files`."
        if name in _COLUMN_CHOICES:
            remedy = "Name the columns to use, as with `text: COLUMN`."
        return PlanfeedError(
            f"{where} sets `{name}` to {brief(options[name])}, which changes the records, and which planfeed "
            f"cannot do. {remedy}"
        )

    def option(name: str, default: Any, is_valid: Callable[[Any], bool]) -> Any:
        value = options.get(name)
        if value is not None and not is_valid(value):
            raise refusal(name)
        return default if value is None else value

    for name, default in _UNSUPPORTED.get(family, {}).items():
        if options.get(name) not in (None, default) and not (names_columns and name in _COLUMN_CHOICES):
            raise refusal(name)
    keys: dict[str, Any] = {}
    if family in ("csv", "json", "text"):
        encoding = option("encoding", "utf-8", _is_text_encoding)
        keys["encoding"] = None if re.fullmatch(r"(?i)utf[-_]?8([-_]sig)?", encoding) else encoding
    if family == "json":
        keys["records_key"] = option(
            "field", None, lambda key: format_name == "json" and isinstance(key, str)
        )
    if family == "text":
        keys["records"] = _RECORDS.get(option("sample_by", None, lambda value: value in list(_RECORDS)))
    if family == "csv":
        if options.get("header", "infer") is None:  # The first line is a record.
            raise refusal("header")
        header = option("header", "infer", lambda value: value == "infer" or _is_count(value))
        lines_above = option("skiprows", 0, _is_count) + (0 if header == "infer" else header)
        keys["header_line"] = lines_above + 1 if lines_above else None
        keys["delimiter"] = option("delimiter", None, _is_delimiter) or option("sep", None, _is_delimiter)
        keys["delimiter"] = keys["delimiter"] and keys["delimiter"].replace(r"\t", "\t")
        keys["quotes"] = False if option("quoting", 0, _is_count) == _QUOTE_NONE else None
    return {name: value for name, value in keys.items() if value is not None}


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_delimiter(value: object) -> bool:
    """One character, or `\\t`. pandas takes longer ones as regular expressions, which are refused."""
    return isinstance(value, str) and (value == r"\t" or (len(value) == 1 and value not in '"\r\n'))


def _is_text_encoding(value: Any) -> bool:
    try:
        check_encoding(value)
    except (TypeError, ValueError):
        return False
    return True
