"""Where a bake gets its tokens: local payloads, or local copies of what it needs of those at URLs.

A shuffle asks for a few kilobytes at a time, from anywhere. So all that is needed is first read once in
long runs, and checked. Only then is it copied out, from maps.
"""

import itertools
import mmap
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
import xxhash

from planfeed.executor.read import libc
from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.intrinsics import array_at, int64
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.payloads import Payloads
from planfeed.formats.shards.pages import PAGE_BYTES, spot_pages
from planfeed.formats.storage.locations import read_range
from planfeed.formats.storage.remote import Remote
from planfeed.planner.config.inputs import Limits
from planfeed.planner.config.limits import memory_limit
from planfeed.planner.ingest.file_access import Stamp, stamp_of
from planfeed.tools.baking.parts import Part
from planfeed.tools.progress import Progress, in_parallel_with_progress
from planfeed.tools.text import size

_BLOCK_BYTES = 16 * PAGE_BYTES  # A block is needed or not as a whole.
_WIDEST_GAP = 16  # blocks that are quicker to read than to ask around
_LONGEST_RUN = 256  # blocks
_DOWNLOADS_AT_ONCE = 16  # at least
_PIECE_BYTES = 1 << 20  # It stays in the processor's cache from the copy to the hash and the write.
_MOST_MAPS = 49_152  # three quarters of what Linux allows a process by default


