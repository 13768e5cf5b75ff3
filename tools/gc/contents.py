"""The things that planfeed made in a store, and how each is removed."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from planfeed.formats.shards.columns import COLUMN_FILES
from planfeed.formats.shards.shard import SHARD_FILE, SHARD_FILES
from planfeed.formats.shards.store import COLUMN_FILE, TOKENIZER_FILES
from planfeed.formats.shards.uses import StoreFile, files_under
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote


def _one_of(names: tuple[str, ...]) -> str:
    return f"/({'|'.join(map(re.escape, names))})"


_KEY = "[0-9a-f]{32}"
_SPREAD_KEY = f"[0-9a-f]{{2}}/{_KEY}"
# For each folder of a store: the path of a thing in it, and the paths of that thing's files from there.
KINDS = {
    "shards": (_SPREAD_KEY, _one_of(SHARD_FILES)),
    "columns": (_SPREAD_KEY, _one_of(COLUMN_FILES)),
    "tokenizers": (_KEY, _one_of(TOKENIZER_FILES)),
    "downloads": (_KEY, r"/[^/]+"),
    "drafts": (rf"\.planfeed-draft-[0-9a-f]{{8}}-{_KEY}", r"/.+"),
    "memos": (_SPREAD_KEY, r""),
}
_MARKERS = (SHARD_FILE, COLUMN_FILE)  # the files that show a folder to be complete


@dataclass(frozen=True)
class Thing:
    """A shard, a column, a tokenizer, a download, a draft or a memo."""

    name: str  # its path in the store
    files: list[StoreFile]

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def modified(self) -> float:
        return max(file.modified for file in self.files)


def list_store(root: Location) -> tuple[list[Thing], list[str]]:
    """A store's things, and the paths of what else lies among them.

    A thing that holds a link or someone else's file is listed with the latter, so that it stays whole.
    """
    things = []
    foreign = []
    for kind, (thing_path, file_path) in KINDS.items():
        thing_pattern = re.compile(f"{kind}/{thing_path}(?=/|$)")
        file_pattern = re.compile(f"{kind}/{thing_path}{file_path}")
        files_of = defaultdict(list)
        for file in files_under(root, kind):
            match = thing_pattern.match(file.name)
            files_of[match[0] if match else file.name].append(file)
        for name, files in sorted(files_of.items()):
            is_ours = all(file.is_plain and file_pattern.fullmatch(file.name) for file in files)
            if is_ours and (kind != "downloads" or len(files) == 1):
                things.append(Thing(name, files))
            else:
                foreign.append(name)
    return things, foreign


def remove(root: Location, thing: Thing, trash: Path) -> None:
    """Remove a thing so that no part of it is ever taken for the whole.

    On a disk it is moved into the folder `trash`. At a URL its marker is deleted first.
    """
    if isinstance(root, Remote):
        for file in sorted(thing.files, key=lambda file: not file.name.endswith(_MARKERS)):
            (root / file.name).delete()
    else:
        with suppress(FileNotFoundError):  # Another `gc` was quicker.
            (root / thing.name).rename(trash / thing.name.replace("/", "-"))
