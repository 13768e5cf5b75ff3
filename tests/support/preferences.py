"""Preference pairs of text under the tokenizer `bytes`, whose tokens a test can work out for itself."""

from random import Random

from support import plan, write_jsonl

EOS = 256


def text_pairs(count, seed=0, longest=12):
    """The two answers differ from their first letter on. `margin` tells each pair's number."""
    draw = Random(seed)

    def text(letters):
        return "".join(draw.choices(letters, k=draw.randint(1, longest)))

    return [
        {"prompt": text("pqr"), "chosen": text("abc"), "rejected": text("xyz"), "margin": number / 4}
        for number in range(count)
    ]


def as_record(pair):
    """A pair's two sequences end to end, as (tokens, is_target)."""
    prompt = list(pair["prompt"].encode())
    tokens, is_target = [], []
    for side in "chosen", "rejected":
        answer = [*pair[side].encode(), EOS]
        tokens += prompt + answer
        is_target += [False] * len(prompt) + [True] * len(answer)
    return tokens, is_target


def plan_pairs(*files, output="plan", **config):
    """Plan a source for each list of pairs. Returns plan.json, and the shards as the oracle takes them."""
    sources = {f"s{n}": write_jsonl(f"data/{n}.jsonl", pairs) for n, pairs in enumerate(files)}
    defaults = {"tokenizer": "bytes", "seq_len": 96, "global_batch_size": 4, "drop_last": False}
    manifest = plan(output, sources=sources, layout="preference", **defaults | config)
    return manifest, [(n, list(map(as_record, pairs))) for n, pairs in enumerate(files)]
