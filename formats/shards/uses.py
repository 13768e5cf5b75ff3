"""What planners and `planfeed gc` tell each other through a store, so that nothing in use is removed.

    uses/lists/ab12...        the names of some things that a planner looked up, when the file was written
    uses/planners/ID.began    a planner. It rewrites ID.alive while it runs, and then writes ID.ended
    uses/removers/ID.began    a `gc` that is removing things, likewise

A planner first writes a list, then waits until no remover runs, and only then looks for the things. A remover
first announces itself, and then reads the lists. Whichever of the two writes first, the other one sees it.
"""

import errno
import fcntl
import os
import re
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.parallel import start_daemon, wait_briefly
from planfeed.formats.common.stopping import pause
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.atomic import HOST, write_whole
from planfeed.formats.storage.client import UnreachableError
from planfeed.formats.storage.locations import Location, url_scheme
from planfeed.formats.storage.remote import Remote

LISTS = "uses/lists"
PLANNERS = "uses/planners"
REMOVERS = "uses/removers"

_HEARTBEAT_SECONDS = 30
_PRESUMED_DEAD_SECONDS = 600  # without a heartbeat
_POLL_SECONDS = 0.25
_POLLS_BEFORE_WARNING = 40
_PROCESS_FILE = re.compile(r"([0-9a-f]{8}-[0-9a-f]{32})\.(?:began|alive|ended)")


class StoreFile(NamedTuple):
    name: str  # its path in the store
    size: int
    modified: float
    is_plain: bool = True  # False for a link, which is never followed


@dataclass(frozen=True)
class Process:
    """A planner or a remover, as its files show it."""

    files: list[StoreFile]
    is_running: bool

    @property
    def began(self) -> float:
        return min(file.modified for file in self.files)

    @property
    def last_seen(self) -> float:
        return max(file.modified for file in self.files)


def files_under(root: Location, folder: str) -> Iterator[StoreFile]:
    """The files at any depth in one folder of a store. Others may be changing it."""
    if isinstance(root, Remote):
        for file in (root / folder).files():
            stat = file.stat()
            # A file of unknown age counts as new, so that it is spared.
            yield StoreFile(file.url[len(root.url) + 1 :], stat.st_size, stat.modified or time.time())
        return
    path = root / folder
    with suppress(FileNotFoundError, NotADirectoryError):
        if path.is_symlink() or not path.is_dir():
            status = path.lstat()
            yield StoreFile(folder, status.st_size, status.st_mtime, path.is_file() and not path.is_symlink())
        else:
            for name in os.listdir(path):
                yield from files_under(root, f"{folder}/{name}")


def can_record_uses(root: Location) -> bool:
    """Whether planners may write to a store's uses/.

    A web server takes no files, on the hub each file would be a commit, and a baked plan never changes.
    """
    if isinstance(root, Remote):
        return url_scheme(root.url) not in ("http", "https", "hf")
    return os.path.isdir(root) and not os.path.exists(root.parent / "baked.npy")


@contextmanager
def planning_in(root: Location) -> Iterator[None]:
    """Announce a planner. While it runs, `gc` spares all that was made or used since it began."""
    with ExitStack() as stack:
        if can_record_uses(root):
            with _unless_refused(root):
                stack.enter_context(announcing(root, PLANNERS))
                _wait_for_removers(root)
        yield


def record_use(root: Location, names: Sequence[str], memos: Sequence[str]) -> None:
    """Keep `gc` from removing the things of these names, and the `memos`, which only save time."""
    if can_record_uses(root):
        with _unless_refused(root):
            # A second run overwrites the lists of the first, so their number does not grow.
            write_whole(root / LISTS / digest_of(names), "\n".join([*names, *memos]).encode())
            _wait_for_removers(root)


@contextmanager
def announcing(root: Location, role: str) -> Iterator[Callable[[], bool]]:
    """Show that this process runs, by a heartbeat in the folder `role`.

    It yields a function that says whether the heartbeat has been steady, so that no one presumes it dead.
    """
    stem = f"{role}/{HOST}-{uuid4().hex}"
    stop = threading.Event()
    last_beat = time.time()

    def is_believed() -> bool:
        return time.time() - last_beat < _PRESUMED_DEAD_SECONDS / 2

    def beat() -> None:
        nonlocal last_beat
        while not stop.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError, PlanfeedError):
                write_whole(root / f"{stem}.alive", b"")
                last_beat = time.time() if is_believed() else last_beat  # A lapse cannot be made good.
        with suppress(OSError, PlanfeedError):
            write_whole(root / f"{stem}.ended", b"")

    began = root / f"{stem}.began"
    write_whole(began, b"")
    with ExitStack() as stack:
        if isinstance(began, Path):
            held = stack.enter_context(began.open("ab"))
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(held, fcntl.LOCK_EX)
        heart = start_daemon(beat, "planfeed-heartbeat")
        patience = 1.0  # seconds. A stalled server must hold up neither an error nor Ctrl-C.
        try:
            yield is_believed
            patience = _HEARTBEAT_SECONDS
        finally:
            stop.set()
            wait_briefly([heart], patience)


def processes(root: Location, role: str) -> list[Process]:
    """The planners or the removers that have announced themselves."""
    files_of = defaultdict(list)
    for file in files_under(root, role):
        if file.is_plain and (match := _PROCESS_FILE.fullmatch(file.name.removeprefix(f"{role}/"))):
            files_of[match[1]].append(file)
    return [Process(files, _is_running(root / role, name, files)) for name, files in files_of.items()]


def _is_running(folder: Location, name: str, files: Sequence[StoreFile]) -> bool:
    """Whether a process still runs. On the same host its lock tells at once, and elsewhere its heartbeat."""
    if any(file.name.endswith(".ended") for file in files):
        return False
    if isinstance(folder, Path) and name.startswith(HOST):
        with suppress(OSError), (folder / f"{name}.began").open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False
    return time.time() - max(file.modified for file in files) < _PRESUMED_DEAD_SECONDS


def _wait_for_removers(root: Location) -> None:
    polls = 0
    while any(remover.is_running for remover in processes(root, REMOVERS)):
        polls += 1
        if polls == _POLLS_BEFORE_WARNING:
            warnings.warn(f"Waiting for `planfeed gc` to finish in the store {root}.", stacklevel=1)
        pause(_POLL_SECONDS)


@contextmanager
def _unless_refused(root: Location) -> Iterator[None]:
    """Go on if the store refuses a write. It still serves what it has."""
    try:
        yield
    except UnreachableError:
        raise
    except (OSError, PlanfeedError) as error:
        # A full disk is just when someone runs `gc`. A store that is read-only is no news to its user.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            warnings.warn(
                f"The store {root} is full, so it cannot record what this planner uses. Do not run "
                "`planfeed gc --delete` until the plan is written, and then --keep it.",
                stacklevel=1,
            )
