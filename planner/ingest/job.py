"""The work on one data file: what it is given, and how it specifies the file's shard."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import msgspec

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.readers.base import Chunk, DataFile
from planfeed.formats.shards.shard import Payload, ShardWriter
from planfeed.formats.shards.store import Store
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.file_access import FileAccess
from planfeed.planner.ingest.memory_budget import Budget
from planfeed.planner.ingest.recipe import Recipe
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.versions import SECOND_TRY, raised_versions
from planfeed.planner.ingest.workers import Workers

T = TypeVar("T")


@dataclass(frozen=True)
class FileJob:
    """One data file, and the means to ingest it."""

    file: ListedFile
    data: DataFile  # the file as readers take it
    access: FileAccess
    store: Store
    resources: Resources
    workers: Workers

    def recall_names(
        self, origin: str, sample: Callable[[DataFile], list[str] | None], *more: object
    ) -> list[str] | None:
        """The column names that `sample` finds in the file, from a memo if the store has one.

        `more` has any further settings that decide the names, and so belong in the memo's question.
        """
        # This reading reports no progress, but still calls `advance`, which is where Ctrl-C stops it.
        quiet = replace(self.data, advance=lambda _: self.data.advance(0))

        def find() -> list[str] | None:
            self.access.begin()
            return sample(quiet)

        file = self.file
        question = ["columns", origin, file.format, msgspec.to_builtins(file.options)]
        question += [*raised_versions(file.format).items(), *more]
        # An older reader may have found no names in a file that this one can read.
        return self.store.recall(question, find) or self.store.recall([*question, SECOND_TRY], find)

    def record_file_origin(self) -> str:
        """The digest of the content of a file of records."""
        return digest_of([self.access.digest(part) for part in self.file.parts])

    def map_chunks(self, function: Callable[[Chunk], T], chunks: Iterable[Chunk]) -> Iterator[T]:
        """Yield `function` of each chunk, in order. Chunks of an ordinary size go to the workers' threads."""
        data = self.data
        for is_large, group in itertools.groupby(chunks, lambda chunk: chunk.size > data.room):
            if not is_large:
                yield from self.workers.map_chunks(function, group)
                continue
            for chunk in group:  # One at a time, and only when there is memory for it.
                purpose = f"a record of some {chunk.size:,} bytes"
                data.hold(purpose, Budget.WORK * chunk.size)
                yield function(chunk)
                data.hold(purpose, 0)


@dataclass(frozen=True)
class ShardSpec:
    """What decides a shard's key, and how to make the shard if the store lacks it."""

    origin: str  # the digest of the file's content
    recipe: Recipe
    fill: Callable[[ShardWriter], Array | None]  # It returns the page hashes of a payload that is in place.
    in_place: Payload | None = None  # set if the data file itself is the payload
    notes: tuple[str, ...] = ()  # These depend on the config, so the stored shard does not hold them.
