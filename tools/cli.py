"""The `planfeed` command."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import click

from planfeed.formats.errors import CheckFailedError, PlanfeedError, choices
from planfeed.tools.text import printable

# Each command's module and summary, by section of --help. A module may take a second to import, so only
# that of the command which runs is imported.
_COMMANDS = {
    "Make a plan": {
        "preview": ("commands.preview", "See a few records as they would be trained on, and their lengths."),
        "plan": ("commands.plan", "Plan a run, from a config or from data files and flags."),
        "ingest": ("commands.ingest", "Only read the data, and write a lock to plan from."),
        "import": ("commands.imports", "Convert another loader's settings or order."),
    },
    "Get it ready for a cluster": {
        "bake": ("commands.bake", "Copy a plan's tokens into it, in training order."),
        "fetch": ("commands.fetch", "Fill a node's cache before its job starts."),
    },
    "Look into it": {
        "info": ("commands.audit.info", "Print its steps, stages and token account."),
        "show": ("commands.audit.show", "Print the text of a step."),
        "locate": ("commands.audit.locate", "Find where a text, a file or a record is trained on."),
        "diff": ("commands.audit.diff", "Find the first step at which two plans differ, and why."),
        "verify": ("commands.audit.verify", "Check it for damage, or check a run against it."),
        "report": ("commands.audit.report", "Plot it on one HTML page."),
        "export": ("commands.audit.export", "Write its order as Parquet, or for XTuner."),
    },
    "Free space": {
        "gc": ("commands.gc", "List or remove what a store holds and no plan needs."),
    },
}
_MODULES = {name: module for group in _COMMANDS.values() for name, (module, _) in group.items()}

_CLOSED_PIPE = 128 + signal.SIGPIPE  # what a shell reports for any program whose reader has gone


@contextmanager
def _stopping_at_closed_pipe() -> Iterator[None]:
    """End quietly under `planfeed locate | head`. click would exit 1, as a failed check does."""
    try:
        try:
            yield
        finally:
            if sys.stdout:  # It is None if the shell closed it.
                sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        raise click.exceptions.Exit(_CLOSED_PIPE) from None


def _discard_output() -> None:
    """Point stdout and stderr at /dev/null. Python flushes them at exit, and would fail on a closed pipe."""
    with open(os.devnull, "wb") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            with suppress(io.UnsupportedOperation):  # A caller replaced the stream by one that is no file.
                os.dup2(nowhere.fileno(), stream.fileno())


class _LazyGroup(click.Group):
    """The commands of `_COMMANDS`, each imported when it is asked for."""

    def make_context(self, *arguments: Any, **keywords: Any) -> click.Context:
        with _stopping_at_closed_pipe():  # --help and --version print here.
            return super().make_context(*arguments, **keywords)

    def invoke(self, ctx: click.Context) -> Any:
        with _stopping_at_closed_pipe():
            return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _MODULES:
            raise click.UsageError(f"No such command {cmd_name!r}. {choices(cmd_name, _MODULES)}", ctx)
        command: click.Command = import_module(f"planfeed.tools.{_MODULES[cmd_name]}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, group in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name, summary) for name, (_, summary) in group.items()])


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="planfeed")
def cli() -> None:
    """Plan the exact order of a training run's data, and audit it.

    Start with `planfeed plan --help`. A command exits 1 if a check fails, and 2 on any other error.
    """


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may lack some of the data's letters.
    try:
        return int(cli.main(arguments, prog_name="planfeed", standalone_mode=False) or 0)
    except click.ClickException as error:
        usage = io.StringIO()
        error.show(usage)
        _print_error(usage.getvalue().rstrip("\n"))
        return 2
    except (PlanfeedError, OSError) as error:
        _print_error(f"Error: {error}")
        return 1 if isinstance(error, CheckFailedError) else 2
    except click.Abort as abort:
        if isinstance(abort.__context__, EOFError):  # No command prompts, so this was no Ctrl-D.
            raise abort.__context__ from None
        raise KeyboardInterrupt from None


def _print_error(text: str) -> None:
    try:
        click.echo("\n".join(map(printable, text.split("\n"))), err=True)
    except BrokenPipeError:  # The exit status still tells of the error.
        _discard_output()
