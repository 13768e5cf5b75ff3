"""Finding the things in a store that nothing needs, and removing them."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.arrays import ARRAYS
from planfeed.formats.plan.directory import read_lines, read_manifest
from planfeed.formats.shards import uses
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.atomic import drafting, is_in_use
from planfeed.formats.storage.locations import Location, is_file
from planfeed.formats.storage.remote import Remote
from planfeed.planner.corpus.lock_file import load_lock
from planfeed.planner.corpus.needs import needs_of_lock, needs_of_plan
from planfeed.tools.gc.contents import Thing, list_store, remove

_CLOCK_SLACK = 1.0  # seconds. The files of one store may get their times from several servers.
_RECORDS_SECONDS = 7 * 86_400  # Records of use stay this long, since the next `gc` may look further back.
_BAKED = ARRAYS["baked"].file
_WRITTEN = ("drafts", "uses", uses.LISTS, uses.PLANNERS, uses.REMOVERS)
_LIST = re.compile(f"{uses.LISTS}/[0-9a-f]{{32}}")


@dataclass(frozen=True)
class Collected:
    """A store's things, by what becomes of them."""

    needed: list[Thing]
    recent: list[Thing]  # not needed, but spared for a planner
    unneeded: list[Thing]
    foreign: list[str]
    notes: list[str]


@dataclass(frozen=True)
class _Activity:
    """What planners did lately."""

    since: float
    used: set[str]
    running: int  # how many planners
    outdated: list[uses.StoreFile]  # records that nothing depends on any more


def collect(root: Location, keep: Sequence[Location], *, older_than: float, delete: bool) -> Collected:
    """Sort a store's things, and with `delete` remove the unneeded. `older_than` is in seconds."""
    # Taken first, so that a planner counts as recent if it replaces a kept plan after that plan is read.
    cutoff = time.time() - older_than
    with explaining("list the store", root):
        things, foreign = _contents(root)
    names = {thing.name for thing in things}.union(foreign)
    needs: set[str] = set()
    notes = []
    for kept in keep:
        needs_of_kept = _needs_of(kept)
        needs.update(needs_of_kept)
        if not any(name in names for name in needs_of_kept if name.startswith("shards/")):
            notes.append(f"{kept} does not use this store: none of its shards is here.")

    candidates = [thing for thing in things if thing.name not in needs]
    with explaining("clean the store", root):
        if delete:
            activity, unneeded = _remove_idle(root, candidates, cutoff)
        else:
            activity = _activity(root, cutoff)
            unneeded = _idle(root, candidates, activity)
    if activity.running:
        notes.append("A planner is running. All that was made or used since it began is spared.")
    needed = [thing for thing in things if thing.name in needs]
    gone = {thing.name for thing in unneeded}
    return Collected(needed, [each for each in candidates if each.name not in gone], unneeded, foreign, notes)


def _needs_of(kept: Location) -> list[str]:
    try:
        if kept.name != "plan.json" and is_file(kept):
            return needs_of_lock(load_lock(kept, "Give a plan, or a lock that `planfeed ingest` wrote."))
        folder = kept.parent if kept.name == "plan.json" else kept
        manifest = read_manifest(folder)
        return needs_of_plan(manifest, read_lines(folder, manifest))
    except (PlanfeedError, OSError) as error:
        raise PlanfeedError(f"--keep {kept} cannot be read, so nothing is removed. {error}") from error


def _contents(root: Location) -> tuple[list[Thing], list[str]]:
    if isinstance(root, Remote) and not uses.can_record_uses(root):
        raise PlanfeedError(f"Planners cannot record what they use in {root}, so it cannot be cleaned.")
    real = root.resolve()
    if is_file(real / _BAKED) or (real.name == "store" and is_file(real.parent / _BAKED)):
        raise PlanfeedError(f"{root} belongs to a baked plan, which needs all of it.")
    if isinstance(root, Path) and (link := next(filter(Path.is_symlink, map(root.joinpath, _WRITTEN)), None)):
        raise PlanfeedError(f"{link} is a link, and none is followed. Replace it with a folder.")
    things, foreign = list_store(root)
    if not (things or uses.processes(root, uses.REMOVERS)):  # The last remover may have emptied it.
        problem = "holds nothing that planfeed stored" if root.exists() else "does not exist"
        raise PlanfeedError(
            f"{root} is not a store: it {problem}. Give the config's `store`, which is .planfeed by default."
        )
    return things, foreign


def _remove_idle(root: Location, things: Sequence[Thing], cutoff: float) -> tuple[_Activity, list[Thing]]:
    """Remove the things that no planner used lately. Planners go on while the trash is emptied."""
    with (
        drafting(Store(root).drafts, sweep=False) as trash,
        uses.announcing(root, uses.REMOVERS) as is_believed,
    ):
        activity = _activity(root, cutoff)
        idle = _idle(root, things, activity)

        def remove_one(thing: Thing) -> None:
            if not is_believed():
                raise PlanfeedError(
                    f"This command stalled, so planners in {root} no longer wait. Run it again."
                )
            remove(root, thing, trash)

        records = [Thing(file.name, [file]) for file in activity.outdated]
        in_parallel(remove_one, [*idle, *records])
    return activity, idle


def _activity(root: Location, cutoff: float) -> _Activity:
    """Read the planners' records. A planner uses all that it has looked up for as long as it runs."""
    since = cutoff
    running = 0
    forgotten_before = min(cutoff, time.time() - _RECORDS_SECONDS)
    outdated = []
    for planner in uses.processes(root, uses.PLANNERS):
        running += planner.is_running
        if planner.is_running or planner.last_seen >= cutoff:
            since = min(since, planner.began - _CLOCK_SLACK * planner.is_running)
        elif planner.last_seen < forgotten_before:
            outdated += planner.files
    for remover in uses.processes(root, uses.REMOVERS):
        if not remover.is_running:
            outdated += remover.files

    def read(file: uses.StoreFile) -> list[str]:
        with suppress(FileNotFoundError):  # Another `gc` has removed it.
            return (root / file.name).read_bytes().decode(errors="replace").split("\n")
        return []

    lists = [
        file for file in uses.files_under(root, uses.LISTS) if file.is_plain and _LIST.fullmatch(file.name)
    ]
    recent = in_parallel(read, [file for file in lists if file.modified >= since])
    if not running:  # A planner that runs might write an old list anew just before it is removed.
        outdated += [file for file in lists if file.modified < min(since, forgotten_before)]
    return _Activity(since, {name for names in recent for name in names}, running, outdated)


def _idle(root: Location, things: Sequence[Thing], activity: _Activity) -> list[Thing]:
    def is_idle(thing: Thing) -> bool:
        if thing.modified >= activity.since or thing.name in activity.used:
            return False
        return not (thing.kind == "drafts" and isinstance(root, Path) and is_in_use(root / thing.name))

    return list(filter(is_idle, things))
