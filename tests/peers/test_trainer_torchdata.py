"""TorchLoader under torchdata's StatefulDataLoader."""

import copy
from itertools import islice

import pytest
from support import block_with, numbered, plan_records
from support.commands import call
from support.ranks import described, worker_error
from torchdata.stateful_dataloader import StatefulDataLoader

from planfeed.executor import Loader
from planfeed.executor.torch import TorchLoader
from planfeed.formats import PlanfeedError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


@pytest.fixture(autouse=True)
def five_steps_of_two_batches(in_own_folder):
    records = numbered([3, 5, 8, 2, 6, 7] * 20)
    plan_records(records, seq_len=8, global_batch_size=4, micro_batch_size=2, stages=[{"steps": 5}])


def stateful(workers, loader=None, **options):
    return StatefulDataLoader(loader or TorchLoader("plan"), batch_size=None, num_workers=workers, **options)


def state_after(count, batches):
    assert len(list(islice(batches, count))) == count
    return copy.deepcopy(batches.state_dict())


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_it_resumes_again_and_again_at_every_batch(workers):
    loader = TorchLoader("plan")
    loader.seek(batch=1)
    state, seen = stateful(workers, loader).state_dict(), []
    for _ in range(9):
        batches = stateful(workers)
        batches.load_state_dict(state)
        seen.append(next(iter(batches)))
        state = copy.deepcopy(batches.state_dict())
    assert described(seen) == described(Loader("plan"))[1:]
    batches = stateful(workers)
    batches.load_state_dict(state)
    assert list(batches) == []


@pytest.mark.parametrize("count", [0, 1, 2, 5, 9, 10])
@pytest.mark.parametrize(("before", "after"), [(3, 0), (0, 3)])
def test_its_state_loads_into_the_loader_for_any_number_of_workers(before, after, count):
    loader = TorchLoader("plan")
    loader.load_state_dict(state_after(count, stateful(before)))
    assert described(stateful(after, loader)) == described(Loader("plan"))[count:]


def test_the_state_of_workers_goes_to_another_mesh_through_the_loader_only():
    state, share = state_after(4, stateful(3)), {"data_rank": 1, "data_parallel_size": 2}
    batches = stateful(3, TorchLoader("plan", **share))
    batches.load_state_dict(state)
    assert "load the state into the TorchLoader" in worker_error(batches)
    loader = TorchLoader("plan", **share)
    loader.load_state_dict(state)
    assert described(stateful(3, loader)) == described(Loader("plan", **share))[2:]


def test_workers_that_all_stopped_between_steps_notice_another_mesh_too():
    state = state_after(4, stateful(3, TorchLoader("plan", micro_batch_size=4)))
    batches = stateful(3)
    batches.load_state_dict(state)
    assert "another data-parallel or micro-batch size" in worker_error(batches)


def test_a_state_from_between_snapshots_is_not_taken_for_the_snapshot():
    state = state_after(5, stateful(2, snapshot_every_n_steps=4))
    with pytest.raises(PlanfeedError, match="snapshot_every_n_steps=1"):
        TorchLoader("plan").load_state_dict(state)
    batches = stateful(2, snapshot_every_n_steps=4)
    batches.load_state_dict(state)
    assert described(batches) == described(Loader("plan"))[5:]


def test_the_docs_example_resumes_with_no_workers():
    batches = stateful(2)
    list(islice(batches, 4))
    scope = {"TorchLoader": TorchLoader, "StatefulDataLoader": StatefulDataLoader}
    scope["state"] = batches.state_dict()
    exec(block_with("docs/trainers.md", "StatefulDataLoader("), scope)
    assert described(scope["batches"]) == described(Loader("plan"))[4:]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_workers_resume_in_the_first_steps_of_a_partial_bake(count):
    assert call("bake", "plan", "-o", "baked", "--steps", "2:").code == 0
    loader = TorchLoader("baked")
    loader.seek(2)
    batches = stateful(3, TorchLoader("baked"))
    batches.load_state_dict(state_after(count, stateful(3, loader)))
    assert described(batches) == described(Loader("plan"))[4 + count :]
