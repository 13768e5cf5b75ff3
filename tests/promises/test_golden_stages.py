"""The order under a stage's `where` and under `exclude` by columns, pinned like those of test_golden.py."""

from pathlib import Path

import pytest
from support import write_jsonl

from planfeed.planner import build_plan

WHERE = [
    {"steps": 5},
    {"steps": 6, "where": {"web": "score >= 2", "web/b": "num_tokens < 40"}},
    {"steps": 3, "where": {"web/a": "score != 3"}},
    {"epochs": 1},
]
EXCLUDE = [
    {"steps": 5, "exclude": {"where": "score == 4 and num_tokens > 20"}},
    {"steps": 30, "exclude": {"column": "id", "from": "ids.txt"}, "where": {"web": "score > 0"}},
]
GOLDEN = {
    "where": ({"stages": WHERE}, "fd03b806cffc608c"),
    "where, concat": ({"stages": WHERE, "packing": "concat", "repeat": 1.5}, "3586251d125bc6b9"),
    "where, in order": ({"stages": WHERE, "shuffle": False}, "f019ae8bd0357b29"),
    "exclude": ({"stages": EXCLUDE}, "b7481b65cb57cbbc"),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_the_order_is_the_same_in_every_release(name):
    change, expected = GOLDEN[name]
    config = {
        "seq_len": 32,
        "global_batch_size": 8,
        "pack_window": 50,
        "mix": {"web/a": 2, "web/b": 1},
        **change,
    }
    records = [{"tokens": [n] * (1 + n * n * 7 % 53), "id": f"page {n}", "score": n % 5} for n in range(300)]
    config["sources"] = {
        "web/a": {"files": write_jsonl("a.jsonl", records[:200]), "repeat": config.pop("repeat", 1)},
        "web/b": write_jsonl("b.jsonl", records[200:]),
    }
    Path("ids.txt").write_text("".join(f"page {n}\n" for n in range(0, 300, 7)))
    assert build_plan(config, None).fingerprint == expected
