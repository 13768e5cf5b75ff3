"""`show`, `locate`, `export` and `open_plan` give each record's stored columns."""

import json
import math
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import plan, write_jsonl
from support.commands import ask, call

from planfeed.executor import view
from planfeed.formats import PlanfeedError
from planfeed.tools import open_plan
from planfeed.tools.audit import record_columns

SHAPE = {"seq_len": 8, "global_batch_size": 4, "drop_last": False}
OURS = [
    *("step", "row", "rank", "data_rank", "micro_step", "batch_row", "column"),
    *("stage", "source", "file", "shard", "record", "start", "end"),
]
FILES = {
    f"web/{file}.jsonl": [
        {"id": 100 * file + n, "url": None if n % 7 == 0 else f"é/{file}/{n}"} for n in range(30)
    ]
    for file in range(3)
}


def write(path, columns):
    return write_jsonl(path, [{"tokens": [5] * (1 + n % 11), **each} for n, each in enumerate(columns)])


def stored(found):
    return FILES[f"web/{found['file']}"][found["record"]]


def exported(folder="plan"):
    assert call("export", folder, "-o", "table.parquet", "--force").code == 0
    return pq.read_table("table.parquet")


def shown(folder="plan", *flags, step=0):
    return [each for row in ask("show", folder, "--step", step, *flags)["rows"] for each in row["slices"]]


@pytest.fixture
def web():
    files = [write(name, columns) for name, columns in FILES.items()]
    plan(
        sources={"web": {"files": files, "columns": ["id", "url"], "min_tokens": 2}}, mesh={"dp": 2}, **SHAPE
    )


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["plan", "baked"])
def test_every_audit_gives_a_records_own_columns(web, folder):
    assert call("bake", "plan", "-o", "baked").code == 0
    shutil.rmtree("web")
    if folder == "baked":
        shutil.rmtree(".planfeed")
    located = ask("locate", folder, "--file", "web/1.jsonl")
    for found in shown(folder), shown(folder, "--rank", 1, step=3), located["places"], located["not_trained"]:
        assert [each["columns"] for each in found] == list(map(stored, found)) != []

    table = exported(folder)
    assert table.column_names == [*OURS, "id", "url"]
    assert table.select(["id", "url"]).to_pylist() == list(map(stored, table.to_pylist()))
    assert open_plan(folder).slices().equals(table)

    first = shown(folder)[0]
    expected = "  id={id}  url=".format_map(stored(first))
    assert expected in call("show", folder, "--step", 0).out
    assert expected in call("locate", folder, "--file", first["file"], "--record", first["record"]).out


def test_slices_gives_the_columns_that_are_asked_for(web):
    opened = open_plan("plan")
    whole = [line for line in exported().to_pylist() if line["step"] in (2, 3) and line["rank"] == 1]
    table = opened.slices(steps=range(2, 4), rank=1, columns=["url"])
    assert table.column_names == [*OURS, "url"]
    assert table["url"].to_pylist() == [line["url"] for line in whole] != []
    assert opened.slices(steps=[], columns="url").schema == table.schema
    assert opened.slices(columns=[]).column_names == OURS
    with pytest.raises(PlanfeedError, match="'urls' is not stored. Did you mean 'url'.*`columns:`"):
        opened.slices(columns=["urls"])


def test_a_table_does_not_depend_on_how_much_is_read_at_once(web, monkeypatch, tmp_path):
    expected = exported()
    monkeypatch.setattr(view, "_SLICES_AT_ONCE", 30)
    monkeypatch.setattr(record_columns, "_BYTES_AT_ONCE", 200)
    monkeypatch.setattr("planfeed.formats.shards.columns.BLOCK_RECORDS", 7)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    assert exported().equals(expected)
    assert list(scratch.iterdir()) == []


def test_inputs_may_differ_in_their_columns():
    columns = {
        "a": {"id": 7, "score": 1, "source": "crawl", "stored_source": True},
        "b": {"id": "x", "score": 0.5},
        "c": {},
    }
    sources = {
        name: {"files": write(f"{name}.jsonl", [each]), "columns": list(each)}
        for name, each in columns.items()
    }
    plan(sources=sources, **SHAPE)
    assert {each["source"]: each["columns"] for each in shown()} == columns
    assert exported().sort_by("source").drop_columns(
        [each for each in OURS if each != "source"]
    ).to_pydict() == {
        "source": ["a", "b", "c"],
        "id": ["7", "x", None],
        "score": [1.0, 0.5, None],
        "stored_stored_source": ["crawl", None, None],
        "stored_source": [True, None, None],
    }


def test_json_has_only_numbers_that_json_allows():
    scores = pa.array([0.7, math.inf, -math.inf, math.nan], pa.float32())
    pq.write_table(pa.table({"tokens": [[1]] * 4, "score": scores}), "a.parquet")
    plan(sources={"a": {"files": "a.parquet", "columns": ["score"]}}, shuffle=False, **SHAPE)
    printed = call("locate", "plan", "--file", "a.parquet", "--json").out
    places = json.loads(printed, parse_constant=pytest.fail)["places"]
    assert [each["columns"]["score"] for each in places] == [0.7, "inf", "-inf", "nan"]


def test_column_text_stays_text():
    name = "<i>\x1b[1m"
    value = "\x1b]0;title\x07\n[red]<script>\u202e" + "x" * 5000
    plan(sources={"a": {"files": write("a.jsonl", [{name: value}]), "columns": [name]}}, **SHAPE)
    for command in ["show", "plan", "--step", 0], ["locate", "plan", "--file", "a.jsonl"]:
        printed = call(*command).out
        assert r"<i>\x1b[1m='\x1b]0;title\x07\n[red]<script>\u202exxx" in printed
        assert printed.replace("\n", "").isprintable()
        assert len(printed) < 1000
    assert shown()[0]["columns"] == {name: value}
    assert exported()[name].to_pylist() == [value]
    assert call("report", "plan", "-o", "report.html").code == 0
    assert not any(markup in Path("report.html").read_text() for markup in ("<script>", "<i>\x1b"))


def test_a_plan_of_fields_shows_its_columns():
    source = {"files": write_jsonl("a.jsonl", [{"x": 1, "id": "one"}]), "columns": ["id"]}
    plan(sources={"a": source}, fields=[{"name": "x", "dtype": "i32"}], global_batch_size=1)
    assert "record 0  id='one'\n    x: 1" in call("show", "plan", "--step", 0).out
    assert ask("locate", "plan", "--where", "id == 'one'")["queries"][0]["first_step"] == 0


def test_a_damaged_column_is_refused(web):
    for path in Path(".planfeed/columns").rglob("values.bin"):
        path.write_bytes(path.read_bytes()[::-1])
    for command in ["show", "plan", "--step", 0], ["locate", "plan", "--where", "id > 0"], ["export", "plan"]:
        answer = call(*command)
        assert (answer.code, "is missing or damaged" in answer.err) == (2, True)
    assert not Path("plan.parquet").exists()
