"""`batch_columns`: from a data file's columns, through the plan, to batches."""

import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support import as_lists, files_of, plan, run_python, write_jsonl
from support.commands import ask, call
from support.oracle import planned_steps
from support.random_runs import plan_leniently, random_selective_run

from planfeed.executor import Loader
from planfeed.formats import CheckFailedError, PlanfeedError
from planfeed.planner import build_lock, build_plan

TYPES = {"score": "float32", "label": "int64", "good": "bool"}


def values_of(number):
    return {"score": number / 8 - 2, "label": number % 5 * (2**60 + 1) - 2**61, "good": number % 3 == 0}


def write_data(path="a.jsonl", changes=None):
    """Each record's tokens are its number, plus 1."""
    records = [{"tokens": [number + 1] * (2 + number * 7 % 11), **values_of(number)} for number in range(60)]
    for number, values in (changes or {}).items():
        records[number] |= values
    return write_jsonl(path, records)


def config_of(changes=None, **keys):
    shape = {"seq_len": 8, "global_batch_size": 4, "drop_last": False, "batch_columns": list(TYPES)}
    return {"sources": {"a": write_data(changes=changes)}, **shape} | keys


def stages(*columns):
    return [{"steps": 3, "mix": {"a": 1}, "batch_columns": each} for each in columns]


def check_values(loader):
    """Compare every token's columns with those of the record that the token names."""
    for batch in loader:
        is_token = batch["input_ids"] > 0
        for name, dtype in TYPES.items():
            assert batch[name].dtype == dtype
            expected = [values_of(token - 1)[name] for token in batch["input_ids"][is_token].tolist()]
            assert batch[name][batch["slice_id"][is_token]].tolist() == expected
    assert len(loader)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_runs_carry_the_values_of_each_slices_record(seed):
    random = Random(seed)
    data, config = random_selective_run(random)
    values = []  # by shard and record
    for name, source in config["sources"].items():
        counts = {path: len(records) for path, records in data.files[name]}
        for each in source["inputs"]:
            paths = [each["files"]] if isinstance(each["files"], str) else each["files"]
            values += [[values_of(random.randrange(40)) for _ in range(counts[path])] for path in paths]
            own = zip(paths, values[-len(paths) :], strict=True)
            each["attributes"] = [write_jsonl(f"{path}-values.jsonl", records) for path, records in own]
    names = config["batch_columns"] = random.sample(list(TYPES), random.randint(0, 3))
    names_in_stage = {}
    for number, stage in enumerate(config["stages"]):
        if random.random() < 0.6:
            names = stage["batch_columns"] = random.sample(list(TYPES), random.randint(0, 3))
        names_in_stage[f"stage{number}"] = names
    fingerprint = plan_leniently(config)["fingerprint"]
    assert plan(**config, mesh={"dp": 4})["fingerprint"] == fingerprint
    assert ask("verify", "plan")["faults"] == []

    reading = random.choice([{}, {"check_tokens": True}, {"cache": "cache"}, {"max_open_shards": 1}])
    loader = Loader("plan", data_rank=0, data_parallel_size=1, **reading)
    for batch, rows in zip(loader, planned_steps("plan"), strict=True):
        names = names_in_stage[batch.stage]
        assert batch.keys() == {"input_ids", "labels", "position_ids", *names}
        for name in names:
            assert batch[name].dtype == TYPES[name]
            assert batch[name].tolist() == [values[each[0]][each[1]][name] for row in rows for each in row]


def test_the_fingerprint_is_pinned():
    assert plan(**config_of())["fingerprint"] == "b09fd90bb0bf443c"
    assert plan(**config_of(batch_columns=list(TYPES)[::-1]))["fingerprint"] == "b09fd90bb0bf443c"


def test_batches_of_empty_rows_have_empty_columns():
    plan(**config_of())
    check_values(Loader("plan", extra_outputs="slice_id", dtype="int32"))
    batch = Loader("plan", data_rank=4, data_parallel_size=5, uneven="pad", trace="trace").nth(0)
    assert batch["score"].shape == (0,)


