"""The examples in docs/trainers.md. Those that need transformers or torchdata are in peers/."""

import itertools
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import block_with, numbered, plan_records, run_python

from planfeed.executor import Loader
from planfeed.executor.torch import TorchLoader

PAGE = "docs/trainers.md"


@pytest.fixture(autouse=True)
def five_steps(in_own_folder):
    plan_records(numbered([8] * 20), seq_len=8, global_batch_size=4, shuffle=False)


def firsts(rows):
    return [row[0] // 8 for row in rows.reshape(-1, 8).tolist()]


def test_the_loop_takes_the_mean_of_each_step():
    weight = torch.ones((), requires_grad=True)
    scope = {"device_mesh": {"dp": 1}, "optimizer": Mock()}
    scope["summed_loss"] = lambda labels, **_: weight * (labels >= 0).sum()
    exec(block_with(PAGE, "device_mesh").replace('"cuda"', '"cpu"'), scope)
    assert weight.grad.item() == pytest.approx(scope["optimizer"].step.call_count) == 5


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_holds_the_position():
    save, load = block_with(PAGE, "dcp.save").splitlines()
    scope = {"dcp": dcp, "model_state": {"w": torch.ones(1)}, "folder": "saved"}
    (saved := TorchLoader("plan")).seek(3)
    exec(save, scope | {"loader": saved})
    exec(load, scope | {"loader": (loaded := TorchLoader("plan"))})
    assert [batch.step for batch in loaded] == [3, 4]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_go_on_from_a_state():
    scope = {"TorchLoader": TorchLoader, "DataLoader": torch.utils.data.DataLoader}
    scope["state"] = Loader("plan").state_dict(after=2)
    exec(block_with(PAGE, "num_workers=3"), scope)
    assert scope["state"] == Loader("plan").state_dict(after=5)


def test_megatrons_provider_gives_a_ranks_rows_from_its_iteration():
    scope = {
        "TorchLoader": TorchLoader,
        "mpu": SimpleNamespace(get_data_parallel_rank=lambda: 1, get_data_parallel_world_size=lambda: 2),
        "get_args": lambda: SimpleNamespace(micro_batch_size=2),
        "get_train_state": lambda: SimpleNamespace(iteration=3),
    }
    plan_records(numbered([8] * 8), "valid", seq_len=8, global_batch_size=4, shuffle=False)
    exec(block_with(PAGE, "datasets_provider"), scope | {"itertools": itertools}, scope)
    batches, valid, _ = scope["datasets_provider"](None)
    assert [firsts(next(valid)["tokens"]) for _ in range(3)] == [[2, 3], [6, 7], [2, 3]]
    assert [firsts(batch["tokens"]) for batch in batches] == [[14, 15], [18, 19]]


def test_torchtitans_loader_gives_a_ranks_rows(monkeypatch):
    class BaseDataLoader:
        @dataclass(kw_only=True, slots=True)
        class Config:
            pass

    theirs = SimpleNamespace(BaseDataLoader=BaseDataLoader, TokenizedTrainingMicrobatch=SimpleNamespace)
    for name in "loader", "types":
        monkeypatch.setitem(sys.modules, f"torchtitan.components.data.{name}", theirs)
    exec(block_with(PAGE, "PlanLoader"), scope := {"TorchLoader": TorchLoader, "dataclass": dataclass})
    kind, sizes = scope["PlanLoader"], {"max_context_length": 8, "num_tokens_per_microbatch": 16}
    loader = kind(kind.Config(plan="plan"), dp_rank=1, dp_world_size=2, **sizes)
    assert (firsts(next(iter(loader)).input), loader.max_num_documents) == ([2, 3], 2)


def test_jax_gets_global_arrays():
    if not find_spec("jax"):  # Not imported here: its threads would make later forks unsafe.
        pytest.skip("jax is absent")
    code = "summed_loss = lambda arrays: (arrays['labels'] >= 0).sum()\n" + block_with(PAGE, "import jax")
    assert run_python(code + "print(float(loss))", {"JAX_PLATFORMS": "cpu"}) == "1.0\n"
