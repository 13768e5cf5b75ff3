"""How to reach object storage. Nothing comes from the environment unless a value asks for it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from planfeed.formats.common.decode import ConfigValue, build, expand_variables, fields
from planfeed.formats.errors import PlanfeedError

_SECRET_NAME = re.compile("pass|secret|token|key|auth", re.IGNORECASE)
_SHORTEST_UNNAMED_SECRET = 8  # characters. To hide shorter texts would garble messages.
_Text = Annotated[str, Meta(min_length=1)]
_Switch = Annotated[bool, Meta(extra={"or_digit": True})]  # Environment variables often hold 1 or 0.
_Arguments = Annotated[dict[str, Any], Meta(extra={"as_given": True})]  # A library may take any object.


@dataclass(frozen=True, kw_only=True)
class Storage:
    """The `storage` settings of a config or a loader. docs/storage.md explains each key."""

    base_url: _Text | None = None
    region: _Text | None = None
    access_key_id: _Text | None = field(default=None, repr=False)
    secret_access_key: _Text | None = field(default=None, repr=False)
    session_token: _Text | None = field(default=None, repr=False)
    virtual_hosted_style: _Switch = False
    anonymous: _Switch = False
    credentials: Literal["environment"] | None = None
    requester_pays: _Switch = False
    proxy: _Text | None = field(default=None, repr=False)  # It may hold a password.
    ca_bundle: _Text | None = None
    retries: Annotated[int, Meta(ge=0, le=1000)] = 8
    timeout: Annotated[float, Meta(gt=0, le=86_400, extra={"unit": "seconds"})] = 30.0
    options: _Arguments = field(default_factory=dict, repr=False, hash=False)

    def options_for(self, scheme: str) -> dict[str, Any]:
        """Arguments for a scheme's file system: those for any scheme, and those under `scheme://`."""
        shared = {name: value for name, value in self.options.items() if not name.endswith("://")}
        return shared | dict(self.options.get(f"{scheme}://", {}))

    def without_secrets(self, text: str) -> str:
        """Mask the secrets in a message. Servers and libraries may quote what they were sent."""
        secrets = [self.access_key_id, self.secret_access_key, self.session_token, *_secrets_in(self.options)]
        secrets += re.findall("://(.*)@", self.proxy or "")
        # The longest first: one may hold another, as `minio-secret` does `minio`.
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***").replace(repr(secret)[1:-1], "***")
        return text


def _secrets_in(value: Any, name: str = "") -> list[str]:
    """List the options' values that may be secrets: all but short ones under a harmless name."""
    if isinstance(value, Mapping):
        return [found for key, each in value.items() for found in _secrets_in(each, str(key))]
    if isinstance(value, list | tuple):
        return [found for each in value for found in _secrets_in(each, name)]
    text = "" if isinstance(value, bool | None) else str(value)
    return [text] if len(text) >= _SHORTEST_UNNAMED_SECRET or _SECRET_NAME.search(name) else []


def storage_from(given: Storage | Mapping[str, Any] | None) -> Storage:
    """Check a user's settings. No error quotes a value, since any may be a misplaced secret."""
    if isinstance(given, Storage):
        return given
    if not isinstance(given, Mapping | None):
        raise PlanfeedError("storage: expected keys and values, such as {credentials: environment}.")
    values = {
        name: _expanded(entry.value, entry.path)
        for name, entry in ConfigValue(given or {}, "storage", is_secret=True).entries().items()
        if entry.value is not None or name not in fields(Storage)  # A null stands for the default.
    }
    storage = build(Storage, ConfigValue(values, "storage", is_secret=True), {})
    if (storage.access_key_id is None) != (storage.secret_access_key is None) or (
        storage.session_token and not storage.access_key_id
    ):
        raise PlanfeedError("storage: a login needs both `access_key_id` and `secret_access_key`.")
    logins = [f"`{name}`" for name in ("access_key_id", "anonymous", "credentials") if getattr(storage, name)]
    if len(logins) > 1:
        raise PlanfeedError(f"storage: {' and '.join(logins)} exclude each other. Keep one.")
    if storage.base_url and not re.fullmatch(r"https?://[^\s@?#/][^\s@?#]*", storage.base_url):
        raise PlanfeedError(
            "storage.base_url: expected http:// or https:// and a host, with no login or query."
        )
    if storage.proxy and not re.fullmatch(r"https?://[^\s/]+/?", storage.proxy):
        raise PlanfeedError(
            "storage.proxy: expected http:// or https:// and a host, such as http://proxy:3128."
        )
    if any(name.endswith("://") and not isinstance(each, Mapping) for name, each in storage.options.items()):
        raise PlanfeedError("storage.options: expected keys and values under a scheme, such as gs://.")
    return storage


def _expanded(value: Any, key_path: str) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _expanded(each, key_path) for name, each in value.items()}
    # A secret that was read from a file often ends in a newline, which no header may hold.
    return expand_variables(str(value), key_path).strip() if isinstance(value, str) else value
