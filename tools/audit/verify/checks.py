"""`planfeed verify`: is a plan whole, is its data what was planned, and did a run follow it?"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from planfeed.executor.read.kernel_helpers import BAD_ROW, BAD_STEP, FINE, check_row
from planfeed.executor.schedule import ScheduledBatch
from planfeed.executor.view import PlanView
from planfeed.formats.common.hashing import as_hex, fold
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.common.machine import usable_cores
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import CHECKSUM, DIGEST, FIRST_ROW, TARGETS, step_checksum, with_row
from planfeed.formats.plan.directory import Plan, read_manifest
from planfeed.formats.plan.key_collisions import KeyCollisionGuard
from planfeed.formats.plan.row_block import RowBlock
from planfeed.formats.shards.pages import PAGES
from planfeed.formats.shards.shard import read_index, remedy_for
from planfeed.formats.storage.client import RefusedError, UnreachableError
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location, location, retries_for
from planfeed.formats.storage.retry import CorruptError, rereading
from planfeed.tools.audit.verify.findings import Finding, Verdict
from planfeed.tools.audit.verify.replay import replay
from planfeed.tools.baking.parts import Part, count_parts
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.progress import Progress, in_parallel_with_progress

_READERS = 8
_REMEDY = "Copy the plan again, or make it again."


def verify(
    named: NamedPlan,
    *,
    deep: bool = False,
    trace: Path | None = None,
    earlier: Sequence[str] = (),
    show: Progress = lambda *_: None,
) -> Verdict:
    """Damage is a finding. What keeps a check from running, such as a mistyped folder, is an error."""
    if trace is not None:
        _require_folder("--trace", trace)
    if findings := _check_files(location(named.folder, Path(), named.storage)):
        return Verdict(findings, [])
    plan = named.open()
    findings = _caught("plan", partial(_check_steps, plan))
    if plan.manifest.baked and not findings:  # The rows say what a part should hold.
        findings = _check_parts(plan, plan.manifest.baked.rows_per_part, deep, show)
    of_shards = _check_shards(plan, deep, show)
    if any(each.is_fault for each in of_shards):
        for flag, given in [("--store", named.store), ("--data", named.data)]:
            if given is not None:
                _require_folder(flag, location(given, Path(), named.storage))
    findings += of_shards
    holders = "parts" if plan.manifest.baked else "shards"
    checked = ["its arrays", f"its {holders}' {'content' if deep else 'sizes'}"]
    if trace and not any(each.is_fault for each in findings):
        others = [Plan(each, **named.keywords) for each in earlier]
        findings += replay(plan, others, trace, named.keywords, show)
        checked.append("the trace")
    return Verdict(findings, checked)


def _require_folder(flag: str, path: Location) -> None:
    """A bucket has no folders to look for."""
    if isinstance(path, Path) and not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise PlanfeedError(f"{flag}: {path} {problem}. Check its spelling.")


def _caught(kind: str, check: Callable[[], object]) -> list[Finding]:
    try:
        check()
    except (RefusedError, UnreachableError):  # That is no damage: the check could not run.
        raise
    except PlanfeedError as error:
        return [Finding(kind, str(error))]
    return []


def _check_digest(path: Location, digest: str | None, remedy: str) -> None:
    def attempt() -> None:
        if file_digest(path) != digest:
            raise CorruptError(f"{path} is damaged: its content is not what was planned. {remedy}")

    rereading(attempt, retries_for(path))


def _check_files(folder: Location) -> list[Finding]:
    try:
        manifest = read_manifest(folder)
    except CorruptError as error:  # If it is missing or of a newer format, no check can run.
        return [Finding("plan", str(error))]

    def check(name: str) -> list[Finding]:
        return _caught("plan", partial(_check_digest, folder / name, manifest.files[name], _REMEDY))

    return list(chain(*in_parallel(check, list(manifest.files), _READERS)))


def _check_steps(plan: Plan) -> None:
    """Check every row's checksum, and work the fingerprint out again from the rows."""
    manifest, scan = plan.manifest, PlanView(plan)
    arrays = plan.whole

    def check(slot: ScheduledBatch) -> None:
        stage, size = slot.stage, scan.schedule.deal(slot.step).global_batch_size
        shape = manifest.layout.shape_key(stage.seq_len, stage.align), manifest.layout.sides * stage.seq_len
        status, number = _follow(arrays, (slot.step, slot.first_row, slot.last_row, size, *shape))
        if status == BAD_ROW:
            plan.refuse(f"row {number:,} does not match its checksum", "samples.npy", "checksums.npy")
        if status == BAD_STEP:
            plan.refuse(
                f"step {number:,} does not follow from its rows and settings", "steps.npy", "samples.npy"
            )

    pieces, fingerprint = list(scan.pieces()), as_hex(int(plan.steps[-1, DIGEST]))
    ends = (scan.schedule.steps, pieces[-1].last_row, *plan.boundaries[[0, -1]], fingerprint)
    if ends != (manifest.steps, manifest.rows, 0, manifest.slices, manifest.fingerprint):
        raise PlanfeedError(f"{plan.path / 'plan.json'} does not describe the arrays beside it.")
    in_parallel(check, pieces, usable_cores())


