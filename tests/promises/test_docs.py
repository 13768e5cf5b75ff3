"""The examples in the docs, run as they are written.

Those of trainers.md are in test_docs_trainers.py, and those of storage.md in test_s3_planning.py.
"""

import doctest
import json
import re
import shlex
import shutil
from glob import glob
from importlib import import_module
from pathlib import Path
from random import Random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import yaml
from support import ROOT, as_lists, blocks, plan, records_of, steps_of, write_jsonl, write_megatron
from support.chats import SMOL, WEATHER, chat, write_tokenizer
from support.commands import ask, call
from support.data_files import json_array, jsonl, parquet, save

from planfeed.executor import Loader
from planfeed.planner import build_plan

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for package in ("formats", "planner", "executor", "tools")
    for path in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in path.read_text()
]


def run_commands(text):
    for line in text.splitlines():
        program, *words = shlex.split(line, comments=True)
        answer = call(*(each for word in words for each in (sorted(glob(word)) if "*" in word else [word])))
        assert (program, answer.code) == ("planfeed", 0), (line, answer)


@pytest.fixture
def hub():
    """A folder goes before a hub name, so the examples run as they are, with no network."""
    for name in "openai-community/gpt2", SMOL, "google-t5/t5-small":
        Path(name).parent.mkdir()
        write_tokenizer("qwen", name)
    write_jsonl("chats.jsonl", [{"messages": chat("what is the weather in Paris", "fine")}] * 600)


@pytest.fixture
def running():
    """The run that the recipes edit."""
    random = Random(0)
    for name in ("web/0", "web/1", "code/0", "papers/0", "preprints/0"):
        write_jsonl(
            f"data/{name}.jsonl",
            [{"text": "the quick brown fox " * random.randint(1, 20)} for _ in range(600)],
        )
    Path("run.yaml").write_text(blocks("docs/recipes.md", "yaml")[0])
    return build_plan("run.yaml", "plan")


@pytest.mark.parametrize("recipe", blocks("docs/recipes.md", "yaml")[1:], ids=lambda text: text[-60:])
def test_each_recipe_changes_the_future_and_keeps_the_past(running, recipe):
    changed = build_plan("run.yaml", "plan2", overrides=yaml.safe_load(recipe), keep=("plan", 600))
    assert changed.fingerprint != running.fingerprint
    Loader("plan2").load_state_dict(Loader("plan").state_dict(after=600))


def test_the_example_of_groups_plans():
    for folder in "crawl/49", "crawl/50", "code", "math":
        write_jsonl(
            f"{folder}/0.jsonl",
            [{"text": "word " * 30, "language": each} for each in ("python", "rust", "c")],
        )
    (example,) = (each for each in blocks("docs/config.md", "yaml") if "split_by" in each)
    main, later = build_plan(yaml.safe_load(example), None).stages
    assert list(main.mix) == ["web/2026-49", "code/c", "code/python", "code/rust", "math"]
    assert later.mix == {"web/2026-49": 7, "web/2026-50": 7, "code/python": 3, "code/rust": 1, "math": 2}


def test_the_audit_commands_run(running):
    build_plan("run.yaml", "plan2")
    list(Loader("plan", trace="trace"))
    parquet("test-set.parquet", [{"question": "a lazy dog and the quick cat"}])
    run_commands("".join(blocks("docs/audit.md", "")))


def test_the_audits_run_in_python(running, capsys):
    exec(blocks("docs/audit.md", "python")[0], {})
    assert capsys.readouterr().out.startswith(running.fingerprint)


def test_the_baking_commands_run(running):
    run_commands("".join(blocks("docs/baking.md", "")))
    assert steps_of("shared") == steps_of("plan")


def test_the_other_recipes_commands_run(running):
    planning, holding_out = blocks("docs/recipes.md", "")
    run_commands(planning)
    Path("run.yaml").write_text(Path("run.yaml").read_text() + "holdout: {val: 0.01, test: 0.01}")
    run_commands(holding_out)
    assert Loader("plan2").fingerprint == running.fingerprint
    assert 0 < ask("info", "val-plan")["records"] < 0.05 * 1800


def test_the_workflows_commands_run(running):
    steps = yaml.safe_load(blocks("docs/audit.md", "yaml")[0])["jobs"]["plan"]["steps"]
    lines = [step["run"] for step in steps if step.get("run", "").startswith("planfeed")]
    run_commands("\n".join(lines).replace("$(cat run.fingerprint)", running.fingerprint))
    assert Path(steps[-1]["with"]["path"]).exists()


