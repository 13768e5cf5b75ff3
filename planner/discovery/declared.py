"""Checking a file against what a config, an o41 manifest or an index declares of it."""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import xxhash

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers.base import Declared
from planfeed.formats.storage.locations import Location, consume
from planfeed.formats.storage.remote import Remote

_LFS_POINTER = b"version https://git-lfs"
_LONGEST_POINTER = 200  # bytes: a pointer file holds just that line, a hash and a size


def refuse_lfs_pointer(path: Location, size: int, starts_with: Callable[[bytes], bool]) -> None:
    """Refuse what Git LFS leaves in place of a file. `starts_with` is called only for a file of that size."""
    if len(_LFS_POINTER) <= size < _LONGEST_POINTER and starts_with(_LFS_POINTER):
        raise PlanfeedError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def check_declared(declared: Declared, name: str, expected: int | str | None, found: int | str) -> None:
    if expected not in (None, found):
        said, real = (f"{each:,}" if isinstance(each, int) else each for each in (expected, found))
        raise PlanfeedError(
            f"{declared.path} is declared with {name} {said}, and has {real}. Either the file is damaged or "
            "not the one that was meant, or the declaration is out of date."
        )


def _md5_in(etag: str | None) -> str | None:
    """The MD5 in an ETag, if it is that of a plain upload. Other ETags mean something only to their server.

    >>> _md5_in('"8E72589ED56BDE4084C2D7D06201DDDE"'), _md5_in('"8e72589ed56bde4084c2d7d06201ddde-12"')
    ('8e72589ed56bde4084c2d7d06201ddde', None)
    """
    match = re.fullmatch(r'"?([0-9a-f]{32})"?', (etag or "").lower())
    return match[1] if match else None


def check_etag(declared: Declared, hash_of: Callable[[str], str]) -> bool:
    """Compare a declared ETag with the server's, or else with the file's MD5. False if it can do neither."""
    md5 = _md5_in(declared.etag)
    path = declared.path
    served = path.stat().etag if isinstance(path, Remote) else ""
    # A real ETag ends in a quote: some file systems give a time instead. If a file with a declared MD5 was
    # copied by a multipart upload, its ETag has changed, so the MD5 is computed.
    if declared.etag and served.endswith('"') and (_md5_in(served) or not md5):
        said, found = (each.removeprefix("W/").strip('"').lower() for each in (declared.etag, served))
        check_declared(declared, "etag", said, found)
    elif md5:
        check_declared(declared, "etag (its MD5)", md5, hash_of("md5"))
    else:
        return declared.etag in (None, "", served)
    return True


def check_hashes(declared: Declared, hash_of: Callable[[str], str]) -> None:
    for algorithm, expected in declared.hashes.items():
        check_declared(declared, f"{algorithm} hash", expected.lower(), hash_of(algorithm))


def hash_file(declared: Declared, source: Location, algorithm: str, on_read: Callable[[], None]) -> str:
    new: Callable[[], Any]
    if algorithm in xxhash.algorithms_available:
        new = getattr(xxhash, algorithm)
    elif algorithm in hashlib.algorithms_available and not algorithm.startswith("shake"):
        new = partial(hashlib.new, algorithm, usedforsecurity=False)
    else:
        raise PlanfeedError(
            f"{declared.path} is declared with a hash of unknown kind, {algorithm!r}. Remove it."
        )

    def hash_all(chunks: Iterator[bytes]) -> str:
        state: Any = new()
        for chunk in chunks:
            state.update(chunk)
            on_read()
        return str(state.hexdigest())

    return consume(source, hash_all)
