"""The entries of `exclude` that select by a condition, a list of values or a table."""

import gzip
import json
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import numbered, plan, steps_of, tokens_in, write_jsonl, write_megatron
from support.commands import ask, call
from support.conditions import random_columns, random_condition

from planfeed.formats import CheckFailedError, PlanfeedError
from planfeed.planner import build_plan

ONE_BY_ONE = {"seq_len": 1, "global_batch_size": 1, "shuffle": False}
TAKEDOWNS = {"column": "url", "from": "takedowns.txt"}


def config_with(*entries):
    """Record n of `web` is the token n. `code` has no url, and its ids are text."""
    web = [{"tokens": [n], "url": f"https://é.org/{n}", "id": n} for n in range(6)]
    code = [{"tokens": [10], "id": "2"}, {"tokens": [11], "id": "x"}, {"tokens": [12], "id": "02"}]
    sources = {"web": write_jsonl("web.jsonl", web), "code": write_jsonl("code.jsonl", code)}
    return {
        "sources": sources,
        "stages": [{"name": "clean", "epochs": 1, "exclude": list(entries)}],
    } | ONE_BY_ONE


def left_out(*entries):
    plan(**config_with(*entries))
    return sorted({*range(6), 10, 11, 12} - set(tokens_in(steps_of())))


def digests(folder="plan"):
    keys = (json.loads(line)["key"] for line in Path(folder, "shards.jsonl").read_text().splitlines())
    return [
        json.loads(Path(f".planfeed/shards/{key[:2]}/{key}/shard.json").read_text())["origin"] for key in keys
    ]


