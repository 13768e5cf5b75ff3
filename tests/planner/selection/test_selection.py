"""`where`, `upsample`, `subsample` and `holdout_by`, from the config to the batches."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import pyarrow as pa
import pytest
from support import numbered, plan, steps_of, tokens_in, write_jsonl, write_megatron
from support.commands import call
from support.conditions import random_columns, random_condition
from support.data_files import RECORD_FORMATS, delimited, mds, parquet

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan
from planfeed.tools import open_plan

SHAPE = {"seq_len": 16, "global_batch_size": 4, "drop_last": False}


def records_with(columns, first=0):
    """A record for each dict of columns. All its tokens are its number, and it has 2 to 6."""
    return [{"tokens": [n] * (2 + n % 5), **each} for n, each in enumerate(columns, first)]


def scored(count=40, name="a.jsonl", first=0):
    return write_jsonl(name, records_with(({"score": n % 4} for n in range(first, first + count)), first))


def written_as(name, records):
    """A CSV's null is an empty cell. An MDS column holds nulls only as JSON."""
    if name in ("csv", "tsv"):
        records = [{key: "" if value is None else value for key, value in each.items()} for each in records]
    if name.startswith("mds"):
        return mds("mds", records, dict.fromkeys(records[0], "json"), compression=name.removeprefix("mds"))
    return RECORD_FORMATS[name](records)


def seen(folder="plan"):
    """How often a loader gives each record."""
    return Counter(piece[0] for step in steps_of(folder) for row in step for piece in row)


def planned(source, part=None, **config):
    build_plan(SHAPE | {"sources": {"s": source}} | config, "plan", holdout=part, force=True)
    return seen()


def account():
    found = json.loads(Path("plan/plan.json").read_text())["sources"]["s"]
    rest = found["planned"] + found["truncated"] + sum(found["dropped"].values()) + found["unread"]
    assert found["tokens_in"] == rest
    return found


def passes(test, record):
    return test(record | {"num_tokens": len(record["tokens"])}) is True


