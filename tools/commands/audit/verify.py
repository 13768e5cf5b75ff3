"""`planfeed verify`."""

from pathlib import Path

import click

from planfeed.tools.audit.verify.checks import verify
from planfeed.tools.commands.options import LocalPath, json_option, plan_argument
from planfeed.tools.commands.terminal import print_json, progress_bars
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.text import counted, printable


@click.command("verify")
@plan_argument
@click.option("--deep", is_flag=True, help="Also hash every shard, baked part and file read in place.")
@click.option(
    "--trace", type=LocalPath(), metavar="DIR", help="Also replay what `Loader(trace=DIR)` recorded."
)
@click.option("--earlier", multiple=True, metavar="PLAN", help="A plan that the traced run used before.")
@json_option
def command(named: NamedPlan, deep: bool, trace: Path | None, earlier: tuple[str, ...], as_json: bool) -> int:
    """Check a plan's digests and structure, and that all its shards are there. Exit 1 on damage."""
    if earlier and trace is None:
        raise click.UsageError("--earlier goes with --trace.")
    earlier_plans = [named.with_folder(each) for each in earlier]
    with progress_bars() as progress:
        verdict = verify(named, deep=deep, trace=trace, earlier=earlier_plans, progress=progress)
    if as_json:
        print_json(verdict.as_json())
        return int(bool(verdict.faults))
    for each in verdict.findings:
        click.echo(printable(f"{'FAULT' if each.is_fault else 'note'}: {each.message}"))
    if verdict.faults:
        click.echo(printable(f"{named.folder}: {counted(len(verdict.faults), 'fault')}."))
        return 1
    click.echo(printable(f"{named.folder} is sound: {', '.join(verdict.checked)}."))
    return 0