def write_table(**columns):
    pq.write_table(pa.table(columns), "hits.parquet")
    return {"from": "hits.parquet"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_each_kind_gives_the_plan_that_a_list_of_the_same_records_gives(seed):
    random = Random(seed)
    tokens = numbered([random.randint(1, 12) for _ in range(80)])
    records = [{"tokens": each, "n": n, **random_columns(random)} for n, each in enumerate(tokens)]
    numbers = []
    while not 0 < len(numbers) < 70:
        text, test = random_condition(random)
        numbers = [each["n"] for each in records if test(each | {"num_tokens": len(each["tokens"])}) is True]
    path = write_jsonl("web.jsonl", records)

    def outcome(entry):
        stages = [{"steps": 1 + seed}, {"steps": 40, "exclude": [entry]}]
        shape = {"seq_len": 8, "global_batch_size": 2, "pack_window": 16, "mix": {"web": 1}}
        manifest = plan(sources={"web": path}, stages=stages, **shape)
        return manifest["fingerprint"], manifest["sources"]["web"]["dropped"]

    expected = outcome({"file": path, "records": numbers})
    Path("numbers.txt").write_text("\n".join(map(str, numbers)))
    assert outcome({"where": text}) == expected
    assert outcome({"column": "n", "from": "numbers.txt"}) == expected
    assert outcome(write_table(file_digest=digests() * len(numbers), record=numbers)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: f"\n{text}\n\n".replace("\n", " \r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: b"\n".join(line.encode("utf-8-sig") for line in text.splitlines()),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_list_is_read_as_people_save_it(save):
    Path("takedowns.txt").write_bytes(save("https://é.org/1\nhttps://é.org/4"))
    assert left_out(TAKEDOWNS) == [1, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "lines", "kept"),
    [
        (pa.array([2**53, 2**53 + 1, None, -7]), f"{2**53 + 1}\n-7.0", [0, 2]),
        (pa.array([2**64 - 1, 2**64 - 2], pa.uint64()), f"{2**64 - 1}\n-1", [1]),
        (pa.array([0.7, 0.5, -0.0, None], pa.float32()), "0.7\n0", [1, 3]),
        (pa.array([True, False, None]), "False", [0, 2]),
        (pa.array(["007", "7", "null", None, ""]), "007\nnull\n\n", [1, 3, 4]),
    ],
)
def test_values_are_compared_in_the_columns_type(values, lines, kept):
    pq.write_table(pa.table({"tokens": [[n] for n in range(len(values))], "x": values}), "web.parquet")
    Path("x.txt").write_text(lines)
    stage = {"epochs": 1, "exclude": {"column": "x", "from": "x.txt"}}
    plan(sources={"web": "web.parquet"}, stages=stage, **ONE_BY_ONE)
    assert tokens_in(steps_of()) == kept


def test_each_input_compares_in_its_own_type():
    Path("ids.txt").write_text("2\nx\n")
    assert left_out({"column": "id", "from": "ids.txt"}) == [2, 10, 11]


def test_the_summary_and_locate_say_what_each_entry_matched():
    plan(**config_with())
    table = write_table(file_digest=[digests()[0], "0" * 32, digests()[0]], record=[5, 0, 5])
    Path("takedowns.txt").write_text("https://é.org/1\n\nhttps://other.org\nhttps://é.org/1\n")
    config = config_with(
        TAKEDOWNS, {"file": "code.jsonl", "records": 0}, {"where": "url.endswith('3')"}, table
    )
    Path("run.json").write_text(json.dumps(config))
    skips = "; it skips the inputs without its columns, in 'code'"
    assert [
        line for line in call("plan", "run.json", "-o", "new").out.splitlines() if "exclude[" in line
    ] == [
        "stages[0].exclude[0]: `url` in takedowns.txt matches 1 record; 1 of its 2 values matched nothing, "
        f"the first at line 3{skips}",
        f"stages[0].exclude[2]: `url.endswith('3')` matches 1 record{skips}",
        "stages[0].exclude[3]: the table hits.parquet matches 1 record; 1 of its 3 rows matched nothing, "
        "the first at row 1",
    ]
    gaps = ask("locate", "new", "--file", "web.jsonl")["not_trained"]
    start = "stage clean excludes it before its turn, by"
    assert {gap["record"]: (gap["reason"], gap["explanation"]) for gap in gaps} == {
        1: ("exclude", f"{start} `url` in takedowns.txt (stages[0].exclude[0])"),
        3: ("exclude", f"{start} `url.endswith('3')` (stages[0].exclude[2])"),
        5: ("exclude", f"{start} the table hits.parquet (stages[0].exclude[3])"),
    }


def test_what_locate_finds_is_excluded_under_another_path_and_other_tokens():
    texts = ["a clean page", "the test's question", "another page", "so the test's answer"]
    shape = {"tokenizer": "bytes", "seq_len": 32, "global_batch_size": 1, "packing": "none", "shuffle": False}
    plan(sources={"web": write_jsonl("web.jsonl", [{"text": text} for text in texts])}, **shape)
    assert call("locate", "plan", "--text", "the test's", "-o", "hits.parquet").code == 0
    Path("web.jsonl").rename("moved.jsonl")
    stage = {"epochs": 1, "exclude": {"from": "hits.parquet"}}
    plan(sources={"other": {"files": "moved.jsonl", "eos": False}}, stages=stage, **shape)
    assert [bytes(tokens_in(step)).decode() for step in steps_of()] == texts[::2]


def test_too_many_matches_for_the_memory_limit_are_refused():
    stage = {"epochs": 1, "exclude": {"where": "num_tokens > 0"}}
    config = {"sources": {"pile": write_megatron("pile", [[[1]]] * 60_000)}, "stages": stage} | ONE_BY_ONE
    with pytest.raises(PlanfeedError, match="Listing 60,000 or more records .* the `where` of a source"):
        build_plan(config | {"limits": {"memory_bytes": 10_000_000}}, None, workers=1)


@pytest.mark.slow
def test_empty_files_exclude_nothing():
    Path("takedowns.txt").write_text("")
    assert left_out(TAKEDOWNS, write_table(file_digest=[], record=[])) == []


def test_under_identity_index_the_path_must_match_too():
    Path("data/more").mkdir(parents=True)
    files = [write_megatron(f"data/{name}", [[[n]], [[n + 1]]]) for name, n in [("a", 10), ("more/a", 20)]]
    config = {"sources": {"pile": {"files": files, "identity": "index"}}} | ONE_BY_ONE
    plan(**config)
    digest, other = digests()
    assert digest == other
    assert call("locate", "plan", "--file", files[0], "--record", 1, "-o", "hits.parquet").code == 0
    plan(stages={"epochs": 1, "exclude": {"from": "hits.parquet"}}, **config)
    assert tokens_in(steps_of()) == [10, 20, 21]
    with pytest.raises(PlanfeedError, match="have the same `file_digest`"):
        plan(stages={"epochs": 1, "exclude": write_table(file_digest=[digest], record=[1])}, **config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"column": "ulr", "from": "list.txt"}, "no input has the column 'ulr'.*url"),
        ({"where": "ulr == 'a'"}, "no input has the column 'ulr'.*url"),
        ({"where": "id > 3"}, "where, in source code: `>` cannot compare"),
        ({"column": "url", "from": "absent.txt"}, "Cannot read .*absent.txt"),
        ({"column": "url", "from": "latin.txt"}, "latin.txt, line 2: this is not UTF-8"),
        ({"from": "list.txt"}, "list.txt is not a Parquet table.*add `column`"),
        ({"from": "absent.parquet"}, "Cannot read .*absent.parquet"),
        ({"column": "url"}, "expected one of these"),
        ({"where": "id > 3", "file": "web.jsonl"}, "expected one of these"),
        ({"from": "list.txt", "records": [1]}, "expected one of these"),
    ],
)
def test_a_bad_entry_is_named(entry, message):
    Path("list.txt").write_text("a\n")
    Path("latin.txt").write_bytes("a\né\n".encode("latin-1"))
    with pytest.raises(PlanfeedError, match=rf"stages\[0\].exclude\[0\].*{message}"):
        left_out(entry)


