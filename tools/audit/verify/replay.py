"""Replaying a run's traces against its plan."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from planfeed.executor import Loader
from planfeed.executor.schedule import Schedule
from planfeed.executor.view import loader_of, shared_steps
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.client import RefusedError, UnreachableError
from planfeed.formats.trace import FORMAT_VERSION, SUFFIX, Attempt, content_hash
from planfeed.tools.audit.runs import runs_of
from planfeed.tools.audit.verify.coverage import Traced, coverage, repeats
from planfeed.tools.audit.verify.findings import Finding
from planfeed.tools.progress import Progress

_BATCH = re.compile(rb"(\d{1,18}) (\d{1,18}) ([0-9a-f]{16}) (\d{1,18})\n")
_JUMP = re.compile(rb"jump (\d{1,18}) (\d{1,18})\n")
_VERSION = re.compile(rb'"format_version": ?(\d{1,18})')
_MOST_HEADER_BYTES = 1 << 16
_MOST_BAD_LINES = 10  # that are named, of one trace


def replay(
    plan: Plan, earlier: Sequence[Plan], folder: Path, keywords: dict[str, Any], progress: Progress
) -> list[Finding]:
    """`earlier` are plans that the run used before this one, and `keywords` are for their loaders."""
    paths = sorted(folder.glob(f"*{SUFFIX}"))
    if not paths:
        return [Finding("missing_ranks", f"{folder} holds no trace. Pass it to the loader as trace=.")]
    plans = {each.manifest.deal: each for each in (*earlier, plan)}
    findings: list[Finding] = []
    traces: list[Traced] = []
    for done, path in enumerate(paths):
        # A trace that cannot be opened, or is of a newer format, says nothing against the run.
        with explaining("read", path), path.open("rb") as file:
            header = file.readline(_MOST_HEADER_BYTES)
            _require_known_format(path, header)
            try:
                if header.endswith(b"\n"):  # Else it was killed at once.
                    attempt = msgspec.json.decode(header, type=Attempt)
                    used = plans.get(attempt.deal, plan)
                    traced, own = _replay_lines(plan, used, path, attempt, file, keywords)
                    traces += [traced] if traced.steps or traced.jumps else []
                    findings += own
            except (RefusedError, UnreachableError):
                raise
            except (PlanfeedError, msgspec.MsgspecError) as error:
                findings.append(Finding("mismatch", f"{path} cannot be replayed: {error}"))
        progress("trace", done + 1, len(paths))
    steps = plan.manifest.steps
    return list(dict.fromkeys([*findings, *coverage(traces, steps), *repeats(traces, steps)]))


def _require_known_format(path: Path, header: bytes) -> None:
    match = _VERSION.search(header)
    if match and int(match[1]) != FORMAT_VERSION:
        raise PlanfeedError(f"{path} has format version {int(match[1])}. Upgrade planfeed.")


def _replay_lines(
    plan: Plan, used: Plan, path: Path, attempt: Attempt, lines: Iterable[bytes], keywords: dict[str, Any]
) -> tuple[Traced, list[Finding]]:
    """Check an attempt against the plan that it `used`. Only the steps that `plan` shares with it count."""
    loader = _loader_for(attempt, used, keywords)
    schedule = Schedule(used.manifest, 0, attempt.data_parallel_size, attempt.micro_batch_size, pads=True)
    seen = np.zeros(len(loader), bool)  # by batch
    traced, wrong, again = np.zeros((3, loader.num_steps + 1), bool)  # by step; the last is for any beyond
    first_time = last_time = 0
    jumps = []
    findings: list[Finding] = []
    for number, line in enumerate(lines, 2):
        if match := _JUMP.fullmatch(line):
            jumps.append((int(match[1]), int(match[2])))
        elif match := _BATCH.fullmatch(line):
            step, micro_step, last_time = int(match[1]), int(match[2]), int(match[4])
            first_time = first_time or last_time
            exists = step < loader.num_steps and micro_step < loader.micro_steps(step)
            if exists and content_hash(loader.batch(step, micro_step)) == match[3].decode():
                batch = schedule.number(step, micro_step)
                again[step] |= seen[batch]
                seen[batch] = traced[step] = True
            else:
                wrong[min(step, loader.num_steps)] = True
        elif line.endswith(b"\n") and len(findings) < _MOST_BAD_LINES:
            findings.append(Finding("mismatch", f"{path}, line {number}: this is not a batch's line."))

    if wrong.any():
        lead, hint = f"{path}: rank {attempt.rank} got other data than the plan's at steps ", "."
        if attempt.deal != used.manifest.deal:
            hint = (
                f". It read another plan, with fingerprint {attempt.fingerprint}: name that with --earlier."
            )
        findings.append(Finding.about("mismatch", wrong, lead, hint))
    if again.any():
        findings.append(
            Finding.about("repeat", again, f"With no restart, rank {attempt.rank} got steps ", " twice.")
        )
    shared = shared_steps(used, plan)
    undone = traced.copy()
    undone[:shared] = False
    if undone.any():
        fate = f" of {used.path} are not this plan's, so the run must have gone back before them."
        findings.append(Finding.about("superseded", undone, "Steps ", fate, is_fault=False))
    batches, steps = runs_of(seen[: schedule.number(shared)]), runs_of(traced[:shared])
    return Traced(attempt, used, schedule, batches, steps, tuple(jumps), first_time, last_time), findings


def _loader_for(attempt: Attempt, plan: Plan, keywords: dict[str, Any]) -> Loader:
    options = msgspec.structs.asdict(attempt)
    for name in ("format_version", "fingerprint", "deal", "rank", "ranks"):  # The rest are its arguments.
        del options[name]
    return loader_of(plan, keywords, uneven="pad", **options)
