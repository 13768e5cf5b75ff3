"""`planfeed plan`."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click

from planfeed.formats.common.decode import fields
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan
from planfeed.formats.readers import FORMATS, detect
from planfeed.formats.storage.locations import url_scheme
from planfeed.planner import build_plan
from planfeed.planner.build import storage_for
from planfeed.planner.config.inputs import Input, InputOptions
from planfeed.planner.config.run import Config
from planfeed.planner.discovery.paths import in_order, is_hidden
from planfeed.planner.discovery.table_folders import describe_table, names_in
from planfeed.tools.commands.config_options import (
    executor_at,
    ingest_options,
    overrides_from,
    set_option,
    tokenizer_key,
)
from planfeed.tools.commands.options import json_option, mesh_flag
from planfeed.tools.commands.summary import print_summary
from planfeed.tools.commands.terminal import progress_bars
from planfeed.tools.text import printable, size

_MOST_CONFIG_BYTES = 1 << 24  # A larger .json is data, and is not parsed to find that out.


@click.command("plan")
@click.argument("inputs", nargs=-1, required=True, metavar="CONFIG | FILES... | OLD_PLAN")
@click.option("-o", "--output", metavar="DIR | URL", help="The plan's folder.")
@tokenizer_key
@click.option("--seq-len", metavar="N", help="Tokens a row.")
@click.option("--global-batch-size", metavar="N", help="Rows a step, over all ranks.")
@click.option(
    "--micro-batch-size", metavar="N", help="Rows that a rank gets at once. The default is all of its share."
)
@mesh_flag(help="The job's mesh, to balance its ranks' work. A plan runs on any other too.")
@click.option("--packing", metavar="NAME", help="best_fit (the default), concat or none.")
@click.option("--seed", metavar="N", help="Decides the order. The default is 0.")
@set_option
@click.option("--holdout", metavar="NAME", help="Plan the evaluation of this held-out part.")
@click.option(
    "--keep", metavar="OLD_PLAN:STEP", help="Write nothing and exit 1 if a step before STEP changes."
)
@click.option(
    "--expect", metavar="FINGERPRINT", help="Write nothing and exit 1 if the fingerprint is another."
)
@click.option("--dry-run", is_flag=True, help="Fill the store and print the summary, but write no plan.")
@click.option("--force", is_flag=True, help="Replace a different plan in the output folder.")
@click.option("--locked", is_flag=True, help="Plan from the lock that `ingest` wrote, and read no data.")
@click.option("--data", metavar="DIR | URL", help="Ingest an old plan's files again, from this folder.")
@ingest_options
@json_option
def command(
    inputs: tuple[str, ...],
    output: str | None,
    holdout: str | None,
    keep: str | None,
    expect: str | None,
    dry_run: bool,
    force: bool,
    locked: bool,
    data: str | None,
    workers: int | None,
    scheduler: str | None,
    rehash: bool,
    storage: dict[str, Any],
    as_json: bool,
    pairs: tuple[str, ...],
    **keys: Any,
) -> None:
    """Make a plan from a config, or from data files and flags.

    \b
      planfeed plan run.yaml -o plan
      planfeed plan data/*.jsonl --tokenizer bytes --seq-len 1024 --global-batch-size 32 -o plan

    With a config, a flag such as --seed replaces the top-level key of that name. With files, columns
    of the usual names are found, and --set names others: text=body, messages=dialog, or
    prompt=question and response=answer. The plan has one epoch; for more, --set "stages={epochs: 3}".

    Given an old plan, it makes that plan's arrays again. With --data, that needs no store.
    """
    if not output and not dry_run:
        raise click.UsageError("Say where the plan goes, with -o DIR.")
    if expect is not None and (not expect.strip() or os.path.exists(expect)):  # Neither is a fingerprint.
        raise click.UsageError(
            f'--expect takes a fingerprint, not {expect!r}. For one in a file, write --expect "$(cat FILE)".'
        )
    config, overrides = _config_and_overrides(inputs, overrides_from(pairs, keys, storage))
    if locked and (scheduler or not isinstance(config, str)):
        raise click.UsageError("--locked needs a config, and takes no --scheduler, since it ingests nothing.")
    memory = 0.0
    hints = nullcontext() if isinstance(config, str) else _keys_as_flags()
    with executor_at(scheduler) as executor, progress_bars() as show, hints:

        def progress(phase: str, done: float, total: float | None) -> None:
            nonlocal memory
            if phase == "memory":
                memory = max(memory, done)
            else:
                show(phase, done, total)

        manifest = build_plan(
            config,
            None if dry_run else output,
            overrides=overrides,
            holdout=holdout,
            keep=None if keep is None else _plan_and_step(keep),
            expect=expect,
            force=force,
            locked=locked,
            workers=workers,
            executor=executor,
            rehash=rehash,
            progress=progress,
            data=data,
        )
    plan = None  # The summary needs the opened plan only to list bad records.
    if (
        output
        and not dry_run
        and any("bad_records" in each.notes for each in manifest.listed_accounts.values())
    ):
        plan = Plan(output, storage=storage_for(config, overrides))
    print_summary(manifest, plan, as_json=as_json)
    outcome = "Dry run: no plan was written" if dry_run else f"Wrote {printable(str(output))}"
    click.echo(f"{outcome}. Planning's buffers stayed under {size(memory)}.", err=True)


@contextmanager
def _keys_as_flags() -> Iterator[None]:
    """To an error that names a config key, add how to give that key on the command line."""
    try:
        yield
    except PlanfeedError as error:
        keys = fields(Config) | fields(Input)
        if keys.keys() & set(re.findall(r"`(\w+)[`:]", str(error))):
            error.args = (f"{error}\nWithout a config, give a key by its flag, or as --set KEY=VALUE.",)
        raise


def _config_and_overrides(
    inputs: tuple[str, ...], keys: dict[str, Any]
) -> tuple[str | dict[str, Any], dict[str, Any]]:
    """The config that the arguments name, or one made of their data files, and the keys that override it."""
    if len(inputs) == 1 and _is_config(inputs[0], has_shape="global_batch_size" in keys or "seq_len" in keys):
        return inputs[0], keys
    for name in inputs:
        if name.lower().endswith(".lock"):
            raise click.UsageError(f"To plan from {name}, give its config and --locked.")
        if name.lower().endswith((".yaml", ".yml")):
            raise click.UsageError(f"{name} is a config, so give it alone. It names the data files.")
    if "global_batch_size" not in keys or not {"seq_len", "fields"} & keys.keys():
        raise click.UsageError("Without a config (.yaml or .json), give --seq-len and --global-batch-size.")
    input_only = fields(Input).keys() - fields(InputOptions)  # These cannot stand at the top level.
    input_keys = {name: keys.pop(name) for name in list(keys) if name in input_only}
    _warn_of_table(inputs)
    return {"sources": {"data": {"files": _as_one_glob(inputs), **input_keys}}}, keys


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


def _is_config(name: str, *, has_shape: bool) -> bool:
    """Whether the only argument is a config or an old plan, and not data.

    `has_shape` says whether flags gave `seq_len` or the batch size, which data always needs.
    """
    path = Path(name)
    if path.suffix.lower() in (".yaml", ".yml") or os.path.isfile(path / "plan.json"):
        return True
    if url_scheme(name) not in (None, "file"):
        return not has_shape
    return path.suffix.lower() == ".json" and (not has_shape or _has_sources(path))


def _has_sources(path: Path) -> bool:
    try:
        is_small = path.stat().st_size < _MOST_CONFIG_BYTES
        return is_small and isinstance(json.loads(path.read_bytes())["sources"], dict)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _plan_and_step(text: str) -> tuple[str, int]:
    folder, _, step = text.rpartition(":")
    if not (folder and step.replace("_", "").isdecimal()):
        raise click.BadParameter(
            f"expected OLD_PLAN:STEP, such as plan:41200, not {text!r}.", param_hint="--keep"
        )
    return folder, int(step.replace("_", ""))
