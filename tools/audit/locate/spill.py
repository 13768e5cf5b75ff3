"""Regrouping more entries than fit in memory, by appending them to a file for each partition."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import explaining
from planfeed.planner.explain import TokenRanges

PARTITION_SIZE = 1 << 16  # range numbers

_ENTRY = np.dtype([("number", "<u4"), ("start", "<u4"), ("end", "<u4")])  # `number` counts in its partition.
_PLACE = np.dtype([("step", "<i8"), *((name, "<u4") for name in ("rank", "row", "column")), *_ENTRY.descr])
_READ_BYTES = _ENTRY.itemsize << 18


def spill(entries: Array, partitions: Array, folder: Path) -> None:
    """Append each entry to the file in `folder` that has its partition's number for a name."""
    order = np.argsort(partitions, kind="stable")
    distinct, firsts = np.unique(partitions[order], return_index=True)
    for partition, chosen in zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True):
        with explaining("write to", folder), (folder / str(partition)).open("ab") as file:
            file.write(entries[chosen].tobytes())


def _read_back(path: Path, dtype: np.dtype[np.void]) -> Iterator[Array]:
    """A partition's entries, in chunks, in the order in which they came."""
    if path.exists():
        with path.open("rb") as file:
            while data := file.read(_READ_BYTES // dtype.itemsize * dtype.itemsize):
                yield np.frombuffer(data, dtype)


class SpilledRanges:
    """Numbered token ranges, added in any order and read back a partition of numbers at a time."""

    def __init__(self, folder: Path) -> None:
        with explaining("write to", folder.parent):
            folder.mkdir()
        self._folder = folder

    def add(self, numbers: Array, starts: Array, ends: Array) -> None:
        partitions, in_partition = np.divmod(numbers, PARTITION_SIZE)
        spill(np.rec.fromarrays([in_partition, starts, ends], dtype=_ENTRY), partitions, self._folder)

    def union(self, partition: int) -> TokenRanges:
        """A partition's ranges, merged. A range's number in the partition stands in for its record."""
        union = TokenRanges.none()
        # Each epoch adds the same ranges again, so merging chunk by chunk keeps memory flat.
        for entries in _read_back(self._folder / str(partition), _ENTRY):
            union |= TokenRanges.of(entries["number"], entries["start"], entries["end"])
        return union


class SpilledPlaces:
    """Numbered places, added in the order of training and read back a partition of numbers at a time."""

    def __init__(self, folder: Path) -> None:
        with explaining("write to", folder.parent):
            folder.mkdir()
        self._folder = folder

    def add(self, numbers: Array, places: dict[str, Array]) -> None:
        partitions, in_partition = np.divmod(numbers, PARTITION_SIZE)
        columns = places | {"number": in_partition}
        entries = np.rec.fromarrays([columns[name] for name in _PLACE.names or ()], dtype=_PLACE)
        spill(entries, partitions, self._folder)

    def earliest(self, partition: int, steps: int) -> Array:
        """For each number, its first place in each of its first `steps` steps. They are sorted by number."""
        kept = np.zeros(0, _PLACE)
        for entries in _read_back(self._folder / str(partition), _PLACE):
            kept = np.concatenate([kept, entries])
            kept = kept[np.argsort(kept["number"], kind="stable")]
            is_repeat = (kept["number"][1:] == kept["number"][:-1]) & (kept["step"][1:] == kept["step"][:-1])
            kept = kept[np.append(True, ~is_repeat)]
            kept = kept[np.arange(len(kept)) - np.searchsorted(kept["number"], kept["number"]) < steps]
        return kept
