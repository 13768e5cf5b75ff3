"""Pickled loaders: those of the first release load, and today's name no private module."""

import copy
import json
import os
import pickle
import pickletools
import shutil
from pathlib import Path

import pytest
from support import ROOT, as_lists
from support.pickles import NotingLoader, load_released, plan_fields, plan_pairs

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.formats.common.hashing import digest_of

ARGUMENTS = {
    "default": {"plan": "plan"},
    "context": {"plan": "plan", "mesh": {"dp": 3, "cp": 2}, "rank": 3, "context_split": "zigzag"}
    | {"uneven": "pad", "micro_batch_size": 2, "dtype": "int32", "ignore_index": -1, "io": "read"},
    "cached": {"plan": "baked", "cache": "cache", "cache_bytes": "1GB", "trim": True, "padding_side": "left"},
    "traced": {"plan": "plan", "data_rank": 1, "data_parallel_size": 2, "trace": "new-trace"}
    | {"store": "store", "data": "data", "flatten": True, "outputs": ["input_ids", "seq_idx"]},
}


@pytest.fixture(autouse=True)
def released_run(in_own_folder):
    shutil.copytree(ROOT / "tests" / "released" / "1", ".", dirs_exist_ok=True)


def assert_continues(loader, original):
    original.seek(batch=1)
    assert (type(loader), loader.topology) == (type(original), original.topology)
    assert loader.state_dict() == original.state_dict()
    given, expected = ([(as_lists(batch), vars(batch)) for batch in each] for each in (loader, original))
    assert given == expected != []
    assert list(map(repr, loader.nth(0).values())) == list(map(repr, original.nth(0).values()))  # dtypes


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_released_pickle_continues(name):
    assert_continues(load_released(name, FOLDER=Path.cwd()), Loader(**ARGUMENTS[name]))


def test_a_released_pickle_keeps_its_cache_and_its_trace():
    list(load_released("cached", FOLDER=Path.cwd()))
    assert any(path.is_file() for path in Path("cache").rglob("*"))
    count = len(list(load_released("traced", FOLDER=Path.cwd())))
    (trace,) = Path("new-trace").iterdir()
    header, *lines = trace.read_text().splitlines()
    assert (json.loads(header)["flatten"], len(lines)) == (True, count)


@pytest.mark.parametrize(("name", "make"), [("pairs", plan_pairs), ("fields", plan_fields)])
def test_a_released_pickle_of_any_layout_continues(name, make):
    files_digest = digest_of(make()["files"])
    assert_continues(load_released(name, FOLDER=Path.cwd(), DIGEST=files_digest), Loader("new"))
    with pytest.raises(PlanfeedError, match="replaced by another plan"):
        load_released(name, FOLDER=Path.cwd(), DIGEST="0" * 32)


def test_a_released_pickle_reaches_its_bucket(bucket):
    url = bucket.upload("baked", "baked")
    loader = load_released("bucket", URL=url, **bucket.storage)
    assert_continues(loader, Loader("baked"))


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [None, "transformers", "megatron", "torchtitan", "llm_foundry"])
def test_a_released_torch_loader_continues(trainer):
    from planfeed.executor.torch import TorchLoader

    loader = load_released(f"torch-{trainer or 'plain'}", FOLDER=Path.cwd())
    assert set(vars(loader)) == set(vars(TorchLoader("plan")))
    assert_continues(pickle.loads(pickle.dumps(loader)), TorchLoader("plan", trainer=trainer))


def test_a_subclass_keeps_its_attributes():
    released = load_released("subclass", FOLDER=Path.cwd())
    for loader in (
        copy.copy(released),
        copy.deepcopy(released),
        pickle.loads(pickle.dumps(released)),
        released,
    ):
        assert loader.note == "kept"
        assert_continues(loader, NotingLoader("", plan="plan"))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_copy_depends_on_neither_the_working_folder_nor_the_launcher(name, monkeypatch):
    loader, original = Loader(**ARGUMENTS[name]), Loader(**ARGUMENTS[name])
    loader.seek(batch=1)
    pickled = pickle.dumps(loader)
    os.chdir("data")
    with monkeypatch.context() as launcher:
        launcher.setenv("RANK", "1")
        launcher.setenv("WORLD_SIZE", "4")
        other = pickle.loads(pickled)
    assert_continues(other, original)


def test_a_copy_of_a_loader_that_was_alone_refuses_to_loop_among_ranks(monkeypatch):
    pickled = pickle.dumps(Loader("plan"))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(PlanfeedError, match="made before this process was one of 4 ranks"):
        iter(pickle.loads(pickled))


def names_in_pickle(loader):
    operations = pickletools.genops(pickle.dumps(loader, 0))
    return {name for code, name, _ in operations if code.name == "GLOBAL" and name.startswith("planfeed")}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_pickle_names_only_the_loaders_class(name):
    assert names_in_pickle(Loader(**ARGUMENTS[name])) == {"planfeed.executor.loader Loader"}


@pytest.mark.slow
def test_a_torch_pickle_names_only_the_loaders_class():
    from planfeed.executor.torch import TorchLoader

    loader = TorchLoader("plan", trainer="megatron", device="cpu")
    assert names_in_pickle(loader) == {"planfeed.executor.torch.loader TorchLoader"}
