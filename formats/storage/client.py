"""The protocol of a storage client. A client tries once, and its error's type says whether to retry."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from planfeed.formats.errors import PlanfeedError


class TransientError(Exception):
    """A fault that may pass, so the request is retried."""

    remedy = "Check the network and `storage.base_url`, or raise `storage.retries` or `storage.timeout`."


class LoginError(TransientError):
    """The environment gives no login that works, as while its provider is down or its files are rotated."""

    remedy = "Check this environment's AWS login, or raise `storage.retries` to outlast an outage."


class MissingError(PlanfeedError, FileNotFoundError):
    """The file does not exist."""


class NoBucketError(MissingError):
    """Not even the bucket exists."""


class RefusedError(PlanfeedError, PermissionError):
    """The server denies access."""


class UnreachableError(PlanfeedError):
    """The server could not be asked, so nothing is known about the file."""


class Stat(NamedTuple):
    """The size and the version of a file."""

    st_size: int  # as `os.stat` names it
    etag: str  # or whatever else tells this version from the next; empty if nothing does
    generation: str = ""  # on Google Cloud Storage, where the ETag changes with the metadata too
    commit: str = ""  # on the Hugging Face Hub: a commit that holds this version
    modified: float | None = None  # in seconds since 1970. Only a listing gives it

    def is_same_version(self, other: "Stat") -> bool:
        """Compare the sizes, and the versions if both are known."""
        ours = (self.generation or self.etag).strip('"')
        theirs = (other.generation or other.etag).strip('"')
        return self.st_size == other.st_size and (ours == theirs or not ours or not theirs)


class Body(NamedTuple):
    """A server's answer to a read."""

    stat: Stat  # of the whole object
    md5: str | None  # of the whole object, if the server gives one
    chunks: Iterator[bytes]


class Client(Protocol):
    def stat(self, url: str) -> Stat: ...

    def list(self, url: str, *, deep: bool, page: str | None) -> tuple[dict[str, Stat | None], str | None]:
        """Return one page of a listing, in which a folder's `Stat` is None, and the next page's token."""

    def get(self, url: str, start: int, end: int | None, pinned: Stat | None) -> Body:
        """Read a range, of the `pinned` version if one is given. An `end` of None is the file's end."""

    def put(self, url: str, file: Path) -> None: ...

    def delete(self, url: str) -> None: ...


def changed_error(url: str) -> PlanfeedError:
    return PlanfeedError(f"{url} changed while it was read. Start again when it is complete.")


def range_error(url: str) -> PlanfeedError:
    return PlanfeedError(
        f"The server of {url} does not heed ranges, which planfeed needs. If the file is stored with "
        "`Content-Encoding: gzip`, upload it again without that."
    )
