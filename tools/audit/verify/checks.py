"""Whether a plan is whole, its data is what was planned, and a run followed it."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from planfeed.executor.view import PlanView
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan, read_manifest
from planfeed.formats.plan.key_collisions import KeyCollisionGuard
from planfeed.formats.plan.manifest import steps_text
from planfeed.formats.shards.columns import check_column
from planfeed.formats.shards.pages import PAGES
from planfeed.formats.shards.shard import read_index, remedy_for
from planfeed.formats.storage.client import RefusedError, UnreachableError
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location, location, retries_for
from planfeed.formats.storage.retry import CorruptError, rereading
from planfeed.tools.audit.verify.findings import Finding, Verdict
from planfeed.tools.audit.verify.replay import replay
from planfeed.tools.baking.parts import Parts, baked_lines
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.progress import Progress, in_parallel_with_progress, no_progress

_READING_THREADS = 8
_REMEDY = "Copy the plan again, or make it again."


def verify(
    named: NamedPlan,
    *,
    deep: bool = False,
    trace: Path | None = None,
    earlier: Sequence[NamedPlan] = (),
    progress: Progress = no_progress,
) -> Verdict:
    """Check a plan's files, its steps, its data and then any trace.

    Damage is returned as a finding. Whatever keeps a check from running, such as a mistyped folder, raises.
    """
    if trace is not None:
        _require_folder("--trace", trace)
    if findings := _check_files(location(named.folder, Path(), named.storage)):
        return Verdict(findings, [])
    plan = named.open()
    findings = _findings_of("plan", lambda: PlanView(plan).check_fingerprint())
    if plan.manifest.baked and not findings:  # A part is checked against its rows, so those must be sound.
        findings = _check_parts(plan, deep, progress)
    shard_findings = _check_shards(plan, deep, progress)
    if any(each.is_fault for each in shard_findings):  # A mistyped folder makes every shard look missing.
        for flag, given in [("--store", named.store), ("--data", named.data)]:
            if given is not None:
                _require_folder(flag, location(given, Path(), named.storage))
    findings += shard_findings
    token_files = "parts" if plan.manifest.baked else "shards"
    checked = ["its arrays", f"its {token_files}' {'content' if deep else 'sizes'}"]
    if plan.manifest.is_partly_baked:
        note = f"It holds the tokens of only {steps_text(plan.manifest.loadable_steps)}."
        findings.append(Finding("partly_baked", note, is_fault=False))
    if trace and not any(each.is_fault for each in findings):
        findings += replay(named, earlier, trace, progress)
        checked.append("the trace")
    return Verdict(findings, checked)


def _require_folder(flag: str, path: Location) -> None:
    """Refuse a local folder that is not there. A URL passes, since a bucket has no folders."""
    if isinstance(path, Path) and not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise PlanfeedError(f"{flag}: {path} {problem}. Check its spelling.")


def _findings_of(kind: str, check: Callable[[], object]) -> list[Finding]:
    """Run a check, and return its error, if it raises one, as a finding."""
    try:
        check()
    except (RefusedError, UnreachableError):  # These are no damage: the check could not run.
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
    """Check each file of the plan against the digest that plan.json gives."""
    try:
        manifest = read_manifest(folder)
    except CorruptError as error:  # Other errors mean that plan.json is missing or of a newer format.
        return [Finding("plan", str(error))]

    def check(name: str) -> list[Finding]:
        return _findings_of("plan", partial(_check_digest, folder / name, manifest.files[name], _REMEDY))

    return list(chain(*in_parallel(check, list(manifest.files), _READING_THREADS)))


def _check_parts(plan: Plan, deep: bool, progress: Progress) -> list[Finding]:
    """Check the size of each file of a baked plan's tokens, and if `deep` the tokens of each row."""
    parts = Parts.of(plan)
    plan.array("baked")  # This downloads it once, and not in each thread.

    def check(number: int) -> None:
        part = parts.part(number)
        (part.read if deep else part.check)(plan.path, baked_lines(plan, part))

    found = in_parallel_with_progress(
        lambda n: _findings_of("part", partial(check, n)), parts.numbers, _READING_THREADS, "parts", progress
    )
    return [*chain(*found), *_findings_of("part", partial(KeyCollisionGuard(plan).check, plan.samples))]


def _check_shards(plan: Plan, deep: bool, progress: Progress) -> list[Finding]:
    numbers = range(plan.manifest.shards)
    found = in_parallel_with_progress(
        partial(_check_shard, plan, deep), numbers, _READING_THREADS, "shards", progress
    )
    return list(dict.fromkeys(chain(*found)))  # Several sources may share a shard.


def _check_shard(plan: Plan, deep: bool, number: int) -> list[Finding]:
    """Check a shard's tokens and its stored columns."""
    findings = _check_tokens(plan, deep, number)
    return [*findings, *_findings_of("column", partial(_check_columns, plan, deep, number))]


def _check_columns(plan: Plan, deep: bool, number: int) -> None:
    line = plan.shard(number)
    for column in line.columns.values():
        check_column(plan.store_of(line), column, deep=deep)


def _check_tokens(plan: Plan, deep: bool, number: int) -> list[Finding]:
    """Check a payload's size, and if `deep` all the shard's content. A baked plan has only its index."""
    findings = [] if plan.manifest.baked else _findings_of("shard", partial(plan.checked_payload, number))
    if findings or not deep:
        return findings
    if findings := _findings_of("shard", lambda: plan.described_shard(plan.shard(number))):
        return findings
    line = plan.shard(number)
    folder, shard = plan.described_shard(line)
    findings = _findings_of("shard", partial(read_index, folder, shard))
    if plan.manifest.baked:
        return findings
    if not shard.payload.hashed:
        note = f"{plan.payload(line)} was planned with `identity: index`, so its content cannot be checked."
        return [*findings, Finding("unhashed", note, is_fault=False)]
    remedy = "Put back the file that was planned." if line.payload else remedy_for(folder)
    return [
        *findings,
        *_findings_of("shard", partial(_check_digest, folder / PAGES, shard.pages, remedy_for(folder))),
        *_findings_of("shard", partial(_check_digest, plan.payload(line), shard.payload.digest, remedy)),
    ]
