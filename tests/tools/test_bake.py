"""`planfeed bake`, and baked plans on a local disk."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest
import xxhash
from support import as_lists, numbered, plan, plan_records, write_jsonl, write_megatron
from support.audits import LAYOUTS, RECORDS, SHAPE, answers, data_files, files_under
from support.commands import ask, call
from support.random_runs import plan_leniently, random_run

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.tools.audit.locate import matches
from planfeed.tools.baking import parts as bake_parts
from planfeed.tools.baking import source as bake_source

BAKE = ["bake", "plan", "-o", "baked"]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(bake_parts, "PART_BYTES", 1000)


def batches(folder, **options):
    loader = Loader(folder, **options)
    return [(as_lists(batch), batch.loss_tokens, loader.state_dict()) for batch in loader]


def leave_only_baked():
    """Delete the plan, the store and the data, and move the baked plan."""
    for path in set(Path().iterdir()) - {Path("baked"), Path("trace")}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    os.renames("baked", "far/away")
    return "far/away"


def flip(path, at=-1):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 1
    Path(path).write_bytes(data)


def refusal(*arguments):
    answer = call(*arguments)
    assert answer.code == 2, answer
    return answer.err


def rows_as_bytes(data, config):
    """From the records that the test wrote."""
    shards = [records for _, records in data.shards(config)]
    table, boundaries = np.load("plan/shards.npy"), np.load("plan/boundaries.npy")
    slices = []
    for shard, record, start, end in np.load("plan/samples.npy").tolist():
        stored = [
            token if is_target else ~token for token, is_target in zip(*shards[shard][record], strict=True)
        ]
        slices.append(np.array(stored[start:end]).astype(f"<i{table[shard]['width']}").tobytes())
    return [b"".join(slices[first:last]) for first, last in np.c_[boundaries[:-1], boundaries[1:]]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_random_plan_bakes_to_the_documented_bytes_and_the_same_batches(seed, monkeypatch):
    random = Random(seed)
    data, config = random_run(random)
    monkeypatch.setattr(bake_parts, "PART_BYTES", random.choice([1, 1000, 5000, 1 << 26]) if seed else 200)
    monkeypatch.setattr(bake_source, "_BUFFER_BYTES", random.choice([1, 50, 1 << 20]))
    monkeypatch.setattr(bake_source, "_MOST_MAPS", random.choice([1, 100]))
    monkeypatch.setattr(bake_parts, "_SLICES_AT_ONCE", [1, 7, 1 << 15][seed % 3])
    manifest = plan_leniently(config | {"mesh": {"dp": 2}})
    result = ask(*BAKE, "--workers", random.randint(1, 3))

    rows, files = rows_as_bytes(data, config), files_under("baked")
    count = json.loads(files["plan.json"])["baked"]["rows_per_part"]
    parts = [rows[first : first + count] for first in range(0, len(rows), count)]
    assert {name: files[name] for name in files if name.startswith("tokens/")} == {
        f"tokens/{number:06}.bin": b"".join(part) for number, part in enumerate(parts)
    }
    places = np.array([sum(map(len, part[:at])) for part in parts for at in range(len(part))])
    hashes = np.array(list(map(xxhash.xxh3_64_intdigest, rows)), "u8").view("i8")
    sums = places ^ hashes ^ np.load("plan/checksums.npy")
    assert np.load("baked/baked.npy").tolist() == np.c_[places, hashes, sums].tolist()
    assert all(files[name] == Path("plan", name).read_bytes() for name in manifest["files"])
    assert not any("payload" in name or "unfinished" in name for name in files)
    assert (result["fingerprint"], result["parts_written"]) == (manifest["fingerprint"], len(parts))

    names = data_files()
    expected = batches("plan", rank=1), answers("plan", names)
    assert (batches(moved := leave_only_baked(), rank=1), answers(moved, names)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("make", LAYOUTS)
def test_every_layout_keeps_its_batches_traces_and_audits(make):
    make()
    names = data_files()
    expected = batches("plan", trace="trace"), answers("plan", names)
    assert call(*BAKE).code == 0
    assert ask("diff", "plan", "baked")["same"]
    moved = leave_only_baked()
    assert (batches(moved), answers(moved, names)) == expected
    assert ask("verify", moved, "--trace", "trace")["ok"]
    assert "baked        it holds its tokens" in call("info", moved).out

    assert call("bake", moved, "-o", "copy").code == 0
    assert files_under("copy") == files_under(moved)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_search_of_a_baked_plan_finds_every_match_that_is_wholly_trained(seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(matches, "_TOKENS_AT_ONCE", random.choice([7, 1 << 22]))
    data, config = random_run(random)
    plan_leniently(config)
    assert call(*BAKE).code == 0
    records = [tokens for own in data.files.values() for _, records in own for tokens, _ in records if tokens]
    queries = [
        tokens[start : start + random.choice([1, 2, 5, 30])]
        for tokens in records
        for start in random.choices(range(len(tokens)), k=2)
    ]
    write_jsonl("queries.jsonl", [{"tokens": query} for query in queries])
    whole, found = (ask("locate", each, "--queries", "queries.jsonl") for each in ("plan", "baked"))

    assert [each["matches"] for each in whole["queries"]] == [1] * len(queries)
    trained = {
        int(token)
        for batch in Loader("plan", outputs=["input_ids", "attention_mask"])
        for token in batch["input_ids"][batch["attention_mask"] == 1]
    }
    known = [trained.issuperset(query) for query in queries]
    assert [each["matches"] for each in found["queries"]] == known
    assert found["places"] == [each for each in whole["places"] if known[each["query"]]] != []
    assert (whole["notes"], found["not_trained"]) == ([], [])
    assert "only the tokens that are trained" in found["notes"][0]


def test_a_baked_plan_does_not_claim_that_text_is_not_in_the_data():
    source = write_jsonl("a.jsonl", [{"text": "kept, and then lost"}])
    plan(sources={"a": source}, tokenizer="bytes", too_long="truncate", **SHAPE)
    assert call(*BAKE).code == 0
    assert "'lost': never trained" in call("locate", "plan", "--text", "lost").out
    said = call("locate", "baked", "--text", "lost").out
    assert "'lost': not in the trained tokens.\nA baked plan holds only" in said


KILLED = """
import os, signal, sys
from planfeed.tools.baking import parts as bake_parts
from planfeed.tools import cli

