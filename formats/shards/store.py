"""The store: shards under keys made of content, shared by any number of plans and planners.

    shards/ab/ab12.../   one shard
    columns/ef/ef56.../  one column of one file
    tokenizers/9a78.../  one tokenizer, for audits
    memos/cd/cd34...     a result that is costly to compute, such as a file's digest; safe to delete
    drafts/              work in progress
    uses/                what planners have used, for `planfeed gc`

Nothing is locked. Planners that race do the same work, and the first to finish publishes it.
"""

import json
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import explaining
from planfeed.formats.shards.shard import SHARD_FILE
from planfeed.formats.shards.uses import planning_in, record_use
from planfeed.formats.storage.atomic import drafting, publish_folder, sweep_drafts, write_whole
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.remote import Remote

T = TypeVar("T")

COLUMN_FILE = "column.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")  # those that a saved tokenizer may have


def shard_name(key: str) -> str:
    """The path of a shard's folder within a store."""
    return f"shards/{key[:2]}/{key}"


def column_name(key: str) -> str:
    """The path of a column's folder within a store."""
    return f"columns/{key[:2]}/{key}"


def tokenizer_name(digest: str) -> str:
    """The path of a tokenizer's folder within a store."""
    return f"tokenizers/{digest}"


def memo_name(question: object) -> str:
    """The path of a memo within a store."""
    key = digest_of(question)
    return f"memos/{key[:2]}/{key}"


@dataclass(frozen=True)
class Store:
    root: Location
    _recalled: deque[str] = field(default_factory=deque, init=False, repr=False, compare=False)

    def planning(self, *, create: bool = False) -> AbstractContextManager[None]:
        """Enter this before `use`, and leave it once the plan or lock is written."""
        if create and isinstance(self.root, Path):
            with suppress(OSError):  # The first write explains the failure.
                self.root.mkdir(parents=True, exist_ok=True)
        return planning_in(self.root)

    def use(self, names: Sequence[str]) -> None:
        """Keep `planfeed gc` from removing these things. Call it before looking for them or making them.

        It takes one write, which also lists the memos that were recalled since the last one.
        """
        memos = []
        with suppress(IndexError):  # Other threads take from the queue too.
            while True:
                memos.append(self._recalled.popleft())
        record_use(self.root, names, memos)

    def folder(self, key: str) -> Location:
        return self.root / shard_name(key)

    def has(self, key: str) -> bool:
        return (self.folder(key) / SHARD_FILE).is_file()

    def column_folder(self, key: str) -> Location:
        return self.root / column_name(key)

    @property
    def drafts(self) -> Path:
        """The local folder for work in progress. For a store at a URL, that is TMPDIR."""
        if isinstance(self.root, Remote):
            return Path(tempfile.gettempdir())
        return self.root / "drafts"

    def making(self, key: str) -> AbstractContextManager[Path]:
        """Give a draft to fill, which becomes shard `key` if no error is raised."""
        return self.publishing(self.folder(key), SHARD_FILE)

    @contextmanager
    def publishing(self, folder: Location, marker: str) -> Iterator[Path]:
        """Give a draft to fill, which becomes `folder`. `marker` is the file that shows it to be complete."""
        scratch = self.drafts if isinstance(folder, Remote) else self.root
        with explaining("write to the store", scratch), drafting(self.drafts, sweep=False) as draft:
            yield draft
            publish_folder(draft, folder, marker)

    def sweep(self) -> None:
        sweep_drafts(self.drafts)

    def recall(self, question: object, answer: Callable[[], T], *, afresh: bool = False) -> T:
        """Return the stored answer to `question`, or else call `answer()` and store its result as JSON."""
        name = memo_name(question)
        path = self.root / name
        key = path.name
        if not afresh:
            with suppress(OSError, ValueError, TypeError):  # A missing or damaged memo is worked out again.
                value, checksum = json.loads(path.read_bytes())
                if checksum == digest_of(key, value):
                    self._recalled.append(name)
                    return cast(T, value)
        value = answer()
        with suppress(OSError):  # A store that is read-only still serves the shards it has.
            write_whole(path, json.dumps([value, digest_of(key, value)]).encode())
        return value
