"""A location is a local path or a `Remote`. These functions take either."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypeGuard, TypeVar
from urllib.parse import unquote

from planfeed.formats.errors import PlanfeedError, brief, explaining
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import Storage

T = TypeVar("T")

Location: TypeAlias = Path | Remote
PathLike: TypeAlias = str | os.PathLike[str]

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]*"
_SCHEMES = re.compile(rf"(?:{_SCHEME}::)*{_SCHEME}(?=://)")
_CHUNK_BYTES = 1 << 20


def url_scheme(uri: str) -> str | None:
    match = _SCHEMES.match(uri)
    return match[0].lower() if match else None


def location(uri: PathLike | Remote, base: Location, storage: Storage) -> Location:
    """Turn a user's path or URL into a location. A relative path starts at `base`."""
    if isinstance(uri, Remote):
        return uri
    check_path("A file or a folder", uri)
    text = os.fspath(uri)
    if not isinstance(uri, str):
        text = re.sub(r"^s3:/(?!/)", "s3://", text)  # `Path` collapses the two slashes.
    scheme = url_scheme(text)
    if scheme == "file":
        text = unquote(re.sub(r"(?i)^file://(localhost(?=/))?", "", text))  # `?` and `#` stay in the path.
    elif scheme:
        return _remote(scheme, text[len(scheme) + 3 :], storage)
    text = os.path.expanduser(text)
    if isinstance(base, Remote) and not os.path.isabs(text):
        return base / text.rstrip("/")
    path = Path(text) if isinstance(base, Remote) else base / text
    return path.resolve() if ".." in path.parts else path


def check_path(argument: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike | Remote):
        raise PlanfeedError(
            f"{argument} must be given by its path, as text or a `Path`, not as {brief(value)}."
        )


def local_folder(uri: PathLike, role: str) -> Path:
    """Resolve a folder that must be local. `Path` alone would take a URL for a relative path."""
    path = location(uri, Path.cwd(), Storage())
    if not isinstance(path, Path):
        raise PlanfeedError(f"{role} must be a folder on this machine, not {path}.")
    return path


def joined(folder: Location, name: str, storage: Storage) -> Location:
    """Resolve a path that `relative` wrote. Unlike in a user's path, `~` is not expanded."""
    if url_scheme(name) or os.path.isabs(name):
        return location(name, Path(), storage)
    path = folder / name
    return Path(os.path.normpath(path)) if isinstance(path, Path) and ".." in path.parts else path


def _remote(scheme: str, rest: str, storage: Storage) -> Remote:
    # A plan may come from anyone, and a chained URL in it could make fsspec write files.
    if "::" in scheme or re.search(rf"::{_SCHEME}://", rest):
        raise PlanfeedError("planfeed reads no chained URLs, such as simplecache::s3://. Give the plain one.")
    # The error quotes only the scheme, since a secret may hold any of `/`, `@` and `?`.
    if holds_login(scheme, rest) or (scheme.startswith("http") and "?" in rest):
        raise PlanfeedError(
            f"A URL that begins with {scheme}:// holds a login or a query, which plans would record. Leave "
            "that out, and log in with `storage`."
        )
    if not rest.strip("/"):
        raise PlanfeedError(f"{scheme}:// names nothing. Add a bucket and a path.")
    return Remote(f"{'s3' if scheme in ('s3a', 's3n') else scheme}://{rest.rstrip('/')}", storage)


def holds_login(scheme: str, rest: str) -> bool:
    """Whether the URL `scheme://rest` holds a login. Azure's `container@account` is none.

    >>> [holds_login("ftp", rest) for rest in ("me:key@host", "me:k/ey@host", "host:21/a@b", "box@account")]
    [True, True, False, False]
    """
    root, _, path = rest.partition("/")
    if "@" in root and (scheme.startswith("http") or ":" in root.rpartition("@")[0]):
        return True
    # An AWS secret often holds a slash. Then `key:sec/ret@host` looks like a host with a port, and a path.
    host = root if scheme.startswith("s3") else re.sub(r"\[.*\]|:\d+$", "", root)
    return ":" in host and "@" in path


def relative(path: Location, folder: Location) -> str:
    """Write `path` relative to `folder`, or in full if the two do not share a root or a bucket."""
    if path.parts[0] != folder.parts[0]:
        return str(path)
    end = "/" + "/".join(path.parts[1:])
    start = "/" + "/".join(folder.parts[1:])
    return end[len(start) + 1 :] if end.startswith(start + "/") else posixpath.relpath(end, start)


def is_inside(path: Location, folder: Location) -> bool:
    return path.resolve().parts[: len(folder.resolve().parts)] == folder.resolve().parts


def first_present(candidates: Sequence[Location], marker: str = "") -> Location:
    """Return the first candidate that exists, or else the first of all, for an error to name.

    If the last candidate is a URL, it is assumed to exist, which saves a request. A folder at a URL is
    looked up by its file `marker`, if one is given, since that needs no right to list the bucket.
    """
    if len(candidates) == 1:
        return candidates[0]
    *others, last = dict.fromkeys(candidates)
    found = next((each for each in others if _exists(each, marker)), None)
    return found or (last if isinstance(last, Remote) or _exists(last) else candidates[0])


def _exists(path: Location, marker: str = "") -> bool:
    return (path / marker).exists() if isinstance(path, Remote) else os.path.exists(path)


def is_file(path: Location) -> bool:
    """Unlike `Path.is_file`, this raises no error for a name that is too long or may not be looked up."""
    return path.is_file() if isinstance(path, Remote) else os.path.isfile(path)


def is_local_file(path: Location | None) -> TypeGuard[Path]:
    return isinstance(path, Path) and os.path.isfile(path)


def is_missing_locally(path: Location) -> bool:
    """Whether this is a local path at which nothing exists. A URL is not looked up."""
    return isinstance(path, Path) and not os.path.exists(path)


def is_taken(path: Location) -> bool:
    """Whether anything has this name, even a broken link."""
    return path.exists() if isinstance(path, Remote) else os.path.lexists(path)


def size_if_present(path: Location) -> int | None:
    """A file's size in bytes, or None if nothing has that name."""
    if isinstance(path, Remote):
        return path.stat().st_size if path.is_file() else None
    try:
        return os.path.getsize(path)
    except (OSError, ValueError):
        if not os.path.lexists(path):
            return None
        with explaining("read", path):
            raise


def consume(path: Location, consumer: Callable[[Iterator[bytes]], T]) -> T:
    """Give a file to `consumer` in chunks. It must keep no state, as a bad transfer is repeated."""
    if isinstance(path, Remote):
        return path.consume(consumer)
    with explaining("read", path), path.open("rb", buffering=0) as file:
        return consumer(iter(partial(file.read, _CHUNK_BYTES), b""))


def read_range(path: Location, start: int, end: int) -> bytes:
    """Read bytes `start:end` of a file, with no read-ahead. Nothing checks their content."""
    if isinstance(path, Remote):
        return path.read(start, end)
    with explaining("read", path), path.open("rb", buffering=0) as file:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        data = b""
        while len(data) < end - start:
            chunk = os.pread(file.fileno(), end - start - len(data), start + len(data))
            if not chunk:
                raise PlanfeedError(f"{path} is shorter than {end:,} bytes. Put back the whole file.")
            data += chunk
    return data


def retries_for(path: Location) -> int:
    """How often to read bytes again that failed their check. A disk would only give the same bytes."""
    return path.storage.retries if isinstance(path, Remote) else 0