def test_the_readme_plans_and_trains(hub):
    write_jsonl("data/web/0.jsonl", [{"text": "the quick brown fox " * 20}] * 300)
    write_jsonl("data/code/0.jsonl", [{"body": "pass\n" * 50}] * 30)
    Path("pairs.jsonl").write_text(fine_tuning_block("json", "rejected") * 16)
    Path("run.yaml").write_text(blocks("README.md", "yaml")[0])
    run_commands("".join(blocks("README.md", "")[1:]))
    assert Loader("mixed").num_steps == 10**6 // (32 * 1024) + 5
    assert 0 < ask("info", "tuning")["targets"] < ask("info", "tuning")["tokens"] / 2
    assert len(Loader("pairs").nth(0)["completion_mask"]) == 2 * 8

    table = torch.nn.Embedding(512, 512)
    scope = {"F": torch.nn.functional, "model": lambda ids, _: table(ids), "optimizer": Mock()}
    scope["checkpoint"] = {"data": Loader("plan").state_dict(after=1)}
    exec(blocks("README.md", "python")[0], scope)
    assert scope["optimizer"].step.call_count + 1 == scope["checkpoint"]["data"]["step"] > 1
    assert table.weight.grad.any()


def test_the_config_pages_examples_run(hub):
    Path("data/web").mkdir(parents=True)
    parquet("data/web/0.parquet", [{"text": "the quick brown fox " * 200}] * 100)
    write_megatron("data/pile", [[[7] * 4096]] * 100)
    write_jsonl("data/support.jsonl", [{"messages": chat("q", "a")}])
    write_jsonl("data/math.jsonl", [{"question": "q", "answer": "a"}])
    shorter = blocks("docs/config.md", "yaml")[0].replace("10B", "1.1M").replace("steps: 500", "steps: 1")
    Path("run.yaml").write_text(shorter.replace("chat: 1", "chat: 0.01"))
    run_commands(blocks("docs/config.md", "")[0])
    assert [each.name for each in Loader("plan", rank=31).stages] == ["main", "anneal"]


def test_the_data_files_examples_run(hub):
    jsonl("data/web/0.jsonl.zst", [{"page": {"body": "a"}}, {"page": None}])
    np.array([1, 50256, 2, 50256], np.uint16).tofile("data/train.bin")
    save("data/books/0.txt", "a\n\nb\n\nc")
    size = Path(write_jsonl("data/easy.jsonl", [{"text": "a"}] * 4)).stat().st_size
    easy = {"records": 4, "shards": [{"uri": "easy.jsonl", "records": 4, "size_bytes": size}]}
    splits = {"train": easy | {"curriculum": {"easy": easy}}}
    write_jsonl("data/data-manifest-v1.json", [{"version": 1, "data_format": "jsonl", "splits": splits}])
    write_jsonl("Salesforce/wikitext/wikitext-2-raw-v1/train.jsonl", [{"text": "a"}] * 5)
    sources, fields = map(yaml.safe_load, blocks("docs/data-files.md", "yaml"))
    made = plan(**sources, seq_len=8, global_batch_size=1, packing="none")
    assert {name: each["rows"] for name, each in made["sources"].items()} == {
        "web": 1,
        "owt": 2,
        "books": 3,
        "easy": 4,
        "wiki": 5,
    }

    file = write_jsonl("a.jsonl", [{"label": 3, "input_ids": [4], "grid": [[1, 2, 3], [4]]}])
    plan(**fields, sources={"a": file}, global_batch_size=1)
    assert as_lists(Loader("plan").nth(0)) == {
        "label": [3],
        "tokens": [[4] + [-1] * 127],
        "grid": [[[1, 2], [4, 0]]],
        "row_mask": [True],
    }


def test_the_fine_tuning_examples_run(hub):
    page = "docs/fine-tuning.md"
    Path("chats.jsonl").write_text(blocks(page, "json")[0] * 400)
    run_commands(blocks(page, "")[0])
    assert "A small model.<|im_end|>⟧" in call("show", "plan", "--step", 0).out

    talk = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
    json_array("calls.json", [{"conversations": talk, "tools": [WEATHER]}])
    write_jsonl("gsm8k.jsonl", [{"question": "1+1?", "answer": "2"}])
    kinds, *_, pairs = map(yaml.safe_load, blocks(page, "yaml"))
    assert all(each["targets"] for each in plan(**kinds, drop_last=False)["sources"].values())
    assert "Q: 1+1?\\nA:⟦ 2" in call("show", "plan", "--step", 0).out
    plan(**pairs, drop_last=False)
    assert "decoder_input_ids" in Loader("plan").nth(0)

    Path("mine.py").write_text(blocks(page, "python")[0])
    records = [{"question": "q", "choices": ["a", "b"], "answer": answer} for answer in (None, 1)]
    source = {"files": write_jsonl("a.jsonl", records), "preprocess": "mine.py:quiz"}
    assert records_of(source, tokenizer="bytes") == [[*b"q\nb", 256]]


def fine_tuning_block(language, text):
    return next(block for block in blocks("docs/fine-tuning.md", language) if text in block)


