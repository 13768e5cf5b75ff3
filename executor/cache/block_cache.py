"""What the fetcher needs of a cache, whether in memory or on disk."""

from collections.abc import Mapping
from typing import Protocol

from planfeed.formats.common.arrays import Array


class BlockCache(Protocol):
    """Blocks by key, within a capacity in bytes. Any thread may call any method."""

    capacity: int
    is_shared: bool  # by the ranks of a node

    def used(self) -> int:
        """The bytes that count against the capacity."""

    def cost(self, size: int) -> int:
        """The bytes that a block of this size counts for, with its bookkeeping."""

    def has(self, key: int) -> bool: ...

    def get(self, ranges: Array) -> list[bytes | None]:
        """The bytes of each BLOCK_RANGE, or None where the cache lacks its block."""

    def make_room(self, cost: int, protected_steps: int) -> bool:
        """Evict blocks until `cost` more bytes fit, and return whether they do. See eviction.py."""

    def put(self, blocks: Mapping[int, bytes]) -> None:
        """Keep all of these blocks, or none if they would displace a block that a loop is reading now."""

    def claim(self, key: int) -> bool:
        """Take on the download of a block. Returns False if another thread or process has taken it on."""

    def release(self, key: int) -> None:
        """End a claim."""

    def set_wants(self, loop_id: int, wants: Array | None) -> None:
        """Replace a loop's array of WANT, which has the soonest first. None says that the loop has ended."""
