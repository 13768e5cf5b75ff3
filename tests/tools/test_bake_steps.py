"""`planfeed bake --steps`: a baked plan that holds the tokens of only some steps."""

import json
import shutil
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support import as_lists, numbered, plan_records, write_jsonl
from support.audits import files_under
from support.commands import ask, call
from support.random_runs import plan_leniently, random_run

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.tools.baking import parts as bake_parts

RECORDS = numbered([8] * 80)  # A record fills a row, so the plan has 20 steps.


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(bake_parts, "PART_BYTES", 1000)


@pytest.fixture
def baked():
    """Steps 5:12, whose ends both lie inside a part."""
    plan_records(RECORDS, seq_len=8, global_batch_size=4, micro_batch_size=2)
    result = bake("baked", "5:12")
    rows_per_part = ask("info", "baked")["baked"]["rows_per_part"]
    assert 20 % rows_per_part
    assert 48 // rows_per_part > 20 // rows_per_part + 1
    return result


def bake(output, steps, *options, source="plan"):
    return ask("bake", source, "-o", output, "--steps", steps, *options)


def refusal(*arguments):
    answer = call(*arguments)
    assert answer.code == 2, answer
    return answer.err


def tokens_in(folder):
    return b"".join(path.read_bytes() for path in sorted(Path(folder, "tokens").iterdir()))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_steps_of_a_random_plan_are_those_of_its_whole_bake(seed):
    random = Random(seed)
    manifest = plan_leniently(random_run(random)[1])
    first, end = sorted(random.sample(range(manifest["steps"] + 1), 2))
    assert bake("baked", f"{first}:{end}")["fingerprint"] == manifest["fingerprint"]
    assert call("bake", "plan", "-o", "whole").code == 0
    pieces = [f"{a}:{b}" for a, b in [(0, first), (first, end), (end, manifest["steps"])] if a < b]
    for piece in pieces:
        bake(f"cut {piece}", piece, source="whole")
    assert b"".join(tokens_in(f"cut {piece}") for piece in pieces) == tokens_in("whole")
    assert files_under(f"cut {first}:{end}") == files_under("baked")
    assert ask("verify", "baked", "--deep")["ok"]

    mesh = {"data_rank": random.randrange(3), "data_parallel_size": 3, "uneven": "pad"}
    expected, loader = Loader("plan", **mesh), Loader("baked", **mesh)
    expected.seek(first)
    loader.load_state_dict(expected.state_dict())
    count = sum(map(loader.micro_steps, range(first, end)))
    assert list(map(as_lists, islice(loader, count))) == list(map(as_lists, islice(expected, count)))
    assert loader.state_dict() == expected.state_dict()


@pytest.mark.slow
def test_only_those_steps_are_written_and_all_steps_are_a_whole_bake(baked):
    rows = np.concatenate([batch["input_ids"] for batch in Loader("plan")])
    assert tokens_in("baked") == rows[20:48].astype("<u2").tobytes()
    assert baked["notes"] == ["It has only steps 5:12, of 20. A loader refuses the rest."]
    for output, steps in [("late", "15:"), ("early", ":3"), ("all", "0:20")]:
        bake(output, steps)
    assert [ask("info", each)["baked"].get("steps") for each in ("late", "early")] == [[15, 20], [0, 3]]
    assert call("bake", "plan", "-o", "whole").code == 0
    assert files_under("all") == files_under("whole")
    assert list(json.loads(files_under("whole")["plan.json"])["baked"]) == ["rows_per_part"]


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [0, 4])
def test_a_loader_refuses_the_other_steps_by_name(baked, prefetch):
    loader, whole = Loader("baked", prefetch=prefetch), Loader("plan")
    assert (len(loader), loader.num_steps) == (40, 20)
    for step, attempt in [
        (0, lambda: next(iter(loader))),
        (4, lambda: loader.seek(4)),
        (12, lambda: loader.seek(12)),
        (4, lambda: loader.seek(batch=9)),
        (4, lambda: loader.load_state_dict(whole.state_dict(after=8))),
        (4, lambda: loader.load_state_dict(whole.state_dict(after=9))),
        (13, lambda: loader.load_state_dict(whole.state_dict(after=26))),
        (19, lambda: loader.batch(19)),
    ]:
        with pytest.raises(PlanfeedError, match=f"Step {step} is not baked: .*baked .* only steps 5:12"):
            attempt()

    loader.load_state_dict(whole.state_dict(after=11))
    batches = iter(loader)
    assert [as_lists(next(batches)) for _ in range(13)] == [as_lists(whole.nth(n)) for n in range(11, 24)]
    with pytest.raises(PlanfeedError, match="Step 12 is not baked"):
        next(batches)
    assert loader.state_dict() == whole.state_dict(after=24)