@lean_kernel
def _follow(plan: RowBlock, span: tuple[int, ...]) -> tuple[int, int]:
    """Whether some steps follow from their rows and the step before. If not, the row or step at fault."""
    step, first_row, last_row, batch_size, shape_key, most_tokens = span
    digest = plan.steps[step - 1, DIGEST] if step else 0
    for start in range(first_row, last_row, batch_size):
        rows = 0
        for row in range(start, start + batch_size):
            is_intact, what = check_row(plan, row, most_tokens)
            if not is_intact:
                return BAD_ROW, row
            rows = with_row(rows, what, shape_key)
        digest, own = fold(digest, rows), plan.steps[step]
        checksum = step_checksum(step, start, own[TARGETS], digest) ^ plan.key
        if own[FIRST_ROW] != start or own[DIGEST] != digest or own[CHECKSUM] != checksum:
            return BAD_STEP, step
        step += 1
    return FINE, 0


def _check_parts(plan: Plan, rows_per_part: int, deep: bool, show: Progress) -> list[Finding]:
    lines = plan.array("baked")

    def check(number: int) -> None:
        part = Part.of(plan, rows_per_part, number)
        (part.read if deep else part.check)(plan.path, lines[part.rows])

    numbers = range(count_parts(plan, rows_per_part))
    found = in_parallel_with_progress(
        lambda n: _caught("part", partial(check, n)), numbers, _READERS, "parts", show
    )
    return [*chain(*found), *_caught("part", partial(KeyCollisionGuard(plan).check, plan.samples))]


def _check_shards(plan: Plan, deep: bool, show: Progress) -> list[Finding]:
    numbers = range(plan.manifest.shards)
    found = in_parallel_with_progress(partial(_check_shard, plan, deep), numbers, _READERS, "shards", show)
    return list(dict.fromkeys(chain(*found)))  # Several sources may share a shard.


def _check_shard(plan: Plan, deep: bool, number: int) -> list[Finding]:
    """A baked plan has only the shard's indexes, which training does not read."""
    findings = [] if plan.manifest.baked else _caught("shard", partial(plan.checked_payload, number))
    if findings or not deep:
        return findings
    if findings := _caught("shard", lambda: plan.described_shard(plan.shard(number))):
        return findings
    line = plan.shard(number)
    folder, shard = plan.described_shard(line)
    findings = _caught("shard", partial(read_index, folder, shard))
    if plan.manifest.baked:
        return findings
    if not shard.payload.hashed:
        note = f"{plan.payload(line)} was planned with `identity: index`, so its content cannot be checked."
        return [*findings, Finding("unhashed", note, is_fault=False)]
    remedy = "Put back the file that was planned." if line.payload else remedy_for(folder)
    return [
        *findings,
        *_caught("shard", partial(_check_digest, folder / PAGES, shard.pages, remedy_for(folder))),
        *_caught("shard", partial(_check_digest, plan.payload(line), shard.payload.digest, remedy)),
    ]