def count_down(event, arguments, left=[int(sys.argv[1])]):
    if event == "os.rename" and "baked" in str(arguments[1]):
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count_down)
bake_parts.PART_BYTES = 1000
cli.run(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("files_left", [1000, 12, 1])
def test_a_killed_bake_does_not_open_and_goes_on_where_it_stopped(files_left):
    plan_records(RECORDS * 3, **SHAPE)
    parts = ask("bake", "plan", "-o", "whole")["parts"]
    files_written = max(0, len(files_under("whole")) + parts + 1 - files_left)
    killed = subprocess.run([sys.executable, "-c", KILLED, str(files_written), *BAKE])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(PlanfeedError, match="has no plan.json"):
        Loader("baked")

    done = {Path("baked/tokens", path.name) for path in Path("baked/unfinished/tokens").glob("*")}
    assert len(done) > parts - files_left
    inodes = {path: path.stat().st_ino for path in done}
    assert ask(*BAKE)["parts_written"] == parts - len(done)
    assert {path: path.stat().st_ino for path in done} == inodes
    assert files_under("baked") == files_under("whole")
    assert not Path("baked/unfinished").exists()


@pytest.mark.slow
def test_shares_add_up_and_only_sound_parts_of_this_plan_are_kept():
    plan_records(RECORDS * 3, **SHAPE)
    parts = ask("bake", "plan", "-o", "whole")["parts"]
    shares = [ask(*BAKE, "--share", f"{number}/3") for number in (2, 0, 1)]
    assert (sum(each["parts_written"] for each in shares), any(each["finished"] for each in shares)) == (
        parts,
        False,
    )

    plan("other", sources={"data": "data.jsonl"}, seed=1, **SHAPE)
    assert "the work of another bake" in refusal("bake", "other", "-o", "baked")
    assert call("bake", "other", "-o", "others", "--share", "0/1").code == 0
    for name in ("tokens/000000.bin", "unfinished/tokens/000000.bin"):
        shutil.copy(f"others/{name}", f"baked/{name}")
    flip("baked/tokens/000001.bin")
    flip("baked/unfinished/tokens/000002.bin")
    os.truncate("baked/unfinished/tokens/000003.bin", 30)
    os.remove("baked/tokens/000004.bin")
    assert ask(*BAKE)["parts_written"] == 5
    assert files_under("baked") == files_under("whole")
    assert "expected I/N" in refusal(*BAKE, "--share", "3/3")


@pytest.mark.slow
def test_an_equal_plan_is_left_alone_another_needs_force_and_anything_else_is_refused():
    plan_records(RECORDS * 2, **SHAPE)
    plan("other", sources={"data": write_jsonl("b.jsonl", [{"tokens": [1, 2]}])}, **SHAPE)
    assert call(*BAKE).code == call("bake", "other", "-o", "whole").code == 0
    before = files_under(".")
    assert ask(*BAKE)["parts_written"] == 0
    assert "holds a different plan" in refusal("bake", "other", "-o", "baked")
    assert "is not baked" in refusal("bake", "plan", "-o", "other")
    for place in ("plan", "plan/inside", ".", ".planfeed"):
        assert "overlaps" in refusal("bake", "plan", "-o", place, "--force")
    assert "is not a folder" in refusal("bake", "plan", "-o", "data.jsonl", "--force")
    assert files_under(".") == before

    for name in ("baked/notes.txt", "baked/store/shards/ab/ab/payload.bin", "new/tokens/000000.bin"):
        write_jsonl(name, ["mine"])
        assert "not just a plan" in refusal("bake", "plan", "-o", name.split("/")[0], "--force")
        os.remove(name)

    flip("baked/tokens/000001.bin")
    assert "holds a damaged plan. Use --force" in refusal(*BAKE)
    assert call("bake", "other", "-o", "baked", "--force").code == 0
    assert files_under("baked") == files_under("whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    ["payload.bin", "pages.npy", "offsets.npy", "shard.json", "b.bin", "samples.npy", "skipped.npy"],
)
def test_damage_is_not_baked(pattern):
    write_megatron("b", [[record] for record in RECORDS])
    plan(sources={"a": write_jsonl("a.jsonl", [{"tokens": r} for r in RECORDS]), "b": "b.idx"}, **SHAPE)
    flip(path := min(Path().rglob(pattern)), -5)
    assert str(path) in refusal(*BAKE)
    assert not Path("baked/plan.json").exists()
    assert str(path) in call("verify", "plan", "--deep").out


@pytest.mark.parametrize("which", [min, max])
def test_damage_is_laid_to_the_right_one_of_two_equal_shards(which):
    write_megatron("b", [[record] for record in RECORDS])
    plan(sources={"a": write_jsonl("a.jsonl", [{"tokens": r} for r in RECORDS]), "b": "b.idx"}, **SHAPE)
    flip(path := which(Path().rglob("pages.npy")), -5)
    assert str(path) in refusal(*BAKE, "--workers", 1)


def test_force_keeps_the_old_plan_if_the_source_is_damaged():
    plan_records(RECORDS, **SHAPE)
    assert call(*BAKE).code == 0
    before = files_under("baked")
    flip(next(Path().rglob("payload.bin")))
    assert "is damaged" in refusal(*BAKE, "--force")
    assert files_under("baked") == before


@pytest.mark.slow
def test_only_what_the_plan_reads_is_checked_and_what_cannot_be_is_pointed_out():
    write_megatron("a", [[record] for record in numbered([1000] * 400)], "<i4")
    plan(sources={"a": "a.idx"}, shuffle=False, seq_len=1000, global_batch_size=2, stages=[{"steps": 3}])
    flip("a.bin")
    assert ask(*BAKE)["notes"] == []
    plan(sources={"a": {"files": "a.idx", "identity": "index"}}, **SHAPE | {"seq_len": 200_000})
    assert "the tokens of 1 of the files could not be checked" in call(*BAKE, "--force").out
    assert batches("baked") == batches("plan")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "damage", "needs_deep"),
    [
        ("000001.bin", flip, True),
        ("000001.bin", os.remove, False),
        ("000001.bin", lambda path: os.truncate(path, 4), False),
        ("baked.npy", flip, False),
        ("offsets.npy", flip, True),
    ],
)
def test_damage_to_a_baked_plan_is_named_and_not_copied(pattern, damage, needs_deep):
    plan_records(RECORDS, **SHAPE)
    assert call(*BAKE).code == 0
    damage(path := next(Path("baked").rglob(pattern)))
    assert call("verify", "baked").code == (not needs_deep)
    (fault,) = ask("verify", "baked", "--deep", code=1)["faults"]
    assert str(path) in fault["message"]
    assert str(path) in refusal("bake", "baked", "-o", "copy")


