"""Named data sets, from folders and from stand-ins on loopback for a web server and the hub."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import huggingface_hub.utils
import pytest
from support import COMMAND, records_of, run, steps_of
from support import data_files as write
from support.chats import write_tokenizer
from support.data_files import texts_of

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan
from planfeed.planner.discovery import datasets
from planfeed.planner.ingest.versions import VERSIONS

OLD, NEW = "a" * 40, "b" * 40
SCRIPT = b"open('ran', 'w')"
CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: [z.jsonl, "en/**/part-*"]}
  - {split: test, path: en/held.jsonl}
- config_name: de
  data_dir: de
---
# A data set
"""
CARD_FILES = ["z.jsonl", "en/part-1.jsonl", "en/x/part-2.jsonl", "en/held.jsonl", "de/train.jsonl"]


def record(text):
    return json.dumps({"text": text}).encode() + b"\n"


def folder(*names):
    """Each file holds its own name."""
    for name in names:
        write.save(f"set/{name}", f"text\n{name}\n" if name.endswith(".csv") else record(name))


def read(dataset="set", **keys):
    return texts_of(records_of({"dataset": dataset, **keys}, tokenizer="bytes"))


def recorded():
    return json.loads(Path("records-plan/plan.json").read_text())["settings"]["sources"]["data"]["inputs"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "own", "others"),
    [
        (None, ["train.jsonl", "train_2.jsonl"], ["test.jsonl", "constraints.jsonl"]),
        ("validation", ["dev.jsonl"], ["train.jsonl"]),
        ("test", ["test/a.jsonl", "test/train_like.jsonl"], ["train/test_like.jsonl"]),
        ("train", ["data/train-00000-of-00001.jsonl"], ["data/train_sft-00000-of-00001.jsonl"]),
        ("train_sft", ["data/train_sft-00000-of-00001.jsonl"], ["data/train_gen-00000-of-00001.jsonl"]),
        ("my-split", ["my-split.jsonl.gz"], ["train.jsonl"]),
        ("train", ["a.jsonl", "b/c.jsonl"], [".hidden.jsonl", "load.py"]),
        ("train", ["part-00000-of-00001.jsonl"], []),
    ],
)
def test_a_folder_s_files_belong_to_splits_by_their_names(split, own, others):
    folder(*own, *others)
    assert read(split=split) == own


def test_a_card_says_which_files_a_subset_and_a_split_have():
    folder(*CARD_FILES)
    write.save("set/README.md", CARD)
    assert read() == read(subset="en") == CARD_FILES[:3]
    assert read(split="test") == ["en/held.jsonl"]
    assert read(subset="de") == ["de/train.jsonl"]
    write.save("set/README.md", CARD.replace("default: true", ""))
    with pytest.raises(PlanfeedError, match="several subsets.*en, de"):
        read()


def test_a_file_that_the_card_names_is_never_left_out_in_silence():
    folder(*CARD_FILES[1:])
    write.save("set/README.md", CARD)
    with pytest.raises(PlanfeedError, match="README.md of set names 'z.jsonl'"):
        read()
    assert read(split="test") == ["en/held.jsonl"]
    folder("z.lz4")
    write.save("set/README.md", CARD.replace("z.jsonl", "z.lz4"))
    with pytest.raises(PlanfeedError, match="README.md of set names 'z.lz4'"):
        read()
    assert read(format="jsonl") == CARD_FILES[1:3]


def test_a_file_that_format_leaves_out_need_not_be_there():
    folder(*CARD_FILES[1:])
    write.save("set/README.md", CARD.replace("z.jsonl", "z.parquet"))
    assert read(format="jsonl") == CARD_FILES[1:3]
    write.save("set/README.md", CARD)
    with pytest.raises(PlanfeedError, match="README.md of set names 'z.jsonl'"):
        read(format="jsonl")


def test_without_a_card_a_subset_is_a_folder():
    folder("en/train.jsonl", "de/train.jsonl", "de/test.jsonl")
    assert read(subset="de") == ["de/train.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": "tset"}, "no files for the split 'tset'.*train, test"),
        ({"subset": "fr"}, "no subset 'fr'"),
        ({"revision": "main"}, "only a data set on the hub has one"),
        ({"dataset": "set/test.jsonl"}, "is not a folder"),
        ({}, "several formats.*Choose one with `format`"),
    ],
)
def test_what_a_folder_lacks_or_has_twice_is_refused(keys, message):
    folder("train.jsonl", "train.csv", "test.jsonl")
    with pytest.raises(PlanfeedError, match=message):
        read(**keys)
    assert read(format="csv") == ["train.csv"]


