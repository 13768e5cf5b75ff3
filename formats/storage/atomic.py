"""Publishing files whole or not at all, and telling whether they still are whole."""

import ctypes
import errno
import fcntl
import json
import os
import shutil
import socket
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import msgspec
import xxhash

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.storage.locations import Location, consume, retries_for
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError, rereading

T = TypeVar("T")

TRANSFERS_AT_ONCE = 4  # files, each with a part in memory

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # macOS calls it RENAME_SWAP, with the same value.

# Locks do not reach other hosts on every file system, so each host sweeps only its own drafts.
_DRAFT_PREFIX = f".planfeed-draft-{digest_of(socket.gethostname())[:8]}-"


@contextmanager
def drafting(parent: Path, *, sweep: bool = True) -> Iterator[Path]:
    """An empty folder in `parent`, which is removed afterwards unless it was published.

    A caller that makes many there turns `sweep` off, and calls `sweep_drafts` once.
    """
    if sweep:
        sweep_drafts(parent)
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        draft = parent / (_DRAFT_PREFIX + uuid4().hex)
        try:
            draft.mkdir()
            with _locked(draft) as ours:
                if ours is not False and draft.exists():  # Else a sweep came between the two.
                    yield draft
                    return
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def sweep_drafts(parent: Path) -> None:
    """Remove the drafts that killed processes left in `parent`."""
    for draft in parent.glob(_DRAFT_PREFIX + "*"):
        with suppress(OSError), _locked(draft) as abandoned:
            if abandoned:
                shutil.rmtree(draft)


@contextmanager
def _locked(folder: Path) -> Iterator[bool | None]:
    """Whether we got the folder's lock, which ends with its process. None where there are no locks."""
    descriptor, ours = None, None
    try:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = True
        except (BlockingIOError, FileNotFoundError):
            ours = False
        except OSError:
            pass
        yield ours
    finally:
        if descriptor is not None:
            os.close(descriptor)


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, outlast a crash."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network file systems have no fsync for folders.
        if error.errno not in _UNSUPPORTED or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def publish(draft: Path, target: Path) -> bool:
    """Put a finished draft on disk under its name. False if a folder with files has that name."""
    for path in [*draft.iterdir(), draft]:
        sync(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def replace_folder(new: Path, target: Path) -> None:
    """Give a folder that is on disk the name of another, which is removed.

    Where the system can exchange two names, `target` is one of the two at every moment. Elsewhere it is
    missing between two renames.
    """
    with drafting(target.parent) as aside:
        old = aside / "old"
        if _exchange(new, target):
            with suppress(FileNotFoundError):  # Under a draft's name, it may have been swept already.
                new.rename(old)
            return
        try:
            target.rename(old)
            new.rename(target)
        except BaseException:
            if old.exists() and not target.exists():
                old.rename(target)
            raise


def _exchange(a: Path, b: Path) -> bool:
    """False if the system or the file system cannot do it."""
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):  # Linux
        status = libc.renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):  # macOS
        status = libc.renamex_np(bytes(a), bytes(b), _RENAME_EXCHANGE)
    else:
        return False
    return bool(status == 0)  # Any other cause of a failure will stop a plain rename too.


def upload(draft: Path, target: Remote, marker: str, *, skip: Container[str] = ()) -> None:
    """Copy a finished draft to a URL. Nothing there counts until `marker` is there too, so it goes last."""
    names = sorted(path.name for path in draft.iterdir() if path.name != marker and path.name not in skip)
    in_parallel(lambda name: (target / name).upload(draft / name), names, TRANSFERS_AT_ONCE)
    (target / marker).upload(draft / marker)


def file_digest(path: Location, on_read: Callable[[int], None] = lambda _: None) -> str:
    """The XXH3-128 of a file, as `xxhsum -H2` prints it."""

    def digest(pieces: Iterator[bytes]) -> str:
        state = xxhash.xxh3_128()
        for piece in pieces:
            state.update(piece)
            on_read(len(piece))
        return state.hexdigest()

    return consume(path, digest)


def sealed(value: msgspec.Struct) -> bytes:
    """JSON that holds its own checksum."""
    body = json.loads(json.dumps(msgspec.to_builtins(value)))
    return json.dumps({**body, "checksum": digest_of(body)}, indent=1).encode() + b"\n"


def write_checked_json(path: Path, value: msgspec.Struct) -> None:
    path.write_bytes(sealed(value))


def read_checked_json(path: Location, kind: type[T], version: int, remedy: str) -> T:
    """Read what `write_checked_json` wrote, in format `version`."""
    return rereading(lambda: _read_checked_json(path, kind, version, remedy), retries_for(path))


def _read_checked_json(path: Location, kind: type[T], version: int, remedy: str) -> T:
    with explaining("read", path):
        text = path.read_bytes()
    try:
        body = msgspec.convert(json.loads(text), dict[str, Any])
        found = body.get("format_version")
        if isinstance(found, int) and found > version:
            raise PlanfeedError(
                f"{path} has format version {found}, and this planfeed reads version {version}. "
                "Upgrade planfeed."
            )
        if body.pop("checksum", None) != digest_of(body):
            raise ValueError("it does not match its checksum")
        return msgspec.convert(body, kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise CorruptError(f"{path} is damaged or was edited: {error}. {remedy}") from error
