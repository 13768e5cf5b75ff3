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
from planfeed.formats.common.parallel import DaemonPool, SerialWorker
from planfeed.formats.common.stopping import raise_if_stopped
from planfeed.formats.plan.arrays import ARRAYS, PlanArray
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.plan.shard_table import SHARD_LINES
from planfeed.formats.storage.checked_json import write_checked_json
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.npy import NpyWriter, npy_header
from planfeed.planner.output.shard_table import DraftShardTable
from planfeed.planner.steps.finalize import FinalSteps

_BYTES_PER_SYNC = 32 << 20
_SYNCS_QUEUED = 4
_ITEMS_KEYED_AT_ONCE = 1 << 15

# The arrays with checksums, which `finish` rewrites once the plan's key is known.
_KEYED = [array for array in ARRAYS.values() if array.keyed_column is not None]


class PlanWriter:
    """Fills a draft folder as the steps are made. A thread syncs the files meanwhile, so the end is quick."""

    def __init__(self, draft: Path, table: DraftShardTable, exclusions: Array) -> None:
        self._draft = draft
        self._syncer = SerialWorker("sync", _SYNCS_QUEUED)
        self._unsynced_bytes = 0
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
        self._syncer.__exit__(*ending)

    def add_steps(self, steps: FinalSteps) -> None:
        for field in fields(steps):
            items = getattr(steps, field.name)
            if items.size or not ARRAYS[field.name].is_optional:
                self.append(field.name, items)
        if self._unsynced_bytes >= _BYTES_PER_SYNC:
            self._unsynced_bytes = 0
            self._syncer.call(_sync, self._unkeyed_paths())  # The keyed arrays will be rewritten.

    def finish(self, manifest: Manifest) -> Manifest:
        """Complete the arrays, and write plan.json. Returns the manifest with their digests and key."""
        for writer in self._writers.values():
            writer.finish()
        paths = [*self._unkeyed_paths(), self._draft / SHARD_LINES]
        self._syncer.call(_sync, paths)
        # Hashing could not start sooner: a file begins with its header, which holds the final count.
        with DaemonPool("planfeed-digest", 2) as pool:
            hashing = {
                path.name: pool.submit(file_digest, path, lambda _: raise_if_stopped()) for path in paths
            }
            manifest = self._key_checksums(manifest)
            digests = manifest.files | {name: digest.result() for name, digest in hashing.items()}
        self._syncer.wait()
        manifest = msgspec.structs.replace(manifest, files=dict(sorted(digests.items())))
        write_checked_json(self._draft / "plan.json", manifest)
        return manifest

    def append(self, name: str, items: Array) -> None:
        """Add items to the array of this name in `ARRAYS`."""
        array = ARRAYS[name]
        if array not in self._writers:
            item_shape = items.shape[1:] if array.width else array.item_shape
            self._writers[array] = NpyWriter(self._draft / array.file, array.dtype, *item_shape)
        self._writers[array].append(items)
        self._unsynced_bytes += items.nbytes

    def _unkeyed_paths(self) -> list[Path]:
        return [writer.path for array, writer in self._writers.items() if array not in _KEYED]

    def _key_checksums(self, manifest: Manifest) -> Manifest:
        """Xor the plan's key into every checksum. Returns the manifest with the key and those files' digests.

        The key is a hash of all the checksums, so it is known only at the end. Two plans share a key only if
        training reads the same bytes from their files.
        """
        unkeyed = {array.name: file_digest(self._draft / array.file) for array in _KEYED}
        key = key_of(unkeyed)
        files = {array.file: _add_key(self._draft, array, manifest, key) for array in _KEYED}
        self._syncer.call(_sync, [self._draft / name for name in files])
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
