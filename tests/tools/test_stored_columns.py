"""Stored columns under `verify` and `bake`, and without the files that they came from."""

import os
import shutil
from pathlib import Path

import pytest
from support import chats
from support.commands import ask, call
from support.data_files import jsonl
from support.stored_columns import SHAPE, stored, values_of

from planfeed.formats.errors import PlanfeedError
from planfeed.planner import build_lock, build_plan

RECORDS = [{"text": f"record {number}", "url": f"u{number}", "score": number} for number in range(6)]


def kinds_of_findings(*arguments, code):
    return [finding["kind"] for finding in ask("verify", *arguments, code=code)["faults"]]


def test_verify_finds_a_changed_short_or_missing_column():
    stored(jsonl("a.jsonl", RECORDS), "url")
    assert kinds_of_findings("plan", "--deep", code=0) == []
    (path,) = Path(".planfeed").glob("columns/*/*/values.bin")
    path.write_bytes(path.read_bytes().replace(b"u3", b"u4"))
    assert kinds_of_findings("plan", "--deep", code=1) == ["column"]
    assert call("bake", "plan", "-o", "baked").code != 0
    path.write_bytes(path.read_bytes()[:-1])
    assert kinds_of_findings("plan", code=1) == ["column"]
    shutil.rmtree(path.parent)
    assert kinds_of_findings("plan", code=1) == ["column"]


def test_a_baked_plan_keeps_its_columns():
    stored(jsonl("a.jsonl", RECORDS), "url")
    assert call("bake", "plan", "-o", "baked").code == 0
    values = stored("a.jsonl", "url", "score")
    assert "other stored columns" in call("bake", "plan", "-o", "baked").err
    assert call("bake", "plan", "-o", "baked", "--force").code == 0
    shutil.rmtree(".planfeed")
    assert values_of("baked", "baked/store") == values
    assert kinds_of_findings("baked", "--deep", code=0) == []


def make_unreadable(*paths):
    """Fill files with zeros, and keep their sizes and times. Permissions would not stop the superuser."""
    for path in map(Path, paths):
        status = path.stat()
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def config_with(where):
    source = {"files": "a.jsonl", "where": where}
    return SHAPE | {"tokenizer": "tok", "sources": {"data": source}}


@pytest.fixture
def data_and_tokenizer():
    jsonl("a.jsonl", RECORDS)
    chats.write_tokenizer("qwen", "tok")


def test_a_new_threshold_reads_neither_data_nor_tokenizer(data_and_tokenizer):
    expected = build_plan(config_with("score >= 4") | {"store": "other"}, None).fingerprint
    build_plan(config_with("score >= 1"), None)
    make_unreadable("a.jsonl", *Path("tok").iterdir())
    assert build_plan(config_with("score >= 4"), None).fingerprint == expected
    os.utime("tok/tokenizer.json", (0, 0))
    with pytest.raises(PlanfeedError, match="tok/tokenizer.json"):
        build_plan(config_with("score >= 4"), None)


def test_a_lock_needs_no_right_to_read_the_tokenizer(data_and_tokenizer, monkeypatch):
    build_lock(config_with("score >= 1"), "run.lock")
    read_bytes = Path.read_bytes

    def forbidding(path):
        if path.parent.name == "tok":
            raise PermissionError(13, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", forbidding)
    assert build_plan(config_with("score >= 4"), None, locked="run.lock").records == 2
