"""Fixed-shape fields: conversion, padding and cutting, the same in every format."""

import math
import random

import numpy as np
import pyarrow as pa
import pytest
from support import data_files as write
from support import plan, write_jsonl
from support.data_files import RECORD_FORMATS, notes_of

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError


def rows_of(source, fields, **config):
    """Each field's values for the real rows, in file order."""
    plan(
        sources={"data": source}, fields=fields, global_batch_size=4, shuffle=False, drop_last=False, **config
    )
    batches = list(Loader("plan"))
    return {
        field["name"]: np.concatenate([batch[field["name"]][batch["row_mask"]] for batch in batches])
        for field in fields
    }


def converted(values, name="jsonl", **field):
    source = RECORD_FORMATS[name]([{"x": value} for value in values])
    return rows_of(source, [{"name": "x", **field}])["x"].tolist()


def fitted(value, dims, pad):
    """The rule, written plainly."""
    if not dims:
        return pad if value is None else value
    items = (value or [])[: dims[0]]
    return [fitted(item, dims[1:], pad) for item in items + [None] * (dims[0] - len(items))]


def ragged(rng, depth, leaf):
    return [ragged(rng, depth - 1, leaf) for _ in range(rng.randint(0, 4))] if depth else leaf()


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_ragged_values_are_cut_and_padded_on_each_axis_in_every_format(name):
    rng = random.Random(0)
    leaves = {
        "a": lambda: rng.randint(-9, 9),
        "b": lambda: rng.randint(0, 99) / 4,
        "c": lambda: rng.random() < 0.5,
    }
    depths = {"a": 3, "b": 1, "c": 2}
    records = [{key: ragged(rng, depths[key], leaves[key]) for key in depths} | {"id": n} for n in range(30)]
    fields = [
        {"name": "flags", "from": "c", "dtype": "bool", "shape": [1, 3], "pad": True},
        {"name": "id", "dtype": "i64"},
        {"name": "cube", "from": "a", "dtype": "i32", "shape": [2, 3, 2], "pad": -100},
        {"name": "line", "from": "b", "dtype": "f64", "length": 3, "pad": 0.125},
    ]
    rows = rows_of(RECORD_FORMATS[name](records), fields)
    cut = 0
    for field in fields:
        dims = [field["length"]] if "length" in field else field.get("shape", [])
        values = [record[field.get("from", "id")] for record in records]
        assert rows[field["name"]].tolist() == [fitted(value, dims, field.get("pad")) for value in values]
        cut += sum(exceeds(value, dims) for value in values)
    assert notes_of("plan") == {"values_cut_to_fit": cut}


def exceeds(value, dims):
    return bool(dims) and (len(value) > dims[0] or any(exceeds(item, dims[1:]) for item in value))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jsonl", "parquet", "zstf", "csv"])
@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([-1.7, 1.7, -(2.0**31) - 0.5], "i32", [-1, 1, -(2**31)]),
        ([2**63 - 1, -(2**63), 2**53 + 1], "i64", [2**63 - 1, -(2**63), 2**53 + 1]),
        ([True, False], "f32", [1.0, 0.0]),
        ([0.0, 0.5, -2.0], "bool", [False, True, True]),
        ([0, 256], "bool", [False, True]),
        ([0.1, 1e300, -1e300], "f32", [float(np.float32(0.1)), math.inf, -math.inf]),
        ([0.1, 1e300], "f64", [0.1, 1e300]),
    ],
)
def test_numbers_are_converted_by_one_rule(name, values, dtype, expected):
    assert converted(values, name, dtype=dtype) == expected
    assert converted([values], name, dtype=dtype, length=len(values)) == [expected]


def test_nan_stays_in_a_float():
    assert math.isnan(converted([math.nan], dtype="f32")[0])


def test_a_large_integer_beside_a_float_keeps_its_digits():
    assert converted([[2**60 + 1, 2.5, True]], dtype="i64", length=3) == [[2**60 + 1, 2, 1]]
    assert converted([[10**30, 10**400]], dtype="f64", length=2) == [[1e30, math.inf]]


def test_a_pad_is_converted_as_data_is():
    assert converted([[]], dtype="i32", length=1, pad=1.5) == [[1]]


def test_what_is_cut_off_is_not_checked():
    assert converted([[1, "a", None]], dtype="i32", length=1) == [[1]]
    assert converted([[1, None, 2**40]], "parquet", dtype="i32", length=1) == [[1]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("good", "bad", "field", "message"),
    [
        (1, None, {}, "is null, which is not a number"),
        (1, 2**31, {}, "is 2147483648, which does not fit i32"),
        (1.0, math.nan, {}, "is nan, which does not fit i32"),
        (1.0, 2.0**63, {"dtype": "i64"}, "is 9.2.*, which does not fit i64"),
        ([1], None, {"length": 1, "pad": 5}, r"is null where the shape \[1\] needs a list"),
        ([1], [None], {"length": 1}, "holds null, which is not a number"),
        ([[1]], [None], {"shape": [1, 1]}, "holds null where the shape"),
        ([[1]], [[-(2**31) - 1]], {"shape": [1, 1]}, "holds -2147483649, which does not fit i32"),
    ],
)
def test_a_value_that_does_not_fit_names_its_record_or_is_skipped(name, good, bad, field, message):
    source = RECORD_FORMATS[name]([{"x": value, "id": n} for n, value in enumerate([good, bad, good])])
    fields = [{"name": "id", "dtype": "i32"}, {"name": "x", "dtype": "i32", **field}]
    with pytest.raises(PlanfeedError, match=rf"{source}, .*record 1\)?: 'x' {message}"):
        rows_of(source, fields)
    rows = rows_of(source, fields, on_error="skip")
    assert (rows["id"].tolist(), rows["x"].tolist()) == ([0, 2], [good, good])
    assert np.load("plan/samples.npy")[:, 1].tolist() == [0, 2]


