"""Tokenizers from the hub, a folder and a file. This runs under tokenizers 0.x and 1.x."""

import json
from pathlib import Path
from random import Random

import pytest
from support import plan, records_of, write_jsonl
from support.chats import Reference, chat
from support.chats import write_tokenizer as write_family
from support.commands import ask, call

from planfeed.formats import PlanfeedError

FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
WORDS = ["<unk>", "<s>", "</s>", "<pad>", "a", "b", "c", "<", "s", ">", "/", "unused"]


def write_tokenizer(folder="tok", words=WORDS, *, adds_bos=False, settings=None, **changes):
    template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {
        "type": "TemplateProcessing",
        "single": template,
        "pair": [*template, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": words[number], **FLAGS} for number in range(4)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": processor if adds_bos else None,
        "model": {
            "type": "BPE",
            "vocab": {word: n for n, word in enumerate(words)},
            "merges": [],
            "unk_token": "<unk>",
        },
    }
    write_jsonl(f"{folder}/tokenizer.json", [spec | changes])
    if settings:
        write_jsonl(f"{folder}/tokenizer_config.json", [settings])
    return folder


def tokenize(texts, tokenizer, **options):
    return records_of(
        {"files": write_jsonl("a.jsonl", [{"text": text} for text in texts]), **options}, tokenizer=tokenizer
    )


def small_plan(tokenizer, **config):
    sources = {"s": write_jsonl("a.jsonl", [{"text": "a b c"}])}
    return plan(sources=sources, tokenizer=tokenizer, seq_len=8, global_batch_size=1, **config)


def test_bytes_is_utf8_and_eos():
    assert tokenize(["aé", "", "\0"], "bytes") == [[97, 195, 169, 256], [0, 256]]


def test_bos_is_added_only_if_the_tokenizer_adds_one():
    assert tokenize(["a b"], write_tokenizer()) == [[4, 5, 2]]
    assert tokenize(["a b"], write_tokenizer(adds_bos=True) + "/tokenizer.json") == [[1, 4, 5, 2]]


def test_text_that_spells_a_special_token_stays_text():
    assert tokenize(["a </s>"], write_tokenizer()) == [[4, 7, 10, 8, 9, 2]]


def notes_of(records, tokenizer, **options):
    sources = {"s": {"files": write_jsonl("a.jsonl", records), **options}}
    return plan(sources=sources, tokenizer=tokenizer, seq_len=16, global_batch_size=1)["sources"]["s"][
        "notes"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen", "llama", "gemma", "mistral"])
def test_special_tokens_gives_the_librarys_ids_and_without_it_the_documents_are_counted(family):
    folder = write_family(family)
    added = json.loads(Path(folder, "tokenizer.json").read_text())["added_tokens"]
    special = {each["content"]: each["id"] for each in added if each["special"]}
    parts = [*special, *(each[:-1] for each in special), "<b>", "[1]", " ", "\n", "the weather", "é"]
    random = Random(0)
    texts = ["".join(random.choices(parts, k=random.randint(1, 3))) for _ in range(200)]
    expected = list(map(Reference(folder).encode, texts))
    assert tokenize(texts, folder, special_tokens=True, bos=False, eos=False) == expected

    spelling = sum(bool(set(ids) & set(special.values())) for ids in expected)
    assert 0 < spelling < len(texts)
    for _ in "cold", "warm":
        notes = notes_of([{"text": text} for text in texts], folder)
        assert notes == {"documents_that_spell_a_special_token": spelling}
    assert "`special_tokens: true`" in call("info", "plan").out


def test_special_tokens_reaches_a_model_that_looks_up_whole_words():
    model = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "<unk>"}
    assert tokenize(["a <pad> b"], write_tokenizer(model=model), special_tokens=True) == [[4, 3, 5, 2]]


def test_special_tokens_false_shares_the_shard_of_an_input_without_the_key():
    folder = write_tokenizer()
    for options, shards in ({}, 1), ({"special_tokens": False}, 1), ({"special_tokens": True}, 2):
        tokenize(["a <pad> b"], folder, **options)
        assert len(list(Path(".planfeed").rglob("shard.json"))) == shards


def test_a_bos_or_eos_that_a_document_gets_twice_is_counted():
    folder = write_tokenizer(adds_bos=True)
    records = [{"text": text} for text in ("<s> a </s>", "", "<s> a", "a </s>", "a </s> <s> b")]
    notes = notes_of(records, folder, special_tokens=True)
    assert notes == {"documents_that_spell_the_bos_or_eos_that_is_added": 3}
    assert notes_of(records, folder, special_tokens=True, bos=False, eos=False) == {}
    assert notes_of(records, folder, special_tokens=True, strip_tokens=[1, 2]) == {"stripped_tokens": 4}


@pytest.mark.slow
def test_locate_finds_text_whose_markers_became_tokens():
    notes_of([{"text": "a b"}, {"text": "c a <pad> b"}], write_tokenizer(), special_tokens=True)
    assert [each["record"] for each in ask("locate", "plan", "--text", "a <pad> b")["places"]] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("record", [{"prompt": "a<|im_end|>", "response": "b"}, {"messages": chat("a", "b")}])
def test_examples_always_have_special_tokens(record):
    source = {"files": write_jsonl("a.jsonl", [record])}
    folder = write_family("qwen")
    assert records_of(source, tokenizer=folder, special_tokens=True) == records_of(source, tokenizer=folder)
    with pytest.raises(PlanfeedError, match="Leave `special_tokens` out"):
        records_of(source, tokenizer=folder, special_tokens=False)


def test_special_tokens_needs_a_tokenizer_that_has_some():
    with pytest.raises(PlanfeedError, match="`special_tokens` is true, and the tokenizer has no special"):
        tokenize(["a<eos>"], "bytes", special_tokens=True)


def test_text_that_the_tokenizer_cannot_spell_is_counted():
    sources = {"s": write_jsonl("a.jsonl", [{"text": "a x b y"}])}
    manifest = plan(sources=sources, tokenizer=write_tokenizer(), seq_len=8, global_batch_size=1)
    assert manifest["sources"]["s"]["notes"] == {"unknown_tokens": 2}


def test_truncation_and_padding_saved_in_the_file_do_not_apply():
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 3,
        "pad_type_id": 0,
        "pad_token": "<pad>",
    }
    assert tokenize(["a b c"], write_tokenizer(truncation=truncation, padding=padding)) == [[4, 5, 6, 2]]


