"""Where a bake gets its tokens: local payloads, or local copies of the payloads that lie at URLs.

A shuffle asks for a few kilobytes at a time, from anywhere. So the bytes that are needed are first read
once, in long runs, and checked. Only then are the slices copied out, through memory maps.
"""

import itertools
import mmap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from planfeed.executor.read import libc
from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.common.intrinsics import array_at, int64
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.common.machine import free_bytes
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.payloads import Payloads
from planfeed.formats.shards.pages import PAGE_BYTES
from planfeed.formats.storage.locations import read_range
from planfeed.planner.config.inputs import Limits
from planfeed.planner.config.limits import memory_limit
from planfeed.planner.ingest.file_access import Stamp, stamp_of
from planfeed.tools.baking.parts import Chunk, Parts
from planfeed.tools.progress import Progress, in_parallel_with_progress
from planfeed.tools.text import size

_BLOCK_BYTES = 16 * PAGE_BYTES  # A block is read whole if any of it is needed.
_WIDEST_GAP = 16  # blocks. Reading through a gap this wide is quicker than making another request.
_LONGEST_RUN = 256  # blocks
_LEAST_DOWNLOADS_AT_ONCE = 16
_BUFFER_BYTES = 1 << 20  # This much stays in the processor's cache from the copy to the hash and the write.
_MOST_MAPS = 49_152  # three quarters of what Linux allows a process by default
_STAT_BLOCK_BYTES = 512  # the unit of `st_blocks`


class _Run(NamedTuple):
    """A range of bytes in a shard's payload, which is read in one request."""

    shard: int
    start: int
    end: int


