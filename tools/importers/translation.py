"""Writing a config from another loader's settings, with a note for each setting that is not carried over."""

import os
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.locations import url_scheme
from planfeed.planner.config.parse import parse_config
from planfeed.planner.discovery.paths import local_path, matches
from planfeed.tools.importers.their_settings import Theirs
from planfeed.tools.output_kinds import CONFIG, CONFIG_START
from planfeed.tools.outputs import writing
from planfeed.tools.text import printable

_WIDTH = 110  # of a config's lines
NEW_ORDER = (
    "planfeed has its own shuffle, so this config is for a new run. Seeking to the step of a run that the "
    "other loader began would repeat data that it has seen, and miss other data."
)
NOT_DATA = "These concern the trainer, not the data."
ONLY_SPEED = "Speed and caching change no batch."
_NO_EQUIVALENT = "Not carried over: the importer knows no equivalent. Check that no data depends on it."


class Translation:
    """A config that is being written from `file`. It collects the notes, and rewrites paths for `output`."""

    def __init__(self, file: Path, output: Path | None) -> None:
        self.file = file
        self._folder = output.absolute().parent.resolve() if output else None
        self._notes: dict[str, dict[str, None]] = {}  # each note's key paths, as an ordered set

    def note(self, key_path: str, text: str) -> None:
        self._notes.setdefault(text, {})[key_path] = None

    def note_unread(self, theirs: Theirs, reasons: Mapping[str, str]) -> None:
        """Add a note for each unread key. `reasons` maps a pattern of keys to why they are left out."""
        for key, key_path in theirs.unread():
            known = (why for keys, why in reasons.items() if re.fullmatch(keys, key))
            self.note(key_path, next(known, _NO_EQUIVALENT))

    def notes(self) -> list[str]:
        return [printable(f"{', '.join(key_paths)}: {text}") for text, key_paths in self._notes.items()]

    def find(self, uri: str) -> Path | None:
        """Look for a path from the working folder, as their loader does, and then from the imported file."""
        for base in Path.cwd(), self.file.absolute().parent:
            try:
                path = local_path(uri, base)
                if os.path.exists(path) or matches(path, base, ""):
                    return path
            except PlanfeedError:
                continue
        return None

    def path(self, uri: str, key_path: str) -> str:
        """Rewrite one of their paths or URLs for the config. A URL loses what may be credentials."""
        if url_scheme(uri) not in (None, "file"):
            # A password may hold a slash. Without one, an @ after the first slash is part of the path.
            bare = re.sub(r"(?<=://)(?:[^/@:]*:(?!\d+/).*|[^/]*)@", "", uri, count=1)
            bare = re.sub(r"\?.*=.*", "", bare)
            if bare != uri:
                self.note(key_path, "The URL's user and query are left out, since they may be credentials.")
            self.note(key_path, "A URL, kept as it is. Give its login in `storage`.")
            return bare
        if not (path := self.find(uri)):
            path = local_path(uri, Path.cwd())
            self.note(key_path, "Nothing is there now. Relative paths were taken from the working folder.")
        if uri.startswith(("/", "~", "file://")):
            return uri
        # A config on standard output may be saved in any folder, so its paths are absolute.
        written = os.path.relpath(path, self._folder) if self._folder else str(path)
        return f"./{written}" if written.startswith("~") else written

    def name_or_path(self, name: str, key_path: str) -> str:
        """Keep a name on the Hugging Face hub as it is, and rewrite a path."""
        is_path = url_scheme(name) or name.startswith((".", "/", "~")) or self.find(name)
        return self.path(name, key_path) if is_path else name

    def text(self, config: Mapping[str, Any]) -> str:
        """The config as YAML, under the notes as comments."""
        title = printable(f"{CONFIG_START}{self.file.name}. What differs, or has no equivalent:")
        comments = []
        for note in self.notes():
            comments += textwrap.wrap(
                note, _WIDTH - len("# "), initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
            )
        body = yaml.dump(config, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=_WIDTH)
        return "\n".join([title, *(f"# {line}" for line in comments), "", body])


def import_config(
    file: Path, output: Path | None, translate: Callable[[Translation], dict[str, Any]], *, force: bool
) -> tuple[str, list[str]]:
    """Translate a file, and write the config to `output` if given. Returns the config's text and notes."""
    if output and output.resolve() == file.resolve():
        raise PlanfeedError(f"{output} is the file to import. Write the config to another.")
    if output and output.suffix.lower() == ".json":
        raise PlanfeedError(f"The config is YAML, with comments. Name it so, not {output}.")
    translation = Translation(file, output)
    config = translate(translation)
    try:
        parse_config(config, {})
    except PlanfeedError as error:
        raise PlanfeedError(f"{file} gives a config that cannot be planned. {error}") from error
    text = translation.text(config)
    if output:
        with writing(output, CONFIG, force=force) as path:
            path.write_text(text, "utf-8")
    return text, translation.notes()


class _Dumper(yaml.SafeDumper):
    """Writes a repeated value out again, and not as an alias."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def names_for(paths: Sequence[str]) -> list[str]:
    """Names for sources: the shortest endings that tell their paths apart.

    >>> names_for(["a/web/text", "a/code/text"]), names_for(["a/web", "a/web"])
    (['web_text', 'code_text'], ['web_0', 'web_1'])
    """
    parts = [re.findall(r"[^/]+", path) or ["data"] for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["_".join(each[-depth:]) for each in parts]
        if len(set(names)) == len(paths):
            return names
    return [f"{each[-1]}_{number}" for number, each in enumerate(parts)]