@pytest.mark.slow
def test_planning_onto_a_baked_plan_or_from_one_loses_nothing():
    config = {"sources": {"data": "data.jsonl"}, **SHAPE}
    manifest = plan_records(RECORDS, **SHAPE)
    assert call(*BAKE).code == 0
    before = files_under("baked")
    for source in (write_jsonl("run.json", [config]), "baked"):
        assert "baked" in refusal("plan", source, "-o", "baked", "--force")
    assert ask("plan", "baked", "-o", "rebuilt", "--store", ".planfeed")["files"] == manifest["files"]
    assert batches("rebuilt") == batches("plan")

    assert call("plan", "run.json", "-o", "next", "--keep", "baked:3").code == 0
    changed = [
        call("plan", "run.json", "--dry-run", "--seed", 1, "--keep", f"{old}:3") for old in ("plan", "baked")
    ]
    assert [(each.code, each.err.split("are not kept")[1]) for each in changed] == [
        (1, ": step 0 changes. No plan was written. What differs:\n  seed was 0, and is 1\n")
    ] * 2
    assert files_under("baked") == before


def test_a_baked_plan_alone_rebuilds_its_lost_arrays():
    manifest = plan_records(RECORDS, **SHAPE)
    assert call(*BAKE).code == 0
    expected, moved = batches("plan"), leave_only_baked()
    os.remove(f"{moved}/samples.npy")
    assert ask("plan", moved, "-o", "rebuilt")["files"] == manifest["files"]
    shutil.copy("rebuilt/samples.npy", moved)
    assert batches(moved) == expected
