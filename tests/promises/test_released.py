"""What each released format version wrote, which every later release must read. Never edit those files."""

import json
import shutil
from pathlib import Path

import pytest
from support import as_lists
from support.commands import ask, call

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(autouse=True, params=sorted(folder.name for folder in RELEASED.iterdir()))
def fingerprint(request, in_own_folder):
    shutil.copytree(RELEASED / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("plan/plan.json").read_text())["fingerprint"]


def recorded(rank):
    """Each batch of a rank, with the checkpoint that was taken after it."""
    lines = map(json.loads, Path("batches.jsonl").read_text().splitlines())
    return [line for line in lines if line["rank"] == rank]


@pytest.mark.parametrize(("folder", "cache"), [("plan", None), ("plan", "cache"), ("baked", None)])
@pytest.mark.parametrize("rank", [0, 1])
def test_plans_give_their_batches_from_each_checkpoint(folder, cache, rank):
    lines = recorded(rank)
    assert len(lines) >= 6
    for done in range(len(lines) + 1):
        loader = Loader(folder, rank=rank, mesh={"dp": 2}, cache=cache)
        if done:
            loader.load_state_dict(lines[done - 1]["checkpoint"])
        assert [(as_lists(batch), batch.loss_tokens) for batch in loader] == [
            (line["batch"], line["loss_tokens"]) for line in lines[done:]
        ]


@pytest.mark.parametrize("folder", ["plan", "baked"])
def test_plans_shards_and_traces_verify(folder):
    assert ask("verify", folder, "--deep", "--trace", "trace")["ok"]


def test_a_config_gives_the_same_plan_from_the_same_shards(fingerprint):
    shards = sorted(Path("store/shards").glob("*/*"))
    build_plan("run.yaml", "again", expect=fingerprint)
    assert Path("again/samples.npy").read_bytes() == Path("plan/samples.npy").read_bytes()
    for added in set(Path("store/shards").glob("*/*")) - set(shards):  # Only corrected code makes one anew.
        assert json.loads((added / "shard.json").read_text())["recipe"]["versions"]
    shutil.rmtree("store")
    assert build_plan("run.yaml", None).fingerprint == fingerprint


def test_a_lock_or_a_plan_is_enough_to_plan_again(fingerprint):
    shutil.rmtree("data")
    assert build_plan("run.yaml", "locked", locked=True).fingerprint == fingerprint
    assert build_plan("plan", "rebuilt").fingerprint == fingerprint


def test_a_plan_that_is_rebuilt_from_a_baked_one_says_where_its_tokens_are(fingerprint):
    assert build_plan("baked", "rebuilt").fingerprint == fingerprint
    with pytest.raises(PlanfeedError, match="pass store=.* otherwise use the baked plan"):
        list(Loader("rebuilt"))


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("plan/plan.json", "info plan"),
        ("store/shards/*/*/shard.json", "plan run.yaml -o again"),
        ("run.lock", "plan run.yaml --locked -o again"),
        ("trace/*", "verify plan --trace trace"),
    ],
)
def test_a_newer_format_is_refused_by_name(pattern, command):
    path = min(Path().glob(pattern))
    before, version, after = path.read_text().partition('"format_version":')
    path.write_text(before + version + "99" + after[after.index(",") :])
    answer = call(*command.split())
    assert answer.code
    assert all(words in answer.out + answer.err for words in [path.name, "version 99", "Upgrade planfeed"])


def test_a_newer_checkpoint_is_refused_by_name():
    with pytest.raises(PlanfeedError, match="version 99.*Upgrade planfeed"):
        Loader("plan").load_state_dict(recorded(0)[1]["checkpoint"] | {"version": 99})


@pytest.mark.parametrize("fingerprint", ["2"], indirect=True)
def test_a_plan_that_was_baked_in_part_gives_its_steps():
    lines = recorded(0)
    loader = Loader("baked-from-3", rank=0, mesh={"dp": 2})
    loader.load_state_dict(lines[5]["checkpoint"])
    assert list(map(as_lists, loader)) == [line["batch"] for line in lines[6:]]