def test_later_columns_keep_the_past_and_its_checkpoints_and_traces():
    plan("old", **config_of(batch_columns=None, stages=stages(None, ["score"], ["label"])))
    old = Loader("old", trace="trace")
    seen = [as_lists(batch) for _, batch in zip(range(6), old, strict=False)]
    later = config_of(batch_columns=None, stages=stages(None, ["score"], ["good", "score"]))
    build_plan(later, "new", keep=("old", 6))
    new = Loader("new")
    assert [as_lists(new.nth(number)) for number in range(6)] == seen
    new.load_state_dict(old.state_dict())
    assert list(next(iter(new)))[3:] == ["score", "good"]
    assert ask("verify", "new", "--trace", "trace")["faults"] == []
    answer = ask("diff", "old", "new", code=1)
    assert answer["first_different_step"] == 6
    assert answer["causes"] == ['stages[2].batch_columns was ["label"], and is ["good", "score"]']
    plan("none", **config_of(batch_columns=None, stages=stages(None)))
    assert "batch_columns.npy" not in files_of("none")
    build_plan(later, None, keep=("none", 3))


def test_a_changed_value_changes_the_steps_and_is_named():
    steps = plan("old", **config_of())["steps"]
    with pytest.raises(CheckFailedError, match=r"score.*a\.jsonl"):
        build_plan(config_of({7: {"score": 0.0}}), None, keep=("old", steps))


def test_a_later_source_of_floats_leaves_earlier_integers_as_they_were():
    sources = {
        "whole": write_jsonl("whole.jsonl", [{"tokens": [1, 1], "score": 3}]),
        "real": write_jsonl("real.jsonl", [{"tokens": [2, 2], "score": 0.5}]),
        "plain": write_jsonl("plain.jsonl", [{"tokens": [3, 3]}]),
    }
    run = [
        {"steps": 1, "mix": {"plain": 1}},
        {"steps": 1, "mix": {"whole": 1}, "batch_columns": "score"},
        {"steps": 1, "mix": {"real": 1}},
        {"steps": 1, "mix": {"whole": 1}},
    ]
    plan(sources=sources, stages=run, seq_len=2, global_batch_size=1)
    found = [(batch["score"].dtype, batch["score"].item()) for batch in list(Loader("plan"))[1:]]
    assert found == [("int64", 3), ("float32", 0.5), ("float32", 3)]


@pytest.mark.parametrize(
    ("changes", "columns", "message"),
    [
        ({7: {"score": None}}, ["good", "score"], r"a\.jsonl, record 7, has no value for 'score'"),
        ({7: {"score": 1e39}}, ["score"], r"a\.jsonl, record 7, has 1e\+39 for 'score'.* not fit float32"),
        ({n: {"id": 2**63 * (n == 9)} for n in range(60)}, ["id"], "record 9, .* not fit int64"),
        ({n: {"url": "x"} for n in range(60)}, ["url"], "'url' is text"),
        ({}, ["scores"], "scores.*score"),
        ({}, ["labels"], "'labels' is the name of an output"),
        ({}, ["step"], "'step' is the name of an output"),
    ],
)
def test_what_a_batch_cannot_carry_is_refused(changes, columns, message):
    with pytest.raises(PlanfeedError, match=message):
        plan(**config_of(changes, batch_columns=columns))
    assert not Path("plan").exists()


@pytest.mark.parametrize(("value", "message"), [(True, "Booleans in"), (2**24 + 1, "not fit float32")])
def test_sources_must_agree_on_a_type(value, message):
    sources = {"a": write_data(), "b": write_jsonl("b.jsonl", [{"tokens": [1, 2], "score": value}])}
    with pytest.raises(PlanfeedError, match=message):
        plan(**config_of(sources=sources, batch_columns=["score"]))


def test_a_null_in_a_record_that_is_left_out_does_no_harm():
    stage = {"epochs": 1, "exclude": [{"file": "a.jsonl", "records": [7]}]}
    plan(**config_of({7: {"score": None}}, stages=stage))
    check_values(Loader("plan", extra_outputs="slice_id"))


