"""`split_by`: a source for each value of a column."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import files_of, numbered, plan, steps_of, write_jsonl
from support.commands import ask, call

from planfeed.executor import Loader
from planfeed.formats.errors import CheckFailedError, PlanfeedError
from planfeed.planner import build_lock, build_plan

SHAPE = {"seq_len": 16, "global_batch_size": 4}
LANGUAGES = ["zh", "en", None, "en", "a/b", "en", "zh"]
MEMBERS = {
    "web/a%2Fb": 'lang == "a/b"',
    "web/en": 'lang == "en"',
    "web/zh": 'lang == "zh"',
    "web/null": "lang is None",
}
RECORDS = [
    {"tokens": tokens, "lang": LANGUAGES[number % 7], "score": number % 5}
    for number, tokens in enumerate(numbered([1 + number * 7 % 23 for number in range(210)]))
]


@pytest.fixture
def config():
    write_jsonl("web/0.jsonl", RECORDS[:100])
    write_jsonl("web/1.jsonl", RECORDS[100:])
    sources = {
        "first": write_jsonl("first.jsonl", [{"tokens": each} for each in numbered([9] * 30, 10_001)]),
        "web": {"files": "web/*.jsonl", "where": "score > 0", "split_by": "lang"},
        "last": write_jsonl("last.jsonl", [{"tokens": each} for each in numbered([9] * 30, 20_001)]),
    }
    mix = {"first": 1, "web": {"weight": 4, "temperature": 2}, "last": 1}
    return {"sources": sources, "mix": mix, "stages": [{"steps": 40}], **SHAPE}


def by_hand(config):
    """The same run, with a source and a `where` for each value."""
    web = {key: value for key, value in config["sources"]["web"].items() if key != "split_by"}
    members = {name: web | {"where": f"score > 0 and {text}"} for name, text in MEMBERS.items()}
    return config | {
        "sources": {"first": config["sources"]["first"], **members, "last": config["sources"]["last"]}
    }


def batches(folder, **options):
    loader = Loader(folder, outputs=["input_ids", "source_id", "slice_source"], **options)
    return loader.sources, [{name: each.tolist() for name, each in batch.items()} for batch in loader]


def split_values(values, **source):
    records = [{"tokens": [number + 1], "v": value} for number, value in enumerate(values)]
    source |= {"files": write_jsonl("v.jsonl", records), "split_by": "v"}
    return {"sources": {"s": source}, "seq_len": 1, "global_batch_size": 1}


VARIANTS = {
    "plain": ({}, {}),
    "by size": ({"mix": None, "stages": {"epochs": 2}}, {}),
    "selected": ({"holdout": {"v": 0.2}}, {"upsample": {"score == 4": 2.5}, "subsample": 0.8, "repeat": 1.5}),
    "skipped": ({"skip_steps": [[3, 9]], "packing": "concat"}, {"shuffle": {"window": 32}}),
    "ramped": (
        {
            "order_version": 2,
            "stages": [{"steps": 30, "ramp_to": {"web/en": 1, "web/null": 2}}, {"steps": 9, "seq_len": 32}],
        },
        {},
    ),
    "balanced": ({"balance": {"group": 2}, "stages": [{"steps": 9}, {"epochs": 1}, {"steps": 9}]}, {}),
    "filtered": (
        {
            "stages": [
                {
                    "steps": 9,
                    "where": {"web": "score < 4", "web/en": "num_tokens > 5", "web/zh": "score > 9"},
                },
                {
                    "steps": 9,
                    "exclude": [{"where": "score == 2"}],
                    "mix": {"web": {"weight": 1, "mix": {"en": 1, "null": 3}}},
                },
                {"steps": 30, "exclude": ["web/0.jsonl"], "seq_len": 8},
            ]
        },
        {"too_long": "truncate"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_members_train_as_sources_with_a_where_would(config, name):
    top_level, source = VARIANTS[name]
    config["sources"]["web"] |= source
    config |= top_level
    split = plan("split", **config)
    expected = plan("by-hand", **by_hand(config))
    assert batches("split") == batches("by-hand")
    assert list(split["sources"]) == ["first", *MEMBERS, "last"]
    assert split["stages"] == expected["stages"]
    for key in "planned", "rows", "epochs", "unread", "truncated":
        assert [each[key] for each in split["sources"].values()] == [
            each[key] for each in expected["sources"].values()
        ]
    for account in [*split["sources"].values(), *split["groups"].values()]:
        assert account["tokens_in"] == sum(
            [account[key] for key in ("planned", "truncated", "unread")] + [*account["dropped"].values()]
        )
    assert split["shards"] == 4  # A file is listed once, however many values it has.


@pytest.mark.slow
def test_an_evaluation_has_the_same_sources_as_its_run(config):
    config["holdout"] = {"v": 0.02}
    build_plan(config, "split", holdout="v")
    build_plan(by_hand(config), "by-hand", holdout="v")
    assert batches("split") == batches("by-hand")
    assert Loader("split").sources == list(build_plan(config, None).sources)


def test_what_where_drops_is_counted_once_under_the_group(config):
    found = plan(**config | {"stages": {"epochs": 3}})
    dropped = [len(each["tokens"]) for each in RECORDS if not each["score"]]
    group = found["groups"]["web"]
    assert (group["dropped"], group["dropped_records"]) == ({"where": sum(dropped)}, {"where": len(dropped)})
    assert (group["files"], group["records"]) == (2, len(RECORDS))
    assert group["planned"] == sum(found["sources"][name]["planned"] for name in MEMBERS)
    assert found["sources"]["web/zh"]["dropped"] == {}
    assert found["sources"]["web/zh"]["records"] == sum(
        each["lang"] == "zh" and each["score"] > 0 for each in RECORDS
    )
    assert f"web: dropped 42 records, {sum(dropped):,} tokens (where)" in call("info", "plan").out


@pytest.mark.parametrize(
    ("values", "where", "names"),
    [
        ([10, None, 9, -1, 10], None, ["-1", "9", "10", "null"]),
        ([True, False], None, ["false", "true"]),
        (["b", "", "B", "é/", "50%"], None, ["", "50%", "B", "b", "é%2F"]),
        (["null", None, "x"], "v is not None", ["null", "x"]),
        ([None, None], None, ["null"]),
    ],
)
def test_members_are_named_and_sorted_by_value(values, where, names):
    assert list(plan(**split_values(values, where=where))["sources"]) == [f"s/{name}" for name in names]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "source", "top_level", "message"),
    [
        (["null", None], {}, {}, "the value null would be named s/null, which clashes with the value 'null'"),
        (["a/b", "a%2Fb"], {}, {}, "s/a%2Fb, which clashes"),
        ([0.5], {}, {}, "'v' holds fractions"),
        (range(10_001), {}, {}, "more than 10,000 values"),
        ([1], {"where": "v > 1"}, {}, "no record is left to split"),
        ([1], {"choose": 1}, {}, "`split_by` and `choose` exclude each other"),
        (["en"], {}, {"mix": {"s/em": 1}}, "mix.s/em: there is no such source. Did you mean 's/en'"),
        (
            ["en"],
            {},
            {"stages": {"steps": 1, "mix": {"s": 1}, "ramp_to": {"s/em": 1}}},
            "ramp_to.s/em: there is no such",
        ),
        (["en"], {}, {"mix": {"s": 1, "s/en": 1}}, "names both s/en and its group"),
        (
            ["en"],
            {},
            {"stages": {"epochs": 1, "where": {"s/em": "num_tokens > 0"}}},
            "where.s/em: there is no such",
        ),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(values, source, top_level, message):
    with pytest.raises(PlanfeedError, match=message):
        plan(**split_values(values, **source), **top_level)


@pytest.mark.parametrize("other", ["s/en", "s/en/books"])
def test_a_member_may_not_take_a_name_of_the_config(other):
    config = split_values(["en", "zh"])
    config["sources"][other] = "v.jsonl"
    with pytest.raises(PlanfeedError, match=f"s/en, which clashes with sources.{other}"):
        plan(**config)


def test_a_bad_record_makes_no_member_and_is_listed():
    config = split_values(["en", "zh"], on_error="skip")
    Path("v.jsonl").write_text(Path("v.jsonl").read_text() + "{oops\n")
    assert list(plan(**config)["sources"]) == ["s/en", "s/zh"]
    assert "skipped v.jsonl" in call("info", "plan").out
    with pytest.raises(CheckFailedError, match="source s loses 0.333333 of its records as bad"):
        plan(**config, checks={"max_dropped": 0.1})


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"x": 1}, {"fields": [{"name": "x", "dtype": "i32"}]}),
        ({"prompt": "a", "response": "b"}, {"layout": "encoder_decoder", "tokenizer": "bytes", "seq_len": 8}),
    ],
)
def test_other_layouts_name_each_rows_member(record, keys):
    source = {"files": write_jsonl("v.jsonl", [record | {"v": v} for v in "abbccc"]), "split_by": "v"}
    plan(sources={"s": source}, global_batch_size=6, **keys)
    (batch,) = Loader("plan", outputs=["source_id"])
    assert sorted(batch["source_id"].tolist()) == [0, 1, 1, 2, 2, 2]


@pytest.mark.slow
def test_it_plans_from_a_lock_rebuilds_and_bakes(config):
    plan(**config)
    expected = batches("plan")
    build_lock(config, "run.lock")
    shutil.rmtree("web")
    build_plan(config, "locked", locked="run.lock")
    build_plan("plan", "rebuilt")
    assert files_of("locked") == files_of("rebuilt") == files_of("plan")
    assert call("bake", "plan", "-o", "baked").code == 0
    shutil.rmtree(".planfeed")
    assert batches("baked") == expected
    assert len(list(Path("baked/store/shards").glob("*/*"))) == 4
    assert call("verify", "baked", "--deep").code == 0


def test_it_is_read_from_a_bucket(config, bucket):
    plan(**config)
    build_plan(config | {"store": f"{bucket.url}/store", "storage": bucket.storage}, f"{bucket.url}/plan")
    assert batches(f"{bucket.url}/plan", storage=bucket.storage, cache="cache") == batches("plan")


def test_a_changed_source_number_is_damage(config):
    plan(**config)
    sources = np.load("plan/slice_sources.npy", "r+")
    sources[0] ^= 1
    sources.flush()
    with pytest.raises(PlanfeedError, match="does not match its checksum"):
        steps_of()


def test_audits_name_the_member(config):
    stage = {"epochs": 1, "drop_last": False, "where": {"web/zh": "score > 1"}}
    plan(**config | {"mix": {"web/en": 1, "web/zh": 1}, "stages": stage})
    assert call("export", "plan", "--to", "parquet", "-o", "all.parquet").code == 0
    assert call("locate", "plan", "--where", "score < 3", "-o", "some.parquet").code == 0
    lines = [*pq.read_table("all.parquet").to_pylist(), *pq.read_table("some.parquet").to_pylist()]
    lines += [
        each | each["columns"] for row in ask("show", "plan", "--step", 0)["rows"] for each in row["slices"]
    ]
    for line in lines:
        assert line["source"] == "web/" + (line["lang"] or "null").replace("/", "%2F")
    answer = ask("locate", "plan", "--file", "web/0.jsonl")
    gaps = {each["record"]: (each["source"], each["reason"]) for each in answer["not_trained"]}
    assert gaps[0] == gaps[6] == ("web/zh", "where")  # The source's condition, and then the stage's.
    assert gaps[2] == ("web/null", "not_mixed")
    assert not {1, 7} & gaps.keys()


@pytest.mark.slow
def test_keep_and_diff_name_the_cause(config):
    plan("old", **config)
    config["sources"]["web"]["split_by"] = "score"
    with pytest.raises(CheckFailedError, match="sources.web.split_by was .?lang.?, and is .?score"):
        build_plan(config, None, keep=("old", 40))
    plan("new", **config)
    assert ask("diff", "old", "new", code=1)["tokens"]["web/en"]["b"] == 0


def test_a_split_source_joins_in_flight(config):
    web = config["sources"].pop("web")
    config["sources"] = {"all/" + name: source for name, source in config["sources"].items()}
    config |= {"mix": {"all": 1}, "stages": [{"steps": 5}, {"name": "later", "steps": 5}]}
    plan("old", **config)
    config["sources"]["all/web"] = web | {"since": "later"}
    assert len(build_plan(config, "new", keep=("old", 5)).stages[1].mix) == 6


@pytest.mark.slow
def test_many_sources_are_folded_in_the_summary_the_report_and_diff():
    config = split_values([*range(300), *[0] * 300])
    config |= {"mix": {"s": {"weight": 1, "temperature": 100}}}
    plan("a", **config, stages={"steps": 900})
    plan("b", **config, stages={"steps": 1200})
    summary = call("info", "a").out
    changes = call("diff", "a", "b").out
    assert call("report", "a", "-o", "a.html").code == 0
    for text in summary, changes, Path("a.html").read_text():
        assert "s (300 sources)" in text
        assert text.count("s/") < 5
    assert "s: its sources run for 0.010 to 3.000 epochs" in summary
    assert changes.splitlines()[-1].split()[-3:] == ["900", "1,200", "+300"]
    assert len(ask("info", "a")["sources"]) == len(ask("diff", "a", "b", code=1)["tokens"]) == 300


def test_few_sources_are_listed_under_their_group(config):
    plan(**config)
    lines = call("info", "plan").out.split("\n\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == ["source", "first", "web", *MEMBERS, "last"]
    assert [line.split()[0] for line in lines if line.startswith("  ")] == list(MEMBERS)
    assert call("report", "plan", "-o", "a.html").code == 0
    assert "<td>  web/zh</td>" in Path("a.html").read_text()
