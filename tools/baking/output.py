"""The folder or URL that a bake fills. Each file appears whole or not at all.

Until plan.json is written, the folder `unfinished/` holds a marker that says which plan is being baked,
and each written part's lines of baked.npy.
"""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn

from planfeed.formats.common.machine import free_bytes
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.arrays import KNOWN_FILES
from planfeed.formats.shards.columns import COLUMN_FILES
from planfeed.formats.shards.shard import INDEX_FILES, SHARD_FILE
from planfeed.formats.shards.store import TOKENIZER_FILES
from planfeed.formats.storage.atomic import drafting, replace_folder, sweep_drafts, sync
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote
from planfeed.tools.outputs import can_be_renamed
from planfeed.tools.text import size

UNFINISHED = "unfinished"
_MARKER = f"{UNFINISHED}/what.txt"

_PLAN_FILE = re.compile(
    "|".join(
        [
            *map(re.escape, ["plan.json", _MARKER, *KNOWN_FILES]),
            r"(unfinished/)?tokens/\d{6,}\.bin",
            *(r"store/shards/\w\w/\w+/" + re.escape(name) for name in (SHARD_FILE, *INDEX_FILES)),
            *(r"store/columns/\w\w/\w+/" + re.escape(name) for name in COLUMN_FILES),
            *(r"store/tokenizers/\w+/" + re.escape(name) for name in TOKENIZER_FILES),
        ]
    )
)
_IGNORED = re.compile(r"(.*/)?\.DS_Store|unfinished/\.planfeed-draft-.*")


class Output:
    """A bake's destination. `names` has the relative paths of the files there, and follows our writes."""

    def __init__(self, path: Location, scratch: Path) -> None:
        self.path = path
        self.names: set[str] = set()
        self._drafts = scratch if isinstance(path, Remote) else path / UNFINISHED
        if path.is_file():
            raise PlanfeedError(f"{path} exists and is not a folder. Choose another place for the plan.")
        self.list_files()

    @property
    def is_finished(self) -> bool:
        return "plan.json" in self.names

    def is_resumable(self, marker: bytes) -> bool:
        """Whether the output holds an unfinished bake that has this marker."""
        return self.read(_MARKER) == marker and not self.is_finished

    def list_files(self) -> None:
        """Refresh `names`, and refuse an output that holds anything but a plan or an unfinished bake."""
        self.names = set()
        with explaining("list", self.path):
            for name in itertools.filterfalse(_IGNORED.fullmatch, _names_in(self.path)):
                if not _PLAN_FILE.fullmatch(name):  # Stop listing: this may be a large bucket.
                    self._refuse(name)
                self.names.add(name)
        is_plan = self.is_finished and len(self.names) > 1  # A plan.json alone may be another program's.
        if self.names and not (is_plan or _MARKER in self.names):
            self._refuse(min(self.names))

    def check_room(self, needed: int, reused: set[str]) -> None:
        """Refuse a disk without `needed` bytes. The `reused` files, to be kept or removed, count as room."""
        if isinstance(self.path, Remote):
            return
        with explaining("write to", self.path):
            room = free_bytes(next(each for each in (self.path, *self.path.parents) if each.exists()))
            for name in reused:
                with suppress(FileNotFoundError):  # Another bake may be at work here.
                    room += (self.path / name).stat().st_size
        if needed > room:
            raise PlanfeedError(
                f"The bake would take at least {size(needed)}, and {self.path} has room for {size(room)}. "
                "Choose a larger disk, or a URL."
            )

    def read(self, name: str) -> bytes | None:
        with explaining("read", self.path / name):
            return (self.path / name).read_bytes() if name in self.names else None

    def write(self, name: str, data: bytes | memoryview) -> None:
        with self.writing(name) as file:
            file.write(data)

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        target = self.path / name
        action = f"write {target} by way of" if isinstance(target, Remote) else "write to"
        with explaining(action, self._drafts.parent), drafting(self._drafts, sweep=False) as draft:
            with (draft / "file").open("wb") as file:
                yield file
                if isinstance(target, Path):
                    file.flush()
                    os.fsync(file.fileno())
                    if hasattr(os, "posix_fadvise"):  # Leave the page cache to what is still to be read.
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if isinstance(target, Remote):
                target.upload(draft / "file")
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                (draft / "file").replace(target)
        self.names.add(name)

    def begin(self, marker: bytes) -> None:
        """Start or resume the bake that has this marker. The files of any other plan are removed."""
        if not self.is_resumable(marker):
            if self.names:
                self.write(_MARKER, b"")  # No later attempt may take what is left for its own work.
                self._delete(self.names & {"plan.json"})  # first, so that half a plan never opens
                self._delete(self.names - {_MARKER})
            self.write(_MARKER, marker)
        sweep_drafts(self._drafts)

    def sync(self) -> None:
        """Make the files' names outlast a crash."""
        if isinstance(self.path, Path):
            for folder in {folder for name in self.names for folder in Path(name).parents}:
                with explaining("write to", self.path):
                    sync(self.path / folder)

    def remove_unfinished(self) -> None:
        self._delete({name for name in self.names if name.startswith(f"{UNFINISHED}/")})
        if isinstance(self.path, Path):
            shutil.rmtree(self.path / UNFINISHED, ignore_errors=True)

    def _refuse(self, name: str) -> NoReturn:
        raise PlanfeedError(
            f"{self.path} holds {name}, so it is not just a plan, and planfeed will not bake there. Choose "
            "another place, or move what is there."
        )

    def _delete(self, names: set[str]) -> None:
        def delete(path: Location) -> None:
            if isinstance(path, Remote):
                path.delete()
                return
            with explaining("delete", path):
                path.unlink(missing_ok=True)
            with suppress(OSError):  # It stops at the first folder that is not empty, and the marker stays.
                os.removedirs(path.parent)

        in_parallel(delete, [self.path / name for name in names])
        self.names -= names


@contextmanager
def output_at(path: Location, scratch: Path, *, force: bool) -> Iterator[Output]:
    """The output to fill. A local plan that is to be replaced stays until the new one is whole beside it."""
    output = Output(path, scratch)
    if not (force and output.is_finished and isinstance(path, Path) and can_be_renamed(path)):
        yield output
        return
    beside = path.with_name(f".{path.name}.planfeed-bake")  # a fixed name, so that a bake can resume there
    yield Output(beside, scratch)
    output.list_files()  # Hours may have passed.
    with explaining("replace", path):
        replace_folder(beside, path)


def _names_in(folder: Location) -> Iterator[str]:
    """The relative path of every file under a folder."""
    if isinstance(folder, Remote):
        yield from (file.url[len(folder.url) + 1 :] for file in folder.files())
        return
    with suppress(FileNotFoundError), os.scandir(folder) as entries:  # Another share's drafts come and go.
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from (f"{entry.name}/{name}" for name in _names_in(Path(entry.path)))
            else:
                yield entry.name
