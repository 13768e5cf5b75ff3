"""A file or folder at a URL, with the part of `pathlib.Path` that planfeed uses."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedRandom
from operator import methodcaller
from pathlib import Path, PurePosixPath
from typing import IO, Literal, TypeVar

from planfeed.formats.common.stopping import raise_if_stopped, stoppable
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.storage.client import (
    Body,
    Client,
    MissingError,
    Stat,
    TransientError,
    changed_error,
)
from planfeed.formats.storage.connections import client_for
from planfeed.formats.storage.retry import CorruptError, back_off, rereading, retrying
from planfeed.formats.storage.settings import Storage

T = TypeVar("T")


class Remote:
    """A URL, and the settings to reach it. Requests are retried, and Ctrl-C interrupts them.

    The first version of the file that a listing, `stat` or a read shows is "pinned". A read that finds
    another version raises an error, so bytes of two versions are never mixed.
    """

    def __init__(self, url: str, storage: Storage, pinned: Stat | None = None) -> None:
        self.url = url
        self.storage = storage
        self.pinned = pinned

    def __str__(self) -> str:
        return self.url

    def __repr__(self) -> str:
        return f"Remote({self.url!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self.url == other.url

    def __hash__(self) -> int:
        return hash(self.url)

    def __truediv__(self, path: str) -> "Remote":
        found = self
        for name in path.split("/") if path else ():
            if name != ".":
                found = found.parent if name == ".." else Remote(f"{found.url}/{name}", self.storage)
        return found

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    @property
    def parts(self) -> tuple[str, ...]:
        scheme, _, root, *names = self.url.split("/")
        return f"{scheme}//{root}", *names

    @property
    def parents(self) -> list["Remote"]:
        parts = self.parts
        return [Remote("/".join(parts[:end]), self.storage) for end in range(len(parts) - 1, 0, -1)]

    @property
    def parent(self) -> "Remote":
        return Remote("/".join(self.parts[:-1]) or self.url, self.storage)

    def with_name(self, name: str) -> "Remote":
        return self if name == self.name else self.parent / name

    def with_suffix(self, suffix: str) -> "Remote":
        return self.with_name(self.stem + suffix)

    def resolve(self) -> "Remote":
        return self

    def stat(self) -> Stat:
        self.pinned = self.pinned or self._retrying("read", lambda client: client.stat(self.url))
        return self.pinned

    def is_file(self) -> bool:
        with suppress(MissingError):
            self.stat()
        return self.pinned is not None

    def is_dir(self) -> bool:
        return not self.pinned and next(self._list(deep=False), None) is not None

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["Remote"]:
        """List this folder, in no order. Files are pinned, and folders are not."""
        return self._list(deep=False)

    def files(self) -> Iterator["Remote"]:
        """List the files at any depth below this folder, pinned, in no order."""
        return self._list(deep=True)

    def read(self, start: int, end: int) -> bytes:
        """Read bytes `start:end`. The caller must check their content, and can retry with `rereading`."""
        return b"".join(self._chunks(start, end)) if end > start else b""

    def consume(self, consumer: Callable[[Iterator[bytes]], T]) -> T:
        """Give the whole file to `consumer` in chunks, and start again if it fails the server's MD5."""

        def attempt() -> T:
            state = hashlib.md5(usedforsecurity=False)
            expected: list[str | None] = []  # the MD5 in each answer; a broken transfer takes several

            def chunks() -> Iterator[bytes]:
                for chunk in self._chunks(0, None, lambda body: expected.append(body.md5)):
                    state.update(chunk if expected[0] else b"")
                    yield chunk
                if expected[0] not in (None, state.hexdigest()):
                    raise CorruptError(f"{self} does not match its ETag, each time that it is read.")

            return consumer(chunks())

        return stoppable(lambda: rereading(attempt, self.storage.retries))

    def read_bytes(self) -> bytes:
        return self.consume(b"".join)

    def download(
        self, target: IO[bytes], on_read: Callable[[int], None] = lambda _: None, folder: Path | None = None
    ) -> None:
        """Copy to an open file, whose `folder` errors name. `on_read` gets the count of bytes so far."""

        def save(chunks: Iterator[bytes]) -> None:
            target.seek(0)
            target.truncate()
            for chunk in chunks:
                target.write(chunk)
                on_read(target.tell())
            target.flush()

        with explaining(f"download {self} to", folder or tempfile.gettempdir()):
            self.consume(save)

    def open(self, mode: Literal["rb"]) -> BufferedRandom:
        """Download the whole file to a temporary file, and return that."""
        with explaining(f"download {self} to", tempfile.gettempdir()):
            copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self.download(copy)
        except BaseException:
            copy.close()
            raise
        copy.seek(0)
        return copy

    def upload(self, file: Path) -> None:
        self._retrying("write", lambda client: client.put(self.url, file))
        self.pinned = None

    def write_bytes(self, data: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "data").write_bytes(data)
            self.upload(Path(folder, "data"))

    def delete(self) -> None:
        with suppress(MissingError):
            self._retrying("delete", lambda client: client.delete(self.url))
        self.pinned = None

    @property
    def _client(self) -> Client:
        return client_for(self.url, self.storage)

    def _retrying(self, action: str, attempt: Callable[[Client], T]) -> T:
        """Make a request with retries. They cover making the client, which may connect at once."""
        return stoppable(lambda: retrying(lambda: attempt(self._client), f"{action} {self}", self.storage))

    def _list(self, *, deep: bool) -> Iterator["Remote"]:
        page = None
        while True:
            try:
                found, page = self._retrying("list", methodcaller("list", self.url, deep=deep, page=page))
            except MissingError:
                if page:
                    raise
                return
            yield from (Remote(f"{self}/{name}", self.storage, stat) for name, stat in found.items())
            if not page:
                return

    def _chunks(
        self, start: int, end: int | None, on_answer: Callable[[Body], None] = lambda _: None
    ) -> Iterator[bytes]:
        """Stream a range, resuming after a fault. Any progress resets the count of failures."""
        failures = 0
        while True:
            try:
                body = self._client.get(self.url, start, end, self.pinned)
                self._pin(body.stat)  # Some servers ignore a request for one version.
                on_answer(body)
                stop = body.stat.st_size if end is None else end
                if stop > body.stat.st_size:
                    raise PlanfeedError(
                        f"{self} has {body.stat.st_size:,} bytes, and should have {stop:,} or more. Put back "
                        "the whole file."
                    )
                for chunk in filter(None, body.chunks):
                    raise_if_stopped()
                    yield chunk[: stop - start]
                    start = min(stop, start + len(chunk))
                    failures = 0
                if start < stop:
                    raise TransientError("the answer ended early")
                return
            except TransientError as error:
                failures += 1
                back_off(error, failures, f"read {self}", self.storage)

    def _pin(self, found: Stat) -> None:
        self.pinned = self.pinned or found
        if not self.pinned.is_same_version(found):
            raise changed_error(self.url)
