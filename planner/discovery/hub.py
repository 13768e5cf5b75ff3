"""The Hugging Face Hub: a data set's files at one commit, and the hub's reasons for a refusal."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.store import Store

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_TIMEOUT = 60  # seconds without an answer
_AT_ONCE = 8


def hub_client() -> "HfApi":
    from huggingface_hub import HfApi  # Slow to import, and often not needed.

    return HfApi(os.environ.get("HF_ENDPOINT"))


class HubDataset:
    """One commit of a data set. If the hub is unreachable, it is the commit that `revision` last stood for.

    `prefix` starts the message of any error.
    """

    def __init__(self, name: str, revision: str | None, store: Store, prefix: str) -> None:
        self._api = hub_client()
        self._name = name
        self._prefix = prefix
        self.may_be_stale = False
        with asking_hub(name, prefix):
            self.commit = self._commit_of(revision, store)
            self.names = store.recall(["hub files", name, self.commit], self._list)

    def fetch(self, names: Sequence[str]) -> list[Path]:
        def one(name: str) -> Path:
            path = self._api.hf_hub_download(self._name, name, repo_type="dataset", revision=self.commit)
            return Path(path)

        with asking_hub(self._name, self._prefix):
            return in_parallel(one, names, _AT_ONCE)

    def urls(self, names: Sequence[str]) -> list[str]:
        return [f"hf://datasets/{self._name}@{self.commit}/{name}" for name in names]

    def _commit_of(self, revision: str | None, store: Store) -> str:
        if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
            return revision

        def ask() -> str:
            return str(self._api.dataset_info(self._name, revision=revision, timeout=_TIMEOUT).sha)

        def look_in_cache() -> str:
            folder = self._api.snapshot_download(
                self._name, repo_type="dataset", revision=revision, local_files_only=True, allow_patterns=[]
            )
            return Path(folder).name

        question = ["hub commit", self._name, revision or "main"]
        try:
            return store.recall(question, ask, afresh=True)
        except Exception as error:
            with _falling_back(error):
                self.may_be_stale = True
                return store.recall(question, look_in_cache)

    def _list(self) -> list[str]:
        import huggingface_hub

        try:
            return self._api.list_repo_files(self._name, repo_type="dataset", revision=self.commit)
        except Exception as error:
            # The cache may hold only some files, so use the complete listing that recent clients keep there.
            with _falling_back(error):
                tree = huggingface_hub.get_cached_repo_tree(
                    self._name, repo_type="dataset", revision=self.commit
                )
                return [file.path for file in tree]


@contextmanager
def _falling_back(error: Exception) -> Iterator[None]:
    """Run a fallback after a failed request. `error` is raised if the hub refused, or the fallback fails."""
    if 0 < _status(error) < 500:
        raise error
    try:
        yield
    except Exception:
        raise error from None


@contextmanager
def asking_hub(name: str, prefix: str) -> Iterator[None]:
    """Report any failure of the hub's client, with the whole of the hub's reason."""
    try:
        yield
    except Exception as error:  # Each release of the client has other errors, from another HTTP library.
        # The client reports some refusals as a lost network, with the hub's answer as the cause.
        answer = error.__cause__ if error.__cause__ and not _status(error) else error
        status = _status(answer)
        reason = " ".join(str(answer if status else error).split()).rstrip(".")
        reason = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", reason)  # A download's URL may be signed.
        remedy = "Check the name, the revision, your login and the network."
        if status in (401, 403):
            remedy = "Check the name, and log in or set HF_TOKEN as a user who has access."
        raise PlanfeedError(f"{prefix}, and the hub did not give {name!r}: {reason}. {remedy}") from error


def _status(error: BaseException) -> int:
    """The HTTP status of the answer that an error reports, or 0 if none came."""
    return getattr(getattr(error, "response", None), "status_code", 0)
