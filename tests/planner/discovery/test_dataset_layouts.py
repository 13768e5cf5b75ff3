"""Which files and records a folder has, as a `dataset` and under `files`."""

import json
from pathlib import Path

import fsspec
import pytest
from support import records_of
from support.commands import call
from support.data_files import texts_of
from support.dataset_layouts import LAYOUTS, TABLES, Layout, read

from planfeed.formats import PlanfeedError
from planfeed.planner import build_lock, build_plan


def notes(plan="records-plan"):
    return list(json.loads(Path(plan, "plan.json").read_text())["sources"]["data"]["notes"])


def read_files(files):
    return texts_of(records_of({"files": files}, tokenizer="bytes"))


@pytest.fixture
def copy_to_url(tmp_path):
    """Copies the folder `set` to fsspec's memory, and returns its URL."""
    files = fsspec.filesystem("memory")

    def copy():
        for path in Path("set").rglob("*"):
            if path.is_file():
                files.pipe(f"/{tmp_path.name}/{path}", path.read_bytes())
        return f"memory://{tmp_path.name}/set"

    yield copy
    files.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_data_set_gives_these_records_or_is_refused(name):
    layout = LAYOUTS[name]
    layout.write("set")
    if layout.refused:
        with pytest.raises(PlanfeedError, match=layout.refused):
            read("set", **layout.keys)
    else:
        assert read("set", **layout.keys) == (layout.gives or layout.files.split())
        assert [layout.note in note for note in notes()] == ([True] if layout.note else [])


@pytest.mark.parametrize("name", ["underscores and dots", "splits in .huggingface.yaml"])
def test_a_data_set_at_a_url_has_the_same_files(name, copy_to_url):
    LAYOUTS[name].write("set")
    assert read(copy_to_url()) == LAYOUTS[name].gives


def test_an_input_s_own_key_comes_before_the_card_s():
    LAYOUTS["sample_by paragraph"].write("set")
    assert read("set", records="line") == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["quoting", "a file in no split"])
def test_a_lock_gives_the_plan_that_the_card_gives(name):
    LAYOUTS[name].write("set")
    config = {
        "sources": {"data": {"dataset": "set"}},
        "tokenizer": "bytes",
        "seq_len": 4,
        "global_batch_size": 1,
    }
    build_lock(config, "run.lock")
    assert build_plan(config, "locked", locked="run.lock") == build_plan(config, "plan")


@pytest.mark.slow
@pytest.mark.parametrize("kind", TABLES)
def test_a_table_s_folder_is_refused_unless_each_file_is_named(kind, copy_to_url):
    Layout("data/year=1/a.parquet", contents=TABLES[kind]).write("set")
    url = copy_to_url()
    for files in ".", "set", "set/data/year=1", "set/**/*.parquet", url, f"{url}/data/*/*.parquet":
        with pytest.raises(PlanfeedError, match=f"{kind} table.*deleted"):
            read_files(files)
    assert read_files("set/data/year=1/a.parquet") == ["data/year=1/a.parquet"]


def test_a_table_is_refused_through_a_link():
    Layout("data/year=1/a.parquet", contents=TABLES["Delta"]).write("set")
    Path("link").symlink_to("set/data/year=1")
    with pytest.raises(PlanfeedError, match="Delta table"):
        read_files("link")


@pytest.mark.parametrize("is_table", [True, False])
def test_a_table_s_files_that_a_shell_may_have_listed_get_a_warning(is_table):
    Layout("a.parquet b.parquet", contents=TABLES["Delta"] if is_table else {}).write("set")
    flags = "--tokenizer", "bytes", "--seq-len", 8, "--global-batch-size", 1, "--dry-run"
    answer = call("plan", "set/a.parquet", "set/b.parquet", *flags)
    assert (answer.code, "Delta table" in answer.err) == (0, is_table), answer


def test_a_folder_named_metadata_makes_no_table():
    Layout("data/a.parquet", contents={"metadata/a.parquet.metadata.json": "{}"}).write("set")
    assert read_files("set") == ["data/a.parquet"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.jsonl", "a1.jsonl"),
        ("a*", "a1.jsonl a2/b.jsonl a2/c/d.jsonl"),
        ("a*/**", "a2/b.jsonl a2/c/d.jsonl"),
        ("**/[bd].jsonl", "a2/b.jsonl a2/c/d.jsonl"),
        ("**/**/c/*", "a2/c/d.jsonl"),
        ("*/_x/*", "a2/_x/e.jsonl"),
        ("*/_x/.*", "a2/_x/.f.jsonl"),
    ],
)
def test_a_glob_means_the_same_on_a_disk_and_at_a_url(pattern, expected, copy_to_url):
    Layout("a1.jsonl _a.jsonl a2/b.jsonl a2/c/d.jsonl a2/_x/e.jsonl a2/_x/.f.jsonl .g/b.jsonl").write("set")
    assert read_files(f"set/{pattern}") == read_files(f"{copy_to_url()}/{pattern}") == expected.split()


def test_a_link_that_leads_a_glob_in_a_circle_is_refused():
    Layout("a/b.jsonl").write("set")
    Path("set/a/up").symlink_to("..")
    assert read_files("set/*/*.jsonl") == ["a/b.jsonl"]
    with pytest.raises(PlanfeedError, match="set/a/up links to a folder that holds it"):
        read_files("set/**/*.jsonl")
