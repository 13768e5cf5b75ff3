"""What the loader and the collators need from a reader, wherever the tokens are."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from planfeed.executor.read.rows import RowReader
from planfeed.executor.schedule import Schedule, ScheduledBatch

# A compiled function that fills a batch's arrays. kernel_helpers.py describes its arguments and results.
Kernel: TypeAlias = Callable[..., tuple[int, int]]


class ReadAhead(Protocol):
    """Starts the I/O of a loop's coming batches, so that their bytes are there when they are due."""

    def before(self, number: int) -> None:
        """Call this before building each batch of the loop."""

    def close(self) -> None:
        """Call this when the loop ends."""


class Reader(Protocol):
    """One process's access to a plan's tokens: a `MappedReader`, `CheckedReader` or `CachedReader`."""

    @property
    def rows(self) -> RowReader:
        """The plan's rows and digests."""

    def run(self, kernel: Kernel, scheduled: ScheduledBatch, *arguments: object) -> int:
        """Run a kernel on a batch's rows and tokens, and return its result. Damage raises an error."""

    def read_ahead(self, schedule: Schedule, stride: int) -> ReadAhead:
        """Make the read-ahead for a loop that takes every `stride`-th batch."""

    def close(self) -> None:
        """Release maps, descriptors and threads. The reader can still be used afterwards."""
