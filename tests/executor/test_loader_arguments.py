"""What a loader makes of arguments and states of the wrong type."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from support import numbered, plan_records

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

ARGUMENTS = inspect.signature(Loader).parameters.keys() - {"trim", "flatten"}  # Any value is true or false.
NEEDS = {
    "data_rank": {"data_parallel_size": 2},
    "data_parallel_size": {"data_rank": 0},
    "context_rank": {"context_split": "contiguous", "context_size": 2},
    "context_size": {"context_split": "contiguous", "context_rank": 0},
}


@pytest.fixture(autouse=True)
def planned(in_own_folder):
    plan_records(numbered([8] * 8), seq_len=8, global_batch_size=2)


def test_none_turns_a_switch_off():
    assert Loader("plan", trim=None, flatten=None).batch(0)["input_ids"].shape == (2, 8)


def test_an_argument_of_the_wrong_type_is_refused_by_name():
    for name in sorted(ARGUMENTS):
        for value in (-1.5, [[1]], b"x", object()):
            with pytest.raises(PlanfeedError, match=name):
                Loader(**{"plan": "plan", **NEEDS.get(name, {}), name: value})


@pytest.mark.parametrize("name", ["cache", "trace", "store", "data"])
def test_true_is_no_folder_and_false_is_none(name):
    with pytest.raises(PlanfeedError, match=f"The folder for {name}= must be given by its path.* True"):
        Loader("plan", **{name: True})
    before = sorted(Path().iterdir())
    assert len(list(Loader("plan", **{name: False}))) == 4
    assert sorted(Path().iterdir()) == before


@pytest.mark.slow
def test_none_is_no_plan():
    from planfeed.executor.torch import TorchLoader

    for make in (lambda: Loader(None), lambda: TorchLoader(None, trainer="megatron")):
        with pytest.raises(PlanfeedError, match="must be given by its path.* not as null"):
            make()


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.array])
def test_a_state_may_hold_numpys_integers(kind):
    loader = Loader("plan", micro_batch_size=1)
    state = loader.state_dict(after=3)
    loader.load_state_dict({key: kind(each) if type(each) is int else each for key, each in state.items()})
    assert json.dumps(loader.state_dict()) == json.dumps(state)
    with pytest.raises(PlanfeedError, match="not a state"):
        loader.load_state_dict(state | {"step": np.float64(1.5)})
