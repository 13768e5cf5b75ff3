"""What S3 and its likes may answer, the settings that some buckets need, and logins that come and go."""

import base64
import datetime
import ipaddress
import json
import os
import socket
import ssl
import zlib
from pathlib import Path

import pytest
from support.object_servers import Answer, Server, xml_error

from planfeed.formats import PlanfeedError
from planfeed.formats.storage import retry
from planfeed.formats.storage import s3_client as s3
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import storage_from

DATA = bytes(range(256)) * 4
LOGIN = {"access_key_id": "made-up-id", "secret_access_key": "made-up-secret"}


@pytest.fixture
def server():
    with Server({"corpus/file": DATA}) as server:
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """What happens during each pause between two tries, in place of the wait."""
    events = []
    monkeypatch.setattr(retry, "pause", lambda _: events and events.pop(0)())
    return events


def remote(server, url="s3://corpus/file", **settings):
    login = {} if "credentials" in settings else LOGIN
    return Remote(url, storage_from({"base_url": server.url, **login, **settings}))


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "ThrottlingException"), (400, "RequestLimitExceeded"), (409, "OperationAborted")],
)
def test_throttling_and_collisions_are_retried(server, status, code):
    server.interfere = lambda _: xml_error(status, code) if len(server.log) <= 3 else None
    assert remote(server).read(1, 9) == DATA[1:9]
    server.log.clear()
    assert remote(server).stat().st_size == len(DATA)  # An answer to HEAD names no code.


def test_another_bad_request_is_not_retried(server):
    server.interfere = lambda _: xml_error(400, "InvalidArgument", "Not so")
    with pytest.raises(PlanfeedError, match="HTTP 400 InvalidArgument Not so"):
        remote(server).stat()
    assert [each.method for each in server.log].count("GET") == 1


@pytest.mark.parametrize("use", [Remote.stat, Remote.read_bytes, lambda file: file.read(5, 9)])
def test_an_object_that_its_server_decompresses_is_refused_by_name(server, use):
    server.interfere = lambda _: Answer(200, DATA, {"Content-Length": None, "Content-Encoding": "gzip"})
    with pytest.raises(PlanfeedError, match="s3://corpus/file .*Content-Encoding: gzip"):
        use(remote(server))


def test_s3_express_is_signed_with_its_session_and_uploads_carry_a_crc(server, monkeypatch):
    session = (
        "<CreateSessionResult><Credentials><AccessKeyId>session-id</AccessKeyId>"
        "<SecretAccessKey>made-up</SecretAccessKey><SessionToken>session-token</SessionToken>"
        "<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
    )

    def answer(request):
        if "session" in request.query:
            return Answer(200, session.encode())
        if request.method == "POST":
            return Answer(200, b"<Result><UploadId>1</UploadId></Result>")
        return Answer(headers={"ETag": '"part"'})

    server.interfere = answer
    monkeypatch.setattr(s3, "_PART_BYTES", 600)
    file = remote(server, "s3://corpus--use1-az4--x-s3/file")
    file.write_bytes(DATA[:10])
    file.write_bytes(DATA)
    puts = [each for each in server.log if each.method == "PUT"]
    assert [each.body for each in puts] == [DATA[:10], DATA[:600], DATA[600:]]
    for put in puts:
        assert "Credential=session-id/" in put.headers["Authorization"]
        assert "/s3express/" in put.headers["Authorization"]
        assert put.headers["x-amz-s3session-token"] == "session-token"
        assert "Content-MD5" not in put.headers
        assert base64.b64decode(put.headers["x-amz-checksum-crc32"]) == zlib.crc32(put.body).to_bytes(4)
    assert server.log[-1].body.count(b"<ChecksumCRC32>") == 2


def test_the_requester_can_pay(bucket):
    with Server({"corpus/file": DATA}) as server:
        server.interfere = lambda each: (
            not each.headers["x-amz-request-payer"] and xml_error(403, "AccessDenied")
        )
        with pytest.raises(PlanfeedError, match="refused .*AccessDenied.*requester_pays"):
            remote(server).stat()
        assert remote(server, requester_pays=True).read_bytes() == DATA
    folder = Remote(bucket.url, storage_from(bucket.storage | {"requester_pays": "yes"}))
    (folder / "file").write_bytes(DATA)  # Each kind of request takes the argument.
    assert [each.stat().st_size for each in folder.files()] == [len(DATA)]
    (folder / "file").delete()
    assert not (folder / "file").is_file()


