"""What commands print on any terminal and into any pipe, and the status that they exit with."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from support import COMMAND, plan, plan_records, write_jsonl
from support.commands import ask, call

from planfeed.executor import Loader
from planfeed.tools import __main__ as entry_point
from planfeed.tools.cli import run
from planfeed.tools.commands.audit import info


def plan_text(text, name="a"):
    source = write_jsonl(f"{name}.jsonl", [{"text": text}])
    plan(sources={name: source}, tokenizer="bytes", eos=False, seq_len=32, global_batch_size=1)


def in_latin_1(*arguments):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "latin-1")) as terminal:
        assert run(list(arguments)) == 0
    return terminal.buffer.getvalue().decode("latin-1")


def test_show_tells_a_newline_from_a_backslash_and_an_n():
    plan_text("a\nb\\nc")
    assert call("show", "plan", "--step", 0).out.splitlines()[-1] == r"    a⟦\nb\\nc⟧"


def test_a_latin_1_terminal_gets_escapes_for_the_letters_that_it_lacks():
    plan_text("aé数\\]", name="数")
    assert in_latin_1("show", "plan", "--step", "0").splitlines()[-1] == r"    a\[é\u6570\\]\]"
    assert r"\u6570.jsonl  record 0" in in_latin_1("locate", "plan", "--text", "数")
    assert r"\u6570" in in_latin_1("info", "plan")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status"),
    [("locate plan --file data.jsonl", 141), ("diff plan plan --json", 141), ("--help", 141), ("info no", 2)],
)
def test_a_closed_pipe_is_no_failed_check(line, status):
    plan_records([[1, 2]], seq_len=2, global_batch_size=1)
    reading, writing = os.pipe()
    os.close(reading)
    errors = writing if status == 2 else subprocess.PIPE
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run([*COMMAND, *line.split()], stdout=writing, stderr=errors, env=buffered)
    os.close(writing)
    assert (done.returncode, done.stderr or b"") == (status, b"")


@pytest.mark.parametrize("error", [MemoryError, EOFError])
def test_an_unforeseen_error_is_neither_a_failed_check_nor_an_interruption(error, monkeypatch, capsys):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(info.command, "callback", fail)
    monkeypatch.setattr(entry_point.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["planfeed", "info", "plan"])
    with pytest.raises(SystemExit) as ending:
        entry_point.main()
    assert (ending.value.code, error.__name__ in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize("expect", ["", "a.jsonl"])
def test_an_expectation_that_is_empty_or_a_file_is_a_mistake(expect):
    write_jsonl("a.jsonl", [{"tokens": [1]}])
    answer = call(
        "plan", "a.jsonl", "--seq-len", 1, "--global-batch-size", 1, "--dry-run", "--expect", expect
    )
    assert (answer.code, "--expect takes a fingerprint" in answer.err) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trace tarce", "tarce does not exist"),
        ("--trace data.jsonl", "data.jsonl is not a folder"),
        ("--trace trace --earlier odl", "odl is not a plan"),
        ("--store .planfed", ".planfed does not exist"),
    ],
)
def test_a_mistyped_folder_is_no_failed_verification(flags, message):
    plan_records([[1, 2]], seq_len=2, global_batch_size=1)
    list(Loader("plan", trace="trace"))
    answer = call("verify", "plan", *flags.split())
    assert (answer.code, answer.out, message in answer.err) == (2, "", True), answer.err


def test_a_trace_of_a_newer_format_is_no_fault_and_a_garbled_one_is_a_few():
    plan_records([[1, 2]], seq_len=2, global_batch_size=1)
    list(Loader("plan", trace="trace"))
    (path,) = Path("trace").iterdir()
    text = path.read_text()
    path.write_text(text + "garbled\n" * 1000)
    assert len(ask("verify", "plan", "--trace", "trace", code=1)["faults"]) == 10
    path.write_text(text.replace('"format_version":1', '"format_version":2,"more":0'))
    answer = call("verify", "plan", "--trace", "trace")
    assert (answer.code, "Upgrade planfeed" in answer.err) == (2, True)
