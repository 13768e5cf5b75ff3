"""Moving a finished draft to the plan's folder or URL, without harm to what is there."""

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
from planfeed.formats.storage.atomic import TRANSFERS_AT_ONCE, publish, replace_folder, upload
from planfeed.formats.storage.client import RefusedError, UnreachableError
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError

# Uploaded first, so that what an interrupted upload leaves can be told from someone else's files.
_FIRST_UPLOAD = "skipped.npy"
_FINDER_FILE = ".DS_Store"  # macOS leaves it in any folder that was looked at.


def check_output(output: Location) -> None:
    """Refuse a location that holds anything but a plan, since a plan replaces it whole."""
    is_remote = isinstance(output, Remote)
    if isinstance(output, Path) and not os.path.lexists(output):
        return
    is_file = output.is_file() if is_remote else not output.is_dir()
    if is_file:
        raise PlanfeedError(f"{output} exists and is not a folder. Choose another place for the plan.")
    if output == Path.cwd():
        raise PlanfeedError(f"{output} is the working folder. Give the plan a folder of its own.")
    names = {each.name for each in output.iterdir()} - {_FINDER_FILE}
    is_plan = ("plan.json" in names and len(names) > 1) or (is_remote and _FIRST_UPLOAD in names)
    foreign = names - {"plan.json", *PLANNED_FILES} if is_plan else names
    if foreign:
        raise PlanfeedError(
            f"{output} holds {min(foreign)}, so it is not just a plan, and planfeed will not replace it. "
            "Choose another place for the plan, or move what is there."
        )


def install(draft: Path, output: Location, manifest: Manifest, *, force: bool) -> Manifest:
    """Publish a draft, and return the manifest of the plan that is then at `output`.

    Only `force` replaces a plan that gives other batches.
    """
    if not force and (old := _same_in_older_format(draft, output, manifest)):
        return old
    if isinstance(output, Remote):
        _publish_to_url(draft, output, manifest, force=force)
    else:
        _publish_locally(draft, output, manifest, force=force)
    return manifest


def _same_in_older_format(draft: Path, output: Location, new: Manifest) -> Manifest | None:
    """The manifest at `output`, if that plan is sound and differs from the draft only in format version.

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


def _publish_to_url(draft: Path, output: Remote, manifest: Manifest, *, force: bool) -> None:
    """Upload the files that differ. Equal files stay, since a job that reads them has pinned their ETags.

    plan.json is deleted first and uploaded last, so that a half-updated plan does not open.
    """
    check_output(output)
    manifest_file = output / "plan.json"
    if manifest_file.is_file() and not force:
        _require_same_plan(output, manifest)
    names = list(manifest.files)
    is_equal = in_parallel(lambda name: _same_bytes(draft / name, output / name), names, TRANSFERS_AT_ONCE)
    if all(is_equal) and _same_bytes(draft / "plan.json", manifest_file):
        return
    if not all(is_equal) and manifest_file.is_file():
        manifest_file.delete()
    for name in PLANNED_FILES:
        if name not in names and (output / name).is_file():  # an optional array of the old plan
            (output / name).delete()
    equal = set(itertools.compress(names, is_equal))
    if _FIRST_UPLOAD not in equal:
        (output / _FIRST_UPLOAD).upload(draft / _FIRST_UPLOAD)
    upload(draft, output, "plan.json", skip=equal | {_FIRST_UPLOAD})


def _publish_locally(draft: Path, output: Path, manifest: Manifest, *, force: bool) -> None:
    """Rename the draft to `output`. Another planner may be doing the same, so this tries until one wins."""
    with suppress(FileNotFoundError):
        if os.listdir(output) == [_FINDER_FILE]:  # Else an empty folder would pass for a damaged plan.
            (output / _FINDER_FILE).unlink()
    while not publish(draft, output):
        check_output(output)
        if not force:
            _require_same_plan(output, manifest)
        if all(_same_bytes(draft / name, output / name) for name in ("plan.json", *manifest.files)):
            return
        try:
            replace_folder(draft, output)
            return
        except OSError as error:  # Replacing takes two renames, and the other planner may come between.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise


def _require_same_plan(output: Location, new: Manifest) -> None:
    """Refuse to replace a plan that cannot be read, or whose `Manifest.identity` is another."""
    try:
        old = read_manifest(output)
    except PlanfeedError as error:
        if isinstance(output, Remote) and not isinstance(error, CorruptError):
            raise  # The fault may be the network's.
        raise PlanfeedError(
            f"{output} holds a plan that cannot be read. Use --force to replace it."
        ) from error
    if old.identity == new.identity:
        return
    remedy = "Choose another place, or use --force to replace it."
    if old.fingerprint == new.fingerprint:
        difference = "the same steps, named or dealt out differently"
    else:
        difference = f"fingerprint {old.fingerprint}, and this one has {new.fingerprint}"
        # After an upgrade, the old plan may be the only record of which shards its run reads.
        remedy += (
            f" If a run is training on it, also give `--keep {output}:STEP`, which checks the steps so far, "
            "and keeps the run's tokens even if an upgrade has corrected how they are read."
        )
    raise PlanfeedError(f"{output} holds a different plan: it has {difference}. {remedy}")


def _same_bytes(a: Path, b: Location) -> bool:
    return b.is_file() and a.stat().st_size == b.stat().st_size and file_digest(a) == file_digest(b)
