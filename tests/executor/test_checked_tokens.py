"""Tokens that are not the planned ones are refused: a replaced file by default, one bit on request."""

import os
import pickle
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support import as_lists, plan, write_megatron, write_tokens
from support.audits import LAYOUTS
from support.commands import call
from support.random_runs import plan_leniently, random_run

from planfeed.executor import Loader
from planfeed.executor.read import checked as checking_reader
from planfeed.executor.read import spot_check
from planfeed.formats import PlanfeedError

pytestmark = pytest.mark.filterwarnings("error:.* is read unchecked")

PAGE = 4088
TOKENS = np.arange(1, 20_481, dtype="<u2")  # eleven pages, and twenty steps
SHAPE = {"seq_len": 512, "global_batch_size": 2, "shuffle": False}
CHANGED = "is damaged or has changed: its page at byte"


def batches(**options):
    return list(map(as_lists, Loader("plan", **options)))


def plan_payload(kind="bin", **config):
    """Plan `TOKENS` in order, and return the file that holds them."""
    records = TOKENS.reshape(-1, 512)
    if kind == "megatron":
        source = write_megatron("a", [[record] for record in records])
    elif kind == "store":
        source = write_tokens("a.jsonl", records)
    else:
        np.save("a.npy", TOKENS) if kind == "npy" else TOKENS.tofile("a.bin")
        source = {"files": f"a.{kind}", "dtype": "uint16", "record_length": 512}
    plan(sources={"s": source}, **SHAPE | config)
    return Path("a.npy") if kind == "npy" else next(Path().rglob("*.bin"))


def flip(path, at, bit=0):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1 << bit]), at)


def replace(path):
    """By a new file of its size and header, with other tokens."""
    Path("new").write_bytes(Path(path).read_bytes()[: -TOKENS.nbytes] + TOKENS[::-1].tobytes())
    os.replace("new", path)


@pytest.mark.slow
@pytest.mark.parametrize("io", ["mmap", "read"])
@pytest.mark.parametrize("kind", ["bin", "npy", "megatron", "store"])
def test_a_file_that_was_replaced_gives_no_batch(kind, io):
    replace(path := plan_payload(kind))
    loader = Loader("plan", io=io)
    for attempt in (lambda: next(iter(loader)), lambda: loader.batch(0), lambda: loader.batch(7)):
        with pytest.raises(PlanfeedError, match=f"{path} {CHANGED}"):
            attempt()


@pytest.mark.slow
@pytest.mark.parametrize("page", [0, 3, 5, 10], ids=["first", "wanted", "middle", "last"])
@pytest.mark.parametrize("hashes_in_one_read", [1, 2048])
def test_these_pages_are_checked_when_a_shard_opens(page, hashes_in_one_read, monkeypatch):
    monkeypatch.setattr(spot_check, "_HASHES_IN_ONE_READ", hashes_in_one_read)
    path = plan_payload()
    Loader("plan").batch(6)
    flip(path, page * PAGE + 9)
    with pytest.raises(PlanfeedError, match=f"{CHANGED} {page * PAGE:,} "):
        Loader("plan").batch(6)


@pytest.mark.slow
def test_a_payload_fails_even_beside_its_own_hashes():
    files = [write_tokens(f"{token}.jsonl", [[token] * 512]) for token in (1, 2)]
    plan(sources={"s": {"files": files}}, **SHAPE)
    one, other = (path.parent for path in Path().rglob("payload.bin"))
    shutil.copytree(one, other, dirs_exist_ok=True)
    with pytest.raises(PlanfeedError, match=f"{other.name}/payload.bin {CHANGED}.* plan again"):
        batches()


@pytest.mark.parametrize("change", [replace, lambda path: flip(path, 0)], ids=["renamed", "overwritten"])
@pytest.mark.parametrize("io", ["mmap", "read"])
def test_a_shard_that_was_closed_is_checked_when_it_opens_again(io, change):
    for name in "ab":
        TOKENS.tofile(f"{name}.bin")
    plan(sources={"s": {"files": "*.bin", "dtype": "uint16", "record_length": 512}}, **SHAPE)
    loader = Loader("plan", io=io, max_open_shards=1)
    assert [loader.batch(step)["input_ids"][0, 0] for step in (0, 20, 0, 20)] == [1] * 4
    change("a.bin")
    with pytest.raises(PlanfeedError, match=f"a.bin {CHANGED}"):
        loader.batch(0)


