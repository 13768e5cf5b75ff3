"""`planfeed bake --scheduler`: shares as the tasks of an executor."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import numbered, plan_records
from support.audits import files_under
from support.commands import ask, call

from planfeed.formats import PlanfeedError
from planfeed.formats.storage.settings import Storage
from planfeed.tools.baking import output as bake_output
from planfeed.tools.baking import parts as bake_parts
from planfeed.tools.baking.bake import bake
from planfeed.tools.baking.cluster import Cluster
from planfeed.tools.named_plan import NamedPlan

RECORDS = numbered([8] * 80)
BAKE = ["bake", "plan", "-o", "baked"]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(bake_parts, "PART_BYTES", 1000)
    plan_records(RECORDS, seq_len=8, global_batch_size=4)


def bake_on_threads(change=None, **options):
    """Bake in three shares, whose tasks see the files as `change` leaves them."""
    named = NamedPlan("plan", None, None, Storage())
    with ThreadPoolExecutor(1, initializer=change) as executor:
        return bake(named.open(), "baked", cluster=Cluster(executor, 3, named), **options)


@pytest.mark.slow
def test_dask_gives_the_bytes_of_a_local_bake(scheduler):
    local = ask("bake", "plan", "-o", "local")
    assert ask(*BAKE, "--scheduler", scheduler) == local
    assert files_under("baked") == files_under("local")

    steps = ["--steps", "3:17", "--force"]
    local = ask("bake", "plan", "-o", "local", *steps)
    assert ask(*BAKE, *steps, "--scheduler", scheduler, "--shares", 100, "--scratch", "scratch") == local
    assert files_under("baked") == files_under("local")
    assert list(Path("scratch").iterdir()) == []


@pytest.mark.slow
def test_a_cluster_keeps_the_sound_parts_of_a_share_by_hand():
    parts = ask("bake", "plan", "-o", "local")["parts"]
    written = ask(*BAKE, "--share", "0/2")["parts_written"]
    Path("baked/tokens/000001.bin").write_bytes(b"cut")
    assert bake_on_threads().parts_written == parts - written + 1
    assert files_under("baked") == files_under("local")


def damage_the_tokens():
    (payload,) = Path(".planfeed").rglob("payload.bin")
    payload.write_bytes(bytes(payload.stat().st_size))


def plan_another_run():
    shutil.rmtree("plan")
    plan_records(RECORDS, seq_len=8, global_batch_size=4, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: shutil.rmtree("plan"), "cannot open the plan. Put .* in a bucket"),
        (lambda: shutil.rmtree("baked"), "does not see this bake in .*baked"),
        (plan_another_run, "sees another plan"),
        (damage_the_tokens, "payload.bin is damaged or has changed"),
    ],
)
def test_a_worker_that_sees_other_files_leaves_no_plan(change, message):
    with pytest.raises(PlanfeedError, match=message):
        bake_on_threads(change)
    assert not Path("baked/plan.json").exists()
    assert not Path("baked/tokens").exists()


def test_no_plan_is_lost_to_a_bake_that_fails(monkeypatch):
    ask(*BAKE, "--steps", ":4")
    before = files_under("baked")
    with pytest.raises(PlanfeedError, match="is damaged"):
        bake_on_threads(damage_the_tokens, force=True)
    monkeypatch.setattr(bake_output, "can_be_renamed", lambda path: False)  # as a mount point
    with pytest.raises(PlanfeedError, match="would be removed before"):
        bake_on_threads(force=True)
    assert files_under("baked") == before


def test_flags_that_do_not_go_together_are_refused():
    assert "takes no --share" in call(*BAKE, "--scheduler", "tcp://127.0.0.1:1", "--share", "0/2").err
    assert "goes with --scheduler" in call(*BAKE, "--shares", 2).err
