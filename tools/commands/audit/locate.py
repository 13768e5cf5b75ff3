"""`planfeed locate`."""

import itertools
from pathlib import Path
from typing import Any

import click

from planfeed.formats.errors import brief
from planfeed.tools.audit.locate.answer import locate
from planfeed.tools.commands.options import (
    LocalPath,
    Whole,
    json_option,
    mesh_option,
    plan_argument,
    tokenizer_option,
)
from planfeed.tools.commands.terminal import print_json
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.text import counted, printable


@click.command("locate")
@plan_argument
@click.option("--file", metavar="FILE", help="A data file: its path, or the end of its path.")
@click.option("--record", type=Whole(0), help="One record of that file, from 0.")
@click.option("--text", "texts", multiple=True, help="Text to find. May be given several times.")
@click.option(
    "--queries",
    type=LocalPath(),
    metavar="FILE",
    help="Texts or token ids to find: a text file with one a line, or a file in any data format.",
)
@click.option("--column", metavar="NAME", help="The column of that file, if it is not `text` or `tokens`.")
@click.option("--ngram", type=Whole(1), help="Find any N consecutive tokens of a text, not just all of it.")
@click.option("--limit", type=Whole(0), help="List only this many places and reasons.")
@mesh_option
@tokenizer_option
@json_option
def command(
    named: NamedPlan,
    file: str | None,
    record: int | None,
    texts: tuple[str, ...],
    queries: Path | None,
    column: str | None,
    ngram: int | None,
    limit: int | None,
    mesh: dict[str, int] | None,
    tokenizer: str | None,
    as_json: bool,
) -> None:
    """Find every step, rank, row and column where some data is trained on, or why it is not.

    \b
      planfeed locate plan --text "the quick brown fox"
      planfeed locate plan --file web/0.jsonl --record 17
    """
    is_misplaced = ngram is not None if file else record is not None
    if bool(file) == bool(texts or queries) or is_misplaced:
        raise click.UsageError(
            "Give --file, perhaps with --record; or --text or --queries, perhaps with --ngram."
        )
    if column is not None and not queries:
        raise click.UsageError("--column goes with --queries.")
    with locate(
        named,
        file=file,
        record=record,
        texts=texts,
        queries=queries,
        column=column,
        ngram=ngram,
        limit=limit,
        mesh=mesh,
        tokenizer=tokenizer,
    ) as found:
        if as_json:
            print_json(found)
            return
        searched = "the trained tokens" if found["notes"] else "the data"
        lines = map(_line, itertools.chain(found["places"], found["not_trained"]))
        verdicts = (_query_line(each, searched) for each in found["queries"])
        for line in itertools.chain(lines, verdicts, found["notes"]):
            click.echo(printable(line))


def _line(found: dict[str, Any]) -> str:
    origin = "{source}  {file}  record {record}  tokens {start}:{end}".format_map(found)
    if "reason" in found:
        return f"not trained  {origin}: {found['explanation']}"
    return "step {step}  rank {rank}  row {row}  column {column}  ".format_map(found) + origin


def _query_line(summary: dict[str, Any], searched: str) -> str:
    query = brief(summary["query"], 200)
    step = summary["first_step"]
    if step is None:
        return f"{query}: {'never trained' if summary['matches'] else f'not in {searched}'}."
    return (
        f"{query}: trained in {counted(summary['places'], 'place')}, first at step {step}. "
        f"A checkpoint taken after at most {counted(step, 'step')} never saw it."
    )
