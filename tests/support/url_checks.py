"""Checks that the tests of several URL schemes share."""

import json
import random
import socket

import pytest

from planfeed.formats import PlanfeedError

DATA = random.Random(0).randbytes(1 << 20)


def keep_to_loopback(monkeypatch):
    """A client that ignores the address that it was given fails the test, and reaches no other host."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *others, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A client looked for {host}.")
        return look_up(host, *others, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")


def assert_one_request_a_range(server, file):
    file.stat()
    first = len(server.log)
    for start in range(0, 500_000, 50_000):
        assert file.read(start, start + 4096) == DATA[start : start + 4096]
    # gcsfs sends a listing beside each `stat`, and does not wait for it.
    requests = [each for each in server.log[first:] if "prefix" not in each.query]
    assert [each.sent for each in requests] == [4096] * 10
    assert len(server.log) <= first + 11


def assert_a_replaced_file_is_noticed(server, file, name):
    assert file.read(0, 10) == DATA[:10]
    server.files[name] = DATA[::-1]
    with pytest.raises(PlanfeedError, match="changed while it was read"):
        file.read(10, 20)


def assert_refused_at_once(server, use, answer, reason):
    server.interfere = lambda _: answer
    server.log.clear()
    with pytest.raises(PermissionError, match=f"Access to .* was refused: .*{reason}"):
        use()
    requests = [(each.method, each.target) for each in server.log]
    assert len(requests) == len(set(requests))


def line_of(tokens):
    return json.dumps({"tokens": tokens}).encode() + b"\n"
