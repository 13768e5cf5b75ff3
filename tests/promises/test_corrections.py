"""When ingest is corrected, new runs get the new tokens, and a run in flight keeps those that it had."""

import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import numbered, records_of, steps_of, tokens_in, write_jsonl, write_tokens
from support.commands import ask, call

from planfeed.formats import CheckFailedError, PlanfeedError
from planfeed.formats.readers import FORMATS
from planfeed.planner import build_lock, build_plan
from planfeed.planner.ingest import record_files
from planfeed.planner.ingest.versions import SECOND_TRY, VERSIONS

KEPT_SHARD, KEPT_FILE = "files_that_keep_an_older_shard", "files_that_older_rules_chose"
SHIFT = 10_000  # what the corrected encoder adds to each id
CONFIG = {
    "seq_len": 8,
    "global_batch_size": 2,
    "holdout": {"val": 0.3},
    "sources": {"web": "web/*.jsonl"},
    "stages": [{"steps": 6, "mix": {"web": 1}}],
}


def save(config=CONFIG, **changes):
    write_jsonl("run.json", [config | changes])


@pytest.fixture
def correct(monkeypatch):
    """A function that installs a planfeed with another encoder of tokens."""

    def correct(shift=SHIFT):
        def corrected(*arguments):
            made = encode(*arguments)
            return dataclasses.replace(made, tokens=made.tokens + shift)

        monkeypatch.setattr(record_files, "encode", corrected)
        monkeypatch.setitem(VERSIONS, "tokens", VERSIONS["tokens"] + 1)

    encode = record_files.encode
    return correct


@pytest.fixture
def running():
    """A run with its plan in `old`, its evaluation plan in `old-val`, and its lock."""
    for number in range(2):
        write_tokens(f"web/{number}.jsonl", numbered([3, 5, 8] * 9, 1000 * number + 1))
    save()
    build_plan("run.json", "old")
    build_plan("run.json", "old-val", holdout="val")
    build_lock("run.json")


def is_corrected(folder):
    return {token > SHIFT for token in tokens_in(steps_of(folder))}


def locked_files():
    return [file for each in json.loads(Path("run.lock").read_text())["inputs"] for file in each["files"]]


CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
FIELDS = [{"name": "x", "dtype": "i32"}]
# A record, the settings that it needs, and the versions that decide its shard.
KINDS = [
    ({"text": "a b"}, {}, {"documents", "tokenizer"}),
    ({"tokens": [1, 2]}, {}, {"tokens"}),
    ({"tokens": [1, 2]}, {"preprocess": "mine:same"}, {"tokens", "preprocess"}),
    ({"prompt": "a", "response": "b"}, {}, {"examples", "prompts", "tokenizer"}),
    (
        {"messages": CHAT},
        {"chat_template": "t.jinja", "eos": True},
        {"examples", "conversations", "tokenizer"},
    ),
    ({"x": 1}, {"fields": FIELDS}, {"fields"}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("record", "settings", "expected"), KINDS)
def test_a_version_is_in_the_keys_of_just_the_shards_that_it_decides(monkeypatch, record, settings, expected):
    Path("mine.py").write_text("def same(record): return record")
    Path("t.jinja").write_text(TEMPLATE)
    shape = {} if "fields" in settings else {"seq_len": 8, "tokenizer": "bytes"}
    save({"sources": {"a": write_jsonl("a.jsonl", [record])}, "global_batch_size": 1}, **shape, **settings)

    def key():
        Path("run.lock").unlink(missing_ok=True)
        build_lock("run.json")
        return locked_files()[0]["key"]

    first, deciding = key(), set()
    for name, version in list(VERSIONS.items()):
        with monkeypatch.context() as patch:
            patch.setitem(VERSIONS, name, version + 1)
            deciding |= {name} if key() != first else set()
    assert deciding == expected | {"jsonl"}


def test_every_reader_has_a_version():
    assert FORMATS.keys() <= VERSIONS.keys()


def test_a_corrected_reader_is_asked_for_the_columns_again(monkeypatch):
    write_jsonl("a.jsonl", [{"tokens": [1, 2], "input_ids": [3, 4]}])
    reader = FORMATS["jsonl"]
    for column, expected in ("tokens", [1, 2]), ("input_ids", [3, 4]):
        monkeypatch.setitem(FORMATS, "jsonl", dataclasses.replace(reader, columns=lambda _, c=column: [c]))
        monkeypatch.setitem(VERSIONS, "jsonl", VERSIONS["jsonl"] + 1)
        assert records_of("a.jsonl") == [expected]


def test_a_corrected_reader_of_tokens_is_asked_for_the_layout_again(monkeypatch):
    np.save("a.npy", np.arange(1, 9, dtype=np.uint16))
    assert records_of("a.npy") == [list(range(1, 9))]
    reader = FORMATS["flat"]

    def layout(file):
        old = reader.layout(file)
        return dataclasses.replace(
            old, first_byte=old.first_byte + 2, tokens=7, lengths=lambda: [np.array([7])]
        )

    monkeypatch.setitem(FORMATS, "flat", dataclasses.replace(reader, layout=layout))
    monkeypatch.setitem(VERSIONS, "flat", VERSIONS["flat"] + 1)
    assert records_of("a.npy") == [list(range(2, 9))]


def test_a_new_run_on_a_warm_store_gets_the_corrected_tokens(running, correct):
    correct()
    assert build_plan("run.json", "new").sources["web"].notes == {}
    assert tokens_in(steps_of("new")) == [token + SHIFT for token in tokens_in(steps_of("old"))]
    Path("run.lock").unlink()
    assert build_lock("run.json").notes == []
    build_plan("run.json", "locked", locked=True)
    assert steps_of("locked") == steps_of("new")


@pytest.mark.slow
@pytest.mark.parametrize("on_a_cluster", [False, True])
def test_keep_keeps_the_shards_through_several_corrections_and_says_so(running, correct, on_a_cluster):
    shutil.rmtree(".planfeed/memos")
    Path("web/1.jsonl").rename("web/2.jsonl")
    for old, new in ("old", "new"), ("new", "newer"):
        correct()
        with ThreadPoolExecutor(1) as pool:
            manifest = build_plan("run.json", new, keep=(old, 3), executor=pool if on_a_cluster else None)
        assert manifest.sources["web"].notes == {KEPT_SHARD: 2}
        assert steps_of(new) == steps_of("old")
    said = call("plan", "run.json", "--dry-run", "--keep", "old:3").out
    assert all(words in said for words in ["2 files that keep an older shard", "newer shards", "new source"])


def test_planning_onto_a_run_s_plan_after_a_correction_names_keep_and_that_works(running, correct):
    before = steps_of("old")
    correct()
    with pytest.raises(PlanfeedError, match="different plan.*`--keep .*old:STEP`"):
        build_plan("run.json", "old")
    save(stages=[{"steps": 9, "mix": {"web": 1}}])
    assert build_plan("run.json", "old", keep=("old", 6), force=True).steps == 9
    assert steps_of("old")[:6] == before
    assert is_corrected("old") == {False}


@pytest.mark.slow
def test_an_evaluation_plan_keeps_the_shards_of_its_run(running, correct):
    correct()
    for number, how in enumerate([{"keep": ("old", 0)}, {"keep": ("old-val", 1)}, {"locked": True}]):
        assert build_plan("run.json", f"val{number}", holdout="val", **how).sources["web"].notes
        assert steps_of(f"val{number}") == steps_of("old-val")


def test_a_lock_keeps_its_shards_through_ingest_and_a_new_name_and_says_so(running, correct):
    keys = [file["key"] for file in locked_files()]
    correct()
    assert build_plan("run.json", "before", locked=True).sources["web"].notes == {KEPT_SHARD: 2}
    assert "web: ingest noted 2 files that keep an older shard" in call("ingest", "run.json").out
    assert build_plan("run.json", "after", locked=True).sources["web"].notes == {KEPT_SHARD: 2}
    assert steps_of("before") == steps_of("after") == steps_of("old")
    save(sources={"renamed": "web/*.jsonl"}, stages=[{"steps": 1}])
    assert "delete any lock" in ask("ingest", "run.json")["notes"][0]
    assert [file["key"] for file in locked_files()] == keys


def test_a_file_that_is_new_or_changed_is_the_users_change(running, correct):
    correct()
    write_tokens("web/1.jsonl", [[1, 2, 3]])
    write_tokens("web/2.jsonl", [[4, 5, 6]])
    with pytest.raises(CheckFailedError, match="(?s)1.jsonl gives other tokens.*2.jsonl is new") as error:
        build_plan("run.json", "new", keep=("old", 3))
    assert "0.jsonl" not in str(error.value)
    build_lock("run.json")
    assert [list(file.get("notes", [])) for file in locked_files()] == [[KEPT_SHARD], [], []]


def test_an_input_whose_settings_changed_gets_new_shards(running, correct):
    correct()
    save(strip_tokens=[0])
    assert build_lock("run.json").notes == []
    build_plan("run.json", "new", locked=True)
    assert is_corrected("new") == {True}


@pytest.mark.slow
@pytest.mark.parametrize("locked", [False, True])
def test_a_run_moves_to_the_corrected_data_in_a_new_source(running, correct, locked):
    correct()
    stages = [{"steps": 3, "mix": {"web": 1}}, {"steps": 3, "mix": {"mended": 1}}]
    save(sources={"web": "web/*.jsonl", "mended": "web/*.jsonl"}, stages=stages)
    for _ in range(2 * locked):
        build_lock("run.json")
    build_plan("run.json", "new", keep=("old", 3), locked=locked)
    assert steps_of("new")[:3] == steps_of("old")[:3]
    assert min(tokens_in(steps_of("new")[3:])) > SHIFT


def test_a_lost_shard_is_an_error_unless_it_comes_out_the_same(running, correct):
    lock, lost = Path("run.lock").read_text(), next(Path(".planfeed").rglob(locked_files()[1]["key"]))
    shutil.rmtree(lost)
    correct(shift=0)
    assert build_plan("run.json", "new", keep=("old", 6)).sources["web"].notes == {KEPT_SHARD: 1}
    correct()
    for work in (lambda: build_plan("run.json", "newer", keep=("old", 0))), (lambda: build_lock("run.json")):
        with pytest.raises(PlanfeedError, match=f"{lost}, the shard that .*1.jsonl had, is missing"):
            work()
    assert Path("run.lock").read_text() == lock


def test_a_file_that_a_corrected_reader_refuses_keeps_its_shard(running, monkeypatch):
    def refuse(*_):
        raise PlanfeedError("a layout that is refused")

    monkeypatch.setitem(FORMATS, "jsonl", dataclasses.replace(FORMATS["jsonl"], columns=refuse, read=refuse))
    monkeypatch.setitem(VERSIONS, "jsonl", VERSIONS["jsonl"] + 1)
    with pytest.raises(PlanfeedError, match="a layout that is refused"):
        build_plan("run.json", "new")
    build_plan("run.json", "new", keep=("old", 6))
    assert steps_of("new") == steps_of("old")


@pytest.mark.slow
@pytest.mark.parametrize("columns", [{}, {"text": "text"}])
def test_a_file_that_could_not_be_read_at_all_stays_unread(running, monkeypatch, columns):
    Path("web/2.jsonl").write_text('{"text": "read by a later planfeed"}\n')
    late = {"files": "web/2.jsonl", "on_error": "skip", **columns}
    save(sources={"web": {"inputs": ["web/0.jsonl", late]}}, tokenizer="bytes")
    reader = FORMATS["jsonl"]

    def read(file, wanted):
        for chunk in reader.read(file, wanted):
            records = chunk.decode()
            if file.path.name == "2.jsonl":
                records = dataclasses.replace(records, faults={0: "unknown"})
            yield dataclasses.replace(chunk, decode=lambda records=records: records)

    def find_columns(file):
        return None if file.path.name == "2.jsonl" else reader.columns(file)

    with monkeypatch.context() as patch:
        patch.setitem(FORMATS, "jsonl", dataclasses.replace(reader, read=read, columns=find_columns))
        patch.delitem(SECOND_TRY, "second_try")
        assert build_plan("run.json", "unread").sources["web"].notes == {"bad_records": 1}
    assert build_plan("run.json", "fresh").sources["web"].notes == {}
    notes = build_plan("run.json", "new", keep=("unread", 6)).sources["web"].notes
    assert notes == {"bad_records": 1, KEPT_SHARD: 1}


def test_a_glob_keeps_its_files_in_a_table_that_is_refused_until_that_changes():
    Path("table/_delta_log").mkdir(parents=True)
    pq.write_table(pa.table({"tokens": numbered([4] * 40)}), "table/0.parquet")
    save(sources={"web": "table"})
    build_plan("run.json", "old")
    build_lock("run.json")
    Path("table/_delta_log/0.json").touch()
    with pytest.raises(PlanfeedError, match="a Delta table"):
        build_plan("run.json", "new")
    assert build_plan("run.json", "new", keep=("old", 6)).sources["web"].notes == {KEPT_FILE: 1}
    assert "older rules chose" in build_lock("run.json").notes[0]
    shutil.copy("table/0.parquet", "table/1.parquet")
    with pytest.raises(PlanfeedError, match="a Delta table"):
        build_lock("run.json")


def test_a_worker_with_other_encoders_is_refused(running, correct):
    class Upgraded(ThreadPoolExecutor):
        def submit(self, task):
            correct()
            return super().submit(task)

    with Upgraded(1) as pool, pytest.raises(PlanfeedError, match="has other encoders"):
        build_plan("run.json", "new", executor=pool)


@pytest.fixture
def released():
    """A run of the first release, which read its data sets otherwise and hashed `tidy.py` alone."""
    shutil.copytree(Path(__file__).parents[1] / "corrected", ".", dirs_exist_ok=True)


OLD_NOTES = {
    "cased": {KEPT_FILE: 1},
    "refused": {KEPT_FILE: 2},
    "plain": {},
    "mapped": {KEPT_SHARD: 1},
}


def notes_of(manifest):
    return {name: account.notes for name, account in manifest.sources.items()}


def test_a_released_plan_keeps_its_files_and_shards(released):
    with pytest.raises(PlanfeedError, match="sources.refused"):
        build_plan("run.yaml", "fresh")
    for old, new in ("plan", "new"), ("new", "newer"):
        assert notes_of(build_plan("run.yaml", new, keep=(old, 2))) == OLD_NOTES
        assert steps_of(new) == steps_of("plan")
    assert "newer rules for a data set" in call("info", "newer").out


@pytest.mark.slow
def test_a_released_lock_keeps_its_files_and_shards(released):
    assert notes_of(build_plan("run.yaml", "unlisted", locked=True)) == OLD_NOTES | {"plain": {KEPT_FILE: 1}}
    for number in range(2):
        assert len(build_lock("run.yaml").notes) == 3
        assert notes_of(build_plan("run.yaml", f"new{number}", locked=True)) == OLD_NOTES
        assert steps_of(f"new{number}") == steps_of("unlisted") == steps_of("plan")


def test_a_data_set_that_todays_rules_chose_follows_its_folder(released):
    build_lock("run.yaml")
    write_tokens("data/plain/train-2.jsonl", [[1, 2]])
    assert build_lock("run.yaml").sources["plain"].files == 2


@pytest.mark.slow
def test_a_data_set_gets_todays_files_in_a_new_source_or_with_other_settings(released):
    config = Path("run.yaml").read_text()
    Path("run.yaml").write_text(config.replace("stages:", "  mended: {dataset: data/cased}\nstages:"))
    for sources in build_plan("run.yaml", None, keep=("plan", 2)).sources, build_lock("run.yaml").sources:
        assert (sources["cased"].files, sources["mended"].files) == (1, 3)
    Path("run.yaml").write_text(config.replace("data/cased}", "data/cased, eos: 0}"))
    assert build_plan("run.yaml", None, keep=("plan", 0)).sources["cased"].files == 3


def test_editing_an_imported_module_makes_a_lock_stale_and_ingest_follows_the_edit(released):
    build_lock("run.yaml")
    Path("amounts.py").write_text(f"AMOUNT = {SHIFT}\n")
    with pytest.raises(PlanfeedError, match="mapped.preprocess: a module that it imports has changed"):
        build_plan("run.yaml", "new", locked=True)
    build_lock("run.yaml")
    assert build_plan("run.yaml", "new", locked=True).sources["mapped"].notes == {}
    assert is_corrected("new") == {False, True}
