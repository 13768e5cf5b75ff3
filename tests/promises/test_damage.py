"""Damage is refused by name, and hard conditions are survived."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    ROOT,
    as_lists,
    numbered,
    plan,
    plan_records,
    run_python,
    steps_of,
    tokens_in,
    write_megatron,
    write_megatron_index,
    write_tokens,
)

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

SHAPE = {"seq_len": 8, "global_batch_size": 2}
RECORDS = numbered([3, 5, 11] * 30)
READ_ALL = (
    "from planfeed.executor import Loader; print(sum(int(b['input_ids'].sum()) for b in Loader('plan')))"
)


def read_until_refused(message, **options):
    given = []
    with pytest.raises(PlanfeedError, match=message):
        given.extend(map(as_lists, Loader("plan", **options)))
    return given


@pytest.mark.slow
@pytest.mark.parametrize("name", ["samples", "boundaries", "positions", "checksums", "steps"])
def test_an_array_that_is_mostly_zeros_gives_no_wrong_batch(name):
    plan_records(RECORDS, **SHAPE)
    expected = list(map(as_lists, Loader("plan")))
    array = np.load(f"plan/{name}.npy", mmap_mode="r+")
    array[9:] = 0
    array.flush()
    given = read_until_refused(f"Damage in [^ ]*plan/{name}.npy: ")
    assert 0 < len(given) < len(expected)
    assert given == expected[: len(given)]


@pytest.mark.parametrize("name", ["samples", "boundaries", "steps", "shards"])
def test_an_array_that_is_cut_short_or_pickled_does_not_open(name):
    plan_records(RECORDS, **SHAPE)
    os.truncate(f"plan/{name}.npy", os.path.getsize(f"plan/{name}.npy") - 8)
    assert not read_until_refused(f"{name}.npy is damaged")
    np.save(f"plan/{name}.npy", np.array([{}]), allow_pickle=True)
    assert not read_until_refused(f"{name}.npy is damaged")


@pytest.mark.parametrize(
    ("change", "message"), [({"steps": 1}, "plan.json is damaged"), ({"format_version": 99}, "version 99")]
)
def test_an_edited_or_newer_plan_is_refused(change, message):
    Path("plan/plan.json").write_text(json.dumps(plan_records(RECORDS, **SHAPE) | change))
    assert not read_until_refused(message)


@pytest.mark.parametrize("io", ["mmap", "read"])
@pytest.mark.parametrize("kind", ["copied", "in place"])
def test_a_shortened_or_missing_shard_is_named(io, kind):
    plan(
        sources={
            "s": write_tokens("a.jsonl", RECORDS) if kind == "copied" else write_megatron("a", [RECORDS])
        },
        **SHAPE,
    )
    (payload,) = Path().glob("**/*.bin")
    os.truncate(payload, 1138)
    assert not read_until_refused(f"{payload}.* has 1,138 bytes, and was planned with 1,140", io=io)
    payload.unlink()
    assert not read_until_refused(f"{payload}.* is missing", io=io)


def test_plain_reads_survive_a_file_that_shrinks():
    plan(sources={"s": write_megatron("a", [RECORDS])}, **SHAPE)
    loader = Loader("plan", io="read")
    loader.batch(0)
    os.truncate("a.bin", 0)
    with pytest.raises(PlanfeedError, match="a.bin is damaged: record 0 could not be read"):
        loader.batch(1)


@pytest.mark.parametrize("dtype", ["<i4", "<i8"])
def test_a_value_that_is_no_id_is_not_trained_on(dtype):
    plan(sources={"s": {"files": write_megatron("a", [RECORDS], dtype), "identity": "index"}}, **SHAPE)
    np.full(570, -1, dtype).tofile("a.bin")
    assert not read_until_refused("a.bin is damaged: record 0 holds a value that is no token id")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["offsets.npy", "shard.json", "payload.bin"])
def test_the_planner_refuses_a_damaged_shard_and_says_how_to_mend_it(name):
    expected = plan_records(RECORDS, **SHAPE)["fingerprint"]
    (path,) = Path(".planfeed").glob(f"**/{name}")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(PlanfeedError, match=f"{name} is .*Delete .*{path.parent.name} and plan again"):
        plan_records(RECORDS, **SHAPE)
    shutil.rmtree(path.parent)
    assert plan_records(RECORDS, **SHAPE)["fingerprint"] == expected


@pytest.mark.slow
def test_large_ids_come_back_also_when_the_first_comes_late():
    records = [[65_535] * 500] * 700 + [[70_000, 2**31 - 1]]
    plan_records(records, seq_len=500, global_batch_size=1, shuffle=False)
    assert tokens_in(steps_of(dtype="int32")) == tokens_in(records)


@pytest.mark.parametrize("io", ["mmap", "read"])
def test_a_record_beyond_token_2_to_the_32_reads_right(io):
    with open("big.bin", "wb") as file:
        file.seek(3 * (2**31 - 1))
        file.write(bytes([7, 8, 9]))
    source = {"files": write_megatron_index("big", [2**31 - 1] * 3 + [3], [1] * 4, "u1"), "identity": "index"}
    plan(sources={"s": source}, too_long="drop", seq_len=4, global_batch_size=1)
    assert steps_of(io=io) == [[[[7, 8, 9]]]]


@pytest.mark.slow
def test_5000_shards_work_with_256_descriptors():
    for number in range(5000):
        write_tokens(f"data/{number}.jsonl", [[number]])
    printed = run_python("""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from planfeed.executor import Loader
