"""Preference pairs against TRL 1.20: the tokens and masks that its `DPOTrainer` makes of the same records."""

import json
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from support.chats import SPECIAL, WEATHER, call, chat, write_tokenizer
from support.pair_files import pairs_of
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

# A prompt and two answers. Words that the tokenizers merge are cut at the prompt's end, or by a difference.
TEXTS = [
    ("what is the weather", " fine", " 42"),
    ("what is the wea", "ther", "k"),
    ("the weather is ", "fine", "in Paris"),
    ("the model is", " in Paris", " in Pa"),
    ("the user", " is fine", " is fine"),
    ("天气", "好", "坏\n"),
    ("the answer", "", " 42"),
]
HISTORY = chat("what is the weather", "fine", "in Paris")
CHATS = [
    (HISTORY[:1], chat("", "fine")[1:], chat("", "42")[1:]),
    (HISTORY, chat("", "the weather is fine")[1:], chat("", "the weather is 42")[1:]),
    (HISTORY[:1], chat("", "what", "the weather", "fine")[1:], chat("", " no")[1:]),
    (HISTORY, HISTORY[1:2], HISTORY[1:2]),
]


def explicit(triples):
    return [dict(zip(["prompt", "chosen", "rejected"], triple, strict=True)) for triple in triples]


def implicit(triples):
    return [{"chosen": prompt + one, "rejected": prompt + other} for prompt, one, other in triples]


def pairs_of_trl(records, folder):
    """The rows that TRL's trainer collates for each record, in the form of `pairs_of`."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, reference = (LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)) for _ in range(2))
    settings = DPOConfig("trl", max_length=None, use_cpu=True, bf16=False, report_to=[])
    data = Dataset.from_list(records)
    trainer = DPOTrainer(model, reference, settings, train_dataset=data, processing_class=tokenizer)
    batches = (trainer.data_collator([example]) for example in trainer.train_dataset)
    return [
        [
            (batch["input_ids"][side][is_real].tolist(), batch["completion_mask"][side][is_real].tolist())
            for side, is_real in enumerate(batch["attention_mask"] == 1)
        ]
        for batch in batches
    ]


@pytest.mark.parametrize("family", SPECIAL)
@pytest.mark.parametrize("form", [explicit, implicit])
def test_pairs_of_text_have_trls_tokens_and_masks(family, form):
    bos, eos = SPECIAL[family].split()[:2]
    records = form([*TEXTS, (f"{bos}the user", f" is{eos}", f" was{eos} ")])
    assert pairs_of(records, tokenizer=write_tokenizer(family)) == pairs_of_trl(records, family)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "gemma3", "phi3", "deepseekv3"])
@pytest.mark.parametrize("form", [explicit, implicit])
def test_pairs_of_messages_have_trls_tokens_and_masks(name, form):
    template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    folder = write_tokenizer("llama", chat_template=template)
    assert pairs_of(form(CHATS), tokenizer=folder) == pairs_of_trl(form(CHATS), folder)


def test_a_records_tools_and_template_variables_count_as_in_trl():
    template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    folder = write_tokenizer("qwen", chat_template=template)
    calls = [{"role": "assistant", "content": "", "tool_calls": [call({"city": "Paris"})]}]
    thinks = [{"role": "assistant", "content": "<think>\nwhat\n</think>\n\nfine"}]
    records = [
        pair | {"tools": json.dumps(tools), "chat_template_kwargs": {"enable_thinking": is_thinking}}
        for pair in explicit([(HISTORY, calls, HISTORY[1:2]), (HISTORY, calls, thinks)])
        for tools in ([], [WEATHER])
        for is_thinking in (True, False)
    ]
    assert pairs_of(records, tokenizer=folder) == pairs_of_trl(records, folder)
