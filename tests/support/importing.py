"""Running `planfeed import` on another loader's settings."""

import json
from pathlib import Path

import yaml

from planfeed.planner import build_plan
from support.commands import call

SECRET = "hunter2"


def ask(kind, settings, *arguments, name=None):
    file = Path(name or {"o41": "theirs.json", "foundry": "theirs.yaml", "megatron": "theirs.sh"}[kind])
    file.write_text(settings if isinstance(settings, str) else json.dumps(settings))
    return call("import", kind, file, *arguments)


def imported(kind, settings, *arguments, name=None):
    """The config, written to another folder than that of the data, and the notes."""
    answer = ask(kind, settings, "-o", "out/run.yaml", "--force", *arguments, name=name)
    assert answer.code == 0, answer.err
    text = Path("out/run.yaml").read_text()
    comments = "".join(line[1:] for line in text.splitlines() if line.startswith("#")).replace(" ", "")
    assert all(note.replace(" ", "") in comments for note in answer.err.splitlines()[:-1])
    assert SECRET not in text + answer.err
    return yaml.safe_load(text), answer.err


def planned(kind, settings, *arguments):
    imported(kind, settings, *arguments)
    return build_plan("out/run.yaml", "plan", force=True)


def refusal(kind, settings, *arguments):
    answer = ask(kind, settings, *arguments)
    assert (answer.code, answer.out, SECRET in answer.err) == (2, "", False)
    return answer.err
