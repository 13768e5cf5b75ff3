"""`planfeed import`: orders and configs made for other loaders."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from planfeed.tools.commands.options import F, LocalPath, Whole, force_option, force_plan_option, json_option
from planfeed.tools.commands.summary import print_summary
from planfeed.tools.commands.terminal import progress_bars
from planfeed.tools.importers import from_foundry, from_megatron, from_o41
from planfeed.tools.importers.translation import Translation, import_config
from planfeed.tools.importers.xtuner.plan import import_packs
from planfeed.tools.text import printable

_steps_option = click.option("--steps", type=Whole(1), help="The run's length, instead of the file's.")


@click.group("import")
def command() -> None:
    """Turn another loader's order into a plan, or its settings into a config."""


@command.command(short_help="Make a plan of XTuner's preset packs.")
@click.argument("pack_folder", type=LocalPath(), metavar="PACK_DIR")
@click.option(
    "--order",
    type=LocalPath(),
    metavar="ORDER.npy",
    required=True,
    help="The packs' numbers, in training order.",
)
@click.option(
    "--config",
    metavar="FILE",
    required=True,
    help="A config with the files, tokenizer, seq_len and batch size.",
)
@click.option("-o", "--output", metavar="DIR | URL", required=True, help="The plan's folder.")
@click.option(
    "--short",
    type=click.Choice(["error", "pad"]),
    default="error",
    help="What a pack under seq_len gets. The default is error.",
)
@click.option(
    "--long",
    type=click.Choice(["error", "truncate"]),
    default="error",
    help="What a pack over seq_len gets. The default is error.",
)
@click.option(
    "--sample-index",
    type=click.Choice(["chunk", "line"]),
    help="What sample_idx counts in rows with character ranges.",
)
@force_plan_option
@json_option
def xtuner(
    pack_folder: Path,
    order: Path,
    config: str,
    output: str,
    short: str,
    long: str,
    sample_index: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Make a plan of XTuner's preset packs, in a given order. Packs may be repeated or left out."""
    with progress_bars() as progress:
        plan = import_packs(
            pack_folder,
            order,
            config,
            output,
            pads=short == "pad",
            truncates=long == "truncate",
            sample_index=sample_index,
            force=force,
            progress=progress,
        )
    print_summary(plan.manifest, plan, as_json=as_json)
    click.echo(f"Wrote {printable(output)}.", err=True)


def _file_argument(function: F) -> F:
    output = click.option(
        "-o",
        "--output",
        type=LocalPath(),
        metavar="FILE",
        help="The config to write. The default is standard output.",
    )
    return click.argument("file", type=LocalPath())(output(force_option(function)))


def _pairs(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in text[1:] for text in texts):
        raise click.BadParameter("expected NAME=VALUE.")
    return dict(text.split("=", 1) for text in texts)


def _set_option(help: str) -> Callable[[F], F]:
    return click.option("--set", "given", metavar="NAME=VALUE", multiple=True, callback=_pairs, help=help)


@command.command(short_help="Write the config for an o41-training-data config.")
@_file_argument
@click.option(
    "--steps",
    type=Whole(1),
    multiple=True,
    help="The length of infinite stages: once for all, or once for each.",
)
def o41(file: Path, output: Path | None, force: bool, steps: tuple[int, ...]) -> None:
    """Write the config for a JSON config of o41-training-data."""
    _write(file, output, force, lambda out: from_o41.translate(out, steps))


@command.command(short_help="Write the config for an LLM Foundry YAML.")
@_file_argument
@_steps_option
@_set_option("Set one of the file's keys, such as variables.data_local.")
def foundry(file: Path, output: Path | None, force: bool, steps: int | None, given: dict[str, str]) -> None:
    """Write the config for the train_loader of an LLM Foundry YAML."""
    _write(file, output, force, lambda out: from_foundry.translate(out, steps, given))


@command.command(short_help="Write the config for a Megatron launch script.")
@_file_argument
@_steps_option
@_set_option("Set one of the script's variables.")
@click.option("--world-size", type=Whole(1), help="The number of ranks, for the mesh.")
def megatron(
    file: Path,
    output: Path | None,
    force: bool,
    steps: int | None,
    given: dict[str, str],
    world_size: int | None,
) -> None:
    """Write the config for Megatron's arguments: a launch script, which is not run, a list, YAML or JSON."""
    _write(file, output, force, lambda out: from_megatron.translate(out, steps, given, world_size))


def _write(
    file: Path, output: Path | None, force: bool, translate: Callable[[Translation], dict[str, Any]]
) -> None:
    text, notes = import_config(file, output, translate, force=force)
    if output:
        notes.append(f"Wrote {printable(str(output))}.")
    else:
        click.echo(text, nl=False)
    for line in notes:
        click.echo(line, err=True)
