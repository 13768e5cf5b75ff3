"""The steps of a bake. Nothing in the output is replaced before the plan and its data are checked."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from planfeed.executor.view import PlanView
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.machine import usable_cores
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.arrays import array_bytes
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.key_collisions import KeyCollisionGuard
from planfeed.formats.storage.atomic import drafting
from planfeed.formats.storage.locations import is_inside, local_folder, location
from planfeed.tools.baking import plan_files, resume
from planfeed.tools.baking.output import Output, output_at
from planfeed.tools.baking.parts import Parts, row_hashes
from planfeed.tools.baking.source import Source
from planfeed.tools.progress import Progress, in_parallel_with_progress, no_progress

_MOST_DEFAULT_WORKERS = 8


class Share(NamedTuple):
    """One machine's run of consecutive parts: share `number` of `total`, counted from 0."""

    number: int
    total: int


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
    workers: int | None = None,
    scratch: str | None = None,
    share: Share | None = None,
    force: bool = False,
    progress: Progress = no_progress,
) -> BakeResult:
    """Bake a plan into the folder or URL `output`, keeping what an earlier attempt finished there.

    With a `share`, only that share's parts are written, and a later call without one finishes the plan.
    """
    target = location(output, Path.cwd(), plan.storage).resolve()
    holds_an_input = any(is_inside(folder, target) for folder in (plan.path, *plan.store_folders))
    if holds_an_input or is_inside(target, plan.path):
        raise PlanfeedError(f"{output} overlaps the plan to bake, or its store. Choose another place.")
    workers = workers or min(_MOST_DEFAULT_WORKERS, usable_cores())
    with (
        _scratch_folder(scratch, digest_of(plan.manifest.files, share)) as scratch_folder,
        output_at(target, scratch_folder, force=force) as out,
    ):
        parts = Parts.of(plan)
        _check_rows(plan, progress)
        sample = resume.sample_digest(plan)
        if out.is_finished and not force:
            resume.check_finished(out.path, plan, sample, workers, progress)
            out.remove_unfinished()
            sizes = []
        else:
            marker = resume.marker_of(parts, sample)
            sizes = _Writer(parts, out, marker, share, force, workers, progress).write(scratch_folder)
            if not share:
                plan_files.finish(parts, out, sample)
    return BakeResult(len(parts), len(sizes), sum(sizes), out.is_finished, list(_notes(plan)))


@contextmanager
def _scratch_folder(parent: str | None, name: str) -> Iterator[Path]:
    """A folder for downloads. Under a `parent` that the user named, it outlives a failure, to be reused."""
    if parent is None:
        with explaining("write to", tempfile.gettempdir()), drafting(Path(tempfile.gettempdir())) as folder:
            yield folder
        return
    folder = local_folder(parent, "--scratch") / f"planfeed-bake-{name}"
    with explaining("write to", parent):
        folder.mkdir(parents=True, exist_ok=True)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def _check_rows(plan: Plan, progress: Progress) -> None:
    in_parallel(plan.array, list(plan.files))  # This downloads the arrays of a plan at a URL, once.
    for steps in PlanView(plan):  # The view checks each row that it yields.
        progress("rows", steps.rows.stop, plan.manifest.rows)
    KeyCollisionGuard(plan).check(plan.samples)


@dataclass(frozen=True)
class _Writer:
    """Writes all that the output lacks, other than baked.npy and plan.json."""

    parts: Parts
    output: Output
    marker: bytes
    share: Share | None
    force: bool
    workers: int
    progress: Progress

    def write(self, scratch: Path) -> list[int]:
        """Returns the size of each part that was written."""
        plan = self.parts.plan
        self._refuse_other_bake()
        numbers = self._numbers_of_share()
        self._check_room(numbers)
        if self.output.is_resumable(self.marker):
            numbers = self._unwritten(numbers)

        with Source(self.parts, scratch) as source:
            if not plan.manifest.baked:
                source.prepare(numbers, self.workers, self.progress)
            self.output.list_files()  # Hours may have passed.
            self._refuse_other_bake()
            self.output.begin(self.marker)
            if not self.share:
                plan_files.copy_plan_and_store(plan, self.output, self.progress)
            threads = 2 * self.workers  # While one waits for the disk or the network, another has its core.
            sizes = in_parallel_with_progress(
                lambda number: self._write_part(number, source), numbers, threads, "bake", self.progress
            )
            try:
                source.check_unchanged()
            except PlanfeedError as error:
                self.output.disown()
                raise PlanfeedError(f"{error} That takes --force.") from error
        return sizes

    def _refuse_other_bake(self) -> None:
        if not self.force:
            resume.refuse_other_bake(self.output, self.marker)

    def _numbers_of_share(self) -> list[int]:
        share = self.share or Share(0, 1)
        count = len(self.parts)
        return list(range(share.number * count // share.total, (share.number + 1) * count // share.total))

    def _check_room(self, numbers: list[int]) -> None:
        token_bytes = sum(in_parallel(lambda number: self.parts.part(number).size, numbers, self.workers))
        self.output.check_room(token_bytes + (0 if self.share else array_bytes(self.parts.plan.manifest)))

    def _unwritten(self, numbers: list[int]) -> list[int]:
        def is_written(number: int) -> bool:
            return resume.is_written(self.output, self.parts.part(number))

        are_written = in_parallel_with_progress(is_written, numbers, self.workers, "resume", self.progress)
        return [number for number, written in zip(numbers, are_written, strict=True) if not written]

    def _write_part(self, number: int, source: Source) -> int:
        plan = self.parts.plan
        part = self.parts.part(number)
        with self.output.writing(part.name) as file:
            if plan.manifest.baked:  # Baking a baked plan copies it.
                lines = plan.array("baked")[part.rows]
                file.write(part.read(plan.path, lines).data)
            else:
                hashes = []
                for data, row_edges in source.read(number):
                    hashes.append(row_hashes(data, row_edges))
                    file.write(data.data)
                lines = part.lines(np.concatenate(hashes))
        resume.save_lines(self.output, part, lines)
        return part.size


def _notes(plan: Plan) -> Iterator[str]:
    unhashed = sum(not line.hashed for line in plan.lines())
    if unhashed and not plan.manifest.baked:
        yield f"Under `identity: index`, the tokens of {unhashed:,} of the files could not be checked."
    needs_tokenizer = plan.manifest.settings["tokenizer_digest"] not in (None, "bytes")
    if needs_tokenizer and not plan_files.has_saved_tokenizer(plan):
        yield "The store lacks the tokenizer, so `show` and `locate` will need --tokenizer."
