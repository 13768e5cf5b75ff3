"""What `planfeed plan` says of a plan that may not be what its user meant."""

import json
from pathlib import Path

import pytest
from support import numbered, steps_of, tokens_in, write_jsonl, write_tokens
from support.commands import call


def planned(*flags, **config):
    Path("run.json").write_text(json.dumps({"seq_len": 1000, "global_batch_size": 1} | config))
    return call("plan", "run.json", "-o", "plan", "--force", *flags)


def test_a_window_that_cannot_fill_a_row_is_noted_and_the_remedy_works():
    sources = {"a": write_tokens("a.jsonl", [[1, 2]] * 4000)}
    out = planned(sources=sources, pack_window=125).out
    assert "padding      75.000%" in out
    assert "a: a row of 1,000 holds about 500 of its records, and only 125 are packed at once" in out
    assert "Raise `pack_window` to about 4,000" in out
    out = planned(sources=sources, pack_window=4000).out
    assert "padding      0.000%" in out
    assert "pack_window" not in out


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"where": {"a": "score == 0"}}, {"exclude": [{"where": "score > 0"}]}])
def test_a_stage_that_leaves_little_of_a_window_is_noted_and_the_remedy_works(keys):
    records = [{"tokens": [1] * 10, "score": number % 20} for number in range(4000)]
    stages = [{"steps": 1, "mix": {"a": 1}}, {"name": "best", "steps": 10, "mix": {"a": 1}} | keys]
    config = {"sources": {"a": write_jsonl("a.jsonl", records)}, "stages": stages}
    out = planned(**config, pack_window=500).out
    assert "only 25 are packed at once, as stage best leaves out the rest of each 500" in out
    assert "Raise `pack_window` to about 4,000" in out
    assert "pack_window" not in planned(**config, pack_window=4000).out


def test_a_narrow_shuffle_is_named_too():
    out = planned(sources={"a": write_tokens("a.jsonl", [[1, 2]] * 4000)}, shuffle={"window": 125}).out
    assert "Raise `pack_window` and the shuffle's `window`" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "keys"),
    [
        ([2] * 100, {}),  # The source is small.
        ([2] * 400, {"packing": "none"}),
        ([2] * 400, {"packing": "concat"}),
        ([2] * 400, {"align": 100, "pack_window": 120}),
        ([600] * 20, {"pack_window": 1}),  # No two fit in a row.
        ([400] * 20, {"pack_window": 2}),
        ([100] * 250, {"global_batch_size": 64, "drop_last": False}),  # The step has empty rows.
    ],
)
def test_padding_of_another_cause_is_not_blamed_on_the_window(lengths, keys):
    answer = planned(
        **{"sources": {"a": write_tokens("a.jsonl", numbered(lengths))}, "pack_window": 125} | keys
    )
    assert not answer.code
    assert "padding      0.000%" not in answer.out
    assert "pack_window" not in answer.out


def test_an_evaluation_goes_on_without_a_source_whose_records_are_all_too_long():
    config = {"seq_len": 8, "too_long": "drop", "holdout": {"val": 0.5}}
    short, long = (
        write_tokens("a.jsonl", numbered([4] * 40)),
        write_tokens("b.jsonl", numbered([9] * 8, 1000)),
    )
    assert not planned("--holdout", "val", sources={"short": short}, **config).code
    alone = tokens_in(steps_of())
    answer = planned("--holdout", "val", sources={"long": long, "short": short}, **config)
    assert tokens_in(steps_of()) == alone
    assert "long: nothing of it is evaluated" in answer.out
    account = json.loads(Path("plan/plan.json").read_text())["sources"]["long"]
    assert (account["unread"], sum(account["dropped"].values())) == (0, 72)
    assert account["dropped"]["too_long"]
    assert not call("plan", "plan", "-o", "again").code

    assert "an epoch has no rows" in planned(sources={"long": long, "short": short}, **config).err
    assert "all its records are longer" in planned("--holdout", "val", sources={"long": long}, **config).err


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("source", "stage"),
    [
        ({"where": "score > 1"}, {}),
        ({"split_by": "score"}, {}),
        ({}, {"where": {"a": "score > 1"}}),
        ({}, {"exclude": [{"where": "score < 2"}]}),
    ],
)
def test_files_without_a_value_of_a_column_are_noted(suffix, source, stage):
    files = [[("score", 2), ("score", None)], [("quality", 2)], [("score", None)]]
    for number, cells in enumerate(files):
        write_jsonl(f"{number}.jsonl", [{"text": "x", name: value} for name, value in cells])
        rows = "".join(f"x,{value or ''}\n" for _, value in cells)
        Path(f"{number}.csv").write_text(f"text,{cells[0][0]}\n{rows}")
    config = {"tokenizer": "bytes", "stages": [{"steps": 1} | stage]}
    note = (
        f"a: the column 'score' is missing or all null in 2 of the 3 files of sources.a, such as 1.{suffix}"
    )
    assert note in planned(sources={"a": {"files": f"?.{suffix}"} | source}, **config).out
    assert note in call("plan", "plan", "-o", "rebuilt").out
    answer = planned(sources={"a": {"files": f"0.{suffix}"} | source}, **config)
    assert answer.code == 0
    assert "all null" not in answer.out
