"""Audits of plans, stores and data in a bucket, and baking from one and into one."""

import json
import re
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import as_lists, plan, plan_records, write_jsonl, write_megatron_index
from support.audits import LAYOUTS, RECORDS, SHAPE, answers, chat, data_files, files_under, widths
from support.buckets import SECRET
from support.commands import ask, call
from support.random_runs import plan_leniently, random_run

from planfeed.executor import Loader
from planfeed.tools.baking import parts as bake_parts
from planfeed.tools.baking import source as bake_source


@pytest.fixture
def login(bucket):
    return [f"--storage={key}={value}" for key, value in (bucket.storage | {"retries": 2}).items()]


def move_into(bucket):
    """Move all that is in the working folder. Returns the plan's URL."""
    bucket.upload(".", "run")
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return f"{bucket.url}/run/plan"


def objects_under(bucket, prefix):
    return {key.removeprefix(prefix): bucket.get(key) for key in bucket.keys(prefix)}


def but_for_places(files):
    manifest = json.loads(files["plan.json"])
    return files | {"plan.json": {key: manifest[key] for key in manifest.keys() - {"data", "checksum"}}}


def plan_megabytes(files=2, **config):
    """Plan files of 2 MB each. Returns their size."""
    rng = np.random.default_rng(0)
    for number in range(files):
        lengths = rng.integers(1, 2000, 1000)
        rng.integers(0, 50_000, lengths.sum(), "<u2").tofile(f"{number}.bin")
        write_megatron_index(number, lengths, [1] * len(lengths))
    plan(sources={"web": "*.idx"}, **{"seq_len": 4096, "global_batch_size": 32, **config})
    return sum(path.stat().st_size for path in Path().glob("*.bin"))


@pytest.mark.parametrize("make", LAYOUTS)
def test_audits_answer_as_they_do_on_a_disk(make, bucket, login):
    make()
    names = data_files()
    expected = answers("plan", names)
    assert answers(move_into(bucket), names, *login) == expected
    assert {each.method for each in bucket.log} <= {"GET", "HEAD"}


def test_searches_traces_and_a_baked_plan_answer_alike_through_faults(bucket, login):
    chat()
    names, search = data_files(), ["--text", "assistant"]
    list(Loader("plan", trace="trace"))
    trace = files_under("trace")
    expected = answers("plan", names), ask("locate", "plan", *search)["places"]
    assert expected[1]
    url, baked = move_into(bucket), f"{bucket.url}/baked"
    Path("trace").mkdir()
    for name, content in trace.items():
        Path("trace", name).write_bytes(content)

    bucket.fail_now_and_then(["corrupt", "cut", "503"], ".", chance=0.04)
    login += ["--storage=retries=8"]
    assert call("bake", url, "-o", baked, *login).code == 0
    for each in (url, baked):
        assert (answers(each, names, *login), ask("locate", each, *search, *login)["places"]) == expected
        assert ask("verify", each, "--trace", "trace", *login)["ok"]
    assert ask("diff", url, baked, *login)["same"]
    assert set(bucket.faults()) == {"corrupt", "cut", "503"}


def test_stored_columns_are_read_from_a_bucket_and_written_to_one(bucket, login):
    records = [{"tokens": each, "id": f"doc {n}"} for n, each in enumerate(RECORDS)]
    files = [write_jsonl(f"data/{n}.jsonl", records[n::3]) for n in range(3)]
    plan(sources={"web": {"files": files, "columns": ["id"]}}, **SHAPE)
    names = data_files()
    where = ["--where", "id.endswith('2')"]
    expected = answers("plan", names), ask("locate", "plan", *where)
    url = move_into(bucket)
    assert (answers(url, names, *login), ask("locate", url, *where, *login)) == expected
    assert call("locate", url, *where, "-o", f"{bucket.url}/hits.parquet", *login).code == 0
    Path("hits.parquet").write_bytes(bucket.get("hits.parquet"))
    assert sorted(pq.read_table("hits.parquet")["id"].to_pylist()) == ["doc 12", "doc 2", "doc 22"]


