"""The reader for `check_tokens=True`: it hands over only tokens whose pages match their hashes."""

from collections.abc import Iterator

from planfeed.executor.read.file_ranges import read_ranges
from planfeed.executor.read.gathering import run_on_gathered, slice_sizes
from planfeed.executor.read.mapped import MappedReader
from planfeed.executor.read.reader import Kernel, ReadAhead
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.payloads import PayloadFile, Payloads
from planfeed.formats.shards.pages import FIRST_HASH, HASH_BYTES, PAGE_BYTES, page_hashes

_SLICES_AT_ONCE = 1024  # Even the shortest slice takes a page of memory until it is checked.


class CheckedReader:
    """A `Reader` of local files. It builds batches from checked copies, so a file may change at any time."""

    def __init__(self, plan: Plan, mapped: MappedReader) -> None:
        self.rows = mapped.rows
        self._mapped = mapped  # It opens shards only to read ahead.
        self._payloads = Payloads(plan)

    def run(self, kernel: Kernel, scheduled: ScheduledBatch, *arguments: object) -> int:
        block = self.rows.read(scheduled)
        shards = block.samples[:, SHARD]
        starts = block.shards["first_byte"][shards] + block.positions * block.shards["width"][shards]
        ends = starts + slice_sizes(block)
        file_of_shard = {shard: self._payloads.file(shard) for shard in set(shards.tolist())}
        slices: list[bytes] = []
        for first in range(0, len(shards), _SLICES_AT_ONCE):
            chunk = slice(first, first + _SLICES_AT_ONCE)
            files = [file_of_shard[shard] for shard in shards[chunk].tolist()]
            slices.extend(_read_checked(files, starts[chunk], ends[chunk]))
        return run_on_gathered(kernel, scheduled, arguments, self.rows, block, b"".join(slices))

    def read_ahead(self, schedule: Schedule, stride: int) -> ReadAhead:
        return self._mapped.read_ahead(schedule, stride)

    def close(self) -> None:
        self._mapped.close()


def refuse_unhashed(plan: Plan) -> None:
    """Refuse a plan with files that have no page hashes. A baked plan's rows always have hashes."""
    if plan.manifest.baked or not plan.manifest.unhashed_files:
        return
    first = next(line for line in map(plan.shard, range(plan.manifest.shards)) if not line.hashed)
    raise PlanfeedError(
        f"check_tokens=True cannot check {first.file}, of source {first.source}: it was planned with "
        f"`identity: index`, and has no hashes (the plan has {plan.manifest.unhashed_files:,} such). Leave "
        "out check_tokens=, or plan with `identity: content`, which gives another fingerprint."
    )


def _read_checked(files: list[PayloadFile], starts: Array, ends: Array) -> Iterator[bytes]:
    """Read and check one byte range of each file, as `file.read` would, but in just two kernel calls."""
    first_pages = starts // PAGE_BYTES
    page_counts = (ends - 1) // PAGE_BYTES + 1 - first_pages
    paths = [str(file.path) for file in files]
    hash_paths = [str(file.pages.path) if file.pages else "" for file in files]
    found = read_ranges(paths, first_pages * PAGE_BYTES, page_counts * PAGE_BYTES)
    planned = read_ranges(hash_paths, FIRST_HASH + first_pages * HASH_BYTES, page_counts * HASH_BYTES)
    for file, start, end, pages, hashes in zip(
        files, starts.tolist(), ends.tolist(), found, planned, strict=True
    ):
        if pages and hashes and (page_hashes(pages) ^ file.key).tobytes() == bytes(hashes):
            wanted = bytes(pages[start % PAGE_BYTES :][: end - start])
            if len(wanted) == end - start:
                yield wanted
                continue
        yield bytes(file.read(start, end))  # This raises the error that names the damage.
