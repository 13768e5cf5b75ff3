"""`planfeed preview`. What it says of a sample must be what a plan of the same records holds."""

import json
import random
from pathlib import Path

import huggingface_hub.constants
import pytest
from support import numbered, plan, write_jsonl, write_tokens
from support.chats import conversations, write_tokenizer
from support.commands import ask, call
from support.data_files import RECORD_FORMATS, TOKEN_FORMATS, arrow, jsonl, npy, parquet, with_keys
from support.object_servers import Hub, Server
from support.url_checks import keep_to_loopback

THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def preview(source, *flags, **config):
    Path("run.json").write_text(json.dumps({"sources": {"s": source}, **config}))
    (found,) = ask("preview", "run.json", *flags)["inputs"]
    return found


def texts(found):
    return [sequence["text"] for record in found["records"] for sequence in record["sequences"]]


def documents():
    return write_jsonl("a.jsonl", [{"text": "the weather " * n} for n in range(1, 25)]), {}


def chats():
    return write_jsonl("a.jsonl", conversations(12)), {}


def contexts_and_targets():
    records = [{"prompt": "the " * n, "response": "is " * (50 - 2 * n)} for n in range(1, 25)]
    return write_jsonl("a.jsonl", records), {"layout": "encoder_decoder"}


def pairs():
    records = [
        {"prompt": "the " * n, "chosen": "is " * (n % 7 * 5 + 1), "rejected": "fine " * (n % 5 * 6 + 1)}
        for n in range(1, 40)
    ]
    return write_jsonl("a.jsonl", records), {"layout": "preference"}


def unpacked_pairs():
    return pairs()[0], {"layout": "preference", "packing": "none"}


def split_turns():
    def turn(n):
        answer = {"role": "assistant", "content": "fine", "reasoning_content": "what " * n}
        return [{"role": "user", "content": "the " * n}, answer]

    Path("thinking.jinja").write_text(THINKING)
    source = write_jsonl("a.jsonl", [{"messages": turn(n) + turn(n + 1)} for n in range(1, 12)])
    return source, {"split_turns": True, "chat_template": "thinking.jinja"}


