"""`planfeed ingest`."""

import json
from pathlib import Path
from typing import Any

import click
import msgspec

from planfeed.formats.common.decode import fields
from planfeed.formats.readers import detect
from planfeed.planner import build_lock
from planfeed.planner.config.run import Config
from planfeed.tools.commands.config_options import (
    executor_at,
    ingest_options,
    overrides_from,
    set_option,
    tokenizer_key,
)
from planfeed.tools.commands.options import json_option
from planfeed.tools.commands.terminal import print_json, progress_bars, table
from planfeed.tools.text import printable

_MOST_CONFIG_BYTES = 1 << 24  # A larger .json is not parsed to tell a config from data.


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
    if _is_data(Path(config)):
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


def _is_data(path: Path) -> bool:
    """Whether a file is data and not a config. A .json file counts as a config unless it plainly is none."""
    if path.suffix.lower() != ".json":
        return bool(detect(path))
    try:
        with path.open("rb") as file:
            start = file.read(_MOST_CONFIG_BYTES)
        if len(start) == _MOST_CONFIG_BYTES:
            return b'"sources"' not in start
        value = json.loads(start)
    except json.JSONDecodeError as error:
        return error.msg == "Extra data"  # JSON Lines
    except (OSError, ValueError, RecursionError):  # Reading it as a config will report the error.
        return False
    return not (isinstance(value, dict) and value.keys() & fields(Config).keys())
