"""The store and the plan's folder: reuse, races, moves and crashes."""

import glob
import json
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import xxhash
from support import (
    COMMAND,
    numbered,
    plan,
    plan_records,
    records_of,
    run,
    steps_of,
    write_jsonl,
    write_megatron,
    write_tokens,
)

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

SHAPE = {"seq_len": 8, "global_batch_size": 2}
RECORDS = numbered([3, 5, 11] * 9)


def shards():
    return {path.parent.name: path.stat().st_ino for path in Path(".planfeed").glob("shards/*/*/shard.json")}


def leftovers():
    return list(Path().glob("**/.planfeed-draft*"))


@pytest.mark.slow
def test_any_number_of_workers_gives_the_same_shards_of_one_large_file():
    random = np.random.default_rng(0)
    texts = [random.bytes(random.integers(1, 4000)).hex() for _ in range(1500)]
    config = {
        "sources": {"s": write_jsonl("a.jsonl", [{"text": text} for text in texts])},
        "tokenizer": "bytes",
    }
    for workers in (1, 8):
        build_plan(
            config | {"store": f"store{workers}", "seq_len": 512, "global_batch_size": 4},
            f"plan{workers}",
            workers=workers,
        )
        (payload,) = Path(f"store{workers}").glob("shards/*/*/payload.bin")
        assert np.fromfile(payload, "<u2").tolist() == [
            token for text in texts for token in [*text.encode(), 256]
        ]
    assert Path("plan1/samples.npy").read_bytes() == Path("plan8/samples.npy").read_bytes()
    assert Loader("plan1").fingerprint == Loader("plan8").fingerprint


@pytest.mark.parametrize(("last", "dtype"), [(65_535, "<u2"), (65_536, "<i4")])
def test_a_payload_s_hashes_are_those_of_its_file_though_its_last_token_widens_it(last, dtype):
    records = [*np.random.default_rng(0).integers(0, 50_000, (100, 999)).tolist(), [last]]
    path = write_jsonl("a.jsonl", [{"tokens": record} for record in records])
    build_plan(SHAPE | {"sources": {"s": path}, "limits": {"memory_bytes": 48 << 20}}, "plan", workers=2)
    (folder,) = Path(".planfeed").glob("shards/*/*")
    data = (folder / "payload.bin").read_bytes()
    assert data == np.concatenate(records).astype(dtype).tobytes()
    assert json.loads((folder / "shard.json").read_text())["payload"]["digest"] == xxhash.xxh3_128_hexdigest(
        data
    )
    hashes = [xxhash.xxh3_64_intdigest(data[at : at + 4088]) for at in range(0, len(data), 4088)]
    assert len(set(np.load(folder / "pages.npy").view("u8") ^ np.array(hashes, "u8"))) == 1  # the shard's key
    assert {path.name for path in folder.iterdir()} == {
        "offsets.npy",
        "pages.npy",
        "payload.bin",
        "shard.json",
    }


