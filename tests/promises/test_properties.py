"""The promises, on seeded random runs."""

import copy
import itertools
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support import as_lists, plan, steps_of, tokens_in
from support.oracle import X, planned_steps, rebuild_batch, stage_of_step
from support.random_runs import (
    plan_leniently,
    random_run,
    random_selective_run,
    random_single_record_run,
    random_stage,
)

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

OUTPUTS = [
    *("input_ids", "labels", "position_ids", "shift_labels", "loss_mask"),
    *("attention_mask", "sequence_id", "cu_seqlens", "max_seqlen", "source_id"),
    *("slice_id", "slice_source", "record_ids"),
]
ARRAYS = ["boundaries", "samples", "positions", "checksums", "steps"]
RUNS = [*((random_run, seed) for seed in range(40)), *((random_selective_run, seed) for seed in range(10))]


def unordered(steps):
    return [sorted(step) for step in steps]


@pytest.mark.slow
@pytest.mark.parametrize(("make_run", "seed"), RUNS)
def test_batches_equal_a_plain_rebuilding(make_run, seed):
    random = Random(seed)
    data, config = make_run(random)
    plan_leniently(config | {"mesh": random.choice([None, {"dp": 2}, {"dp": 4}])})
    ranks, side = random.choice([1, 2, 3, 4]), random.choice(["right", "right", "left"])
    options = {
        "outputs": random.choice([OUTPUTS, random.sample(OUTPUTS, 2)]),
        "dtype": random.choice(["int64", "int32"]),
        "io": random.choice(["mmap", "read"]),
        "max_open_shards": random.choice([None, 1, 2]),
        "micro_batch_size": random.choice([None, 1]),
        "data_parallel_size": ranks,
        "uneven": "pad",
        "padding_side": side,
    }
    for rank in range(ranks):
        batches = iter(Loader("plan", data_rank=rank, **options))
        for step, (rows, stage) in enumerate(zip(planned_steps("plan"), stage_of_step("plan"), strict=True)):
            shape = (data.shards(config), stage["seq_len"], config["pad_id"], stage["align"], side == "left")
            targets = sum(label != X for label in tokens_in(rebuild_batch(rows, *shape)["labels"]))
            share = -(-len(rows) // ranks)
            own = [*rows, *[[]] * ranks][rank * share : (rank + 1) * share]
            size = options["micro_batch_size"] or share
            for first in range(0, share, size):
                batch, expected = next(batches), rebuild_batch(own[first : first + size], *shape)
                assert as_lists(batch) == {name: expected[name] for name in options["outputs"]}
                assert (batch.step, batch.micro_step, batch.stage) == (step, first // size, stage["name"])
                assert batch.ends_step == (first + size == share)
                assert (batch.loss_tokens, batch.loss_scale) == (targets, ranks / max(targets, 1))
        assert next(batches, None) is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_batches_of_fields_equal_a_plain_rebuilding(seed):
    files, config = random_single_record_run(Random(seed), "fields")
    plan_leniently(config)
    for batch, rows in zip(Loader("plan"), planned_steps("plan"), strict=True):
        values = [files[row[0][0]][row[0][1]][0] if row else None for row in rows]
        assert batch["row_mask"].astype(bool).tolist() == [each is not None for each in values]
        padded = [(each + [-1] * 6)[:6] for each in values if each]
        assert batch["first"][batch["row_mask"].astype(bool)].tolist() == padded


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_batches_for_an_encoder_decoder_equal_a_plain_rebuilding(seed):
    files, config = random_single_record_run(Random(seed), "encoder_decoder")
    plan_leniently(config)
    seq_len, eos = config["seq_len"], config["eos"]

    def fitted(ids, pad):
        return [*ids[: seq_len - 1], eos] if len(ids) > seq_len else ids + [pad] * (seq_len - len(ids))

    for batch, rows in zip(Loader("plan"), planned_steps("plan"), strict=True):
        records = [files[row[0][0]][row[0][1]] if row else None for row in rows]
        assert batch["input_ids"].tolist() == [fitted(each[0] if each else [], 0) for each in records]
        assert batch["labels"].tolist() == [fitted([*each[1], eos] if each else [], X) for each in records]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_the_arrays_depend_on_config_and_data_alone(seed, monkeypatch):
    _, config = random_run(Random(seed))
    first = plan_leniently(config)
    shutil.copytree(".", "moved", ignore=shutil.ignore_patterns("plan", ".planfeed", "moved"))
    monkeypatch.chdir("moved")
    second = build_plan(config | {"store": "other", "limits": {"memory_bytes": "1GiB"}}, "a/b", workers=5)
    assert second.fingerprint == first["fingerprint"]
    for name in ARRAYS:
        assert Path(f"a/b/{name}.npy").read_bytes() == Path(f"../plan/{name}.npy").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_the_mesh_decides_only_who_gets_which_row(seed):
    _, config = random_run(Random(seed))
    first, steps = plan_leniently(config), unordered(steps_of())
    for mesh in ({"dp": 4}, {"pp": 2, "dp": 2, "tp": 3}, {"dp_replicate": 2, "dp_shard": 2}):
        assert plan(**config, mesh=mesh, micro_batch_size=1)["fingerprint"] == first["fingerprint"]
        assert unordered(steps_of(data_rank=0, data_parallel_size=1)) == steps


def check_account(data, config, manifest, folder):
    """Against the data itself: what came, how often, and that nothing else is missing."""
    seen = Counter(tokens_in(steps_of(folder)))
    for name, account in manifest["sources"].items():
        tokens = [token for _, records in data.files[name] for record, _ in records for token in record]
        epochs_begun, rest = divmod(account["tokens_in"], len(tokens))
        assert rest == 0
        assert account["planned"] == sum(seen[token] for token in tokens)
        lost = account["truncated"] + sum(account["dropped"].values())
        assert account["tokens_in"] == account["planned"] + lost + account["unread"]
        assert max(seen[token] for token in tokens) <= epochs_begun
        assert account["unread"] <= len(tokens)
        # Those of the epochs that are over, which only a counted loss may have taken.
        assert sum(max(0, epochs_begun - 1 - seen[token]) for token in tokens) <= lost


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_every_token_is_accounted_for(seed):
    data, config = random_run(Random(seed))
    check_account(data, config, plan_leniently(config), "plan")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_selective_run_accounts_for_its_tokens_and_trains_on_none_that_it_left_out(seed):
    data, config = random_selective_run(Random(seed))
    manifest = plan_leniently(config)
    steps = steps_of()
    seen = Counter(tokens_in(steps))
    for name, account in manifest["sources"].items():
        tokens = [token for _, records in data.files[name] for record, _ in records for token in record]
        assert account["planned"] == sum(seen[token] for token in tokens)
        left_out = account["truncated"] + sum(account["dropped"].values()) + account["unread"]
        assert account["tokens_in"] == account["planned"] + left_out

    files = {path: records for own in data.files.values() for path, records in own}
    for stage, planned in zip(config["stages"], manifest["stages"], strict=True):
        from_then_on = set(tokens_in(steps[planned["first_step"] :]))
        for entry in stage["exclude"]:
            is_whole = isinstance(entry, str)
            records = files[entry] if is_whole else [files[entry["file"]][n] for n in entry["records"]]
            assert not from_then_on & {token for tokens, _ in records for token in tokens}

    if config["holdout"]:
        whole_records = {"stages": {"epochs": 1, "seq_len": 64, "global_batch_size": 4}}
        build_plan(config | whole_records, "val", holdout="val")
        held_out = set(tokens_in(steps_of("val")))
        assert held_out
        assert not held_out & seen.keys()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_the_past_is_fixed_when_a_run_is_cut_and_extended(seed):
    random = Random(seed)
    data, config = random_run(random)
    for source in config["sources"].values():  # So that each epoch must hold every token.
        for each in source["inputs"]:
            each.update(too_long="split", min_tokens=1)
    old = plan_leniently(config, "old")

    number = random.randrange(len(old["stages"]))
    stage, stages = old["stages"][number], copy.deepcopy(config["stages"][: number + 1])
    steps = stages[-1]["steps" if "steps" in stages[-1] else "stop_after"] = random.randint(1, stage["steps"])
    cut = stage["first_step"] + steps
    data.add_source("a")
    for each in data.sources["a"]["inputs"]:
        each.update(too_long="split", min_tokens=1)
    changed = config | {"sources": {"a": data.sources["a"], **config["sources"]}}
    changed["stages"] = stages + [random_stage(random, data.sources) for _ in range(random.randint(1, 3))]
    new = plan_leniently(changed, "new")

    old_steps, new_steps = steps_of("old"), steps_of("new")
    assert new_steps[:cut] == old_steps[:cut]
    assert (np.load("new/steps.npy")[:cut, :3] == np.load("old/steps.npy")[:cut, :3]).all()
    before, after = Loader("old"), Loader("new")
    for step in range(len(old_steps) + 1):
        before.seek(step)
        if step <= cut:
            after.load_state_dict(before.state_dict())
            assert next(iter(after)).step == step
        elif unordered(old_steps[:step]) != unordered(new_steps[:step]):
            with pytest.raises(PlanfeedError, match="The state"):
                after.load_state_dict(before.state_dict())

    check_account(data, changed, new, "new")
    for name in changed["sources"]:
        records = [record for _, own in data.files[name] for record in own]
        usable = {token for tokens, mask in records if all(mask) or any(mask[1:]) for token in tokens}
        maybe = {tokens[0] for tokens, mask in records if mask == [True]}  # a target only if unmasked
        flow = [token for token in tokens_in(new_steps) if token in usable - maybe]
        for first in range(0, len(flow), len(usable - maybe)):
            epoch = flow[first : first + len(usable - maybe)]
            assert len(set(epoch)) == len(epoch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_a_weight_does_not_change_the_rows_of_any_source(seed):
    random = Random(seed)
    data, config = random_run(random)
    stage = random_stage(random, data.sources) | {"steps": 30, "epochs": None}

    def rows_by_source(mix):
        plan(**config | {"stages": [stage | {"mix": mix}]})
        rows, shards = itertools.chain(*planned_steps("plan")), data.shards(config)
        by_source = [[] for _ in mix]
        for row in rows:
            by_source[shards[row[0][0]][0]].append(row)
        return by_source

    even = dict.fromkeys(data.sources, 1)
    for a, b in zip(rows_by_source(even), rows_by_source(even | {next(iter(even)): 3}), strict=True):
        shared = min(len(a), len(b))
        assert shared
        assert a[:shared] == b[:shared]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_plan_gives_right_batches_or_an_error_that_names_the_file(seed):
    random = Random(seed)
    plan_leniently(random_run(random)[1])
    expected = [(as_lists(batch), vars(batch)) for batch in Loader("plan", outputs=OUTPUTS)]
    files = sorted(
        path for path in Path("plan").iterdir() if path.name not in ("skipped.npy", "excluded.list")
    )
    refused = 0
    for path in random.choices(files, k=30):
        whole, at = path.read_bytes(), random.randrange(path.stat().st_size)
        flipped = whole[:at] + bytes([whole[at] ^ 1 << random.randrange(8)]) + whole[at + 1 :]
        path.unlink()  # Not in place: an earlier loader may still have it mapped.
        path.write_bytes(random.choice([flipped, flipped, whole[:at], whole[:at].ljust(len(whole), b"\0")]))
        given, message = [], None
        try:
            given.extend((as_lists(batch), vars(batch)) for batch in Loader("plan", outputs=OUTPUTS))
        except PlanfeedError as error:
            message = str(error)
        assert given == (expected[: len(given)] if message else expected)
        assert message is None or path.name in message
        refused += message is not None
        path.unlink()
        path.write_bytes(whole)
    assert refused > 15
