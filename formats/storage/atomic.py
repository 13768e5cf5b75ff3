"""Publishing files whole or not at all, and telling whether they still are whole."""

import ctypes
import errno
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.storage.checked_json import (
    read_checked_json,  # noqa: F401
    write_checked_json,  # noqa: F401
)
from planfeed.formats.storage.digests import file_digest  # noqa: F401
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote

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


def draft_parent(target: Location) -> Path:
    """The folder in which to draft `target`: beside it, so that a rename works, or TMPDIR for a URL."""
    return Path(tempfile.gettempdir()) if isinstance(target, Remote) else target.parent


def publish_folder(draft: Path, target: Location, marker: str) -> None:
    """Publish a finished draft on a disk or at a URL. `marker` is the file that shows it to be complete."""
    if isinstance(target, Remote):
        upload(draft, target, marker)
    else:
        publish(draft, target)


def publish_file(draft: Path, target: Location) -> None:
    """Put a finished file at `target`, replacing any file there. It is synced before it gets that name."""
    if isinstance(target, Remote):
        target.upload(draft)
        return
    sync(draft)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(target)


def write_whole(path: Location, data: bytes) -> None:
    """Write a small file so that no reader sees a part of it. It is not synced, so a crash may damage it."""
    if isinstance(path, Remote):
        path.write_bytes(data)
        return
    draft = path.with_name(uuid4().hex)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
