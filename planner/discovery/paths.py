"""From the paths, folders and globs of a config to files, in the same order on every machine."""

import os
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.storage.locations import Location, location, url_scheme
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import Storage
from planfeed.planner.discovery.globs import Glob
from planfeed.planner.discovery.remote_paths import candidates, glob_root, is_planfeed_folder

L = TypeVar("L", bound=Location)

# Markers such as `_SUCCESS`, hidden files, and what Windows leaves in folders.
_HIDDEN = re.compile(r"[._]|~\$|(thumbs\.db|desktop\.ini)$", re.IGNORECASE)


def local_path(uri: str, base: Path) -> Path:
    """The path of something that must be local, such as a config. A URL is refused."""
    if url_scheme(uri) not in (None, "file"):
        raise PlanfeedError(f"{without_secrets(uri)} must be a local path, not a URL. Download it.")
    path = location(uri, base, Storage())
    assert isinstance(path, Path)
    return path


def without_secrets(uri: str) -> str:
    """A URI without its login, and for HTTP without its query, which may hold a signature.

    >>> without_secrets("https://me:key@host/data?signature=1"), without_secrets("s3://data/part-?.jsonl")
    ('https://host/data', 's3://data/part-?.jsonl')
    """
    uri = re.sub(r"(?<=://)[^/]*@", "", uri, count=1)
    return re.sub(r"[?#].*", "", uri) if url_scheme(uri) in ("http", "https") else uri


def is_hidden(name: str) -> bool:
    return bool(_HIDDEN.match(name))


def matches(path: Location, base: Path, key_path: str) -> list[Location]:
    """The files that a path, a folder, a glob or the prefix of a Megatron pair stands for, sorted."""
    found: list[Location] = [*(_remote_matches(path) if isinstance(path, Remote) else _local_matches(path))]
    if not found:
        advice = "Check the URL." if isinstance(path, Remote) else f"Relative paths start at {base}."
        if isinstance(path, Path) and (form := _form_that_matches(path)):
            advice = f"One would with its accents in Unicode's form {form}. Copy the name from a listing."
        raise PlanfeedError(f"{key_path}: no file matches {path}. {advice}")
    return in_order(found)


def _form_that_matches(path: Path) -> str | None:
    """The Unicode normal form in which a path would match a file, if there is one.

    An accented letter has two encodings that look alike, and Linux takes them for different names.
    """
    for form in ("NFC", "NFD"):
        other = Path(unicodedata.normalize(form, str(path)))
        if other != path and _local_matches(other):
            return form
    return None


def _local_matches(path: Path) -> list[Path]:
    if os.path.lexists(path):
        return _walk(path) if os.path.isdir(path) else [path]
    if os.path.isfile(f"{path}.idx"):
        return [Path(f"{path}.idx")]
    # The folders that exist are not patterns, even if their names have brackets.
    root = next(parent for parent in path.parents if os.path.isdir(parent))
    pattern = path.relative_to(root)
    wants_hidden = any(map(is_hidden, pattern.parts))
    with explaining("list", root):
        return list(_search(root, Glob.of(str(pattern)), wants_hidden))


def _search(
    folder: Path, glob: Glob, wants_hidden: bool, ancestors: frozenset[tuple[Path, Glob]] = frozenset()
) -> Iterator[Path]:
    """The files that match a glob, and all files under the folders that match it."""
    if (visit := (folder.resolve(), glob)) in ancestors:  # `**` would find the same files again and again.
        raise _loop_error(folder)
    try:
        names = os.listdir(folder)
    except PermissionError:  # As in a shell. Such a folder is someone else's, or `lost+found`.
        return
    for name in names:
        rest = glob.after(name)
        if not rest.rests or (is_hidden(name) and not wants_hidden):
            continue
        path = folder / name
        if not os.path.isdir(path):
            if rest.is_matched:
                yield path
        elif not _is_planfeed_folder(path):
            if rest.is_matched:
                yield from _walk(path)
            if rest.goes_deeper and (wants_hidden or not rest.is_matched):
                yield from _search(path, rest, wants_hidden, ancestors | {visit})


