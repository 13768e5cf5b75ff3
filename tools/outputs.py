"""Writing a command's output atomically. It may replace an earlier output, but never other data."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.atomic import draft_parent, drafting, publish_file, replace_folder, sync, upload
from planfeed.formats.storage.locations import Location, is_inside, is_taken, location
from planfeed.formats.storage.remote import Remote
from planfeed.tools.output_kinds import Kind

_STREAMS = (Path("/dev/null"), Path("/dev/stdout"), Path("/dev/stderr"))  # written to, and never replaced


def outside_of(plan: Plan, output: str) -> Location:
    """The location of an output that is written from a plan. It may not lie in the plan's folder."""
    target = location(output, Path.cwd(), plan.storage)
    if is_inside(target, plan.path):
        raise PlanfeedError(
            f"{output} is in the plan's folder, which holds the plan alone. Choose another place."
        )
    return target


@contextmanager
def writing(output: Location, kind: Kind, *, force: bool) -> Iterator[Path]:
    """Yield a temporary path for a file or a flat folder. If the block succeeds, it is moved to `output`."""
    target = output if isinstance(output, Remote) else output.absolute()
    _check_replaceable(output, kind, force=force)
    parent = Path(tempfile.gettempdir()) if target in _STREAMS else draft_parent(target)
    with explaining("write", output), drafting(parent) as draft:
        written = draft / "output"
        yield written
        _check_replaceable(output, kind, force=force)  # Hours may have passed.
        if kind.marker:
            _install_folder(written, target, kind.marker)
        elif target in _STREAMS:
            with written.open("rb") as file, open(str(target), "ab") as stream:
                shutil.copyfileobj(file, stream)
        else:
            publish_file(written, target)


def _check_replaceable(output: Location, kind: Kind, *, force: bool) -> None:
    """Refuse an output that exists, unless `force` is set and this kind may replace it."""
    if not is_taken(output):
        return
    with explaining("read", output):
        if kind.marker:
            fits = not output.is_file() and output.is_dir()
        elif output in _STREAMS or not output.exists():  # The second is a broken link.
            fits = True
        else:
            fits = output.is_file() and kind.may_replace(output)
    if not fits:
        raise PlanfeedError(
            f"{output} exists and is not {kind.name}, so not even --force replaces it. Choose another name, "
            "or move what is there."
        )
    if not force:
        raise PlanfeedError(f"{output} exists. Choose another name, or use --force to replace it.")


def _install_folder(written: Path, target: Location, marker: str) -> None:
    """Move a folder's files to `target`, and leave other files there alone.

    The old marker is removed first and the new one comes last, so a mix of old and new cannot be read.
    """
    if isinstance(target, Remote):
        if (target / marker).is_file():
            (target / marker).delete()
        upload(written, target, marker)
        return
    names = set(os.listdir(written))
    for path in [*written.iterdir(), written]:
        sync(path)
    if not target.exists():
        written.rename(target)
    elif set(os.listdir(target)) <= names and can_be_renamed(target):
        replace_folder(written, target)
    else:
        (target / marker).unlink(missing_ok=True)
        for name in [*names - {marker}, marker]:
            (written / name).replace(target / name)


def can_be_renamed(folder: Path) -> bool:
    """Whether a folder may be swapped for another without breaking a link, a mount or the user's shell."""
    is_fixed = folder.is_symlink() or folder.is_mount() or Path.cwd().is_relative_to(folder)
    return not is_fixed and os.access(folder.parent, os.W_OK)
