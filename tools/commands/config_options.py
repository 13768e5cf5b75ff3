"""The options that `plan` and `ingest` share: keys that replace a config's, and how to ingest."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import click

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.locations import url_scheme
from planfeed.planner.config.inputs import PATTERN_KEYS
from planfeed.planner.config.yaml_file import read_value
from planfeed.tools.commands.options import F, Whole, storage_option

_CONNECT_SECONDS = 15

tokenizer_key = click.option(
    "--tokenizer", metavar="NAME", help="A hub name, a folder, a tokenizer.json, or `bytes`."
)
set_option = click.option(
    "--set",
    "pairs",
    multiple=True,
    metavar="KEY=VALUE",
    help="Any other key of a config, such as on_error=skip. The value is YAML.",
)


def ingest_options(function: F) -> F:
    """Add the flags that say how and where to ingest."""
    for option in (
        storage_option,
        click.option("--rehash", is_flag=True, help="Read each file again, whatever its size and time."),
        click.option("--scheduler", metavar="ADDRESS", help="Ingest on this Dask cluster."),
        click.option(
            "--workers",
            type=Whole(1),
            help="Threads for ingest. The default is all cores, or on a cluster one for each file.",
        ),
        click.option("--store", metavar="DIR | URL", help="Where shards are kept. The default is .planfeed."),
    ):
        function = option(function)
    return function


def overrides_from(
    pairs: tuple[str, ...], flags: Mapping[str, Any], storage: Mapping[str, Any]
) -> dict[str, Any]:
    """The config keys that `--set` pairs, other flags and `--storage` give."""
    if any("=" not in pair for pair in pairs):
        raise click.BadParameter("expected KEY=VALUE.", param_hint="--set")
    keys = {name: _value(name, value) for name, _, value in (pair.partition("=") for pair in pairs)}
    keys |= {name: value for name, value in flags.items() if value is not None}
    # A path in a flag starts at the working folder, not at the config.
    store = flags["store"]
    if store and not url_scheme(store):
        keys["store"] = os.path.abspath(os.path.expanduser(store))
    tokenizer = flags["tokenizer"]
    if tokenizer not in (None, "bytes") and os.path.exists(tokenizer):
        keys["tokenizer"] = os.path.abspath(tokenizer)
    if storage and "storage" in keys:
        raise click.UsageError("Give `storage` with --storage or with --set, not both.")
    return keys | ({"storage": storage} if storage else {})


def _value(key: str, text: str) -> Any:
    """The value of a `--set` pair, read as YAML.

    An unquoted pattern is taken as it is, since YAML would misread its braces, colons and #.
    """
    is_pattern = key in PATTERN_KEYS and not text.startswith(('"', "'"))
    return text if is_pattern else read_value(text)


@contextmanager
def executor_at(scheduler: str | None) -> Iterator[Executor | None]:
    """An executor on the Dask cluster at an address, or None without an address."""
    if scheduler is None:
        yield None
        return
    with cluster_at(scheduler) as (executor, _):
        yield executor


@contextmanager
def cluster_at(scheduler: str) -> Iterator[tuple[Executor, int]]:
    """An executor on the Dask cluster at an address, and the count of its workers, once it has any."""
    try:
        from distributed import Client
    except ImportError as error:
        raise PlanfeedError("--scheduler needs Dask. Run `pip install 'planfeed[dask]'`.") from error
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise PlanfeedError(
            f"--scheduler: no Dask scheduler answers at {scheduler}: {str(error).rstrip('.')}. "
            "Give the address that it prints, such as tcp://head:8786."
        ) from error
    try:
        if not client.nthreads():
            click.echo("The cluster has no workers yet. Waiting for them.", err=True)
            client.wait_for_workers(1)
        yield client.get_executor(pure=False), max(1, len(client.nthreads()))
    finally:
        client.close()
