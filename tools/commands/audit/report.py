"""`planfeed report`."""

import click

from planfeed.tools.audit.report.page import write_report
from planfeed.tools.commands.options import force_option, mesh_option, plan_argument
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.text import printable


@click.command("report")
@plan_argument
@click.option(
    "-o", "--output", metavar="FILE | URL", default="report.html", help="The default is report.html."
)
@mesh_option
@force_option
def command(named: NamedPlan, output: str, mesh: dict[str, int] | None, force: bool) -> None:
    """Plot a plan's mix, epochs, lengths, padding and imbalance, on one page with its token account."""
    for note in write_report(named.open(), output, mesh=mesh, force=force):
        click.echo(note, err=True)
    click.echo(f"Wrote {printable(output)}.", err=True)
