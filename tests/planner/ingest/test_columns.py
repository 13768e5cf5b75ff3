"""Columns that are stored beside a shard: their values, their types, and when they are read again."""

import datetime
import json
import shutil
import struct
from decimal import Decimal
from pathlib import Path

import msgpack
import numpy as np
import pyarrow as pa
import pytest
import zstandard
from support import files_of, plan, write_jsonl
from support.data_files import NESTED, RECORD_FORMATS, arrow, jsonl, mds, notes_of, parquet, save
from support.stored_columns import SHAPE, lines_of, stored, types_of, values_of

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers import jsonl as jsonl_reader
from planfeed.formats.shards.columns import columns_at
from planfeed.formats.shards.store import Store
from planfeed.planner import build_lock, build_plan
from planfeed.planner.ingest import record_files

VALUES = {
    "id": ["007", "8", "é", None, "10"],
    "count": [1, -2, None, 2**62, 0],
    "score": [0.7, 3, None, -1.5e-9, 2],
    "good": [True, False, None, True, False],
    "nothing": [None] * 5,
}
TYPES = {"id": "text", "count": "int64", "score": "float64", "good": "bool", "nothing": "null"}


def records_with(**columns):
    return [
        {"text": f"record {number}", **dict(zip(columns, values, strict=True))}
        for number, values in enumerate(zip(*columns.values(), strict=True))
    ]


def table_with(**columns):
    return pa.table({"text": ["a"] * len(next(iter(columns.values()))), **columns})


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_every_format_gives_the_same_values_and_types(name):
    records = records_with(**VALUES)
    if name in ("csv", "tsv"):
        records = [{key: "" if value is None else value for key, value in each.items()} for each in records]
    if name.startswith("mds"):
        source = mds("mds", records, dict.fromkeys(VALUES, "json") | {"text": "str"})
    else:
        source = RECORD_FORMATS[name](records)
    assert stored(source, *VALUES) == VALUES
    assert types_of() == TYPES

    shutil.rmtree(".planfeed/columns")  # The shard is there, so the columns are read alone.
    assert stored(source, *VALUES) == VALUES


@pytest.mark.slow
@pytest.mark.parametrize("name", NESTED)
def test_dotted_paths_and_files_without_the_column(name):
    first = NESTED[name](records_with(meta=[{"a": {"b": 1}}, {"a": None}, None]))
    others = [jsonl("x.jsonl", [{"text": "x"}]), parquet("x.parquet", [{"text": "y"}]), save("x.txt", "z")]
    others.append(arrow("x.arrow", [{"text": "w"}]))
    for _ in "with the tokens", "alone":
        assert stored([first, *others], "meta.a.b") == {"meta.a.b": [1] + [None] * 6}
        shutil.rmtree(".planfeed/columns")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("array", "kind", "expected"),
    [
        (pa.array([1, None], pa.uint8()), "int64", [1, None]),
        (pa.array([1, 2], pa.uint64()), "int64", [1, 2]),
        (pa.array([1, 2**63], pa.uint64()), "uint64", [1, 2**63]),
        (pa.array([0.7, None], pa.float32()), "float32", [float(np.float32(0.7)), None]),
        (pa.array(np.array([0.7], np.float16)), "float32", [float(np.float32(0.7))]),
        (pa.array(["a", None, "a"]).dictionary_encode(), "text", ["a", None, "a"]),
        (pa.array(["a", ""], pa.large_string()), "text", ["a", ""]),
        (pa.array(["a", None], pa.string_view()), "text", ["a", None]),
        (pa.array(["é".encode()], pa.binary()), "text", ["é"]),
        (pa.array([Decimal("0.70"), Decimal("1234567.89")]), "float64", [0.7, 1234567.89]),
        (pa.array([Decimal(12)]), "int64", [12]),
        (pa.array([datetime.date(2024, 1, 5)]), "text", ["2024-01-05"]),
        (pa.array([0, 1500], pa.timestamp("ms")), "text", ["1970-01-01T00:00:00", "1970-01-01T00:00:01.500"]),
        (pa.array([0, None], pa.timestamp("us", "+02:00")), "text", ["1970-01-01T00:00:00Z", None]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_arrow_types(array, kind, expected):
    assert stored(arrow("a.arrow", table_with(x=array)), "x") == {"x": expected}
    assert types_of() == {"x": kind}


def test_float32_is_kept_by_mds_and_messagepack():
    encodings = {"text": "str", "x": "float32"}
    shards = mds("mds", records_with(x=[struct.pack("<f", 0.7)]), encodings)
    frame = zstandard.compress(msgpack.packb({"text": "a", "x": 0.7}, use_single_float=True))
    packed = save("a.zstf", struct.pack(">Q", len(frame)) + frame)
    assert stored([shards, packed], "x") == {"x": [float(np.float32(0.7))] * 2}
    assert types_of() == {"x": "float32"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([["1", " 2", "", "NA"]], [1, 2, None, None]),
        ([["1", "1.50", "-.5", "1E3", "inf"]], [1.0, 1.5, -0.5, 1000.0, float("inf")]),
        ([["TRUE", "false"]], [True, False]),
        ([["7", "007"]], ["7", "007"]),
        ([["7", "1.50"], ["007"]], ["7", "1.50", "007"]),
        ([["NA"], ["nan"], ["US"]], ["NA", "nan", "US"]),
        ([["NA", ""]], ["NA", None]),
        ([["1", "true"]], ["1", "true"]),
        ([[str(2**63 - 1), str(-(2**63))]], [2**63 - 1, -(2**63)]),
        ([["1"], [str(2**64 - 1)]], [1, 2**64 - 1]),
        ([["1", str(2**64)]], ["1", str(2**64)]),
        ([["1", "9" * 30]], ["1", "9" * 30]),
    ],
)
def test_cells_are_numbers_only_if_all_in_the_input_are(files, expected):
    names = [
        save(f"{n}.csv", "text,x\n" + "".join(f"a,{x}\n" for x in cells)) for n, cells in enumerate(files)
    ]
    found = stored(names, "x")["x"]
    assert [(type(value), value) for value in found] == [(type(value), value) for value in expected]


def test_numbers_widen_across_files_and_keep_their_digits():
    files = [
        jsonl("a.jsonl", records_with(x=[1])),
        parquet("b.parquet", table_with(x=pa.array([0.7], pa.float32()))),
        save("c.csv", "text,x\na,2\n"),
    ]
    assert stored(files, "x") == {"x": [1.0, 0.7, 2.0]}
    assert types_of() == {"x": "float64"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([[1, None, "n/a"]], "0.jsonl, record 2: the column 'x' is 'n/a', and in record 0 it is 1"),
        (
            [[1.5], [None, "b"]],
            "1.jsonl, record 1: the column 'x' is 'b', and in record 0 of .*0.jsonl it is 1.5",
        ),
        ([[True, 1]], "record 1: the column 'x' is 1, and in record 0 it is True"),
        ([[3, -1, 2**63]], f"record 2: the column 'x' is {2**63}, and in record 1 it is -1"),
        ([[1, 2**64]], "record 1: the column 'x' is .*does not fit in 64 bits"),
        ([[None, [1]]], r"0.jsonl, record 1: the column 'x' is a list, \[1\]"),
        ([[{"a": 1}]], "record 0: the column 'x' is .*dotted path"),
    ],
)
def test_values_that_no_type_holds_are_refused(files, message):
    names = [jsonl(f"{number}.jsonl", records_with(x=values)) for number, values in enumerate(files)]
    with pytest.raises(PlanfeedError, match=message):
        stored(names, "x")


