"""`extra_outputs=`, and the outputs that say which records a batch holds."""

import pickle
from random import Random

import numpy as np
import pytest
from support import ROOT, as_lists, numbered, plan, write_jsonl, write_tokens
from support.commands import ask
from support.oracle import planned_steps
from support.random_runs import plan_leniently, random_run, random_single_record_run

from planfeed.executor import Loader
from planfeed.executor.collate.outputs import offered_outputs
from planfeed.formats import PlanfeedError
from planfeed.formats.plan.batch_columns import OUTPUT_NAMES
from planfeed.formats.plan.directory import read_manifest

SLICE_OUTPUTS = ["slice_id", "slice_source", "record_ids"]
SCALARS = ["step", "ends_step", "loss_tokens", "loss_scale"]


def plan_two_sources(output="plan", order="ab"):
    files = {"a": write_tokens("a.jsonl", numbered([3, 2])), "b": write_tokens("b.jsonl", numbered([4], 11))}
    stage = {"steps": 1, "mix": {"a": 1, "b": 1}}
    sources = {name: files[name] for name in order}
    plan(output, sources=sources, stages=stage, seq_len=6, global_batch_size=2, shuffle=False)


def test_extra_outputs_follow_the_defaults_and_survive_pickling():
    plan_two_sources(order="ba")
    loader = pickle.loads(pickle.dumps(Loader("plan", extra_outputs=[*SLICE_OUTPUTS, "labels", *SCALARS])))
    assert loader.outputs == ("input_ids", "labels", "position_ids", *SLICE_OUTPUTS, *SCALARS)
    assert loader.sources == ["b", "a"]
    (batch,) = map(as_lists, loader)
    assert batch["input_ids"] == [[11, 12, 13, 14, 0, 0], [1, 2, 3, 4, 5, 0]]
    assert batch["slice_id"] == [[0, 0, 0, 0, -1, -1], [1, 1, 1, 2, 2, -1]]
    assert batch["slice_source"] == [0, 1, 1]
    assert batch["record_ids"] == [[0, 0], [1, 0], [1, 1]]
    assert [batch[name] for name in SCALARS] == [0, True, 6, 1 / 6]
    assert Loader("plan", outputs="labels", extra_outputs="step").outputs == ("labels", "step")


@pytest.mark.parametrize("extra", [["slice_ids"], ["seq_idx"], 5])
def test_an_unknown_extra_output_is_refused(extra):
    plan_two_sources()
    with pytest.raises(PlanfeedError, match="extra_outputs"):
        Loader("plan", extra_outputs=extra)


def test_a_subclass_may_have_sources_of_its_own():
    plan_two_sources()
    loader = Loader("plan")
    loader.sources = "mine"
    assert pickle.loads(pickle.dumps(loader)).sources == "mine"


FORMS = [
    {"trim": True, "padding_side": "left"},
    {"flatten": True, "dtype": "int32"},
    {"context_split": "zigzag", "context_rank": 1, "context_size": 2},
    {"context_split": "contiguous", "context_rank": 0, "context_size": 2, "flatten": True},
    {"check_tokens": True},
    {"cache": "cache", "flatten": True},
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_each_token_leads_to_its_record_in_every_form_of_batch(seed):
    data, config = random_run(Random(seed))
    plan_leniently(config)
    origins = {
        token: [source, shard, record]
        for shard, (source, records) in enumerate(data.shards(config))
        for record, (tokens, _) in enumerate(records)
        for token in tokens
    }
    form = FORMS[seed % len(FORMS)]
    extra = [*SLICE_OUTPUTS, "attention_mask", "sequence_id"]
    loader = Loader("plan", extra_outputs=extra, data_rank=2, data_parallel_size=3, uneven="pad", **form)
    whole = Loader("plan", extra_outputs=extra, data_rank=0, data_parallel_size=3, uneven="pad", **form)
    for batch in [*loader, *whole]:
        assert {batch[name].dtype.name for name in SLICE_OUTPUTS} == {form.get("dtype", "int64")}
        assert np.array_equal(batch["slice_id"] < 0, batch["sequence_id"] < 0)
        is_token = batch["attention_mask"] == 1
        slices = batch["slice_id"][is_token]
        found = np.column_stack([batch["slice_source"], batch["record_ids"]])[slices]
        assert found.tolist() == [origins[token] for token in batch["input_ids"][is_token].tolist()]
        assert (np.diff(slices) >= 0).all()
        if "context_split" not in form:
            assert set(slices.tolist()) == set(range(len(batch["record_ids"])))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fields", "encoder_decoder"])
@pytest.mark.parametrize("seed", range(4))
def test_rows_of_one_record_have_slices_too(layout, seed):
    _, config = random_single_record_run(Random(seed), layout)
    plan_leniently(config | {"mesh": {"dp": 2}})
    form = {} if layout == "fields" else {"trim": True, "padding_side": "left"}
    loader = Loader("plan", extra_outputs=SLICE_OUTPUTS, data_rank=0, data_parallel_size=1, **form)
    for batch, rows in zip(loader, planned_steps("plan"), strict=True):
        slices = [each for row in rows for each in row]
        assert batch["record_ids"].tolist() == [[shard, record] for shard, record, *_ in slices]
        assert batch["slice_source"].tolist() == [shard for shard, *_ in slices]  # one file a source
        firsts = np.array([sum(map(len, rows[:at])) if row else -1 for at, row in enumerate(rows)])
        expected = firsts if layout == "fields" else np.where(batch["attention_mask"], firsts[:, None], -1)
        assert batch["slice_id"].tolist() == expected.tolist()
    assert offered_outputs(read_manifest("plan")).keys() - {"first"} <= OUTPUT_NAMES


def test_no_column_may_have_the_name_of_a_packed_output():
    plan_two_sources()
    assert offered_outputs(read_manifest("plan")).keys() <= OUTPUT_NAMES


def test_a_released_plan_gives_them():
    folder = ROOT / "tests/released/1"
    options = {"extra_outputs": SLICE_OUTPUTS, "data_rank": 0, "data_parallel_size": 1}
    for name in ("plan", "baked"):
        batches = Loader(folder / name, **options)
        found = [pair for batch in batches for pair in batch["record_ids"].tolist()]
        assert found == np.load(folder / name / "samples.npy")[:, :2].tolist()


def test_a_trace_survives_a_plan_that_renumbers_sources_and_shards():
    plan_two_sources("old")
    plan(
        "new",
        sources={"new": write_tokens("new.jsonl", [[7, 8]]), "a": "a.jsonl", "b": "b.jsonl"},
        stages=[{"steps": 1, "mix": {"a": 1, "b": 1}}, {"steps": 1, "mix": {"new": 1}}],
        seq_len=6,
        global_batch_size=2,
        shuffle=False,
    )
    (before,) = Loader("old", extra_outputs=[*SLICE_OUTPUTS, *SCALARS], trace="trace")
    assert (Loader("new", outputs="record_ids").nth(0)["record_ids"] != before["record_ids"]).any()
    assert ask("verify", "new", "--trace", "trace")["faults"] == []


def test_a_field_hides_an_output_of_its_name_and_is_traced():
    names = ["record_ids", "slice_source", "slice_id", "step"]
    fields = [{"name": name, "from": "value", "dtype": "i32"} for name in names]
    plan(sources={"a": write_jsonl("a.jsonl", [{"value": 7}])}, fields=fields, global_batch_size=1)
    (batch,) = Loader("plan", trace="trace")
    assert as_lists(batch) == {name: [7] for name in names} | {"row_mask": [True]}
    assert ask("verify", "plan", "--trace", "trace")["faults"] == []
