"""Corpora that tests share, and ways to watch the cache that a large one fills."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from planfeed.executor import Loader
from support import as_lists, chats, numbered, plan, write_jsonl, write_megatron, write_megatron_index
from support.data_files import save


def write_web_and_pile(good_files):
    """The tokenizer `tok`; text in `data/web`, whose last file has a bad line; and the pair `data/pile`."""
    chats.write_tokenizer("qwen", "tok")
    for number in range(good_files):
        write_jsonl(f"data/web/{number}.jsonl", [{"text": f"the {number} fox " * n} for n in range(30)])
    save(f"data/web/{good_files}.jsonl", '{"text": "good"}\n{"text": \n')
    write_megatron("data/pile", [[record] for record in numbered(range(1, 40))])


def write_corpus(stem, records, mean=500, seed=0):
    """A Megatron pair of random uint16 tokens."""
    random = np.random.default_rng(seed)
    lengths = random.integers(mean // 5, 2 * mean - mean // 5, records)
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    random.integers(1, 50_000, lengths.sum(), "<u2").tofile(f"{stem}.bin")
    return write_megatron_index(stem, lengths, np.ones(records, int))


def plan_corpus(records, files=2, mean=500, **config):
    """All under `run/`, so that it can be moved as a whole. Returns plan.json, and the bytes of tokens."""
    paths = [write_corpus(f"run/data/{number}", records // files, mean, number) for number in range(files)]
    shape = {"seq_len": 1024, "global_batch_size": 16, "store": "run/store"}
    manifest = plan("run/plan", sources={"web": paths}, **shape | config)
    return manifest, sum(path.stat().st_size for path in Path("run/data").glob("*.bin"))


def described(batch):
    return as_lists(batch), batch.step, batch.micro_step, batch.ends_step, batch.loss_tokens, batch.stage


def assert_same_batches(loader, folder="run/plan", **options):
    count = 0
    for ours, theirs in zip(loader, Loader(folder, **options), strict=True):
        assert ours.keys() == theirs.keys()
        assert all(np.array_equal(ours[name], theirs[name]) for name in ours), (ours.step, ours.micro_step)
        assert (ours.step, ours.loss_tokens) == (theirs.step, theirs.loss_tokens)
        count += 1
    assert count


def disk_usage(folder):
    """As `du` counts it, of a folder that may be changing."""
    total = 0
    for root, folders, files in os.walk(folder):
        for name in folders + files:
            with suppress(FileNotFoundError):
                status = os.stat(f"{root}/{name}")
                total += max(status.st_size, 512 * status.st_blocks)
    return total