def test_a_local_plan_is_told_where_its_store_and_data_went(bucket, login):
    widths()
    names = data_files()
    expected = answers("plan", names), ask("locate", "plan", "--file", "data/i4.idx")["places"]
    moved = ["--store", bucket.upload(".planfeed", "store"), "--data", bucket.upload("data", "data"), *login]
    shutil.rmtree(".planfeed")
    shutil.rmtree("data")
    found = ask("locate", "plan", "--file", f"{bucket.url}/data/i4.idx", *moved)["places"]
    assert (answers("plan", names, *moved), found) == expected


def test_info_show_and_diff_read_a_sliver_of_a_plan(bucket, login):
    plan_records(RECORDS, **SHAPE, stages=[{"steps": 20_000}])
    plan("longer", sources={"data": "data.jsonl"}, **SHAPE, stages=[{"steps": 20_001}])
    commands = [["info", "plan"], ["show", "plan", "--step", 12_345], ["diff", "plan", "longer"]]
    expected = [call(*each, "--json") for each in commands]
    smallest = Path("plan/steps.npy").stat().st_size
    move_into(bucket)
    for command, answer in zip(commands, expected, strict=True):
        urls = [f"{bucket.url}/run/{each}" if each in ("plan", "longer") else each for each in command]
        assert call(*urls, "--json", *login) == answer
    assert bucket.sent() < smallest / 10


def test_keep_guards_a_baked_plan_in_a_bucket_and_planning_onto_it_is_refused(bucket, login):
    plan_records(RECORDS, **SHAPE)
    assert call("bake", "plan", "-o", url := f"{bucket.url}/baked", *login).code == 0
    before = objects_under(bucket, "baked/")
    write_jsonl("run.json", [{"sources": {"data": "data.jsonl"}, "storage": bucket.storage, **SHAPE}])
    assert call("plan", "run.json", "--dry-run", "--keep", f"{url}:3").code == 0
    assert (
        "seed was 0, and is 1" in call("plan", "run.json", "--dry-run", "--keep", f"{url}:3", "--seed", 1).err
    )
    assert call("plan", "run.json", "-o", url, "--force").code == 2
    assert ask("info", url, "--storage", "run.json")["baked"]
    assert objects_under(bucket, "baked/") == before
    assert not any(SECRET.encode() in content for content in before.values())


def test_reports_and_exports_go_to_urls(bucket, login):
    plan_records(RECORDS, **SHAPE | {"drop_last": True})  # XTuner takes no empty rows.
    url = move_into(bucket)
    for _ in range(2):
        assert call("report", url, "-o", f"{bucket.url}/report.html", *login).code == 0
    assert b"Token account" in bucket.get("report.html")
    assert call("export", url, "--to", "parquet", *login).code == 0
    assert pq.read_table("plan.parquet").num_rows == ask("info", url, *login)["slices"]
    export = ["export", url, "--to", "xtuner", *login, "-o"]
    assert [call(*export, place).code for place in [f"{bucket.url}/packs"] * 2 + [f"{url}/packs"]] == [
        0,
        2,
        2,
    ]
    assert json.loads(bucket.get("packs/paths.json")) == [f"{bucket.url}/run/data.jsonl"]


def test_verify_tells_damage_from_a_server_that_it_cannot_use(bucket, login):
    plan_records(RECORDS, **SHAPE)
    url = move_into(bucket)
    for fault in ("403", "503"):
        bucket.fail(fault, "payload")
        assert call("verify", url, *login).code == 2
        bucket.heal()
    assert "needs a login" in call("verify", url).err
    (key,) = (key for key in bucket.keys("run/") if key.endswith("pages.npy"))
    bucket.put(key, bucket.get(key)[:-1] + b"?")
    assert key in ask("verify", url, "--deep", *login, code=1)["faults"][0]["message"]
    assert key in call("bake", url, "-o", "baked", *login).err


