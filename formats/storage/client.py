"""What a client of some storage does: single tries, whose failures say whether another is worth making."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from planfeed.formats.errors import PlanfeedError


class TransientError(Exception):
    """A fault that may pass."""

    remedy = "Check the network and `storage.base_url`, or raise `storage.retries` or `storage.timeout`."


class LoginError(TransientError):
    """The environment gives no login that works, as while its provider is down or its files are rotated."""

    remedy = "Check this environment's AWS login, or raise `storage.retries` to outlast an outage."


class MissingError(PlanfeedError, FileNotFoundError):
    pass


class NoBucketError(MissingError):
    pass


class RefusedError(PlanfeedError, PermissionError):
    pass


class UnreachableError(PlanfeedError):
    """It says nothing of the file that was asked for."""


class Stat(NamedTuple):
    st_size: int  # as `os.stat` names it
    etag: str  # or whatever else tells this version from the next; empty if nothing does
    generation: str = ""  # on Google Cloud Storage, where the ETag changes with the metadata too
    commit: str = ""  # on the Hugging Face Hub: a commit that holds this version

    def is_same_version(self, other: "Stat") -> bool:
        """As far as both tell."""
        ours, theirs = ((each.generation or each.etag).strip('"') for each in (self, other))
        return self.st_size == other.st_size and (ours == theirs or not ours or not theirs)


class Body(NamedTuple):
    stat: Stat  # of the whole object
    md5: str | None  # likewise, if the server vouches for one
    pieces: Iterator[bytes]


class Client(Protocol):
    def stat(self, url: str) -> Stat: ...

    def list(self, url: str, *, deep: bool, page: str | None) -> tuple[dict[str, Stat | None], str | None]:
        """Some of the paths under a folder, None for each that is a folder, and the next page if any."""

    def get(self, url: str, start: int, end: int | None, pinned: Stat | None) -> Body:
        """Some bytes of the `pinned` version, if one is given. An `end` of None is the file's end."""

    def put(self, url: str, file: Path) -> None: ...

    def delete(self, url: str) -> None: ...


def changed_error(url: str) -> PlanfeedError:
    return PlanfeedError(f"{url} changed while it was read. Start again when it is complete.")


def range_error(url: str) -> PlanfeedError:
    return PlanfeedError(
        f"The server of {url} does not heed ranges, which planfeed needs. If the file is stored with "
        "`Content-Encoding: gzip`, upload it again without that."
    )
