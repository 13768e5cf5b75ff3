"""Small servers on loopback that answer as S3, a web server, Google Cloud Storage, Azure and the hub do.

Each holds `files`, logs its requests, and asks `interfere(request)` first, which may give another answer.
"""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)  # A value of None leaves that header out.


@dataclass
class Request:
    method: str
    target: str
    path: str
    query: dict
    headers: object
    body: bytes
    sent: int = 0


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        request = Request(self.command, self.path, unquote(url.path), query, self.headers, body)
        self.server.log.append(request)
        answer = self.server.interfere(request) or self.server.answer(request)
        headers = {"Content-Length": len(answer.body)} | answer.headers
        self.close_connection = headers["Content-Length"] is None
        self.send_response_only(answer.status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            request.sent = len(answer.body)
            self.wfile.write(answer.body)

    do_GET = do_HEAD = do_PUT = do_POST = answer


class Server(ThreadingHTTPServer):
    """Files by their path, with ranges and ETags. It ignores `If-Match`, as many web servers do."""

    def __init__(self, files=(), tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.files = dict(files)
        self.log = []
        self.interfere = lambda request: None
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def server_close(self):
        self.closed.set()
        self.shutdown()
        super().server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on a broken server."""

    def answer(self, request):
        data = self.files.get(request.path[1:])
        return Answer(404) if data is None else ranged(data, request.headers["Range"], ETag=f'"{md5(data)}"')


def md5(data):
    return hashlib.md5(data).hexdigest()


def ranged(data, asked, **headers):
    if not asked:
        return Answer(200, data, headers)
    first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", asked).groups()
    start, end = int(first), min(len(data), int(last or len(data)) + 1)
    if start >= len(data):
        return Answer(416)
    return Answer(206, data[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"})


def as_json(value, status=200, **headers):
    return Answer(status, json.dumps(value).encode(), {"Content-Type": "application/json"} | headers)


def xml_error(status, code, message="Refused."):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return Answer(status, body, {"Content-Type": "application/xml"})


class Hub(Server):
    """The data set `acme/corpus`, whose files are in its root."""

    def __init__(self, files):
        super().__init__()
        self.commits = {}
        self.commit(files)

    def commit(self, files):
        self.head = f"{len(self.commits) + 1:040x}"
        self.commits[self.head] = files

    def answer(self, request):
        pattern = r"(?:/api)?/datasets/acme/corpus(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(pattern, request.path)):
            return Answer(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, name = match.groups()
        commit = self.head if revision in (None, "main") else revision
        files = self.commits[commit]
        if kind == "tree" and not name:
            entries = [{"path": path, "size": len(data), "oid": md5(data)} for path, data in files.items()]
            return as_json([{"type": "file"} | entry for entry in entries])
        if kind == "resolve" and name in files:
            return ranged(files[name], request.headers["Range"])
        if name:
            return Answer(404, headers={"X-Error-Code": "EntryNotFound"})
        return as_json({"id": "acme/corpus", "sha": commit})


class Google(Server):
    """The bucket `corpus`, which keeps no old generations."""

    metageneration = 1

    def entry(self, name):
        generation = str(int(md5(self.files[name])[:12], 16))
        etag = f"C{generation}E{self.metageneration}="
        return {"name": name, "bucket": "corpus", "size": str(len(self.files[name]))} | {
            "generation": generation,
            "etag": etag,
        }

    def answer(self, request):
        name = request.path.partition("/b/corpus/o")[2][1:]
        if not name:
            names = [each for each in self.files if each.startswith(request.query.get("prefix", ""))]
            return as_json({"kind": "storage#objects", "items": list(map(self.entry, names))})
        if name not in self.files or request.query.get("generation") not in (
            None,
            self.entry(name)["generation"],
        ):
            return as_json({"error": {"code": 404, "message": "No such object."}}, 404)
        if request.query.get("alt") == "media":
            return ranged(self.files[name], request.headers["Range"])
        return as_json(self.entry(name))


class Azure(Server):
    """The container `corpus` of the account `acme`."""

    def answer(self, request):
        data = self.files.get(request.path.removeprefix("/acme/corpus/"))
        if data is None:
            return Answer(404, headers={"x-ms-error-code": "BlobNotFound"})
        headers = {"ETag": f'"0x{md5(data)[:15]}"', "x-ms-blob-type": "BlockBlob"}
        return ranged(data, request.headers["x-ms-range"], **headers)
