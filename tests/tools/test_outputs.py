"""A command replaces only its own kind of output, and what it writes appears whole."""

import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import files_of, numbered, plan_records, steps_of
from support.commands import call

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.tools import outputs

SHAPE = {"seq_len": 8, "global_batch_size": 2}
RECORDS = numbered([3, 5, 8, 2] * 10)
SCRIPT = "python pretrain_gpt.py --seq-length 8 --micro-batch-size 1 --global-batch-size 2 --train-iters 5"
WRITERS = {
    "table": ["export", "plan"],
    "xtuner": ["export", "plan", "--to", "xtuner"],
    "report": ["report", "plan"],
    "config": ["import", "megatron", "theirs.sh"],
}


@pytest.fixture
def planned():
    plan_records(RECORDS, **SHAPE)
    Path("theirs.sh").write_text(f"{SCRIPT} --data-path web")


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_force_replaces_an_earlier_output_and_no_data(planned, kind):
    pq.write_table(pa.table({"text": ["precious"]}), "train.parquet")
    os.mkfifo("pipe")
    for name in "data.jsonl", "train.parquet":
        before = Path(name).read_bytes()
        answer = call(*WRITERS[kind], "-o", name, "--force")
        assert (answer.code, Path(name).read_bytes()) == (2, before)
        assert "not even --force" in answer.err
    assert call(*WRITERS[kind], "-o", "pipe", "--force").code == 2
    assert Path("pipe").is_fifo()
    assert [call(*WRITERS[kind], "-o", "any-name", "--force").code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("others", [{}, {"notes.txt": b"mine"}])
def test_an_export_over_another_is_never_a_mix_of_the_two(planned, monkeypatch, others):
    assert call(*WRITERS["xtuner"], "-o", "out").code == 0
    old = files_of("out") | others
    for name, data in others.items():
        Path("out", name).write_bytes(data)
    plan_records(RECORDS[:20], seed=1, **SHAPE)
    assert call(*WRITERS["xtuner"], "-o", "fresh").code == 0
    seen, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda *names: (replace(*names), seen.append(files_of("out"))))
    assert call(*WRITERS["xtuner"], "-o", "out", "--force").code == 0
    assert files_of("out") == files_of("fresh") | others != old
    assert all(state == files_of("out") or "paths.json" not in state for state in seen)


def test_a_cache_leaves_another_programs_blocks_alone_and_knows_its_own(planned):
    theirs = Path("shared/blocks/0123456789abcdef")
    theirs.parent.mkdir(parents=True)
    theirs.write_text("precious")
    with pytest.raises(PlanfeedError, match="not a planfeed cache's"):
        list(Loader("plan", cache="shared"))
    assert theirs.read_text() == "precious"
    expected = steps_of(cache="cache")
    shutil.copytree("cache/blocks", "copy/blocks")
    assert steps_of(cache="copy") == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "report", "config"])
def test_force_replaces_what_a_script_may_have_left_there(planned, kind):
    assert call(*WRITERS[kind], "-o", "fresh").code == 0
    fresh = Path("fresh").read_bytes()
    for other in "table", "report", "config":
        assert call(*WRITERS[other], "-o", other).code == 0
    Path("empty").touch()
    Path("blank").write_text("\n")
    Path("link").symlink_to("nowhere")
    names = ["table", "report", "config", "empty", "blank", "link"]
    if kind != "table":
        lines = [line for line in fresh.decode().splitlines() if not line.startswith(("#", "<!--"))]
        comment = "# Mine" if kind == "config" else "<!-- Mine -->"
        Path("edited").write_text("\r\n".join([comment, *lines]), "utf-8-sig")
        names.append("edited")
    for name in names:
        assert call(*WRITERS[kind], "-o", name, "--force").code == 0, name
        assert Path(name).read_bytes() == fresh


def test_a_stream_is_written_to_and_not_replaced(planned, monkeypatch):
    Path("log").write_text("before\n")
    stdout = Path("stdout").absolute()  # a stand-in for /dev/stdout under `>> log`
    stdout.symlink_to("log")
    monkeypatch.setattr(outputs, "_STREAMS", (stdout,))
    assert call(*WRITERS["config"], "-o", str(stdout), "--force").code == 0
    assert stdout.is_symlink()
    assert Path("log").read_text().startswith("before\n# Imported from theirs.sh")
