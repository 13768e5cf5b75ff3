"""Access to the bytes of one data file, local or at a URL, and to the digests that identify them.

A file of records at a URL is downloaded once, when something first needs it. A file of tokens may be
larger than the disk, so it is streamed to hash its pages, and after that read by checked ranges.
"""

import stat
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TypeVar

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.stopping import raise_if_stopped
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import RecordFormat
from planfeed.formats.shards.pages import PAGE_BYTES, hash_payload, page_hashes
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.atomic import drafting
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError, rereading
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.workers import Workers

T = TypeVar("T")


class Stamp(NamedTuple):
    """A file's location, size and version. They find finished work in the store without a reading."""

    location: str
    size: int
    version: int | str  # its time or its ETag; empty if its server tells neither


def stamp_of(path: Location) -> Stamp:
    if isinstance(path, Remote):
        return Stamp(path.url, path.stat().st_size, path.stat().etag)
    with explaining("read", path):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise PlanfeedError(f"{path} is not a regular file. Save its content to one.")
    return Stamp(str(path), status.st_size, status.st_mtime_ns)


def _by_generation(part: Location, stamp: Stamp) -> Stamp:
    """The stamp with a `gs://` file's generation for its ETag, which changes with mere metadata."""
    generation = part.stat().generation if isinstance(part, Remote) else ""
    return stamp._replace(version=generation) if generation else stamp


class FileAccess(ExitStack):
    """A context for reading one file. Leaving it removes the downloads, and lets another file be opened."""

    def __init__(self, file: ListedFile, store: Store, workers: Workers, *, rehash: bool) -> None:
        super().__init__()
        self.stamps = {part: stamp_of(part) for part in dict.fromkeys([*file.parts, file.declared.path])}
        self._file = file
        self._store = store
        self._workers = workers
        self._rehash = rehash or any(stamp.version == "" for stamp in self.stamps.values())
        self._copies: dict[Location, Path] = {}
        self._hashes: dict[Location, tuple[str, Array]] = {}
        self._has_begun = False
        self._lock = threading.RLock()

    def begin(self) -> None:
        """Wait until one more file may be open. Call this before any work that takes memory or disk."""
        if not self._has_begun:
            self.enter_context(self._workers.opening_file())
            self._has_begun = True

    def recall(self, name: str, part: Location | None, answer: Callable[[], T], *more: object) -> T:
        """An answer about one part, or about all if `part` is None, remembered until a stamp changes.

        `name` and `more` say what is asked. `answer` is called if the store does not know.
        """

        def work() -> T:
            self.begin()
            return answer()

        def ask(stamps: dict[Location, Stamp], otherwise: Callable[[], T]) -> T:
            question = [name, stamps[part] if part else list(stamps.values()), *more]
            return self._store.recall(question, otherwise, afresh=self._rehash)

        lasting = {each: _by_generation(each, stamp) for each, stamp in self.stamps.items()}
        if lasting == self.stamps:
            return ask(self.stamps, work)
        return ask(lasting, lambda: ask(self.stamps, work))  # A store may know the file by its ETag alone.

    def digest(self, part: Location) -> str:
        return self.recall("digest", part, lambda: file_digest(self.source(part), self._stop_if_asked))

    def hashes(
        self, part: Location, watch: Callable[[int, memoryview], None] | None = None
    ) -> tuple[str, Array]:
        """A part's digest and its pages' hashes. Only the first call reads it, and shows it to `watch`."""
        with self._lock:
            if part not in self._hashes:
                self._hashes[part] = hash_payload(part, self._stop_if_asked, watch)
            return self._hashes[part]

    def source(self, part: Location) -> Location:
        """Where to read the whole of a part: its local copy if it has or will need one, else the part."""
        needs_copy = isinstance(FORMATS[self._file.format], RecordFormat) or part in self._copies
        return self.local_copy(part) if needs_copy else part

    def local_copy(self, part: Location) -> Path:
        """A part as a local file. One at a URL is downloaded on the first call."""
        if isinstance(part, Path):
            return part
        with self._lock:
            if part not in self._copies:
                with explaining(f"download {part} to", self._store.drafts):
                    path = self.enter_context(drafting(self._store.drafts, sweep=False)) / "download"
                    with path.open("wb") as target:
                        part.download(target, self._stop_if_asked, self._store.drafts)
                self._copies[part] = path
            return self._copies[part]

    def fetch(self, part: Remote, start: int, end: int) -> bytes:
        """A range, checked against the hashes of the pages that it lies in."""
        first = start // PAGE_BYTES
        last = -(-end // PAGE_BYTES)
        expected = self.hashes(part)[1][first:last]

        def read() -> bytes:
            data = part.read(first * PAGE_BYTES, min(last * PAGE_BYTES, part.stat().st_size))
            if (page_hashes(data) != expected).any():
                raise CorruptError(f"{part} gives other bytes than it did before. Check its server.")
            return data[start - first * PAGE_BYTES :][: end - start]

        return rereading(read, part.storage.retries)

    def check_unchanged(self) -> None:
        if any(stamp_of(part) != stamp for part, stamp in self.stamps.items()):
            raise PlanfeedError(
                f"{self._file.path} changed while it was read. Plan again when it is complete."
            )

    def _stop_if_asked(self, done: int) -> None:
        raise_if_stopped()