def test_a_list_in_parquet_and_a_stray_cell_beside_typed_numbers_are_refused():
    with pytest.raises(PlanfeedError, match="a.parquet, record 0: the column 'x' is a list"):
        stored(parquet("a.parquet", records_with(x=[[1, 2]])), "x")
    with pytest.raises(PlanfeedError, match="b.csv, record 1: the column 'x' is 'high'"):
        stored([jsonl("a.jsonl", records_with(x=[1])), save("b.csv", "text,x\na,2\na,high\n")], "x")


def test_an_unknown_name_lists_the_real_ones():
    files = [jsonl("a.jsonl", records_with(score=[1])), parquet("b.parquet", records_with(url=["u"]))]
    with pytest.raises(PlanfeedError, match="no file has the column 'scor'.*'score'.*text, score, url"):
        stored(files, "scor")
    with pytest.raises(PlanfeedError, match="`num_tokens`"):
        stored(files, "num_tokens")


def test_bad_records_keep_their_numbers():
    lines = b'{"text": "a", "x": "1"}\n{broken\n{"text": "c", "x": "\xff"}\n{"text": "d", "x": "4"}\n'
    assert stored(save("a.jsonl", lines), "x", on_error="skip") == {"x": ["1", None, None, "4"]}
    assert notes_of("plan") == {"bad_records": 1, "unreadable_values_of_a_column_taken_as_null": 1}
    with pytest.raises(PlanfeedError, match="b.jsonl, record 1: it is not UTF-8.*'x'.*on_error: skip"):
        stored(save("b.jsonl", lines.replace(b"{broken\n", b"")), "x")


@pytest.mark.slow
def test_a_long_file_gives_the_same_bytes_under_any_memory_limit():
    count = 70_000
    late = [None] * 69_000 + [1] * 999 + [2.5]
    notes = [None if number % 7 == 0 else "n" * (number % 90) for number in range(count)]
    records = [
        {"tokens": [1], "note": note} | ({"late": x} if x else {})
        for x, note in zip(late, notes, strict=True)
    ]
    jsonl("a.jsonl", records)
    assert stored("a.jsonl", "late", "note") == {"late": late, "note": notes}
    (line,) = lines_of()
    picked = [69_999, 3, 65_536, 3, 30_000]
    found = columns_at(Store(Path(".planfeed")), line.columns, picked)
    assert found["note"].to_pylist() == [notes[number] for number in picked]

    shutil.rmtree(".planfeed")
    config = {"sources": {"data": "a.jsonl"}, "columns": ["late", "note"], **SHAPE}
    build_plan(config | {"limits": {"memory_bytes": "64MiB"}}, "small", workers=2)
    assert lines_of("small") == [line]


