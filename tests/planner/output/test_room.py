"""A plan that cannot fit on its disk is refused at once, and one that can is never refused."""

import random
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from support import numbered, write_tokens
from support.commands import call
from support.random_runs import plan_leniently, random_run

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

GB = 10**9


@pytest.fixture
def disks(monkeypatch):
    """The free bytes by folder. Any other has a gigabyte."""
    free, usage = {}, shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=free.get(Path(path), GB)))
    return free


def config_of(lengths=(5, 6, 7, 100), **keys):
    source = {"files": write_tokens("a.jsonl", numbered(lengths)), **keys.pop("source", {})}
    return {"sources": {"a": source}, "seq_len": 16, "global_batch_size": 8} | keys


def test_steps_that_were_meant_as_tokens_are_refused_before_ingest(disks):
    config = config_of(stages={"steps": "10B"})
    Path("a.jsonl").write_text("not JSON")
    size = 10 * GB * (32 + 8 * (16 + 24))
    with pytest.raises(PlanfeedError, match=f"{size:,} bytes.* room for {GB:,} in .*write it as `tokens`"):
        build_plan(config, "plan")
    assert not Path("plan").exists()


def test_a_dry_run_warns_before_ingest(disks):
    config = config_of(stages={"steps": "10B"})
    Path("a.jsonl").write_text("not JSON")
    with (
        pytest.warns(UserWarning, match="write it as `tokens`"),
        pytest.raises(PlanfeedError, match="a.jsonl"),
    ):
        build_plan(config, None)


@pytest.mark.parametrize("length", [{"steps": 100}, {"epochs": 100}])
def test_a_dry_run_that_would_not_fit_warns_once_and_goes_on(length):
    config = config_of(stages=length)
    with pytest.warns(UserWarning, match="a real one would be refused.*room for 512 under") as caught:
        dry = build_plan(config | {"limits": {"plan_bytes": "512B"}}, None)
    assert len(caught) == 1
    assert dry.fingerprint == build_plan(config, "plan").fingerprint


def test_a_plan_for_a_url_must_fit_in_the_temporary_folder(disks, bucket):
    disks[Path(tempfile.gettempdir())] = 1000
    with pytest.raises(PlanfeedError, match=f"room for 1,000 in {tempfile.gettempdir()}.*TMPDIR"):
        build_plan(config_of(stages={"steps": 100}, storage=bucket.storage), f"{bucket.url}/plan")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"stages": {"tokens": "10T"}}, "tokens: 10_000_000_000_000"),
        ({"stages": {"epochs": "10B"}}, "epochs: 10_000_000_000"),
        ({"stages": {"epochs": "10B"}, "too_long": "drop"}, "epochs"),
        ({"stages": [{"steps": 1}, {"epochs": "10B"}], "mix": {"a": 1}}, "Stage stage1 has `epochs"),
        ({"source": {"repeat": "1B"}}, "`repeat`"),
        ({"source": {"choose": "10B"}}, "`choose`"),
        ({"stages": {"steps": 10}, "global_batch_size": "2B"}, "20,000,000,000 rows"),
        (
            {
                "stages": {"steps": "1M"},
                "global_batch_size": {"start": 1, "end": "2B", "increment": 1, "every_steps": 1},
            },
            "500,000,500,000 rows",
        ),
        # Its rows alone would fit. The slices in them do not.
        ({"lengths": [2] * 5000, "seq_len": 1024, "stages": {"tokens": "1B"}}, "tokens"),
    ],
)
def test_any_length_that_cannot_fit_is_refused(disks, keys, cause):
    with pytest.raises(PlanfeedError, match=f"would take at least .*{cause}"):
        build_plan(config_of(**keys), "plan")


@pytest.mark.parametrize("length", [{"steps": "10B"}, {"tokens": "10T"}, {"epochs": "10B"}])
def test_a_stage_that_stops_early_is_not_refused(disks, length):
    assert build_plan(config_of(stages=length | {"stop_after": 3}), "plan").steps == 3


def test_an_evaluation_is_not_refused_for_the_length_of_training(disks):
    config = config_of([5] * 50, stages={"steps": "10B"}, holdout={"val": 0.5})
    assert build_plan(config, "plan", holdout="val").steps


def test_the_config_may_say_how_much_room_there_is(disks):
    disks[Path.cwd()] = 0
    assert build_plan(config_of(stages={"steps": 100}, limits={"plan_bytes": "1MB"}), "plan").steps == 100
    with pytest.raises(PlanfeedError, match="room for 512 under limits.plan_bytes"):
        build_plan(config_of(stages={"steps": 100}, limits={"plan_bytes": "512B"}), "plan")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_a_plan_fits_in_its_own_size(seed):
    rng = random.Random(seed)
    data, config = random_run(rng)
    for stage in config["stages"]:
        stage["steps" if "steps" in stage else "epochs"] *= 12
    for name, source in config["sources"].items():
        source["inputs"][0] |= rng.choice([{}, {"repeat": 2.5}, {"choose": 40}])
        path, records = data.files[name][0]
        if len(records) > 1 and seed % 2:
            config["stages"][-1]["exclude"] = [{"file": path, "records": [1]}]
    if seed % 3 == 0:
        config["skip_steps"] = [[1, 2]]
    made = plan_leniently(config)
    size = 24 * made["slices"] + 16 * (made["rows"] + made["skipped_slices"]) + 32 * made["steps"]
    assert size < sum(path.stat().st_size for path in Path("plan").glob("*.npy"))
    assert build_plan(config | {"limits": {"plan_bytes": size}}, "again").fingerprint == made["fingerprint"]


def test_a_bake_that_cannot_fit_is_refused_and_what_it_replaces_counts_as_room(disks):
    build_plan(config_of([1024] * 8, seq_len=1024, stages={"steps": 64}), "plan")
    disks[Path.cwd()] = 1 << 19
    answer = call("bake", "plan", "-o", "baked")
    assert re.search("at least 1.0 MiB, and .*baked has room for 512.0 KiB", answer.err)
    assert not Path("baked").exists()
    disks.clear()
    assert not call("bake", "plan", "-o", "baked").code
    disks[Path.cwd() / "baked"] = 0
    assert not call("bake", "plan", "-o", "baked", "--force").code


def test_a_share_does_not_count_the_parts_of_another_as_room(disks, monkeypatch):
    monkeypatch.setattr("planfeed.tools.baking.parts.PART_BYTES", 1 << 16)
    build_plan(config_of([1024] * 8, seq_len=1024, stages={"steps": 64}), "plan")
    assert not call("bake", "plan", "-o", "baked", "--share", "0/2").code
    disks[Path.cwd() / "baked"] = 1 << 16
    assert not call("bake", "plan", "-o", "baked", "--share", "0/2").code
    assert "has room for 64.0 KiB" in call("bake", "plan", "-o", "baked", "--share", "1/2").err
