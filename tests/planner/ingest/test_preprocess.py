"""`preprocess`: the user's own function maps each record first."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import X, plan, steps_of, write_jsonl
from support.chats import examples_of, notes, shown
from support.commands import call

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

MODULE = """
MARK = "?"

def pair(record):
    if record.get("is_spam"):
        return None
    return {"prompt": record["q"] + MARK, "response": record["a"]}
"""
RECORDS = [{"q": "1+1", "a": "2"}, {"q": "buy", "a": "now", "is_spam": True}, {"q": "2+2", "a": "4"}]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_the_function_sees_every_column_and_what_it_gives_is_recognised(kind):
    Path("mine.py").write_text(MODULE)
    write_jsonl("data.jsonl", RECORDS)
    pq.write_table(pa.Table.from_struct_array(pa.array(RECORDS)), "data.parquet")
    assert shown(f"data.{kind}", {"preprocess": "mine:pair"}, chat_template=None) == ["1+1?{2$}", "2+2?{4$}"]
    assert notes() == {"records_that_preprocess_leaves_out": 1}


def test_a_column_that_first_comes_late_in_the_file_is_seen():
    Path("mine.py").write_text(MODULE)
    assert shown([RECORDS[0]] * 2000 + RECORDS[1:], {"preprocess": "mine.py:pair"}, seq_len=8)[-2:] == [
        "1+1?{2$}",
        "2+2?{4$}",
    ]


def plan_in_small_and_large_pieces(**config):
    """The labels under each of two limits on memory, which decide the size of the chunks of a file."""
    found = []
    for name, limits in ("small", {"memory_bytes": 40_000_000}), ("large", {}):
        shape = {"seq_len": 3, "global_batch_size": 1, "shuffle": False, "store": f"{name}-store"}
        build_plan({"sources": {"data": "data.jsonl"}, "limits": limits} | shape | config, name, workers=8)
        found.append([batch["labels"][0].tolist() for batch in Loader(name)])
    return found


def test_the_columns_that_are_found_do_not_depend_on_the_limits():
    Path("mine.py").write_text(
        "f = lambda r: {'tokens': [5, 6, 7]} | ({'loss_mask': [0, 0, 1]} if r['n'] >= 20 else {})"
    )
    write_jsonl("data.jsonl", [{"n": n, "filler": "x" * 2000} for n in range(22)])
    assert plan_in_small_and_large_pieces(preprocess="mine:f", on_error="skip") == [[[X, X, 7]] * 2] * 2


def test_bad_records_at_the_start_do_not_hide_the_columns_of_the_rest():
    Path("mine.py").write_text("f = lambda r: {'input_ids': r['ids']}")
    write_jsonl("data.jsonl", [{"filler": "x" * 2000}] * 20 + [{"ids": [5, 6, 7]}])
    assert plan_in_small_and_large_pieces(preprocess="mine:f", on_error="skip") == [[[X, 6, 7]]] * 2


@pytest.mark.slow
def test_thousands_of_bad_records_may_come_before_the_first_good_one():
    Path("mine.py").write_text("f = lambda r: {'text': r['body']}")
    records = [{"n": 1}] * 3000 + [{"body": "good"}]
    assert shown(records, {"preprocess": "mine:f", "on_error": "skip"}) == ["g{ood$}"]


def test_any_edit_of_the_module_makes_a_new_shard_and_none_reuses_the_old():
    Path("mine.py").write_text(MODULE)
    for _ in range(2):
        assert shown(RECORDS[:1], {"preprocess": "mine:pair"}) == ["1+1?{2$}"]
    assert len(list(Path(".planfeed").rglob("shard.json"))) == 1
    Path("mine.py").write_text(MODULE.replace("?", "="))
    assert shown(RECORDS[:1], {"preprocess": "mine:pair"}) == ["1+1={2$}"]


def test_the_module_is_looked_for_beside_the_config_and_then_on_the_path(monkeypatch):
    write_jsonl("run/data.jsonl", [{"n": 3}])
    config = (
        "{seq_len: 4, global_batch_size: 1, sources: {data: {files: data.jsonl, preprocess: 'ours.maps:f'}}}"
    )
    Path("run/run.yaml").write_text(config)
    monkeypatch.syspath_prepend(Path("site").absolute())
    for folder, first in ("site", 0), ("run", 1):
        Path(folder, "ours").mkdir(parents=True)
        Path(folder, "ours/maps.py").write_text(
            f"import numpy\nf = lambda r: {{'tokens': numpy.arange({first}, r['n'])}}"
        )
        build_plan("run/run.yaml", "plan", force=True)
        assert steps_of() == [[[list(range(first, 3))]]]


def test_named_columns_are_those_of_the_new_record():
    Path("mine.py").write_text(
        "def f(record):\n    return {'new': {'ids': record['old'], 'mask': [0, 0, 1]}}"
    )
    source = {"preprocess": "mine:f", "tokens": "new.ids", "loss_mask": "new.mask"}
    assert examples_of([{"old": [5, 6, 7]}], source) == [([5, 6, 7], [X, X, 7])]


def test_fields_may_be_made_by_the_function():
    Path("mine.py").write_text("f = lambda record: {'twice': 2 * record['n']} if record['n'] else None")
    files = write_jsonl("data.jsonl", [{"n": 3}, {"n": 0}, {"n": 4}])
    fields = [{"name": "twice", "dtype": "i64"}]
    plan(sources={"data": files}, preprocess="mine:f", fields=fields, global_batch_size=2, shuffle=False)
    assert Loader("plan").batch(0)["twice"].tolist() == [6, 8]


def test_a_value_of_the_wrong_type_is_shown_as_the_function_gave_it():
    Path("mine.py").write_text("import numpy\nf = lambda record: {'x': [numpy.int64(3)]}")
    files, fields = write_jsonl("data.jsonl", RECORDS), [{"name": "x", "dtype": "i64", "length": 1}]
    with pytest.raises(PlanfeedError, match=r"holds np.int64\(3\), which is not a number"):
        plan(sources={"data": files}, preprocess="mine:f", fields=fields, global_batch_size=1)


@pytest.mark.parametrize(
    ("name", "records", "message"),
    [
        (
            "mine:pair",
            [RECORDS[0], {"a": "2"}],
            r"record 1\): `preprocess` raised KeyError: 'q' \(mine.py, line 7",
        ),
        ("mine:pair", [{"a": "2"}], r"record 0\): `preprocess` raised KeyError"),
        ("mine:first", RECORDS, r"record 0\): `preprocess` returned '1\+1', not a dict"),
        ("mine:pari", RECORDS, "mine has no function 'pari'. Did you mean 'pair'"),
        ("absent:pair", RECORDS, "cannot load absent"),
        ("broken:pair", RECORDS, r"cannot load broken: ZeroDivisionError.*\(broken.py, line 1"),
        ("leaving:pair", RECORDS, r"cannot load leaving: SystemExit.*\(leaving.py, line 1"),
        ("mine", RECORDS, "not of the form `module:function`"),
    ],
)
def test_a_failure_says_where_it_happened(name, records, message):
    Path("mine.py").write_text(MODULE + "first = lambda record: record['q']")
    Path("broken.py").write_text("1 / 0")
    Path("leaving.py").write_text("raise SystemExit(0)")
    with pytest.raises(PlanfeedError, match=message):
        shown(records, {"preprocess": name})


def test_records_that_the_function_leaves_out_are_not_called_empty():
    Path("mine.py").write_text("def keep(record): return None if record['tokens'] == [7] else record")
    files = write_jsonl("data.jsonl", [{"tokens": each} for each in ([1, 2], [7], [], [7], [3, 4])])
    source = {"files": files, "preprocess": "mine:keep"}
    account = plan(sources={"a": source}, seq_len=4, global_batch_size=1)["sources"]["a"]
    assert account["dropped_records"] == {"empty": 1, "preprocess": 2}
    assert "`preprocess` left the record out" in call("locate", "plan", "--file", files, "--record", 1).out
