"""Writing the parts that an output lacks: all of them, or one machine's share."""

import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from planfeed.executor.view import PlanView
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.machine import usable_cores
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import explaining
from planfeed.formats.plan.arrays import array_bytes
from planfeed.formats.plan.directory import TOKENS_HASH, Plan
from planfeed.formats.plan.key_collisions import KeyCollisionGuard
from planfeed.formats.plan.manifest import steps_text
from planfeed.formats.storage.atomic import drafting
from planfeed.formats.storage.locations import local_folder
from planfeed.tools.baking import plan_files, resume
from planfeed.tools.baking.output import Output
from planfeed.tools.baking.parts import Part, Parts, baked_lines, row_hashes
from planfeed.tools.baking.source import Source
from planfeed.tools.progress import Progress, in_parallel_with_progress

_MOST_DEFAULT_WORKERS = 8
# Saving receipts takes a `stat` of every data file. With more files than this, several parts share one check.
_STATS_PER_PART = 100


class Share(NamedTuple):
    """One machine's run of consecutive parts: share `number` of `total`, counted from 0."""

    number: int
    total: int

    def of(self, numbers: range) -> range:
        count = len(numbers)
        return numbers[self.number * count // self.total : (self.number + 1) * count // self.total]


def default_workers() -> int:
    return min(_MOST_DEFAULT_WORKERS, usable_cores())


@contextmanager
def scratch_folder(parent: str | None, parts: Parts, share: Share | None) -> Iterator[Path]:
    """A folder for downloads. Under a `parent` that the user named, it outlives a failure, to be reused."""
    if parent is None:
        with explaining("write to", tempfile.gettempdir()), drafting(Path(tempfile.gettempdir())) as folder:
            yield folder
        return
    name = digest_of(parts.plan.manifest.files, share, steps_text(parts.steps))
    folder = local_folder(parent, "--scratch") / f"planfeed-bake-{name}"
    with explaining("write to", parent):
        folder.mkdir(parents=True, exist_ok=True)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def check_rows(parts: Parts, share: Share | None, progress: Progress) -> None:
    """Check the rows that these parts hold, or a share of them. All that follows trusts those rows."""
    plan = parts.plan
    in_parallel(plan.array, list(plan.files))  # This downloads the arrays of a plan at a URL, once.
    steps = parts.steps_of(share.of(parts.numbers)) if share else parts.steps
    rows = plan.manifest.rows_of(steps)
    for block in PlanView(plan).blocks(steps):  # The view checks each row that it yields.
        progress("rows", block.rows.stop - rows.start, len(rows))
    KeyCollisionGuard(plan).check(plan.samples)


class _Receipts:
    """Saves a part's lines, which mark it as written, once no data file has changed since it was checked.

    So a later attempt never keeps a part that may hold other tokens, however this one ends.
    """

    def __init__(self, output: Output, source: Source) -> None:
        self._output = output
        self._source = source
        self._waiting: list[tuple[Part, Array]] = []
        self._lock = threading.Lock()

    def add(self, part: Part, lines: Array) -> None:
        with self._lock:
            self._waiting.append((part, lines))
            is_due = len(self._waiting) * _STATS_PER_PART >= self._source.local_files
        if is_due:
            self.save()

    def save(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, []
        self._source.check_unchanged()
        for part, lines in waiting:
            resume.save_lines(self._output, part, lines)


@dataclass(frozen=True)
class Writer:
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
        numbers = list(self.share.of(self.parts.numbers) if self.share else self.parts.numbers)
        self.check_output(numbers)
        if self.output.is_resumable(self.marker):
            numbers = self._unwritten(numbers)

        with Source(self.parts, scratch) as source:
            if not self.parts.plan.manifest.baked:
                source.prepare(numbers, self.workers, self.progress)
            self.begin()
            threads = 2 * self.workers  # While one waits for the disk or the network, another has its core.
            receipts = _Receipts(self.output, source)
            write_part = partial(self._write_part, source, receipts)
            sizes = in_parallel_with_progress(write_part, numbers, threads, "bake", self.progress)
            receipts.save()
        return sizes

    def check_output(self, numbers: Sequence[int]) -> None:
        """Refuse an output that is another bake's, or that has no room for these parts."""
        self._refuse_other_bake()

        def name_and_size(number: int) -> tuple[str, int]:
            part = self.parts.part(number)
            return part.name, part.size

        sizes = dict(in_parallel(name_and_size, numbers, self.workers))
        needed = sum(sizes.values()) + (0 if self.share else array_bytes(self.parts.plan.manifest))
        keeps_other_shares = self.share and self.output.is_resumable(self.marker)
        self.output.check_room(needed, set(sizes) if keeps_other_shares else self.output.names)

    def begin(self) -> None:
        """Make the output this bake's, and write what is in no share."""
        self.output.list_files()  # Hours may have passed.
        self._refuse_other_bake()
        self.output.begin(self.marker)
        if not self.share:
            plan_files.copy_plan_and_store(self.parts.plan, self.output, self.progress)

    def _refuse_other_bake(self) -> None:
        if not self.force:
            resume.refuse_other_bake(self.output, self.marker)

    def _unwritten(self, numbers: list[int]) -> list[int]:
        def is_written(number: int) -> bool:
            return resume.is_written(self.output, self.parts.part(number))

        are_written = in_parallel_with_progress(is_written, numbers, self.workers, "resume", self.progress)
        return [number for number, written in zip(numbers, are_written, strict=True) if not written]

    def _write_part(self, source: Source, receipts: _Receipts, number: int) -> int:
        plan = self.parts.plan
        part = self.parts.part(number)
        with self.output.writing(part.name) as file:
            if plan.manifest.baked:  # Baking a baked plan copies it.
                file.write(_baked_tokens(plan, number, part).data)
                lines = part.lines(baked_lines(plan, part)[:, TOKENS_HASH])
            else:
                hashes = []
                for data, row_edges in source.read(number):
                    hashes.append(row_hashes(data, row_edges))
                    file.write(data.data)
                lines = part.lines(np.concatenate(hashes))
        receipts.add(part, lines)
        return part.size


def _baked_tokens(plan: Plan, number: int, part: Part) -> Array:
    """The checked tokens of `part`, which is all or some of a baked plan's part of that number."""
    whole = Parts.of(plan).part(number)
    start = whole.row_edges[part.rows.start - whole.rows.start]
    return whole.read(plan.path, baked_lines(plan, whole))[start : start + part.size]
