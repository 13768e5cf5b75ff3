"""`extra_outputs=` and `batch_columns` as tensors."""

import pickle

import pytest
import torch
from support import as_lists, plan, write_jsonl
from support.commands import ask
from torch.utils.data import DataLoader

from planfeed.executor import Loader
from planfeed.executor.torch import TorchLoader
from planfeed.formats import PlanfeedError

EXTRA = ["slice_id", "record_ids", "score", "good", "ends_step", "loss_scale"]


@pytest.fixture(autouse=True)
def scored(in_own_folder):
    records = [{"tokens": [n + 1] * size, "score": n / 2, "good": n > 0} for n, size in enumerate([3, 2, 6])]
    shape = {"seq_len": 6, "global_batch_size": 2, "shuffle": False, "batch_columns": ["score", "good"]}
    plan(sources={"a": write_jsonl("a.jsonl", records)}, **shape)


@pytest.mark.parametrize(
    ("trainer", "slice_id"),
    [
        ("transformers", [[0, 0, 0, 1, 1, 2, 2, 2, 2, 2, 2]]),
        ("megatron", [[0, 0, 0, 1, 1, -1], [2] * 6]),
        ("torchtitan", [0, 0, 0, 1, 1, -1, *[2] * 6]),
        ("llm_foundry", [[0, 0, 0, 1, 1, -1], [2] * 6]),
    ],
)
def test_extra_outputs_add_to_those_of_a_trainer(trainer, slice_id):
    (plain,) = TorchLoader("plan", trainer=trainer)
    assert "score" not in plain
    loader = TorchLoader("plan", trainer=trainer, extra_outputs=iter(EXTRA), device="cpu", trace="trace")
    (batch,) = pickle.loads(pickle.dumps(loader))
    extra = [slice_id, [[0, 0], [0, 1], [0, 2]], [0, 0.5, 1], [False, True, True], True, 1 / 8]
    assert as_lists(batch) == as_lists(plain) | dict(zip(EXTRA, extra, strict=True))
    assert (batch["score"].dtype, batch["good"].dtype) == (torch.float32, torch.bool)
    assert ask("verify", "plan", "--trace", "trace")["faults"] == []


def test_an_extra_output_cannot_replace_a_key_of_the_trainers():
    with pytest.raises(PlanfeedError, match="has a `labels` of its own"):
        TorchLoader("plan", trainer="megatron", extra_outputs=["labels"])


@pytest.mark.slow
@pytest.mark.parametrize("data_rank", [0, 2])  # The second has only an empty row.
def test_workers_hand_them_over(data_rank):
    options = {"extra_outputs": EXTRA, "data_rank": data_rank, "data_parallel_size": 3, "uneven": "pad"}
    batches = DataLoader(TorchLoader("plan", **options), batch_size=None, num_workers=1)
    assert list(map(as_lists, batches)) == list(map(as_lists, Loader("plan", **options)))