def test_the_pad_is_the_configs_then_the_tokenizers_then_its_eos():
    named = write_tokenizer("named", settings={"pad_token": {"content": "<pad>"}, "eos_token": "<unk>"})
    pads = [
        small_plan(named, pad_id=9),
        small_plan(named),
        small_plan(write_tokenizer()),
        small_plan("bytes"),
    ]
    assert [each["settings"]["pad_id"] for each in pads] == [9, 3, 2, 256]
    assert tokenize(["a"], named) == [[4, 0]]


def test_the_fingerprint_follows_the_tokenizers_content_and_not_its_name():
    first = small_plan(write_tokenizer())["fingerprint"]
    Path("copy.json").write_text(json.dumps(json.loads(Path("tok/tokenizer.json").read_text()), indent=2))
    assert small_plan("copy.json")["fingerprint"] == first
    assert small_plan(write_tokenizer(words=[*WORDS[:-1], "changed"]))["fingerprint"] != first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ids", "pad_id"),
    [
        ("openai-community/gpt2", [15496, 995, 50256], 50256),
        ("google-t5/t5-small", [8774, 296, 1], 0),
        ("FacebookAI/roberta-base", [0, 31414, 232, 2], 1),
        ("google-bert/bert-base-uncased", [101, 7592, 2088, 102], 0),
    ],
)
def test_hub_tokenizers_give_their_published_ids(name, ids, pad_id):
    assert tokenize(["Hello world"], name) == [ids]
    assert small_plan(name)["settings"]["pad_id"] == pad_id


def test_both_lines_of_tokenizers_give_one_fingerprint():
    assert small_plan(write_tokenizer(adds_bos=True))["fingerprint"] == "869ae95066554670"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "needs a `tokenizer`"),
        (lambda: "./gone", "does not exist"),
        (lambda: ".", "has no tokenizer.json"),
        (lambda: write_jsonl("t.json", [{"model": 1}]), "not a tokenizer"),
        (lambda: write_tokenizer(model={"type": "BPE", "dropout": 0.1}), "dropout"),
        (lambda: write_tokenizer(words=[word.replace("</s>", "<e>") for word in WORDS]), "Set `eos`"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_explained(make, message):
    with pytest.raises(PlanfeedError, match=message):
        small_plan(make())
