"""S3, through botocore.

s3fs is not used because its range reads neither pin an ETag nor return the bytes that arrived before a
connection broke.
"""

import base64
import hashlib
import json
import logging
import os
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import botocore.session
import urllib3
from botocore import exceptions, parsers
from botocore.config import Config

from planfeed.formats.common.stopping import raise_if_stopped
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.client import (
    Body,
    LoginError,
    MissingError,
    NoBucketError,
    RefusedError,
    Stat,
    TransientError,
    UnreachableError,
    changed_error,
    range_error,
)
from planfeed.formats.storage.retry import retrying
from planfeed.formats.storage.settings import Storage

_CONNECTIONS = 128
_CHUNK_BYTES = 1 << 18
_PART_BYTES = 64 << 20  # of a multipart upload
_MOST_PARTS = 10_000  # S3's limit
# Codes that are worth a retry, whatever their HTTP status: a bad transfer, throttling, colliding writes.
_TRANSIENT_CODES = {
    *("BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch"),
    *("IDPCommunicationError", "RequestTimeout", "RequestTimeoutException"),
    *("BandwidthLimitExceeded", "RequestLimitExceeded", "RequestThrottled", "RequestThrottledException"),
    *("SlowDown", "ThrottledException", "Throttling", "ThrottlingException", "TooManyRequestsException"),
    *("ConditionalRequestConflict", "OperationAborted", "PriorRequestNotComplete"),
}
_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "InvalidToken", "TokenRefreshRequired"}
_WRONG_KEY_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch"}
_TRANSIENT_ERRORS = (
    *(exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError),
    *(parsers.ResponseParserError, urllib3.exceptions.HTTPError),
)
_PROVIDER_ERRORS = (
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
    exceptions.NoCredentialsError,
    json.JSONDecodeError,  # A `credential_process` printed something else.
    RuntimeError,  # A renewal gave a login that had expired.
)
# At the first request these are the user's mistakes. After a login has worked, they mean that its files are
# being rotated, so they are retried.
_PROFILE_ERRORS = (
    exceptions.ConfigParseError,
    exceptions.PartialCredentialsError,
    exceptions.ProfileNotFound,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)


class _StaleLoginError(RefusedError):
    """The server does not accept the login itself, whatever its rights."""


class _UnexplainedError(Exception):
    """A refusal of HEAD. It has no body, so only a GET can tell throttling from an expired login."""


