"""What a plan or a lock needs of a store, as paths within it. `planfeed gc` leaves these."""

import re
from collections.abc import Iterable, Iterator, Sequence

from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.shards.store import column_name, shard_name, tokenizer_name
from planfeed.planner.corpus.lock_file import Lock

_DOWNLOAD = re.compile(r"(?:^|/)([0-9a-f]{32})/[^/]+$")


def needs_of_plan(manifest: Manifest, lines: Sequence[ShardLine]) -> list[str]:
    digest = manifest.settings["tokenizer_digest"]
    needs = [tokenizer_name(digest)] if digest else []
    for line in lines:
        needs.append(shard_name(line.key))
        needs += [column_name(column.key) for column in line.columns.values()]
        needs += _downloads([f"{manifest.data.absolute}/{line.file}"])
    return needs


def needs_of_lock(lock: Lock) -> list[str]:
    needs = [tokenizer_name(lock.tokenizer.digest)] if lock.tokenizer else []
    for file in (file for locked in lock.inputs for file in locked.files):
        needs.append(shard_name(file.key))
        needs += [column_name(column.key) for column in file.columns.values()]
        needs += _downloads(part.uri for part in file.parts)
    return needs


def _downloads(paths: Iterable[str]) -> Iterator[str]:
    """The store's folders under downloads/ that may hold these data files.

    A path's last two names decide, since the store may have moved after the path was recorded.
    """
    return (f"downloads/{match[1]}" for path in paths if (match := _DOWNLOAD.search(path)))
