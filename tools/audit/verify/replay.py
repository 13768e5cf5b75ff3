"""Replaying a run's traces against its plan."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from planfeed.executor import Loader
from planfeed.executor.trace import content_hash
from planfeed.executor.view import Schedule, loader_of, offered_outputs, shared_steps
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.client import RefusedError, UnreachableError
from planfeed.formats.trace import FORMAT_VERSION, SUFFIX, Attempt
from planfeed.tools.audit.runs import runs_of
from planfeed.tools.audit.verify.coverage import Trace, coverage, repeats
from planfeed.tools.audit.verify.findings import Finding
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.progress import Progress

# A step, a micro-step, the batch's hash and a time.
_BATCH = re.compile(rb"(\d{1,18}) (\d{1,18}) ([0-9a-f]{16}) (\d{1,18})\n")
_JUMP = re.compile(rb"jump (\d{1,18}) (\d{1,18})\n")
_VERSION = re.compile(rb'"format_version": ?(\d{1,18})')
_MOST_HEADER_BYTES = 1 << 16
_MOST_BAD_LINES = 10  # that are reported for one trace

_Opened = tuple[Plan, dict[str, Any]]  # with the keywords that opened it


def replay(named: NamedPlan, earlier: Sequence[NamedPlan], folder: Path, progress: Progress) -> list[Finding]:
    """Check the traces in a folder. `earlier` are plans that the run used before the `named` one."""
    opened = [(each.open(), each.keywords) for each in (*earlier, named)]
    plan, _ = opened[-1]
    paths = sorted(folder.glob(f"*{SUFFIX}"))
    if not paths:
        return [Finding("missing_ranks", f"{folder} holds no trace. Pass it to the loader as trace=.")]
    findings: list[Finding] = []
    traces: list[Trace] = []
    for done, path in enumerate(paths, 1):
        # A trace that cannot be opened, or is of a newer format, is an error and not a fault of the run.
        with explaining("read", path), path.open("rb") as file:
            header = file.readline(_MOST_HEADER_BYTES)
            _require_known_format(path, header)
            try:
                if header.endswith(b"\n"):  # Otherwise the process was killed while it wrote the header.
                    attempt = msgspec.json.decode(header, type=Attempt)
                    alike = [each for each in opened if each[0].manifest.row_order_digest == attempt.deal]
                    trace, trace_findings = _replay_attempt(plan, alike or opened[-1:], path, attempt, file)
                    findings += trace_findings
                    if trace.steps or trace.jumps:
                        traces.append(trace)
            except (RefusedError, UnreachableError):
                raise
            except (PlanfeedError, msgspec.MsgspecError) as error:
                findings.append(Finding("mismatch", f"{path} cannot be replayed: {error}"))
        progress("trace", done, len(paths))
    steps = plan.manifest.steps
    return list(dict.fromkeys([*findings, *coverage(traces, steps), *repeats(traces, steps)]))


def _require_known_format(path: Path, header: bytes) -> None:
    match = _VERSION.search(header)
    if match and int(match[1]) != FORMAT_VERSION:
        raise PlanfeedError(f"{path} has format version {int(match[1])}. Upgrade planfeed.")


def _replay_attempt(
    plan: Plan, copies: Sequence[_Opened], path: Path, attempt: Attempt, lines: Iterable[bytes]
) -> tuple[Trace, list[Finding]]:
    """Build each batch of one trace again from the plan that it read, and compare the hashes.

    Several `copies` of that plan may each have other steps baked. The `Trace` that is returned has only the
    steps that it shares with `plan`, the latest plan.
    """
    loaders = {
        each.manifest.loadable_steps: _loader_for(attempt, each, keywords) for each, keywords in copies
    }
    used, _ = copies[-1]
    loader = loaders[used.manifest.loadable_steps]
    layout = used.manifest.layout
    schedule = Schedule(used.manifest, 0, attempt.data_parallel_size, attempt.micro_batch_size, pads=True)
    batch_matched = np.zeros(len(loader), bool)
    # One more entry than steps: the last stands for any step beyond the plan's end.
    step_matched, step_mismatched, step_repeated = np.zeros((3, loader.num_steps + 1), bool)
    first_time = last_time = 0
    jumps = []
    findings: list[Finding] = []
    for number, line in enumerate(lines, 2):
        if match := _JUMP.fullmatch(line):
            jumps.append((int(match[1]), int(match[2])))
        elif match := _BATCH.fullmatch(line):
            step, micro_step = int(match[1]), int(match[2])
            last_time = int(match[4])
            first_time = first_time or last_time
            exists = step < loader.num_steps and micro_step < loader.micro_steps(step)
            built = _holder_of(step, loaders).batch(step, micro_step) if exists else None
            if built is not None and content_hash(built, layout) == match[3].decode():
                batch = schedule.number(step, micro_step)
                step_repeated[step] |= batch_matched[batch]
                batch_matched[batch] = step_matched[step] = True
            else:
                step_mismatched[min(step, loader.num_steps)] = True
        elif line.endswith(b"\n") and len(findings) < _MOST_BAD_LINES:
            findings.append(Finding("mismatch", f"{path}, line {number}: this is not a batch's line."))

    if step_mismatched.any():
        lead = f"{path}: rank {attempt.rank} got other data than the plan's at steps "
        hint = "."
        if attempt.deal != used.manifest.row_order_digest:
            hint = (
                f". It read another plan, with fingerprint {attempt.fingerprint}: name that with --earlier."
            )
        findings.append(Finding.about("mismatch", step_mismatched, lead, hint))
    if step_repeated.any():
        findings.append(
            Finding.about(
                "repeat", step_repeated, f"With no restart, rank {attempt.rank} got steps ", " twice."
            )
        )
    shared = shared_steps(used, plan)
    superseded = step_matched.copy()
    superseded[:shared] = False
    if superseded.any():
        fate = f" of {used.path} are not this plan's, so the run must have gone back before them."
        findings.append(Finding.about("superseded", superseded, "Steps ", fate, is_fault=False))
    batches = runs_of(batch_matched[: schedule.number(shared)])
    steps = runs_of(step_matched[:shared])
    return Trace(attempt, used, schedule, batches, steps, tuple(jumps), first_time, last_time), findings


def _holder_of(step: int, loaders: dict[range, Loader]) -> Loader:
    """The last of the loaders that has a step's tokens. Each is given under the steps that it has."""
    for steps, loader in reversed(loaders.items()):
        if step in steps:
            return loader
    raise PlanfeedError(f"step {step:,} is not baked. Name a plan that has its tokens with --earlier.")


def _loader_for(attempt: Attempt, plan: Plan, keywords: dict[str, Any]) -> Loader:
    """A loader with the arguments that the traced one had."""
    options = msgspec.structs.asdict(attempt)
    for name in ("format_version", "fingerprint", "deal", "rank", "ranks"):  # These are not arguments.
        del options[name]
    # The traced plan may have had more columns, in stages that this plan has replaced.
    offered = offered_outputs(plan.manifest)
    options["outputs"] = [name for name in attempt.outputs if name in offered] or attempt.outputs
    return loader_of(plan, uneven="pad", **keywords, **options)
