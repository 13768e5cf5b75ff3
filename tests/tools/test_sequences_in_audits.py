"""What the audits say of records with several sequences: preference pairs, and split turns."""

import shutil
from pathlib import Path

import pytest
from support import plan, write_jsonl
from support.audits import answers, data_files
from support.chats import chat, write_tokenizer
from support.commands import ask, call
from support.preferences import EOS, as_record, plan_pairs, text_pairs

from planfeed.executor import Loader
from planfeed.tools import open_plan

both_packings = pytest.mark.parametrize("packing", ["best_fit", "none"])
PAIR = {"prompt": "why?", "chosen": "because", "rejected": "no"}


def plan_turns():
    """Qwen's template leaves out past reasoning, so each of the two responses has a sequence."""
    first, second = chat("what", "fine", reasoning_content="Paris"), chat("is", "42", reasoning_content="in")
    source = write_jsonl("data/chat.jsonl", [{"messages": first + second}] * 5)
    shape = {"seq_len": 64, "global_batch_size": 2, "drop_last": False}
    plan(sources={"chat": source}, tokenizer=write_tokenizer("qwen", "data/qwen"), split_turns=True, **shape)


@both_packings
def test_show_names_each_side_and_marks_its_answer(packing):
    plan_pairs([PAIR], packing=packing, global_batch_size=2)
    shown = open_plan("plan").show(0)
    chosen, rejected = shown["rows"][0]["slices"]
    assert (shown["pairs"], shown["rows"][1]["slices"]) == (1, [])
    assert (chosen["side"], chosen["tokens"], chosen["targets"]) == (
        "chosen",
        [*b"why?because", EOS],
        [[4, 12]],
    )
    assert (rejected["side"], rejected["tokens"], rejected["targets"]) == (
        "rejected",
        [*b"why?no", EOS],
        [[4, 7]],
    )
    printed = call("show", "plan", "--step", 0).out
    assert ": 1 pair\n" in printed
    assert "record 0  rejected  tokens 12:19\n    why?⟦no" in printed


@both_packings
def test_export_and_locate_give_the_place_of_each_side_in_its_batch(packing):
    pairs = text_pairs(30)
    plan_pairs(pairs, packing=packing, global_batch_size=8, micro_batch_size=2, mesh={"dp": 2})
    exported = open_plan("plan").slices().to_pylist()
    located = ask("locate", "plan", "--file", "0.jsonl")["places"]
    loaders = [Loader("plan", rank=rank) for rank in range(2)]
    for places in exported, located:
        assert [each["side"] for each in places] == ["chosen", "rejected"] * 30
        for each in places:
            batch = loaders[each["rank"]].batch(each["step"], each["micro_step"])
            tokens = as_record(pairs[each["record"]])[0][each["start"] : each["end"]]
            assert batch["input_ids"][each["batch_row"], each["column"] :][: len(tokens)].tolist() == tokens


@pytest.mark.parametrize("folder", ["plan", "baked"])
def test_a_search_finds_each_side_and_nothing_that_spans_the_two(folder):
    plan_pairs([PAIR])
    assert call("bake", "plan", "-o", "baked").code == 0
    write_jsonl("queries.jsonl", [{"tokens": each} for each in ([*b"why"], [*b"se", EOS], [EOS, *b"why"])])
    found = ask("locate", folder, "--queries", "queries.jsonl")
    places = [(each["query"], each["side"], each["start"]) for each in found["places"]]
    assert places == [(0, "chosen", 0), (1, "chosen", 9), (0, "rejected", 12)]
    assert [each["matches"] for each in found["queries"]] == [2, 1, 0]


def test_locate_says_why_a_pair_or_its_end_is_not_trained():
    long = PAIR | {"chosen": "b" * 30}
    for too_long, untrained in ("drop", [(0, 42)]), ("truncate", [(17, 35)]):
        plan_pairs([long, PAIR], seq_len=24, too_long=too_long)
        gaps = ask("locate", "plan", "--file", "0.jsonl")["not_trained"]
        assert [(each["start"], each["end"]) for each in gaps] == untrained
        assert {each["record"] for each in gaps} == {0}


@pytest.mark.slow
def test_show_gives_each_split_turn_with_its_own_reasoning():
    plan_turns()
    slices = [each for row in open_plan("plan").show(0)["rows"] for each in row["slices"]]
    assert slices
    for each in slices:
        ((start, end),) = each["target_characters"]
        assert ("in\n</think>" if each["start"] else "Paris\n</think>") in each["text"][start:end]
        assert (each["sequence"], each["sequences"]) == (1 if each["start"] else 0, 2)
        label = f"record {each['record']}  sequence {each['sequence'] + 1} of 2  tokens {each['start']}:"
        assert label in call("show", "plan", "--step", 0).out


@pytest.mark.parametrize(
    ("packing", "words", "cells"),
    [
        ("best_fit", "sequences together", ["1", "19.0", "19"]),
        ("none", "sequences apart", ["2", "9.5", "12"]),
    ],
)
def test_the_summary_and_the_report_measure_pairs_as_they_must_fit(packing, words, cells):
    plan_pairs([PAIR], packing=packing)
    assert "with 1.0 pairs a step" in call("info", "plan").out
    assert call("report", "plan", "-o", "report.html").code == 0
    page = Path("report.html").read_text()
    assert words in page
    assert "".join(f"<td>{cell}</td>" for cell in cells) in page


PLANS = {
    "packed pairs": lambda: plan_pairs(text_pairs(20), too_long="truncate", seq_len=40),
    "unpacked pairs": lambda: plan_pairs(text_pairs(20), packing="none", columns=["margin"]),
    "turns": plan_turns,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PLANS)
def test_a_baked_plan_answers_alike_without_its_store(kind):
    PLANS[kind]()
    expected = answers("plan", data_files())
    assert call("bake", "plan", "-o", "baked").code == 0
    shutil.rmtree(".planfeed")
    assert answers("baked", data_files()) == expected


@pytest.mark.parametrize("kind", PLANS)
def test_xtuner_would_tokenize_them_otherwise_so_they_are_not_exported_for_it(kind):
    PLANS[kind]()
    answer = call("export", "plan", "--to", "xtuner", "-o", "packs")
    assert (answer.code, Path("packs").exists()) == (2, False)
    assert "one sequence of each record" in answer.err