def test_columns_change_no_shard_and_no_fingerprint():
    source = jsonl("a.jsonl", records_with(**VALUES))
    with_columns = plan(sources={"data": source}, columns=list(VALUES), **SHAPE)
    assert (
        plan(sources={"data": source}, store="other", **SHAPE)["fingerprint"] == with_columns["fingerprint"]
    )
    (first,), (second,) = (Path(store).glob("shards/*/*") for store in (".planfeed", "other"))
    assert (first.name, files_of(first)) == (second.name, files_of(second))


def test_a_file_is_read_once_and_a_new_column_tokenizes_nothing(monkeypatch):
    readings = []
    read = jsonl_reader.utf8_chunks
    monkeypatch.setattr(jsonl_reader, "utf8_chunks", lambda file: readings.append(1) or read(file))
    source = jsonl("a.jsonl", records_with(**VALUES))
    stored(source, "id", "score")
    assert len(readings) == 2  # One is the look at its first records' names.

    monkeypatch.delattr(record_files, "encode")
    assert stored(source, "id", "good")["good"] == VALUES["good"]
    assert len(readings) == 3
    assert stored(source, "good", "score")["score"] == VALUES["score"]
    assert len(readings) == 3


def test_a_column_is_the_files_own_whatever_makes_the_tokens():
    save(
        "tidy.py",
        "def tidy(record):\n    assert set(record) == {'text', 'x'}\n    return record | {'x': 0}\n",
    )
    source = parquet("a.parquet", records_with(x=[5, 6]))
    assert stored(source, "x", preprocess="tidy:tidy") == {"x": [5, 6]}
    (before,) = lines_of()
    stored(source, "x", eos=False)
    assert (lines_of()[0].key != before.key, lines_of()[0].columns) == (True, before.columns)


def test_a_lock_and_a_plan_need_no_data_for_their_columns():
    config = {"sources": {"data": jsonl("a.jsonl", records_with(**VALUES))}, **SHAPE}
    Path("run.json").write_text(json.dumps(config | {"columns": ["id", "score"]}))
    build_lock("run.json")
    Path("a.jsonl").unlink()
    build_plan("run.json", "plan", locked=True, overrides={"columns": ["score"]})
    assert values_of() == {"score": VALUES["score"]}
    build_plan("plan", "again")
    assert lines_of("again") == lines_of()

    with pytest.raises(PlanfeedError, match=r"(?s)planfeed ingest.*the column 'good' is not in the lock"):
        build_plan("run.json", None, locked=True, overrides={"columns": ["good"]})
    shutil.rmtree(".planfeed/columns")
    with pytest.raises(PlanfeedError, match=r"(?s)planfeed ingest.*the column 'id' of .*a.jsonl is missing"):
        build_plan("run.json", None, locked=True)


def test_a_changed_byte_is_found():
    stored(jsonl("a.jsonl", records_with(x=[1, 2])), "x")
    (path,) = Path(".planfeed").glob("columns/*/*/values.bin")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(PlanfeedError, match="the column 'x', is missing or damaged. Delete"):
        values_of()


@pytest.mark.parametrize("values", [["", ""], ["", None]])
def test_empty_text_is_not_null(values):
    assert stored(jsonl("a.jsonl", records_with(x=values)), "x") == {"x": values}


def test_a_stray_cell_is_named_when_its_column_is_compared_with_a_number():
    files = [save("a.csv", "text,score\na,1\n"), save("b.csv", 'text,score\na,2\na,"3,5"\n')]
    with pytest.raises(PlanfeedError, match="'score' is text, since .*b.csv, record 1 has '3,5'"):
        stored({"files": files, "where": "score >= 2"})


@pytest.mark.parametrize(
    ("source", "top_level"),
    [
        ({"split_by": "num_tokens"}, {}),
        ({}, {"holdout_by": "num_tokens", "holdout": {"val": 0.5}}),
        ({}, {"batch_columns": ["num_tokens"]}),
        ({}, {"stages": {"epochs": 1, "exclude": [{"column": "num_tokens", "from": "values.txt"}]}}),
    ],
)
def test_no_key_takes_a_files_own_num_tokens(source, top_level):
    files = write_jsonl("a.jsonl", [{"tokens": [1, 2], "num_tokens": number} for number in range(9)])
    Path("values.txt").write_text("2\n")
    with pytest.raises(PlanfeedError, match="`num_tokens` is named as a column"):
        plan(sources={"a": source | {"files": files}}, seq_len=2, global_batch_size=1, **top_level)
