"""`planfeed preview`."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import click

from planfeed.formats.shards.shard import BadRecord
from planfeed.tools.audit.info import ingest_notes
from planfeed.tools.commands.config_options import overrides_from, set_option, tokenizer_key
from planfeed.tools.commands.config_or_files import config_of_files, is_config, keys_as_flags
from planfeed.tools.commands.marked_text import field_lines, marked_text, sequence_label
from planfeed.tools.commands.options import Whole, json_option, storage_option
from planfeed.tools.commands.terminal import print_json, table
from planfeed.tools.preview.inputs import preview
from planfeed.tools.preview.sample import LARGEST_RECORD
from planfeed.tools.text import counted, printable, size

_LONGEST_RUN = 600  # characters that are printed of one target, or of the text between two
_MOST_BAD_RECORDS = 5
_LOSS_HEADER = "seq_len", "too long", "their tokens", "tokens lost", "targets lost", "left without a target"
_POLICIES = {
    "split": "cuts what is too long into slices, and loses no token",
    "truncate": "loses what the last three columns say",
    "drop": "loses what the columns `too long` and `their tokens` say",
    "error": "stops the plan at the first that is too long",
}


@click.command("preview")
@click.argument("inputs", nargs=-1, required=True, metavar="CONFIG | FILES...")
@tokenizer_key
@set_option
@click.option("--records", type=Whole(0), default=3, help="Records to print of each input. The default is 3.")
@click.option(
    "--sample", type=Whole(1), default=1000, help="Records to measure of each input. The default is 1,000."
)
@click.option("--seq-len", "seq_lens", type=Whole(1), multiple=True, help="A row length to try. Repeat it.")
@click.option("--full", is_flag=True, help="Print long texts whole.")
@storage_option
@json_option
def command(
    inputs: tuple[str, ...],
    tokenizer: str | None,
    pairs: tuple[str, ...],
    records: int,
    sample: int,
    seq_lens: tuple[int, ...],
    full: bool,
    storage: dict[str, Any],
    as_json: bool,
) -> None:
    """Show what a config, or data files, would be trained on. It reads a sample, and writes nothing.

    \b
      planfeed preview run.yaml
      planfeed preview chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

    For each input it prints a few records with their targets between ⟦ and ⟧, the columns that are not
    used, ingest's notes, and the lengths, with what several values of seq_len would truncate.
    """
    overrides = overrides_from(pairs, {"tokenizer": tokenizer, "store": None}, storage)
    config: str | dict[str, Any] = inputs[0]
    if os.path.isfile(os.path.join(inputs[0], "plan.json")):
        raise click.UsageError(f"{inputs[0]} is a plan. To see its records, use `planfeed show`.")
    if len(inputs) > 1 or not is_config(inputs[0], may_be_data=True):
        config, overrides = config_of_files(inputs, overrides)
    with nullcontext() if isinstance(config, str) else keys_as_flags():
        found = preview(config, overrides, records=records, sample=sample, seq_lens=seq_lens)
    if as_json:
        print_json(found)
        return
    with_several = {each["source"] for each in found["inputs"] if each["input"]}
    sections: list[str] = []
    for each in found["inputs"]:
        name = each["source"] + (f", input {each['input']}" if each["source"] in with_several else "")
        parts = [
            [click.style(printable(f"{name}: {counted(each['files'], 'file')}"), bold=True)],
            *(_record_lines(record, None if full else _LONGEST_RUN) for record in each["records"]),
            _sample_lines(each),
            _length_lines(each["lengths"], each["too_long"]) if each["lengths"] else [],
            _note_lines(each),
        ]
        sections += filter(None, map("\n".join, parts))
    click.echo("\n\n".join(sections))


def _record_lines(record: dict[str, Any], longest_run: int | None) -> Iterator[str]:
    origin = printable(f"  {record['file']}  record {record['record']}")
    if "fields" in record:
        yield click.style(origin, fg="cyan")
        yield from field_lines(record["fields"])
        return
    sequences = record["sequences"]
    for number, shown in enumerate(sequences):
        label = sequence_label(shown["side"], number, len(sequences))
        targets = sum(end - start for start, end in shown["targets"])
        counts = f"{counted(len(shown['tokens']), 'token')}, {counted(targets, 'target')}"
        yield click.style("  ".join(filter(None, [origin, label, counts])), fg="cyan")
        yield "    " + marked_text(shown, longest_run)


def _sample_lines(described: dict[str, Any]) -> Iterator[str]:
    """How the sample was taken."""
    sample = described["sample"]
    files = described["files"]
    records = counted(sum(each["records"] for each in sample), "record")
    if len(sample) == files and all(each["is_whole"] for each in sample):
        yield f"The sample is the whole input: {records}."
    else:
        where = "the file" if files == 1 else f"each of the {files:,} files"
        if len(sample) < files:
            where = f"{len(sample):,} of the {files:,} files, spread over their list"
        yield f"The sample is {records} from the start of {where}."
        yield "It is not random: if a file is sorted, the rest may differ. --sample N reads more."
    for each in sample:
        if each["met_large_record"]:
            yield printable(
                f"The sample of {each['file']} ends early, at a record of over {size(LARGEST_RECORD)}. If "
                "that should be many records, see `records` for text, and `separator` for tokens."
            )
    if keys := described["not_applied"]:
        yield f"It is taken before these keys select records: {', '.join(f'`{key}`' for key in keys)}."


def _length_lines(lengths: dict[str, Any], too_long: str) -> Iterator[str]:
    def share(count: int, of: str) -> str:
        return f"{count:,} ({count / lengths[of]:.1%})" if count else "0"

    percentiles = lengths["percentiles"]
    cells = [f"{count:,}" for count in (*percentiles.values(), lengths["tokens"])]
    row = [f"a {lengths['unit']}", *cells, share(lengths["targets"], "tokens")]
    yield from table(["tokens of", *percentiles, "in all", "targets"], [row])
    yield ""
    rows = [
        [
            f"{each['seq_len']:,}",
            share(each["too_long"], "count"),
            share(each["too_long_tokens"], "tokens"),
            share(each["tokens_lost"], "tokens"),
            share(each["targets_lost"], "targets"),
            share(each["left_without_target"], "count"),
        ]
        for each in lengths["seq_lens"]
    ]
    yield from table(_LOSS_HEADER, rows)
    if too_long != "truncate":
        yield "The last three columns are what `too_long: truncate` would lose."
    yield f"This input has `too_long: {too_long}`, which {_POLICIES[too_long]}."


def _note_lines(described: dict[str, Any]) -> Iterator[str]:
    yield from map(printable, ingest_notes(described["notes"], described["unused_columns"]))
    if bad_records := described["bad_records"]:
        fate = "Ingest will skip each"
        if described["on_error"] == "fail":
            fate = "Ingest will stop at a bad record, unless you set `on_error: skip`"
        yield f"warning: the sample has {counted(len(bad_records), 'bad record')}. {fate}"
    for each in bad_records[:_MOST_BAD_RECORDS]:
        yield printable(f"  {each['file']}, {BadRecord(each['record'], each['line'], each['reason'])}")
