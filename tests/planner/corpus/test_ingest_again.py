"""`plan OLD_PLAN --data DIR`: an auditor has a plan and the data, and neither the store nor the config."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import ROOT, steps_of, write_jsonl, write_megatron
from support.chats import chat, template_of, write_tokenizer
from support.commands import ask, call

from planfeed.formats import PlanfeedError
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.storage.digests import file_digest
from planfeed.planner import build_plan

SHAPE = {"seq_len": 64, "global_batch_size": 2, "tokenizer": "bytes"}


def texts(name):
    return [{"id": n, "text": f"the weather in {name} is {n}", "score": n % 5} for n in range(30)]


def publish(config, **arguments):
    """Plan in `lab`, and hand the auditor the plan and `public`. The rest stays only in `lab-gone`."""
    Path("lab/run.json").write_text(json.dumps(SHAPE | config))
    manifest = build_plan("lab/run.json", "lab/plan", **arguments)
    batches = steps_of("lab/plan") if not config.keys() & {"fields", "layout"} else None
    Path("lab/plan").rename("old")
    Path("lab/data").rename("public")
    Path("lab").rename("lab-gone")
    return manifest.fingerprint, batches


def edit_plan(change):
    """Change a plan's settings or lines as its author could, with checksums that match."""
    manifest = json.loads(Path("old/plan.json").read_text())
    lines = [json.loads(line) for line in Path("old/shards.jsonl").read_text().splitlines()]
    change(manifest, lines)
    write_jsonl("old/shards.jsonl", lines)
    manifest["files"]["shards.jsonl"] = file_digest(Path("old/shards.jsonl"))
    del manifest["checksum"]
    Path("old/plan.json").write_text(json.dumps(manifest | {"checksum": digest_of(manifest)}))


@pytest.fixture
def published():
    write_jsonl("lab/data/web/0.jsonl", texts("Paris"))
    write_jsonl("lab/data/web/1.jsonl", texts("Rome"))
    write_jsonl("lab/data/chat.jsonl", [{"messages": chat(f"what is {n}", "fine")} for n in range(9)])
    write_megatron("lab/data/pile", [[[n, n + 1, n + 2]] for n in range(20)])
    write_tokenizer("qwen", "lab/tok")
    Path("lab/mine.jinja").write_text(template_of("qwen"))
    sources = {"web": "data/web/*.jsonl", "pile": "data/pile.idx"}
    sources["chat"] = {"files": "data/chat.jsonl", "chat_template": "mine.jinja"}
    stages = {"epochs": 1, "exclude": [{"file": "data/web/1.jsonl", "records": [3]}]}
    return publish({"tokenizer": "tok", "sources": sources, "stages": stages, "holdout": {"val": 0.2}})


GIVEN = ["--tokenizer", "lab-gone/tok", "--set", "chat_template=lab-gone/mine.jinja"]


def test_the_plan_comes_out_the_same_with_a_tokenizer_and_a_template_that_are_given(published):
    fingerprint, batches = published
    for array in Path("old").glob("*.npy"):
        array.unlink()
    assert "--data" in call("plan", "old", "-o", "new").err
    assert "Give --tokenizer" in call("plan", "old", "--data", "public", "-o", "new").err
    assert ask("plan", "old", "--data", "public", *GIVEN, "-o", "new")["fingerprint"] == fingerprint
    assert steps_of("new") == batches
    assert ask("verify", "new", "--deep")["ok"]
    assert not Path("lab").exists()


@pytest.mark.slow
def test_they_are_found_beside_the_data_and_a_store_is_completed(published):
    fingerprint, batches = published
    for name in "tok", "mine.jinja":
        Path("lab-gone", name).rename(Path("public", name))
    store = Path("lab-gone/.planfeed")
    shutil.rmtree(next(store.glob("shards/*/*")))
    assert build_plan("old", "new", data="public", overrides={"store": str(store)}).fingerprint == fingerprint
    assert (steps_of("new"), Path(".planfeed").exists()) == (batches, False)


@pytest.mark.slow
def test_it_names_what_differs(published):
    def failure(*more):
        answer = call("plan", "old", "--data", "public", *GIVEN, *more, "-o", "new")
        assert not Path("new").exists()
        return answer.code, answer.err

    write_tokenizer("mistral")
    code, error = failure("--tokenizer", "mistral")
    assert (code, "mistral differs from the plan's" in error) == (1, True)
    write_jsonl("public/web/0.jsonl", texts("Paris")[1:])
    write_jsonl("public/web/1.jsonl", texts("Oslo"))
    code, error = failure()
    assert (code, "0.jsonl has 29 records" in error, "1.jsonl gives other tokens" in error) == (1, True, True)
    assert "chat.jsonl" not in error
    os.remove("public/web/1.jsonl")
    code, error = failure()
    assert (code, "missing" in error, "public/web/1.jsonl" in error) == (2, True, True)


@pytest.mark.parametrize("plan", ["plan", "baked"])
def test_a_released_plan(plan):
    shutil.copytree(ROOT / "tests/released/1", ".", dirs_exist_ok=True)
    batches = steps_of("plan")
    shutil.rmtree("store")
    before = sorted(Path(plan).rglob("*"))
    build_plan(plan, "new", data="data")
    assert (steps_of("new"), sorted(Path(plan).rglob("*"))) == (batches, before)


