"""Folders and globs at URLs, in few requests: a listing tells each file's size and ETag too."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from planfeed.formats.common.names import parents_of
from planfeed.formats.shards.shard import OFFSETS, SHARD_FILE
from planfeed.formats.storage.client import Stat
from planfeed.formats.storage.remote import Remote
from planfeed.planner.discovery.globs import name_matches

_MAGIC = re.compile(r"[*?\[]")

# The files of each folder that was listed, by the folder's URL and their names.
_Folders = dict[str, dict[str, Stat]]


def is_planfeed_folder(has_file: Callable[[str], bool]) -> bool:
    """Whether a folder is a plan or a shard. Either may lie among the data, and neither is data."""
    signs = [("plan.json", "shards.npy"), (SHARD_FILE, OFFSETS)]  # One name alone may be the user's.
    return any(all(map(has_file, names)) for names in signs)


class _ListedRemote(Remote):
    """A URL that keeps the listing that found it, so that checking for a neighbour costs no request."""

    def __init__(self, path: Remote, folders: _Folders) -> None:
        self._folders = folders
        self._siblings = folders.get(path.url.rpartition("/")[0])
        super().__init__(path.url, path.storage, (self._siblings or {}).get(path.name))

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle it as a plain `Remote`, without the listing."""
        return Remote, (self.url, self.storage, self.pinned)

    def __truediv__(self, path: str) -> Remote:
        return _ListedRemote(Remote(self.url, self.storage) / path, self._folders)

    @property
    def parent(self) -> Remote:
        return _ListedRemote(super().parent, self._folders)

    def is_file(self) -> bool:
        return super().is_file() if self._siblings is None else self.pinned is not None


def glob_root(path: Remote) -> Remote:
    """The folder where a glob's pattern begins. An existing folder's name is literal, even with brackets."""
    plain = (each for each in path.parents if not _MAGIC.search(each.url) or each.is_dir())
    return next(plain, path) if _MAGIC.search(path.url) else path


def candidates(root: Remote, pattern: list[str]) -> dict[str, Remote]:
    """A superset of the files that a glob matches, by their paths from `root`, without plans and shards."""
    folders: _Folders = defaultdict(dict)
    found = []
    for file, may_match in _listing(root, pattern):
        assert file.pinned
        folders[file.url.rpartition("/")[0]][file.name] = file.pinned
        if may_match:
            found.append(file)
    folders = dict(folders)
    start = len(root.url) + 1
    planfeed_folders = {
        url[start:] for url, files in folders.items() if is_planfeed_folder(files.__contains__)
    }
    return {
        file.url[start:]: _ListedRemote(file, folders)
        for file in found
        if planfeed_folders.isdisjoint(parents_of(file.url[start:]))
    }


def _listing(folder: Remote, pattern: list[str]) -> Iterator[tuple[Remote, bool]]:
    """The files of each folder that the pattern leads to, and whether each may match.

    Other folders are not entered, so `*.jsonl` does not list the store beside the data.
    """
    if not pattern or pattern[0] == "**":
        yield from ((file, True) for file in folder.files())
    elif len(pattern) > 1 and not _MAGIC.search(pattern[0]):
        yield from _listing(folder / pattern[0], pattern[1:])
    else:
        for entry in folder.iterdir():
            is_match = name_matches(entry.name, pattern[0])
            if entry.pinned:
                yield entry, is_match
            elif is_match:
                yield from _listing(entry, pattern[1:])
