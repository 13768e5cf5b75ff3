"""The plan directory, opened for reading in constant time. docs/formats.md has the layout."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.arrays import ARRAYS, KNOWN_FILES, PlanArray, arrays_of
from planfeed.formats.plan.exclusions import joined_exclusions
from planfeed.formats.plan.manifest import FORMAT_VERSION, FolderPaths, Manifest, steps_text
from planfeed.formats.plan.row_block import NO_CELLS, NO_SOURCES, RowBlock
from planfeed.formats.plan.shard_table import SHARD_LINES, ShardLine, ShardTable, exclusions_in_lines
from planfeed.formats.shards.shard import PAYLOAD, SHARD_FILE, Shard, read_shard
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.checked_json import read_checked_json
from planfeed.formats.storage.client import MissingError, NoBucketError
from planfeed.formats.storage.digests import file_digest, map_checked
from planfeed.formats.storage.locations import (
    Location,
    first_present,
    joined,
    location,
    size_if_present,
)
from planfeed.formats.storage.locations import PathLike as PathLike
from planfeed.formats.storage.npy import NpyFile, map_file
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError
from planfeed.formats.storage.settings import Storage, storage_from

# The columns of baked.npy, which has an item for each baked row: the row's first byte in its part, the hash
# of its bytes, and the xor of those two with the row's checksum.
PART_BYTE, TOKENS_HASH, BAKED_CHECKSUM = range(3)

_REMEDY = "Copy the plan again, or make it again from its config."


def part_name(part: int) -> str:
    """The path of one file of tokens within a baked plan."""
    return f"tokens/{part:06}.bin"


def read_manifest(path: PathLike | Remote, storage: Storage | Mapping[str, Any] | None = None) -> Manifest:
    """Read and check the plan.json of the plan in the folder `path`."""
    folder = location(path, Path(), storage_from(storage))
    if isinstance(folder, Path) and not os.path.isfile(folder / "plan.json"):
        problem = "has no plan.json" if os.path.exists(folder) else "does not exist"
    else:
        try:
            return _read_known_manifest(folder / "plan.json")
        except NoBucketError:
            problem = "lies in no bucket that exists"
        except MissingError:
            problem = "has no plan.json"
    raise PlanfeedError(f"{folder} is not a plan: it {problem}. Make one with `planfeed plan`.")


def _read_known_manifest(path: Location) -> Manifest:
    manifest = read_checked_json(path, Manifest, FORMAT_VERSION, _REMEDY)
    if unknown := manifest.files.keys() - KNOWN_FILES:
        raise PlanfeedError(
            f"{path} lists {min(unknown)}, which this planfeed cannot read. Upgrade planfeed."
        )
    return manifest


def read_lines(folder: Location, manifest: Manifest) -> list[ShardLine]:
    """Read a plan's shards.jsonl. This works even if the plan's *.npy were deleted."""
    return list(map(ShardLine.decode, _checked_bytes(folder / SHARD_LINES, manifest).tobytes().splitlines()))


def read_exclusions(folder: Location, manifest: Manifest) -> Array:
    """Read the records that a plan's stages exclude. This works even if the plan's *.npy were deleted."""
    if manifest.format_version == 1:
        return exclusions_in_lines(_checked_bytes(folder / SHARD_LINES, manifest).tobytes().splitlines())
    if ARRAYS["excluded"] in arrays_of(manifest):
        return _checked_array(folder, manifest, ARRAYS["excluded"])
    return joined_exclusions([])


class Plan:
    """An open plan. Give `store` or `data` if that folder has moved since the plan was made.

    A local plan's arrays are mapped. At a URL, using an array such as `plan.samples` downloads all of it,
    whereas `read` fetches only a range.
    """

    def __init__(
        self,
        path: PathLike | Remote,
        store: PathLike | Remote | None = None,
        data: PathLike | Remote | None = None,
        storage: Storage | Mapping[str, Any] | None = None,
    ) -> None:
        self.storage = path.storage if isinstance(path, Remote) and storage is None else storage_from(storage)
        self.manifest = manifest = read_manifest(path, self.storage)
        self.path = location(path, Path(), self.storage).resolve()
        moved_store = None if store is None else location(store, Path.cwd(), self.storage)
        moved_data = None if data is None else location(data, Path.cwd(), self.storage)
        self.store_folders = candidates(self.path, manifest.store, moved_store, self.storage)
        self.data_folders = candidates(self.path, manifest.data, moved_data, self.storage)
        # The arrays that training reads. Those for audits are opened at their first use.
        self.files = {
            array.name: _npy_file(self.path, manifest, array)
            for array in arrays_of(manifest)
            if not array.is_for_audits
        }
        self._table = ShardTable(self.files["shards"], manifest.key, partial(_refuse, self.path, manifest))
        self._arrays: dict[str, Array] = {}
        # The rows that have an item in baked.npy.
        self.baked_rows = manifest.rows_of(manifest.loadable_steps) if manifest.baked else range(0)
        if isinstance(self.path, Remote):
            self._pin_files()
        else:
            others = {name: file for name, file in self.files.items() if name != "shards"}
            self._arrays = {name: file.view(map_file(file.path)) for name, file in others.items()}
            self._arrays["shards"] = self._table.entries()

    @cached_property
    def boundaries(self) -> Array:
        return self.array("boundaries")

    @cached_property
    def samples(self) -> Array:
        return self.array("samples")

    @cached_property
    def positions(self) -> Array:
        return self.array("positions")

    @cached_property
    def checksums(self) -> Array:
        return self.array("checksums")

    @cached_property
    def steps(self) -> Array:
        return self.array("steps")

    @cached_property
    def shards(self) -> Array:
        return self.array("shards")

    @cached_property
    def skipped(self) -> Array:
        return self.array("skipped")

    @cached_property
    def exclusions(self) -> Array:
        return read_exclusions(self.path, self.manifest)

    @cached_property
    def whole(self) -> RowBlock:
        """All its rows and steps, as kernels take them."""
        rows = (self.boundaries, self.samples, self.positions, self.checksums)
        cells = self.array("batch_columns") if "batch_columns" in self.files else NO_CELLS
        sources = self.array("slice_sources") if "slice_sources" in self.files else NO_SOURCES
        return RowBlock(*rows, self.shards, self.steps, self.manifest.key, cells=cells, sources=sources)

    def array(self, name: str) -> Array:
        if name not in self._arrays:
            self._arrays[name] = _checked_array(self.path, self.manifest, ARRAYS[name])
        return self._arrays[name]

    def read(self, name: str, first: int, last: int) -> Array:
        """Read items `first:last` of an array. Nothing checks their content."""
        return self._arrays[name][first:last] if name in self._arrays else self.files[name].read(first, last)

    def entries(self, numbers: Iterable[int] = ()) -> Array:
        """The table of shards. At a URL, an entry may be zeros until some call names it in `numbers`."""
        return self._table.entries(numbers)

    def shard(self, number: int) -> ShardLine:
        return self._table.line(number)

    def lines(self) -> list[ShardLine]:
        numbers = range(self.manifest.shards)
        self.entries(numbers)  # At a URL, this fetches them in parallel.
        return [self.shard(number) for number in numbers]

    def data_file(self, line: ShardLine) -> Location:
        return first_present([joined(root, line.file, self.storage) for root in self.data_folders])

    def payload(self, line: ShardLine) -> Location:
        if line.payload is not None:
            return first_present([joined(root, line.payload, self.storage) for root in self.data_folders])
        return self.shard_folder(line) / PAYLOAD

    def shard_folder(self, line: ShardLine) -> Location:
        return first_present([Store(root).folder(line.key) for root in self.store_folders], SHARD_FILE)

    def store_of(self, line: ShardLine) -> Store:
        """The store that has a shard, and so its columns."""
        stores = {Store(root).folder(line.key): Store(root) for root in self.store_folders}
        return stores[self.shard_folder(line)]

    def described_shard(self, line: ShardLine) -> tuple[Location, Shard]:
        """Find a shard's folder, and check that its shard.json is as planned. The payload may be absent."""
        folder = self.shard_folder(line)
        if not (folder / SHARD_FILE).is_file():
            raise PlanfeedError(
                f"{folder / SHARD_FILE}, of the shard of {line.file}, is missing. If the store has moved, "
                "give --store; otherwise plan again from the config."
            )
        shard = read_shard(folder, needs_payload=False)
        if shard.content != line.content:
            raise PlanfeedError(
                f"{folder / SHARD_FILE} describes other content than was planned for {line.file}."
            )
        return folder, shard

    @property
    def can_be_mapped(self) -> bool:
        """Whether the plan and all its shards' payloads are local, and the plan is not baked."""
        folders = {"store": self.store_folders, "data": self.data_folders}
        return (
            isinstance(self.path, Path)
            and not self.manifest.baked
            and all(
                each in folders and isinstance(first_present(folders[each]), Path)
                for each in self.manifest.payloads
            )
        )

    def require_tokens(self, step: int) -> None:
        """Refuse a step that was left out of a baked plan."""
        held = self.manifest.loadable_steps
        if step in held:
            return
        advice = (
            f"Load a checkpoint of one of them, or call seek({held.start}). " if step < held.start else ""
        )
        raise PlanfeedError(
            f"Step {step:,} is not baked: {self.path} holds the tokens of only {steps_text(held)}, which is "
            f"from {held.start:,} to {held[-1]:,}. {advice}For step {step:,}, use the plan that this one was "
            "baked from, or bake that with other --steps."
        )

    def checked_payload(self, number: int, line: ShardLine | None = None) -> Location:
        """Find a shard's payload, and check its size. Passing its `line` saves decoding that again."""
        line = line or self.shard(number)
        entries = self.entries()
        size, first_byte, tokens, width = (
            entries[name].item(number) for name in ("size", "first_byte", "tokens", "width")
        )
        path = self.payload(line)
        found = size_if_present(path)
        if found is None:
            _refuse_payload(line, path, "is missing", is_missing=True)
        if found != size or not 0 <= first_byte <= size - tokens * width:
            _refuse_payload(line, path, f"has {found:,} bytes, and was planned with {size:,}")
        return path

    def damaged(self, *names: str) -> list[str]:
        """List the named files that do not match their digests. This reads them whole."""
        return _damaged(self.path, self.manifest, names)

    def refuse(self, symptom: str, *suspects: str) -> NoReturn:
        """Raise the error for a failed check, naming the files that are to blame."""
        _refuse(self.path, self.manifest, symptom, *suspects)

    def _pin_files(self) -> None:
        """Pin the version of each file at the URL, and check that they all belong to this plan.

        Replacing a plan deletes its plan.json first. So if that is unchanged afterwards, the files are ours.
        """
        stats = in_parallel(
            lambda path: path.stat(), [*(file.path for file in self.files.values()), self._table.lines_file]
        )
        for file, stat in zip(self.files.values(), stats, strict=False):
            file.check_size(stat.st_size)
        if read_manifest(self.path) != self.manifest:
            raise PlanfeedError(
                f"{self.path} was replaced by another plan while it was opened. Open it again."
            )


