"""Skipping steps, excluding and holding out data, and the guard that the past is kept."""

import shutil
from pathlib import Path

import pytest
from support import numbered, plan, plan_records, run, steps_of, tokens_in, write_jsonl, write_tokens

from planfeed.executor import Loader
from planfeed.formats import CheckFailedError, PlanfeedError
from planfeed.planner import build_plan

SHAPE = {"seq_len": 8, "global_batch_size": 2}
RECORDS = numbered([3, 5, 11, 2] * 15)


@pytest.mark.parametrize(
    ("skips", "gone"), [([[4, 6]], {4, 5}), ([[7, 9], [0, 1], [2, 4], [3, 5], [5, 6]], {0, 2, 3, 4, 5, 7, 8})]
)
def test_skips_are_numbered_as_in_the_run_without_them(skips, gone):
    stages = [{"steps": 5, "mix": {"data": 1}}, {"steps": 5, "mix": {"data": 1}, "seq_len": 4}]
    plan_records(RECORDS, "whole", stages=stages, **SHAPE)
    account = plan_records(RECORDS, stages=stages, skip_steps=skips, **SHAPE)["sources"]["data"]
    whole = steps_of("whole")
    assert steps_of() == [step for number, step in enumerate(whole) if number not in gone]
    assert account["dropped"] == {"skip_steps": len(tokens_in([whole[number] for number in gone]))}


def test_a_checkpoint_from_before_a_spike_loads_and_one_from_after_does_not():
    plan_records(RECORDS, "whole", **SHAPE)
    plan_records(RECORDS, skip_steps=[[4, 6]], **SHAPE)
    Loader("plan").load_state_dict(Loader("whole").state_dict(after=4))
    with pytest.raises(PlanfeedError, match="other steps before step 5"):
        Loader("plan").load_state_dict(Loader("whole").state_dict(after=5))


def test_a_stage_that_is_skipped_whole_can_still_be_sought():
    stages = [{"name": name, "steps": 2} for name in "abc"]
    plan_records(RECORDS, stages=stages, mix={"data": 1}, skip_steps=[[2, 4]], **SHAPE)
    loader = Loader("plan")
    loader.seek(stage="b")
    assert [(batch.step, batch.stage) for batch in loader] == [(2, "c"), (3, "c")]


@pytest.mark.parametrize(
    ("skips", "message"),
    [([[3, 7]], "past the end of the run, which has 6"), ([[0, 6]], "all 6 steps"), ([[2, 2]], "half-open")],
)
def test_a_skip_that_makes_no_sense_is_refused(skips, message):
    with pytest.raises(PlanfeedError, match=message):
        plan_records(RECORDS, stages=[{"steps": 6}], skip_steps=skips, **SHAPE)


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["best_fit", "concat"])
@pytest.mark.parametrize("pack_window", [7, 1000])
def test_excluded_data_is_left_out_from_its_stage_on(packing, pack_window):
    good, bad = numbered([3, 5, 11, 2] * 10), numbered([4] * 20, 1000)
    config = {
        "sources": {"s": {"files": [write_tokens("good.jsonl", good), write_tokens("bad/1.jsonl", bad)]}},
        "mix": {"s": 1},
        "packing": packing,
        "pack_window": pack_window,
        "drop_last": False,
        **SHAPE,
    }
    plan(stages=[{"steps": 4}], **config)
    before = steps_of()
    exclude = ["bad/*.jsonl", {"file": "good.jsonl", "records": [2, 5]}]
    manifest = plan(stages=[{"steps": 4}, {"epochs": 1, "exclude": exclude}, {"epochs": 1}], **config)

    out, last = set(tokens_in([bad, good[2], good[5]])), manifest["stages"][2]["first_step"]
    kept = set(tokens_in(good)) - out
    assert steps_of()[:4] == before
    assert sorted(tokens_in(steps_of()[4:last])) == sorted(kept - set(tokens_in(before)))
    assert sorted(tokens_in(steps_of()[last:])) == sorted(kept)
    assert manifest["sources"]["s"]["dropped"] == {
        "exclude": 2 * len(out) - len(out & set(tokens_in(before)))
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("other.jsonl", "no source reads"),
        ("typo.jsonl", "no file matches"),
        ({"file": "data.jsonl", "records": [60]}, "no record 60"),
    ],
)
def test_an_exclusion_that_names_nothing_is_refused(entry, message):
    write_tokens("other.jsonl", [[1]])
    with pytest.raises(PlanfeedError, match=rf"stages\[0\].exclude\[0\]: .*{message}"):
        plan_records(RECORDS, stages=[{"epochs": 1, "exclude": [entry]}], **SHAPE)


def parts(files, holdout, **config):
    """The tokens of the training plan and of each evaluation plan."""
    config = {"sources": {"s": {"files": files}}, "holdout": holdout, "drop_last": False, **SHAPE, **config}
    found = {}
    for name in (None, *holdout):
        build_plan(config, "plan", holdout=name, force=True)
        found[name] = tokens_in(steps_of())
    return found


def test_held_out_records_are_in_exactly_one_plan_and_in_order():
    found = parts(write_tokens("a.jsonl", numbered([2] * 2000)), {"val": 0.1, "test": 0.05}, packing="concat")
    assert sorted(tokens_in(list(found.values()))) == list(range(1, 4001))
    assert found["val"] == sorted(found["val"])
    assert 150 < len(found["val"]) / 2 < 250
    assert 65 < len(found["test"]) / 2 < 135