def test_an_open_shard_keeps_its_file_and_a_fork_or_a_copy_checks_for_itself():
    path, loader = plan_payload(), Loader("plan")
    loader.batch(0)
    replace(path)
    assert loader.batch(1)["input_ids"].ravel().tolist() == TOKENS[1024:2048].tolist()

    def is_refused(loader):
        with pytest.raises(PlanfeedError, match=CHANGED):
            loader.batch(1)

    is_refused(pickle.loads(pickle.dumps(loader)))
    if not (child := os.fork()):
        try:
            is_refused(loader)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("command", ["show plan --step 3", "bake plan -o baked"])
def test_commands_that_hand_over_tokens_refuse_a_replaced_file(command):
    replace(plan_payload())
    answer = call(*command.split())
    assert (answer.code, f"a.bin {CHANGED}" in answer.err) == (2, True)


def test_files_that_are_read_in_place_train_without_their_store_and_say_so():
    path, expected = plan_payload(), batches()
    os.rename(".planfeed", "moved")
    with pytest.warns(UserWarning, match="a.bin is read unchecked.* pass store="):
        assert batches() == expected
    with pytest.raises(PlanfeedError, match="pages.npy"):
        batches(check_tokens=True)
    replace(path)
    with pytest.raises(PlanfeedError, match=CHANGED):
        batches(store="moved")


def test_a_local_file_is_checked_against_a_store_in_a_bucket(bucket):
    path = plan_payload(store=f"{bucket.url}/store", storage=bucket.storage)
    assert batches(storage=bucket.storage) == batches(storage=bucket.storage, check_tokens=True)
    flip(path, 3 * PAGE + 9)
    with pytest.raises(PlanfeedError, match=f"a.bin {CHANGED}"):
        batches(storage=bucket.storage, check_tokens=True)
    replace(path)
    with pytest.raises(PlanfeedError, match=f"a.bin {CHANGED}"):
        batches(storage=bucket.storage)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_checking_changes_no_batch(seed):
    plan_leniently(random_run(Random(seed))[1])
    assert batches(check_tokens=True) == batches()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_check_tokens_catches_any_flipped_bit(seed):
    random = Random(seed)
    path = plan_payload(["bin", "npy", "megatron", "store"][seed % 4], shuffle=seed < 4)
    expected, given = batches(), []
    flip(path, path.stat().st_size - 1 - random.randrange(TOKENS.nbytes), random.randrange(8))
    with pytest.raises(PlanfeedError, match=f"{path} {CHANGED}"):
        given.extend(map(as_lists, Loader("plan", check_tokens=True)))
    assert given == expected[: len(given)]


@pytest.mark.parametrize(
    "change", [lambda: flip("a.bin", 3 * PAGE + 9), lambda: os.truncate("a.bin", 3 * PAGE)]
)
def test_check_tokens_catches_a_change_under_a_running_loader(change):
    plan_payload()
    loader = Loader("plan", check_tokens=True)
    loader.batch(6)
    change()
    with pytest.raises(PlanfeedError, match="a.bin is (damaged|shorter)"):
        loader.batch(6)


@pytest.mark.slow
@pytest.mark.parametrize("make", LAYOUTS)
def test_checking_changes_no_batch_of_any_layout(make, monkeypatch):
    monkeypatch.setattr(checking_reader, "_SLICES_AT_ONCE", 2)
    make()
    assert batches(check_tokens=True) == batches()


@pytest.mark.slow
def test_check_tokens_holds_in_the_workers_of_a_torch_loader():
    from torch.utils.data import DataLoader

    from planfeed.executor.torch import TorchLoader

    flip(plan_payload(), 3 * PAGE + 9)
    with pytest.raises(PlanfeedError, match=CHANGED):
        list(DataLoader(TorchLoader("plan", check_tokens=True), batch_size=None, num_workers=1))


@pytest.mark.slow
def test_check_tokens_names_a_file_that_has_no_hashes():
    for name in "ab":
        np.save(name, TOKENS)
    sources = {"a": {"files": "a.npy"}, "b": {"files": "b.npy", "identity": "index"}}
    plan(sources=sources, record_length=512, **SHAPE)
    with pytest.raises(PlanfeedError, match="cannot check b.npy, of source b: .*`identity: index`"):
        Loader("plan", check_tokens=True)
    assert call("bake", "plan", "-o", "baked").code == 0
    assert list(map(as_lists, Loader("baked", check_tokens=True))) == batches()
