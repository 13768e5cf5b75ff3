"""`locate` by record: `--where`, the line for each record, and the table that `-o` writes."""

import re
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import numbered, plan, plan_records, steps_of, tokens_in, write_jsonl
from support.commands import ask, call
from support.conditions import VALUES, random_columns, random_condition

from planfeed.formats import PlanfeedError
from planfeed.tools import open_plan
from planfeed.tools.audit.locate import locator, spill

SHAPE = {"seq_len": 8, "global_batch_size": 2}


def written(*flags, folder="plan"):
    answer = call("locate", folder, *flags, "-o", "hits.parquet", "--force")
    assert answer.code == 0, answer
    return pq.read_table("hits.parquet").to_pylist()


def named(lines):
    return [(each["file"], each["record"]) for each in lines]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_condition_finds_what_a_plain_filter_finds(seed, monkeypatch):
    for module in spill, locator:
        monkeypatch.setattr(module, "PARTITION_SIZE", 16)
    random = Random(seed)
    tokens = iter(numbered([random.randint(1, 12) for _ in range(80)]))
    files = {name: [{"tokens": next(tokens), **random_columns(random)} for _ in range(40)] for name in "ab"}
    source = {
        "files": [write_jsonl(f"{name}.jsonl", each) for name, each in files.items()],
        "columns": [*VALUES],
    }
    plan(sources={"s": source}, stages=[{"steps": 20}], **SHAPE)
    step_of = {token: step for step, rows in enumerate(steps_of()) for token in tokens_in(rows)}
    records = {(f"{name}.jsonl", n): each for name in files for n, each in enumerate(files[name])}
    write_jsonl("q.jsonl", [{"tokens": each["tokens"]} for each in files["b"][::2]])

    for _ in range(3):
        where, oracle = random_condition(random)
        passing = [key for key, each in records.items() if oracle(each | {"num_tokens": len(each["tokens"])})]
        table = written("--where", where)
        assert named(table) == passing, where
        for line, record in zip(table, map(records.get, passing), strict=True):
            steps = [step_of[token] for token in record["tokens"] if token in step_of]
            assert line["first_step"] == min(steps, default=None)
            assert all(line[name] == record[name] for name in VALUES)

        found = open_plan("plan").locate(where=where)
        assert sorted(set(named(found["places"] + found["not_trained"]))) == passing
        printed = re.findall(r"(\w\.jsonl)  record (\d+)", call("locate", "plan", "--where", where).out)
        assert [(file, int(record)) for file, record in printed] == passing

        in_b = [key for key in passing if key[0] == "b.jsonl"]
        assert named(written("--where", where, "--file", "b.jsonl")) == in_b
        assert named(written("--where", where, "--file", "b.jsonl", "--record", 3)) == [
            key for key in in_b if key[1] == 3
        ]
        assert named(written("--where", where, "--queries", "q.jsonl", "--ngram", 2)) == [
            key for key in in_b if key[1] % 2 == 0
        ]


@pytest.fixture
def mixed():
    columns = {"a": {"id": 1, "url": "u"}, "b": {"id": "one"}, "c": {}}
    sources = {
        name: {"files": write_jsonl(f"{name}.jsonl", [{"tokens": [1] * 8, **each}]), "columns": list(each)}
        for name, each in columns.items()
    }
    plan(sources=sources, drop_last=False, **SHAPE)


def test_a_condition_says_which_inputs_it_cannot_judge(mixed):
    found = ask("locate", "plan", "--where", "url == 'u'")
    assert named(found["places"]) == [("a.jsonl", 0)]
    assert "do not store it, of these sources: b, c." in found["notes"][0]
    assert named(written("--where", "url is None")) == [("b.jsonl", 0), ("c.jsonl", 0)]
    found = ask("locate", "plan", "--where", "id == 'one'")
    assert named(found["places"]) == [("b.jsonl", 0)]
    assert "Input 0 of a was not searched: `==` cannot compare a number with text." in found["notes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where", "uri == 'u'"], "'uri' is not stored. Did you mean 'url'?"),
        (["--where", "url == 'u'", "--file", "c.jsonl"], "list it under the source's `columns:`"),
        (["--where", "url > 3"], "cannot compare text with a number.\n  url > 3\n"),
        (["--where", "open('a')"], "\n  open('a')\n  ^"),
        (["--where", "id == 1", "--record", 0], "Give --file"),
        (["--where", "id == 1", "--ngram", 2], "Give --file"),
        (["--where", "id == 1", "-o", "hits.csv"], "must end in .parquet"),
        (["--where", "id == 1", "-o", "plan/hits.parquet"], "in the plan's folder"),
    ],
)
def test_a_bad_question_is_refused(mixed, flags, message):
    answer = call("locate", "plan", *flags)
    assert (answer.code, answer.out, message in answer.err) == (2, "", True), answer.err