def test_the_holdout_depends_on_neither_seed_paths_other_files_nor_later_holdouts():
    val = parts(write_tokens("a.jsonl", numbered([2] * 200)), {"val": 0.2})["val"]
    files = [
        write_tokens("first.jsonl", numbered([2] * 50, 1000)),
        str(shutil.move("a.jsonl", "moved.jsonl")),
    ]
    again = parts(files, {"val": 0.2, "test": 0.1}, seed=9)
    assert [token for token in again["val"] if token < 1000] == val


def test_an_input_of_one_long_record_gives_up_its_tail():
    found = parts(write_tokens("a.jsonl", numbered([100])), {"val": 0.1, "test": 0.2}, packing="concat")
    assert sorted(found[None]) == list(range(1, 71))
    assert (found["test"], found["val"]) == (list(range(71, 91)), list(range(91, 101)))


def test_a_tail_that_one_input_holds_out_is_not_trained_through_another():
    book, other = write_tokens("book.jsonl", numbered([100])), write_tokens("other.jsonl", [[1]])
    with pytest.raises(PlanfeedError, match="would train on that tail"):
        plan(sources={"a": book, "b": {"files": [book, other]}}, holdout={"val": 0.1}, **SHAPE)


def test_a_small_sample_may_by_chance_be_all_excluded():
    files = [write_tokens(f"{n}.jsonl", [[n] * 8] * 5) for n in (1, 2)]
    plan(
        sources={"s": {"files": files, "choose": 1}}, stages=[{"steps": 20, "exclude": ["1.jsonl"]}], **SHAPE
    )
    assert set(tokens_in(steps_of())) == {2}


def test_an_evaluation_plan_ignores_the_runs_length_weights_and_repeats():
    sources = {
        "a": {"files": write_tokens("a.jsonl", numbered([2] * 99)), "repeat": 3},
        "b": write_tokens("b.jsonl", [[900], [901]]),
    }
    config = {
        "sources": sources,
        "holdout": {"val": 0.1},
        "skip_steps": [[0, 1]],
        "checks": {"max_padding": 0},
        **SHAPE,
    }
    build_plan(config | {"stages": [{"steps": 999, "mix": {"b": 1}}]}, "plan", holdout="val")
    tokens = [token for token in tokens_in(steps_of()) if token < 900]
    assert tokens == parts("a.jsonl", {"val": 0.1})["val"]
    with pytest.raises(PlanfeedError, match="no holdout named 'vall'. Did you mean 'val'"):
        build_plan(config, "plan", holdout="vall")


@pytest.fixture
def running():
    """The config of a plan in `old`."""
    for number in range(2):
        write_tokens(f"web/{number}.jsonl", numbered([3, 5, 11] * 9, 1000 * number))
    sources = {"web": "web/*.jsonl", "code": write_tokens("code.jsonl", RECORDS)}
    config = {"sources": sources, "stages": [{"steps": 20, "mix": {"web": 1, "code": 1}}], **SHAPE}
    plan("old", **config)
    return config


def test_keep_accepts_a_change_after_the_step(running):
    stages = [running["stages"][0] | {"steps": 12}, {"steps": 5, "mix": {"web": 1}, "seq_len": 16}]
    assert build_plan(running | {"stages": stages, "mesh": {"dp": 2}}, "new", keep=("old", 12)).steps == 17
    with pytest.raises(CheckFailedError, match=r"(?s)step 12 changes.*stages\[0\].steps was 20, and is 12"):
        build_plan(running | {"stages": stages}, "newer", keep=("old", 13))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed was 0, and is 1"),
        ({"pad_id": 1}, "pad_id was 0, and is 1"),
        ({"min_tokens": 4}, "sources.web.min_tokens was 1, and is 4"),
        ({"skip_steps": [[3, 4]]}, "skip_steps was [], and is [[3, 4]]"),
        ({"stages": [{"steps": 20, "mix": {"web": 2, "code": 1}}]}, "stages[0].mix.web was 1, and is 2"),
        ({"stages": [{"steps": 9, "mix": {"web": 1, "code": 1}}]}, "the new plan ends at step 9"),
        (lambda: write_tokens("web/2.jsonl", [[7]]), "web/2.jsonl is new, which reshuffles the source"),
        (lambda: write_tokens("web/1.jsonl", [[7]]), "web/1.jsonl gives other tokens"),
        (lambda: Path("web/1.jsonl").unlink(), "web/1.jsonl is gone"),
        (lambda: Path("web/0.jsonl").rename("web/9.jsonl"), "its files come in another order"),
    ],
)
def test_keep_names_what_changed_the_past_and_writes_nothing(running, change, cause):
    if callable(change):
        change()
    with pytest.raises(CheckFailedError) as failure:
        build_plan(running | ({} if callable(change) else change), "new", keep=("old", 10))
    assert cause in str(failure.value)
    assert {path.name for path in Path().iterdir()} == {".planfeed", "web", "code.jsonl", "old"}


@pytest.mark.slow
def test_keep_exits_1_and_a_dry_run_writes_no_plan(running):
    write_jsonl("run.json", [running])
    changed = run("plan", "run.json", "-o", "new", "--seed", "1", "--keep", "old:10")
    assert (changed.returncode, "seed was 0, and is 1" in changed.stderr) == (1, True)
    dry = run("plan", "run.json", "-o", "new", "--dry-run", "--keep", "old:20")
    assert (dry.returncode, dry.stdout) == (0, run("info", "old").stdout)
    assert all(word in dry.stdout for word in ("steps", "epochs", "plan size"))
    assert not Path("new").exists()
