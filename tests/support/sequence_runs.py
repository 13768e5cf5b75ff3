"""Records of several sequences: preference pairs, and conversations that `split_turns` splits."""

import itertools
import json
from pathlib import Path

import numpy as np

from planfeed.executor import Loader
from support import X, chats, plan, write_jsonl
from support.oracle import planned_steps

EOS = 0


def write_pairs(name, lengths):
    """Write pairs of text, from the tokens of each prompt and its answers. Each answer gets an EOS besides.

    Returns the config, and each record's sequences as (token, is_target). No two words are the same.
    """
    numbers = itertools.count(1)
    records, sequences = [], []
    for number, sizes in enumerate(lengths):
        prompt, *answers = parts = [list(itertools.islice(numbers, size)) for size in sizes]
        texts = ["".join(f" {word}" for word in part) for part in parts]
        records.append(dict(zip(["prompt", "chosen", "rejected"], texts, strict=True), number=number))
        context = [(word, False) for word in prompt]
        sequences.append([context + [(word, True) for word in [*answer, EOS]] for answer in answers])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {"</s>": EOS} | {str(word): word for word in range(1, next(numbers))}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": EOS, "content": "</s>", "special": True, **flags}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary | {"?": len(vocabulary)}, "unk_token": "?"},
    }
    Path("words").mkdir(exist_ok=True)
    Path("words/tokenizer.json").write_text(json.dumps(tokenizer))
    Path("words/tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return {
        "layout": "preference",
        "tokenizer": "words",
        "sources": {"a": {"files": write_jsonl(name, records)}},
    }, sequences


def write_conversations(name, lengths):
    """Write conversations, from the lengths of each turn's reasoning and answer.

    Returns the config, and each record's sequences as a plan with room for all of them has them.
    """
    digits = itertools.cycle("".join(map(str, range(10**4))))

    def text(size):
        return "".join(itertools.islice(digits, size))

    def turn(reasoning, answer):
        response = {"role": "assistant", "content": text(answer), "reasoning_content": text(reasoning)}
        return [{"role": "user", "content": text(2)}, response]

    records = [
        {"messages": [message for sizes in turns for message in turn(*sizes)], "number": number}
        for number, turns in enumerate(lengths)
    ]
    config = {
        "tokenizer": "qwen" if Path("qwen").exists() else chats.write_tokenizer("qwen"),
        "split_turns": True,
        "sources": {"a": {"files": write_jsonl(name, records)}},
    }
    plan("whole", **config, seq_len=1024, global_batch_size=1, packing="none", shuffle=False)
    sequences = [[] for _ in records]
    for (_, record, *_), tokens in zip(samples_of("whole"), loaded_slices("whole"), strict=True):
        sequences[record].append(tokens)
    return config, sequences


def samples_of(folder="plan"):
    return [sample for step in planned_steps(folder) for row in step for sample in row]


def loaded_slices(folder="plan"):
    """Each slice that a loader gives, as (token, is_target)."""
    for batch in Loader(folder, outputs=["input_ids", "labels", "slice_id", "attention_mask"]):
        slice_ids = np.where(batch["attention_mask"], batch["slice_id"], -1)
        for number in range(slice_ids.max() + 1):
            ids, labels = (batch[name][slice_ids == number] for name in ("input_ids", "labels"))
            yield list(zip(ids.tolist(), (labels != X).tolist(), strict=True))


def random_pairs(random, count=60):
    lengths = [[random.choice([1, 2, 3, 5, 9, 20]) for _ in range(3)] for _ in range(count)]
    return write_pairs("a.jsonl", [[1, 1, 1], *lengths])


def random_conversations(random, count=25):
    def turns():
        return [(random.choice([0, 1, 4, 50]), random.choice([1, 3, 9])) for _ in range(random.randint(1, 4))]

    return write_conversations("a.jsonl", [[(1, 1)], *(turns() for _ in range(count))])
