"""A plain, slow rebuilding of batches from a plan's files. It shares no code with planfeed."""

import itertools
import json
from pathlib import Path

import numpy as np

X = -100


def planned_steps(folder):
    """Steps of rows of (shard, record, start, end)."""
    boundaries, samples = np.load(f"{folder}/boundaries.npy"), np.load(f"{folder}/samples.npy").tolist()
    rows = [list(map(tuple, samples[a:b])) for a, b in itertools.pairwise(boundaries)]
    firsts = [*np.load(f"{folder}/steps.npy")[:, 0], len(rows)]
    return [rows[a:b] for a, b in itertools.pairwise(firsts)]


def stage_of_step(folder):
    stages = json.loads(Path(folder, "plan.json").read_text())["stages"]
    return [stage for stage in stages for _ in range(stage["steps"])]


def rebuild_row(row, shards, seq_len, pad_id, align=1, left=False):
    """`shards` holds, for each file, its source's number and its records as (tokens, is_target)."""
    segments = []
    for number, (shard, record, start, end) in enumerate(row):
        tokens, is_target = shards[shard][1][record]
        gap = -(end - start) % align
        labels = [tokens[i] if is_target[i] and i > start else X for i in range(start, end)]
        segments.append((tokens[start:end] + [pad_id] * gap, labels + [X] * gap, end - start, number))
    if room := seq_len - sum(len(segment[0]) for segment in segments):
        segments.insert(0 if left else len(segments), ([pad_id] * room, [X] * room, 0, -1))
    labels = [label for segment in segments for label in segment[1]]
    return {
        "input_ids": [token for segment in segments for token in segment[0]],
        "labels": labels,
        "position_ids": [i for segment in segments for i in range(len(segment[0]))],
        "shift_labels": [*labels[1:], X],
        "loss_mask": [float(label != X) for label in [*labels[1:], X]],
        "attention_mask": [int(i < real) for ids, _, real, _ in segments for i in range(len(ids))],
        "sequence_id": [number for ids, _, _, number in segments for _ in ids],
        "source_id": shards[row[0][0]][0] if row else -1,
        "lengths": [len(segment[0]) for segment in segments],
    }


def rebuild_batch(rows, shards, *arguments, **options):
    rebuilt = [rebuild_row(row, shards, *arguments, **options) for row in rows]
    batch = {name: [row[name] for row in rebuilt] for name in rebuilt[0]}
    lengths = [length for row in batch.pop("lengths") for length in row]
    slices_before = [0, *itertools.accumulate(map(len, rows))]
    batch["slice_id"] = [
        [-1 if number < 0 else before + number for number in numbers]
        for before, numbers in zip(slices_before, batch["sequence_id"], strict=False)
    ]
    batch["slice_source"] = [shards[shard][0] for row in rows for shard, *_ in row]
    batch["record_ids"] = [[shard, record] for row in rows for shard, record, *_ in row]
    return batch | {"cu_seqlens": [0, *np.cumsum(lengths).tolist()], "max_seqlen": max(lengths)}


def rebuild_pairs(rows, shards, *arguments, packing, **options):
    """A batch of preference pairs. Unpacked, each sequence has a row, and the chosen ones come first."""
    if packing == "none":
        rows = [row[:1] for row in rows] + [row[1:] for row in rows]
    batch = rebuild_batch(rows, shards, *arguments, **options)
    return batch | {"completion_mask": [[int(label != X) for label in row] for row in batch["labels"]]}