def candidates(
    plan: Location, recorded: FolderPaths, moved: PathLike | Remote | None, storage: Storage
) -> list[Location]:
    """Where a plan's store or data may be: at `moved` if that is given, or else at a recorded path."""
    if moved is not None:
        return [location(moved, Path.cwd(), storage)]
    return list(dict.fromkeys(joined(plan, path, storage) for path in (recorded.relative, recorded.absolute)))


def _refuse_payload(line: ShardLine, path: Location, problem: str, *, is_missing: bool = False) -> NoReturn:
    if line.payload is None:
        name = f"{path}, the shard of {line.file},"
        moved = "the store has moved, pass store= or --store"
        mend = f"delete {path.parent} and plan again"
    else:
        name = str(path)
        moved = "the data has moved, pass data= or --data"
        mend = "put back the file that was planned"
    if not is_missing:
        raise PlanfeedError(f"{name} {problem}: {mend}.")
    if line.payload is None and (path.parents[3].parent / ARRAYS["baked"].file).is_file():
        mend = "use the baked plan around it, whose store has no payloads"
    raise PlanfeedError(f"{name} {problem}. If {moved}; otherwise {mend}.")


def _npy_file(folder: Location, manifest: Manifest, array: PlanArray) -> NpyFile:
    return NpyFile(folder / array.file, array.dtype, array.shape(manifest), _REMEDY)


def _checked_array(folder: Location, manifest: Manifest, array: PlanArray) -> Array:
    file = _npy_file(folder, manifest, array)
    return file.view(_checked_bytes(file.path, manifest))


def _checked_bytes(path: Location, manifest: Manifest) -> Array:
    """Map a file of the plan, after checking it against its digest in plan.json."""
    complaint = f"{path} is damaged: its content is not what was planned. {_REMEDY}"
    return map_checked(path, manifest.files[path.name], complaint)


def _damaged(folder: Location, manifest: Manifest, names: Iterable[str]) -> list[str]:
    return [name for name in names if file_digest(folder / name) != manifest.files[name]]


def _refuse(folder: Location, manifest: Manifest, symptom: str, *suspects: str) -> NoReturn:
    """Name the suspects that fail their digests. At a URL that would take a download, so name them all."""
    guilty = _damaged(folder, manifest, suspects) if isinstance(folder, Path) else []
    files = (" and " if guilty else " or ").join(str(folder / name) for name in guilty or suspects)
    raise CorruptError(f"Damage in {files}: {symptom}. {_REMEDY}")