def test_an_evaluation_plan_of_a_manifest_and_of_a_data_set_with_a_card():
    shard = write_jsonl("lab/data/listed/0.jsonl", texts("Paris"))
    shards = [{"uri": "0.jsonl", "records": 30, "size_bytes": os.path.getsize(shard)}]
    manifest = {"version": 1, "data_format": "jsonl", "splits": {"train": {"shards": shards}}}
    write_jsonl("lab/data/listed/data-manifest-v1.json", [manifest])
    Path("lab/data/set").mkdir()
    Path("lab/data/set/a.csv").write_text("id,x:text\n" + "".join(f"{n},2:a,{n}\n" for n in range(30)))
    card = "configs: [{config_name: default, data_files: a.csv, sep: ':'}]"
    Path("lab/data/set/README.md").write_text(f"---\n{card}\n---\n")
    sources = {"listed": {"manifest": "data/listed"}, "set": {"dataset": "data/set"}}
    _, batches = publish({"sources": sources, "holdout": {"val": 0.5}}, holdout="val")
    build_plan("old", "new", data="public")
    assert steps_of("new") == batches


def test_fields():
    write_jsonl("lab/data/0.jsonl", [{"x": [0.5] * (n % 3)} for n in range(8)])
    fields = [{"name": "x", "dtype": "f32", "length": 3, "pad": "nan"}]
    fingerprint, _ = publish({"tokenizer": None, "fields": fields, "sources": {"s": "data/0.jsonl"}})
    assert build_plan("old", "new", data="public").fingerprint == fingerprint


def test_columns_attributes_and_conditions():
    write_jsonl("lab/data/web/0.jsonl", texts("Paris"))
    write_jsonl("lab/data/scores/0.jsonl", [{"id": n, "quality": n % 2} for n in range(30)])
    source = {"files": "data/web/*.jsonl", "attributes": "data/scores/*.jsonl", "columns": ["id"]}
    _, batches = publish({"sources": {"web": source | {"where": "score > 1 and quality == 1"}}})
    build_plan("old", "new", data="public/web")
    assert steps_of("new") == batches
    write_jsonl("public/scores/0.jsonl", [{"id": n, "quality": 1} for n in range(30)])
    with pytest.raises(
        PlanfeedError, match="0.jsonl, or its attribute file, has other values of .*'quality'"
    ):
        build_plan("old", None, data="public/web")


def test_groups_a_stage_s_condition_and_a_list_of_takedowns():
    for number, name in enumerate(["Paris", "Rome"]):
        write_jsonl(f"lab/data/{number}.jsonl", texts(name))
    Path("lab/takedowns.txt").write_text("7\n8\n")
    sources = {"web/a": {"files": "data/0.jsonl", "upsample": {"score > 3": 2}}, "web/b": "data/1.jsonl"}
    stage = {"steps": 6, "mix": {"web": 1}, "where": {"web": "score > 0"}}
    stage["exclude"] = [{"column": "id", "from": "takedowns.txt"}]
    _, batches = publish({"sources": sources, "stages": stage})
    build_plan("old", "new", data="public")
    assert steps_of("new") == batches


def test_a_plan_runs_no_code():
    write_jsonl("lab/data/0.jsonl", texts("Paris"))
    Path("lab/data/tidy.py").write_text("open('ran', 'w').close()\ndef same(record): return record\n")
    publish({"sources": {"web": {"files": "data/0.jsonl", "preprocess": "data/tidy.py:same"}}})
    os.remove("ran")
    shutil.copytree("public", "data")
    with pytest.raises(PlanfeedError, match="sources.web was made with `preprocess: data/tidy.py:same`"):
        build_plan("old", "new", data="public")
    assert not Path("ran").exists()


def test_a_plan_does_not_say_where_to_write_or_read():
    write_jsonl("lab/data/0.jsonl", texts("Paris"))
    publish({"sources": {"web": "data/0.jsonl"}})
    elsewhere = {"relative": "../planted", "absolute": str(Path("planted").absolute())}
    edit_plan(lambda manifest, lines: manifest.update(store=elsewhere))
    assert call("plan", "old", "--dry-run").code == 2
    build_plan("old", "new", data="public")
    assert not Path("planted").exists()
    for name in "../public/0.jsonl", str(Path("public/0.jsonl").absolute()):
        edit_plan(lambda manifest, lines, name=name: lines[0].update(file=name))
        with pytest.raises(PlanfeedError, match="lies outside its data folder"):
            build_plan("old", None, data="public")


def test_data_goes_only_with_an_old_plan():
    with pytest.raises(PlanfeedError, match="--data goes with an old plan"):
        build_plan(SHAPE | {"sources": {"web": "0.jsonl"}}, None, data=".")


def test_an_encoder_decoder_plan():
    write_jsonl("lab/data/0.jsonl", [{"prompt": f"what is {n}", "response": "fine"} for n in range(8)])
    layout = {"layout": "encoder_decoder", "decoder_start_id": 0, "pad_id": 0}
    fingerprint, _ = publish(layout | {"sources": {"s": "data/0.jsonl"}})
    assert build_plan("old", "new", data="public").fingerprint == fingerprint
