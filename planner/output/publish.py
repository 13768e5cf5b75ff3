"""Putting a finished plan in its place."""

import errno
import itertools
import os
from contextlib import suppress
from pathlib import Path

from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.arrays import PLANNED_FILES
from planfeed.formats.plan.directory import Plan, read_manifest
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.plan.shard_table import SHARD_LINES, ShardLine
from planfeed.formats.storage.atomic import TRANSFERS_AT_ONCE, file_digest, publish, replace_folder, upload
from planfeed.formats.storage.client import RefusedError, UnreachableError
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError

# Uploaded first, so that what an interrupted upload leaves can be told from someone else's files.
_FIRST = "skipped.npy"
_FINDER_FILE = ".DS_Store"  # macOS leaves it in any folder that was looked at.


def check_output(output: Location) -> None:
    """Refuse a place that holds anything but a plan, since a plan replaces it whole."""
    is_remote = isinstance(output, Remote)
    if isinstance(output, Path) and not os.path.lexists(output):
        return
    if output.is_file() if is_remote else not output.is_dir():
        raise PlanfeedError(f"{output} exists and is not a folder. Choose another place for the plan.")
    if output == Path.cwd():
        raise PlanfeedError(f"{output} is the working folder. Give the plan a folder of its own.")
    names = {each.name for each in output.iterdir()} - {_FINDER_FILE}
    is_plan = ("plan.json" in names and len(names) > 1) or (is_remote and _FIRST in names)
    if foreign := names - {"plan.json", *PLANNED_FILES} if is_plan else names:
        raise PlanfeedError(
            f"{output} holds {min(foreign)}, so it is not just a plan, and planfeed will not replace it. "
            "Choose another place for the plan, or move what is there."
        )


def install(draft: Path, output: Location, manifest: Manifest, *, force: bool) -> Manifest:
    """Returns the manifest of the plan that is then at `output`."""
    if not force and (old := _same_in_older_format(draft, output, manifest)):
        return old
    if isinstance(output, Remote):
        _update_objects(draft, output, manifest, force=force)
    else:
        _rename(draft, output, manifest, force=force)
    return manifest


def _same_in_older_format(draft: Path, output: Location, new: Manifest) -> Manifest | None:
    """The manifest at `output`, if it is of a sound plan that has the same rows and reads the same files.

    Such a plan is left alone, since new checksums would stop a job that is reading it.
    """
    try:
        old = read_manifest(output)
        if old.format_version == new.format_version or old.baked:
            return None
        if (old.identity, old.store, old.data) != (new.identity, new.store, new.data):
            return None
        plan = Plan(output)
        lines = list(map(ShardLine.decode, (draft / SHARD_LINES).read_bytes().splitlines()))
        return old if plan.lines() == lines and not plan.damaged(*old.files) else None
    except (RefusedError, UnreachableError):
        raise
    except PlanfeedError:  # There is no plan, or a damaged one.
        return None


def _update_objects(draft: Path, output: Remote, manifest: Manifest, *, force: bool) -> None:
    """Without its plan.json a plan does not open, so that is the first to go and the last to come.

    Files that are right stay as they are, since a job that reads them has pinned their ETags.
    """
    check_output(output)
    marker = output / "plan.json"
    if marker.is_file() and not force:
        _check_equal(output, manifest)
    names = list(manifest.files)
    is_right = in_parallel(lambda name: _same(draft / name, output / name), names, TRANSFERS_AT_ONCE)
    if all(is_right) and _same(draft / "plan.json", marker):
        return
    if not all(is_right) and marker.is_file():
        marker.delete()
    for name in PLANNED_FILES:
        if name not in names and (output / name).is_file():  # an optional array of the plan before
            (output / name).delete()
    right = set(itertools.compress(names, is_right))
    if _FIRST not in right:
        (output / _FIRST).upload(draft / _FIRST)
    upload(draft, output, "plan.json", skip=right | {_FIRST})


def _rename(draft: Path, output: Path, manifest: Manifest, *, force: bool) -> None:
    with suppress(FileNotFoundError):
        if os.listdir(output) == [_FINDER_FILE]:  # Else an empty folder would pass for a damaged plan.
            (output / _FINDER_FILE).unlink()
    while not publish(draft, output):
        check_output(output)
        if not force:
            _check_equal(output, manifest)
        if all(_same(draft / name, output / name) for name in ("plan.json", *manifest.files)):
            return
        try:
            replace_folder(draft, output)
            return
        except OSError as error:  # Between two renames, another planner may do the same.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise


def _check_equal(output: Location, new: Manifest) -> None:
    """Equal plans give every rank the same batches. They may differ in where they find their data."""
    try:
        old = read_manifest(output)
    except PlanfeedError as error:
        if isinstance(output, Remote) and not isinstance(error, CorruptError):
            raise  # The fault may be the network's.
        raise PlanfeedError(
            f"{output} holds a plan that cannot be read. Use --force to replace it."
        ) from error
    if old.identity != new.identity:
        difference = "the same steps, named or dealt out differently"
        if old.fingerprint != new.fingerprint:
            difference = f"fingerprint {old.fingerprint}, and this one has {new.fingerprint}"
        raise PlanfeedError(
            f"{output} holds a different plan: it has {difference}. Choose another place, or use --force "
            "to replace it."
        )


def _same(a: Path, b: Location) -> bool:
    return b.is_file() and a.stat().st_size == b.stat().st_size and file_digest(a) == file_digest(b)
