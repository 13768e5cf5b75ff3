"""Publishing files whole or not at all.

Files are first written to a draft: a hidden folder that its process keeps locked. A finished draft is renamed
or uploaded. A draft whose lock is free was left by a killed process, and is swept away.
"""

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
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote

TRANSFERS_AT_ONCE = 4  # files; an upload holds one chunk in memory

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # macOS calls it RENAME_SWAP, with the same value.

# Locks do not reach other hosts on every file system, so each host sweeps only its own drafts.
HOST = digest_of(socket.gethostname())[:8]
_DRAFT_PREFIX = f".planfeed-draft-{HOST}-"


@contextmanager
def drafting(parent: Path, *, sweep: bool = True) -> Iterator[Path]:
    """Make an empty draft in `parent`, and remove it afterwards unless it was published.

    A caller that makes many drafts turns `sweep` off, and calls `sweep_drafts` once.
    """
    if sweep:
        sweep_drafts(parent)
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        draft = parent / (_DRAFT_PREFIX + uuid4().hex)
        try:
            draft.mkdir()
            with _locked(draft) as got_lock:
                # Another process may sweep the draft away before we lock it. Then we make another.
                if got_lock is not False and draft.exists():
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


def is_in_use(draft: Path) -> bool:
    """Whether a process is seen to hold a draft's lock. One on another host may not be seen."""
    with _locked(draft) as got_lock:
        return got_lock is False


@contextmanager
def _locked(folder: Path) -> Iterator[bool | None]:
    """Try to lock a folder, and yield whether that worked, or None if its file system has no locks."""
    descriptor = None
    got_lock = None
    try:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            got_lock = True
        except (BlockingIOError, FileNotFoundError):
            got_lock = False
        except OSError:
            pass
        yield got_lock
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
    """Sync a finished draft and rename it to `target`. Return False if that is a folder with files."""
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
    """Rename the folder `new`, which must be synced already, to `target`, and remove the old `target`.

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
    """Swap two names atomically. Return False if the system or the file system cannot do that."""
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):  # Linux
        status = libc.renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):  # macOS
        status = libc.renamex_np(bytes(a), bytes(b), _RENAME_EXCHANGE)
    else:
        return False
    return bool(status == 0)  # Any other cause of a failure will stop a plain rename too.


def upload(draft: Path, target: Remote, marker: str, *, skip: Container[str] = ()) -> None:
    """Copy a finished draft to a URL. The file `marker` goes last, since it shows that all is there."""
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
