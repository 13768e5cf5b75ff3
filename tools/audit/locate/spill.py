"""Regrouping more entries than fit in memory, by appending them to a file for each partition."""

from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import explaining
from planfeed.planner.explain import TokenRanges

PARTITION_SIZE = 1 << 16  # range numbers

_ENTRY = np.dtype([("number", "<u4"), ("start", "<u4"), ("end", "<u4")])  # `number` counts in its partition.
_READ_BYTES = _ENTRY.itemsize << 18


def spill(entries: Array, partitions: Array, folder: Path) -> None:
    """Append each entry to the file in `folder` that has its partition's number for a name."""
    order = np.argsort(partitions, kind="stable")
    distinct, firsts = np.unique(partitions[order], return_index=True)
    for partition, chosen in zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True):
        with explaining("write to", folder), (folder / str(partition)).open("ab") as file:
            file.write(entries[chosen].tobytes())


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
        path = self._folder / str(partition)
        if path.exists():
            with path.open("rb") as file:
                # Each epoch adds the same ranges again, so merging chunk by chunk keeps memory flat.
                while data := file.read(_READ_BYTES):
                    entries = np.frombuffer(data, _ENTRY)
                    union |= TokenRanges.of(entries["number"], entries["start"], entries["end"])
        return union