@pytest.mark.parametrize("name", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("value", "field"),
    [("1", {}), ([1], {}), (1, {"length": 1}), ([1, 2], {"shape": [2, 1]}), ([[1]], {"length": 1})],
)
def test_nothing_is_parsed_or_reshaped(name, value, field):
    with pytest.raises(PlanfeedError, match="record 0.*'x'"):
        converted([value], name, dtype="f32", **field)


def test_unsigned_values_beyond_i64_are_refused():
    name = write.parquet("a.parquet", pa.table({"x": pa.array([2**63], pa.uint64())}))
    with pytest.raises(PlanfeedError, match="9223372036854775808, which does not fit i64"):
        rows_of(name, [{"name": "x", "dtype": "i64"}])


def test_other_columns_are_not_decoded():
    name = write.save("a.jsonl", b'{"x": 1, "note": "caf\xe9", "huge": 1e99999}\n')
    assert rows_of(name, [{"name": "x", "dtype": "i32"}])["x"].tolist() == [1]


def test_an_input_may_take_a_field_from_another_column_with_another_pad():
    shared = {"name": "x", "dtype": "i32", "length": 2}
    own = {"name": "x", "from": "in.y", "dtype": "i32", "shape": [2], "pad": 9}
    inputs = [
        {"files": write.jsonl("a.jsonl", [{"x": [1]}])},
        {"files": write.jsonl("b.jsonl", [{"in": {"y": [2]}}]), "fields": [own]},
    ]
    assert rows_of({"inputs": inputs}, [shared])["x"].tolist() == [[1, 0], [2, 9]]


def test_records_far_wider_than_their_data_are_padded_a_few_at_a_time():
    name = write.jsonl("a.jsonl", [{"x": [n]} for n in range(40)])
    rows = rows_of(name, [{"name": "x", "dtype": "i32", "length": 100_000, "pad": 1}])["x"]
    assert rows[:, 0].tolist() == list(range(40))
    assert (rows[:, 1:] == 1).all()


X = {"name": "x", "dtype": "i32"}


@pytest.mark.parametrize(
    ("fields", "keys", "message"),
    [
        ([X], {"fields": [X | {"dtype": "i64"}]}, r"only in `from` and `pad`. It has x i64\[\]"),
        ([X], {"fields": [X | {"length": 2}]}, "only in `from` and `pad`"),
        (None, {"fields": [X]}, "the top level has none"),
        ([X], {"text": "x"}, "`fields` and `text` exclude each other"),
        ([X, X], {}, "already holds 'x'"),
        ([X | {"name": "row_mask"}], {}, "already holds 'row_mask'"),
        ([X | {"from": "xx"}], {}, "no column 'xx' for the field 'x'. Did you mean 'x'"),
        ([X | {"pad": 2**31}], {}, "`pad` is 2147483648, which does not fit i32"),
        ([X | {"length": 1, "shape": [1]}], {}, "exclude each other"),
        ([X | {"shape": [2**16, 2**15]}], {}, "too large"),
    ],
)
def test_fields_that_cannot_be_meant_are_refused(fields, keys, message):
    source = {"files": write.jsonl("a.jsonl", [{"x": 1}]), **keys}
    with pytest.raises(PlanfeedError, match=message):
        plan(sources={"a": source}, fields=fields, seq_len=1, global_batch_size=1)


def test_the_same_bytes_under_another_dtype_are_another_plan():
    name = write.jsonl("a.jsonl", [{"x": 0}])
    made = [
        plan(sources={"a": name}, fields=[X | {"dtype": each}], global_batch_size=1)
        for each in ("i32", "f32")
    ]
    assert made[0]["fingerprint"] != made[1]["fingerprint"]


def test_a_batch_may_need_more_shards_than_may_be_open():
    files = [write_jsonl(f"{tens}.jsonl", [{"x": tens + 1}, {"x": tens + 2}]) for tens in (10, 20, 30)]
    fields = [{"name": "x", "dtype": "i64"}]
    plan(sources={"data": files}, fields=fields, global_batch_size=7, shuffle=False, drop_last=False)
    batch = Loader("plan", max_open_shards=1).batch(0)
    assert batch["x"].tolist() == [11, 12, 21, 22, 31, 32, 0]
    assert batch["row_mask"].tolist() == [True] * 6 + [False]