class S3Client:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._current: Any = None  # botocore's client. It is dropped when its login fails.
        self._lock = threading.Lock()
        self._has_logged_in = False
        for name in "auth", "endpoint", "hooks", "parsers":
            logging.getLogger(f"botocore.{name}").addFilter(self._hide_secrets)

    def stat(self, url: str) -> Stat:
        try:
            answer = self._object_request("head_object", url)
        except _UnexplainedError:
            answer = self._object_request("get_object", url)
            answer["Body"].close()
        return Stat(_length(url, answer), answer.get("ETag", ""))

    def list(self, url: str, *, deep: bool, page: str | None) -> tuple[dict[str, Stat | None], str | None]:
        key = _split(url)[1]
        prefix = f"{key}/" if key else ""
        asked = {"Delimiter": None if deep else "/", "ContinuationToken": page}
        given = {name: value for name, value in asked.items() if value}
        answer = self._request("list_objects_v2", url, Prefix=prefix, **given)
        try:
            found: dict[str, Stat | None] = {
                **{each["Prefix"].removesuffix("/"): None for each in answer.get("CommonPrefixes", [])},
                **{
                    each["Key"]: Stat(each["Size"], each.get("ETag", ""), modified=_time_of(each))
                    for each in answer.get("Contents", [])
                },
            }
            following = answer["NextContinuationToken"] if answer["IsTruncated"] else None
        except KeyError as error:
            raise TransientError(f"its listing lacks {error}") from None
        # A key that ends in a slash is how consoles mark a folder.
        return {name[len(prefix) :]: stat for name, stat in found.items() if name[-1:] != "/"}, following

    def get(self, url: str, start: int, end: int | None, pinned: Stat | None) -> Body:
        asked = {"IfMatch": pinned.etag} if pinned and pinned.etag else {}
        if start or end is not None:
            asked["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        answer = self._object_request("get_object", url, **asked)
        part = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.get("ContentRange", ""))
        try:
            stat = Stat(int(part[2]) if part else _length(url, answer), answer.get("ETag", ""))
            if (int(part[1]) if part else 0) != start:
                raise range_error(url)
        except PlanfeedError:
            answer["Body"].close()
            raise
        # An ETag is an MD5 only for a single-part upload without KMS, and never in a directory bucket.
        is_plain = answer.get("ServerSideEncryption", "AES256") == "AES256" and not _is_directory_bucket(url)
        md5 = re.fullmatch(r'"?([0-9a-f]{32})"?', stat.etag)
        return Body(stat, md5[1] if md5 and is_plain else None, self._chunks(url, answer["Body"]))

    def put(self, url: str, file: Path) -> None:
        size = max(_PART_BYTES, -(-file.stat().st_size // _MOST_PARTS))
        if file.stat().st_size <= size:
            whole = file.read_bytes()
            self._object_request("put_object", url, Body=whole, **_checksum(url, whole))
            return
        algorithm = {"ChecksumAlgorithm": "CRC32"} if _is_directory_bucket(url) else {}
        upload = self._object_request("create_multipart_upload", url, **algorithm)["UploadId"]
        parts = []
        call = partial(self._object_request, url=url, UploadId=upload)
        try:
            with file.open("rb") as source:
                for number, data in enumerate(iter(partial(source.read, size), b""), 1):
                    raise_if_stopped()
                    checksum = _checksum(url, data)
                    send = partial(call, "upload_part", PartNumber=number, Body=data, **checksum)
                    etag = retrying(send, f"write {url}", self._storage)["ETag"]
                    parts.append({"PartNumber": number, "ETag": etag, **(checksum if algorithm else {})})
            call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except BaseException:
            with suppress(PlanfeedError, TransientError):  # Parts that are left are billed for good.
                call("abort_multipart_upload")
            raise

    def delete(self, url: str) -> None:
        self._object_request("delete_object", url)

    def _object_request(self, operation: str, url: str, **arguments: Any) -> Any:
        key = _split(url)[1]
        if not key:
            raise MissingError(f"{url} is a bucket, not a file.")
        return self._request(operation, url, Key=key, **arguments)

    def _request(self, operation: str, url: str, **arguments: Any) -> Any:
        if self._storage.requester_pays:
            arguments["RequestPayer"] = "requester"
        with self._translating_errors(url):
            client = self._client
        try:
            with self._translating_errors(url):
                answer = getattr(client, operation)(Bucket=_split(url)[0], **arguments)
        except (LoginError, _StaleLoginError):
            if self._current is client:  # Else another thread has replaced it.
                self._current = None
            raise
        self._has_logged_in = True
        return answer

    @property
    def _client(self) -> Any:
        with self._lock:
            client = self._current = self._current or _connect(self._storage)
        return client

    def _chunks(self, url: str, body: Any) -> Iterator[bytes]:
        try:
            with self._translating_errors(url):
                # If the connection stalls, `read` would discard the bytes of the chunk that had arrived.
                yield from iter(partial(body._raw_stream.read1, _CHUNK_BYTES), b"")
        finally:
            body.close()

    @contextmanager
    def _translating_errors(self, url: str) -> Iterator[None]:
        """Translate botocore's errors into those of client.py. They are not chained: they may quote a key."""
        try:
            yield
        except exceptions.ClientError as error:
            failure = _failure(url, error, self._storage)
            if isinstance(failure, _StaleLoginError) and self._storage.credentials and self._has_logged_in:
                failure = LoginError(
                    f"its login has expired or was withdrawn ({_status_text(error, self._storage)})"
                )
            raise failure from None
        except (*_TRANSIENT_ERRORS, exceptions.BotoCoreError, ValueError, RuntimeError) as error:
            reason = self._storage.without_secrets(str(error)).split(": Bucket name must")[0].rstrip(".\n")
            if self._is_login_fault(error):
                raise LoginError(reason) from None
            if "CERTIFICATE_VERIFY_FAILED" in reason:
                raise UnreachableError(
                    f"Cannot use {url}: {reason}. For a private authority, set `storage.ca_bundle`."
                ) from None
            if isinstance(error, _TRANSIENT_ERRORS):
                raise TransientError(reason) from None
            raise PlanfeedError(f"Cannot use {url}: {reason}. Check it, and `storage`.") from None

    def _is_login_fault(self, error: Exception) -> bool:
        if self._storage.credentials is None:
            return False
        return isinstance(error, _PROVIDER_ERRORS) or (
            self._has_logged_in and isinstance(error, _PROFILE_ERRORS)
        )

    def _hide_secrets(self, record: logging.LogRecord) -> bool:
        record.msg = self._storage.without_secrets(record.getMessage())
        record.args = None
        return True


def _connect(storage: Storage) -> Any:
    """Make a botocore client. Its session is new, so it reads the environment's login afresh."""
    ignores_environment = storage.credentials is None
    style = "virtual" if storage.virtual_hosted_style else "path" if storage.base_url else "auto"
    proxies = {"http": storage.proxy, "https": storage.proxy} if storage.proxy else {}
    config = Config(
        signature_version=botocore.UNSIGNED if storage.anonymous else None,  # S3 Express has its own.
        s3={"addressing_style": style},
        connect_timeout=storage.timeout,
        read_timeout=storage.timeout,
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=_CONNECTIONS,
        # Many servers refuse botocore's own checksums. Uploads carry an MD5 instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        ignore_configured_endpoint_urls=ignores_environment or None,
        proxies=proxies if proxies or ignores_environment else None,
    )
    ca_bundle = storage.ca_bundle and os.path.expanduser(storage.ca_bundle)
    if ca_bundle and not os.path.isfile(ca_bundle):
        raise UnreachableError(f"storage.ca_bundle: {ca_bundle} is not a file. Give the path of a PEM file.")
    session = _session(ignores_environment)
    if not ignores_environment and session.get_credentials() is None:
        raise exceptions.NoCredentialsError
    return session.create_client(
        "s3",
        region_name=storage.region or ("us-east-1" if ignores_environment else None),
        endpoint_url=storage.base_url,
        verify=ca_bundle,
        aws_access_key_id=storage.access_key_id,
        aws_secret_access_key=storage.secret_access_key,
        aws_session_token=storage.session_token,
        config=config,
    )


def _session(ignores_environment: bool) -> Any:
    """Make a botocore session. If it ignores the environment, it reads no variable and no AWS file."""
    variables = botocore.session.Session.SESSION_VARIABLES if ignores_environment else {}
    return botocore.session.Session(
        {
            name: (None, None, os.devnull if name.endswith("_file") else default, convert)
            for name, (_, _, default, convert) in variables.items()
        }
    )


def _status_and_code(error: Any) -> tuple[int, str]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = error.response.get("Error", {}).get("Code") or ""
    return status, "" if code == str(status) else code


def _status_text(error: Any, storage: Storage) -> str:
    return storage.without_secrets("HTTP {} {}".format(*_status_and_code(error)).strip())


def _failure(url: str, error: Any, storage: Storage) -> Exception:
    """Choose the exception for a server's error response."""
    status, code = _status_and_code(error)
    said = _status_text(error, storage)
    if error.operation_name == "HeadObject" and status in (400, 403, 409):
        return _UnexplainedError()
    if status >= 500 or status in (408, 429) or code in _TRANSIENT_CODES:
        return TransientError(said)
    if status == 404:
        if code == "NoSuchBucket":
            return NoBucketError(f"{url} does not exist, nor does its bucket.")
        return MissingError(f"{url} does not exist.")
    if status == 412:
        return changed_error(url)
    if status == 416:
        return PlanfeedError(f"{url} is shorter than it should be. Put back the whole file.")
    if code in _EXPIRED_CODES:
        return _StaleLoginError(
            f"The login for {url} has expired or is not valid ({said}). Renew it and resume. With "
            "`credentials: environment`, a role or a profile renews itself."
        )
    if status in (401, 403):
        return (_StaleLoginError if code in _WRONG_KEY_CODES else RefusedError)(
            f"Access to {url} was refused ({said}). Check the login in `storage`, its rights, and "
            "whether the bucket needs `requester_pays`. A bucket that may not be listed says the same of a "
            "file that it lacks."
        )
    message = storage.without_secrets(error.response.get("Error", {}).get("Message") or "").rstrip(".")
    return PlanfeedError(f"Cannot use {url}: {said} {message}. Check it, and `storage`.")


def _time_of(entry: dict[str, Any]) -> float | None:
    return entry["LastModified"].timestamp() if "LastModified" in entry else None


def _length(url: str, answer: dict[str, Any]) -> int:
    if "ContentLength" not in answer:
        raise PlanfeedError(
            f"The server of {url} does not tell its size, as when it decompresses an object that is stored "
            "with `Content-Encoding: gzip`. Upload it again without that: planfeed reads gzip files itself."
        )
    return int(answer["ContentLength"])


def _is_directory_bucket(url: str) -> bool:
    """Whether a URL is in a bucket of S3 Express."""
    return _split(url)[0].endswith("--x-s3")


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _checksum(url: str, data: bytes) -> dict[str, str]:
    """The argument by which the server checks an upload. Directory buckets take no MD5."""
    if _is_directory_bucket(url):
        return {"ChecksumCRC32": base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()}
    return {"ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}
