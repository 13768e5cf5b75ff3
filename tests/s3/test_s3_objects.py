"""Single objects at the edges of what S3 allows, and the forms that a request may take."""

import random
from pathlib import Path

import pytest
from botocore.awsrequest import AWSResponse

from planfeed.formats import PlanfeedError
from planfeed.formats.storage import s3_client as s3
from planfeed.formats.storage.connections import client_for
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import storage_from


def test_an_empty_object(bucket):
    Remote(f"{bucket.url}/empty", storage := storage_from(bucket.storage)).write_bytes(b"")
    assert bucket.get("empty") == Remote(f"{bucket.url}/empty", storage).read_bytes() == b""
    with pytest.raises(PlanfeedError, match="empty .*Put back the whole file"):
        Remote(f"{bucket.url}/empty", storage).read(0, 1)


@pytest.mark.parametrize("fault", ["503", "drop_reply"])
def test_an_upload_in_parts_survives_a_fault_in_each_request(bucket, monkeypatch, fault):
    monkeypatch.setattr(s3, "_PART_BYTES", 5 << 20)  # the least that S3 takes
    Path("file").write_bytes(data := random.Random(0).randbytes((5 << 20) + 1))
    bucket.fail(fault, method="PUT", times=1, skip=1)
    bucket.fail(fault, method="POST", times=1, skip=1)
    (remote := Remote(f"{bucket.url}/file", storage_from(bucket.storage))).upload(Path("file"))
    assert len(bucket.faults()) == 2
    assert bucket.etag("file").endswith("-2")
    assert remote.read_bytes() == data


@pytest.mark.parametrize(
    ("settings", "url", "is_signed"),
    [
        ({"anonymous": True}, "http://localhost:1/corpus/a%20b", False),
        (
            {"access_key_id": "id", "secret_access_key": "made-up", "virtual_hosted_style": True},
            "http://corpus.localhost:1/a%20b",
            True,
        ),
    ],
)
def test_where_a_request_goes_and_whether_it_is_signed(settings, url, is_signed):
    """The request is answered before it is sent."""
    storage, seen = storage_from({"base_url": "http://localhost:1", **settings}), []

    def answer(request, **_):
        seen.append((request.url, "Authorization" in request.headers))
        response = AWSResponse(request.url, 200, {"content-length": "3"}, None)
        response._content = b""
        return response

    client_for("s3://corpus", storage)._client.meta.events.register("before-send", answer)
    assert Remote("s3://corpus/a b", storage).stat().st_size == 3
    assert seen == [(url, is_signed)]
