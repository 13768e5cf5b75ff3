"""Conversations to tokens and masks at 10 and 100 turns, beside transformers, and under `split_turns`."""

import json
import os
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial

import corpora
import numpy as np
from measure import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = corpora.FOLDER / "conversations"
TURNS = 20_000  # in all; a turn is a question and its response
ROUNDS = 3
# ChatML with reasoning: in every response, or as in Qwen 3, only in those after the last question.
KEEPS_REASONING = (
    "{% set found = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set found.last = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DROPS_REASONING = KEEPS_REASONING.replace("if m.reas", "if loop.index > found.last and m.reas")
# The template, `split_turns`, and the turns in all. A conversation that splits writes far more for a turn.
REASONING_CASES = {
    "without `split_turns`, counting the lost reasoning": (DROPS_REASONING, False, TURNS // 2),
    "`split_turns`, where no split is needed": (KEEPS_REASONING, True, TURNS // 2),
    "`split_turns`, with a sequence for each turn": (DROPS_REASONING, True, TURNS // 10),
}


def conversations(turns, total):
    generator = np.random.default_rng(0)

    def message(role, words):
        return {"role": role, "content": corpora.passage(words, generator)}

    def conversation():
        return [each for _ in range(turns) for each in (message("user", 20), message("assistant", 60))]

    return [conversation() for _ in range(total // turns)]


def with_reasoning(chats):
    """Each response gets the words of its question, backwards, as its reasoning."""
    for messages in chats:
        for question, response in zip(messages[::2], messages[1::2], strict=True):
            response["reasoning_content"] = " ".join(reversed(question["content"].split()))
    return chats


def planfeed_seconds(chats, workers=1, processes=0, **settings):
    """A whole plan, from two files and an empty store. Starting the processes counts."""
    from planfeed.planner import build_plan

    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    for half in 0, 1:
        lines = (json.dumps({"messages": messages}) + "\n" for messages in chats[half::2])
        (FOLDER / f"{half}.jsonl").write_text("".join(lines))
    config = {"sources": {"chat": FOLDER / "*.jsonl"}, "store": FOLDER / "store", "tokenizer": MODEL}
    config |= {"seq_len": 16_384, "global_batch_size": 1} | settings
    started = time.perf_counter()
    with ProcessPoolExecutor(processes) if processes else nullcontext() as executor:
        build_plan(config, FOLDER / "plan", workers=workers, executor=executor)
    return time.perf_counter() - started


def nanoseconds_a_token(turns, template, split_turns, total):
    """The time of a whole plan of conversations with reasoning, for each token that ingest writes."""
    path = corpora.FOLDER / "reasoning.jinja"
    path.write_text(template)
    chats = with_reasoning(conversations(turns, total))
    seconds = planfeed_seconds(chats, chat_template=str(path), split_turns=split_turns)
    return seconds / json.loads((FOLDER / "plan/plan.json").read_text())["sources"]["chat"]["tokens_in"] * 1e9


def print_reasoning_table():
    times = {(name, turns): [] for name in REASONING_CASES for turns in (10, 100)}
    for _ in range(ROUNDS):
        for (name, turns), runs in times.items():
            runs.append(nanoseconds_a_token(turns, *REASONING_CASES[name]))
    print_table(
        "Reasoning turns",
        [
            f"nanoseconds a token written, median of {ROUNDS}",
            "10 turns a conversation",
            "100 turns a conversation",
        ],
        [
            [name, *(f"{statistics.median(times[name, turns]):,.0f}" for turns in (10, 100))]
            for name in REASONING_CASES
        ],
    )


def tokens_alone(tokenizer, messages):
    return tokenizer.apply_chat_template(messages)


def masks_from_prefixes(tokenizer, messages):
    """The usual way with a stock template: render the conversation up to each response, and through it."""
    done, pieces = 0, []
    for turn in range(1, len(messages), 2):
        before = tokenizer.apply_chat_template(messages[:turn], tokenize=False, add_generation_prompt=True)
        through = tokenizer.apply_chat_template(messages[: turn + 1], tokenize=False)
        pieces += [before[done:], through[len(before) :]]
        done = len(through)
    return tokenizer(pieces, add_special_tokens=False)


def peer_seconds(method, tokenizer, chats):
    """From conversations in memory, with the tokenizer loaded. With no set-up to spread, a tenth will do."""
    started = time.perf_counter()
    for messages in chats[::10]:
        method(tokenizer, messages)
    return (time.perf_counter() - started) * 10


def main():
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import tokenizers
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, model_max_length=10**9)
    methods = {
        "transformers' `apply_chat_template`: tokens, no masks": partial(
            peer_seconds, tokens_alone, tokenizer
        ),
        "transformers, with masks from rendering each prefix": partial(
            peer_seconds, masks_from_prefixes, tokenizer
        ),
        "planfeed: from the files to tokens, masks and the plan": planfeed_seconds,
        "planfeed, 2 threads": partial(planfeed_seconds, workers=2),
        "planfeed, 2 processes": partial(planfeed_seconds, processes=2),
    }
    planfeed_seconds(conversations(10, 100))  # Compiles the kernels.
    files = {turns: conversations(turns, TURNS) for turns in (10, 100)}
    seconds = {(name, turns): [] for name in methods for turns in files}
    for _ in range(ROUNDS):  # They take turns, so that a slow minute falls on all of them.
        for (name, turns), runs in seconds.items():
            runs.append(methods[name](files[turns]))
    print_table(
        "Conversations",
        [
            f"microseconds a turn, tokenizers {tokenizers.__version__}, median of {ROUNDS}",
            *(f"{turns} turns a conversation" for turns in files),
        ],
        [
            [name, *(f"{statistics.median(seconds[name, turns]) / TURNS * 1e6:,.0f}" for turns in files)]
            for name in methods
        ],
    )
    print_reasoning_table()


if __name__ == "__main__":
    main()