def test_a_line_that_no_column_could_hold_is_refused():
    Path("ids.txt").write_text("id\n3\n")
    config = config_with({"column": "id", "from": "ids.txt"})
    del config["sources"]["code"]
    with pytest.raises(
        PlanfeedError, match="line 1: 'id' cannot be a value of 'id', which holds whole numbers"
    ):
        plan(**config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"record": [6]}, "row 0: .*web.jsonl has no record 6"),
        ({"record": [-1]}, "has no record -1"),
        ({"record": [None]}, "rows without a `record`"),
        ({"row": [1]}, "has no column `record`"),
    ],
)
def test_a_bad_table_is_refused(columns, message):
    plan(**config_with())
    with pytest.raises(PlanfeedError, match=message):
        left_out(write_table(file_digest=digests()[:1], **columns))


def test_keep_and_diff_name_a_changed_file():
    Path("takedowns.txt").write_text("https://é.org/4\n")
    config = config_with(TAKEDOWNS) | {"mix": {"web": 1}}
    plan(**config)
    Path("takedowns.txt").write_text("https://é.org/4\nhttps://é.org/2\n")
    with pytest.raises(
        CheckFailedError, match="takedowns.txt has changed.*\n.*record 2 of web.jsonl, by `url`"
    ):
        build_plan(config, None, keep=("plan", 3))
    with pytest.warns(UserWarning, match="takedowns.txt has changed"):
        build_plan(config, "new", keep=("plan", 2))
    assert "takedowns.txt has changed" in ask("diff", "plan", "new", code=1)["causes"][0]

    Path("takedowns.txt").write_text("https://é.org/4\nhttps://other.org\n")
    plan("new", **config)
    assert "takedowns.txt has changed" in ask("diff", "plan", "new")["notes"][0]


def test_a_lock_needs_no_data_and_a_rebuild_no_list():
    Path("takedowns.txt").write_text("https://é.org/4\n")
    Path("run.json").write_text(json.dumps(config_with(TAKEDOWNS)))
    assert call("ingest", "run.json").code == 0
    Path("web.jsonl").unlink()
    Path("takedowns.txt").write_text("https://é.org/4\nhttps://é.org/2\n")
    locked = build_plan("run.json", "plan", locked=True)
    assert sorted(tokens_in(steps_of())) == [0, 1, 3, 5, 10, 11, 12]
    Path("takedowns.txt").unlink()
    rebuilt = build_plan("plan", "again")
    assert (rebuilt.fingerprint, rebuilt.settings) == (locked.fingerprint, locked.settings)
