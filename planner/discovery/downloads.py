"""Fetching a named data set's file from a URL into the store.

This uses `urllib`, and not the storage layer: that needs aiohttp and a server that heeds ranges, and it takes
no signed URL.
"""

import http.client
import shutil
import urllib.error
import urllib.request
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.atomic import drafting, publish_folder
from planfeed.formats.storage.digests import file_digest
from planfeed.formats.storage.locations import Location, holds_login
from planfeed.planner.discovery.paths import without_secrets

_TIMEOUT = 60  # seconds without an answer


def download_first(url: str, names: Sequence[str], store: Store, key_path: str) -> Location:
    """Download the first of `names` that exists under a URL, unless the store already has that version."""
    scheme, _, rest = url.partition("://")
    if holds_login(scheme.lower(), rest):
        raise PlanfeedError(
            f"{key_path}: a login in the URL is not supported. Leave it out, or download the files."
        )
    shown = without_secrets(url).rstrip("/")
    statuses = set()
    for name in names:
        try:
            parts = urlsplit(url)
            address = parts._replace(path=quote(parts.path.rstrip("/"), "/%") + quote(f"/{name}")).geturl()
            with urllib.request.urlopen(address, timeout=_TIMEOUT) as response:
                return _save(response, f"{shown}/{name}", store)
        except (OSError, ValueError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError):
                error.close()
                if error.code in (403, 404):  # A bucket that may not be listed answers 403 for what it lacks.
                    statuses.add(str(error.code))
                    continue
            reason = str(error).replace(url.partition("?")[2] or "\0", "...")
            raise PlanfeedError(
                f"{key_path}: cannot fetch {shown}/{name}: {reason}. Check the URL and the network."
            ) from None
    raise PlanfeedError(
        f"{key_path}: {shown} has none of {', '.join(names)} (HTTP {'/'.join(sorted(statuses))}). "
        "Check the URL and `split`."
    )


def _save(response: http.client.HTTPResponse, url: str, store: Store) -> Location:
    name = url.rpartition("/")[2]
    downloads = store.root / "downloads"
    version = [response.headers.get(header) for header in ("ETag", "Last-Modified", "Content-Length")]

    def use_folder(identity: object) -> Location:
        key = digest_of(url, identity)
        store.use([f"downloads/{key}"])
        return downloads / key

    folder = use_folder(version)
    if (folder / name).is_file():
        return folder / name
    with explaining(f"download {url} to", downloads), drafting(store.drafts) as draft:
        with (draft / name).open("wb") as file:
            shutil.copyfileobj(response, file)
        if response.length:
            raise ValueError(f"the connection ended {response.length:,} bytes early")
        if not any(version[:2]):  # With no ETag and no date, only the content identifies the version.
            folder = use_folder(file_digest(draft / name))
        publish_folder(draft, folder, name)
    return folder / name
