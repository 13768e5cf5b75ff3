"""TorchLoader on a plan in a bucket, in processes that share a cache."""

import os
import shutil

import pytest
from support.corpora import plan_corpus
from support.ranks import described, on_ranks
from torch.utils.data import DataLoader

from planfeed.executor import Loader
from planfeed.executor.torch import TorchLoader
from planfeed.formats import PlanfeedError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

TOKENS = r"\.bin$"


@pytest.fixture
def run(bucket):
    """The URL of a plan of which no local copy is left, its batches, and the bytes of its tokens."""
    _, size = plan_corpus(200, global_batch_size=8, micro_batch_size=4)
    url, expected = bucket.upload("run", "run") + "/plan", described(Loader("run/plan"))
    shutil.rmtree("run")
    return url, expected, size


def receive(url, storage):
    options = {"mesh": {"dp": 1, "tp": 2}, "broadcast": True, "storage": storage, "device": "cpu"}
    loader = TorchLoader(url, cache=f"cache-{os.environ['RANK']}", **options)
    batches = described(loader)
    with pytest.raises(PlanfeedError) as caught:
        next(iter(TorchLoader(url, data=f"{url}/nowhere", store=f"{url}/nowhere", **options)))
    return batches, loader.state_dict(), str(caught.value)


def test_only_the_rank_that_broadcasts_fetches_tokens(bucket, run):
    url, expected, size = run
    end = Loader(url, storage=bucket.storage).state_dict(after=len(expected))
    for batches, state, refusal in on_ranks(2, receive, url, bucket.storage):
        assert (batches, state) == (expected, end)
        assert "nowhere" in refusal
    assert bucket.sent(TOKENS) == size


def test_spawned_workers_fetch_each_block_once_between_them(bucket, run):
    url, expected, size = run
    loader = TorchLoader(url, storage=bucket.storage, cache="cache")
    assert described([loader.nth(0)]) == expected[:1]  # So the parent has a connection and the cache open.
    loader.seek(batch=3)
    batches = list(DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context="spawn"))
    assert described(batches) == expected[3:]
    assert bucket.sent(TOKENS) == size
