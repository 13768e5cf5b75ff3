"""The requests of a rank that reads a baked plan from a bucket."""

import time
from itertools import islice

import numpy as np
import pytest
from support import as_lists, plan, write_megatron_index
from support.commands import ask

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.tools.baking import parts as bake_parts

STEPS = 192
RANK = {"data_rank": 5, "data_parallel_size": 8}


@pytest.fixture(autouse=True)
def short_records():
    """The other ranks' slices of a step take more bytes of the plan than this rank's tokens do."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 40, 5000)
    rng.integers(0, 50_000, lengths.sum(), "<u2").tofile("web.bin")
    write_megatron_index("web", lengths, [1] * len(lengths))
    plan(sources={"web": "web.idx"}, seq_len=128, global_batch_size=32, stages=[{"steps": STEPS}])


def bake_into(bucket, *options):
    login = [f"--storage={key}={value}" for key, value in bucket.storage.items()]
    ask("bake", "plan", "-o", url := f"{bucket.url}/baked", *login, *options)
    bucket.log.clear()
    return url


# A small cache makes runs of 4 steps, as steps of 256 KiB would.
@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 1, "cache_bytes": 1 << 18}])
def test_one_rank_of_eight_makes_little_more_than_one_request_a_step(bucket, options):
    batches = []
    for batch in Loader(bake_into(bucket), storage=bucket.storage, **RANK, **options):
        batches.append(as_lists(batch))
        time.sleep(0.002)  # A loop that outran its threads would have them read several runs at once anyway.
    assert len(bucket.log) <= 1.3 * STEPS
    local = Loader("plan", **RANK, micro_batch_size=options.get("micro_batch_size"))
    assert batches == list(map(as_lists, local))


@pytest.mark.slow
def test_a_dask_cluster_bakes_into_a_bucket_with_the_command_s_keys(bucket, scheduler):
    url = bake_into(bucket, "--scheduler", scheduler, "--steps", ":20")
    baked = islice(Loader(url, storage=bucket.storage), 20)
    assert list(map(as_lists, baked)) == list(map(as_lists, islice(Loader("plan"), 20)))


def test_nothing_is_asked_for_beyond_the_baked_steps(bucket, monkeypatch):
    monkeypatch.setattr(bake_parts, "PART_BYTES", 1 << 16)
    loader = Loader(bake_into(bucket, "--steps", "50:70"), storage=bucket.storage, **RANK)
    loader.seek(50)
    batches = iter(loader)
    expected = islice(Loader("plan", **RANK), 50, 70)
    assert [as_lists(next(batches)) for _ in range(20)] == list(map(as_lists, expected))
    with pytest.raises(PlanfeedError, match="Step 70 is not baked"):
        next(batches)
    assert {each.status for each in bucket.log} <= {200, 206}
    ends = [int(each.range.split("-")[1]) for each in bucket.log if each.range and "checksums" in each.key]
    assert 69 * 32 * 8 < max(ends) - 128 < 70 * 32 * 8  # after the file's header