def test_alpaca_plans_as_the_config_that_spells_it_out(hub):
    record = json.loads(fine_tuning_block("json", "instruction"))
    write_jsonl("alpaca.jsonl", [record | {"system": "", "history": []}] * 400)
    run_commands(fine_tuning_block("", "alpaca.jsonl"))
    shown = call("show", "plan", "--step", 0).out
    assert "Shout it.\\n\\nhey<|im_end|>" in shown
    assert "HEY<|im_end|>⟧" in shown
    plan("spelled", **yaml.safe_load(fine_tuning_block("yaml", "alpaca.jsonl")))
    assert as_lists(Loader("spelled").nth(0)) == as_lists(Loader("plan").nth(0))


def test_the_pair_plans_with_its_answers_as_targets(hub):
    Path("pairs.jsonl").write_text(fine_tuning_block("json", "rejected") * 400)
    run_commands(fine_tuning_block("", "layout=preference"))
    shown = call("show", "plan", "--step", 0).out
    assert shown.index("4<|im_end|>\\n⟧") < shown.index("5<|im_end|>\\n⟧")


def test_the_reasoning_example_gives_the_sequences_that_it_shows():
    [config] = (yaml.safe_load(it) for it in blocks("docs/fine-tuning.md", "yaml") if "split_turns" in it)
    [drawing] = (it for it in blocks("docs/fine-tuning.md", "text") if "split_turns" in it)
    Path(config["tokenizer"]).parent.mkdir()
    write_tokenizer("qwen", config["tokenizer"])
    messages = chat("Q1", "A1", reasoning_content="R1") + chat("Q2", "A2", reasoning_content="R2")
    source = config["sources"]["thinking"]
    write_jsonl(source["files"], [{"messages": messages}])
    shown = ""
    for source["split_turns"] in False, True:
        plan(**config, packing="none", shuffle=False, drop_last=False)
        shown += call("show", "plan", "--step", 0).out
    found = re.findall(r"[QAR][12]|[⟦⟧]", shown)
    assert "".join(found).replace("⟦", "[").replace("⟧", "]") == "".join(
        re.findall(r"[QAR][12]|[][]", drawing)
    )


def test_the_importing_commands_run(running):
    orders, configs = blocks("docs/importing.md", "")
    config = yaml.safe_load(Path("run.yaml").read_text())
    del config["stages"]
    Path("run.yaml").write_text(yaml.dump(config))
    assert call("export", "plan", "--to", "xtuner", "-o", "packs").code == 0
    shutil.rmtree("plan")
    run_commands(orders.strip() + " --short pad")
    assert Loader("plan").fingerprint == running.fingerprint

    shutil.rmtree("plan")
    stage = {
        "sources": [{"files": [{"uri": "data/web/0.jsonl", "rows": 600}]}],
        "infinite": True,
        "batchSize": 2,
    }
    write_jsonl("loader.json", [{"stages": [stage], "fields": [{"name": "n", "dtype": "i64"}]}])
    loader = {"name": "text", "dataset": {"local": "data", "max_seq_len": 8}}
    write_jsonl("train.yaml", [{"train_loader": loader, "global_train_batch_size": 2, "max_duration": "1ba"}])
    write_megatron("data/web_text_document", [[[1] * 99]])
    sizes = "--seq-length 4 --micro-batch-size 1 --global-batch-size 2 --train-iters 3"
    Path("pretrain.sh").write_text(f"python pretrain_gpt.py {sizes} --data-path $DATA_PATH")
    run_commands(configs)
    assert Loader("plan").num_steps == 3


def test_a_plan_can_be_read_with_numpy_alone():
    masked = write_jsonl("a.jsonl", [{"tokens": [70_000, 2, 3], "loss_mask": [0, 0, 1]}] * 3)
    sources = {
        "a": masked,
        "b": write_megatron("data-b", [[[4] * 9], [[5]]]),
        "c": write_jsonl("c.jsonl", [{"text": "hi"}]),
    }
    plan(sources=sources, tokenizer="bytes", seq_len=7, global_batch_size=1)
    scope = {}
    exec(blocks("docs/formats.md", "python")[0], scope)
    for number, (row,) in enumerate(steps_of()):
        slices = list(scope["read_row"]("plan", number))
        assert [ids.tolist() for ids, _ in slices] == row
        assert all(mask.tolist() == [token not in (70_000, 2) for token in ids] for ids, mask in slices)


def test_the_topology_example_holds():
    scope = {}
    exec(blocks("docs/meshes.md", "python")[0], scope)
    assert scope["topology"].rank == 7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", WITH_DOCTESTS)
def test_the_examples_in_docstrings_hold(name):
    results = doctest.testmod(import_module(f"planfeed.{name}"))
    assert results.attempted > results.failed == 0