def test_a_loop_that_reaches_the_plans_end_ends_and_the_next_is_refused(baked):
    bake("late", "18:")
    loader = Loader("late")
    loader.seek(18)
    assert [batch.step for batch in loader] == [18, 18, 19, 19]
    with pytest.raises(PlanfeedError, match=r"Step 0 is not baked.*seek\(18\)"):
        list(loader)
    loader.load_state_dict(Loader("plan").state_dict(after=40))
    assert list(loader) == []


@pytest.mark.slow
def test_the_audits_say_which_steps_there_are(baked):
    assert "only steps 5:12" in call("info", "baked").out
    verdict = ask("verify", "baked", "--deep")
    assert verdict["ok"]
    assert "only steps 5:12" in verdict["notes"][0]["message"]
    assert ask("diff", "plan", "baked")["same"]
    assert ask("show", "baked", "--step", 11) == ask("show", "plan", "--step", 11)
    assert "Step 12 is not baked" in refusal("show", "baked", "--step", 12)
    assert ask("locate", "baked", "--file", "data.jsonl") == ask("locate", "plan", "--file", "data.jsonl")

    queries = [{"tokens": Loader("plan").batch(step)["input_ids"][0].tolist()} for step in (4, 5, 11, 12)]
    search = ["locate", "baked", "--queries", write_jsonl("queries.jsonl", queries)]
    assert [each["step"] for each in ask(*search)["places"]] == [5, 11]
    assert "the trained tokens in steps 5:12" in call(*search).out

    assert ask("fetch", "baked", "--cache", "cache")["steps"] == [5, 12]
    assert "was baked with 5:12" in refusal("fetch", "baked", "--cache", "cache", "--steps", "4:8")

    last = max(Path("baked/tokens").iterdir())
    last.write_bytes(last.read_bytes()[:-1] + b"\xff")
    assert "row 47 does not match" in ask("verify", "baked", "--deep", code=1)["faults"][0]["message"]


@pytest.mark.slow
def test_a_trace_is_replayed_from_the_bakes_that_hold_its_steps(baked):
    bake("early", ":5")
    list(islice(Loader("early", trace="trace"), 10))
    loader = Loader("baked", trace="trace")
    loader.seek(5)
    list(islice(loader, 14))
    assert ask("verify", "baked", "--trace", "trace", "--earlier", "early")["ok"]
    assert "step 0 is not baked. Name a plan" in call("verify", "baked", "--trace", "trace").out


@pytest.mark.slow
def test_shares_and_resumed_bakes_keep_to_their_steps(baked):
    assert not bake("shared", "5:12", "--share", "1/2")["finished"]
    assert "other steps" in refusal("bake", "plan", "-o", "shared")
    assert "other steps" in refusal("bake", "plan", "-o", "shared", "--steps", "5:13", "--share", "0/2")
    assert bake("shared", "5:12")["parts_written"] == baked["parts"] // 2
    assert files_under("shared") == files_under("baked")

    assert bake("baked", "5:12")["parts_written"] == 0
    assert "holds steps 5:12 of this plan, and not steps 0:20" in refusal("bake", "plan", "-o", "baked")
    bake("baked", "2:", "--force")
    assert ask("info", "baked")["baked"]["steps"] == [2, 20]


@pytest.mark.slow
def test_a_copy_has_the_same_steps_or_fewer(baked):
    bake("expected", "7:12")
    shutil.rmtree("plan")
    assert call("bake", "baked", "-o", "copy").code == 0
    assert files_under("copy") == files_under("baked")
    bake("fewer", "7:", source="baked")
    assert files_under("fewer") == files_under("expected")
    assert "was baked with 5:12" in refusal("bake", "baked", "-o", "more", "--steps", "5:13")


@pytest.mark.slow
@pytest.mark.parametrize("steps", ["5", "a:b", "-1:", "3:3", "9:4", "20:", ":21"])
def test_steps_that_the_plan_lacks_are_refused(baked, steps):
    assert "--steps" in refusal("bake", "plan", "-o", "other", "--steps", steps)
    assert not Path("other").exists()
