"""Folders of Delta Lake, Apache Hudi and Apache Iceberg, whose Parquet files are not the table's rows."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers import format_by_suffix
from planfeed.formats.storage.client import RefusedError
from planfeed.formats.storage.locations import Location

P = TypeVar("P", bound=Location | PurePosixPath)

# For each kind of table: its name in messages, its metadata folder, and a pattern for a file in that folder.
_DELTA = "a Delta table", "_delta_log", r"\d+\..+"
_HUDI = "a Hudi table", ".hoodie", r"hoodie\.properties"
_ICEBERG = "an Iceberg table", "metadata", r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?"


def names_in(folder: Location) -> list[str]:
    """The names in a folder. There are none if the folder is absent, or the user may not list it."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, RefusedError):
        return [path.name for path in folder.iterdir()]
    return []


def refuse_tables(files: Iterable[P], list_names: Callable[[P], Iterable[str]], key_path: str) -> None:
    """Refuse Parquet files that lie in a table's folder."""
    if table := describe_table(files, list_names):
        raise PlanfeedError(
            f"{key_path}: {table} Export the table to plain Parquet files with its own library."
        )


def describe_table(files: Iterable[P], list_names: Callable[[P], Iterable[str]]) -> str | None:
    """If any Parquet file lies in a table's folder, at any depth, sentences that say so."""
    nearest: dict[Any, None] = {
        file.parent: None for file in files if format_by_suffix(file.name) == "parquet"
    }
    # A link may lead into a table from outside it.
    nearest |= {folder.resolve(): None for folder in nearest if isinstance(folder, Path)}
    folders = list(dict.fromkeys(each for folder in nearest for each in (folder, *folder.parents)))
    # A folder such as `year=2024` is a partition, and Iceberg keeps its files under `data`.
    suspects = [(folder, kind) for folder in folders if "=" not in folder.name for kind in (_DELTA, _HUDI)]
    suspects += [(folder.parent, _ICEBERG) for folder in folders if folder.name == "data"]

    def describe(number: int) -> str | None:
        folder, (kind, metadata, name_pattern) = suspects[number]
        if not any(re.fullmatch(name_pattern, name) for name in list_names(folder / metadata)):
            return None
        return (
            f"{folder / metadata} shows that this is {kind}. Its Parquet files also hold rows that were "
            "deleted or replaced."
        )

    return next(filter(None, in_parallel(describe, range(len(suspects)))), None)