def size(records):
    return sum(len(record["tokens"]) for record in records)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_selections_agree_with_a_python_filter(seed):
    random = Random(seed)
    records = records_with(random_columns(random) for _ in range(120))
    (shared, shared_test), (own, own_test) = random_condition(random), random_condition(random, 1)
    tests = dict(random_condition(random, 1) for _ in range(random.randint(0, 3)))
    factors = {text: random.randint(1, 4) for text in tests}
    repeat = random.randint(1, 2)
    name = list(RECORD_FORMATS)[seed % len(RECORD_FORMATS)]
    anchor = {"tokens": [120, 120]} | random_columns(random)  # so that the plan is never empty
    inputs = [
        {"files": written_as(name, records[:70]), "where": own, "repeat": repeat},
        {"files": write_jsonl("rest.jsonl", records[70:])},
    ]
    source = {"inputs": inputs, "where": shared, "upsample": factors}
    stage = {"epochs": 1, "mix": {"anchor": 1, "s": 1}}

    selected = [
        each
        for n, each in enumerate(records)
        if passes(shared_test, each) and (n >= 70 or passes(own_test, each))
    ]
    expected = Counter()
    for each in selected:
        factor = next((factors[text] for text, test in tests.items() if passes(test, each)), 1)
        expected[each["tokens"][0]] = factor * (repeat if each["tokens"][0] < 70 else 1)
    stage["mix"]["s"] = int(bool(selected))
    plan(sources={"s": source, "anchor": write_jsonl("anchor.jsonl", [anchor])}, stages=stage, **SHAPE)
    assert seen() == expected + Counter([120])
    assert account()["dropped"].get("where", 0) >= size(records) - size(selected)
    assert account()["selection"] | {"notes": []} == {
        "records_before": 120,
        "tokens_before": size(records),
        "records_after": len(selected),
        "tokens_after": size(selected),
        "times_seen": pytest.approx(expected.total() / max(1, len(selected))),
        "notes": [],
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_the_same_values_select_the_same_records_from_every_format(name):
    random = Random(1)
    records = records_with(random_columns(random) for _ in range(60))
    source = {"files": written_as(name, records), "where": "score * count > -1 or not is_clean"}
    assert set(planned(source)) == {
        n
        for n, each in enumerate(records)
        if each["is_clean"] is False
        or (None not in (each["score"], each["count"]) and each["score"] * each["count"] > -1)
    }
    kept = seen()
    assert account()["dropped"] == {"where": size(each for n, each in enumerate(records) if n not in kept)}


@pytest.mark.slow
def test_classes_cross_chunks_and_files():
    count = 70_000
    for name, first in [("a", 0), ("b", count)]:
        numbers = range(first, first + count)
        parquet(f"{name}.parquet", pa.table({"tokens": [[n, n] for n in numbers], "n": numbers}))
    source = {
        "files": "*.parquet",
        "where": "n % 1000 < 3",
        "upsample": {"n % 1000 == 1": 2, "n % 2 == 0": 3},
    }
    expected = {n: 2 if n % 2 else 3 for n in range(2 * count) if n % 1000 < 3}
    assert planned(source, global_batch_size=64) == expected
    reasons = open_plan("plan").locate(file="b.parquet", record=66_003)
    assert "n % 1000 < 3" in json.dumps(reasons)


@pytest.mark.slow
@pytest.mark.parametrize("factors", [(3, 2), (0.5, 1.25), (0.1, 7)])
def test_each_class_acts_as_an_input_with_its_own_repeat(factors):
    file = scored(200)
    config = SHAPE | {"stages": {"epochs": 3}, "holdout": {"val": 0.1}, "min_tokens": 3}
    upsample = dict(zip(["score >= 3", "score >= 1"], factors, strict=True))
    classes = zip(["score >= 3", "1 <= score < 3", "score < 1"], [*factors, 1], strict=True)
    inputs = [{"files": file, "where": where, "repeat": 2 * factor} for where, factor in classes]
    one = plan(sources={"s": {"files": file, "repeat": 2, "upsample": upsample}}, **config)
    several = plan("several", sources={"s": {"inputs": inputs}}, **config)
    assert one["fingerprint"] == several["fingerprint"]
    assert account()["dropped"] | {"where": 0} == several["sources"]["s"]["dropped"] | {"where": 0}


def test_the_order_of_upsample_survives_a_rebuild_and_shows_in_diff():
    upsample = {"score >= 3": 4, "score >= 1": 2}  # Sorting these keys would swap them.
    made = plan(sources={"s": {"files": scored(), "upsample": upsample}}, **SHAPE)
    assert build_plan("plan", "again").fingerprint == made["fingerprint"]
    assert seen("again") == {n: [1, 2, 2, 4][n % 4] for n in range(40)}
    plan("other", sources={"s": {"files": "a.jsonl", "upsample": dict(sorted(upsample.items()))}}, **SHAPE)
    assert "sources.s.upsample was" in call("diff", "plan", "other").out


@pytest.mark.parametrize("change", [{"where": "score > 0"}, {"subsample": 0.5}, {"holdout_by": "score"}])
def test_keep_names_a_changed_key(change):
    config = SHAPE | {"holdout": {"val": 0.4}}
    plan(sources={"s": scored()}, **config)
    with pytest.raises(PlanfeedError, match=f"sources.s.{min(change)} was null"):
        build_plan(config | {"sources": {"s": {"files": "a.jsonl", **change}}}, None, keep=("plan", 1))


def test_a_subsample_is_nested_and_the_same_in_every_epoch_and_under_every_seed():
    file = scored(1000)
    tenth = set(planned(file, subsample=0.1))
    assert account()["dropped_records"] == {"subsample": 1000 - len(tenth)}
    assert account()["lost"] == 0
    assert 70 < len(tenth) < 130
    source = {"files": file, "subsample": 0.1, "repeat": 2}
    assert planned(source, seed=5, stages={"epochs": 3}) == dict.fromkeys(tenth, 6)
    assert account()["selection"]["times_seen"] == 6
    half = set(planned({"inputs": [{"files": file}], "subsample": 0.5}))
    assert tenth < half
    assert 440 < len(half) < 560
    # The holdout's hash is another, so it takes its share of the subsample, and not all or none.
    training = set(planned(file, subsample=0.5, holdout={"val": 0.5}))
    assert training == half & set(planned(file, holdout={"val": 0.5}))
    assert 200 < len(training) < 300


def test_an_evaluation_heeds_where_and_ignores_upsample_and_subsample():
    config = {"holdout": {"val": 0.5}}
    held = planned(scored(100), "val", **config)
    source = {"files": "a.jsonl", "where": "score > 0", "upsample": {"score > 1": 3}, "subsample": 0.2}
    assert planned(source, "val", **config) == {n: 1 for n in held if n % 4}
    assert build_plan("plan", None).steps


@pytest.mark.slow
@pytest.mark.parametrize(
    "forms",
    [
        [(pa.int64(), int), (pa.float64(), float), (pa.float32(), float), (pa.string(), str)],
        [(pa.float64(), lambda n: (2 * n + 1) / 10), (pa.float32(), lambda n: (2 * n + 1) / 10)],
        [
            (pa.uint64(), lambda n: 2**63 + 4096 * (n + 30)),
            (pa.float64(), lambda n: 2.0**63 + 4096 * (n + 30)),
        ],
        [(pa.string(), "https://例.org/{}".format), (pa.large_string(), "https://例.org/{}".format)],
    ],
)
def test_equal_values_fall_in_one_part_in_every_file_format_and_source(forms):
    sources = {}
    for number, (kind, form) in enumerate(forms):
        values = [form(n % 60 - 30) for n in range(120)]
        tokens = [[1000 * number + n] * 2 for n in range(120)]
        sources[f"p{number}"] = parquet(
            f"{number}.parquet", pa.table({"tokens": tokens, "g": pa.array(values, kind)})
        )
    for number, write, name in [(8, write_jsonl, "a.jsonl"), (9, delimited, "a.csv")]:
        columns = ({"g": forms[0][1](n % 60 - 30)} for n in range(120))
        sources[name] = write(name, records_with(columns, 1000 * number))
    sources["one record"] = write_jsonl("one.jsonl", [{"tokens": [10_000] * 9, "g": forms[0][1](-30)}])
    config = SHAPE | {"sources": sources, "holdout": {"val": 0.3, "test": 0.3}, "holdout_by": "g"}
    config["stages"] = {"epochs": 1, "mix": dict.fromkeys(list(sources)[:-1], 1)}
    parts = {}
    for part in None, "val", "test":
        build_plan(config, "plan", holdout=part, force=True)
        parts[part] = {n % 1000 % 60 for n in seen()}
    assert sorted(value for values in parts.values() for value in values) == list(range(60))
    assert all(len(values) > 8 for values in parts.values())


@pytest.mark.slow
@pytest.mark.parametrize("value", ["x", 1, 0.5, True])
def test_a_null_falls_back_on_the_records_own_hash(value):
    file = write_jsonl("a.jsonl", records_with({"g": value if n % 2 else None} for n in range(100)))
    config = {"holdout": {"val": 0.5}}
    own = set(planned(file, **config))
    by_value = set(planned(file, holdout_by="g", **config))
    assert {n for n in by_value if n % 2 == 0} == {n for n in own if n % 2 == 0}
    assert len({n for n in by_value if n % 2}) in (0, 50)


@pytest.mark.slow
def test_locate_gives_the_rule_and_the_condition_that_a_record_failed():
    inputs = [{"files": scored(), "where": "score != 1", "upsample": {"score == 2": 0.1}, "subsample": 0.8}]
    kept = planned({"inputs": inputs, "where": "score > 0"})
    reasons = [json.dumps(open_plan("plan").locate(file="a.jsonl", record=n)) for n in range(40)]
    assert all("score > 0 (sources.s.where)" in each for each in reasons[0::4])
    assert all("score != 1 (sources.s.inputs[0].where)" in each for each in reasons[1::4])
    assert all('"subsample"' in reasons[n] for n in range(3, 40, 4) if n not in kept)
    assert sum('"subsample"' in each for each in reasons) == account()["dropped_records"]["subsample"]
    assert any('"not_drawn"' in each for each in reasons[2::4])


def test_a_baked_plan_explains_and_is_rebuilt_without_the_store():
    made = plan(sources={"s": {"files": scored(), "where": "score > 0", "subsample": 0.9}}, **SHAPE)
    assert call("bake", "plan", "-o", "baked").code == 0
    shutil.rmtree(".planfeed")
    assert "score > 0 (sources.s.where)" in call("locate", "baked", "--file", "a.jsonl", "--record", "4").out
    assert build_plan("baked", None).fingerprint == made["fingerprint"]


def test_the_summary_and_the_report_give_the_selection_and_say_what_is_empty():
    inputs = [
        {"files": scored(), "where": "score >= 2", "upsample": {"score >= 3": 3, "score >= 9": 5}},
        {"files": scored(10, "b.jsonl", 40), "where": "score > 7"},
        {"files": scored(10, "c.jsonl", 50), "subsample": 1e-9, "holdout_by": "score"},
    ]
    write_jsonl("run.json", [SHAPE | {"sources": {"s": {"inputs": inputs}}}])
    out = call("plan", "run.json", "-o", "plan").out
    assert ["s", "60", "20", "240", "80", "2.000"] in [line.split() for line in out.splitlines()]
    call("report", "plan", "-o", "report.html")
    for text in out, Path("report.html").read_text():
        assert "times seen" in text
        assert "`upsample` finds no record to train on in sources.s.inputs[0] for `score " in text
        assert "`where` keeps no record of sources.s.inputs[1]" in text
        assert "`subsample` keeps no record of sources.s.inputs[2]" in text
        assert "`holdout_by` holds nothing out" in text


def test_a_file_that_is_held_out_in_two_ways_is_noted():
    sources = {"a": scored(), "s": {"files": "a.jsonl", "holdout_by": "score"}}
    plan(sources=sources, holdout={"val": 0.1}, **SHAPE)
    assert "also read by a under another `holdout_by`" in account()["selection"]["notes"][0]


@pytest.mark.parametrize(("values", "notes"), [(2, 1), (500, 0)])
def test_a_holdout_that_few_values_make_uneven_is_noted(values, notes):
    file = write_jsonl("a.jsonl", records_with({"g": n % values} for n in range(500)))
    planned(file, holdout={"val": 0.1}, holdout_by="g")
    assert sum("for a `holdout` of 10.0%" in each for each in account()["selection"]["notes"]) == notes


def test_a_record_that_where_drops_does_not_count_as_too_short():
    planned({"files": scored(), "where": "num_tokens >= 4", "min_tokens": 4}, checks={"max_dropped": 0})
    assert account()["dropped_records"] == {"where": 16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "top", "message"),
    [
        ({"where": "score = 3"}, {}, r"(?s)sources.s.where: this is not a condition.*score = 3\n {8}\^"),
        ({"upsample": {"f(score)": 2}}, {}, "sources.s.upsample: a condition can call nothing"),
        ({"upsample": {"score > 1": 0}}, {}, "expected a number .above 0"),
        ({"where": "score > 'a'"}, {}, "sources.s.where: `>` cannot compare a number with text"),
        ({"upsample": {"score": 2}}, {}, "sources.s.upsample: this is a number"),
        ({"where": "scor > 1"}, {}, "(?s)scor.*score"),
        ({"holdout_by": "scor"}, {}, "(?s)holdout_by.*score"),
        ({"where": "score > 9"}, {}, r"all its records are left out \(where\)"),
        ({"choose": 5, "upsample": {"score > 1": 2}}, {}, "`upsample` and `choose` exclude each other"),
        ({"choose": 5}, {"subsample": 0.5}, "`subsample` and `choose` exclude each other"),
        ({"subsample": 1.5}, {}, "sources.s.subsample: expected a number .above 0 and at most 1"),
        ({}, {"where": "score > 1"}, "where: this key has no default"),
        ({}, {"upsample": {"score > 1": 2}}, "upsample: this key has no default"),
        ({"upsample": {"score > 1": 1e9}}, {"limits": {"plan_bytes": "1GB"}}, "would take at least"),
        ({"upsample": {"score > 1": 1e9}, "repeat": 1e9}, {}, r"over 2\^60 tokens"),
    ],
)
def test_refusals(source, top, message):
    with pytest.raises(PlanfeedError, match=message):
        planned({"files": scored(), **source}, **top)


