"""Imbalance between data ranks. Usage: balance.py [steps] [groups] [transformer]

steps        corpus W, balanced within each step
groups       corpus L with one row a rank, under `balance.group`
transformer  the time of a small transformer on each rank's rows, with and without groups
"""

import sys
import time

import corpora
import numpy as np
from measure import print_table

from planfeed.executor import Loader
from planfeed.planner import build_plan

HIDDEN_SIZE = 4096
PLAN = corpora.FOLDER / "balance-plan"


def steps():
    rows = []
    for micro_batch_size, micro_steps in [(4, 1), (2, 4), (1, 8)]:
        config = corpora.plan_config(
            corpora.corpus_w(),
            mesh={"dp": 8},
            global_batch_size=8 * micro_batch_size * micro_steps,
            micro_batch_size=micro_batch_size,
        )
        row = [micro_steps, micro_batch_size]
        for balance in {"hidden_size": HIDDEN_SIZE}, True:
            found = build_plan(config | {"balance": balance}, None).imbalance
            row += [f"{found.before:.3f}", f"{found.after:.3f}"]
        rows.append(row)
    header = ["batches a step", "rows a batch", "before", "after", "attention alone: before", "after"]
    print_table("Imbalance on corpus W, 8 data ranks", header, rows)


def groups():
    rows = []
    for ranks in 8, 32:
        config = corpora.plan_config(
            corpora.corpus_l(), seq_len=131_072, global_batch_size=ranks, mesh={"dp": ranks}
        )
        imbalances, orders = [], []
        for group in None, ranks:
            balance = {"hidden_size": HIDDEN_SIZE, "group": group}
            imbalances.append(build_plan(config | {"balance": balance}, PLAN, force=True).imbalance.after)
            orders.append(row_names())
        _, before, after = np.intersect1d(*orders, return_indices=True)
        moves = np.abs(after // ranks - before // ranks)
        rows.append([ranks, *(f"{each:.3f}" for each in imbalances), f"{moves.mean():.2f}", moves.max()])
    header = ["data ranks and `group`", "without groups", "with", "steps that a row moves: mean", "most"]
    print_table("Imbalance on corpus L, one row a rank", header, rows)


def row_names():
    """For each row of a plan of one file and one epoch, a number made of its first record and token."""
    firsts = np.load(PLAN / "samples.npy")[np.load(PLAN / "boundaries.npy")[:-1]].astype(np.int64)
    return firsts[:, 1] << 32 | firsts[:, 2]


def transformer(timed_steps=24, ranks=8, hidden_size=64):
    """L's records and rows, 32 times shorter. The ranks take turns on one thread, timed by its CPU time."""

    def lengths(records, rng):
        return np.maximum(corpora.long_lengths(records, rng) // 32, 1)

    corpus = corpora.corpus("L-short", 40_000, make_lengths=lengths)
    config = corpora.plan_config(corpus, global_batch_size=ranks, mesh={"dp": ranks})
    train = trainer(hidden_size)
    timed = {}  # The two plans share most of their rows, and each is timed once.

    def seconds_for(batch):
        row = batch["input_ids"].tobytes()
        if row not in timed:
            timed[row] = train(batch)
        return timed[row]

    rows = []
    for group in None, ranks:
        # The first steps are skipped, since they hold too few rows of the bands that fill slowly.
        keys = {"stages": {"steps": 20 + timed_steps}, "skip_steps": [[0, 20]]}
        keys["balance"] = {"hidden_size": hidden_size, "group": group}
        planned = build_plan(config | keys, PLAN, force=True).imbalance.after
        loaders = [
            Loader(PLAN, data_rank=rank, data_parallel_size=ranks, outputs=["input_ids", "cu_seqlens"])
            for rank in range(ranks)
        ]
        seconds = np.array([list(map(seconds_for, step)) for step in zip(*loaders, strict=True)])
        slowest = 1000 * seconds.max(axis=1).mean()
        mean = 1000 * seconds.mean()
        rows.append([group or "none", f"{slowest:.1f}", f"{mean:.1f}", f"{slowest / mean:.3f}", planned])
    header = ["`group`", "slowest rank, ms a step", "mean rank", "their ratio", "planned imbalance"]
    print_table(f"One layer of hidden size {hidden_size}, on {ranks} ranks with a row of 4,096", header, rows)


def trainer(hidden_size, head_size=32):
    """A function that times one layer's forward and backward pass on a batch, attending within each slice."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    embedding = torch.randn(corpora.EOS + 1, hidden_size)
    project_in = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, 3 * hidden_size))
    project_out = nn.Linear(hidden_size, hidden_size)
    mlp = nn.Sequential(
        nn.LayerNorm(hidden_size),
        nn.Linear(hidden_size, 4 * hidden_size),
        nn.GELU(),
        nn.Linear(4 * hidden_size, hidden_size),
    )

    def attend(projected):
        query, key, value = projected.view(1, len(projected), 3, -1, head_size).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return heads[0].transpose(0, 1).flatten(1)

    def train(batch):
        start = time.thread_time()
        states = embedding[torch.tensor(batch["input_ids"]).flatten()]
        slices = project_in(states).split(np.diff(batch["cu_seqlens"]).tolist())
        states = states + project_out(torch.cat(list(map(attend, slices))))
        (states + mlp(states)).square().mean().backward()
        return time.thread_time() - start

    train({"input_ids": np.zeros(corpora.SEQ_LEN, int), "cu_seqlens": [0, corpora.SEQ_LEN]})  # to warm up
    return train


PARTS = {"steps": steps, "groups": groups, "transformer": transformer}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
