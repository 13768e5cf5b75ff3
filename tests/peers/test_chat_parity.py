"""Fine-tuning against transformers 5.27.1: its chat templates, its masks, and its models."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from support import ROOT, X, outside_data, write_jsonl
from support.chats import (
    CHECKSUMS,
    SMOL,
    SPECIAL,
    chat,
    checksum,
    conversations,
    examples_of,
    plan_examples,
    template_of,
    write_tokenizer,
)
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedTokenizerFast

from planfeed.executor import Loader

T5 = "google-t5/t5-small"
TAGS = "{%- generation %}", "{%- endgeneration %}"
TAGGED_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}"
    "{% endfor %}"
)


def oracle(tokenizer, messages, template, **options):
    """Tokens and labels from transformers, which needs {% generation %} tags and offsets for that."""
    made = tokenizer.apply_chat_template(
        messages, chat_template=template, return_assistant_tokens_mask=True, **options
    )
    return made["input_ids"], np.where(made["assistant_masks"], made["input_ids"], X).tolist()


@pytest.mark.parametrize("family", SPECIAL)
def test_stock_and_tagged_templates_give_the_masks_of_transformers(family):
    records, tagged = conversations(), template_of(family, *TAGS)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(write_tokenizer(family))
    expected = [
        oracle(tokenizer, it["messages"], tagged, tools=it.get("tools"), date="01 Jan 2025") for it in records
    ]
    assert examples_of(records, tokenizer=family) == expected
    assert examples_of(records, tokenizer=write_tokenizer(family, "tagged", chat_template=tagged)) == expected
    assert checksum(expected) == CHECKSUMS[family]


@pytest.mark.parametrize("name", ["sharegpt-identity.json", "glaive-toolcall.json"])
@pytest.mark.parametrize("kind", [PreTrainedTokenizerFast, AutoTokenizer])
def test_real_conversations_have_the_tokens_of_transformers(name, kind):
    path, tokenizer, ours = outside_data(f"real/{name}"), kind.from_pretrained(SMOL), SMOL
    if kind is AutoTokenizer:  # It rebuilds the tokenizer, and forgets that tokenizer.json splits digits.
        tokenizer.save_pretrained(ours := "saved")
    roles = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
    examples = examples_of(path, tokenizer=ours, seq_len=16384)
    for record, (ids, labels) in zip(json.loads(path.read_bytes()), examples, strict=True):
        messages = [
            {"role": roles[turn["from"]], "content": turn["value"]} for turn in record["conversations"]
        ]
        assert (
            ids
            == tokenizer.apply_chat_template(messages, tools=json.loads(record.get("tools", "[]")))[
                "input_ids"
            ]
        )
        own = "".join(it["content"] + "<|im_end|>" for it in messages if it["role"] == "assistant")
        assert tokenizer.decode([label for label in labels if label != X]) == own


@pytest.mark.parametrize("name", ["openai-community/gpt2", T5, "google-bert/bert-base-uncased"])
def test_masks_are_right_where_the_tokenizer_changes_the_text_and_has_no_tokens_for_chat(name):
    texts = [
        "Caf\xe9  au lait?",
        " \ufb01ne,\n\nthanks ",
        "\u5929\u6c14 " * 40,
        "UNBELIEVABLE",
        "",
        "\n",
        "ok",
    ]
    records = [{"messages": chat(*(texts * 2)[n : n + 6])} for n in range(len(texts))]
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=hf_hub_download(name, "tokenizer.json"))
    expected = [oracle(tokenizer, record["messages"], TAGGED_CHATML) for record in records]
    assert examples_of(records, tokenizer=name, chat_template="chatml") == expected


def test_t5_takes_the_batches_as_they_are():
    prompts = ["translate English to German: The house is small.", "translate English to French: Thank you."]
    responses = ["Das Haus ist klein.", "Merci."]
    records = [
        {"prompt": prompt, "response": response} for prompt, response in zip(prompts, responses, strict=True)
    ]
    plan_examples(records, tokenizer=T5, layout="encoder_decoder", seq_len=24, global_batch_size=2)
    batch = {name: torch.as_tensor(value) for name, value in Loader("plan").batch(0).items()}

    tokenizer, model = AutoTokenizer.from_pretrained(T5), AutoModelForSeq2SeqLM.from_pretrained(T5)
    own = tokenizer(prompts, text_target=responses, padding="max_length", max_length=24, return_tensors="pt")
    own["labels"][own["labels"] == tokenizer.pad_token_id] = X
    assert all(torch.equal(batch[name], value) for name, value in own.items())
    with torch.no_grad():
        loss = model(**batch).loss.item()
        assert loss == pytest.approx(model(**own).loss.item(), rel=1e-4)
    assert loss < 1  # It knows these sentences.


def test_the_example_teaches_a_model_its_responses(monkeypatch, capsys):
    write_jsonl(
        "chats.jsonl", [{"messages": chat(f"Who is guest {n}?", "A heron named Quill.")} for n in range(8)]
    )
    monkeypatch.setattr(sys, "argv", ["fine_tune.py", "chats.jsonl", "--seq-len=64", "--batch-size=2"])
    runpy.run_path(str(ROOT / "examples" / "fine_tune.py"), run_name="__main__")
    losses = [
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")
    ]
    assert losses[-1] < losses[0] / 2
    assert AutoTokenizer.from_pretrained("tuned").chat_template