class Source:
    """The tokens of a plan's parts. Call `prepare` once, and then `read` from any number of threads."""

    def __init__(self, parts: Parts, scratch: Path) -> None:
        self._parts = parts
        self._plan = plan = parts.plan
        self._scratch = scratch
        self._original = _originals(plan)
        self._paths: dict[int, Path] = {}  # each needed shard's payload, or its local copy
        self._stamps: dict[Path, Stamp] = {}  # of the local payloads, from before they were checked
        self._addresses = np.zeros(plan.manifest.shards, np.int64)  # of each payload's map, or 0
        self._is_cold = False  # whether the page cache may lack what is needed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not KeyboardInterrupt:  # After Ctrl-C, threads may still be copying from the maps.
            for shard in np.flatnonzero(self._addresses).tolist():
                libc.unmap(int(self._addresses[shard]), int(self._plan.shards[shard]["size"]))

    def prepare(self, numbers: list[int], workers: int, progress: Progress) -> None:
        """Check the bytes that these parts need, download those that lie at URLs, and map them all."""
        runs = self._needed_runs(numbers, workers)
        needed_bytes = Counter[int]()
        for run in runs:
            needed_bytes[run.shard] += run.end - run.start
        shards = list(needed_bytes)
        files = dict(zip(shards, in_parallel(Payloads(self._plan).file, shards), strict=True))
        remote = set()
        for shard, file in files.items():
            if isinstance(file.path, Path):
                self._paths[shard] = file.path
                self._stamps[file.path] = stamp_of(file.path)
            else:
                self._paths[shard] = self._scratch / f"{shard}.bin"
                remote.add(shard)
        begun = self._make_local_copies({shard: needed_bytes[shard] for shard in remote})

        def fetch(run: _Run) -> None:
            file = files[run.shard]
            path = self._paths[run.shard]
            if run.shard in begun and not len(
                file.wrong_pages(run.start, read_range(path, run.start, run.end))
            ):
                return
            data = file.read(run.start, run.end)  # This checks the pages' hashes.
            if run.shard in remote:
                with explaining("write", path), path.open("r+b") as copy:
                    copy.seek(run.start)
                    copy.write(data)

        # A local payload without page hashes cannot be checked, so it is not read yet.
        to_fetch = [run for run in runs if run.shard in remote or files[run.shard].pages]
        threads = max(workers, _LEAST_DOWNLOADS_AT_ONCE) if remote else workers
        in_parallel_with_progress(fetch, to_fetch, threads, "download" if remote else "check", progress)
        self._is_cold = len(to_fetch) < len(runs) or needed_bytes.total() > memory_limit(Limits())
        for shard, _ in needed_bytes.most_common(_MOST_MAPS):
            with explaining("read", self._paths[shard]), self._paths[shard].open("rb") as opened:
                self._addresses[shard] = libc.map_descriptor(opened.fileno(), files[shard].size)
        self.check_unchanged()

    @property
    def local_files(self) -> int:
        return len(self._stamps)

    def check_unchanged(self) -> None:
        """Refuse a local payload that has changed: its tokens are copied long after they were checked."""
        for path, stamp in self._stamps.items():
            if stamp_of(path) != stamp:
                raise PlanfeedError(
                    f"{path} changed while it was baked. Put back the file that was planned, and bake again."
                )

    def read(self, number: int) -> Iterator[tuple[Array, Array]]:
        """Yield a part's bytes some rows at a time, with those rows' edges. The buffer is reused."""
        for chunk in self._parts.chunks(number):
            yield from self._read_chunk(chunk)

    def _read_chunk(self, chunk: Chunk) -> Iterator[tuple[Array, Array]]:
        shards, starts = self._locate(chunk)
        maps = self._addresses[shards]
        addresses = np.where(maps, maps + starts, 0)
        # Rows that start within the same _BUFFER_BYTES of the chunk are copied together.
        cuts = np.flatnonzero(np.diff(chunk.row_edges[:-1] // _BUFFER_BYTES, prepend=-1, append=-1))
        buffer = np.empty(np.diff(chunk.row_edges[cuts]).max(), np.uint8)
        for first_row, end_row in itertools.pairwise(cuts.tolist()):
            row_edges = chunk.row_edges[first_row : end_row + 1]
            first, end = np.searchsorted(chunk.slice_edges, [row_edges[0], row_edges[-1]])
            edges = chunk.slice_edges[first : end + 1] - row_edges[0]
            data = buffer[: edges[-1]]
            _gather(addresses[first:end], edges, data, mmap.PAGESIZE if self._is_cold else 0)
            for i in np.flatnonzero(addresses[first:end] == 0):  # the slices of payloads past _MOST_MAPS
                start = starts[first + i]
                tokens = read_range(self._paths[shards[first + i]], start, start + edges[i + 1] - edges[i])
                data[edges[i] : edges[i + 1]] = np.frombuffer(tokens, np.uint8)
            yield data, row_edges - row_edges[0]

    def _locate(self, chunk: Chunk) -> tuple[Array, Array]:
        """For each slice, the shard whose payload is read, and the slice's first byte in that payload."""
        plan = self._plan
        samples = plan.samples[chunk.slices]
        positions = plan.positions[chunk.slices]
        shards = samples[:, SHARD].astype(np.int64)
        last_positions = plan.shards["tokens"][shards] - (samples[:, END] - samples[:, START])
        outside = np.flatnonzero((positions < 0) | (positions > last_positions))
        if len(outside):
            plan.refuse(f"slice {chunk.slices.start + outside[0]:,} lies outside its shard", "positions.npy")
        starts = plan.shards["first_byte"][shards] + positions * plan.shards["width"][shards]
        return self._original[shards], starts

    def _needed_runs(self, numbers: list[int], workers: int) -> list[_Run]:
        """The runs that cover every slice of these parts."""
        sizes = self._plan.shards["size"]
        first_blocks = np.append(0, np.cumsum(-(-sizes // _BLOCK_BYTES)))  # of each shard, in `is_needed`
        is_needed = np.zeros(first_blocks[-1], bool)

        def mark_blocks(number: int) -> None:
            for chunk in self._parts.chunks(number):
                shards, starts = self._locate(chunk)
                first = starts // _BLOCK_BYTES
                last = (starts + np.diff(chunk.slice_edges) - 1) // _BLOCK_BYTES
                is_needed[ranges_of(first_blocks[shards] + first, last - first + 1)] = True

        in_parallel(mark_blocks, numbers, workers)
        runs = []
        for shard, payload_bytes in enumerate(sizes.tolist()):
            blocks = np.flatnonzero(is_needed[first_blocks[shard] : first_blocks[shard + 1]])
            runs += _runs_over(blocks, shard, payload_bytes)
        return runs

    def _make_local_copies(self, needed_bytes: dict[int, int]) -> set[int]:
        """Make a sparse file for each of these shards. Returns the shards that an earlier attempt began."""
        with explaining("write to", self._scratch):
            begun = {shard for shard in needed_bytes if self._paths[shard].exists()}
            room = free_bytes(self._scratch)
            for shard in begun:
                room += min(needed_bytes[shard], self._paths[shard].stat().st_blocks * _STAT_BLOCK_BYTES)
            needed = sum(needed_bytes.values())
            if needed > room:
                raise PlanfeedError(
                    f"Baking from URLs needs {size(needed)} of local disk, and {self._scratch.parent} has "
                    f"{size(room)}. Name a larger folder with --scratch. Under a window shuffle, each "
                    "--share needs only its own."
                )
            for shard in needed_bytes:
                with self._paths[shard].open("ab") as file:
                    file.truncate(int(self._plan.shards[shard]["size"]))
        return begun


def _runs_over(blocks: Array, shard: int, payload_bytes: int) -> list[_Run]:
    """Join the sorted numbers of a payload's blocks into runs."""
    breaks = np.flatnonzero((np.diff(blocks) > _WIDEST_GAP) | (np.diff(blocks // _LONGEST_RUN) > 0))
    return [
        _Run(shard, int(run[0]) * _BLOCK_BYTES, min(int(run[-1] + 1) * _BLOCK_BYTES, payload_bytes))
        for run in np.split(blocks, breaks + 1)
        if len(run)
    ]


def _originals(plan: Plan) -> Array:
    """For each shard, the first shard with the same payload, so that a payload is read only once.

    Equal keys prove equal bytes only for a file that was hashed. Other files are told apart by path.
    """
    firsts: dict[tuple[str, str | None], int] = {}
    identities = [(line.key, None if line.hashed else line.payload) for line in plan.lines()]
    return np.array([firsts.setdefault(identity, shard) for shard, identity in enumerate(identities)])


@lean_kernel
def _gather(addresses: Array, edges: Array, out: Array, page_bytes: int) -> None:
    """Copy slice `i` from `addresses[i]` to `out[edges[i] : edges[i + 1]]`, unless that address is 0.

    If `page_bytes` is not 0, the OS is first told of all the slices, so that the disk reads them together.
    """
    for i in range(len(addresses) if page_bytes else 0):
        if addresses[i]:
            libc.will_need_memory(addresses[i], edges[i + 1] - edges[i], page_bytes)
    for i in range(len(addresses)):
        count = edges[i + 1] - edges[i] if addresses[i] else 0
        source = array_at(addresses[i], count, np.uint8)
        target = array_at(int64(out.ctypes.data) + edges[i], count, np.uint8)
        for at in range(count):
            target[at] = source[at]
