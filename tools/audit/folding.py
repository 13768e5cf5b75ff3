"""Which sources share a line of a table, so that a plan with hundreds of them stays readable."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import NamedTuple

from planfeed.formats.common.names import parents_of
from planfeed.formats.plan.accounts import sum_of
from planfeed.formats.plan.manifest import Account, Manifest
from planfeed.tools.text import counted

_MOST_UNFOLDED = 16  # sources
_NOTES_PER_GROUP = 3


class Line(NamedTuple):
    """One source, or all the sources of a group."""

    name: str
    sources: list[str]
    is_under_total: bool = False  # whether the line of its group stands above it

    @property
    def is_group(self) -> bool:
        return self.sources != [self.name]

    @property
    def label(self) -> str:
        if self.is_group:
            return f"{self.name} ({counted(len(self.sources), 'source')})"
        return f"  {self.name}" if self.is_under_total else self.name


def folded(manifest: Manifest) -> list[Line]:
    """Lines that hold each source once. Groups are folded only if the sources are many."""
    if len(manifest.sources) > _MOST_UNFOLDED:
        return _outermost(manifest.sources, manifest.groups)
    return [Line(name, [name]) for name in manifest.sources]


def whole_sources(manifest: Manifest) -> list[Line]:
    """As `folded`, but the members that `split_by` made of one source's files always share a line."""
    if len(manifest.sources) > _MOST_UNFOLDED:
        return folded(manifest)
    return _gathered(manifest.sources, manifest.listed_as)


def with_totals(sources: Collection[str], split: Container[str] = ()) -> Iterator[Line]:
    """The lines of a table of counts: each group, followed by its sources unless they are folded."""
    for line in _outermost(sources, split):
        yield line
        if line.is_group and len(sources) <= _MOST_UNFOLDED:
            yield from (Line(name, [name], is_under_total=True) for name in line.sources)


def _outermost(sources: Collection[str], split: Container[str]) -> list[Line]:
    """A line for each outermost group. A group of one is shown as that source, unless it is in `split`."""
    lines = _gathered(
        sources, lambda name: next((each for each in parents_of(name) if each not in sources), name)
    )
    return [
        line
        if len(line.sources) > 1 or line.sources[0].rpartition("/")[0] in split
        else Line(line.sources[0], line.sources)
        for line in lines
    ]


def _gathered(sources: Iterable[str], line_of: Callable[[str], str]) -> list[Line]:
    found = defaultdict(list)
    for name in sources:
        found[line_of(name)].append(name)
    return [Line(name, members) for name, members in found.items()]


def first_few(notes: Iterable[tuple[str, str]], manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Pass on (source, note) pairs of one kind, but only the first few of a folded group."""
    line_of = {source: line.name for line in folded(manifest) for source in line.sources}
    counts = Counter[str]()
    for source, note in notes:
        counts[line_of[source]] += 1
        if counts[line_of[source]] <= _NOTES_PER_GROUP:
            yield source, note
    for group, count in counts.items():
        if count > _NOTES_PER_GROUP:
            yield group, f"the same goes for {count - _NOTES_PER_GROUP:,} more of its sources"


def account_of(line: Line, manifest: Manifest) -> Account:
    """A group's account includes the records that `split_by` gave to none of its sources."""
    if not line.is_group:
        return manifest.sources[line.name]
    listed = dict.fromkeys(map(manifest.listed_as, line.sources))
    return sum_of([manifest.groups.get(name) or manifest.sources[name] for name in listed])
