"""The digests of whole files. A digest is the XXH3-128 of a file's bytes, as `xxhsum -H2` prints it."""

from collections.abc import Callable, Iterator

import xxhash

from planfeed.formats.common.arrays import Array
from planfeed.formats.storage.locations import Location, consume, retries_for
from planfeed.formats.storage.npy import map_file
from planfeed.formats.storage.retry import CorruptError, rereading


def file_digest(path: Location, on_read: Callable[[int], None] = lambda _: None) -> str:
    """Hash a file. `on_read` is called with the size of each chunk."""

    def digest(chunks: Iterator[bytes]) -> str:
        state = xxhash.xxh3_128()
        for chunk in chunks:
            state.update(chunk)
            on_read(len(chunk))
        return state.hexdigest()

    return consume(path, digest)


def map_checked(path: Location, digest: str, complaint: str) -> Array:
    """Map a file's bytes, or raise `CorruptError(complaint)` if they do not have that digest."""

    def read() -> Array:
        data = map_file(path)
        if xxhash.xxh3_128_hexdigest(data.data) != digest:
            raise CorruptError(complaint)
        return data

    return rereading(read, retries_for(path))
