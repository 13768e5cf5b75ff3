"""`planfeed plan`."""

import os
from contextlib import nullcontext
from typing import Any

import click

from planfeed.formats.plan.directory import Plan
from planfeed.planner import build_plan
from planfeed.planner.build import storage_for
from planfeed.tools.commands.config_options import (
    executor_at,
    ingest_options,
    overrides_from,
    set_option,
    tokenizer_key,
)
from planfeed.tools.commands.config_or_files import config_of_files, is_config, keys_as_flags
from planfeed.tools.commands.options import force_plan_option, json_option, mesh_flag
from planfeed.tools.commands.summary import print_summary
from planfeed.tools.commands.terminal import progress_bars
from planfeed.tools.text import printable, size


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
@force_plan_option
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
    hints = nullcontext() if isinstance(config, str) else keys_as_flags()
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


def _config_and_overrides(
    inputs: tuple[str, ...], keys: dict[str, Any]
) -> tuple[str | dict[str, Any], dict[str, Any]]:
    """The config that the arguments name, or one made of their data files, and the keys that override it."""
    has_shape = "global_batch_size" in keys or "seq_len" in keys  # Data always needs these flags.
    if len(inputs) == 1 and is_config(inputs[0], may_be_data=has_shape):
        return inputs[0], keys
    config, keys = config_of_files(inputs, keys)
    if "global_batch_size" not in keys or not {"seq_len", "fields"} & keys.keys():
        raise click.UsageError("Without a config (.yaml or .json), give --seq-len and --global-batch-size.")
    return config, keys


def _plan_and_step(text: str) -> tuple[str, int]:
    folder, _, step = text.rpartition(":")
    if not (folder and step.replace("_", "").isdecimal()):
        raise click.BadParameter(
            f"expected OLD_PLAN:STEP, such as plan:41200, not {text!r}.", param_hint="--keep"
        )
    return folder, int(step.replace("_", ""))
