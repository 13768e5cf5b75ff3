"""Files of one size and index, which share a shard's key under `identity: index`."""

import json
import os
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support import as_lists, plan, steps_of, tokens_in, write_megatron
from support.commands import ask, call

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.formats.common.hashing import digest_of
from planfeed.planner import build_plan
from planfeed.tools.baking import parts as bake_parts
from planfeed.tools.baking import plan_files as baked_files

BAKE = ["bake", "plan", "-o", "baked"]
SHAPE = {"seq_len": 64, "global_batch_size": 2}
BY_INDEX = {"identity": "index", "record_length": 64}


def batches(folder, **options):
    return list(map(as_lists, Loader(folder, **options)))


def save(**values):
    for name, value in values.items():
        np.save(f"{name}.npy", np.full(1024, value, "<u2"))


def plan_files(files, **config):
    return plan(sources={"s": {"files": files, **BY_INDEX}}, **SHAPE | config)


def write_lookalikes(random, kind, first):
    """Files that differ only in their tokens, which count up from `first`. Returns their input."""
    lengths = [random.randint(1, 40) for _ in range(random.randint(2, 9))]
    paths = []
    for start in range(first, first + 1000 * random.randint(2, 4), 1000):
        tokens = np.arange(start, start + sum(lengths), dtype="<u2")
        if kind == "megatron":
            records = np.split(tokens, np.cumsum(lengths)[:-1])
            paths.append(write_megatron(f"data/{start}", [[record] for record in records]))
        else:
            paths.append(f"data/{start}.{kind}")
            np.save(paths[-1], tokens) if kind == "npy" else tokens.tofile(paths[-1])
    return {"files": paths} | ({} if kind == "megatron" else {"dtype": "uint16", "record_length": lengths[0]})


def random_config(random, identity):
    os.mkdir("data")
    kinds = random.sample(["npy", "bin", "megatron"], random.randint(1, 3))
    inputs = [write_lookalikes(random, kind, 10_000 * place + 1) for place, kind in enumerate(kinds)]
    sources = {kind: each | {"identity": identity} for kind, each in zip(kinds, inputs, strict=True)}
    sources["again"] = inputs[0] | {"files": inputs[0]["files"][-1], "identity": "index"}
    return {
        "seed": random.randrange(1000),
        "sources": sources,
        "seq_len": random.choice([8, 64]),
        "global_batch_size": random.choice([1, 4]),
        "packing": random.choice(["best_fit", "concat", "none"]),
        "shuffle": random.choice([True, False, {"window": 3}]),
        "stages": [{"steps": 40}],
    }


