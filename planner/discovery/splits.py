"""Which files belong to which split, by the rules of Hugging Face's `datasets`.

Where `datasets` would find no such split, a few more names are understood. docs/data-files.md has the rules.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers import FORMATS, format_by_suffix
from planfeed.planner.discovery.globs import Glob

Splits = dict[str, list[str]]

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARDED = r"data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*"
_SHARDED_IN_ROOT = r"([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*"
_SPLIT_NAME = r"\w+(\.\w+)*"
_NOT_DATA = {"README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dummy_data.zip"}
_PROSE = r"(readme|licen[cs]e|requirements)\.txt"
_SIDECAR = r".*\.(crc|md5|sha\d*(sum)?|asc|sig|lock|idx|index|metadata|dvc|py|md)"
_INDEX_NAMES = {name for each in FORMATS.values() for name in each.indexes}
# `datasets` takes a file for data if any of its suffixes is one of these, in lower case.
_HUB_FORMATS = {
    "csv": "csv",
    "tsv": "tsv",
    "json": "json",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "parquet": "parquet",
    "geoparquet": "parquet",
    "gpq": "parquet",
    "arrow": "arrow",
    "txt": "text",
    "zip": "zip",
}


def hub_format(name: str) -> str | None:
    """The format in which `datasets` reads a file, or `zip` if only its content would tell."""
    base_name = os.path.basename(name)
    if re.fullmatch(_SIDECAR, base_name, re.DOTALL):
        return None
    suffixes = base_name.split(".")[1:]
    return next((_HUB_FORMATS[suffix] for suffix in suffixes if suffix in _HUB_FORMATS), None)


def is_data(name: str, asked_format: str | None) -> bool:
    """Whether planfeed or `datasets` takes a file for data, of `asked_format` if that is given."""
    path = PurePosixPath(name)
    if path.name in _INDEX_NAMES or ".ds" in path.suffixes:  # such as datatrove's `.ds.index`
        return True
    found = format_by_suffix(path.name) or hub_format(name)
    if found is None or re.fullmatch(_PROSE, name.lower()):
        return False
    # Megatron's files and flat ones share `.bin`, so the suffix cannot choose for either.
    return asked_format in (None, found, "megatron", "flat")


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The files that a card's glob stands for. Some names, such as `config.json`, must be asked for."""
    glob = Glob.of(pattern)
    unwanted = _NOT_DATA - {os.path.basename(pattern)}
    special = _special_folders(pattern)
    plain = re.split(r"[*?\[]", str(PurePosixPath(pattern)))[0]  # It saves matching most names.
    return [
        name
        for name in names
        if name.startswith(plain)
        and glob.matches(name)
        and os.path.basename(name) not in unwanted
        and _special_folders(name) == special
    ]


def _special_folders(path: str) -> int:
    """How many of a path's folders are named like `__pycache__`."""
    return sum(folder.startswith("__") for folder in path.split("/")[:-1])


def splits_by_name(names: list[str], asked: str, where: str) -> Splits:
    """The splits of a data set whose card lists no files."""
    if "dataset_dict.json" in names:  # `save_to_disk` gives each split a folder.
        return _grouped(names, r"([^/]+)/.*")
    sharded = _grouped(names, _SHARDED)
    is_valid = all(re.fullmatch(_SPLIT_NAME, split) for split in sharded)
    # One name on every file, as in `data/part-00000-of-00002`, tells no splits apart.
    if sharded and is_valid and names not in sharded.values():
        return sharded
    splits = _by_words(names, _WORDS)
    if not splits and len(sharded) > 1:
        return sharded
    if not splits:
        splits = _without_words(names, asked, where)
    if asked not in _WORDS:
        in_root = _grouped(names, _SHARDED_IN_ROOT)
        splits |= in_root if asked in in_root else _by_words(names, {asked: [asked]}, re.IGNORECASE)
    return splits | sharded


def _without_words(names: list[str], asked: str, where: str) -> Splits:
    """The splits when no name has a split's word: all is `train`, unless each has one as in `Test.csv`."""
    any_case = _by_words(names, _WORDS, re.IGNORECASE)
    others = [name for split, files in any_case.items() if split != "train" for name in files]
    if not others or set(names) != {name for files in any_case.values() for name in files}:
        return {"train": names}
    if asked == "train":
        raise PlanfeedError(
            f"{where} names its splits with capitals, so `datasets` would train on {others[0]} too. Name "
            "them in lower case, or list the data in `files`."
        )
    return any_case


def named_like_held_out(names: list[str]) -> set[str]:
    """The files that would be in `test` or `validation`, if case did not count."""
    words = {split: spellings for split, spellings in _WORDS.items() if split != "train"}
    return {name for files in _by_words(names, words, re.IGNORECASE).values() for name in files}


def missing_shards(names: Iterable[str]) -> int:
    """How many files are missing from series such as `train-00000-of-00003`."""
    series = defaultdict(set)
    for name in names:
        if match := re.fullmatch(r"(.*)-([0-9]{5})-of-([0-9]{5})[^/]*", name, re.DOTALL):
            series[match[1], int(match[3])].add(match[2])
    return sum(max(0, total - len(numbers)) for (_, total), numbers in series.items())


def _by_words(names: list[str], words: Mapping[str, Sequence[str]], flags: int = 0) -> Splits:
    """Assign files to splits by a word in their folders' names, or failing that in their file names."""
    for part in os.path.dirname, os.path.basename:
        splits = {}
        for split, spellings in words.items():
            any_spelling = "|".join(map(re.escape, spellings))
            word = re.compile(rf"(^|[-._ /0-9])({any_spelling})($|[-._ /0-9])", flags)
            if found := [name for name in names if word.search(part(name))]:
                splits[split] = found
        if splits:
            return splits
    return {}


def _grouped(names: list[str], pattern: str) -> Splits:
    """The names that match a regular expression, by its first group."""
    groups: Splits = {}
    for name in names:
        if match := re.fullmatch(pattern, name, re.DOTALL):
            groups.setdefault(match[1], []).append(name)
    return groups