def _loop_error(folder: Path) -> PlanfeedError:
    return PlanfeedError(f"{folder} links to a folder that holds it. Remove the link.")


def _is_planfeed_folder(path: Path) -> bool:
    return is_planfeed_folder(lambda name: os.path.isfile(path / name))


def _remote_matches(path: Remote) -> list[Remote]:
    if path.is_file():
        return [path]
    if found := _glob(path, ""):
        return found
    if len(path.parts) > 1 and (index := path.with_name(f"{path.name}.idx")).is_file():
        return [index]
    root = glob_root(path)
    return _glob(root, path.url[len(root.url) + 1 :]) if root != path else []


def _glob(root: Remote, pattern: str) -> list[Remote]:
    found = candidates(root, [part for part in pattern.split("/") if part])
    return [file for name, file in found.items() if _glob_covers(name, pattern)]


def walk(folder: Location, skip: Callable[[str], bool]) -> list[Location]:
    """The files under a folder, without plans, shards, and files or folders whose name passes `skip`."""
    if isinstance(folder, Remote):
        return [file for name, file in candidates(folder, []).items() if not any(map(skip, name.split("/")))]
    return [*_walk(folder, skip)]


def in_order(paths: Iterable[L]) -> list[L]:
    """Sorted and without repeats. The order does not depend on how a file system encodes accents."""
    return sorted(set(paths), key=lambda path: (unicodedata.normalize("NFC", str(path)), str(path)))


def _walk(
    folder: Path, skip: Callable[[str], bool] = is_hidden, ancestors: frozenset[Path] = frozenset()
) -> list[Path]:
    if (real := folder.resolve()) in ancestors:
        raise _loop_error(folder)
    found = []
    with explaining("list", folder):
        for path in folder.iterdir():
            if skip(path.name):
                continue
            if not path.is_dir():
                found.append(path)
            elif not _is_planfeed_folder(path):
                found += _walk(path, skip, ancestors | {real})
    return found


class KnownFiles:
    """Matches a path, folder, glob or Megatron prefix against known groups of files, with no listing."""

    def __init__(self, groups: Iterable[Iterable[Location]]) -> None:
        self._names = sorted(
            {(name, number) for number, group in enumerate(groups) for path in group for name in _names(path)}
        )

    def owners(self, path: Location) -> list[int]:
        """The numbers of the groups that have a matching file."""
        return sorted({number for name in _names(path) for number in self._matching(name)})

    def _matching(self, pattern: str) -> list[int]:
        if found := [number for rest, number in self._starting_with(pattern) if rest in ("", ".idx")]:
            return found
        # As on a disk, the folders that exist are not patterns.
        root = pattern
        while root and not next(self._starting_with(f"{root}/"), None):
            root = root.rpartition("/")[0]
        wanted = pattern[len(root) + 1 :]
        return [number for rest, number in self._starting_with(f"{root}/") if _glob_covers(rest, wanted)]

    def _starting_with(self, prefix: str) -> Iterator[tuple[str, int]]:
        """For each name that starts with `prefix`, the rest of the name and its group's number."""
        for at in range(bisect_left(self._names, (prefix,)), len(self._names)):
            name, number = self._names[at]
            if not name.startswith(prefix):
                return
            yield name[len(prefix) :], number


def _names(path: Location) -> set[str]:
    return {str(path), os.path.realpath(path)} if isinstance(path, Path) else {str(path)}


def _glob_covers(name: str, pattern: str) -> bool:
    """Whether a glob matches a file or one of its folders. Hidden names match only a hidden pattern.

    >>> [_glob_covers("a/b.txt", pattern) for pattern in ("*", "*.txt", "**/*.txt")]
    [True, False, True]
    >>> _glob_covers("a/_b.txt", "a")
    False
    """
    parts = name.split("/")
    if any(map(is_hidden, parts)) and not any(map(is_hidden, pattern.split("/"))):
        return False
    glob = Glob.of(pattern)
    for depth, part in enumerate(parts):
        if glob.is_matched and not any(map(is_hidden, parts[depth:])):
            return True
        glob = glob.after(part)
    return glob.is_matched
