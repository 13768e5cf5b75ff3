"""Columns from `attributes`: files beside the data files, with the same records."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.data_files import RECORD_FORMATS, TOKEN_FORMATS, jsonl, notes_of, save, with_keys
from support.stored_columns import SHAPE, stored, values_of

from planfeed.formats.errors import PlanfeedError
from planfeed.planner import build_lock, build_plan


def data(name="a", ids=(1, 2, 3), **more):
    return jsonl(f"data/{name}.jsonl", [{"text": "words", "id": each, **more} for each in ids])


def scores(name="a", ids=(1, 2, 3), **more):
    return jsonl(f"scores/{name}.jsonl.gz", [{"id": each, "score": each / 2, **more} for each in ids])


SOURCE = {"files": "data/*.jsonl", "attributes": "scores/*.jsonl.gz"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECORD_FORMATS if name != "save_to_disk"])
def test_attributes_in_every_format(name):
    attributes = RECORD_FORMATS[name]([{"id": each, "score": each / 2} for each in (1, 2, 3)])
    found = stored({"files": data(url="u"), "attributes": attributes}, "score", "url")
    assert found == {"score": [0.5, 1, 1.5], "url": ["u"] * 3}


@pytest.mark.slow
@pytest.mark.parametrize("name", TOKEN_FORMATS)
def test_token_files_get_their_columns_from_attributes(name):
    source = TOKEN_FORMATS[name]([[5, 0], [6, 7, 0], [8, 0]])
    assert stored(with_keys(source, attributes=scores()), "score") == {"score": [0.5, 1, 1.5]}
    with pytest.raises(PlanfeedError, match="has 2 records, and its data file .* has 3"):
        stored(with_keys(source, attributes=scores("short", [1, 2])), "score")
    with pytest.raises(PlanfeedError, match="`attributes`"):
        stored(source, "score")


def test_dolmas_shape():
    spans = [[[0, 5, 0.25]], [], [[0, 5, 1]]]
    records = [
        {"id": str(number), "source": "web", "attributes": {"tagger__en": each, "quality": {"hq": number}}}
        for number, each in enumerate(spans, 1)
    ]
    source = {"files": data(source="web"), "attributes": jsonl("a.json.gz", records)}
    assert stored(source, "tagger__en", "attributes.quality.hq", "source") == {
        "tagger__en": [0.25, None, 1],
        "attributes.quality.hq": [1, 2, 3],
        "source": ["web"] * 3,
    }
    records[1]["attributes"]["tagger__en"] = [[0, 2, 0.1], [2, 5, 0.9]]
    with pytest.raises(PlanfeedError, match="b.json.gz, record 1: the column 'tagger__en' is a list"):
        stored(source | {"attributes": jsonl("b.json.gz", records)}, "tagger__en")


def test_a_name_in_both_must_agree_or_say_which():
    data(score=9)
    scores()
    with pytest.raises(PlanfeedError, match="record 0: 'score' is 0.5.* it is 9.0. Write `attributes.score`"):
        stored(SOURCE, "score")
    assert stored(SOURCE, "attributes.score") == {"attributes.score": [0.5, 1, 1.5]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a": [1, 2, 3], "b": [4]},
            "scores/b.jsonl.gz has 1 records, and its data file .*data/b.jsonl has 2",
        ),
        ({"a": [1, 3, 2], "b": [4, 5]}, "scores/a.jsonl.gz, record 1: 'id' is 3, and in .*a.jsonl it is 2"),
        ({"b": [4, 5]}, "1 attribute files for 2 data files, which leaves .*data/a.jsonl without"),
        ({"a": [1, 2, 3], "aa": [1], "b": [4, 5]}, "leaves .*scores/aa.jsonl.gz without"),
        ({"b": [4, 5], "c": [1]}, "scores/b.jsonl.gz would go with .*a.jsonl, but is named like .*b.jsonl"),
        ({}, "sources.data.attributes"),
    ],
)
def test_files_that_do_not_match_are_refused_even_if_no_column_is_used(files, message):
    data("a")
    data("b", [4, 5])
    for name, ids in files.items():
        scores(name, ids)
    for _ in "cold", "warm":
        with pytest.raises(PlanfeedError, match=message):
            stored(SOURCE)


def test_an_unknown_name_lists_those_of_both_files():
    with pytest.raises(PlanfeedError, match="no file has the column 'nope'.*text, id, score"):
        stored({"files": data(), "attributes": scores()}, "nope")


def test_a_bad_line_of_attributes_is_an_error_or_a_note():
    source = {"files": data(), "attributes": save("a.jsonl", '{"x": 1}\n{"x": \n{"x": 3}\n')}
    with pytest.raises(PlanfeedError, match="a.jsonl, record 1: it is not valid JSON"):
        stored(source, "x")
    assert stored(source, "x", on_error="skip") == {"x": [1, None, 3]}
    assert notes_of("plan") == {"unreadable_values_of_a_column_taken_as_null": 1}


def test_keep_names_the_column_whose_values_changed():
    data()
    config = {"sources": {"data": SOURCE | {"where": "rank > 1"}}, **SHAPE}
    jsonl("scores/a.jsonl.gz", [{"rank": rank} for rank in (1, 2, 3)])
    build_plan(config, "plan")
    jsonl("scores/a.jsonl.gz", [{"rank": rank} for rank in (3, 2, 1)])
    with pytest.raises(PlanfeedError, match="the column 'rank' has other values for a.jsonl"):
        build_plan(config, None, keep=("plan", 1))


def test_new_scores_on_an_executor_and_from_a_lock():
    for name in "abc":
        data(name)
        scores(name, kind=name)
    config = {"sources": {"data": SOURCE}, "columns": "kind", **SHAPE}
    build_plan(config, None, workers=1)
    scores("b", kind="changed")
    with ThreadPoolExecutor(2) as executor:
        build_lock(config, "run.lock", executor=executor)
    Path("data").rename("gone")
    Path("scores").rename("gone too")
    build_plan(config, "plan", locked="run.lock")
    assert values_of() == {"kind": ["a"] * 3 + ["changed"] * 3 + ["c"] * 3}
    with pytest.raises(PlanfeedError, match="sources.data.attributes: it is"):
        build_plan(config | {"sources": {"data": SOURCE | {"attributes": "x"}}}, None, locked="run.lock")
