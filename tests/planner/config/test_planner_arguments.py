"""What `build_plan`, `build_lock` and `planfeed ingest` do with arguments that they cannot take."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
from support import numbered, run, steps_of, write_jsonl, write_tokens
from support.commands import call

from planfeed.formats import PlanfeedError
from planfeed.planner import build_lock, build_plan


@pytest.fixture
def config():
    files = write_tokens("a.jsonl", numbered([4] * 8))
    return {"seq_len": 4, "global_batch_size": 2, "sources": {"a": files}}


SHARED = [
    *({"config": value} for value in (None, 3, ["a.jsonl"], b"run.yaml")),
    *({"output": value} for value in (True, 3, "")),
    *({"overrides": value} for value in ("seed=2", ["seed"])),
    *({"progress": value} for value in (True, "bar")),
    {"workers": "two"},
    {"executor": "tcp://head"},
]
OF_PLANS = [
    *({"keep": value} for value in ("p:3", "p3", Path("p"), 3, ("p",), (3, "p"), ("p", 3, 4), True)),
    *({"holdout": value} for value in (True, ["val"])),
    {"expect": 3},
    {"locked": ["run.lock"]},
]


@pytest.mark.parametrize(
    ("build", "wrong"),
    [*((build_plan, each) for each in SHARED + OF_PLANS), *((build_lock, each) for each in SHARED)],
)
def test_an_argument_of_the_wrong_kind_is_refused_by_name_before_any_work(config, build, wrong):
    with pytest.raises(PlanfeedError, match=next(iter(wrong))):
        build(**{"config": config, "output": "out"} | wrong)
    assert [path.name for path in Path().iterdir()] == ["a.jsonl"]


def test_progress_may_be_none(config):
    assert build_lock(config, "a.lock", progress=None).sources["a"].records == 8
    assert build_plan(config, "plan", progress=None).steps == 4


@pytest.mark.parametrize(
    "text", ['[{"text": "a"}]', '{"text": "a"}\n{"text": "b"}\n', '{"data": [{"text": "a"}]}']
)
def test_ingest_says_that_a_json_file_is_data(text):
    Path("data.json").write_text(text)
    assert "data.json is data. Give a config" in call("ingest", "data.json").err


def test_only_a_lock_is_replaced(config):
    write_jsonl("uv.json", [config])
    Path("uv.lock").write_text('version = 1\nrequires-python = ">=3.11"\n')
    Path("other.lock").write_text('{\n "format_version": 1,\n "packages": []\n}')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    answer = call("ingest", "uv.json")
    assert (answer.code, "uv.lock exists and is not a planfeed lock" in answer.err) == (2, True)
    for name in "a.jsonl", "uv.json", "other.lock", ".":
        with pytest.raises(PlanfeedError, match="is not a planfeed lock"):
            build_lock(config, name)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_lock_is_known_however_it_was_saved_and_a_damaged_one_is_replaced_with_a_note(config):
    build_lock(config, "a.lock")
    text = Path("a.lock").read_text()
    sound = [
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(json.loads(text), sort_keys=True).encode(),
    ]
    for data in [*sound, b"", text[:100].encode(), f"<<<<<<< HEAD\n{text}=======\n".encode()]:
        Path("a.lock").write_bytes(data)
        notes = build_lock(config, "a.lock").notes
        assert Path("a.lock").read_text() == text
        assert ["Nothing was kept" in note for note in notes] == [True] * (data not in [*sound, b""])


def test_a_dry_run_needs_no_writable_store(config):
    expected = build_plan(config, "plan").fingerprint
    shutil.rmtree(".planfeed/drafts")
    Path(".planfeed/drafts").touch()  # Permissions would not stop a test that runs as root.
    assert build_plan(config, None).fingerprint == expected


@pytest.mark.slow
def test_keep_warns_if_it_gives_past_steps_another_source_id(config):
    config["stages"] = [{"steps": 3, "mix": {"a": 1}}]
    build_plan(config, "old")
    added = {"b": write_tokens("b.jsonl", [[7]])}
    write_jsonl("last.json", [config | {"sources": config["sources"] | added}])
    write_jsonl("first.json", [config | {"sources": added | config["sources"]}])
    with warnings.catch_warnings(action="error"):
        build_plan("last.json", "last", keep=("old", 3))
    done = run("plan", "first.json", "-o", "first", "--keep", "old:3")
    assert done.returncode == 0
    assert done.stderr.startswith("Warning: The kept steps have the same tokens, but another `source_id`")
    with pytest.warns(UserWarning, match="a was 0, and is 1"):
        build_plan("first.json", None, keep=("old", 3))
    assert steps_of("first") == steps_of("last") == steps_of("old")
