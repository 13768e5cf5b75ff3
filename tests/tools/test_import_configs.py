"""The configs of o41 and LLM Foundry, as ours."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import X, outside_data, steps_of, tokens_in, write_jsonl
from support.commands import call
from support.data_files import mds
from support.importing import SECRET, ask, imported, planned, refusal

from planfeed.executor import Loader
from planfeed.planner import build_plan


def o41(*stages, **settings):
    return {"stages": stages, "fields": [{"name": "id", "from": "n", "dtype": "i64"}], **settings}


def o41_source(name, ids, **settings):
    file = write_jsonl(f"data/{name}.jsonl", [{"n": each} for each in ids])
    return {"files": [{"uri": file, "rows": len(ids)}], **settings}


def ids_of(**options):
    return [batch["id"][batch["row_mask"]].tolist() for batch in Loader("plan", **options)]


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["jsonl_gz", "msgpack_zstf", "parquet"])
def test_o41_configs_give_the_batches_of_its_own_reader(encoding):
    expected = json.loads(outside_data("o41/expected_batches.json").read_text())
    manifest = str(outside_data(f"o41/{encoding}/data-manifest-v1.local.json"))
    for chosen in expected["selections"].values():
        source = {
            "manifestUri": manifest,
            "split": chosen["split"],
            "curriculumStages": chosen["curriculumStages"],
        }
        planned(
            "o41", o41({"sources": [source], "batchSize": 4, "infinite": False}, fields=expected["fields"])
        )
        for batch, theirs in zip(Loader("plan"), chosen["batches"], strict=True):
            assert {name: batch[name][batch["row_mask"]].tolist() for name in theirs} == theirs


@pytest.mark.parametrize(
    ("size", "ranks", "settings", "expected"),
    [
        (2, 2, {}, [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]),
        (4, 3, {}, [[[0, 1, 2, 3]], [[4, 5, 6, 7]], [[8]]]),
        (4, 2, {"allowIncompleteGroup": True}, [[[0, 1, 2, 3], [8]], [[4, 5, 6, 7], []]]),
    ],
)
def test_each_rank_gets_the_batches_that_o41_gave_it(size, ranks, settings, expected):
    stage = {"sources": [o41_source("a", range(9))], "batchSize": size, "infinite": False}
    planned("o41", o41(stage, worldSize=ranks, **settings))
    assert [ids_of(data_rank=rank, data_parallel_size=ranks) for rank in range(ranks)] == expected


def test_o41_stages_start_afresh_and_endless_ones_need_steps():
    a, b = o41_source("a", range(10)), o41_source("b", range(100, 110), weight=3)
    settings = o41(
        {"sources": [a], "batchSize": 3, "infinite": True},
        {"sources": [a], "batchSize": 4, "infinite": False, "dropLast": True},
        {"sources": [a, b], "batchSize": 4, "infinite": True, "shuffle": {"bufferRows": 5}},
    )
    assert "stages[0], stages[2]. Give --steps" in refusal("o41", settings)
    planned("o41", settings, "--steps", 1, "--steps", 10)
    batches = ids_of()
    assert batches[:3] == [[0, 1, 2], [0, 1, 2, 3], [4, 5, 6, 7]]
    rare = [each for each in tokens_in(batches[3:]) if each < 100]
    assert (len(batches), sorted(rare)) == (13, list(range(10)))
    assert rare != sorted(rare)
    assert planned("o41", settings, "--steps", 2).steps == 6


@pytest.mark.parametrize(
    "uri", [f"s3://key:a/{SECRET}@bucket/a.parquet", f"s3://bucket/a.parquet?sig={SECRET}"]
)
def test_o41_settings_without_an_equivalent_are_named_and_credentials_stay_behind(uri):
    stage = {"sources": [{"files": [{"uri": uri, "odd\nkey: 1": SECRET}]}], "batchSize": 1, "infinite": False}
    settings = o41(stage, storage={"secretAccessKey": SECRET}, threads=4, maxRecordBytes=99)
    config, notes = imported("o41", settings)
    assert config["sources"]["stage0_source0"]["files"] == [{"uri": "s3://bucket/a.parquet"}]
    assert config["limits"] == {"max_record_bytes": 99}
    assert all(key in notes for key in ("storage:", "threads:", r"stages[0].sources[0].files[0].odd\nkey"))


def test_paths_lead_to_the_same_files_wherever_the_config_goes(monkeypatch):
    settings = o41({"sources": [o41_source("a", range(2))], "batchSize": 2, "infinite": False})
    Path("deep/er").mkdir(parents=True)
    Path("link").symlink_to("deep/er")
    Path("deep/piped.yaml").write_text(ask("o41", settings).out)
    assert ask("o41", settings, "-o", "link/linked.yaml").code == 0
    monkeypatch.chdir("deep")
    assert call("import", "o41", "../theirs.json", "-o", "beside.yaml").code == 0
    for config in "piped.yaml", "../link/linked.yaml", "beside.yaml":
        build_plan(config, "plan")
        assert ids_of() == [[0, 1]]


def test_no_file_is_lost_to_the_output():
    settings = o41({"sources": [o41_source("a", range(2))], "batchSize": 2, "infinite": False})
    Path("run.yaml").write_text("mine")
    assert "--force" in refusal("o41", settings, "-o", "run.yaml")
    assert "the file to import" in refusal("o41", settings, "-o", "theirs.json", "--force")
    assert Path("run.yaml").read_text() == "mine"


def foundry(loader="finetuning", duration="1ep", **dataset):
    return {
        "variables": {"length": 8, "folder": "data"},
        "max_seq_len": "${variables.length}",
        "tokenizer": {"name": "bytes", "kwargs": {"token": "${oc.env:HF_TOKEN}"}},
        "train_loader": {
            "name": loader,
            "dataset": {"max_seq_len": "${max_seq_len}", **dataset},
            "drop_last": False,
            "num_workers": 8,
        },
        "max_duration": duration,
        "global_train_batch_size": 2,
        "loggers": {"wandb": {"api_key": SECRET}},
    }


def rows_of(name):
    return [row for batch in Loader("plan") for row in batch[name].tolist()]


def test_foundry_fine_tuning_keeps_its_columns_and_targets():
    write_jsonl("data/train.jsonl", [{"q": "ab", "a": "c"}, {"q": "defghi", "a": "jkl"}])
    files = {"hf_name": "json", "split": "train", "preprocessing_fn": {"prompt": "q", "response": "a"}}
    by_split = {"train": "data/train.jsonl", "test": "${oc.env:TEST}"}
    for kwargs in {"data_dir": "${variables.folder}"}, {"data_files": by_split}:
        planned("foundry", foundry(**files, hf_kwargs=kwargs | {"token": SECRET}, decoder_only_format=True))
        assert rows_of("labels") == [[X, X, *b"c", 256, X, X, X, X], [*[X] * 6, *b"jk"]]
    planned("foundry", foundry(**files, hf_kwargs=kwargs, decoder_only_format=False))
    assert rows_of("labels")[1] == [*b"jkl", 256, X, X, X, X]


@pytest.mark.parametrize(
    ("policy", "labels"),
    [
        ({}, [X, X, X, X, 22, 256, X, X]),
        ({"target_responses": "ALL"}, [X, X, 21, X, 22, 256, X, X]),
        ({"target_prompts": "length>=2"}, [X, 12, X, X, 22, 256, X, X]),
    ],
)
def test_foundry_trains_on_the_last_response_unless_told_otherwise(policy, labels):
    turns = [{"input_ids": [11, 12], "labels": [21]}, {"input_ids": [13], "labels": [22]}]
    mds("data/train", [{"turns": turns}])
    planned("foundry", foundry(local="data", split="train", decoder_only_format=True, **policy))
    assert rows_of("labels")[0] == labels


def test_foundry_labels_in_bytes_are_a_response():
    ids = {"input_ids": np.array([11, 12], "<u2").tobytes(), "labels": np.array([21, 22], "<u2").tobytes()}
    mds("data", [ids], dict.fromkeys(ids, "bytes"))
    planned(
        "foundry",
        foundry(remote="data", local="cache", decoder_only_format=True, token_encoding_type="uint16"),
    )
    assert rows_of("labels")[0] == [X, X, 21, 22, 256, X, X, X]


def streams(**weights):
    for token, name in enumerate("ab", 1):
        mds(f"data/{name}", [{"tokens": [token] * 10}] * 8, {"tokens": "ndarray:int32"})
    return {name: {"local": f"${{variables.folder}}/{name}", **weights.get(name, {})} for name in "ab"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "settings", "rows"),
    [
        ({}, {}, (8, 8)),
        ({"a": {"repeat": 1.5}, "b": {"choose": 2}}, {"duration": "2ep"}, (24, 4)),
        ({"a": {"proportion": 0.75}, "b": {"proportion": 0.25}}, {}, (12, 4)),
        ({"a": {"proportion": 1}, "b": {"proportion": 4}}, {"epoch_size": "0.02k"}, (4, 16)),
        ({"a": {"proportion": 1}, "b": {"proportion": 1}}, {"duration": "3ba"}, (3, 3)),
        ({}, {"duration": "6.4e1tok", "batching_method": "per_stream"}, (4, 4)),
    ],
)
def test_foundry_streams_give_their_counts_of_samples(weights, settings, rows):
    planned("foundry", foundry("text", streams=streams(**weights), shuffle=True, **settings))
    assert Counter(map(tuple, rows_of("input_ids"))) == {(1,) * 8: rows[0], (2,) * 8: rows[1]}


def test_foundry_text_gets_no_eos_and_unused_settings_are_named():
    mds("data", [{"text": "hi"}, {"text": "a longer text"}])
    settings = foundry("text", local="data", mlm_probability=0.1, novel=1)
    _, notes = imported("foundry", settings | {"callbacks": {"curriculum_learning": []}})
    assert "callbacks.curriculum_learning: It changes the batches" in notes
    named = (
        "train_loader.num_workers",
        "dataset.mlm_probability",
        "dataset.novel",
        "loggers",
        "kwargs.token",
    )
    assert all(key in notes for key in named)
    planned("foundry", settings, "--set", "variables.length=4")
    assert steps_of() == [[[list(b"hi")], [list(b"a lo")]]]


def test_foundrys_fallback_to_chatml_is_named_and_can_be_followed():
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    write_jsonl("data/train.jsonl", [{"messages": messages}])
    settings = foundry(hf_name="data", split="train", decoder_only_format=True, max_seq_len=99)
    assert "add `chat_template: chatml`" in imported("foundry", settings)[1]
    build_plan("out/run.yaml", "plan", overrides={"chat_template": "chatml"})
    assert bytes(rows_of("input_ids")[0][:18]) == b"<|im_start|>user\nq"


def test_a_preprocessor_that_foundry_would_apply_is_not_forgotten():
    config, notes = imported(
        "foundry", foundry(hf_name="tatsu-lab/alpaca", split="train", decoder_only_format=True)
    )
    assert "Add a `preprocess`" in notes
    assert config["sources"]["data"] == {
        "dataset": "tatsu-lab/alpaca",
        "split": "train",
        "prompt": "prompt",
        "response": "response",
    }


def named_data(hf_name, **kwargs):
    return foundry(hf_name=hf_name, split="train", decoder_only_format=True, hf_kwargs=kwargs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (foundry("text", local="${oc.env:HOME}"), "--set train_loader.dataset.local=VALUE"),
        (foundry("text", local="${nowhere}"), "the file has no ${nowhere}"),
        (foundry("text", local="${.split}", split="${.local}"), "leads back to itself"),
        (foundry("text", "3h", local="data"), "--steps"),
        (foundry("text", streams={"a": {"remote": "s3://b/a", "proportion": 1}}), "--steps"),
        (foundry("text", local="data", max_seq_len="long"), "train_loader.dataset.max_seq_len: expected"),
        (foundry(hf_name="a/b", split="train[:5%]", decoder_only_format=True), "whole splits"),
        (named_data("a/b", data_dir="en", name="v2"), "both choose a subset"),
        (named_data("json", data_files=["${oc.env:DATA}"]), "data_files: it needs ${oc.env:...}"),
        (named_data("json", data_files=[{"split": "train"}]), "data_files[0]: expected text"),
        (foundry("contrastive_pairs"), "train_loader.name"),
        ("[1, 2]", "expected keys and values"),
    ],
)
def test_foundry_settings_that_cannot_be_followed_are_refused(settings, message):
    assert message in refusal("foundry", settings)


@pytest.mark.parametrize(("top_level", "is_noted"), [(8, False), (16, True)])
def test_foundrys_top_level_length_is_noted_only_if_it_differs(top_level, is_noted):
    settings = foundry("text", "5ba", local="data", max_seq_len=8) | {"max_seq_len": top_level}
    assert ("max_seq_len:" in imported("foundry", settings)[1]) == is_noted