def test_a_new_threshold_reads_no_data():
    def run(threshold, **options):
        source = {"files": "data/a.jsonl", "where": f"score >= {threshold}"}
        write_jsonl("run.json", [SHAPE | {"sources": {"s": source}}])
        build_plan("run.json", "plan", force=True, **options)
        return set(seen())

    path = Path(scored(name="data/a.jsonl"))
    run(1)
    assert call("ingest", "run.json").code == 0
    stat = path.stat()
    path.write_bytes(b"\xff" * stat.st_size)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert run(2) == {n for n in range(40) if n % 4 >= 2}
    shutil.rmtree("data")
    assert run(3, locked=True) == {n for n in range(40) if n % 4 == 3}


def test_token_files_are_selected_by_their_attributes():
    documents = numbered([3] * 20)
    file = write_megatron("m", [[each] for each in documents])
    attributes = write_jsonl("scores.jsonl", [{"score": n} for n in range(20)])
    planned({"files": file, "attributes": attributes, "where": "score >= 15"})
    assert sorted(tokens_in(steps_of())) == tokens_in(documents[15:])


def test_fields_are_selected_too():
    file = write_jsonl("a.jsonl", [{"x": n} for n in range(20)])
    source = {"files": file, "where": "x < 4", "upsample": {"x == 0": 5}}
    made = plan(sources={"s": source}, fields=[{"name": "x", "dtype": "i64"}], global_batch_size=4)
    assert made["rows"] == 8


