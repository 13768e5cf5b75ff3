"""The steps of a bake. No finished plan is replaced before the new plan and its data are checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.manifest import steps_text
from planfeed.formats.storage.locations import is_inside, location
from planfeed.tools.baking import plan_files, resume
from planfeed.tools.baking.cluster import Cluster, write_on
from planfeed.tools.baking.output import output_at
from planfeed.tools.baking.parts import Parts
from planfeed.tools.baking.writer import Share, Writer, check_rows, default_workers, scratch_folder
from planfeed.tools.progress import Progress, no_progress


@dataclass(frozen=True)
class BakeResult:
    parts: int
    parts_written: int  # by this call
    bytes_written: int
    finished: bool
    notes: list[str]


def bake(
    plan: Plan,
    output: str,
    *,
    steps: range | None = None,
    workers: int | None = None,
    scratch: str | None = None,
    share: Share | None = None,
    cluster: Cluster | None = None,
    force: bool = False,
    progress: Progress = no_progress,
) -> BakeResult:
    """Bake a plan into the folder or URL `output`, keeping what an earlier attempt finished there.

    With a `share`, only that share's parts are written, and a later call without one finishes the plan.
    With a `cluster`, its workers write all the shares, and this call finishes the plan.
    """
    target = location(output, Path.cwd(), plan.storage).resolve()
    holds_an_input = any(is_inside(folder, target) for folder in (plan.path, *plan.store_folders))
    if holds_an_input or is_inside(target, plan.path):
        raise PlanfeedError(f"{output} overlaps the plan to bake, or its store. Choose another place.")
    parts = Parts.of(plan, steps)
    cores = workers or default_workers()
    with (
        scratch_folder(None if cluster else scratch, parts, share) as downloads,
        output_at(target, downloads, force=force) as out,
    ):
        check_rows(parts, share, progress)
        sample = resume.sample_digest(plan)
        if out.is_finished and not force:
            resume.check_finished(out.path, parts, sample, cores, progress)
            out.remove_unfinished()
            sizes = []
        else:
            writer = Writer(parts, out, resume.marker_of(parts, sample), share, force, cores, progress)
            sizes = write_on(cluster, writer, workers, scratch) if cluster else writer.write(downloads)
            if not share:
                plan_files.finish(parts, out, sample)
    return BakeResult(len(parts.numbers), len(sizes), sum(sizes), out.is_finished, list(_notes(parts)))


def _notes(parts: Parts) -> Iterator[str]:
    plan = parts.plan
    if parts.is_partial:
        yield f"It has only {steps_text(parts.steps)}, of {plan.manifest.steps:,}. A loader refuses the rest."
    unhashed = sum(not line.hashed for line in plan.lines())
    if unhashed and not plan.manifest.baked:
        yield f"Under `identity: index`, the tokens of {unhashed:,} of the files could not be checked."
    needs_tokenizer = plan.manifest.settings["tokenizer_digest"] not in (None, "bytes")
    if needs_tokenizer and not plan_files.has_saved_tokenizer(plan):
        yield "The store lacks the tokenizer, so `show` and `locate` will need --tokenizer."