def test_a_proxy_carries_the_requests_and_its_password_stays_hidden(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        proxy = server.url.replace("://", "://me:SECRET@")
        assert remote(server, base_url=f"http://{address}", proxy=proxy).read_bytes() == DATA
        assert server.log[0].target == f"http://{address}/corpus/file"
        file = remote(server, proxy=f"http://me:SECRET@{address}", retries=0)
        with pytest.raises(PlanfeedError, match="proxy") as caught:
            file.read_bytes()
    assert "SECRET" not in str(caught.value) + repr(file.storage)


def self_signed(path):
    from cryptography import x509  # moto needs it
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=tests")
    times = datetime.datetime(2020, 1, 1), datetime.datetime(2999, 1, 1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *times).add_extension(address, False)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    Path(path).write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    Path("key.pem").write_bytes(secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, "key.pem")
    return context


def test_a_private_authority():
    with Server({"corpus/file": DATA}, tls=self_signed("ca.pem")) as server:
        with pytest.raises(PlanfeedError, match="CERTIFICATE_VERIFY_FAILED.*storage.ca_bundle"):
            remote(server).read_bytes()
        with pytest.raises(PlanfeedError, match="storage.ca_bundle: ac.pem is not a file"):
            remote(server, ca_bundle="ac.pem").read_bytes()
        assert remote(server, ca_bundle="ca.pem").read_bytes() == DATA


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verify": "ca.pem"}, "options.verify is not heeded .*storage.ca_bundle"),
        ({"config_kwargs": {"proxies": {}}}, "options.config_kwargs is not heeded .*storage.proxy"),
        ({"s3://": {"anything": 1}}, "options is not heeded"),
        ({"gs://": "token"}, "expected keys and values under a scheme"),
    ],
)
def test_options_that_are_meant_for_s3_are_refused(server, options, message):
    with pytest.raises(PlanfeedError, match=message):
        remote(server, options=options).stat()
    assert not server.log


def test_options_for_another_scheme_may_go_with_s3(server, recwarn):
    headers = {"headers": {"X-Login": "made-up"}}
    with pytest.warns(UserWarning, match="options is not heeded for s3://"):
        assert remote(server, options=headers).read_bytes() == DATA
    for url in "s3://corpus/file", f"{server.url}/corpus/file":
        assert remote(server, url, options={"http://": headers}, requester_pays=True).read_bytes() == DATA
    assert server.log[-1].headers["X-Login"] == "made-up"
    assert not [each for each in recwarn if "heeded" in str(each.message)]
    with pytest.warns(UserWarning, match="requester_pays is heeded only for s3://"):
        remote(server, f"{server.url}/corpus/file", requester_pays=True).stat()


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """One that has no login but those in the files `config` and `credentials`."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "boto"))
    return {"credentials": "environment", "region": "us-east-1", "retries": 3}


def write_profile(key):
    Path("credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=made-up\n")


def provide(key):
    """A login so short that botocore asks its provider again for each request."""
    Path("config").write_text(f"[default]\ncredential_process=cat {Path('login.json').resolve()}\n")
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=50)
    login = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "made-up", "Expiration": end.isoformat()}
    Path("login.json").write_text(json.dumps(login))


def accept_only(server, key, code="ExpiredToken", status=400):
    server.interfere = lambda each: (
        f"={key}/" not in each.headers["Authorization"] and xml_error(status, code)
    )


def test_a_provider_that_fails_for_a_while_is_outlasted(server, environment, pauses):
    provide("first")
    Path("login.json").unlink()
    pauses += [lambda: Path("login.json").write_text("half a line"), lambda: provide("first")]
    assert remote(server, **environment).read_bytes() == DATA
    assert not pauses

    accept_only(server, "second")
    Path("login.json").unlink()
    pauses += [lambda: None, lambda: provide("second")]
    assert remote(server, **environment).read_bytes() == DATA
    assert not pauses


def test_a_lack_of_a_login_is_named_and_not_remembered(server, environment):
    with pytest.raises(PlanfeedError, match="after 4 tries: Unable to locate credentials.*AWS login"):
        remote(server, **environment).read_bytes()
    write_profile("first")
    assert remote(server, **environment).read_bytes() == DATA


@pytest.mark.parametrize("use", [Remote.stat, Remote.read_bytes])
@pytest.mark.parametrize(("code", "status"), [("ExpiredToken", 400), ("InvalidAccessKeyId", 403)])
def test_a_rotated_profile_is_read_again(server, environment, pauses, use, code, status):
    write_profile("first")
    before = use(remote(server, **environment))
    accept_only(server, "second", code, status)
    half_written = "[default]\naws_access_key_id=second\n"
    pauses += [lambda: Path("credentials").write_text(half_written), lambda: write_profile("second")]
    assert use(remote(server, **environment)) == before


def test_a_login_that_never_worked_is_refused_at_once_and_read_again_next_time(server, environment):
    write_profile("mistyped")
    accept_only(server, "right", "InvalidAccessKeyId", 403)
    with pytest.raises(PlanfeedError, match="refused .*InvalidAccessKeyId"):
        remote(server, **environment).read_bytes()
    assert len(server.log) == 1
    write_profile("right")
    assert remote(server, **environment).read_bytes() == DATA
