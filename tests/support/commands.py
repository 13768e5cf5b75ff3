"""The `planfeed` command, run in this process: a new one would cost a second each time."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from planfeed.tools.cli import run


class Answer(NamedTuple):
    code: int
    out: str
    err: str


def call(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        return Answer(run(list(map(str, arguments))), out.getvalue(), err.getvalue())


def ask(*arguments, code=0):
    answer = call(*arguments, "--json")
    assert answer.code == code, answer
    return json.loads(answer.out)
