"""`planfeed export`."""

from pathlib import Path

import click

from planfeed.tools.audit.export import export_parquet
from planfeed.tools.audit.xtuner import export_xtuner
from planfeed.tools.commands.options import force_option, mesh_option, plan_argument
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.text import printable


@click.command("export")
@plan_argument
@click.option(
    "--to",
    "target",
    type=click.Choice(["parquet", "xtuner"]),
    default="parquet",
    help="The default is parquet.",
)
@click.option("-o", "--output", metavar="PATH | URL", help="The default is PLAN.parquet, or PLAN-xtuner.")
@mesh_option
@force_option
def command(
    named: NamedPlan,
    target: str,
    output: str | None,
    mesh: dict[str, int] | None,
    force: bool,
) -> None:
    """Write a plan as a Parquet table of slices, for SQL, or as XTuner's preset packs and order."""
    plan = named.open()
    stem = plan.path if isinstance(plan.path, Path) else plan.path.name
    if target == "parquet":
        output = output or f"{stem}.parquet"
        export_parquet(plan, output, mesh=mesh, force=force)
    else:
        output = output or f"{stem}-xtuner"
        packs = export_xtuner(plan, output, mesh=mesh, force=force)
        click.echo(
            f"In XTuner use pack_max_length={packs.pack_max_length}, and a global batch of "
            f"{packs.global_batch_size} on {packs.data_ranks} data ranks. It tokenizes the files again, and "
            "must get the same tokens.",
            err=True,
        )
        for warning in packs.warnings:
            click.echo(f"Warning: {printable(warning)}", err=True)
    click.echo(f"Wrote {printable(output)}.", err=True)
