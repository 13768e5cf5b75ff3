"""The client for any URL but S3's, through fsspec."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import fsspec

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.client import (
    Body,
    MissingError,
    RefusedError,
    Stat,
    TransientError,
    changed_error,
    range_error,
)
from planfeed.formats.storage.settings import Storage

_CHUNK_BYTES = 8 << 20
_PERMANENT_STATUSES = (400, 402, 405, 410, 451)  # of HTTP; a retry would not help
# The keys under which file systems give a file's version, the most reliable first.
_VERSIONS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "sha",
    "Last-Modified",
    "mtime",
    "last_modified",
    "created",
)


class FsspecClient:
    """Works with any fsspec file system. The subclasses in services.py need fewer requests."""

    _KEEPS_LISTINGS = False  # A kept listing would hide a later upload.

    def __init__(self, url: str, storage: Storage) -> None:
        self._storage = storage
        options = storage.options_for(url.partition("://")[0])
        with self._translating_errors(url):
            self._files, _ = fsspec.core.url_to_fs(
                url, **{"skip_instance_cache": True, "use_listings_cache": self._KEEPS_LISTINGS, **options}
            )

    def stat(self, url: str) -> Stat:
        with self._translating_errors(url):
            stat = self._stat(self._files.info(self._path(url)))
        if stat is None:
            raise MissingError(f"{url} is a folder, or a file whose size its server does not tell.")
        return stat

    def list(self, url: str, *, deep: bool, page: str | None) -> tuple[dict[str, Stat | None], str | None]:
        """List a folder in one page. fsspec's `find` would silently skip the folders that it cannot list."""
        with self._translating_errors(url):
            root = self._path(url).rstrip("/") + "/"
        waiting = deque(self._entries_in(root, url))
        found: dict[str, Stat | None] = {}
        try:
            while waiting:
                path, entry = waiting.popleft()
                name = path[len(root) :]
                if entry["type"] != "directory":
                    stat = self._stat(entry) or self.stat(f"{url}/{name}")
                    found[name] = stat._replace(modified=_time_of(entry))
                elif deep:
                    waiting += self._entries_in(f"{path}/", f"{url}/{name}")
                else:
                    found[name] = None
        except MissingError as error:  # The caller would take it to mean that the whole folder is missing.
            raise PlanfeedError(f"{url} lists something that cannot be read. {error}") from error
        return found, None

    def _entries_in(self, folder: str, url: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """A folder's entries with their paths, but for itself and for links that lead elsewhere."""
        with self._translating_errors(url):
            entries = self._files.ls(folder, detail=True)
        with_paths = ((entry["name"].rstrip("/"), entry) for entry in entries)
        return ((path, entry) for path, entry in with_paths if path.startswith(folder))

    def get(self, url: str, start: int, end: int | None, pinned: Stat | None) -> Body:
        stat = pinned or self.stat(url)
        return Body(stat, None, self._chunks(url, start, stat.st_size if end is None else end, stat))

    def put(self, url: str, file: Path) -> None:
        with self._translating_errors(url):
            self._files.makedirs(self._path(url).rpartition("/")[0], exist_ok=True)
            self._files.put_file(str(file), self._path(url))

    def delete(self, url: str) -> None:
        with self._translating_errors(url):
            self._files.rm_file(self._path(url))

    def _chunks(self, url: str, start: int, end: int, stat: Stat) -> Iterator[bytes]:
        for at in range(start, min(end, stat.st_size), _CHUNK_BYTES):
            stop = min(at + _CHUNK_BYTES, end, stat.st_size)
            with self._translating_errors(url):
                chunk = self._read(url, at, stop, stat)
            if len(chunk) > stop - at:
                raise range_error(url)
            yield chunk
            if len(chunk) < stop - at:
                return

    def _read(self, url: str, start: int, end: int, stat: Stat) -> bytes:
        """Read a range of the version `stat`. fsspec has no conditional read, so a second request checks."""
        # fsspec's own `cat_file` opens a file, which by default reads megabytes ahead.
        opens = (
            not self._files.async_impl and type(self._files).cat_file is fsspec.AbstractFileSystem.cat_file
        )
        options = {"cache_type": "none"} if opens else {}
        chunk: bytes = self._files.cat_file(self._path(url), start=start, end=end, **options)
        self._files.invalidate_cache(self._path(url))  # Some keep listings, whatever they are told.
        self._check(url, stat, self.stat(url))
        return chunk

    def _check(self, url: str, pinned: Stat, found: Stat) -> None:
        if not pinned.is_same_version(found):
            raise changed_error(url)

    def _stat(self, info: Mapping[str, Any]) -> Stat | None:
        """Convert an entry of fsspec's. Return None for a folder, or for a file of unknown size."""
        if info["type"] == "directory" or info.get("size") is None:
            return None
        version = next((info[name] for name in _VERSIONS if info.get(name)), "")
        # A listing may give as a number the time that `info` gives as a date.
        etag = str(version.timestamp() if isinstance(version, datetime) else version)
        return Stat(int(info["size"]), etag, str(info.get("generation") or ""))

    def _path(self, url: str) -> str:
        return str(self._files._strip_protocol(url))

    @contextmanager
    def _translating_errors(self, url: str) -> Iterator[None]:
        try:
            yield
        except (PlanfeedError, TransientError):
            raise
        except Exception as error:  # Each file system has errors of its own.
            raise self._failure(url, error) from None

    def _failure(self, url: str, error: Exception) -> Exception:
        """Translate a file system's error into one of client.py, which says whether to retry."""
        # Several file systems report any failure as a missing file, with the real one as its cause.
        cause = error if _status(error) else error.__cause__ or error
        status = _status(cause)
        message = self._storage.without_secrets(str(cause) or type(cause).__name__)
        reason = " ".join(message.split()).rstrip(".")
        if isinstance(cause, PermissionError) or status in (401, 403):
            return RefusedError(f"Access to {url} was refused: {reason}. Check `storage.options`.")
        if status == 416:  # The range fitted the pinned version, so the file has shrunk.
            return changed_error(url)
        if status in _PERMANENT_STATUSES:
            return PlanfeedError(f"Cannot use {url}: {reason}.")
        if isinstance(error, ImportError | NotImplementedError | TypeError | ValueError):
            reason = self._storage.without_secrets(str(error) or "its file system cannot do that").rstrip(".")
            return PlanfeedError(f"Cannot use {url}: {reason}.")
        is_transient = status not in (None, 404) or isinstance(cause, TimeoutError | ConnectionError)
        is_transient = is_transient or (type(cause).__module__.startswith("aiohttp") and status is None)
        if status == 404 or (isinstance(error, FileNotFoundError | NotADirectoryError) and not is_transient):
            return MissingError(f"{url} does not exist.")
        return TransientError(reason)


def _time_of(entry: Mapping[str, Any]) -> float | None:
    """When a listed file was written, under whichever key its file system gives that."""
    time = next((entry[name] for name in ("mtime", "last_modified", "created") if entry.get(name)), None)
    return time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else None


def _status(error: BaseException) -> int | None:
    """The HTTP status in an error of aiohttp, Azure, gcsfs or the hub."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden: "):  # gcsfs keeps only these words.
        return 403
    holders = (error, getattr(error, "response", None))
    found = (getattr(each, name, None) for each in holders for name in ("status", "status_code", "code"))
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), None)
