"""Prompts and responses, tokenized turns, the choice of targets, and encoder-decoder records."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from support import X, as_lists, outside_data, plan, write_jsonl, write_tokens
from support.chats import (
    SMOL,
    Reference,
    chat,
    examples_of,
    notes,
    plan_examples,
    shown,
    spell,
    write_tokenizer,
)

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

PAIRED = {"layout": "encoder_decoder"}
FOUNDRY = {"pad_id": 0, "eos": 2, "target_responses": "last"}
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<e> {% endfor %}"


def turns(*sides):
    return {"turns": [{"input_ids": p, "labels": r} for p, r in zip(sides[::2], sides[1::2], strict=True)]}


def first_batch(**options):
    return as_lists(Loader("plan", **options).batch(0))


def test_foundrys_decoder_only_batch():
    records = [turns([11, 12, 13], [21, 22]), turns([11, 12, 13, 14, 15, 16], [21, 22, 23])]
    plan_examples(records, {"turns": "turns"}, seq_len=8, global_batch_size=2, **FOUNDRY)
    assert first_batch(outputs=["input_ids", "labels", "attention_mask", "sequence_id"]) == {
        "input_ids": [[11, 12, 13, 21, 22, 2, 0, 0], [11, 12, 13, 14, 15, 16, 21, 22]],
        "labels": [[X, X, X, 21, 22, 2, X, X], [X, X, X, X, X, X, 21, 22]],
        "attention_mask": [[1, 1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1, 1, 1]],
        "sequence_id": [[0, 0, 0, 0, 0, 0, -1, -1], [0, 0, 0, 0, 0, 0, 0, 0]],
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompts", "responses", "labels"),
    [
        ("none", "last", [X, X, X, X, X, X, X, 22, 23, 2]),
        ("none", "all", [X, X, X, X, X, 21, X, 22, 23, 2]),
        ("length>=3", "last", [X, X, X, 12, 13, X, X, 22, 23, 2]),
        ("length>=3", "all", [X, X, X, 12, 13, 21, X, 22, 23, 2]),
        ("length>=4", "all", [X, X, X, X, X, 21, X, 22, 23, 2]),
        ("all", "last", [X, X, X, 12, 13, X, 14, 22, 23, 2]),
        ("all", "all", [X, X, X, 12, 13, 21, 14, 22, 23, 2]),
    ],
)
def test_foundrys_choices_of_targets(prompts, responses, labels):
    settings = FOUNDRY | {"target_prompts": prompts, "target_responses": responses}
    plan_examples([turns([11, 12, 13], [21], [14], [22, 23, 2])], seq_len=10, global_batch_size=1, **settings)
    assert first_batch(outputs=["input_ids", "attention_mask", "labels"], padding_side="left") == {
        "input_ids": [[0, 0, 11, 12, 13, 21, 14, 22, 23, 2]],
        "attention_mask": [[0, 0, 1, 1, 1, 1, 1, 1, 1, 1]],
        "labels": [labels],
    }


def test_foundrys_encoder_decoder_batch():
    records = [turns([11, 12], [21], [13], [22, 23]), turns([*range(11, 18)], [*range(21, 27)])]
    plan_examples(records, seq_len=6, global_batch_size=2, **FOUNDRY, **PAIRED)
    assert first_batch() == {
        "input_ids": [[11, 12, 21, 13, 0, 0], [11, 12, 13, 14, 15, 2]],
        "attention_mask": [[1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1]],
        "labels": [[22, 23, 2, X, X, X], [21, 22, 23, 24, 25, 2]],
        "decoder_input_ids": [[0, 22, 23, 2, 0, 0], [0, 21, 22, 23, 24, 25]],
        "decoder_attention_mask": [[1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1]],
    }


def test_the_decoder_starts_with_the_id_that_is_asked_for():
    plan_examples(
        [turns([11], [21])], seq_len=3, global_batch_size=1, decoder_start_id=9, **FOUNDRY, **PAIRED
    )
    assert first_batch()["decoder_input_ids"] == [[9, 21, 2]]


def test_columns_of_ids_are_one_turn():
    records = [{"input_ids": [11, 12], "labels": [21]}]
    source = {"prompt": "input_ids", "response": "labels"}
    assert examples_of(records, source, eos=2) == [([11, 12, 21, 2], [X, X, 21, 2])]


@pytest.mark.parametrize("column", ["response", "completion"])
def test_a_prompt_and_its_response_are_recognised(column):
    assert shown([{"prompt": "2+2=", column: "4", "level": 1}]) == ["2+2={4$}"]


def test_a_file_that_fits_two_kinds_is_refused():
    with pytest.raises(PlanfeedError, match="could be read by 'text' or by 'messages'"):
        shown([{"text": "q a", "messages": chat("q", "a")}])


def test_text_with_columns_in_braces_makes_a_prompt_or_response():
    source = {"prompt": "Q{about.number}: {question} {{x}}\nA:", "response": " {answer}"}
    records = [{"question": "{6*7}", "answer": 42, "about": {"number": 1}}]
    assert shown(records, source) == ["Q1: {6*7} {x}\nA:{ 42$}"]


@pytest.mark.parametrize(
    ("prompt", "response"), [("what", " fine"), ("<|begin|>what", " fine<|eot_id|>"), ("wh", "at")]
)
def test_an_example_has_one_bos_and_one_eos_and_its_sides_are_tokenized_apart(prompt, response):
    reference = Reference(write_tokenizer("llama"))
    asked, answered = (
        reference.encode(prompt.removeprefix("<|begin|>")),
        reference.encode(response.split("<")[0]),
    )
    assert examples_of([{"prompt": prompt, "response": response}], tokenizer="llama") == [
        ([0, *asked, *answered, 1], [X] * (1 + len(asked)) + [*answered, 1])
    ]
    assert notes() == ({"messages_that_spell_a_special_token": 2} if "<" in prompt else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt", "response"),
    [
        ("gsm8k-test.jsonl", "Q: {question}\nA:", " {answer}"),
        ("alpaca-zh.json", "{instruction}\n{input}\n", "{output}"),
    ],
)
def test_real_examples_plan_from_a_config_alone(name, prompt, response):
    path, reference = outside_data(f"real/{name}"), Reference(hf_hub_download(SMOL, "tokenizer.json"))
    data = path.read_bytes()
    records = json.loads(data) if name.endswith(".json") else list(map(json.loads, data.splitlines()))
    examples = examples_of(path, {"prompt": prompt, "response": response}, tokenizer=SMOL)
    for record, (ids, labels) in zip(records, examples, strict=True):
        asked, answered = (
            reference.encode(prompt.format(**record)),
            [*reference.encode(response.format(**record)), 2],
        )
        assert (ids, labels) == (asked + answered, [X] * len(asked) + answered)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "<u>long<e> <a>{a<e>} <u>r<e> <a>{b<e>} "),
        ({"target_responses": "last"}, "<u>long<e> <a>a<e> <u>r<e> <a>{b<e>} "),
        ({"target_prompts": "all"}, "<{u>long<e> <a>a<e> <u>r<e> <a>b<e> }"),
        ({"target_prompts": "length>=13"}, "<{u>long<e> <a>a<e>} <u>r<e> <a>{b<e>} "),
    ],
)
def test_the_choice_of_targets_applies_to_conversations(settings, expected):
    assert shown([{"messages": chat("long", "a", "r", "b")}], settings, TEMPLATE) == [expected]


def test_a_long_example_is_truncated_dropped_or_refused_but_never_split():
    records = [turns([1] * 4, [2] * 9), turns([3], [4])]
    account = plan_examples(records, seq_len=10, packing="best_fit")["sources"]["data"]
    assert (account["planned"], account["truncated"], account["truncated_records"]) == (12, 3, 1)
    account = plan_examples(records, seq_len=10, too_long="drop")["sources"]["data"]
    assert (account["planned"], account["dropped"]) == (2, {"too_long": 13})
    with pytest.raises(PlanfeedError, match="record 0.*13 positions"):
        plan_examples(records, seq_len=10, too_long="error")


def test_a_truncated_response_keeps_its_first_targets_and_one_without_any_is_dropped():
    records = [turns([1] * 4, [2] * 6), turns([1] * 7, [2]), turns([1], [])]
    assert examples_of(records, seq_len=7) == [([1, 1, 1, 1, 2, 2, 2], [X, X, X, X, 2, 2, 2])]
    assert plan_examples(records, seq_len=7)["sources"]["data"]["dropped_records"] == {"no_targets": 2}


def test_an_encoder_gets_all_but_the_last_response():
    Path("t.jinja").write_text(TEMPLATE)
    plan_examples(
        [{"messages": chat("q", "a", "r", "b")}], tokenizer="bytes", chat_template="t.jinja", **PAIRED
    )
    batch = first_batch()
    assert spell(batch["input_ids"][0][: sum(batch["attention_mask"][0])]) == "<u>q<e> <a>a<e> <u>r<e> <a>"
    assert spell(label for label in batch["labels"][0] if label != X) == "b<e>$"


def test_an_encoder_decoders_example_needs_both_sides():
    records = [
        {"prompt": "", "response": "a"},
        {"prompt": "q", "response": ""},
        {"prompt": "q", "response": "a"},
    ]
    assert plan_examples(records, tokenizer="bytes", **PAIRED)["sources"]["data"]["dropped_records"] == {
        "empty": 2
    }
    with pytest.raises(PlanfeedError, match="record 0.*does not end in a response"):
        shown([{"messages": chat("q", "a", "r")}], **PAIRED)


@pytest.mark.parametrize(
    ("source", "config", "message"),
    [
        ({"prompt": "q"}, {}, "sources.data: `prompt` and `response` go together"),
        ({"prompt": "q", "response": "a", "messages": "m"}, {}, "`prompt` and `messages` exclude each other"),
        ({"prompt": "{q", "response": "a"}, {}, "`prompt` is not text with {columns}"),
        ({"prompt": "{q!r}", "response": "a"}, {}, "only the name of a column"),
        ({"prompt": "{qq}", "response": "a"}, {}, "no column 'qq' for `prompt`. Did you mean 'q'"),
        ({"prompt": "q", "response": "n"}, {}, r"record 0\): 'n' is 7, not text. .*\"\{n\}\""),
        ({"prompt": "q", "response": "{a}{none}"}, {}, r"record 0\): 'none' is null"),
        ({"prompt": "q", "response": "a"}, {"tokenizer": None}, "need a `tokenizer`"),
        ({"turns": "bad"}, {}, r"record 0\): turn 0: `labels` holds -100, which is not a token id"),
        ({"turns": "ids"}, {}, r"record 0\): turn 0 is 1, and needs `input_ids` and `labels`"),
        ({"target_prompts": "length>=0"}, {}, "`target_prompts` is 'length>=0'"),
        ({"target_prompts": "length >= 3"}, {}, "`target_prompts` is"),
        ({"target_responses": "first"}, {}, "target_responses: 'first' is unknown"),
        ({"target_responses": "all"}, PAIRED, "the last response alone"),
        ({}, PAIRED | {"target_prompts": "all"}, "the last response alone"),
        ({}, PAIRED | {"eos": False}, "ends in EOS"),
        ({}, PAIRED | {"tokenizer": None}, "need EOS added"),
        ({"text": "q"}, PAIRED, "needs a context and a target"),
        ({"tokens": "ids"}, PAIRED, "needs a context and a target"),
        (PAIRED, {}, "sources.data.layout: it is encoder_decoder, and the plan's is decoder_only"),
    ],
)
def test_what_makes_no_sense_is_refused(source, config, message):
    record = {"q": "q", "a": "a", "n": 7, "none": None, "ids": [1], "bad": turns([1], [X])["turns"]}
    with pytest.raises(PlanfeedError, match=message):
        plan_examples([record | turns([1], [2])], source, **{"tokenizer": "bytes"} | config)


def test_documents_beside_examples_keep_all_their_targets():
    sources = {
        "web": write_tokens("web.jsonl", [[5, 6, 7]]),
        "sft": write_jsonl("sft.jsonl", [turns([1, 2], [3])]),
    }
    made = plan(sources=sources, seq_len=4, global_batch_size=2, target_responses="last")
    assert {name: account["targets"] for name, account in made["sources"].items()} == {"web": 2, "sft": 1}
