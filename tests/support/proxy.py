"""An HTTP proxy on loopback that logs what passes, and breaks what it is told to."""

import http.client
import math
import random
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REFUSALS = {"503": "SlowDown", "500": "InternalError", "403": "SignatureDoesNotMatch", "400": "ExpiredToken"}
BODY_FAULTS = {"cut", "corrupt", "stall_body"}  # each strikes in the middle of a successful reply's body
# `drop` hangs up before the server sees the request, `drop_reply` after it has acted. `stall` never answers.
FAULTS = {"drop", "drop_reply", "stall", *REFUSALS, *BODY_FAULTS}
HOP_HEADERS = {"connection", "content-length", "expect", "keep-alive", "transfer-encoding"}


@dataclass
class Request:
    method: str
    key: str  # empty for a listing
    query: str
    range: str | None
    status: int | None = None
    sent: int = 0  # bytes of the reply's body
    received: int = 0
    fault: str | None = None


@dataclass
class Rule:
    fault: str
    key: str
    method: str | None
    times: float
    skip: int
    chance: float
    then: object


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port, prefix=""):
        super().__init__(("127.0.0.1", 0), Handler)
        self.target, self.prefix = port, prefix
        self.base_url = f"http://127.0.0.1:{self.server_port}"
        self.log = []
        self.delay = 0.0  # seconds added to each request
        self.rules = []
        self.random = random.Random(0)
        self.lock = threading.Lock()
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def server_close(self):
        self.closed.set()
        self.shutdown()
        super().server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on a broken server, and tests kill them."""

    def fail(self, fault, key="", *, method=None, times=math.inf, skip=0, chance=1.0, then=None):
        """Break requests whose key the pattern is found in: after `skip` of them, `times` times, by `chance`.

        `then()` is called as the fault strikes, before the client can notice it.
        """
        assert str(fault) in FAULTS
        self.rules.append(Rule(str(fault), key, method, times, skip, chance, then))

    def fail_now_and_then(self, faults, key="", *, chance):
        """Each strikes by chance, and once for certain: threads decide which request meets which draw."""
        for number, fault in enumerate(faults):
            self.fail(fault, key, times=1, skip=2 * number)
            self.fail(fault, key, chance=chance)

    def heal(self):
        self.rules.clear()

    def sent(self, key=""):
        """The bytes that clients downloaded from objects whose key the pattern is found in."""
        reads = [each for each in self.log if each.method == "GET" and each.status in (200, 206)]
        return sum(each.sent for each in reads if each.key and re.search(key, each.key))

    def faults(self):
        """The faults that have struck."""
        return [request.fault for request in self.log if request.fault]

    def strike(self, request, faults):
        with self.lock:
            for rule in self.rules:
                is_match = rule.method in (None, request.method) and re.search(rule.key, request.key)
                if rule.fault not in faults or not is_match or rule.times <= 0:
                    continue
                rule.skip -= 1
                if rule.skip < 0 and self.random.random() < rule.chance:
                    rule.times -= 1
                    request.fault = rule.fault
                    if rule.then:
                        rule.then()
                    break
        return request.fault


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def relay(self):
        proxy = self.server
        path, _, query = self.path.partition("?")
        key = unquote(path).removeprefix(proxy.prefix).removeprefix("/")
        length = int(self.headers.get("Content-Length", 0))
        upload = self.rfile.read(length)
        if len(upload) < length:
            return self.hang_up()
        request = Request(self.command, key, query, self.headers.get("Range"), received=length)
        proxy.log.append(request)
        time.sleep(proxy.delay)
        fault = proxy.strike(request, FAULTS - BODY_FAULTS)
        if fault in ("drop", "stall"):
            return self.hang_up(stall=fault == "stall")
        if fault in REFUSALS:
            body = f"<Error><Code>{REFUSALS[fault]}</Code><Message>Injected.</Message></Error>".encode()
            return self.reply(request, int(fault), [("Content-Type", "application/xml")], body, len(body))
        status, headers, body, length = self.ask_server(upload)
        if fault == "drop_reply":
            return self.hang_up()
        fault = proxy.strike(request, BODY_FAULTS) if body and status < 300 else None
        middle = len(body) // 2
        if fault == "corrupt":
            body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
        elif fault:
            self.reply(request, status, headers, body[:middle], length)
            return self.hang_up(stall=fault == "stall_body")
        return self.reply(request, status, headers, body, length)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def ask_server(self, upload):
        """The Host header goes on as it came, since it is signed."""
        headers = {name: value for name, value in self.headers.items() if name.lower() not in HOP_HEADERS}
        connection = http.client.HTTPConnection("127.0.0.1", self.server.target)
        try:
            connection.request(self.command, self.path, upload or None, headers)
            reply = connection.getresponse()
            body = reply.read()
        finally:
            connection.close()
        length = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(body)
        kept = [(name, value) for name, value in reply.getheaders() if name.lower() not in HOP_HEADERS]
        return reply.status, kept, body, length

    def reply(self, request, status, headers, body, length):
        body = b"" if self.command == "HEAD" else body
        request.status, request.sent = status, len(body)
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", length)]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def hang_up(self, stall=False):
        """A stall lasts until the client gives up."""
        self.close_connection = True
        self.connection.settimeout(0.1)
        while stall and not self.server.closed.is_set():
            with suppress(TimeoutError):
                stall = bool(self.connection.recv(1))
