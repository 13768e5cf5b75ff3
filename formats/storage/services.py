"""Clients for the fsspec file systems on which one request can both read a range and check its version."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec.asyn

from planfeed.formats.common.parallel import Memo
from planfeed.formats.storage.client import Stat, range_error
from planfeed.formats.storage.fsspec_client import FsspecClient
from planfeed.formats.storage.settings import Storage

_AZURE_TIMEOUTS = ("timeout", "connection_timeout", "read_timeout")


class _HttpClient(FsspecClient):
    """Checks the version that each answer names, since many servers ignore `If-Match`."""

    def _read(self, url: str, start: int, end: int, stat: Stat) -> bytes:
        answers = []

        async def keep(answer: Any) -> None:
            """Record an answer, which aiohttp passes to this hook. fsspec still raises for a bad status."""
            answers.append(answer)

        # As in `info`: a compressed answer would have another size and ETag.
        headers = {**self._files.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        chunk = self._files.cat_file(url, start=start, end=end, headers=headers, raise_for_status=keep)
        headers_received = answers[-1].headers
        size = headers_received.get("Content-Range", "").rpartition("/")[2] or str(len(chunk))
        version = headers_received.get("ETag") or headers_received.get("Last-Modified", "")
        if (size, version) != (str(stat.st_size), stat.etag):  # A server may tell less than it does on HEAD.
            self._check(url, stat, self.stat(url))
        if start and answers[-1].status != 206:
            raise range_error(url)
        return bytes(chunk)


class _GoogleClient(FsspecClient):
    """Asks Google Cloud Storage for the pinned generation."""

    def _read(self, url: str, start: int, end: int, stat: Stat) -> bytes:
        # Older releases of gcsfs take the argument, and ignore it.
        if not stat.generation or "generation" not in inspect.signature(self._files.url).parameters:
            return super()._read(url, start, end, stat)
        try:
            return bytes(
                self._files.cat_file(self._path(url), start=start, end=end, generation=stat.generation)
            )
        except FileNotFoundError:
            self._check(url, stat, self.stat(url))
            raise


class _AzureClient(FsspecClient):
    """Reads through adlfs's own Azure client, whose answers name their version."""

    def _read(self, url: str, start: int, end: int, stat: Stat) -> bytes:
        container, name, version = self._files.split_path(url)
        options = self._storage.options_for(url.partition("://")[0])
        timeouts = {key: options[key] for key in _AZURE_TIMEOUTS if options.get(key) is not None}

        async def read() -> bytes:
            blob = self._files.service_client.get_blob_client(container, name)
            answer = await blob.download_blob(start, end - start, version_id=version, **timeouts)
            self._check(url, stat, Stat(stat.st_size, answer.properties.etag))
            return bytes(await answer.readall())

        return bytes(fsspec.asyn.sync(self._files.loop, read))


class _HubClient(FsspecClient):
    """Reads a repository on the Hugging Face Hub. A branch is pinned to the commit that is first seen."""

    # A commit's listing never changes. Without it, huggingface_hub 0.x tells no version of a file.
    _KEEPS_LISTINGS = True

    def __init__(self, url: str, storage: Storage) -> None:
        super().__init__(url, storage)
        self._commits = Memo[str]()

    def put(self, url: str, file: Path) -> None:
        with self._translating_errors(url):
            self._files.put_file(str(file), url)
        self._commits.clear()

    def delete(self, url: str) -> None:
        with self._translating_errors(url):
            self._files.rm_file(url)
        self._commits.clear()

    def _read(self, url: str, start: int, end: int, stat: Stat) -> bytes:
        """Read by plain HTTP. The file system would first list the folder, and would add its own retries."""
        from huggingface_hub import get_session, hf_hub_url, utils

        file = self._files.resolve_path(url)
        address = hf_hub_url(
            file.repo_id,
            file.path_in_repo,
            repo_type=file.repo_type,
            revision=stat.commit,
            endpoint=self._files.endpoint,
        )
        headers = utils.build_hf_headers(token=self._files.token)  # type: ignore[attr-defined]
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        answer = get_session().get(address, headers=headers, timeout=self._storage.timeout)
        utils.hf_raise_for_status(answer)  # type: ignore[attr-defined]
        if start and answer.status_code != 206:
            raise range_error(url)
        return bytes(answer.content)

    def _stat(self, info: Mapping[str, Any]) -> Stat | None:
        """Add the commit, which `_path` put in the entry's name."""
        stat = super()._stat(info)
        return stat and stat._replace(commit=info["name"].partition("@")[2].partition("/")[0])

    def _path(self, url: str) -> str:
        """The file system's path for a URL, with the pinned commit instead of the branch."""
        from huggingface_hub import HfApi

        file = self._files.resolve_path(url)

        def find_commit() -> str:
            hub = HfApi(self._files.endpoint, self._files.token)
            timeout = self._storage.timeout
            found = hub.repo_info(
                file.repo_id, revision=file.revision, repo_type=file.repo_type, timeout=timeout
            )
            return str(found.sha)

        commit = self._commits.get((file.repo_type, file.repo_id, file.revision), find_commit)
        kind = "" if file.repo_type == "model" else f"{file.repo_type}s/"
        return f"{kind}{file.repo_id}@{commit}/{file.path_in_repo}".rstrip("/")


def fsspec_client(url: str, storage: Storage) -> FsspecClient:
    if url.startswith("hf://buckets/"):  # The Hub's buckets have no commits.
        return FsspecClient(url, storage)
    return _CLIENTS.get(url.partition("://")[0], FsspecClient)(url, storage)


_CLIENTS: dict[str, type[FsspecClient]] = {
    **dict.fromkeys(["http", "https"], _HttpClient),
    **dict.fromkeys(["gs", "gcs"], _GoogleClient),
    **dict.fromkeys(["az", "abfs", "abfss"], _AzureClient),
    "hf": _HubClient,
}
