"""Turning another loader's settings into a config, so that each is either used or reported."""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml

from planfeed.formats.common.decode import ConfigValue, build
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.locations import url_scheme
from planfeed.planner.config.yaml_file import read_config_file
from planfeed.planner.discovery.paths import local_path, matches
from planfeed.tools.text import printable

REQUIRED = object()  # as a default
_WIDTH = 110  # of a config's lines
NEW_ORDER = "planfeed has its own shuffle, so the order of records differs."
NOT_DATA = "These concern the trainer, not the data."
ONLY_SPEED = "Speed and caching change no batch."
_NO_EQUIVALENT = "Not carried over: the importer knows no equivalent. Check that no data depends on it."


@dataclass(frozen=True)
class Unknown:
    """A value that only running the job would show. It is an error once it is needed."""

    reason: str


def _unknowns_in(value: object) -> Iterator[Unknown]:
    if isinstance(value, Unknown):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _unknowns_in(item)


def read_plain(path: Path) -> Any:
    return _typed({str(path): read_config_file(path)}, "", str(path), Any)


def _typed(values: Mapping[str, Any], path: str, key: str, kind: Any) -> Any:
    """One value, read by the rules of a config's own."""
    holder: Any = msgspec.defstruct("Holder", [("value", kind)], rename={"value": key})
    return build(holder, ConfigValue({key: values[key]}, path), {}).value


class Theirs:
    """Some of their settings, which remember what has been read."""

    def __init__(self, values: object, path: str = "") -> None:
        self.path = path
        if isinstance(values, Unknown):
            raise PlanfeedError(f"{path}: {values.reason}")
        if not isinstance(values, dict):
            raise PlanfeedError(f"{path or 'The file'}: expected keys and values.")
        self._values = {key: value for key, value in values.items() if value is not None}
        self._read: dict[str, list[Theirs]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def place(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def error(self, key: str, problem: str) -> PlanfeedError:
        return PlanfeedError(f"{self.place(key)}: {problem}")

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        if key not in self and default is REQUIRED:
            raise self.error(key, "it is missing, and the config cannot be written without it.")
        if key not in self:
            return default
        if unknown := next(_unknowns_in(self._values[key]), None):
            raise self.error(key, unknown.reason)
        self.skip(key)
        return _typed(self._values, self.path, key, kind)

    def has_keys(self, key: str) -> bool:
        return isinstance(self._values.get(key), dict)

    def skip(self, key: str) -> None:
        self._read[key] = []

    def renamed(self, keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
        """Those that are present, each under our name for it and with its type."""
        return {ours: self.take(key, kind) for key, (ours, kind) in keys.items() if key in self}

    def section(self, key: str) -> "Theirs":
        self._read[key] = [Theirs(self._values.get(key, {}), self.place(key))]
        return self._read[key][0]

    def sections(self, key: str) -> list["Theirs"]:
        items = self._values.get(key)
        if not isinstance(items, list) or not items:
            raise self.error(key, "expected a list of one or more items.")
        self._read[key] = [Theirs(item, f"{self.place(key)}[{i}]") for i, item in enumerate(items)]
        return self._read[key]

    def unread(self) -> Iterator[tuple[str, str]]:
        """Keys with their places. Their values stay here: any might be a credential."""
        for key in self:
            if key not in self._read:
                yield key, self.place(key)
            for section in self._read.get(key, []):
                yield from section.unread()


class Translation:
    """The notes of a config that is being written, and the places that its paths concern."""

    def __init__(self, file: Path, output: Path | None) -> None:
        self.file = file
        self._folder = output.absolute().parent.resolve() if output else None
        self._notes: dict[str, dict[str, None]] = {}  # the places that each text is about, in order

    def note(self, place: str, text: str) -> None:
        self._notes.setdefault(text, {})[place] = None

    def note_unread(self, theirs: Theirs, reasons: Mapping[str, str]) -> None:
        """`reasons` says, for patterns of keys, why they are not carried over."""
        for key, place in theirs.unread():
            known = (why for keys, why in reasons.items() if re.fullmatch(keys, key))
            self.note(place, next(known, _NO_EQUIVALENT))

    def notes(self) -> list[str]:
        return [printable(f"{', '.join(places)}: {text}") for text, places in self._notes.items()]

    def find(self, uri: str) -> Path | None:
        """What a path leads to: from the working folder, as in their loader, or else from the file."""
        for base in Path.cwd(), self.file.absolute().parent:
            try:
                path = local_path(uri, base)
                if os.path.exists(path) or matches(path, base, ""):
                    return path
            except PlanfeedError:
                continue
        return None

    def path(self, uri: str, place: str) -> str:
        """A path or URL of theirs, as the config must write it."""
        if url_scheme(uri) not in (None, "file"):
            # A password may hold a slash. Without one, an @ after the first slash is part of the path.
            bare = re.sub(r"(?<=://)(?:[^/@:]*:(?!\d+/).*|[^/]*)@", "", uri, count=1)
            bare = re.sub(r"\?.*=.*", "", bare)
            if bare != uri:
                self.note(place, "The URL's user and query are left out, since they may be credentials.")
            self.note(place, "A URL, kept as it is. Give its login in `storage`.")
            return bare
        if not (path := self.find(uri)):
            path = local_path(uri, Path.cwd())
            self.note(place, "Nothing is there now. Relative paths were taken from the working folder.")
        if uri.startswith(("/", "~", "file://")):
            return uri
        # Standard output may end up in any folder.
        written = os.path.relpath(path, self._folder) if self._folder else str(path)
        return f"./{written}" if written.startswith("~") else written

    def name_or_path(self, name: str, place: str) -> str:
        is_path = url_scheme(name) or name.startswith((".", "/", "~")) or self.find(name)
        return self.path(name, place) if is_path else name

    def text(self, config: Mapping[str, Any]) -> str:
        comments = [printable(f"Imported from {self.file.name}. What differs, or has no equivalent:")]
        for note in self.notes():
            comments += textwrap.wrap(
                note, _WIDTH - len("# "), initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
            )
        body = yaml.dump(config, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=_WIDTH)
        return "".join(f"# {line}\n" for line in comments) + "\n" + body


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def names_for(paths: Sequence[str]) -> list[str]:
    """Names for sources: the shortest endings that tell their paths apart.

    >>> names_for(["a/web/text", "a/code/text"]), names_for(["a/web", "a/web"])
    (['web_text', 'code_text'], ['web_0', 'web_1'])
    """
    parts = [re.findall(r"[^/]+", path) or ["data"] for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["_".join(each[-depth:]) for each in parts])) == len(paths):
            return names
    return [f"{each[-1]}_{number}" for number, each in enumerate(parts)]
