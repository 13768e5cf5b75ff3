"""`locate`: files of queries, the untrained parts of records, and its memory."""

import gzip
import json
import os
import tracemalloc
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import numbered, plan, plan_records, steps_of, tokens_in, write_jsonl, write_megatron
from support.commands import ask, call
from support.data_files import mds

from planfeed.executor import view
from planfeed.tools.audit.locate import locator, spill

TEXTS = ['say "two", then', "1984", "absent"]
FOUND = [(TEXTS[0], 1), (TEXTS[1], 1), (TEXTS[2], 0)]
IDS = [list(text.encode()) for text in TEXTS]
CSV = 'id,{}\n0,"say ""two"", then"\n1,1984\n2,absent\n'


@pytest.fixture
def planned():
    source = write_jsonl("data.jsonl", [{"text": 'They say "two", then 1984.'}])
    plan(sources={"s": source}, tokenizer="bytes", seq_len=32, global_batch_size=1)


def searched(*flags):
    return [
        (each["query"], each["matches"]) for each in ask("locate", "plan", "--queries", *flags)["queries"]
    ]


def lines(values):
    return "".join(json.dumps(each) + "\n" for each in values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("q.json", json.dumps([{"text": text} for text in TEXTS], indent=1), None),
        ("q.json", json.dumps(TEXTS), None),
        ("q.ndjson", lines({"text": text} for text in TEXTS), None),
        ("q.jsonl", lines(TEXTS), None),
        ("q.jsonl.gz", lines({"text": "no", "item": {"q": text}} for text in TEXTS), "item.q"),
        ("q.csv", CSV.format("text"), None),
        ("q.csv", CSV.format("question"), "question"),
        ("q.txt.gz", "\n\n".join(TEXTS), None),
        ("queries", lines({"q": text} for text in TEXTS), "q"),
        ("queries", "\r\n\u3000\r\n".join(TEXTS), None),
    ],
)
def test_queries_are_the_records_of_any_text_format(planned, name, content, column):
    Path(name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    assert searched(name, *(["--column", column] if column else [])) == FOUND


def test_queries_may_be_token_ids(planned):
    expected = list(zip(IDS, [1, 1, 0], strict=True))
    pq.write_table(pa.table({"input_ids": IDS, "question": TEXTS}), "q.parquet")
    assert searched("q.parquet") == expected
    assert searched("q.parquet", "--column", "question") == FOUND
    assert searched(mds("q", [{"input_ids": ids} for ids in IDS]) + "/shard.00000.mds") == expected
    Path("q.tsv").write_text("".join(f"{each}\n" for each in ["ids", *IDS]))
    assert searched("q.tsv", "--column", "ids") == expected
    assert searched(write_megatron("q", [[ids] for ids in IDS])) == expected
    np.save("q.npy", np.array([IDS[1], IDS[2][:4]], np.uint16))
    assert searched("q.npy") == [expected[1], (IDS[2][:4], 0)]
    mixed = write_jsonl("q.jsonl", [{"text": TEXTS[0]}, {"text": None, "tokens": IDS[1]}, TEXTS[2]])
    assert searched(mixed) == [FOUND[0], expected[1], FOUND[2]]


@pytest.mark.parametrize("content", ["\n".join(TEXTS), lines({"text": text} for text in TEXTS)])
def test_queries_may_come_through_a_pipe(planned, content):
    reading, writing = os.pipe()
    os.write(writing, content.encode())
    os.close(writing)
    assert searched(f"/dev/fd/{reading}") == FOUND
    os.close(reading)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("q.csv", CSV.format("question"), [], "with --column. The choices are: id, question."),
        ("q.jsonl", '{"question": "a"}', [], "with --column. The choices are: question."),
        ("q.csv", CSV.format("question"), ["--column", "qestion"], "Did you mean 'question'?"),
        ("q.json", '[{"text": "a"},\n{"text": null}]', [], "q.json, line 2: 'text' is null, not text"),
        ("q.jsonl", '{"text": "a"}\n{"tokens": [-1]}', [], "q.jsonl, line 2: expected an object"),
        ("q.jsonl", '{"a": "b"}\n{"a": ', ["--column", "a"], "q.jsonl, line 2: it is not valid JSON"),
        ("q.txt", "caf\xe9", [], "q.txt, line 1: it is not UTF-8"),
    ],
)
def test_a_file_that_gives_no_queries_is_refused(planned, name, content, flags, message):
    Path(name).write_text(content, "latin-1")
    answer = call("locate", "plan", "--queries", name, *flags)
    assert (answer.code, answer.out, message in answer.err) == (2, "", True), answer.err


