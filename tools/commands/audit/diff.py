"""`planfeed diff`."""

from typing import Any

import click

from planfeed.formats.plan.directory import Plan
from planfeed.tools.audit.diff import diff
from planfeed.tools.audit.folding import with_totals
from planfeed.tools.commands.options import json_option, storage_option
from planfeed.tools.commands.terminal import print_json, table
from planfeed.tools.text import printable


@click.command("diff")
@click.argument("a", metavar="PLAN")
@click.argument("b", metavar="OTHER_PLAN")
@storage_option
@json_option
def command(a: str, b: str, storage: dict[str, Any], as_json: bool) -> int:
    """Compare two plans. Exit 0 if their steps are the same, whichever rank gets a row, and 1 if not."""
    found = diff(Plan(a, storage=storage), Plan(b, storage=storage))
    step = found["first_different_step"]
    steps_a, steps_b = found["steps"]
    if as_json:
        print_json(found)
    elif step is None:
        click.echo(f"The plans have the same {steps_a:,} steps.")
    else:
        how = (
            "where one of them ends"
            if step == min(steps_a, steps_b)
            else "which holds other rows or settings"
        )
        click.echo(
            f"The plans have {steps_a:,} and {steps_b:,} steps. They differ from step {step} on, {how}."
        )
        click.echo("".join(f"  {printable(cause)}\n" for cause in found["causes"]))
        rows = []
        for line in with_totals(found["tokens"]):
            in_a, in_b = (sum(found["tokens"][name][plan] for name in line.sources) for plan in "ab")
            rows.append([line.label, f"{in_a:,}", f"{in_b:,}", f"{in_b - in_a:+,}"])
        click.echo("\n".join(table(["tokens of", a, b, "change"], rows)))
    for note in [] if as_json else found["notes"]:
        click.echo(printable(f"note: {note}"))
    return int(step is not None)