class Source:
    def __init__(self, plan: Plan, scratch: Path) -> None:
        self._plan, self._scratch = plan, scratch
        self._owner = _owners(plan)
        blocks = -(-plan.shards["size"] // _BLOCK_BYTES)
        self._first_block = np.append(0, np.cumsum(blocks))
        self._is_needed = np.zeros(self._first_block[-1], bool)
        self._paths: dict[int, Path] = {}
        self._stamps: dict[Path, Stamp] = {}  # of the local payloads, from before they were checked
        self._addresses = np.zeros(plan.manifest.shards, np.int64)
        self._is_cold = False  # whether the page cache may lack what is needed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not KeyboardInterrupt:  # Then threads may still be copying.
            for shard in np.flatnonzero(self._addresses).tolist():
                libc.unmap(int(self._addresses[shard]), int(self._plan.shards[shard]["size"]))

    def need(self, part: Part) -> None:
        shards, starts = self._extents(part)
        first, last = starts // _BLOCK_BYTES, (starts + np.diff(part.slice_edges) - 1) // _BLOCK_BYTES
        self._is_needed[ranges_of(self._first_block[shards] + first, last - first + 1)] = True

    def prepare(self, workers: int, show: Progress) -> None:
        """Check all that is needed, and bring it to a local disk."""
        runs = {shard: own for shard in range(len(self._owner)) if (own := self._runs(shard))}
        files = dict(zip(runs, in_parallel(Payloads(self._plan).file, list(runs)), strict=True))
        sizes = {shard: sum(end - start for start, end in own) for shard, own in runs.items()}
        remote = {shard for shard, file in files.items() if isinstance(file.path, Remote)}
        for shard, file in files.items():
            self._paths[shard] = file.path if isinstance(file.path, Path) else self._scratch / f"{shard}.bin"
        self._stamps = {self._paths[shard]: stamp_of(self._paths[shard]) for shard in files.keys() - remote}
        earlier = self._make_room({shard: sizes[shard] for shard in remote})

        def bring(shard: int, start: int, end: int) -> None:
            file, path = files[shard], self._paths[shard]
            if shard in earlier and not len(file.wrong_pages(start, read_range(path, start, end))):
                return
            data = file.read(start, end)
            if shard in remote:
                with explaining("write", path), path.open("r+b") as copy:
                    copy.seek(start)
                    copy.write(data)

        work = [(n, *run) for n, own in runs.items() if n in remote or files[n].pages for run in own]
        phase, width = ("download", max(workers, _DOWNLOADS_AT_ONCE)) if remote else ("check", workers)
        in_parallel_with_progress(lambda run: bring(*run), work, width, phase, show)
        was_read = all(shard in remote or file.pages for shard, file in files.items())
        self._is_cold = not was_read or sum(sizes.values()) > memory_limit(Limits())
        for shard in sorted(sizes, key=sizes.__getitem__)[-_MOST_MAPS:]:
            with explaining("read", self._paths[shard]), self._paths[shard].open("rb") as opened:
                self._addresses[shard] = libc.map_descriptor(opened.fileno(), files[shard].size)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """Tokens are copied long after they were checked, and from the files themselves."""
        for path, stamp in self._stamps.items():
            if stamp_of(path) != stamp:
                raise PlanfeedError(
                    f"{path} changed while it was baked. Put back the file that was planned, and bake again."
                )

    def pieces(self, part: Part) -> Iterator[tuple[Array, Array]]:
        """A part's bytes, some rows at a time, with those rows' edges. Each overwrites the one before."""
        (shards, starts), edges, rows = self._extents(part), part.slice_edges, part.row_edges
        maps = self._addresses[shards]
        addresses, unmapped = np.where(maps, maps + starts, 0), np.flatnonzero(maps == 0)
        cuts = np.flatnonzero(np.diff(rows[:-1] // _PIECE_BYTES, prepend=-1, append=-1))
        buffer = np.empty(np.diff(rows[cuts]).max(), np.uint8)
        for first, last in itertools.pairwise(cuts.tolist()):
            low, high = np.searchsorted(edges, [rows[first], rows[last]])
            piece = buffer[: rows[last] - rows[first]]
            _gather(addresses[low:high], edges[low : high + 1], piece, mmap.PAGESIZE * self._is_cold)
            for i in unmapped[slice(*np.searchsorted(unmapped, [low, high]))]:
                data = read_range(self._paths[shards[i]], starts[i], starts[i] + edges[i + 1] - edges[i])
                piece[edges[i] - edges[low] : edges[i + 1] - edges[low]] = np.frombuffer(data, np.uint8)
            yield piece, rows[first : last + 1] - rows[first]

    def _extents(self, part: Part) -> tuple[Array, Array]:
        """The payload of each of a part's slices, and its first byte there."""
        plan = self._plan
        samples, positions, table = plan.samples[part.slices], plan.positions[part.slices], plan.shards
        shards = samples[:, SHARD].astype(np.int64)
        room = table["tokens"][shards] - (samples[:, END] - samples[:, START])
        if len(outside := np.flatnonzero((positions < 0) | (positions > room))):
            plan.refuse(f"slice {part.slices.start + outside[0]:,} lies outside its shard", "positions.npy")
        return self._owner[shards], table["first_byte"][shards] + positions * table["width"][shards]

    def _runs(self, shard: int) -> list[tuple[int, int]]:
        """The ranges of a payload's bytes to read."""
        blocks = np.flatnonzero(self._is_needed[self._first_block[shard] : self._first_block[shard + 1]])
        breaks = np.flatnonzero((np.diff(blocks) > _WIDEST_GAP) | (np.diff(blocks // _LONGEST_RUN) > 0))
        end = int(self._plan.shards[shard]["size"])
        return [
            (int(run[0]) * _BLOCK_BYTES, min(int(run[-1] + 1) * _BLOCK_BYTES, end))
            for run in np.split(blocks, breaks + 1)
            if len(run)
        ]

    def _make_room(self, sizes: dict[int, int]) -> set[int]:
        """Make a sparse file for each payload. Returns those of which an earlier attempt left one."""
        with explaining("write to", self._scratch):
            earlier = {shard for shard in sizes if self._paths[shard].exists()}
            held = sum(min(sizes[shard], self._paths[shard].stat().st_blocks * 512) for shard in earlier)
            if (needed := sum(sizes.values())) > (room := held + shutil.disk_usage(self._scratch).free):
                raise PlanfeedError(
                    f"Baking from URLs needs {size(needed)} of local disk, and {self._scratch.parent} has "
                    f"{size(room)}. Name a larger folder with --scratch. Under a window shuffle, each "
                    "--share needs only its own."
                )
            for shard in sizes:
                with self._paths[shard].open("ab") as file:
                    file.truncate(int(self._plan.shards[shard]["size"]))
        return earlier


def glimpse_of(plan: Plan) -> str | None:
    """A digest of a few pages of each file under `identity: index`, if there are any.

    Plans of different such files may have one fingerprint. This tells their bakes apart.
    """
    if plan.manifest.baked:
        return plan.manifest.baked.glimpse
    lines = plan.lines()

    def look(shard: int) -> list[str] | None:
        if not plan.payload(lines[shard]).is_file():  # It is an error only if a row needs it.
            return None
        path, end = plan.checked_payload(shard), int(plan.shards[shard]["size"])
        starts = [page * PAGE_BYTES for page in sorted(spot_pages(end))]
        return [xxhash.xxh3_64_hexdigest(read_range(path, at, min(at + PAGE_BYTES, end))) for at in starts]

    unhashed = [shard for shard, line in enumerate(lines) if not line.hashed]
    return digest_of(in_parallel(look, unhashed)) if unhashed else None


def _owners(plan: Plan) -> Array:
    """For each shard, the first that has the same bytes. A key names them only if they were hashed."""
    firsts: dict[tuple[str, str | None], int] = {}
    names = [(line.key, None if line.hashed else line.payload) for line in plan.lines()]
    return np.array([firsts.setdefault(name, shard) for shard, name in enumerate(names)])


@lean_kernel
def _gather(addresses: Array, edges: Array, out: Array, page: int) -> None:
    """Copy the slices that have an address. With a `page` size, the disk is first asked for them all."""
    for i in range(len(addresses) if page else 0):
        if addresses[i]:
            libc.will_need_memory(addresses[i], edges[i + 1] - edges[i], page)
    for i in range(len(addresses)):
        count = edges[i + 1] - edges[i] if addresses[i] else 0
        source = array_at(addresses[i], count, np.uint8)
        target = array_at(int64(out.ctypes.data) + edges[i] - edges[0], count, np.uint8)
        for at in range(count):
            target[at] = source[at]
