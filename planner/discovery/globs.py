"""Glob matching, which is the same on a disk, at a URL, among a plan's files, and in a data set's card."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce


def name_matches(name: str, part: str) -> bool:
    """Whether a file's or folder's own name matches one part of a glob. No wildcard takes a leading dot."""
    return fnmatchcase(name, part) and (part.startswith(".") or not name.startswith("."))


@dataclass(frozen=True)
class Glob:
    """A pattern that is matched one folder at a time, so that a search enters only those that it must.

    >>> [Glob.of("a/**/*.txt").matches(path) for path in ("a/b.txt", "a/b/c/d.txt", "a/.b/c.txt", "b.txt")]
    [True, True, False, False]
    >>> Glob.of("a*/**").matches("a1/b.txt"), Glob.of("a*/**").matches("a1.txt")
    (True, False)
    """

    rests: frozenset[tuple[str, ...]]  # the parts left to match. There are several ways to match a `**`.

    @staticmethod
    def of(pattern: str) -> "Glob":
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        if parts[-1:] == ["**"]:  # It stands for what a folder holds, and not for the folder.
            parts.append("*")
        return Glob(frozenset([tuple(parts)]))

    @property
    def is_matched(self) -> bool:
        return () in self.rests

    @property
    def goes_deeper(self) -> bool:
        return any(self.rests)

    def after(self, name: str) -> "Glob":
        """What is left of the pattern after it has matched one file's or folder's name."""
        rests = set()
        for rest in self.rests:
            while rest and rest[0] == "**":
                if name_matches(name, "*"):
                    rests.add(rest)
                rest = rest[1:]
            if rest and name_matches(name, rest[0]):
                rests.add(rest[1:])
        return Glob(frozenset(rests))

    def matches(self, path: str) -> bool:
        return reduce(Glob.after, path.split("/"), self).is_matched