def test_a_split_may_be_a_folder_of_mds_or_a_pair_of_megatron_files():
    write.mds("set/train", [{"text": "a"}], compression=".zstd")
    write.mds("set/test", [{"text": "b"}])
    assert read(split="test") == read(split="test", format="mds") == ["b"]
    Path("pair").mkdir()
    write.write_megatron("pair/train", [[[1, 2]]])
    assert records_of({"dataset": "pair"}) == [[1, 2]]


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files` by path, and `server.commits` as the hub serves org/set."""

    def do_GET(self):
        path, commits, headers = unquote(urlsplit(self.path).path), self.server.commits, {}
        body = self.server.files.get(path)
        if match := re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/org/set(?:/(revision|tree|resolve)/(\w+)/?(.*))?", path
        ):
            kind, revision, name = match.groups()
            commit = {None: NEW, "main": NEW, "v1": OLD}.get(revision, revision)
            headers["X-Repo-Commit"] = commit
            if commit in commits and kind == "resolve":
                body = commits[commit].get(name)
            elif commit in commits:
                tree = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in commits[commit]]
                body = json.dumps(tree if kind == "tree" else {"id": "org/set", "sha": commit}).encode()
        self.server.asked.append(self.path)
        status = 404 if body is None else 200
        if self.server.refusal and self.server.refusal[0] in path:
            _, status, headers = self.server.refusal
            body, headers = b"", dict(headers)
        self.send_response(status)
        body = body or b""
        headers |= {"Content-Length": len(body)}
        if self.server.has_etags:
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            stalls = self.server.stalls and path.endswith(".jsonl") and body
            self.wfile.write(body[: 1 if stalls else self.server.cut])
            if stalls:
                self.server.stalled.set()
                self.server.closing.wait()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.commits, server.asked, server.cut, server.has_etags = {}, {}, [], None, True
        server.refusal = None  # a part of the paths to refuse, the status and the headers
        server.stalls, server.stalled, server.closing = False, threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_a_hub_data_set_is_read_at_a_commit_which_the_plan_records(server):
    server.commits[OLD] = {"train.jsonl": record("old"), "test.jsonl": record("test"), "set.py": SCRIPT}
    server.commits[NEW] = {name: record(name) for name in CARD_FILES} | {"README.md": CARD.encode()}
    assert read("org/set") == CARD_FILES[:3]
    assert (recorded()["dataset"], recorded()["revision"], recorded()["split"]) == ("org/set", NEW, "train")
    assert read("org/set", revision="v1") == ["old"]
    assert recorded()["revision"] == OLD
    assert not [path for path in server.asked if re.search(r"\.py|held|test|de/", path)]

    server.asked.clear()
    assert read("org/set", revision=OLD) == ["old"]
    assert not server.asked


def test_a_run_in_flight_keeps_its_files_from_the_hub_until_there_is_a_new_commit(server, monkeypatch):
    server.commits[NEW] = {"a.jsonl": record("a"), "b.jsonl": record("b")}
    config = {
        "sources": {"s": {"dataset": "org/set"}},
        "tokenizer": "bytes",
        "seq_len": 2,
        "global_batch_size": 1,
    }
    with monkeypatch.context() as older:
        older.setitem(VERSIONS, "listing", 1)
        older.setattr(datasets, "_select", lambda *_: (["b.jsonl"], datasets.SplitFacts()))
        build_plan(config, "old")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("another-cache").absolute()))
    assert build_plan(config, "new", keep=("old", 1)).sources["s"].notes == {
        "files_that_older_rules_chose": 1
    }
    assert steps_of("new") == steps_of("old")
    monkeypatch.setitem(globals(), "NEW", "c" * 40)
    server.commits[NEW] = server.commits["b" * 40]
    assert build_plan(config, None, keep=("old", 0)).sources["s"].files == 2


@pytest.mark.slow
def test_a_hub_tokenizer_is_read_at_a_commit_which_the_plan_records(server):
    for commit, family in (OLD, "qwen"), (NEW, "mistral"):
        write_tokenizer(family)
        server.commits[commit] = {file.name: file.read_bytes() for file in Path(family).iterdir()}
    file = write.jsonl("a.jsonl", [{"text": "the weather"}])
    flags = "--tokenizer org/set --set tokenizer_revision=v1 --seq-len 9 --global-batch-size 1 -o plan --json"
    done = run("plan", file, *flags.split(), env={"HF_HUB_CACHE": "hub", "HF_HUB_DISABLE_TELEMETRY": "1"})
    assert json.loads(done.stdout)["settings"]["tokenizer_revision"] == OLD
    assert steps_of() == [[records_of(file, tokenizer="qwen")]]
    assert steps_of() != [[records_of(file, tokenizer="mistral")]]


def test_a_hub_data_set_that_is_only_a_script_is_refused(server):
    server.commits[NEW] = {"set.py": SCRIPT, "README.md": b"# A data set"}
    with pytest.raises(PlanfeedError, match="no data file.*runs no script"):
        read("org/set")
    assert not Path("ran").exists()


def test_a_name_that_is_neither_a_folder_nor_on_the_hub_says_both(server):
    with pytest.raises(PlanfeedError, match="org/other does not exist, and the hub did not give 'org/other'"):
        read("org/other")


REASON = "Access to org/set is restricted. Ask its owner."
REFUSALS = [
    ("/resolve/", 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": REASON}),
    ("/resolve/", 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": REASON}),
    ("/resolve/", 403, {"X-Error-Message": REASON}),
    ("/api/", 403, {"X-Error-Message": REASON}),
]


@pytest.mark.parametrize("refusal", REFUSALS)
@pytest.mark.parametrize("wanted", ["data set", "tokenizer"])
def test_the_hub_s_refusal_comes_at_once_with_its_whole_reason(server, refusal, wanted):
    server.commits[NEW], server.refusal = {"train.jsonl": record("a"), "tokenizer.json": b"{}"}, refusal
    source = {"dataset": "org/set"} if wanted == "data set" else write.jsonl("a.jsonl", [{"text": "a"}])
    with pytest.raises(PlanfeedError, match=f"{refusal[1]} .*{REASON}.* has access"):
        records_of(source, tokenizer="bytes" if wanted == "data set" else "org/set")
    assert len([path for path in server.asked if refusal[0] in path]) == 1


@pytest.fixture
def go_offline(monkeypatch):
    """huggingface_hub 0.x looks at the setting only when it makes a session."""
    reset_sessions = getattr(huggingface_hub.utils, "reset_sessions", lambda: None)

    def go():
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        reset_sessions()

    yield go
    reset_sessions()


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["offline mode", "no connection", "hub is down"])
def test_without_the_hub_a_branch_is_the_commit_that_it_last_stood_for(
    server, monkeypatch, go_offline, outage
):
    server.commits = {OLD: {"train.jsonl": record("old")}, NEW: {"train.jsonl": record("new")}}
    assert (read("org/set"), read("org/set", revision="v1")) == (["new"], ["old"])
    assert "cached_revision" not in Path("records-plan/plan.json").read_text()
    if outage == "offline mode":
        go_offline()
    elif outage == "no connection":
        monkeypatch.setattr(Handler, "do_GET", lambda self: None)  # It hangs up.
    else:
        server.refusal = "/", 500, {}
    assert (read("org/set"), recorded()["revision"]) == (["new"], NEW)
    assert (read("org/set", revision="v1"), recorded()["revision"]) == (["old"], OLD)
    assert "cached_revision" in Path("records-plan/plan.json").read_text()
    with pytest.raises(PlanfeedError, match="the hub did not give 'org/set'"):
        read("org/set", revision="v2")


def test_the_cache_does_not_hide_a_refusal(server):
    server.commits[NEW] = {"train.jsonl": record("a")}
    assert read("org/set") == ["a"]
    server.refusal = REFUSALS[-1]
    with pytest.raises(PlanfeedError, match=REASON):
        read("org/set")


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="it caches no listing")
def test_a_data_set_that_the_hub_s_client_fetched_is_read_offline_if_the_split_is_whole(server, monkeypatch):
    server.commits[NEW] = {name: record(name) for name in ("train.jsonl", "test1.jsonl", "test2.jsonl")}
    huggingface_hub.snapshot_download(
        "org/set", repo_type="dataset", endpoint=server.url, ignore_patterns="test2.jsonl"
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (read("org/set"), recorded()["revision"]) == (["train.jsonl"], NEW)
    with pytest.raises(PlanfeedError, match="the hub did not give 'org/set'"):
        read("org/set", split="test")


def test_on_the_hub_too_the_card_may_be_in_yaml_and_a_table_is_refused(server):
    card = b"configs: [{config_name: default, data_files: '_*.jsonl'}]"
    server.commits[NEW] = {".huggingface.yaml": card, "_a.jsonl": record("a"), "b.jsonl": record("b")}
    assert read("org/set") == ["a"]
    server.commits[OLD] = {"_delta_log/00.json": b"{}", "a.parquet": b""}
    with pytest.raises(PlanfeedError, match="Delta table"):
        read("org/set", revision="v1")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["hub", "url"])
def test_ctrl_c_ends_a_stalled_download(server, where):
    server.commits[NEW] = {"train1.jsonl": record("a"), "train2.jsonl": record("b")}
    server.files["/train.jsonl"], server.stalls = record("a"), True
    source = {"dataset": "org/set" if where == "hub" else server.url}
    config = {"sources": {"data": source}, "tokenizer": "bytes", "seq_len": 1, "global_batch_size": 1}
    Path("run.yaml").write_text(json.dumps(config))
    # The client's own timeout must not be what ends the wait.
    env = os.environ | {
        "HF_HUB_CACHE": "hub",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DOWNLOAD_TIMEOUT": "600",
    }
    command = [*COMMAND, "plan", "run.yaml", "-o", "plan"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert server.stalled.wait(300)
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in errors) == (130, False)


@pytest.mark.slow
@pytest.mark.parametrize("has_etags", [True, False])
def test_a_url_s_split_file_is_fetched_again_when_it_changes(server, has_etags):
    server.has_etags = has_etags
    for text in "one", "one", "two":
        server.files["/my set/train.jsonl"] = record(text)
        assert read(f"{server.url}/my set/") == [text]
    assert len(list(Path(".planfeed/downloads").iterdir())) == 2


@pytest.mark.slow
def test_a_plan_of_public_data_is_made_again_from_the_recorded_commits(server):
    for commit, family in (OLD, "qwen"), (NEW, "mistral"):
        write_tokenizer(family)
        server.commits[commit] = {file.name: file.read_bytes() for file in Path(family).glob("tokenizer*")}
        server.commits[commit]["train.jsonl"] = record(f"the weather in {family}")
    server.files["/web/train.jsonl"] = record("fine")
    sources = {"hub": {"dataset": "org/set", "revision": "v1"}, "web": {"dataset": f"{server.url}/web"}}
    shape = {"seq_len": 16, "global_batch_size": 1, "tokenizer": "org/set", "tokenizer_revision": "v1"}
    build_plan(shape | {"sources": sources, "store": "lab"}, "old")
    steps = steps_of("old")
    for folder in "lab", "hub":
        shutil.rmtree(folder)
    build_plan("old", "new", data=".")
    assert steps_of("new") == steps


def test_a_url_s_signature_is_sent_and_not_recorded(server):
    server.files["/set/en/test.csv"] = b"text\na\n"
    assert read(f"{server.url}/set?key=secret", subset="en", split="test") == ["a"]
    assert server.asked == ["/set/en/test.csv?key=secret"]
    assert not any(b"secret" in path.read_bytes() for path in Path("records-plan").iterdir())
    with pytest.raises(PlanfeedError, match="/set has none of train.csv, train.json, train.jsonl") as raised:
        read(f"{server.url}/set?key=secret")
    assert "secret" not in str(raised.value)


def test_a_download_that_ends_early_is_refused_and_not_kept(server):
    server.files["/train.jsonl"], server.cut = record("a") + record("b"), len(record("a"))
    with pytest.raises(PlanfeedError, match="train.jsonl: the connection ended 14 bytes early"):
        read(server.url)
    server.cut = None
    assert read(server.url) == ["a", "b"]
