"""The arguments of `plan` and `preview`: a config, or data files of which one is made."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from planfeed.formats.common.decode import fields
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers import FORMATS, detect
from planfeed.formats.storage.locations import url_scheme
from planfeed.planner.config.inputs import Input, InputOptions
from planfeed.planner.config.run import Config
from planfeed.planner.discovery.paths import in_order, is_hidden
from planfeed.planner.discovery.table_folders import describe_table, names_in
from planfeed.tools.text import printable

_MOST_CONFIG_BYTES = 1 << 24  # A larger .json is not parsed to tell a config from data.


def config_of_files(inputs: tuple[str, ...], keys: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config with the data files as its one source, and those of `keys` that belong at its top level."""
    for name in inputs:
        if name.lower().endswith(".lock"):
            raise click.UsageError(f"To plan from {name}, give its config and --locked.")
        if name.lower().endswith((".yaml", ".yml")):
            raise click.UsageError(f"{name} is a config, so give it alone. It names the data files.")
    input_only = fields(Input).keys() - fields(InputOptions)  # These cannot stand at the top level.
    input_keys = {name: value for name, value in keys.items() if name in input_only}
    top_keys = {name: value for name, value in keys.items() if name not in input_only}
    _warn_of_table(inputs)
    return {"sources": {"data": {"files": _as_one_glob(inputs), **input_keys}}}, top_keys


@contextmanager
def keys_as_flags() -> Iterator[None]:
    """To an error that names a config key, add how to give that key on the command line."""
    try:
        yield
    except PlanfeedError as error:
        keys = fields(Config) | fields(Input)
        if keys.keys() & set(re.findall(r"`(\w+)[`:]", str(error))):
            error.args = (f"{error}\nWithout a config, give a key by its flag, or as --set KEY=VALUE.",)
        raise


def _warn_of_table(inputs: tuple[str, ...]) -> None:
    """The planner trusts a table's files if each is named. Here a shell's glob may have named them."""
    files = [Path(name).absolute() for name in inputs if os.path.isfile(name)]
    if table := describe_table(files, names_in):
        remedy = "Unless you chose just its current files, export the table with its own library."
        click.echo(f"Warning: {printable(table)} {remedy}", err=True)


def _as_one_glob(inputs: tuple[str, ...]) -> list[str]:
    """Treat a shell's matches as a config's glob would: in a fixed order, and each data file once."""
    if len(inputs) == 1 or any(map(url_scheme, inputs)):
        return list(inputs)
    files: dict[str, None] = {}
    for path in in_order(path for path in map(Path, inputs) if not is_hidden(path.name)):
        reader = FORMATS.get(detect(path) or "") if path.is_file() else None
        files[str(reader.parts(path)[reader.named_by] if reader else path)] = None
    return list(files)


def is_config(name: str, *, may_be_data: bool) -> bool:
    """Whether the only argument is a config or an old plan, and not data.

    Unless it `may_be_data`, a .json file or a URL is not taken for data.
    """
    path = Path(name)
    if path.suffix.lower() in (".yaml", ".yml") or os.path.isfile(path / "plan.json"):
        return True
    if url_scheme(name) not in (None, "file"):
        return not may_be_data
    return path.suffix.lower() == ".json" and (not may_be_data or _has_sources(path))


def _has_sources(path: Path) -> bool:
    try:
        is_small = path.stat().st_size < _MOST_CONFIG_BYTES
        return is_small and isinstance(json.loads(path.read_bytes())["sources"], dict)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def is_data(path: Path) -> bool:
    """Whether a file is data and not a config. A .json file counts as a config unless it plainly is none."""
    if path.suffix.lower() != ".json":
        return bool(detect(path))
    try:
        with path.open("rb") as file:
            start = file.read(_MOST_CONFIG_BYTES)
        if len(start) == _MOST_CONFIG_BYTES:
            return b'"sources"' not in start
        value = json.loads(start)
    except json.JSONDecodeError as error:
        return error.msg == "Extra data"  # JSON Lines
    except (OSError, ValueError, RecursionError):  # Reading it as a config will report the error.
        return False
    return not (isinstance(value, dict) and value.keys() & fields(Config).keys())