def test_the_sources_of_a_group_carry_them():
    sources = {"split": {"files": write_data(), "split_by": "good"}, "web/a": "a.jsonl", "web/b": "a.jsonl"}
    manifest = plan(**config_of(sources=sources, stages={"steps": 9, "mix": {"split": 1, "web": 1}}))
    loader = Loader("plan", extra_outputs=["slice_id", "slice_source"])
    check_values(loader)
    assert loader.sources == list(manifest["stages"][0]["mix"])
    for batch in loader:
        for number, is_good in zip(batch["slice_source"], batch["good"], strict=True):
            assert loader.sources[number].lower() in ("web/a", "web/b", f"split/{is_good}".lower())


def test_plans_of_fields_and_of_pairs_carry_them():
    records = [{"turns": [{"input_ids": [n + 3], "labels": [n + 3]}], "x": n, "y": n / 2} for n in range(4)]
    shape = {"global_batch_size": 4, "shuffle": False, "batch_columns": ["y"]}
    fields = [{"name": "x", "dtype": "i32"}]
    plan(sources={"a": write_jsonl("a.jsonl", records)}, fields=fields, **shape)
    assert Loader("plan").nth(0)["y"].tolist() == [0, 0.5, 1, 1.5]
    with pytest.raises(PlanfeedError, match="'x' is the name of an output"):
        plan(sources={"a": "a.jsonl"}, fields=fields, **shape | {"batch_columns": ["x"]})
    source = {"files": "a.jsonl", "turns": "turns"}
    plan(sources={"a": source}, layout="encoder_decoder", seq_len=4, eos=2, **shape)
    assert Loader("plan").nth(0)["y"].tolist() == [0, 0, 0.5, 0.5, 1, 1, 1.5, 1.5]


@pytest.mark.slow
def test_they_are_in_evaluations_rebuilds_locked_plans_and_bakes():
    config = config_of(holdout={"val": 0.3})
    plan(**config)
    build_plan(config, "val", holdout="val")
    build_lock(config, "run.lock")
    Path("a.jsonl").unlink()
    build_plan(config, "locked", locked="run.lock")
    build_plan("plan", "rebuilt")
    assert files_of("rebuilt") == files_of("plan")
    assert call("bake", "plan", "-o", "baked").code == 0
    shutil.rmtree(".planfeed/columns")
    for folder in ("plan", "val", "locked", "baked"):
        check_values(Loader(folder, extra_outputs="slice_id"))
    assert ask("verify", "baked", "--deep")["faults"] == []


@pytest.mark.slow
@pytest.mark.parametrize("reading", [{}, {"cache": "cache"}])
@pytest.mark.parametrize("fault", ["a value", "an unused cell", "another plan's", "cut short", "missing"])
def test_damage_is_refused(fault, reading):
    run = stages(["score"], list(TYPES))
    plan("other", **config_of({number: {"score": 9.5} for number in range(60)}, stages=run))
    plan(**config_of(stages=run))
    path = Path("plan/batch_columns.npy")
    if fault == "another plan's":
        shutil.copy("other/batch_columns.npy", path)
    elif fault == "cut short":
        path.write_bytes(path.read_bytes()[:-8])
    elif fault == "missing":
        path.unlink()
    else:
        np.load(path, mmap_mode="r+")[0, 0 if fault == "a value" else 2] ^= 1
    with pytest.raises(PlanfeedError, match=r"batch_columns\.npy"):
        Loader("plan", **reading).nth(0)
    assert "batch_columns.npy" in call("verify", "plan").out


def test_the_room_check_counts_them():
    config = config_of(stages=stages(list(TYPES), []), packing="none")
    size = 6 * (32 + 4 * (16 + 24 + 3 * 8))
    with pytest.raises(PlanfeedError, match=f"at least {size:,} bytes"):
        plan(**config, limits={"plan_bytes": size - 1})
    plan(**config, limits={"plan_bytes": size})


@pytest.mark.slow
def test_a_rank_imports_no_pyarrow():
    plan(**config_of())
    code = "from planfeed.executor import Loader; import sys; print(*Loader('plan').nth(0), *sys.modules)"
    run_python(code)  # This fills the kernel cache. To compile, numba imports whatever extends it.
    words = run_python(code).split()
    assert "score" in words
    assert "pyarrow" not in words