from planfeed.planner import build_plan
build_plan({"sources": {"s": "data"}, "seq_len": 50, "global_batch_size": 10}, "plan")
for io in ("mmap", "read"):
    print(sorted(int(token) for batch in Loader("plan", io=io) for token in batch["input_ids"].flat))
""")
    assert printed.splitlines() == [str(list(range(5000)))] * 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shards_open_lazily_and_maps_are_capped():
    def maps():
        return sum(
            line.count(f"{Path.cwd()}/.planfeed") for line in Path("/proc/self/maps").read_text().splitlines()
        )

    plan(
        sources={"s": {"files": [write_tokens(f"{n}.jsonl", [[n]]) for n in range(40)]}},
        seq_len=1,
        global_batch_size=2,
    )
    with Loader("plan", max_open_shards=5, prefetch=0) as loader:
        assert maps() == 0
        assert max(maps() for _ in loader) == 5
    assert maps() == 0


@pytest.mark.slow
def test_a_killed_reader_leaves_nothing_behind_and_readers_write_nothing():
    plan_records(RECORDS, drop_last=False, **SHAPE)
    before = sorted(Path().rglob("*"))
    code = "from planfeed.executor import Loader\nfor batch in Loader('plan'): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as reader:
        assert reader.stdout.readline()
        assert sum(tokens_in(steps_of())) == sum(tokens_in(RECORDS))
        reader.kill()
    assert int(run_python(READ_ALL)) == sum(tokens_in(RECORDS))
    assert sorted(Path().rglob("*")) == before


@pytest.mark.slow
def test_a_program_may_end_in_the_middle_of_a_loop():
    plan_records(RECORDS, **SHAPE)
    assert (
        run_python("from planfeed.executor import Loader; it = iter(Loader('plan')); print(next(it).step)")
        == "0\n"
    )


@pytest.mark.slow
def test_8_cold_processes_share_one_compile_cache():
    plan_records(RECORDS, drop_last=False, **SHAPE)
    cache = {"NUMBA_CACHE_DIR": os.path.abspath("cache")}
    codes = [READ_ALL.replace("'plan'", f"'plan', dtype='{dtype}'") for dtype in ["int64", "int32"] * 4]
    readers = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=os.environ | cache)
        for code in codes
    ]
    totals = [reader.communicate()[0] for reader in readers]
    cached = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.fill_*.nbc")}
    totals += [run_python(code, cache) for code in codes[:2]]
    assert list(map(int, totals)) == [sum(tokens_in(RECORDS))] * 10
    assert len(cached) == 2
    assert cached == {path: path.stat().st_mtime_ns for path in cached}


@pytest.mark.slow
def test_a_process_with_no_writable_folder_reads():
    plan_records(RECORDS, drop_last=False, **SHAPE)
    for package in (
        "formats",
        "executor",
    ):  # Permissions do not stop root, so files stand in the folders' way.
        shutil.copytree(
            ROOT / package, f"site/planfeed/{package}", ignore=shutil.ignore_patterns("__pycache__")
        )
        Path(f"site/planfeed/{package}/__pycache__").touch()
    blocked = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], os.path.abspath("data.jsonl/x"))
    code = f"{READ_ALL}; import planfeed.executor as e; print(e.__file__)"
    total, module = run_python(code, blocked | {"PYTHONPATH": os.path.abspath("site")}).splitlines()
    assert (int(total), Path(module).is_relative_to(Path("site").absolute())) == (
        sum(tokens_in(RECORDS)),
        True,
    )
