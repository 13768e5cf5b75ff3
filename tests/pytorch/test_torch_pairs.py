"""Preference pairs as tensors."""

import pytest
import torch.distributed as dist
from support.preferences import plan_pairs, text_pairs
from support.ranks import described, on_ranks
from torch.utils.data import DataLoader

from planfeed.executor import Loader
from planfeed.executor.torch import TorchLoader
from planfeed.formats import PlanfeedError


def test_transformers_gets_packed_pairs_without_labels_that_it_would_train_on():
    plan_pairs(text_pairs(20))
    batches = list(TorchLoader("plan", trainer="transformers"))
    names = ["input_ids", "shift_labels", "position_ids", "slice_id"]
    for batch, expected in zip(batches, Loader("plan", flatten=True, outputs=names), strict=True):
        assert "labels" not in batch
        assert [batch[name].tolist() for name in names] == [expected[name].tolist() for name in names]


@pytest.mark.parametrize(
    ("packing", "trainer", "message"),
    [
        ("best_fit", "megatron", "would teach the rejected answers"),
        ("best_fit", "torchtitan", "would teach the rejected answers"),
        ("best_fit", "llm_foundry", "would teach the rejected answers"),
        ("none", "transformers", "need no arranging"),
    ],
)
def test_a_trainer_that_cannot_take_pairs_is_refused(packing, trainer, message):
    plan_pairs(text_pairs(4), packing=packing)
    with pytest.raises(PlanfeedError, match=message):
        TorchLoader("plan", trainer=trainer)


def receive_broadcasts():
    store = "nowhere" if dist.get_rank() else None
    return described(TorchLoader("plan", mesh={"dp": 1, "tp": 2}, broadcast=True, store=store))


@pytest.mark.slow
def test_workers_and_broadcasts_give_the_same_unpacked_pairs():
    plan_pairs(text_pairs(20), packing="none", batch_columns=["margin"])
    expected = described(Loader("plan"))
    assert described(DataLoader(TorchLoader("plan"), batch_size=None, num_workers=2)) == expected
    assert on_ranks(2, receive_broadcasts) == [expected, expected]
