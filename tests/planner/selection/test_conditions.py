"""The language of conditions: what it computes, and what it refuses."""

import pickle
from pathlib import Path
from random import Random

import pyarrow as pa
import pytest
from support.conditions import random_columns, random_condition

from planfeed.formats import PlanfeedError
from planfeed.planner.config.condition import parse_condition
from planfeed.planner.selection.evaluate import passing

COLUMNS = {
    "single": pa.array([0.7, 0.1, None], pa.float32()),
    "double": pa.array([-0.0, float("nan"), 0.7]),
    "id": pa.array([2**62, 2**62 + 1, -1]),
    "hash": pa.array([2**64 - 1, 2**63, 7], pa.uint64()),
    "url": pa.array(["https://a.org/#x", "http://b.com/`y`", None]),
    "meta.größe": pa.array([1, 2, 3]),
    "top-level domain": pa.array(["org", "com", None]),
    "nothing": pa.nulls(3),
}


def passed(text):
    return passing(parse_condition(text), COLUMNS, 3).nonzero()[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("float_type", [pa.float32(), pa.float64()])
def test_random_conditions_equal_plain_python(float_type):
    random = Random(0)
    records = [random_columns(random) | {"num_tokens": random.randint(1, 9)} for _ in range(200)]
    columns = {name: pa.array([record[name] for record in records]) for name in records[0]}
    columns["score"] = columns["score"].cast(float_type)
    for _ in range(500):
        text, function = random_condition(random)
        expected = [function(record) is True for record in records]
        assert passing(parse_condition(text), columns, len(records)).tolist() == expected, text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("single >= 0.7", [0]),
        ("single in [0.1, 5]", [1]),
        ("single * 2 == 1.4", [0]),
        ("double in [0]", [0]),
        ("not double > 0", [0, 1]),
        (f"id == {2**62 + 1}", [1]),
        (f"id in [{2**62}, 0.5, {2**63}]", [0]),
        (f"id < {2**63}", [0, 1, 2]),
        (f"hash == {2**64 - 1} or hash % 10 == 7", [0, 2]),
        ("hash > -1 and hash > id", [0, 1, 2]),
        ("1 < meta.größe <= 2", [1]),
        ("meta.größe / 2 == 1.5 or -meta.größe == -1", [0, 2]),
        ("meta.größe ** 2 > 2 ** 3", [2]),
        ("hash % 2 ** 4 == 15 and id ** 1 % 2 == 0", [0]),
        ("id % 2 ** 4 == 1", [1]),
        ("hash >= 2 ** 63 and hash / 2 ** 64 < 0.75", [1]),
        ("meta.größe ** -1 == 2 ** -1 and 2 ** meta.größe == 4", [1]),
        ("`top-level domain` == 'org' or\n  meta.`größe` == 3", [0, 2]),
        ("url.contains('#x') or url.endswith('`y`')", [0, 1]),
        ("url.startswith(('https:', 'ftp:'))", [0]),
        ("url.contains('.*')", []),
        ("url not in []", [0, 1]),
        ("nothing > 1 or nothing == 'a' or nothing.contains('a') or nothing or nothing + 1 in [2]", []),
        ("nothing is None", [0, 1, 2]),
        ("True", [0, 1, 2]),
    ],
)
def test_what_a_condition_selects(text, expected):
    assert passed(text) == expected


@pytest.mark.parametrize(
    ("before", "marked", "problem"),
    [
        ("id ", "= 3", "Compare with `==`"),
        ("meta.größe > 1 and ", "url > 3", "cannot compare text with a number"),
        ("", "url in ['a', 3]", "cannot compare text with 3"),
        ("id > 0 or ", "id.contains('1')", "needs text"),
        ("", "id and id > 1", "needs true or false"),
        ("", "id + 1", "must be true or false"),
        ("", "id * 4 > 0", "does not fit in 64 bits"),
        ("", "id ** 2 > 0", "does not fit in 64 bits"),
        ("id == ", "None", "is None"),
        ("id is ", "True", "only with None"),
        ("'a' in ", "url", ".contains"),
        ("", "(id > 1) & (id < 3)", "write `and`"),
        ("id > 1 ", "# or more", "comment"),
        ("id > ", str(2**64), "64 bits"),
        ("id in [1, ", "id]", "expected a number"),
        ("", "open('made', 'w')", "can call nothing"),
        ("", "url.upper() == 'A'", "can call nothing"),
        ("", "''.__class__ == 1", "before a dot"),
        ("", "[x for x in url]", "may hold only"),
        ("", "url[0] == 'h'", "may hold only"),
    ],
)
def test_a_bad_condition_is_an_error_that_marks_its_place(before, marked, problem):
    with pytest.raises(PlanfeedError) as caught:
        passed(before + marked)
    message, shown, marker = str(pickle.loads(pickle.dumps(caught.value))).splitlines()
    assert problem in message
    assert shown[marker.index("^") :] == marked
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "text",
    [
        "(" * 5000 + "id" + ")" * 5000,
        "not " * 5000 + "id",
        "id" + " + 1" * 20_000,
        "id > 1 or " * 10**6,
        "\0",
        "",
    ],
    ids=["brackets", "not", "sum", "long", "null", "empty"],
)
def test_a_very_long_deep_or_empty_condition_is_refused_in_a_short_message(text):
    with pytest.raises(PlanfeedError) as caught:
        parse_condition(text)
    assert len(str(caught.value)) < 400