def gaps(*flags):
    return [
        (each["start"], each["end"], each["reason"]) for each in ask("locate", "plan", *flags)["not_trained"]
    ]


def test_each_untrained_part_of_a_record_has_its_own_reason():
    shape = {"seq_len": 4, "global_batch_size": 1, "shuffle": False}
    plan_records(
        numbered([40]),
        stages=[{"steps": 6}],
        skip_steps=[[0, 1], [2, 3], [5, 6]],
        holdout={"val": 0.1},
        **shape,
    )
    assert tokens_in(steps_of()) == [*range(5, 9), *range(13, 21)]
    skipped = [(0, 4, "skip_steps"), (8, 12, "skip_steps"), (20, 24, "skip_steps")]
    assert gaps("--file", "data.jsonl") == [*skipped, (24, 36, "unread"), (36, 40, "holdout")]
    match = write_jsonl("q.jsonl", [{"tokens": list(range(3, 15))}])
    assert gaps("--queries", match) == [(2, 4, "skip_steps"), (8, 12, "skip_steps")]


def test_the_truncated_end_of_a_context_is_listed():
    source = write_jsonl("a.jsonl", [{"prompt": "a long prompt", "response": "ok"}])
    plan(
        sources={"s": source},
        tokenizer="bytes",
        layout="encoder_decoder",
        seq_len=4,
        global_batch_size=1,
    )
    assert gaps("--file", "a.jsonl") == [(4, 13, "truncated")]


def use_small_pieces(monkeypatch, size):
    for module, name in [
        (spill, "PARTITION_SIZE"),
        (locator, "PARTITION_SIZE"),
        (locator, "_SKIPPED_AT_ONCE"),
        (view, "_SLICES_AT_ONCE"),
    ]:
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(spill, "_READ_BYTES", 12 * size)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_answers_do_not_depend_on_how_much_is_held_at_once(seed, monkeypatch):
    random = Random(seed)
    records = numbered([random.choice([0, 1, 3, 9, 20]) for _ in range(60)])
    bad = set(random.sample(range(60), 9))
    write_jsonl("a.jsonl", [{"tokens": "bad" if n in bad else each} for n, each in enumerate(records)])
    sources = {"a": "a.jsonl", "b": {"files": "a.jsonl", "too_long": "truncate", "min_tokens": 2}}
    stages = [{"steps": 20, "exclude": [{"file": "a.jsonl", "records": [5, 50]}]}]
    plan(sources=sources, stages=stages, skip_steps=[[2, 9]], on_error="skip", seq_len=4, global_batch_size=2)
    write_jsonl("q.jsonl", [{"tokens": each[1:]} for each in records if len(each) > 1])
    questions = [("--file", "a.jsonl"), ("--queries", "q.jsonl", "--ngram", 3)]
    answers = [ask("locate", "plan", *each) for each in questions]
    assert {each["record"] for each in answers[0]["not_trained"] if each["reason"] == "bad"} == bad
    use_small_pieces(monkeypatch, 7)
    assert [ask("locate", "plan", *each) for each in questions] == answers


def peak_bytes(*arguments):
    tracemalloc.start()
    try:
        assert call(*arguments).code == 0
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["unread", "skipped", "trained"])
def test_memory_does_not_grow_with_the_records(fate, monkeypatch):
    use_small_pieces(monkeypatch, 1 << 12)
    sizes = {"few": 1 << 16, "many": 1 << 19}
    for name, records in sizes.items():
        np.save(f"{name}.npy", np.ones((records, 2), np.uint16))
        steps = records // 1024
        run = {
            "unread": {"stages": [{"steps": 2}]},
            "skipped": {"skip_steps": [[1, steps]]},
            "trained": {},
        }
        plan(name, sources={"s": f"{name}.npy"}, seq_len=64, global_batch_size=32, shuffle=False, **run[fate])
    call("locate", "few", "--file", "few.npy", "--limit", 5)  # It imports modules and loads kernels.
    few, many = (peak_bytes("locate", name, "--file", f"{name}.npy", "--limit", 5) for name in sizes)
    assert many - few < sizes["many"] - sizes["few"]  # not even a byte a record


def test_a_long_records_matches_are_not_paired_with_all_its_slices():
    length = 1 << 13
    plan_records([[1] * length], seq_len=4, global_batch_size=64)
    flags = "locate", "plan", "--queries", write_jsonl("q.jsonl", [{"tokens": [1]}]), "--limit", 5
    assert ask(*flags)["queries"][0]["places"] == length
    assert peak_bytes(*flags) < length * length // 4  # a byte for each such pair
