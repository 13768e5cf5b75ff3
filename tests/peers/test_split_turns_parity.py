"""`split_turns` on stock templates that TRL ships, against the prompts that transformers gives a model."""

from importlib.metadata import distribution

import pytest
from support import X
from support.chats import WEATHER, call, chat, examples_of, notes, write_tokenizer
from transformers import PreTrainedTokenizerFast

FOLDER = distribution("trl").locate_file("trl/chat_templates")
QUESTIONS = ["First question?", "Second question?", "Third question?"]


def thinking(number, **message):
    reasoning = f"Thought number {number}."
    return {
        "role": "assistant",
        "content": "",
        "reasoning_content": reasoning,
        "thinking": reasoning,
    } | message


MESSAGES = [
    *chat("First question?"),
    thinking(1, content="First answer."),
    *chat("Second question?"),
    thinking(2, tool_calls=[call({"city": "Oslo"})]),
    {"role": "tool", "name": "weather", "tool_call_id": "call00000", "content": "Sunny."},
    thinking(3, content="Second answer."),
    *chat("Third question?"),
    thinking(4, content="Third answer."),
]
TURNS = [turn for turn, message in enumerate(MESSAGES) if message["role"] == "assistant"]


def planned(name, messages, **source):
    """The tokenizer as transformers loads it, and each sequence's tokens and labels."""
    folder = write_tokenizer("qwen", chat_template=(FOLDER / f"{name}.jinja").read_text())
    records = [{"messages": messages, "tools": [WEATHER]}]
    sequences = examples_of(records, source, tokenizer=folder, seq_len=8192)
    return PreTrainedTokenizerFast.from_pretrained(folder), sequences


def responses_in(tokenizer, sequences):
    """The context and the text of each run of targets."""
    for ids, labels in sequences:
        for start in (at for at in range(1, len(ids)) if labels[at] != X and labels[at - 1] == X):
            end = [*labels, X].index(X, start)
            yield tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_6", "glm4_7", "nemotron_3_nano"]
)
def test_each_reasoning_is_a_target_once_after_its_generation_prompt(name):
    tokenizer, sequences = planned(name, MESSAGES, split_turns=True, eos=name.startswith("glm"))
    prompts = [
        tokenizer.apply_chat_template(MESSAGES[:turn], [WEATHER], add_generation_prompt=True, tokenize=False)
        for turn in TURNS
    ]
    contexts, responses = zip(*responses_in(tokenizer, sequences), strict=True)
    assert list(contexts) == prompts
    for turn, response in zip(TURNS, responses, strict=True):
        assert [each for each in responses if MESSAGES[turn]["thinking"] in each] == [response]
    assert len(sequences) == len(QUESTIONS)
    assert notes() == {}


def test_without_the_key_qwen3_loses_all_reasoning_before_the_last_question():
    planned("qwen3", MESSAGES)
    assert notes() == {"responses_that_lose_their_reasoning": 3}


@pytest.mark.parametrize("name", ["qwen3_training", "qwen2_5", "llama3_1"])
def test_a_template_that_keeps_the_past_gives_the_tokens_of_transformers(name):
    tokenizer, [(ids, _)] = planned(name, MESSAGES, split_turns=True)
    assert ids == tokenizer.apply_chat_template(MESSAGES, [WEATHER])["input_ids"]
