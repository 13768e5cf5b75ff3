"""`planfeed ingest`, and planning from its lock without the data."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from support import chats, files_of, numbered, steps_of, write_jsonl, write_megatron, write_tokens
from support import data_files as write
from support.commands import ask, call
from support.corpora import write_web_and_pile

from planfeed.formats import PlanfeedError
from planfeed.planner import build_lock, build_plan

MIX = {"web": 3, "pile": 1}
CONFIG = {
    "seq_len": 32,
    "global_batch_size": 2,
    "tokenizer": "tok",
    "holdout": {"val": 0.2},
    "sources": {
        "web": {"files": "data/web/*.jsonl", "on_error": "skip"},
        "pile": {"inputs": ["data/pile", {"files": "data/flat.npy"}, {"dataset": "data/set"}]},
        "chat": {"files": "data/chat.jsonl", "chat_template": "chat.jinja", "preprocess": "tidy:keep"},
    },
}


def save(config=CONFIG, **changes):
    Path("run.yaml").write_text(yaml.safe_dump(config | changes, sort_keys=False))


def with_source(name, **keys):
    return CONFIG["sources"] | {name: CONFIG["sources"].get(name, {}) | keys}


@pytest.fixture
def ingested():
    write_web_and_pile(good_files=3)
    write.npy("data/flat.npy", write.joined([range(100)]))
    write_tokens("data/set/train.jsonl", numbered([5] * 9))
    write_jsonl("data/chat.jsonl", [{"messages": chats.chat("hello", f"hi {n}")} for n in range(9)])
    write.save("chat.jinja", chats.template_of("qwen"))
    write.save("tidy.py", "def keep(record): return record")
    save()
    return ask("ingest", "run.yaml")


def refusal(**changes):
    save(**changes)
    with pytest.raises(PlanfeedError) as error:
        build_plan("run.yaml", "refused", locked=True)
    assert not Path("refused").exists()
    return str(error.value)


@pytest.mark.slow
def test_ingest_tells_what_it_found(ingested):
    assert ingested["lock"] == str(Path("run.lock").absolute())
    assert ingested["sources"]["pile"] == {"files": 3, "records": 49, "bad_records": 0, "tokens": 780 + 145}
    assert ingested["sources"]["web"]["bad_records"] == 1
    assert "925" in call("ingest", "run.yaml").out


@pytest.mark.slow
def test_a_locked_plan_is_the_unlocked_one_and_needs_only_the_config_the_lock_and_the_store(ingested):
    exclude = ["data/web/1.jsonl", "data/w*/2*", "data/set", {"file": "data/pile", "records": [3]}]
    sources = with_source("web", repeat=1.5, too_long="truncate", min_tokens=3)
    sources["renamed"] = sources.pop("chat")
    stages = [{"steps": 5, "mix": MIX}, {"steps": 9, "mix": MIX, "seq_len": 16, "exclude": exclude}]
    variants = [({}, None), ({}, "val"), ({"seed": 7, "sources": sources, "stages": stages}, None)]
    for number, (overrides, holdout) in enumerate(variants):
        build_plan("run.yaml", f"unlocked{number}", overrides=overrides, holdout=holdout)
    Path("away").mkdir()
    for name in "data", "tok", "chat.jinja", "tidy.py":
        shutil.move(name, "away")
    for number, (overrides, holdout) in enumerate(variants):
        build_plan("run.yaml", f"locked{number}", overrides=overrides, holdout=holdout, locked=True)
        assert files_of(f"locked{number}") == files_of(f"unlocked{number}")
    assert call("plan", "run.yaml", "--locked", "-o", "locked0").code == 0


@pytest.mark.slow
def test_a_lock_is_the_same_anywhere_and_has_a_line_for_each_file(ingested, tmp_path_factory, monkeypatch):
    before = Path("run.lock").read_text()
    monkeypatch.chdir(
        shutil.copytree(".", tmp_path_factory.mktemp("copy") / "run", copy_function=shutil.copy)
    )
    shutil.rmtree(".planfeed")
    build_lock("run.yaml", workers=1)
    assert Path("run.lock").read_text() == before
    write_jsonl("data/web/10.jsonl", [{"text": "new"}])
    build_lock("run.yaml")
    new, checksum = [line for line in Path("run.lock").read_text().split("\n") if line not in before]
    assert json.loads(new.rstrip(","))["parts"] == [{"uri": "data/web/10.jsonl", "size_bytes": 16}]
    assert "checksum" in checksum


@pytest.mark.parametrize("is_absolute", [False, True])
def test_relative_paths_move_with_the_config_and_absolute_ones_stay(is_absolute):
    Path("old/data").mkdir(parents=True)
    files = Path(write_megatron("old/data/a", [[[1, 2, 3]]])).absolute() if is_absolute else "../data/*.idx"
    write_jsonl("old/runs/a.json", [{"seq_len": 4, "global_batch_size": 1, "sources": {"a": str(files)}}])
    write_megatron("old/data/a", [[[1, 2, 3]]])
    build_lock("old/runs/a.json")
    shutil.copytree("old", "new")
    shutil.rmtree("new/data" if is_absolute else "old")
    build_plan("new/runs/a.json", "plan", locked=True)
    assert steps_of() == [[[[1, 2, 3]]]]


def test_one_error_lists_all_that_is_missing_or_out_of_date(ingested):
    lock = json.loads(Path("run.lock").read_text())
    gone, cut = (next(Path(".planfeed").rglob(file["key"])) for file in lock["inputs"][0]["files"][:2])
    shutil.rmtree(gone)
    (cut / "offsets.npy").unlink()
    for name in "chat.jinja", "tidy.py", "tok/tokenizer_config.json":
        Path(name).write_text(Path(name).read_text() + "\n")
    sources = with_source(
        "web", text="body", eos=0, files=["data/web/*.jsonl", "more.jsonl"], on_error="fail"
    )
    message = refusal(sources=sources | {"code": "code/*.jsonl"})
    expected = [
        "tokenizer: tok has changed",
        'sources.web.text: it is "body", and was unset',
        "sources.web.eos: it is 0",
        "sources.web.files: more.jsonl is not in the lock",
        f"web/0.jsonl is missing: {gone.absolute()}",
        "web/1.jsonl lacks offsets.npy",
        "web/3.jsonl, line 2",
        "sources.chat.chat_template: chat.jinja has changed",
        "sources.chat.preprocess: tidy:keep has changed",
        "sources.code: this input (code/*.jsonl) is not in the lock",
    ]
    assert [text for text in expected if text not in message] == []
    assert message.count("\n") == len(expected)
    assert "planfeed ingest" in message


def test_another_tokenizer_is_out_of_date(ingested):
    assert 'tokenizer: it is "bytes", and was "tok"' in refusal(tokenizer="bytes")


@pytest.mark.slow
def test_a_missing_damaged_or_newer_lock_is_refused_and_ingest_writes_it_again(ingested):
    text = Path("run.lock").read_text()
    without_a_file = "\n".join(line for line in text.split("\n") if "web/1.jsonl" not in line)
    for damaged in "", "[]", text[:900], without_a_file:
        Path("run.lock").write_text(damaged)
        assert "run.lock is damaged or was edited" in refusal()
    Path("run.lock").write_text(text.replace('"format_version": 1', '"format_version": 2'))
    assert "Upgrade planfeed" in refusal()
    build_lock("run.yaml")
    assert Path("run.lock").read_text() == text
    Path("run.lock").unlink()
    assert "run.lock does not exist. Run `planfeed ingest`" in refusal()


def test_a_config_that_is_no_file_names_its_lock():
    config = {"seq_len": 4, "global_batch_size": 1, "sources": {"a": write_tokens("a.jsonl", [[1, 2]])}}
    with pytest.raises(PlanfeedError, match="Give the lock's path"):
        build_lock(config)
    build_lock(config, "locks/a.lock")
    Path("a.jsonl").unlink()
    build_plan(config, "plan", locked="locks/a.lock")
    assert steps_of() == [[[[1, 2]]]]
    with pytest.raises(PlanfeedError, match="cannot rehash"):
        build_plan(config, "plan", locked="locks/a.lock", rehash=True)
