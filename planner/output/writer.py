"""Writing a plan's arrays as its steps are made."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import xxhash

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import as_hex, key_of
from planfeed.formats.common.parallel import DaemonPool
from planfeed.formats.common.stopping import raise_if_stopped
from planfeed.formats.common.threads import SerialWorker
from planfeed.formats.plan.arrays import ARRAYS, PlanArray
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.plan.shard_table import SHARD_LINES
from planfeed.formats.storage.atomic import file_digest, write_checked_json
from planfeed.formats.storage.npy import NpyWriter, npy_header
from planfeed.planner.output.shard_table import ShardTable
from planfeed.planner.steps.finalize import FinalSteps

_SYNC_BYTES, _SYNCS_BEHIND = 32 << 20, 4
_ITEMS_KEYED_AT_ONCE = 1 << 15

_KEYED = [array for array in ARRAYS.values() if array.keyed_column is not None]


class PlanWriter:
    """Fills a draft folder as the steps are made. The disk takes them meanwhile, and not all at the end."""

    def __init__(self, draft: Path, table: ShardTable, exclusions: Array) -> None:
        self._draft = draft
        self._disk = SerialWorker("sync", _SYNCS_BEHIND)
        self._unsynced = 0
        self._writers: dict[PlanArray, NpyWriter] = {}
        self.append("boundaries", np.zeros(1))
        self.append("skipped", np.zeros(0))
        self.append("shards", table.entries)
        (draft / SHARD_LINES).write_bytes(table.text)
        if len(exclusions):
            self.append("excluded", exclusions)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *ending: Any) -> None:
        self._disk.__exit__(*ending)

    def add_steps(self, steps: FinalSteps) -> None:
        for field in fields(steps):
            self.append(field.name, getattr(steps, field.name))
        if self._unsynced >= _SYNC_BYTES:
            self._unsynced = 0
            self._disk.call(_sync, self._unkeyed_paths())  # The others will be written again.

    def finish(self, manifest: Manifest) -> Manifest:
        """Complete the arrays, and write plan.json. Returns the manifest with their digests and key."""
        for writer in self._writers.values():
            writer.finish()
        paths = [*self._unkeyed_paths(), self._draft / SHARD_LINES]
        self._disk.call(_sync, paths)
        # A file's digest begins with its header, which holds the count, so it could not be begun sooner.
        with DaemonPool("planfeed-digest", 2) as pool:
            found = {
                path.name: pool.submit(file_digest, path, lambda _: raise_if_stopped()) for path in paths
            }
            manifest = self._tie_checksums(manifest)
            digests = manifest.files | {name: digest.result() for name, digest in found.items()}
        self._disk.wait()
        manifest = msgspec.structs.replace(manifest, files=dict(sorted(digests.items())))
        write_checked_json(self._draft / "plan.json", manifest)
        return manifest

    def append(self, name: str, items: Array) -> None:
        """Add items to the array of this name in `ARRAYS`."""
        array = ARRAYS[name]
        if array not in self._writers:
            self._writers[array] = NpyWriter(self._draft / array.file, array.dtype, *array.item_shape)
        self._writers[array].append(items)
        self._unsynced += items.nbytes

    def _unkeyed_paths(self) -> list[Path]:
        return [writer.path for array, writer in self._writers.items() if array not in _KEYED]

    def _tie_checksums(self, manifest: Manifest) -> Manifest:
        """Put the plan's key into every checksum, and record it and the digests of those files.

        The key is a hash of all the checksums, so it is known only now. Plans share it only if training
        reads the same bytes from their files.
        """
        unkeyed = {array.name: file_digest(self._draft / array.file) for array in _KEYED}
        key = key_of(unkeyed)
        files = {array.file: _add_key(self._draft, array, manifest, key) for array in _KEYED}
        self._disk.call(_sync, [self._draft / name for name in files])
        return msgspec.structs.replace(
            manifest, checksum_key=as_hex(key), unkeyed_checksums=unkeyed["checksums"], files=files
        )


def _add_key(folder: Path, array: PlanArray, manifest: Manifest, key: int) -> str:
    """Xor the key into an array's checksums, in its file. Returns the file's new digest."""
    header_bytes = len(npy_header(array.dtype, array.shape(manifest)))
    with (folder / array.file).open("r+b") as stream:
        digest = xxhash.xxh3_128(stream.read(header_bytes))
        buffer = np.empty((_ITEMS_KEYED_AT_ONCE, array.item_bytes // 8), "<i8")
        while size := stream.readinto(buffer.data):
            items = buffer[: size // array.item_bytes]
            items[:, array.keyed_column] ^= key
            digest.update(items.data)
            stream.seek(-size, os.SEEK_CUR)
            stream.write(items.data)
    return digest.hexdigest()


def _sync(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
