"""Reading another loader's settings, so that each one is either used or reported."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from planfeed.formats.common.decode import ConfigValue, build
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.config.yaml_file import read_config_file

REQUIRED = object()  # as the default of a key that must be there


@dataclass(frozen=True)
class Unknown:
    """A value that only running the job would show. Reading it raises an error with this reason."""

    reason: str


def _unknowns_in(value: object) -> Iterator[Unknown]:
    if isinstance(value, Unknown):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _unknowns_in(item)


def read_plain(path: Path) -> Any:
    """A YAML or JSON file as plain dicts, lists and scalars."""
    return _typed({str(path): read_config_file(path)}, "", str(path), Any)


def _typed(values: Mapping[str, Any], path: str, key: str, kind: Any) -> Any:
    """Convert `values[key]` to `kind`, with the same rules and errors as for a planfeed config."""
    holder: Any = msgspec.defstruct("Holder", [("value", kind)], rename={"value": key})
    return build(holder, ConfigValue({key: values[key]}, path), {}).value


class Theirs:
    """A mapping of another loader's settings. It records which keys were read, so the rest get notes."""

    def __init__(self, values: object, path: str = "") -> None:
        self.path = path
        if isinstance(values, Unknown):
            raise PlanfeedError(f"{path}: {values.reason}")
        if not isinstance(values, dict):
            raise PlanfeedError(f"{path or 'The file'}: expected keys and values.")
        self._values = {key: value for key, value in values.items() if value is not None}
        self._read: dict[str, list[Theirs]] = {}  # each key that was read, with the sections opened in it

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def key_path(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def error(self, key: str, problem: str) -> PlanfeedError:
        return PlanfeedError(f"{self.key_path(key)}: {problem}")

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        """Read a key as the type `kind`. A missing key gives `default`, or an error if that is REQUIRED."""
        if key not in self and default is REQUIRED:
            raise self.error(key, "it is missing, and the config cannot be written without it.")
        if key not in self:
            return default
        if unknown := next(_unknowns_in(self._values[key]), None):
            raise self.error(key, unknown.reason)
        self.skip(key)
        return _typed(self._values, self.path, key, kind)

    def is_section(self, key: str) -> bool:
        return isinstance(self._values.get(key), dict)

    def skip(self, key: str) -> None:
        """Mark a key as read."""
        self._read[key] = []

    def renamed(self, keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
        """Read those of `keys` that are present. `keys` maps their name to our name and the type."""
        return {ours: self.take(key, kind) for key, (ours, kind) in keys.items() if key in self}

    def section(self, key: str) -> "Theirs":
        """The mapping under a key, which is empty if the key is missing."""
        self._read[key] = [Theirs(self._values.get(key, {}), self.key_path(key))]
        return self._read[key][0]

    def sections(self, key: str) -> list["Theirs"]:
        """The mappings in the list under a key."""
        items = self._values.get(key)
        if not isinstance(items, list) or not items:
            raise self.error(key, "expected a list of one or more items.")
        self._read[key] = [Theirs(item, f"{self.key_path(key)}[{i}]") for i, item in enumerate(items)]
        return self._read[key]

    def unread(self) -> Iterator[tuple[str, str]]:
        """Yield each unread key and its key path. Values are not given out: any might be a credential."""
        for key in self:
            if key not in self._read:
                yield key, self.key_path(key)
            for section in self._read.get(key, []):
                yield from section.unread()
