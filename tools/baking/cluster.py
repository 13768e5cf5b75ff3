"""A bake whose shares are tasks on an executor. Each task does what `--share` does.

A task is safe to repeat, since a part appears whole or not at all, and a finished one is kept.
"""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import chain

from planfeed.formats.common.tasks import Task, run_tasks, this_worker
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.locations import Location, local_folder
from planfeed.tools.baking import resume
from planfeed.tools.baking.output import Output
from planfeed.tools.baking.parts import Parts
from planfeed.tools.baking.writer import Share, Writer, check_rows, default_workers, scratch_folder
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.progress import no_progress

_SHARE_THEM = "Put the plan, its tokens and the output in a bucket, or at the same paths on all machines."


@dataclass(frozen=True)
class Cluster:
    executor: Executor
    shares: int
    plan: NamedPlan  # as the workers are to open it


@dataclass(frozen=True)
class _TaskContext:
    """What the tasks of one bake share."""

    plan: NamedPlan
    steps: range
    rows_per_part: int
    output: Location
    marker: bytes
    workers: int | None
    scratch: str | None


def write_on(cluster: Cluster, writer: Writer, workers: int | None, scratch: str | None) -> list[int]:
    """Do what `writer.write` does, on a cluster. `workers` and `scratch` are those of each task."""
    parts, output = writer.parts, writer.output
    if output.is_finished:
        raise PlanfeedError(
            f"{output.path} holds a plan that would be removed before the workers have checked any tokens. "
            "With --scheduler, bake to another place, or delete that plan first."
        )
    scratch = None if scratch is None else str(local_folder(scratch, "--scratch"))
    writer.check_output(parts.numbers)
    writer.begin()
    context = _TaskContext(
        cluster.plan, parts.steps, parts.rows_per_part, output.path, writer.marker, workers, scratch
    )
    total = min(cluster.shares, len(parts.numbers))
    tasks = []
    for number in range(total):
        share = Share(number, total)
        call = partial(_write_share, context, share)
        tasks.append(Task(f"share {number}/{total}", len(share.of(parts.numbers)), call))
    writer.progress("bake", 0, len(parts.numbers))
    sizes = run_tasks(cluster.executor, tasks, partial(writer.progress, "bake"), kept="parts")
    output.list_files()
    return list(chain(*sizes))


def _write_share(context: _TaskContext, share: Share) -> list[int]:
    try:
        plan = context.plan.open()
    except PlanfeedError as error:
        raise PlanfeedError(f"{this_worker()} cannot open the plan. {_SHARE_THEM} {error}") from error
    parts = Parts(plan, context.rows_per_part, context.steps)
    if resume.marker_of(parts, resume.sample_digest(plan)) != context.marker:
        raise PlanfeedError(
            f"{this_worker()} sees another plan or other tokens at {plan.path}. {_SHARE_THEM}"
        )
    with scratch_folder(context.scratch, parts, share) as scratch:
        output = Output(context.output, scratch)
        if not output.is_resumable(context.marker):
            raise PlanfeedError(f"{this_worker()} does not see this bake in {output.path}. {_SHARE_THEM}")
        check_rows(parts, share, no_progress)
        workers = context.workers or default_workers()
        writer = Writer(parts, output, context.marker, share, False, workers, no_progress)
        return writer.write(scratch)