def test_finished_work_is_found_by_size_and_time_unless_rehashing():
    config = {"sources": {"s": write_tokens("a.jsonl", [[1] * 16])}, **SHAPE}
    first, status = build_plan(config, None).fingerprint, os.stat("a.jsonl")
    write_tokens("a.jsonl", [[2] * 16])
    os.utime("a.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert build_plan(config, None).fingerprint == first
    second = build_plan(config, None, rehash=True).fingerprint
    assert build_plan(config, None).fingerprint == second != first
    write_tokens("a.jsonl", [[1] * 16])
    os.utime("a.jsonl", ns=(0, status.st_mtime_ns + 1))
    assert build_plan(config, None).fingerprint == first


def test_a_shard_is_found_by_content_wherever_the_file_is():
    first, made = plan_records(RECORDS, **SHAPE), shards()
    shutil.move("data.jsonl", "moved.jsonl")
    second = plan("other", sources={"data": "moved.jsonl"}, on_error="skip", too_long="split", **SHAPE)
    assert (second["fingerprint"], shards()) == (first["fingerprint"], made)


def test_files_that_were_done_before_a_failure_are_not_done_again():
    config = {
        "sources": {
            "s": {"files": [write_tokens("a.jsonl", RECORDS), write_jsonl("b.jsonl", [{"tokens": 1}])]}
        }
    }
    with pytest.raises(PlanfeedError, match="b.jsonl, line 1"):
        build_plan(config | SHAPE, "plan", workers=1)
    (done,) = shards().items()
    build_plan(config | SHAPE | {"on_error": "skip"}, "plan")
    assert done in shards().items()
    with pytest.raises(PlanfeedError, match="b.jsonl, line 1"):  # Although its shard is there now.
        build_plan(config | SHAPE, "plan")


@pytest.mark.slow
@pytest.mark.parametrize("files", ["data", "data/*", "data/**", "data/*/*.jsonl", "data/**/*.jsonl"])
def test_a_plan_may_lie_in_the_folder_of_its_data(files):
    """Its shards.jsonl has a column named `content`, so it would pass for text."""
    write_jsonl("data/web/a.jsonl", [{"text": "some words"}] * 9)
    for _ in range(2):
        assert plan("data/plan", sources={"s": files}, tokenizer="bytes", **SHAPE)["shards"] == 1


def test_a_glob_passes_over_the_shards_of_a_store_among_the_data():
    Path("data").mkdir()
    np.save("data/a.npy", np.arange(99, dtype="<u2"))
    for _ in range(2):
        assert plan(sources={"s": "data/**/*.npy"}, store="data/store", **SHAPE)["shards"] == 1


def test_a_folder_is_no_plan_for_having_a_file_named_plan_json():
    for name in "a/1.jsonl", "b/2.jsonl", "b/plan.json":
        write_tokens(f"data/{name}", RECORDS)
    assert plan(sources={"s": "data"}, **SHAPE)["shards"] == 3


def test_a_mask_that_the_input_does_not_use_is_pointed_out():
    path = write_jsonl("a.jsonl", [{"input_ids": [5] * 16, "labels": [5] * 16}])
    for keys, notes in [({"tokens": "input_ids"}, {"files_whose_column_labels_is_ignored": 1}), ({}, {})]:
        manifest = plan(sources={"s": {"files": path, **keys}}, too_long="split", **SHAPE)
        assert manifest["sources"]["s"]["notes"] == notes


def test_a_megatron_file_is_not_copied():
    plan(sources={"s": write_megatron("pile", [[record] for record in RECORDS])}, **SHAPE)
    assert sorted(path.name for path in Path(".planfeed").glob("shards/*/*/*")) == [
        "offsets.npy",
        "pages.npy",
        "shard.json",
    ]


def test_planning_onto_a_plan_needs_force_unless_it_is_equal():
    config = {"sources": {"s": write_tokens("a.jsonl", RECORDS)}, **SHAPE}
    build_plan(config, "plan")
    before, running, inode = steps_of(), Loader("plan"), os.stat("plan/samples.npy").st_ino
    build_plan(config, "plan")
    assert os.stat("plan/samples.npy").st_ino == inode
    for change in ({"seed": 1}, {"micro_batch_size": 1}):
        with pytest.raises(PlanfeedError, match="holds a different plan.*--force"):
            build_plan(config | change, "plan")
    assert steps_of() == before
    build_plan(config | {"seed": 1}, "plan", force=True)
    assert steps_of() != before
    assert running.batch(0)["input_ids"][0, :3].tolist() == before[0][0][0][:3]
    assert not leftovers()


@pytest.mark.parametrize("names", [[], [".DS_Store"]])
def test_an_empty_folder_takes_a_plan(names):
    Path("plan").mkdir()
    for name in names:
        Path("plan", name).touch()
    manifest = build_plan({"sources": {"s": write_tokens("a.jsonl", RECORDS)}, **SHAPE}, "plan")
    assert Loader("plan").fingerprint == manifest.fingerprint


def test_planning_again_mends_a_damaged_plan():
    config = {"sources": {"s": write_tokens("a.jsonl", RECORDS)}, **SHAPE}
    build_plan(config, "plan")
    before = steps_of()
    os.remove("plan/samples.npy")
    build_plan(config, "plan")
    assert steps_of() == before


@pytest.mark.parametrize("precious", ["out", "out/notes.txt", "out/plan.json", "plan/notes.txt"])
def test_nothing_but_a_plan_is_ever_replaced(precious):
    plan_records(RECORDS, **SHAPE)
    Path(precious).parent.mkdir(exist_ok=True)
    Path(precious).write_text("{}")
    with pytest.raises(PlanfeedError, match="Choose another place"):
        plan_records(RECORDS, Path(precious).parts[0], seed=1, **SHAPE)
    assert Path(precious).read_text() == "{}"


def test_a_plan_moves_with_its_store_and_data_or_alone_or_is_told():
    sources = {"a": write_tokens("run/a.jsonl", RECORDS), "b": write_megatron("run/b", [[[9] * 99]])}
    plan("run/plan", sources=sources, store="run/store", **SHAPE)
    expected = steps_of("run/plan")
    shutil.copytree("run/plan", "far/away/plan")
    assert steps_of("far/away/plan") == expected
    shutil.move("run", "moved")
    assert steps_of("moved/plan") == expected
    with pytest.raises(PlanfeedError, match="b.bin is missing. If the data has moved, pass data="):
        steps_of("far/away/plan", store="moved/store")
    with pytest.raises(PlanfeedError, match="a.jsonl, is missing. If the store has moved, pass store="):
        steps_of("far/away/plan", data="moved")
    assert steps_of("far/away/plan", store="moved/store", data="moved") == expected


@pytest.fixture
def large_run():
    """Enough work for a signal to arrive in the middle of each phase."""
    line = json.dumps({"text": "some words " * 9}) + "\n"
    for number in range(3):
        Path(f"{number}.jsonl").write_text(line * (60_000 + number))
    write_jsonl(
        "run.json",
        [{"sources": {"s": "*.jsonl"}, "tokenizer": "bytes", "seq_len": 16, "global_batch_size": 64}],
    )
    return ["plan", "run.json", "-o", "plan"]


@pytest.mark.slow
def test_planners_may_share_a_store_and_an_output(large_run):
    planners = [subprocess.Popen([*COMMAND, *large_run], stdout=subprocess.PIPE) for _ in range(3)]
    assert len({planner.communicate()[0] for planner in planners}) == 1
    assert [planner.returncode for planner in planners] == [0, 0, 0]
    assert (len(shards()), leftovers()) == (3, [])
    assert Loader("plan").batch(0)["input_ids"].shape == (64, 16)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.parametrize(
    "sign", [".planfeed/drafts/*/payload.bin", ".planfeed-draft*/samples.npy"], ids=["ingest", "plan"]
)
def test_a_stopped_planner_leaves_nothing_half_made_and_can_go_on(large_run, stop, sign):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    planner = subprocess.Popen(
        [*COMMAND, *large_run], stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    )
    while not [path for path in glob.glob(sign, include_hidden=True) if size_of(path) > 1000]:
        assert planner.poll() is None
        time.sleep(0.001)
    planner.send_signal(stop)
    message = planner.communicate()[1].strip()
    if stop == signal.SIGINT:
        assert (planner.returncode, message.count("\n"), leftovers()) == (130, 0, [])
        assert message.startswith("Interrupted")
    assert not Path("plan").exists()

    done = shards()
    assert run(*large_run).returncode == 0
    assert done.items() <= shards().items()
    assert not leftovers()
    assert Loader("plan").fingerprint == build_plan("run.json", None, overrides={"store": "new"}).fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("most_bytes", "place"), [(10**6, "write to the store"), (15 * 10**6, "write the plan")]
)
def test_a_full_disk_is_one_message_and_leaves_nothing_half_made(large_run, most_bytes, place):
    done = run(
        *large_run, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"Cannot {place}" in done.stderr
    assert (Path("plan").exists(), leftovers(), len(shards())) == (False, [], 3 * (place == "write the plan"))


def size_of(path):
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


@pytest.mark.parametrize(("token", "eos"), [(65_535, 65_535), (65_536, 2), (7, 65_536), (2**31 - 1, 70_000)])
def test_added_ids_and_tokens_of_any_width_are_kept_whole(token, eos):
    file = write_jsonl("a.jsonl", [{"tokens": [3, token]}, {"tokens": []}, {"tokens": [token]}])
    assert records_of({"files": file, "bos": 1, "eos": eos}) == [[1, 3, token, eos], [1, token, eos]]
