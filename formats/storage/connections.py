"""Which client serves a URL. A client is made when it is first needed, and then shared."""

import dataclasses
import os
import threading
import warnings
import weakref
from importlib.util import find_spec

from planfeed.formats.storage.client import Client, UnreachableError
from planfeed.formats.storage.settings import Storage

# Arguments of s3fs and botocore, which users put in `options` out of habit, and the settings for them.
_S3_OPTIONS = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "profile": "credentials",
    "endpoint_url": "base_url",
    "region_name": "region",
    "use_ssl": "base_url",
    "config_kwargs": "proxy",
    "proxies": "proxy",
    "verify": "ca_bundle",
    "ca_bundle": "ca_bundle",
    "requester_pays": "requester_pays",
    "s3_additional_kwargs": "requester_pays",
}
_GCSFS_OPTIONS = ("endpoint_url", "requester_pays")

# Both are keyed by process id, since connections and locks do not survive a fork.
_clients: dict[tuple[int, str, Storage | int], Client] = {}
_locks: dict[int, threading.Lock] = {}


def client_for(url: str, storage: Storage) -> Client:
    server = "s3" if url.startswith("s3://") else "/".join(url.split("/", 3)[:3])
    # A client of the hub keeps to one commit. So each run, which has its own `Storage`, gets its own client.
    is_for_one_run = url.startswith("hf://")
    key = (os.getpid(), server, id(storage) if is_for_one_run else storage)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _clients:
            _clients[key] = _connect(url, dataclasses.replace(storage))
            if is_for_one_run:
                weakref.finalize(storage, _clients.pop, key)
        return _clients[key]


def _connect(url: str, storage: Storage) -> Client:
    if not url.startswith("s3://"):
        from planfeed.formats.storage.services import fsspec_client

        _warn_of_s3_settings(url, storage)
        return fsspec_client(url, storage)
    _check_s3_options(url, storage)
    if not (storage.access_key_id or storage.anonymous or storage.credentials):
        raise UnreachableError(
            f"{url} needs a login, and `storage` gives none. Set `access_key_id` and `secret_access_key`, "
            "`credentials: environment` for the usual AWS chain, or `anonymous: true`. A command takes "
            "them as --storage credentials=environment, or from a config as --storage run.yaml."
        )
    try:
        from planfeed.formats.storage.s3_client import S3Client
    except ModuleNotFoundError as error:
        raise UnreachableError(f"{url} needs botocore. Run `pip install 'planfeed[s3]'`.") from error
    return S3Client(storage)


def _check_s3_options(url: str, storage: Storage) -> None:
    """Refuse `options` meant for S3, which ignores them. Warn of any that may be another scheme's."""
    names = storage.options_for("s3").keys()
    elsewhere = "If it is for another scheme, put it under that, as in `options: {gs://: {...}}`."
    for name in names:
        may_be_for_gcsfs = name in _GCSFS_OPTIONS and find_spec("gcsfs")
        if name in _S3_OPTIONS and not may_be_for_gcsfs:
            raise UnreachableError(
                f"storage.options.{name} is not heeded for {url}. See `storage.{_S3_OPTIONS[name]}`. "
                + elsewhere
            )
    remedy = (
        "S3's settings, such as `base_url`, `requester_pays`, `proxy` and `ca_bundle`, go beside `options`."
    )
    if "s3://" in storage.options:
        raise UnreachableError(f"storage.options is not heeded for {url}. {remedy}")
    if names:
        warnings.warn(f"storage.options is not heeded for s3:// URLs. {remedy} {elsewhere}", stacklevel=1)


def _warn_of_s3_settings(url: str, storage: Storage) -> None:
    """Warn of settings that only S3 uses, unless this URL's scheme has options of its own."""
    scheme = url.partition("://")[0]
    for name in "requester_pays", "proxy", "ca_bundle":
        if getattr(storage, name) and f"{scheme}://" not in storage.options:
            warnings.warn(
                f"storage.{name} is heeded only for s3:// URLs. Give the file system of {scheme}:// its own "
                f"arguments, or none, as `options: {{{scheme}://: {{...}}}}`.",
                stacklevel=1,
            )