# A new value here changes which records users train on and evaluate.
GOLDEN = {
    "where": ({"where": "n % 3 > 0 and site != 'site 4'"}, "8d6b43b0b218b027"),
    "upsample": ({"upsample": {"n % 5 == 0": 2.5, "n % 2 == 0": 0.4}}, "59f1496ca790d718"),
    "subsample": ({"subsample": 0.4}, "8e4798ff491ab581"),
    "holdout_by text": ({"holdout_by": "url"}, "e02674742045c58e"),
    "holdout_by integers": ({"holdout_by": "n"}, "88355fd2f32ca4be"),
    "holdout_by floats": ({"holdout_by": "score"}, "7a46b4ab50b289f3"),
    "holdout_by Booleans": ({"holdout_by": "flag"}, "b6e67eedf711d90d"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GOLDEN)
def test_golden_fingerprints(name):
    keys, fingerprint = GOLDEN[name]
    columns = (
        {
            "n": n - 50,
            "site": f"site {n % 7}",
            "url": "é/" * (n % 23),
            "score": n / 4,
            "flag": [True, False, None][n % 3],
        }
        for n in range(200)
    )
    source = {"files": write_jsonl("a.jsonl", records_with(columns)), **keys}
    made = plan(sources={"s": source}, holdout={"val": 0.3}, stages={"epochs": 2}, **SHAPE)
    assert made["fingerprint"] == fingerprint