KINDS = [documents, chats, contexts_and_targets, pairs, unpacked_pairs, split_turns]
ONE_STEP = {"global_batch_size": 64, "drop_last": False}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_records_are_those_that_show_gives_of_a_plan(kind):
    source, config = kind()
    config["tokenizer"] = write_tokenizer("qwen")
    found = preview(source, "--records", 64, **config)
    account = plan(sources={"s": source}, seq_len=4096, **ONE_STEP, **config)["sources"]["s"]
    slices = [each for row in ask("show", "plan", "--step", 0)["rows"] for each in row["slices"]]
    keys = "tokens", "targets", "text", "target_characters"
    assert [
        (record["record"], *map(sequence.get, keys))
        for record in found["records"]
        for sequence in record["sequences"]
    ] == [
        (each["record"], *map(each.get, keys))
        for each in sorted(slices, key=lambda each: (each["record"], each["start"]))
    ]
    assert found["notes"] == account["notes"]
    assert (found["lengths"]["tokens"], found["lengths"]["targets"]) == (
        account["planned"],
        account["targets"],
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_losses_are_those_of_a_plan(kind):
    source, config = kind()
    config["tokenizer"] = write_tokenizer("qwen")
    percentiles = preview(source, **config)["lengths"]["percentiles"]
    for seq_len in percentiles["min"] + 1, percentiles["p50"] + 1:
        lengths = preview(source, "--seq-len", seq_len, **config)["lengths"]
        (losses,) = lengths["seq_lens"]
        shape = {"sources": {"s": source}, "seq_len": seq_len, **ONE_STEP, **config}
        truncated = plan(too_long="truncate", **shape)["sources"]["s"]
        assert 0 < losses["tokens_lost"] == lengths["tokens"] - truncated["planned"]
        assert losses["targets_lost"] == lengths["targets"] - truncated["targets"]
        assert (
            losses["too_long_tokens"] == plan(too_long="drop", **shape)["sources"]["s"]["dropped"]["too_long"]
        )


def test_percentiles_and_the_lengths_that_are_tried():
    lengths = preview(write_tokens("a.jsonl", numbered(range(1, 101))), seq_len=90)["lengths"]
    assert lengths["percentiles"] == {"min": 1, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    too_long = {each["seq_len"]: each["too_long"] for each in lengths["seq_lens"]}
    assert too_long == {32: 68, 64: 36, 90: 10, 128: 0}


@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_each_format_of_records(name):
    source = RECORD_FORMATS[name]([{"text": f"record {n}", "id": n} for n in range(4)])
    found = preview(source, "--sample", 3, tokenizer="bytes", eos=False)
    assert texts(found) == ["record 0", "record 1", "record 2"]
    assert found["unused_columns"] == ["id"]
    assert sum(each["records"] for each in found["sample"]) == 3
    assert not found["sample"][-1]["is_whole"]


@pytest.mark.parametrize("name", TOKEN_FORMATS)
def test_each_format_of_tokens(name):
    found = preview(with_keys(TOKEN_FORMATS[name]([[5, 6, 0], [7, 0]])))
    assert texts(found) == ["5 6 0 ", "7 0 "]
    assert found["sample"][0]["is_whole"]


def test_fields_are_shown_as_values():
    fields = [{"name": "x", "dtype": "f32", "shape": [3]}, {"name": "y", "dtype": "bool"}]
    found = preview(write_jsonl("a.jsonl", [{"x": "?", "y": 1}, {"x": [1, 0.5], "y": True}]), fields=fields)
    assert found["records"] == [{"file": "a.jsonl", "record": 1, "fields": {"x": [1, 0.5, 0], "y": True}}]
    assert "    x: [1.0, 0.5, 0.0]\n" in call("preview", "run.json").out


def test_files_need_no_shape_and_nothing_is_written():
    write_jsonl("a.jsonl", [{"prompt": "2\x1b+2", "response": "4" * 1000, "label": False}])
    arguments = "preview", "a.jsonl", "--tokenizer", write_tokenizer("qwen")
    before = set(Path().rglob("*"))
    answer = call(*arguments)
    assert set(Path().rglob("*")) == before
    assert "    2\\x1b+2⟦4444" in answer.out
    assert "\\(610 more characters\\)" in answer.out
    assert "The sample is the whole input: 1 record." in answer.out
    assert "warning: the column `label` is ignored" in answer.out
    assert f"⟦{'4' * 1000}<|im_end|>⟧" in call(*arguments, "--full").out


def test_a_config_without_a_batch_size_may_have_a_mesh():
    found = preview(write_tokens("a.jsonl", [[1, 2]]), mesh={"dp": 24}, micro_batch_size=4, align=8)
    assert texts(found) == ["1 2 "]


def test_bad_records_and_keys_that_select_are_pointed_out():
    Path("a.jsonl").write_text('{"text": "a", "n": 1}\n\n{"text": 5, "n": 2}\n')
    found = preview({"files": "a.jsonl", "where": "n > 1"}, tokenizer="bytes")
    assert [(each["record"], each["line"]) for each in found["bad_records"]] == [(1, 3)]
    printed = call("preview", "run.json").out
    assert "1 bad record. Ingest will stop" in printed
    assert "before these keys select records: `where`" in printed


def test_preprocess_is_applied():
    Path("mapping.py").write_text("def keep(r):\n    return {'text': r['a'] * 2} if r['a'] else None\n")
    source = write_jsonl("a.jsonl", [{"a": ""}, {"a": "x"}])
    found = preview(source, tokenizer="bytes", eos=False, preprocess="mapping.py:keep")
    assert (texts(found), found["notes"]) == (["xx"], {"records_that_preprocess_leaves_out": 1})


def test_the_sample_is_spread_over_many_files_and_small_ones_add_more():
    for number in range(100):
        write_tokens(f"data/{number}.jsonl", [[number, 1]] * 5)
    for size, files in (16, 8), (100, 20):
        sample = preview("data", "--sample", size)["sample"]
        assert (len(sample), sum(each["records"] for each in sample)) == (files, size)
        assert {int(Path(each["file"]).stem) // 25 for each in sample} == {0, 1, 2, 3}
    assert "from the start of 8 of the 100 files" in call("preview", "run.json", "--sample", 16).out


def test_a_record_that_is_too_large_ends_the_sample_and_says_so():
    Path("a.txt").write_bytes(b"word " * 2_000_000)
    Path("a.bin").write_bytes(bytes(40_000_000))
    for source in "a.txt", {"files": "a.bin", "dtype": "uint16", "separator": 1}:
        assert preview(source, tokenizer="bytes")["sample"][0]["met_large_record"]
        assert "ends early, at a record of over 8.0 MiB" in call("preview", "run.json").out


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.txt"])
def test_a_git_lfs_pointer_is_refused_as_ingest_refuses_it(name):
    Path(name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n")
    answer = call("preview", name, "--tokenizer", "bytes")
    assert answer.code == 2
    assert f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`." in answer.err


def test_a_plan_is_refused():
    plan(sources={"s": write_tokens("a.jsonl", [[1, 2]])}, seq_len=2, global_batch_size=1)
    assert "planfeed show" in call("preview", "plan").err


def noise(count=8000):
    generator = random.Random(0)
    return [{"text": generator.randbytes(1000).hex()} for _ in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [
        lambda: jsonl("a.jsonl", noise()),
        lambda: jsonl("a.jsonl.zst", noise()),
        lambda: parquet("a.parquet", noise(), write_batch_size=64),
        lambda: arrow("a.arrow", noise(), rows=100),
        lambda: npy("a.npy", random.Random(0).choices(range(9), k=1_000_000)),
    ],
)
def test_only_the_start_of_a_file_at_a_url_is_fetched(write, monkeypatch):
    keep_to_loopback(monkeypatch)
    name = write()
    data = Path(name).read_bytes()
    with Server({name: data}) as server:
        found = preview(f"{server.url}/{name}", "--sample", 5, tokenizer="bytes")
    assert found["lengths"] == preview(name, "--sample", 5, tokenizer="bytes")["lengths"]
    assert sum(request.sent for request in server.log) < len(data) / 2


@pytest.mark.slow
def test_a_data_set_on_the_hub_is_not_downloaded(monkeypatch):
    keep_to_loopback(monkeypatch)
    data = Path(jsonl("train.jsonl", noise())).read_bytes()
    with Hub({"train.jsonl": data}) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        storage = {"options": {"endpoint": server.url, "token": "made-up-token"}}
        found = preview({"dataset": "acme/corpus"}, "--sample", 5, tokenizer="bytes", storage=storage)
    assert found["lengths"]["tokens"] == 5 * 2001
    assert sum(request.sent for request in server.log) < len(data) / 2
