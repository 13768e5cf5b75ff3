"""`planfeed gc`: list or remove what a store holds and no plan needs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from planfeed.formats.storage.locations import location
from planfeed.formats.storage.settings import storage_from
from planfeed.tools.commands.options import json_option, storage_option
from planfeed.tools.commands.terminal import print_json, table
from planfeed.tools.gc.collect import Collected, collect
from planfeed.tools.gc.contents import KINDS, Thing
from planfeed.tools.text import counted, printable, size

_SECONDS = {"second": 1, "sec": 1, "minute": 60, "min": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_SECONDS |= {name[0]: seconds for name, seconds in _SECONDS.items()}


def _age(_context: click.Context, _option: click.Parameter, text: str) -> float:
    """An age in seconds. A number needs a unit, since days that were taken for seconds would lose data."""
    match = re.fullmatch(rf"(\d+(?:\.\d+)?) ?({'|'.join(_SECONDS)})s?", "0s" if text == "0" else text)
    if not match or text.endswith("ms"):
        raise click.BadParameter(f"expected a number and a unit, such as 30m, 12h or 7d, not {text!r}.")
    return float(match[1]) * _SECONDS[match[2]]


@click.command("gc")
@click.argument("store")
@click.argument("more", nargs=-1, metavar="")
@click.option(
    "--keep", multiple=True, required=True, metavar="PLAN_OR_LOCK...", help="All that use the store."
)
@click.option("--delete", is_flag=True, help="Remove what is listed.")
@click.option(
    "--older-than",
    default="1d",
    metavar="AGE",
    callback=_age,
    help="Spare what a planner made or used within this time, such as 12h or 7d. The default is 1d.",
)
@storage_option
@json_option
def command(
    store: str,
    more: tuple[str, ...],
    keep: tuple[str, ...],
    delete: bool,
    older_than: float,
    storage: dict[str, Any],
    as_json: bool,
) -> None:
    """List what a store holds that none of the kept plans and locks needs.

    \b
      planfeed gc .planfeed --keep plans/* run.lock
      planfeed gc .planfeed --keep plans/* run.lock --delete

    A store does not know its plans. One that is not kept loses its shards, even if a job is training on it.
    """
    if not all((store, *keep, *more)):  # as from a variable that is not set
        raise click.UsageError("Expected a path, and it is empty.")
    root, *kept = (location(name, Path.cwd(), storage_from(storage)) for name in (store, *keep, *more))
    found = collect(root, kept, older_than=older_than, delete=delete)
    for note in found.notes:
        click.echo(printable(f"Note: {note}"), err=True)
    if as_json:
        print_json({"store": str(root), "deleted": delete, **_as_json(found)})
    else:
        click.echo("\n".join(_as_text(found, is_deleted=delete)))


def _bytes(things: Sequence[Thing]) -> int:
    return sum(thing.size for thing in things)


def _as_json(found: Collected) -> dict[str, Any]:
    return {
        "unneeded": [{"kind": each.kind, "path": each.name, "bytes": each.size} for each in found.unneeded],
        "unneeded_bytes": _bytes(found.unneeded),
        "needed_bytes": _bytes(found.needed),
        "recent_bytes": _bytes(found.recent),
        "foreign": found.foreign,
        "notes": found.notes,
    }


def _as_text(found: Collected, *, is_deleted: bool) -> list[str]:
    def cell(things: Sequence[Thing], kind: str) -> str:
        of_kind = [thing for thing in things if thing.kind == kind]
        return f"{len(of_kind):,} ({size(_bytes(of_kind))})" if of_kind else "-"

    groups = (found.needed, found.recent, found.unneeded)
    lines = [f"{each.name}  {size(each.size)}" for each in found.unneeded if each.kind != "memos"]
    lines += [printable(f"{name} is left alone: planfeed did not make all of it.") for name in found.foreign]
    lines += table(
        ["", "needed", "recently used", "removed" if is_deleted else "not needed"],
        [[kind, *(cell(things, kind) for things in groups)] for kind in KINDS],
    )
    amount = f"{counted(len(found.unneeded), 'item')}, {size(_bytes(found.unneeded))}"
    if not found.unneeded:
        return [*lines, "There is nothing to remove."]
    return [*lines, f"Removed {amount}." if is_deleted else f"--delete would remove {amount}."]
