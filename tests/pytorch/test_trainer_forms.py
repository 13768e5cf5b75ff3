"""`trainer=`: batches as each trainer takes them."""

import itertools
import random

import pytest
import torch
from support import X, as_lists, numbered, plan, plan_records, steps_of, write_jsonl

from planfeed.executor.torch import TorchLoader
from planfeed.formats import PlanfeedError

EXPECTED = {
    "transformers": {
        "input_ids": ([[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]], torch.int64),
        "labels": ([[X, 2, 3, X, 5, X, 7, 8, 9, 10, 11]], torch.int64),
        "position_ids": ([[0, 1, 2, 0, 1, 0, 1, 2, 3, 4, 5]], torch.int64),
        "seq_idx": ([[0, 0, 0, 1, 1, 2, 2, 2, 2, 2, 2]], torch.int32),
        "cu_seq_lens_q": ([0, 3, 5, 11], torch.int32),
        "cu_seq_lens_k": ([0, 3, 5, 11], torch.int32),
        "max_length_q": (6, int),
        "max_length_k": (6, int),
        "use_cache": (False, bool),
    },
    "megatron": {
        "tokens": ([[1, 2, 3, 4, 5, 99], [6, 7, 8, 9, 10, 11]], torch.int64),
        "labels": ([[2, 3, 0, 5, 0, 0], [7, 8, 9, 10, 11, 0]], torch.int64),
        "loss_mask": ([[1, 1, 0, 1, 0, 0], [1, 1, 1, 1, 1, 0]], torch.float32),
        "position_ids": ([[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 4, 5]], torch.int64),
        "cu_seqlens": ([[0, 3, 5, 6, 6, 6, 6], [0, 6, 6, 6, 6, 6, 6]], torch.int32),
        "max_seqlen": ([3, 6], torch.int32),
    },
    "torchtitan": {
        "input": ([1, 2, 3, 4, 5, 99, 6, 7, 8, 9, 10, 11], torch.int64),
        "labels": ([2, 3, X, 5, X, X, 7, 8, 9, 10, 11, X], torch.int64),
        "positions": ([0, 1, 2, 0, 1, 0, 0, 1, 2, 3, 4, 5], torch.int64),
        "padding_mask": ([False] * 5 + [True] + [False] * 6, torch.bool),
        "loss_token_counts": (8, torch.int64),
        "routing_token_counts": ([11], torch.int64),
    },
    "llm_foundry": {
        "input_ids": ([[1, 2, 3, 4, 5, 99], [6, 7, 8, 9, 10, 11]], torch.int64),
        "labels": ([[X, 2, 3, X, 5, X], [X, 7, 8, 9, 10, 11]], torch.int64),
        "attention_mask": ([[1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1]], torch.int64),
        "sequence_id": ([[0, 0, 0, 1, 1, -1], [0, 0, 0, 0, 0, 0]], torch.int64),
    },
}


@pytest.mark.parametrize("trainer", EXPECTED)
def test_each_trainer_gets_its_own_names_shapes_and_types(trainer):
    plan_records(numbered([3, 2, 6]), seq_len=6, global_batch_size=2, shuffle=False, pad_id=99)
    assert steps_of() == [[[[1, 2, 3], [4, 5]], [[6, 7, 8, 9, 10, 11]]]]
    [batch] = TorchLoader("plan", trainer=trainer)
    values = as_lists(batch)
    types = {name: getattr(value, "dtype", type(value)) for name, value in batch.items()}
    assert {name: (values[name], types[name]) for name in batch} == EXPECTED[trainer]
    assert (batch.step, batch.ends_step, batch.loss_tokens) == (0, True, 8)


@pytest.mark.parametrize("seq_len", [1, 2, 9])
def test_megatron_gets_the_boundaries_of_every_row_even_of_an_empty_one(seq_len):
    lengths = random.Random(seq_len).choices([1, 1, 1, 2, 3, 7, 20], k=61)
    plan_records(numbered(lengths), seq_len=seq_len, global_batch_size=23, drop_last=False)
    steps = steps_of()
    assert steps[-1].count([])
    for batch, rows in zip(TorchLoader("plan", trainer="megatron"), steps, strict=True):
        for row, edges, longest in zip(rows, batch["cu_seqlens"].tolist(), batch["max_seqlen"], strict=True):
            ends = list(itertools.accumulate(map(len, row), initial=0))
            assert edges == ends + [seq_len] * (seq_len + 1 - len(ends))
            assert longest == max([*map(len, row), seq_len - ends[-1]])


def test_a_target_of_id_0_still_counts_for_megatron():
    plan_records([[5, 0, 6]], seq_len=4, global_batch_size=1)
    assert TorchLoader("plan", trainer="megatron").nth(0)["loss_mask"].tolist() == [[1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainer": "megatorn"}, "Did you mean 'megatron'"),
        ({"trainer": "megatron", "context_split": "zigzag"}, "decides context_split= itself"),
        ({"trainer": "torchtitan", "ignore_index": -1}, "decides ignore_index= itself"),
        ({"trainer": "transformers", "outputs": ["input_ids"]}, "decides outputs= itself"),
    ],
)
def test_what_a_trainer_could_not_take_is_refused(options, message):
    plan_records([[1, 2]], seq_len=4, global_batch_size=1)
    with pytest.raises(PlanfeedError, match=message):
        TorchLoader("plan", **options)


def test_a_plan_of_pairs_comes_as_tensors_and_takes_no_trainer():
    pairs = write_jsonl("pairs.jsonl", [{"turns": [{"input_ids": [5], "labels": [6]}]}])
    source = {"files": pairs, "eos": 9}
    plan(sources={"a": source}, layout="encoder_decoder", seq_len=3, global_batch_size=1)
    assert torch.equal(TorchLoader("plan").nth(0)["labels"], torch.tensor([[6, 9, X]]))
    with pytest.raises(PlanfeedError, match="is a plan of encoder_decoder batches"):
        TorchLoader("plan", trainer="llm_foundry")
