"""TorchLoader in one process: tensors, devices, and DataLoader workers."""

import copy
import json
import pickle
import warnings
from itertools import islice
from pathlib import Path

import pytest
import torch
from support import numbered, plan_records
from support.commands import call
from support.ranks import described, worker_error
from torch.utils.data import DataLoader, IterableDataset

from planfeed.executor import Batch, Loader
from planfeed.executor.torch import TorchLoader
from planfeed.formats import PlanfeedError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

EVERY_KIND = ["input_ids", "labels", "loss_mask", "cu_seqlens", "max_seqlen", "source_id"]


@pytest.fixture(autouse=True)
def ten_steps_of_two_batches(in_own_folder):
    records = numbered([3, 5, 8, 2, 6, 7] * 20)
    plan_records(records, seq_len=8, global_batch_size=4, micro_batch_size=2, stages=[{"steps": 10}])


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_batches_are_those_of_the_numpy_loader(device, dtype):
    arrays = list(Loader("plan", outputs=EVERY_KIND, dtype=dtype))
    loader = TorchLoader("plan", outputs=EVERY_KIND, dtype=dtype, device=device)
    for batches in (
        list(loader),
        [loader.nth(n) for n in range(20)],
        [loader.batch(n // 2, n % 2) for n in range(20)],
    ):
        assert described(batches) == described(arrays)
        for name in EVERY_KIND:
            assert batches[0][name].numpy().dtype == arrays[0][name].dtype


def test_tensors_use_the_memory_that_the_kernel_wrote():
    # The kernel writes these side by side in one block. Copies would be padded apart.
    ids, labels, positions = TorchLoader("plan", micro_batch_size=1, dtype="int32").nth(0).values()
    assert labels.data_ptr() - ids.data_ptr() == positions.data_ptr() - labels.data_ptr() == 8 * 4


def test_scalars_stay_on_the_host():
    outputs = ["input_ids", "cu_seqlens", "max_seqlen", "max_length_q"]
    batch = next(iter(TorchLoader("plan", device="meta", flatten=True, outputs=outputs)))
    assert [batch[name].device.type for name in outputs[:3]] == ["meta", "meta", "cpu"]
    assert batch["max_length_q"] == batch["max_seqlen"].item()
    assert type(batch["max_length_q"]) is int


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_arrive_whole_on_a_busy_gpu():
    work, seen = torch.rand(4096, 4096, device="cuda"), []
    for batch in TorchLoader("plan", device="cuda"):
        work @ work
        seen.append(batch["input_ids"] + 0)
    assert [ids.tolist() for ids in seen] == [batch["input_ids"].tolist() for batch in Loader("plan")]


def test_memory_is_pinned_if_there_is_a_device_to_pin_for():
    batch = TorchLoader("plan", pin_memory=True).nth(3)
    assert batch["input_ids"].is_pinned() == torch.accelerator.is_available()
    assert described([batch]) == described([Loader("plan").nth(3)])


@pytest.mark.parametrize("device", ["gpu", "cuda:99", 2.5])
def test_a_device_that_is_not_there_is_refused_at_once(device):
    with pytest.raises(PlanfeedError, match=f"device={device!r} cannot be used"):
        TorchLoader("plan", device=device)


def test_a_batch_on_its_way_to_the_device_does_not_count_as_handed_over():
    loader = TorchLoader("plan", device="cpu")
    for count, _ in enumerate(loader, 1):
        assert loader.state_dict() == Loader("plan").state_dict(after=count)


def test_a_seek_inside_a_loop_drops_the_batch_on_its_way():
    loader, seen = TorchLoader("plan", device="cpu"), []
    for batch in loader:
        seen.append(batch)
        if len(seen) == 3:
            loader.seek(8)
    assert described(seen) == described(Loader("plan").nth(n) for n in [0, 1, 2, 16, 17, 18, 19])


@pytest.mark.parametrize("row", [3, 39])
def test_damage_is_reported_when_its_batch_is_due_and_no_sooner(row):
    expected = described(Loader("plan"))[: row // 2]
    damaged = bytearray(Path("plan/checksums.npy").read_bytes())
    damaged[8 * (row - 40)] ^= 1
    Path("plan/checksums.npy").write_bytes(damaged)
    batches = iter(TorchLoader("plan", device="cpu"))
    assert described(islice(batches, row // 2)) == expected
    with pytest.raises(PlanfeedError, match=f"row {row} "):
        next(batches)


def test_gradient_accumulation_does_not_change_the_loss():
    plan_records([[9, 4], [9, 0, 0, 0]], seq_len=4, global_batch_size=2, micro_batch_size=1, packing="none")
    # Each target's loss is its id.
    assert sum(batch["labels"].clamp(min=0).sum() * batch.loss_scale for batch in TorchLoader("plan")) == 1.0


@pytest.mark.parametrize("start", [0, 7, 19, 20])
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_any_number_of_workers_give_one_sequence(workers, start):
    loader = TorchLoader("plan")
    loader.seek(batch=start)
    batches = list(DataLoader(loader, batch_size=None, num_workers=workers))
    assert described(batches) == described(Loader("plan"))[start:]
    assert all(isinstance(batch, Batch) and torch.is_tensor(batch["labels"]) for batch in batches)


def test_workers_that_are_not_forked_do_the_same():
    loader = TorchLoader("plan")
    loader.seek(7)
    workers = DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context="forkserver")
    assert described(workers) == described(Loader("plan"))[14:]
    with pytest.raises(PlanfeedError, match="after=batch"):
        loader.state_dict()


@pytest.mark.parametrize(("before", "after"), [(3, 0), (0, 3), (3, 2)])
def test_a_state_loads_with_any_number_of_workers(before, after):
    loader, resumed = TorchLoader("plan"), TorchLoader("plan")
    seen = list(islice(DataLoader(loader, batch_size=None, num_workers=before), 7))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict(after=seen[-1]))))
    seen += DataLoader(resumed, batch_size=None, num_workers=after)
    assert described(seen) == described(Loader("plan"))


@pytest.mark.parametrize("copied", [lambda loader: loader, copy.deepcopy])
def test_a_loader_whose_workers_have_run_does_not_claim_to_be_at_its_start(copied):
    loader = copied(TorchLoader("plan"))
    next(iter(DataLoader(loader, batch_size=None, num_workers=1)))
    with pytest.raises(PlanfeedError, match=r"state_dict\(after=batch\)"):
        loader.state_dict()
    loader.seek(3)
    assert loader.state_dict()["step"] == 3


def test_persistent_workers_loop_again_but_do_not_miss_a_seek_in_silence():
    loader = TorchLoader("plan")
    loader.seek(batch=5)
    workers = DataLoader(loader, batch_size=None, num_workers=2, persistent_workers=True)
    assert described(workers) == described(Loader("plan"))[5:]
    assert described(workers) == described(Loader("plan"))
    loader.seek(8)
    assert "make a new DataLoader" in worker_error(workers)


def test_persistent_workers_never_begin_a_loop_at_different_points():
    loader, expected = TorchLoader("plan"), described(Loader("plan"))
    loader.seek(batch=5)
    workers = DataLoader(loader, batch_size=None, num_workers=2, persistent_workers=True)
    for count in 1, 12:  # They read four ahead, so after 12 of 15 just one has found the end.
        assert described(islice(workers, count)) == expected[5 : 5 + count]
    assert "make a new DataLoader" in worker_error(workers)


@pytest.mark.parametrize("option", [{"device": "cpu"}, {"pin_memory": True}, {"broadcast": True}])
def test_what_needs_the_main_process_is_refused_in_a_worker(option):
    workers = DataLoader(TorchLoader("plan", **option), batch_size=None, num_workers=1)
    assert "Loop over the TorchLoader itself" in worker_error(workers)


class Wrapping(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        with warnings.catch_warnings(record=True, action="always") as caught:
            next(iter(self.loader))
        yield ["the same batches in each" in str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("kind", "workers", "warned"), [(Loader, 2, [True]), (Loader, 1, []), (TorchLoader, 2, [])]
)
def test_workers_that_would_each_give_the_same_batches_are_warned(kind, workers, warned):
    batches = DataLoader(Wrapping(kind("plan")), batch_size=None, num_workers=workers)
    assert list(batches) == [warned] * workers


def test_a_copy_has_a_position_of_its_own():
    loader = TorchLoader("plan", trainer="megatron", device="cpu")
    loader.seek(4)
    other = pickle.loads(pickle.dumps(loader))
    assert described(other) == described(loader)
    other.seek(9)
    assert next(iter(loader)).step == 0


def test_workers_refuse_to_trace():
    plan_records([[1, 2]], "traced", seq_len=2, global_batch_size=1)
    with pytest.raises(PlanfeedError, match="does not know what was trained on"):
        list(DataLoader(TorchLoader("traced", trace="trace"), batch_size=None, num_workers=1))
    assert len(list(TorchLoader("traced", trace="trace", trainer="megatron"))) == 1
    assert call("verify", "traced", "--trace", "trace").code == 0


def test_a_seek_is_not_lost_on_running_workers():
    plan_records([[1, 2]] * 200, "long", seq_len=2, global_batch_size=1)
    loader = TorchLoader("long")
    batches = iter(DataLoader(loader, batch_size=None, num_workers=2))
    next(batches)
    loader.seek(100)
    with pytest.raises(PlanfeedError, match="moved after the workers took their copies"):
        list(batches)


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_each_worker_fetches_only_its_own_batches_from_a_bucket(bucket, context):
    assert not call("bake", "plan", "-o", "baked").code
    loader = TorchLoader(bucket.upload("baked", "baked"), storage=bucket.storage)
    workers = DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context=context)
    assert described(workers) == described(Loader("plan"))
    assert bucket.sent(r"\.bin$") == Path("baked/tokens/000000.bin").stat().st_size


def test_a_data_loader_that_stacks_batches_is_warned():
    with pytest.warns(UserWarning, match="Pass batch_size=None"):
        stacked = next(iter(DataLoader(TorchLoader("plan"), batch_size=2)))
    assert stacked["input_ids"].tolist() == [Loader("plan").nth(n)["input_ids"].tolist() for n in range(2)]
