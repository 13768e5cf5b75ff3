"""The kernel that takes text from JSON Lines, against Python's json."""

import json
from random import Random

import numpy as np
import pytest

from planfeed.formats.readers.json_text import text_at
from planfeed.formats.readers.text_stream import Lines

CHARACTERS = 'ab "\\/\b\f\n\r\t\0\x1f\x7f#]\x80é\u07ff\u0800東\ud7ff\ue000\uffff🙂\U0010ffff'
EDITS = [*(bytes([byte]) for byte in b'{}[]",:\\u0-+.eEdt \t\0\xff\xc3'), b"", b"\\ud800", b'"text":1,']


def texts_of(lines):
    data = b"\n".join([*lines, b""])
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 10)
    found = text_at(Lines(data, np.append(0, ends[:-1] + 1), ends, np.arange(len(ends))), "text")
    return None if found is None else found.to_pylist()


def random_text(random):
    return "".join(random.choices([*CHARACTERS, "plain words"], k=random.randrange(8)))


def random_value(random, depth=3):
    count = random.randrange(3)
    if depth and random.random() < 0.25:
        return [random_value(random, depth - 1) for _ in range(count)]
    if depth and random.random() < 0.3:
        return {key: random_value(random, depth - 1) for key in random.sample(["text", "", "é"], count)}
    return random.choice([None, True, False, 0, -10, 1.5, -2e-30, 1e100, random_text(random)])


def random_line(random):
    items = [("text", random_text(random)), *((key, random_value(random)) for key in ("tex", "texts"))]
    record = dict(random.sample(items, len(items)))
    separators = random.choice([(",", ":"), (" , ", "\t: ")])
    line = json.dumps(record, ensure_ascii=random.random() < 0.5, separators=separators)
    return (random.choice(["", " "]) + line + random.choice(["", "\r"])).encode()


def test_valid_lines_give_their_text():
    random = Random(0)
    lines = [random_line(random) for _ in range(2000)] + [rb'{"\u0074ext": "\/\u00E9", "a": [ ], "b": { }}']
    assert texts_of(lines) == [json.loads(line)["text"] for line in lines]


@pytest.mark.slow
def test_a_damaged_line_is_given_up_unless_json_reads_it_alike():
    random = Random(1)
    taken = 0
    for _ in range(10_000):
        line = random_line(random)
        at = random.randrange(len(line))
        line = line[:at] + random.choice(EDITS) + line[at + random.choice([0, 1, 1, 1000]) :]
        if (found := texts_of([line])) is not None:
            assert found == [json.loads(line.decode())["text"]]
            taken += 1
    assert 1000 < taken < 9000


@pytest.mark.parametrize(
    "lines",
    [
        [b'{"text": "a"}{"text": "b"}'],
        [b'{"text":', b'"a"}'],
        [b'{"text": "a", "text": "b"}'],
        [b'{"text": "a",}'],
        [b'{"meta": {"text": "a"}}'],
        [b'[{"text": "a"}]'],
        [b'{"text": "a", "n": NaN}'],
        [b'{"text": "a", "n": [1}}'],
        [b'{"text": "a", "n": ' + b"[" * 100 + b"]" * 100 + b"}"],
        [b'{"text": "\xed\xa0\x80"}'],
    ],
)
def test_unusual_lines_are_left_to_the_general_reader(lines):
    assert texts_of([b'{"text": "fine"}', *lines]) is None
