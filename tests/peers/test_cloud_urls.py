"""`gs://` through gcsfs and `az://` through adlfs, against servers on loopback."""

import base64

import pytest
from support import records_of
from support.object_servers import Azure, Google, as_json, xml_error
from support.url_checks import (
    DATA,
    assert_a_replaced_file_is_noticed,
    assert_one_request_a_range,
    assert_refused_at_once,
    keep_to_loopback,
    line_of,
)

from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import storage_from


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    keep_to_loopback(monkeypatch)


@pytest.fixture
def google(monkeypatch):
    # Else gcsfs may ask a metadata server what machine it runs on, even with no login.
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    with Google({"file": DATA, "a.jsonl": line_of([1, 2])}) as server:
        server.storage = {"options": {"token": "anon", "endpoint_url": server.url}}
        server.file = Remote("gs://corpus/file", storage_from(server.storage))
        server.refusal = as_json({"error": {"code": 403, "message": "The reader lacks a right."}}, 403)
        yield server


@pytest.fixture
def azure():
    with Azure({"file": DATA}) as server:
        key = base64.b64encode(b"made-up").decode()
        login = f"AccountName=acme;AccountKey={key};BlobEndpoint={server.url}/acme"
        server.file = Remote("az://corpus/file", storage_from({"options": {"connection_string": login}}))
        server.refusal = xml_error(403, "AuthorizationPermissionMismatch", "The reader lacks a right.")
        yield server


@pytest.fixture(params=["google", "azure"])
def server(request):
    return request.getfixturevalue(request.param)


def test_a_range_is_one_request_of_those_bytes(server):
    assert_one_request_a_range(server, server.file)
    assert server.file.read_bytes() == DATA


def test_a_replaced_file_is_noticed(server):
    assert_a_replaced_file_is_noticed(server, server.file, "file")


def test_a_file_that_is_deleted_is_missing(server):
    server.file.stat()
    del server.files["file"]
    with pytest.raises(FileNotFoundError, match="file does not exist"):
        server.file.read(0, 10)


def test_a_refusal_comes_at_once_with_its_reason(server):
    server.file.stat()
    assert_refused_at_once(server, server.file.read_bytes, server.refusal, "The reader lacks a right")
    with pytest.raises(PermissionError, match="was refused"):
        server.file.with_name("other").stat()
    with pytest.raises(PermissionError, match="The reader lacks a right"):
        list(server.file.parent.files())


def downloads(server):
    return [each for each in server.log if each.query.get("alt") == "media"]


def test_a_change_of_metadata_is_no_change_of_content(google):
    assert google.file.read(0, 10) == DATA[:10]
    assert records_of("gs://corpus/*.jsonl", storage=google.storage) == [[1, 2]]
    google.metageneration += 1
    assert google.file.read(10, 20) == DATA[10:20]
    google.log.clear()
    assert records_of("gs://corpus/*.jsonl", storage=google.storage) == [[1, 2]]
    assert not downloads(google)
    google.files["a.jsonl"] = line_of([3, 4])
    assert records_of("gs://corpus/*.jsonl", storage=google.storage) == [[3, 4]]


def test_a_store_that_knows_a_file_only_by_its_etag_does_not_read_it_again(google):
    """Such are the stores of planfeed 0.1."""
    entry = google.entry
    google.entry = lambda name: entry(name) | {"generation": None}
    assert records_of("gs://corpus/*.jsonl", storage=google.storage) == [[1, 2]]
    google.entry = entry
    google.log.clear()
    assert records_of("gs://corpus/*.jsonl", storage=google.storage) == [[1, 2]]
    assert not downloads(google)
