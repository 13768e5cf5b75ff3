"""Options that several commands have."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from planfeed.formats.common.decode import ConfigValue, plain
from planfeed.formats.common.values import read_number
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.storage.locations import location, url_scheme
from planfeed.formats.storage.settings import Storage, storage_from
from planfeed.tools.named_plan import NamedPlan, check_job_mesh

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Whole(click.ParamType):  # type: ignore[type-arg]  # It is generic only in the latest clicks.
    """A number of at least `least`, spelled as in a config."""

    name = "N"

    def __init__(self, least: int, *, in_bytes: bool = False) -> None:
        self._least = least
        self._in_bytes = in_bytes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        number = read_number(value, in_bytes=self._in_bytes)
        if number is None or number.denominator != 1 or number < self._least:
            self.fail(f"expected a whole number of at least {self._least}, not {value!r}.", param, ctx)
        return int(number)


class LocalPath(click.ParamType):  # type: ignore[type-arg]
    """A path that may not be a URL. `Path` alone would read s3://bucket as a folder named `s3:`."""

    name = "PATH"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if not value:  # as from a variable that is not set
            self.fail("expected a path, and it is empty.", param, ctx)
        if url_scheme(str(value)) not in (None, "file"):  # Not echoed: a URL may hold a secret.
            self.fail("expected a path on this machine, not a URL.", param, ctx)
        return Path(str(location(value, Path(), Storage())))


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
force_option = click.option("--force", is_flag=True, help="Replace the output if it exists.")
force_plan_option = click.option(
    "--force", is_flag=True, help="Replace a different plan in the output folder."
)
tokenizer_option = click.option(
    "--tokenizer", metavar="NAME", help="A tokenizer to use instead of the plan's."
)
steps_option = click.option(
    "--steps", default=":", metavar="A:B", help="From step A up to B, without B. The default is all."
)


def steps_from(text: str, manifest: Manifest) -> range:
    """Parse `--steps` as some of the steps whose tokens a plan has."""
    whose = "the plan was baked with" if manifest.is_partly_baked else "the plan has"
    return range_from("--steps", text, manifest.loadable_steps, whose)


def range_from(flag: str, text: str, whole: range, whose: str) -> range:
    """Parse `A:B` as a part of `whole`, whose ends are the defaults. `whose` says in an error what has it."""
    ends = text.replace("_", "").split(":")
    if len(ends) != 2 or not all(end.isdecimal() for end in ends if end):
        raise click.BadParameter(f"expected A:B, such as 0:8, not {text!r}.", param_hint=flag)
    found = range(int(ends[0] or whole.start), int(ends[1] or whole.stop))
    if not whole.start <= found.start < found.stop <= whole.stop:
        raise PlanfeedError(
            f"{flag} {text} is empty or out of range: {whose} {whole.start}:{whole.stop}, and B is not "
            "included."
        )
    return found


def _storage(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for each in given:
        name, is_pair, value = each.partition("=")
        if is_pair and name.isidentifier():
            settings[name] = value
        elif os.path.isfile(each):
            settings |= _storage_in(Path(each))
        else:  # Not echoed: the value may be a secret.
            raise click.BadParameter("expected KEY=VALUE, or a YAML or JSON file that exists.")
    return settings


def _storage_in(path: Path) -> dict[str, Any]:
    """The storage settings in a file, which is either a whole config or only those settings."""
    from planfeed.planner.config.yaml_file import read_config_file  # The planner is slow to import.

    found = plain(ConfigValue(read_config_file(path), ""))
    if isinstance(found, dict) and found.keys() & {"storage", "sources"}:
        found = found.get("storage") or {}
    if not isinstance(found, dict):
        raise PlanfeedError(f"{path}: expected a config, or the keys and values of `storage`.")
    return found


storage_option = click.option(
    "--storage",
    multiple=True,
    metavar="FILE | KEY=VALUE",
    callback=_storage,
    help="How to reach URLs: a config that has `storage`, or one key, such as credentials=environment.",
)


def plan_argument(function: Callable[..., T]) -> Callable[..., T]:
    """Add PLAN, --store, --data and --storage, and pass them to the command as one `NamedPlan`."""

    @click.argument("folder", metavar="PLAN")
    @click.option("--store", metavar="DIR | URL", help="Where the store is, if it has moved.")
    @click.option("--data", metavar="DIR | URL", help="Where the token files are, if they have moved.")
    @storage_option
    @functools.wraps(function)
    def command(
        folder: str, store: str | None, data: str | None, storage: dict[str, Any], **others: Any
    ) -> T:
        return function(NamedPlan(folder, store, data, storage_from(storage)), **others)

    return command


def _mesh(_context: click.Context, _option: click.Parameter, text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    pairs = [part.strip().partition("=") for part in text.split(",")]
    mesh = {name: int(size) for name, _, size in pairs if name and size.isdecimal()}
    if len(mesh) < len(pairs):
        raise click.BadParameter(f"expected each dimension's size once, such as dp=8,tp=2, not {text!r}.")
    return mesh


def _job_mesh(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, int] | None:
    mesh = _mesh(context, option, text)
    try:
        check_job_mesh(mesh or {})
    except PlanfeedError as error:
        raise click.BadParameter(str(error)) from None
    return mesh


mesh_flag = functools.partial(click.option, "--mesh", metavar="dp=8,tp=2", callback=_mesh)
mesh_option = mesh_flag(callback=_job_mesh, help="The job's mesh, if it is not the plan's.")
