"""The plan directory, opened for reading in constant time. docs/formats.md has the layout."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import xxhash

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.arrays import ARRAYS, KNOWN_FILES, PlanArray, arrays_of
from planfeed.formats.plan.exclusions import joined_exclusions
from planfeed.formats.plan.manifest import FORMAT_VERSION, FolderPaths, Manifest
from planfeed.formats.plan.row_block import RowBlock
from planfeed.formats.plan.shard_table import SHARD_LINES, ShardLine, ShardTable, exclusions_in_lines
from planfeed.formats.shards.shard import PAYLOAD, SHARD_FILE, Shard, read_shard
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.checked_json import read_checked_json
from planfeed.formats.storage.client import MissingError, NoBucketError
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import (
    Location,
    first_present,
    joined,
    location,
    retries_for,
)
from planfeed.formats.storage.locations import PathLike as PathLike
from planfeed.formats.storage.npy import NpyFile, map_file
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.retry import CorruptError, rereading
from planfeed.formats.storage.settings import Storage, storage_from

# The columns of a baked plan's baked.npy, which has a line for each row. The last is the xor of the
# others and of the row's checksum.
PART_BYTE, TOKENS_HASH, BAKED_CHECKSUM = range(3)

_REMEDY = "Copy the plan again, or make it again from its config."


def part_name(part: int) -> str:
    """A file of a baked plan's tokens."""
    return f"tokens/{part:06}.bin"


def read_manifest(path: PathLike | Remote, storage: Storage | Mapping[str, Any] | None = None) -> Manifest:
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


def read_exclusions(folder: Location, manifest: Manifest) -> Array:
    """What a plan's stages leave out, as `exclusions.py` describes it. It needs no other array."""
    if manifest.format_version == 1:
        return exclusions_in_lines(_checked_bytes(folder / SHARD_LINES, manifest).tobytes().splitlines())
    if ARRAYS["excluded"] in arrays_of(manifest):
        return _checked_array(folder, manifest, ARRAYS["excluded"])
    return joined_exclusions([])


class Plan:
    """A plan's arrays. `store` and `data` say where those folders went, if they moved.

    Those of a local plan are mapped. At a URL, naming one downloads it whole: `files` reads by range.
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
        self._told = [
            None if told is None else location(told, Path.cwd(), self.storage) for told in (store, data)
        ]
        self.store_folders = candidates(self.path, manifest.store, self._told[0], self.storage)
        self.data_folders = candidates(self.path, manifest.data, self._told[1], self.storage)
        # The arrays that training reads. Those for audits are opened when they are named.
        self.files = {
            array.name: _npy_file(self.path, manifest, array)
            for array in arrays_of(manifest)
            if not array.is_for_audits
        }
        self._table = ShardTable(self.files["shards"], manifest.key, partial(_refuse, self.path, manifest))
        self._arrays: dict[str, Array] = {}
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
        return RowBlock(*rows, self.shards, self.steps, self.manifest.key)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy opens the plan again, since pickling a map would copy all of it."""
        return _reopen, (self.path, self._told, self.storage, digest_of(self.manifest.files))

    def array(self, name: str) -> Array:
        if name not in self._arrays:
            self._arrays[name] = _checked_array(self.path, self.manifest, ARRAYS[name])
        return self._arrays[name]

    def read(self, name: str, first: int, last: int) -> Array:
        """Some items of an array, unchecked."""
        return self._arrays[name][first:last] if name in self._arrays else self.files[name].read(first, last)

    def entries(self, numbers: Iterable[int] = ()) -> Array:
        """The table of shards. At a URL, only the entries that were ever asked for are sure to be filled."""
        return self._table.entries(numbers)

    def shard(self, number: int) -> ShardLine:
        return self._table.line(number)

    def lines(self) -> list[ShardLine]:
        return list(map(self.shard, range(len(self.entries(range(self.manifest.shards))))))

    def data_file(self, line: ShardLine) -> Location:
        return first_present([joined(root, line.file, self.storage) for root in self.data_folders])

    def payload(self, line: ShardLine) -> Location:
        if line.payload is not None:
            return first_present([joined(root, line.payload, self.storage) for root in self.data_folders])
        return self.shard_folder(line) / PAYLOAD

    def shard_folder(self, line: ShardLine) -> Location:
        return first_present([Store(root).folder(line.key) for root in self.store_folders], SHARD_FILE)

    def described_shard(self, line: ShardLine) -> tuple[Location, Shard]:
        """A shard's folder and description, if they are the planned ones. Its payload need not be there."""
        folder = self.shard_folder(line)
        if not (folder / SHARD_FILE).is_file():
            raise PlanfeedError(
                f"{folder / SHARD_FILE}, of the shard of {line.file}, is missing. If the store has moved, "
                "give --store; otherwise plan again from the config."
            )
        if (shard := read_shard(folder, needs_payload=False)).content != line.content:
            raise PlanfeedError(
                f"{folder / SHARD_FILE} describes other content than was planned for {line.file}."
            )
        return folder, shard

    @property
    def can_be_mapped(self) -> bool:
        """Whether the plan is local, and reads its shards' own payloads, and all those are local too."""
        folders = {"store": self.store_folders, "data": self.data_folders}
        return (
            isinstance(self.path, Path)
            and not self.manifest.baked
            and all(
                each in folders and isinstance(first_present(folders[each]), Path)
                for each in self.manifest.payloads
            )
        )

    def checked_payload(self, number: int, line: ShardLine | None = None) -> Location:
        """A shard's payload, if it is there with the planned size. Give its `line` if that is at hand."""
        line = line or self.shard(number)
        entries = self.entries()
        size, first_byte, tokens, width = (
            entries[name].item(number) for name in ("size", "first_byte", "tokens", "width")
        )
        path = self.payload(line)
        if (found := _size_of(path)) is None:
            _refuse_payload(line, path, "is missing", is_missing=True)
        if found != size or not 0 <= first_byte <= size - tokens * width:
            _refuse_payload(line, path, f"has {found:,} bytes, and was planned with {size:,}")
        return path

    def damaged(self, *names: str) -> list[str]:
        """Those of the named files that have changed. This reads them whole."""
        return _damaged(self.path, self.manifest, names)

    def refuse(self, symptom: str, *suspects: str) -> NoReturn:
        """Raise the error for a failed check, naming the files that are to blame."""
        _refuse(self.path, self.manifest, symptom, *suspects)

    def _pin_files(self) -> None:
        """A plan that is replaced loses its plan.json first, so if that is still ours, these are too."""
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
    plan: Location, place: FolderPaths, told: PathLike | Remote | None, storage: Storage
) -> list[Location]:
    """Where a folder that a plan needs may be, the likeliest first."""
    if told is not None:
        return [location(told, Path.cwd(), storage)]
    return list(dict.fromkeys(joined(plan, path, storage) for path in (place.relative, place.absolute)))


