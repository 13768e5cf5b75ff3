"""The work on one data file: what it is given, and how it specifies the file's shard."""

from collections.abc import Callable
from dataclasses import dataclass

from planfeed.formats.common.arrays import Array
from planfeed.formats.readers.base import DataFile
from planfeed.formats.shards.shard import Payload, ShardWriter
from planfeed.formats.shards.store import Store
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.file_access import FileAccess
from planfeed.planner.ingest.recipe import Recipe
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.workers import Workers


@dataclass(frozen=True)
class FileJob:
    """One data file, and the means to ingest it."""

    file: ListedFile
    data: DataFile  # the file as readers take it
    access: FileAccess
    store: Store
    resources: Resources
    workers: Workers


@dataclass(frozen=True)
class ShardSpec:
    """What decides a shard's key, and how to make the shard if the store lacks it."""

    origin: str  # the digest of the file's content
    recipe: Recipe
    fill: Callable[[ShardWriter], Array | None]  # It returns the page hashes of a payload that is in place.
    in_place: Payload | None = None  # set if the data file itself is the payload
    notes: tuple[str, ...] = ()  # These depend on the config, so the stored shard does not hold them.