@pytest.mark.slow
@pytest.mark.parametrize("identity", ["content", "index"])
@pytest.mark.parametrize("seed", range(8))
def test_a_random_plan_of_lookalikes_bakes_to_its_own_batches(seed, identity, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(bake_parts, "PART_BYTES", random.choice([2000, 1 << 26]))
    plan(**random_config(random, identity))
    expected = batches("plan")
    assert len({token // 1000 for batch in expected for token in tokens_in(batch["input_ids"]) if token}) > 1
    assert batches("plan", cache="cache") == expected
    if seed % 2:
        assert call(*BAKE, "--share", "1/2").code == 0
    assert call(*BAKE).code == 0
    shutil.rmtree("data")
    assert batches("baked") == expected
    assert ask("verify", "baked", "--deep")["ok"]


def test_lookalikes_in_a_bucket_are_baked_and_fetched_as_themselves(bucket):
    save(a=1, b=2, c=3)
    plan_files(
        [bucket.put(path.name, path.read_bytes()) for path in Path().glob("*.npy")], storage=bucket.storage
    )
    login = [f"--storage={key}={value}" for key, value in bucket.storage.items()]
    assert call(*BAKE, *login).code == 0
    assert sorted(tokens_in(steps_of("baked"))) == [1] * 1024 + [2] * 1024 + [3] * 1024
    assert call("fetch", "plan", "--cache", "cache", *login).code == 0
    assert batches("plan", storage=bucket.storage, cache="cache") == batches("baked")


def test_locate_names_the_file_that_holds_the_tokens():
    save(a=1, b=2, c=3)
    plan_files("*.npy")
    assert call(*BAKE).code == 0
    Path("queries.jsonl").write_text(json.dumps({"tokens": [2] * 64}))
    for folder in ("plan", "baked"):
        places = ask("locate", folder, "--queries", "queries.jsonl")["places"]
        assert [place["file"] for place in places] == ["b.npy"] * 16


@pytest.mark.slow
@pytest.mark.parametrize("share", [[], ["--share", "0/1"]])
def test_work_that_was_baked_from_other_files_is_not_kept(share):
    save(a=1, b=2)
    fingerprint = plan_files("a.npy")["fingerprint"]
    assert call(*BAKE, *share).code == 0
    assert plan_files("b.npy")["fingerprint"] == fingerprint
    answer = call(*BAKE)
    assert (answer.code, "use --force" in answer.err) == (2, True)
    assert call(*BAKE, "--force").code == 0
    assert set(tokens_in(steps_of("baked"))) == {2}
    assert ask(*BAKE)["parts_written"] == 0


def test_diff_and_keep_point_out_a_lookalike_in_another_files_place():
    save(a=1, b=2, c=3)
    plan_files("[ab].npy", output="old")
    plan_files("[ab].npy")
    assert ask("diff", "old", "plan")["notes"] == []
    config, note = (
        {"sources": {"s": {"files": "[ac].npy", **BY_INDEX}}, **SHAPE},
        "c.npy stands where b.npy stood",
    )
    with pytest.warns(UserWarning, match=note):
        build_plan(config, "new", keep=("old", 4))
    assert note in call("diff", "old", "new").out
    plan_files("*.npy")
    assert "c.npy is new" in call("diff", "old", "plan").out


def test_a_lone_record_is_not_taken_for_its_lookalike():
    save(a=1, b=2, c=3)
    whole = {"identity": "index", "record_length": 1024}
    sources = {"lone": {"files": "a.npy", **whole}, "pair": {"files": "[bc].npy", **whole}}
    plan(sources=sources, holdout={"val": 0.125}, **SHAPE)
    assert tokens_in(steps_of()).count(1) == 896


def bake_as_the_first_release(**config):
    """It gave b.npy the tokens of a.npy, and recorded no glimpse."""
    save(a=1, b=1)
    plan_files("*.npy", shuffle=False, **config)
    assert call(*BAKE).code == 0
    manifest = json.loads(Path("baked/plan.json").read_text())
    del manifest["checksum"], manifest["baked"]["glimpse"]
    Path("baked/plan.json").write_text(json.dumps(manifest | {"checksum": digest_of(manifest)}))


@pytest.mark.slow
@pytest.mark.parametrize("change", [lambda: save(b=2), lambda: os.remove("b.npy")])
def test_a_plan_that_was_baked_with_one_file_for_another_is_refused(change):
    bake_as_the_first_release()
    change()
    message, steps = "holds the tokens of a.npy in place of those of b.npy", []
    with pytest.raises(PlanfeedError, match=message):
        steps.extend(batch.step for batch in Loader("baked"))
    assert steps == list(range(8))
    Path("queries.jsonl").write_text(json.dumps({"tokens": [2]}))
    for command in (
        "verify baked",
        "locate baked --queries queries.jsonl",
        "bake baked -o copy",
        " ".join(BAKE),
    ):
        answer = call(*command.split())
        assert answer.code
        assert message in answer.out + answer.err
    save(b=2)
    assert call(*BAKE, "--force").code == 0
    assert batches("baked") == batches("plan")


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "value_of_b"), [(8, 2), (16, 1)], ids=["b is not reached", "b is a copy"])
def test_a_plan_that_the_first_release_baked_rightly_is_sound(steps, value_of_b):
    bake_as_the_first_release(stages=[{"steps": steps}])
    save(b=value_of_b)
    assert batches("baked") == batches("plan")
    assert ask("verify", "baked", "--deep")["ok"]
    assert ask(*BAKE)["parts_written"] == 0


def test_a_file_that_changes_while_it_is_baked_fails_the_bake_and_no_part_of_it_is_kept(monkeypatch):
    save(a=1)
    plan(sources={"s": {"files": "a.npy", "record_length": 64}}, **SHAPE)
    with monkeypatch.context() as patch:
        patch.setattr(baked_files, "copy_plan_and_store", lambda *_: save(a=2))
        assert "a.npy changed while it was baked" in call(*BAKE).err
    save(a=1)
    assert call(*BAKE).code == 0
    assert set(tokens_in(steps_of("baked"))) == {1}
