"""`planfeed show`."""

from collections.abc import Iterator
from typing import Any

import click

from planfeed.tools.audit.show import show
from planfeed.tools.commands.marked_text import field_lines, marked_text, sequence_label
from planfeed.tools.commands.options import Whole, json_option, mesh_option, plan_argument, tokenizer_option
from planfeed.tools.commands.terminal import columns_text, print_json
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.text import counted, printable


@click.command("show")
@plan_argument
@click.option("--step", type=Whole(0), required=True, help="The step, counted from 0.")
@click.option("--rank", type=Whole(0), help="Only the rows of this global rank.")
@mesh_option
@tokenizer_option
@json_option
def command(
    named: NamedPlan,
    step: int,
    rank: int | None,
    mesh: dict[str, int] | None,
    tokenizer: str | None,
    as_json: bool,
) -> None:
    """Print a step's rows: each slice's source, file, record, range and stored columns, and its text.

    Targets stand between ⟦ and ⟧. Long runs of repeated tokens, a cause of loss spikes, are flagged.
    """
    shown = show(named, step, rank=rank, mesh=mesh, tokenizer=tokenizer)
    if as_json:
        print_json(shown)
        return
    count = counted(shown["pairs"], "pair") if "pairs" in shown else f"{shown['loss_tokens']:,} targets"
    click.echo(f"step {step:,} of stage {printable(shown['stage'])}: {count}")
    for row in shown["rows"]:
        click.echo("\n".join(_lines(row)))


def _lines(row: dict[str, Any]) -> Iterator[str]:
    """The lines that print one row: a heading, and each slice's origin and text."""
    where = "row {row}: rank {rank}, micro-step {micro_step}, row {batch_row} of its batch".format_map(row)
    yield "\n" + click.style(where + ("" if row["slices"] else ", empty"), bold=True)
    for shown in row["slices"]:
        origin = printable(f"{shown['source']}  {shown['file']}  record {shown['record']}")
        if label := sequence_label(shown.get("side"), shown.get("sequence", 0), shown.get("sequences", 1)):
            origin += f"  {label}"
        stored = columns_text(shown["columns"])
        if "fields" in shown:
            yield f"  {click.style(origin + stored, fg='cyan')}"
            yield from field_lines(shown["fields"])
            continue
        yield click.style(
            f"  column {shown['column']}  {origin}  tokens {shown['start']}:{shown['end']}{stored}", fg="cyan"
        )
        for run in shown["repeats"]:
            columns = f"{shown['column'] + run['start']}:{shown['column'] + run['end']}"
            times = (run["end"] - run["start"]) // run["period"]
            yield click.style(
                f"  ! repeated: {counted(run['period'], 'token')}, {times} times, in columns {columns}",
                fg="red",
            )
        yield "    " + marked_text(shown)
