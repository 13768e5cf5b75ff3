"""What each kind of login sends to an S3 server."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError


class Empty(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        self.send_error(404)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def headers_under(monkeypatch, **login):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Empty) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(PlanfeedError):
            Loader(
                "s3://bucket/plan", storage={"base_url": f"http://127.0.0.1:{server.server_port}", **login}
            )
        server.shutdown()
    return server.seen[0]


def test_a_session_token_goes_with_the_signature(monkeypatch):
    login = {"access_key_id": "id", "secret_access_key": "made-up", "session_token": "token"}
    headers = headers_under(monkeypatch, **login, region="eu-west-1")
    assert headers["X-Amz-Security-Token"] == "token"
    assert "Credential=id/" in headers["Authorization"]
    assert "/eu-west-1/" in headers["Authorization"]


def test_an_anonymous_request_is_not_signed_whatever_the_environment_holds(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    assert "Authorization" not in headers_under(monkeypatch, anonymous=True)
