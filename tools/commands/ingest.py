"""`planfeed ingest`."""

from pathlib import Path
from typing import Any

import click
import msgspec

from planfeed.planner import build_lock
from planfeed.tools.commands.config_options import (
    executor_at,
    ingest_options,
    overrides_from,
    set_option,
    tokenizer_key,
)
from planfeed.tools.commands.config_or_files import is_data
from planfeed.tools.commands.options import json_option
from planfeed.tools.commands.terminal import print_json, progress_bars, table
from planfeed.tools.text import printable


@click.command("ingest")
@click.argument("config", metavar="CONFIG")
@tokenizer_key
@set_option
@ingest_options
@json_option
def command(
    config: str,
    pairs: tuple[str, ...],
    workers: int | None,
    scheduler: str | None,
    rehash: bool,
    storage: dict[str, Any],
    as_json: bool,
    **keys: str | None,
) -> None:
    """Read and tokenize a config's data into the store, and write a lock beside the config.

    `plan` does this by itself. Use `ingest` to plan later or elsewhere, without the data.
    Files that an existing lock has keep their shards, even if this planfeed would make others.

    \b
      planfeed ingest run.yaml --scheduler tcp://head:8786    # writes run.lock
      planfeed plan run.yaml --locked -o plan                 # reads no data
    """
    if is_data(Path(config)):
        raise click.UsageError(f"{config} is data. Give a config, which names it under `sources`.")
    overrides = overrides_from(pairs, keys, storage)
    with executor_at(scheduler) as executor, progress_bars() as show:

        def progress(phase: str, done: float, total: float | None) -> None:
            if phase != "memory":
                show(phase, done, total)

        ingested = build_lock(
            config, overrides=overrides, workers=workers, executor=executor, rehash=rehash, progress=progress
        )
    if as_json:
        print_json(msgspec.to_builtins(ingested))
    else:
        rows = [
            [name, *(f"{count:,}" for count in msgspec.structs.astuple(totals))]
            for name, totals in ingested.sources.items()
        ]
        click.echo("\n".join(table(["source", "files", "records", "bad records", "tokens"], rows)))
        for note in ingested.notes:
            click.echo(printable(note))
    click.echo(f"Wrote {printable(ingested.lock)}.", err=True)