@pytest.mark.parametrize("seed", range(3))
def test_a_random_plan_bakes_to_the_same_bytes_wherever_it_is_and_goes(seed, bucket, login, monkeypatch):
    monkeypatch.setattr(bake_parts, "PART_BYTES", 4000)
    plan_leniently(random_run(Random(seed))[1])
    assert call("bake", "plan", "-o", "expected").code == 0
    expected = but_for_places(files_under("expected"))
    shutil.rmtree("expected")
    url = move_into(bucket)
    for source, target in [
        (url, f"{bucket.url}/baked"),
        (f"{bucket.url}/baked", "copy"),
        ("copy", "memory://baked"),
    ]:
        assert call("bake", source, "-o", target, "--force", *login).code == 0
    assert call("bake", "memory://baked", "-o", "last").code == 0
    assert but_for_places(objects_under(bucket, "baked/")) == expected
    assert files_under("last") == objects_under(bucket, "baked/")


def test_a_full_shuffle_costs_one_copy_in_long_requests_even_if_the_network_fails(bucket, login, monkeypatch):
    monkeypatch.setattr(bake_parts, "PART_BYTES", 1 << 19)
    data = plan_megabytes(stages=[{"epochs": 2}])
    parts = ask("bake", "plan", "-o", "expected")["parts"]
    expected = but_for_places(files_under("expected"))
    shutil.rmtree("expected")
    command = ["bake", move_into(bucket), "-o", f"{bucket.url}/baked", "--scratch", "scratch", *login]

    bucket.fail("drop", r"^baked/tokens/00000[4-9]", method="PUT")
    assert "after 3 tries" in call(*command).err
    assert "has no plan.json" in call("info", f"{bucket.url}/baked", *login).err
    done = len(bucket.keys("baked/unfinished/tokens/"))
    bucket.heal()
    assert 4 <= done == parts - ask(*command)["parts_written"]

    assert but_for_places(objects_under(bucket, "baked/")) == expected
    assert [each.key for each in bucket.log if each.method == "PUT"][-1] == "baked/plan.json"
    reads = [each.sent for each in bucket.log if each.method == "GET" and re.match(r"run/\d\.bin", each.key)]
    assert (len(reads), list(Path("scratch").iterdir())) == (2, [])
    assert sum(reads) <= data

    bucket.log.clear()
    assert ask(*command)["parts_written"] == bucket.sent(r"\.bin") == 0
    assert {each.method for each in bucket.log} == {"GET", "HEAD"}


def test_a_share_downloads_only_its_own_and_too_small_a_disk_is_refused(bucket, login, monkeypatch):
    monkeypatch.setattr(bake_parts, "PART_BYTES", 1 << 18)
    data = plan_megabytes(shuffle=False, packing="concat")
    command = ["bake", move_into(bucket), "-o", "baked", *login]
    assert call(*command, "--share", "1/4").code == 0
    assert 0.2 * data < bucket.sent(r"\.bin") < 0.35 * data

    monkeypatch.setattr(bake_source, "free_bytes", lambda _: 1 << 20)  # only the scratch disk
    assert re.search(r"needs \d\.\d MiB of local disk, and .* has 1.0 MiB", call(*command).err)


@pytest.mark.parametrize(
    ("mesh", "micro_batch_size"),
    [({"dp": 8}, None), ({"dp_replicate": 2, "dp_shard": 4}, 1), ({"dp": 4, "tp": 2}, 2)],
)
def test_eight_ranks_fetch_a_baked_plan_about_once(mesh, micro_batch_size, bucket, login, monkeypatch):
    monkeypatch.setattr(bake_parts, "PART_BYTES", 1 << 20)
    data = plan_megabytes(mesh={"dp": 2}, global_batch_size=128)
    size = ask("bake", "plan", "-o", url := f"{bucket.url}/baked", *login)["bytes_written"]
    assert 0.75 * data < size <= data
    bucket.log.clear()
    for rank in range(8):  # Those that read the same rows share a node's cache.
        options = {"rank": rank, "mesh": mesh, "micro_batch_size": micro_batch_size}
        remote = Loader(url, storage=bucket.storage, cache="cache" if "tp" in mesh else None, **options)
        assert list(map(as_lists, remote)) == list(map(as_lists, Loader("plan", **options)))
    assert size <= bucket.sent() <= 1.15 * size  # Each rank also reads the others' rows of the plan.
