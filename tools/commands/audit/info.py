"""`planfeed info`."""

import click

from planfeed.tools.commands.options import json_option, plan_argument
from planfeed.tools.commands.summary import print_summary
from planfeed.tools.named_plan import NamedPlan


@click.command("info")
@plan_argument
@json_option
def command(named: NamedPlan, as_json: bool) -> None:
    """Print a plan's summary: its steps, stages, and where each source's tokens went."""
    plan = named.open()
    print_summary(plan.manifest, plan, as_json=as_json)
