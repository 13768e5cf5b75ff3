"""JSON files that hold their own checksum, such as plan.json, shard.json and a lock."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.storage.locations import Location, retries_for
from planfeed.formats.storage.retry import CorruptError, rereading

T = TypeVar("T")


def encode_checked_json(value: msgspec.Struct) -> bytes:
    """Encode a struct as JSON, with a last key `checksum` that is the digest of the other keys."""
    body = json.loads(json.dumps(msgspec.to_builtins(value)))
    return json.dumps({**body, "checksum": digest_of(body)}, indent=1).encode() + b"\n"


def write_checked_json(path: Path, value: msgspec.Struct) -> None:
    path.write_bytes(encode_checked_json(value))


def read_checked_json(path: Location, kind: type[T], version: int, remedy: str) -> T:
    """Read a file of `write_checked_json`. Refuse one that is damaged or newer than `version`."""
    return rereading(lambda: _read_checked_json(path, kind, version, remedy), retries_for(path))


def _read_checked_json(path: Location, kind: type[T], version: int, remedy: str) -> T:
    with explaining("read", path):
        text = path.read_bytes()
    try:
        body = msgspec.convert(json.loads(text), dict[str, Any])
        found = body.get("format_version")
        if isinstance(found, int) and found > version:
            raise PlanfeedError(
                f"{path} has format version {found}, and this planfeed reads version {version}. "
                "Upgrade planfeed."
            )
        if body.pop("checksum", None) != digest_of(body):
            raise ValueError("it does not match its checksum")
        return msgspec.convert(body, kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise CorruptError(f"{path} is damaged or was edited: {error}. {remedy}") from error
