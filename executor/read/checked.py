"""A reader of local files that hands over only tokens whose pages match their hashes."""

from collections.abc import Iterator

from planfeed.executor.read.file_ranges import read_ranges
from planfeed.executor.read.gathering import GatheringReader, slice_sizes
from planfeed.executor.read.mapped import Kernel
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.payloads import PayloadFile, Payloads
from planfeed.formats.shards.pages import FIRST_HASH, HASH_BYTES, PAGE_BYTES, page_hashes

_SLICES_AT_ONCE = 1024  # Even the shortest takes a page of memory until it is checked.


class CheckingReader(GatheringReader):
    """Batches are built from the copies that were checked, so a file may change at any time."""

    def __init__(self, plan: Plan, *, mapped: bool, cap: int | None) -> None:
        super().__init__(plan, mapped=mapped, cap=cap)  # It opens shards only to read ahead.
        self._payloads = Payloads(plan)

    def run(self, kernel: Kernel, slot: ScheduledBatch, *arguments: object) -> int:
        excerpt = self.excerpt(slot)
        shards, table = excerpt.samples[:, SHARD], excerpt.shards
        starts = table["first_byte"][shards] + excerpt.positions * table["width"][shards]
        sizes = slice_sizes(excerpt)
        files = {shard: self._payloads.file(shard) for shard in set(shards.tolist())}
        pieces: list[bytes] = []
        for first in range(0, len(shards), _SLICES_AT_ONCE):
            some = slice(first, first + _SLICES_AT_ONCE)
            own = [files[shard] for shard in shards[some].tolist()]
            pieces.extend(_read_checked(own, starts[some], starts[some] + sizes[some]))
        return self._run_on(b"".join(pieces), excerpt, kernel, slot, *arguments)


def refuse_unhashed(plan: Plan) -> None:
    """For `check_tokens=True`. The rows of a baked plan have hashes of their own."""
    if plan.manifest.baked or not plan.manifest.unhashed_files:
        return
    first = next(line for line in map(plan.shard, range(plan.manifest.shards)) if not line.hashed)
    raise PlanfeedError(
        f"check_tokens=True cannot check {first.file}, of source {first.source}: it was planned with "
        f"`identity: index`, and has no hashes (the plan has {plan.manifest.unhashed_files:,} such). Leave "
        "out check_tokens=, or plan with `identity: content`, which gives another fingerprint."
    )


def _read_checked(files: list[PayloadFile], starts: Array, ends: Array) -> Iterator[bytes]:
    """What `file.read(start, end)` gives for each, with all reads made in two kernel calls."""
    first_pages = starts // PAGE_BYTES
    counts = (ends - 1) // PAGE_BYTES + 1 - first_pages
    paths = [str(file.path) for file in files]
    hash_paths = [str(file.pages.path) if file.pages else "" for file in files]
    found = read_ranges(paths, first_pages * PAGE_BYTES, counts * PAGE_BYTES)
    planned = read_ranges(hash_paths, FIRST_HASH + first_pages * HASH_BYTES, counts * HASH_BYTES)
    for file, start, end, pages, hashes in zip(
        files, starts.tolist(), ends.tolist(), found, planned, strict=True
    ):
        if pages and hashes and (page_hashes(pages) ^ file.key).tobytes() == bytes(hashes):
            piece = bytes(pages[start % PAGE_BYTES :][: end - start])
            if len(piece) == end - start:
                yield piece
                continue
        yield bytes(file.read(start, end))  # It says what is wrong.