def _size_of(path: Location) -> int | None:
    """None if nothing has that name."""
    if isinstance(path, Remote):
        return path.stat().st_size if path.is_file() else None
    try:
        return os.path.getsize(path)
    except (OSError, ValueError):
        if not os.path.lexists(path):
            return None
        with explaining("read", path):
            raise


def _refuse_payload(line: ShardLine, path: Location, problem: str, *, is_missing: bool = False) -> NoReturn:
    if line.payload is None:
        name, moved = f"{path}, the shard of {line.file},", "the store has moved, pass store= or --store"
        mend = f"delete {path.parent} and plan again"
    else:
        name, moved = str(path), "the data has moved, pass data= or --data"
        mend = "put back the file that was planned"
    if not is_missing:
        raise PlanfeedError(f"{name} {problem}: {mend}.")
    if line.payload is None and (path.parents[3].parent / "baked.npy").is_file():
        mend = "use the baked plan around it, whose store has no payloads"
    raise PlanfeedError(f"{name} {problem}. If {moved}; otherwise {mend}.")


def _npy_file(folder: Location, manifest: Manifest, array: PlanArray) -> NpyFile:
    return NpyFile(folder / array.file, array.dtype, array.shape(manifest), _REMEDY)


def _checked_array(folder: Location, manifest: Manifest, array: PlanArray) -> Array:
    file = _npy_file(folder, manifest, array)
    return file.view(_checked_bytes(file.path, manifest))


def _checked_bytes(path: Location, manifest: Manifest) -> Array:
    """All of a file of the plan, if it has the digest that plan.json gives."""

    def read() -> Array:
        data = map_file(path)
        if xxhash.xxh3_128_hexdigest(data.data) != manifest.files[path.name]:
            raise CorruptError(f"{path} is damaged: its content is not what was planned. {_REMEDY}")
        return data

    return rereading(read, retries_for(path))


def _damaged(folder: Location, manifest: Manifest, names: Iterable[str]) -> list[str]:
    return [name for name in names if file_digest(folder / name) != manifest.files[name]]


def _refuse(folder: Location, manifest: Manifest, symptom: str, *suspects: str) -> NoReturn:
    guilty = _damaged(folder, manifest, suspects) if isinstance(folder, Path) else []
    files = (" and " if guilty else " or ").join(str(folder / name) for name in guilty or suspects)
    raise CorruptError(f"Damage in {files}: {symptom}. {_REMEDY}")


def _reopen(path: Location, told: list[Location | None], storage: Storage, files_digest: str) -> Plan:
    plan = Plan(path, told[0], told[1], storage)
    if digest_of(plan.manifest.files) != files_digest:
        raise PlanfeedError(f"{path} was replaced by another plan after it was opened. Open it again.")
    return plan
