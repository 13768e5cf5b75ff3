"""Ranges, versions and refusals on `http://`, `hf://` and any other file system, with the real clients."""

import pickle
from pathlib import Path

import fsspec
import huggingface_hub.constants
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import numbered, plan_records, records_of
from support.commands import call
from support.object_servers import Answer, Hub, Server
from support.url_checks import (
    DATA,
    assert_a_replaced_file_is_noticed,
    assert_one_request_a_range,
    assert_refused_at_once,
    keep_to_loopback,
    line_of,
)

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.formats.plan.directory import part_name
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import storage_from

REPOSITORY = "hf://datasets/acme/corpus"


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    keep_to_loopback(monkeypatch)


@pytest.fixture
def web():
    with Server({"file": DATA}) as server:
        server.file = Remote(f"{server.url}/file", storage_from({"retries": 1}))
        yield server


@pytest.fixture
def hub(monkeypatch):
    with Hub({"file": DATA, "a.jsonl": line_of([1, 2])}) as server:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.storage = {"options": {"endpoint": server.url, "token": "made-up-token"}}
        server.file = Remote(f"{REPOSITORY}/file", storage_from(server.storage))
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["web", "hub"])
def test_a_range_is_one_request_of_those_bytes(request, scheme):
    server = request.getfixturevalue(scheme)
    assert_one_request_a_range(server, server.file)


def test_a_file_that_is_replaced_on_a_web_server_is_noticed(web):
    assert_a_replaced_file_is_noticed(web, web.file, "file")


def test_a_baked_part_is_asked_for_its_version_once_and_can_be_mended(web):
    plan_records(numbered([16] * 8), seq_len=16, global_batch_size=2)
    assert call("bake", "plan", "-o", "baked").code == 0
    web.files = {str(path): path.read_bytes() for path in Path("baked").rglob("*") if path.is_file()}
    loader = Loader(f"{web.url}/baked", storage={"retries": 0})
    for step in range(3):
        loader.batch(step)
    part = f"baked/{part_name(0)}"
    assert [each.method for each in web.log if each.path[1:] == part] == ["HEAD", "GET", "GET", "GET"]
    web.files[part] = bytes(len(web.files[part]))
    with pytest.raises(PlanfeedError, match="changed"):
        loader.batch(3)
    with pytest.raises(PlanfeedError, match="damaged"):
        loader.batch(3)
    web.files[part] = Path(part).read_bytes()
    assert loader.batch(3)["input_ids"].tolist() == Loader("plan").batch(3)["input_ids"].tolist()


def test_a_web_server_that_ignores_ranges_is_refused(web):
    web.interfere = lambda _: Answer(200, DATA)
    with pytest.raises(PlanfeedError, match="does not heed ranges"):
        web.file.read(10, 20)


def test_a_web_server_s_refusal_is_not_retried(web):
    assert_refused_at_once(web, web.file.stat, Answer(403), "403")


def test_a_new_commit_does_not_reach_a_run_that_has_begun(hub):
    assert hub.file.read(0, 10) == DATA[:10]
    hub.commit({"file": DATA[::-1], "a.jsonl": line_of([3, 4])})
    assert hub.file.read(10, 20) == DATA[10:20]
    assert hub.file.with_name("a.jsonl").read_bytes() == line_of([1, 2])
    assert pickle.loads(pickle.dumps(hub.file)).read_bytes() == DATA  # as on a cluster's worker
    assert hub.log[-1].headers["Authorization"] == "Bearer made-up-token"


def test_the_next_run_reads_the_new_commit_and_only_the_files_that_changed(hub):
    first = hub.head
    assert records_of(f"{REPOSITORY}/*.jsonl", storage=hub.storage) == [[1, 2]]
    hub.commit({"a.jsonl": line_of([1, 2]), "b.jsonl": line_of([3, 4])})
    hub.log.clear()
    assert records_of(f"{REPOSITORY}/*.jsonl", storage=hub.storage) == [[1, 2], [3, 4]]
    assert [each.path.rpartition("/")[2] for each in hub.log if "/resolve/" in each.path] == ["b.jsonl"]
    assert records_of(f"{REPOSITORY}@{first}/*.jsonl", storage=hub.storage) == [[1, 2]]


def test_a_file_that_the_hub_lacks(hub):
    assert not hub.file.with_name("other").exists()


@pytest.mark.parametrize("code", [None, "GatedRepo"])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_the_hub_s_refusal_comes_at_once_with_its_reason(hub, code, is_pinned):
    if is_pinned:
        hub.file.stat()
    answer = Answer(403, headers={"X-Error-Code": code, "X-Error-Message": "Your request awaits review."})
    assert_refused_at_once(hub, hub.file.read_bytes, answer, "Your request awaits review")


class Buffered(fsspec.AbstractFileSystem):
    """It reads through fsspec's buffered file, as FTP and WebHDFS do."""

    protocol = "buffered"
    fetched = 0

    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            Buffered.fetched += len(DATA[start:end])
            return DATA[start:end]

    def info(self, path):
        return {"name": path, "type": "file", "size": len(DATA)}

    def _open(self, path, mode, **options):
        return self.File(self, path, mode, **options)


def test_no_file_system_reads_ahead_of_a_range():
    fsspec.register_implementation("buffered", Buffered)
    assert Remote("buffered://host/file", storage_from({})).read(5, 4101) == DATA[5:4101]
    assert Buffered.fetched == 4096


class Remembering(MemoryFileSystem):
    """It keeps what it knows of a file until it is told to forget, as that of the hub's buckets does."""

    protocol = "remembering"
    known = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("remembering://"))

    def info(self, path):
        self.known = self.known or super().info(path)
        return self.known

    def invalidate_cache(self, path):
        self.known = None


def test_a_file_system_s_own_cache_hides_no_change():
    fsspec.register_implementation("remembering", Remembering)
    file = Remote("remembering://host/file", storage_from({}))
    file.write_bytes(DATA[:20])
    assert file.read(0, 10) == DATA[:10]
    Remote(file.url, file.storage).write_bytes(DATA[20:50])
    with pytest.raises(PlanfeedError, match="changed while it was read"):
        file.read(10, 20)
