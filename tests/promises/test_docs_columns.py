"""The walk-throughs of docs/columns.md, run as they are written."""

import json
import re
import shlex
from pathlib import Path
from random import Random

import pytest
import yaml
from support import ROOT, outside_data, write_jsonl
from support.commands import call

from planfeed.executor import Loader
from planfeed.planner import build_plan
from planfeed.tools import open_plan

pytestmark = pytest.mark.slow

REMOVED = "https://example.com/a"


def examples(heading):
    """The fenced blocks under a heading."""
    page = (ROOT / "docs/columns.md").read_text()
    section = re.search(rf"^#+ {heading}\n(.*?)(^##|\Z)", page, re.DOTALL | re.MULTILINE)[1]
    return re.findall(r"^```\w*\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def run_commands(text):
    printed = ""
    for line in text.splitlines():
        program, *words = shlex.split(line, comments=True)
        answer = call(*words)
        assert (program, answer.code) == ("planfeed", 0), (line, answer)
        printed += answer.out
    return printed


def edit_config(text):
    Path("run.yaml").write_text(
        yaml.dump(yaml.safe_load(Path("run.yaml").read_text()) | yaml.safe_load(text))
    )


def trained_text(loader):
    """All the text that a loader still has to give."""
    ids = (token for batch in loader for token in batch["input_ids"].ravel().tolist())
    return bytes(token for token in ids if token < 256).decode(errors="replace")


def plan_pages(pages):
    write_jsonl("data/web/0.jsonl", pages)
    Path("run.yaml").write_text(examples("Walk-throughs")[0])
    build_plan("run.yaml", "plan", force=True)


@pytest.fixture
def pages():
    """Each page fits in a row, and its text says which it is."""
    random = Random(0)
    texts = [f"<{n}>" + " fox" * random.randint(10, 25) for n in range(6000)]
    pages = [{"id": n, "url": f"https://example.com/{n}", "text": text} for n, text in enumerate(texts)]
    plan_pages(pages)
    return pages


def test_a_loss_spike_leads_to_its_documents(pages, capsys):
    exec(examples("From a loss spike to its documents")[0], {})
    loader = Loader("plan", rank=1)
    numbers = re.findall(r"<(\d+)>", trained_text(loader.batch(step) for step in (88, 89)))
    urls = re.findall(r"https:\S+", capsys.readouterr().out)
    assert urls == [pages[int(number)]["url"] for number in numbers] != []


def test_a_takedown_leads_to_a_clean_checkpoint_and_a_plan_without_the_document(pages):
    number = open_plan("plan").slices(steps=342)["id"][0].as_py()
    pages[number]["url"] = REMOVED
    plan_pages(pages)
    finding, verdict, stages, planning, resuming = examples("From a takedown to a clean run")
    assert verdict.strip() in run_commands(finding)

    before = Loader("plan", rank=0, mesh={"dp": 1})
    kept = trained_text(before.batch(step) for step in range(300))
    before.seek(300)
    checkpoint = {"data": before.state_dict()}
    assert f"<{number}>" in trained_text(before)

    Path("takedowns.txt").write_text(REMOVED + "\n")
    edit_config(stages)
    assert "never trained" in run_commands(planning)
    scope = {"checkpoint": checkpoint}
    after = ""
    for scope["rank"] in range(2):
        exec(resuming, scope)
        assert scope["loader"].state_dict()["step"] == 300
        after += trained_text(scope["loader"])
    assert set(map(int, re.findall(r"<(\d+)>", kept + after))) == set(range(len(pages))) - {number}


@pytest.mark.parametrize("is_real", [False, True])
def test_decontamination_takes_two_steps(pages, is_real):
    questions = [f"How many of {n} apples are left?" for n in range(40)]
    if is_real:
        lines = outside_data("real/gsm8k-test.jsonl").read_text().splitlines()
        questions = [json.loads(line)["question"] for line in lines]
    write_jsonl("test-set.jsonl", [{"question": each} for each in questions])
    leaked = range(0, len(pages), 150)
    for number, question in zip(leaked, questions, strict=False):
        pages[number]["text"] = f"<{number}> {question[5:30]}"
    plan_pages(pages)

    searching, stages = examples("Decontamination")
    run_commands(searching)
    edit_config(stages)
    build_plan("run.yaml", "clean")
    trained = re.findall(r"<(\d+)>", trained_text(Loader("clean", rank=0, mesh={"dp": 1})))
    assert set(map(int, trained)) == set(range(len(pages))) - set(leaked)