def test_no_texts_do_not_stand_for_all_records(mixed):
    with pytest.raises(PlanfeedError, match="no query was given"):
        open_plan("plan").locate(text=[], where="id == 1")


def test_the_table_replaces_no_data_and_appears_whole_or_not_at_all(mixed):
    pq.write_table(pa.table({"text": ["precious"], "record": [1]}), "train.parquet")
    assert (
        "not even --force"
        in call("locate", "plan", "--where", "id == 1", "-o", "train.parquet", "--force").err
    )

    assert open_plan("plan").locate(where="id == 1", limit=0, output="hits.parquet")["places"] == []
    before = Path("hits.parquet").read_bytes()
    assert pq.read_metadata("hits.parquet").num_rows == 1
    assert "use --force" in call("locate", "plan", "--where", "id == 2", "-o", "hits.parquet").err
    assert call("export", "plan", "-o", "hits.parquet", "--force").code == 2
    names = set(Path().iterdir())
    next(Path(".planfeed/columns").rglob("values.bin")).write_bytes(b"")
    assert call("locate", "plan", "--where", "num_tokens > 0", "-o", "hits.parquet", "--force").code == 2
    assert (Path("hits.parquet").read_bytes(), set(Path().iterdir())) == (before, names)


def test_each_record_has_one_line():
    stages = [{"epochs": 12, "exclude": [{"file": "data.jsonl", "records": [1]}]}]
    records = [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4], [9] * 4]
    plan_records(records, stages=stages, too_long="truncate", seq_len=4, global_batch_size=2, shuffle=False)
    write_jsonl("q.jsonl", [{"tokens": records[0]}, *({"tokens": [100 + n]} for n in range(30))])
    trained, excluded, _, total = call(
        "locate", "plan", "--queries", "q.jsonl", "--ngram", 2
    ).out.splitlines()
    assert trained.startswith(
        "step 0  rank 0  row 0  column 0  data  data.jsonl  record 0  tokens 0:2; also in steps 1, 2, 3, "
        "4, 5, 6, 7, 8, 9, and later; not trained in tokens 4:5 and 1 other range: "
    )
    assert excluded.startswith("not trained  data  data.jsonl  record 1  tokens 0:2 and 2 other ranges: ")
    assert total.startswith("Of 31 queries: 1 in the data, 1 trained, first at step 0.")
    assert len(call("locate", "plan", "--file", "data.jsonl", "--limit", 2).out.splitlines()) == 3


QUESTIONS = ["How many clips did she sell in May?", "What is the weight of the box now?", "Never on the web."]


@pytest.fixture
def contaminated():
    texts = [f"page {n} of nothing much" for n in range(60)]
    for n in range(0, 60, 5):
        texts[n] += " " + QUESTIONS[n % 2][3:-3]
    write_jsonl("test.jsonl", [{"question": each} for each in QUESTIONS])
    config = {
        "sources": {"web": write_jsonl("web.jsonl", [{"text": text} for text in texts])},
        "tokenizer": "bytes",
        "seq_len": 64,
        "global_batch_size": 2,
    }
    plan(stages=[{"steps": 6}], **config)
    return config


SEARCH = ["--queries", "test.jsonl", "--column", "question", "--ngram", 13]


def test_the_table_has_every_record_that_matches_trained_or_not(contaminated):
    table = written(*SEARCH)
    assert [(each["record"], each["query"], each["query_text"]) for each in table] == [
        (n, n % 2, QUESTIONS[n % 2]) for n in range(0, 60, 5)
    ]
    assert {each["first_step"] is None for each in table} == {True, False}
    assert written("--text", "nowhere") == []


def test_a_baked_plan_says_that_its_table_may_lack_records(contaminated):
    assert call("bake", "plan", "-o", "baked").code == 0
    assert "For `exclude`, search the plan that" in call("locate", "baked", *SEARCH, "-o", "hits.parquet").out
    assert written(*SEARCH, folder="baked") == [
        each for each in written(*SEARCH) if each["first_step"] is not None
    ]
    assert ask("locate", "baked", "--where", "num_tokens > 30") == ask(
        "locate", "plan", "--where", "num_tokens > 30"
    )
