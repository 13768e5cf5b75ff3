"""`planfeed locate`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from planfeed.formats.errors import brief
from planfeed.tools.audit.locate.answer import LISTED_STEPS, locate
from planfeed.tools.commands.options import (
    LocalPath,
    Whole,
    force_option,
    json_option,
    mesh_option,
    plan_argument,
    tokenizer_option,
)
from planfeed.tools.commands.terminal import columns_text, print_json
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.text import counted, printable

_MOST_ABSENT_QUERIES = 20  # More than this many are counted, and not listed.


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
@click.option("--where", metavar="CONDITION", help="Only the records whose stored columns pass this.")
@click.option("--limit", type=Whole(0), help="List only this many records; with --json, places and reasons.")
@click.option(
    "-o", "--output", metavar="FILE.parquet", help="Write every record found, for `exclude` to read."
)
@force_option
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
    where: str | None,
    limit: int | None,
    output: str | None,
    force: bool,
    mesh: dict[str, int] | None,
    tokenizer: str | None,
    as_json: bool,
) -> None:
    """Find the steps that train on some data, or why none does. With --json, every rank, row and column.

    \b
      planfeed locate plan --text "the quick brown fox"
      planfeed locate plan --file web/0.jsonl --record 17
      planfeed locate plan --where 'url == "https://example.com/a"'
      planfeed locate plan --queries test.jsonl --ngram 13 -o hits.parquet
    """
    is_search = bool(texts or queries)
    is_misplaced = (record is not None and not file) or (ngram is not None and not is_search)
    if (is_search and file) or is_misplaced or not (is_search or file or where is not None):
        raise click.UsageError(
            "Give --file, perhaps with --record; or --text or --queries, perhaps with --ngram; or --where, "
            "alone or with those."
        )
    if column is not None and not queries:
        raise click.UsageError("--column goes with --queries.")
    with locate(
        named,
        file=file,
        record=record,
        texts=texts or None,
        queries=queries,
        column=column,
        ngram=ngram,
        where=where,
        output=output,
        force=force,
        mesh=mesh,
        tokenizer=tokenizer,
    ) as answer:
        if output is not None:
            click.echo(f"Wrote {counted(answer.written, 'record')} to {printable(output)}.", err=True)
        if as_json:
            print_json(answer.as_json(limit))
            return
        records = answer.records(limit) if output is None else []
        verdicts = _verdicts(answer.queries(), answer.searched)
        for line in itertools.chain(map(_record_line, records), verdicts, answer.notes):
            click.echo(printable(line))


def _record_line(record: dict[str, Any]) -> str:
    """A record's first place and later steps, the reasons for what is not trained, and its columns."""
    origin = "{source}  {file}  record {record}".format_map(record)
    reasons = [
        f"tokens {gap['start']}:{gap['end']}"
        + (f" and {counted(gap['others'], 'other range')}" if gap["others"] else "")
        + f": {gap['explanation']}"
        for gap in record["gaps"]
    ]
    if not record["places"]:
        return f"not trained  {origin}  {'; '.join(reasons)}{columns_text(record['columns'])}"
    first, *later = record["places"]
    start = "step {step}  rank {rank}  row {row}  column {column}".format_map(first)
    parts = [f"{start}  {origin}  tokens {first['start']}:{first['end']}"]
    if later:
        steps = [str(place["step"]) for place in later]
        if len(record["places"]) > LISTED_STEPS:
            steps[-1] = "and later"
        parts.append(f"also in step{'s' * (len(steps) > 1)} {', '.join(steps)}")
    parts += [f"not trained in {reason}" for reason in reasons]
    return "; ".join(parts) + columns_text(record["columns"])


def _verdicts(queries: list[dict[str, Any]], searched: str) -> Iterator[str]:
    """A line for each query, and one for all of them if they are several."""
    found = [each for each in queries if each["matches"]]
    for each in found if len(queries) - len(found) > _MOST_ABSENT_QUERIES else queries:
        query = brief(each["query"], 200)
        step = each["first_step"]
        if step is None:
            yield f"{query}: {'never trained' if each['matches'] else f'not in {searched}'}."
        else:
            yield f"{query}: trained in {counted(each['places'], 'place')}, {_since(step, 'it')}"
    if len(queries) > 1:
        steps = [each["first_step"] for each in found if each["first_step"] is not None]
        totals = f"Of {len(queries):,} queries: {len(found):,} in {searched}, {len(steps):,} trained"
        yield f"{totals}, {_since(min(steps), 'any')}" if steps else f"{totals}."


def _since(step: int, what: str) -> str:
    return f"first at step {step}. A checkpoint taken after at most {counted(step, 'step')} never saw {what}."
