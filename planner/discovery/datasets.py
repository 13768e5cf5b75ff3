"""Named data sets: the files of one split, from a folder, a URL or the Hugging Face Hub.

Only data files are read. A data set's script is never fetched or run.
"""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec.structs import replace

from planfeed.formats.errors import PlanfeedError, choices
from planfeed.formats.plan import ingest_notes
from planfeed.formats.readers import FORMATS, format_by_suffix
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.locations import Location, location, relative, url_scheme
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.inputs import FileEntry, Input
from planfeed.planner.discovery.cards import CARD_FILES, Card, Subset, family_of, input_keys, read_card
from planfeed.planner.discovery.downloads import download_first
from planfeed.planner.discovery.hub import HubDataset
from planfeed.planner.discovery.paths import in_order, is_hidden, walk, without_secrets
from planfeed.planner.discovery.splits import (
    Splits,
    hub_format,
    is_data,
    matching,
    missing_shards,
    named_like_held_out,
    splits_by_name,
)
from planfeed.planner.discovery.table_folders import names_in, refuse_tables

_URL_SUFFIXES = (".csv", ".json", ".jsonl", ".parquet", ".jsonl.gz", ".jsonl.zst", ".arrow", ".tsv", ".txt")
_COLUMN_KEYS = ("text", "tokens", "prompt", "messages", "turns", "fields")


class SplitFacts(msgspec.Struct, frozen=True):
    """What a data set says of a split, besides its files."""

    keys: dict[str, Any] = {}  # of an input, which do what the card's options say
    records: int | None = None
    notes: dict[str, int] = {}  # for the summary


class SplitFile(FileEntry, frozen=True, kw_only=True):
    """A file of a split. The facts travel with it, since an input's own keys record what the user wrote."""

    facts: SplitFacts


def facts_of(settings: Input) -> SplitFacts:
    """Empty unless the input is a resolved data set."""
    first = next(iter(settings.files), None)
    return first.facts if isinstance(first, SplitFile) else SplitFacts()


def resolve_dataset(settings: Input, base: Path, storage: Storage, store: Store, place: str) -> Input:
    """The input with its `files`, its `split`, and on the hub a commit for its `revision`."""
    assert settings.dataset
    name = settings.dataset
    folder = None if url_scheme(name) in ("http", "https") else location(name, base, storage)
    if settings.revision and (folder is None or folder.is_dir()):
        raise PlanfeedError(f"{place}.revision: only a data set on the hub has one. Leave it out.")
    settings = replace(settings, split=settings.split or "train")
    if folder is None:
        return _from_url(settings, name, store, place)
    if folder.is_dir():
        return _from_folder(settings, folder, place)
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise PlanfeedError(f"{place}.dataset: {folder} is not a folder. To read one file, use `files`.")
    hub = HubDataset(name, settings.revision, store, f"{place}.dataset: {folder} does not exist")
    return _from_hub(settings, hub, place)


def check_record_count(settings: Input, files: int, records: int, key_path: str) -> None:
    """Compare the records that ingest found in a split's files with the count in its card, if it has one."""
    declared = facts_of(settings).records
    if declared not in (None, records):
        raise PlanfeedError(
            f"{key_path}.dataset: the card of {settings.dataset} gives the split {settings.split!r} "
            f"{declared:,} records (`num_examples`), and its {files:,} files hold {records:,}. A file is "
            "missing or cut short, or the card is out of date. Mend that, or list the data in `files`."
        )


def _from_url(settings: Input, url: str, store: Store, place: str) -> Input:
    suffixes = [each for each in _URL_SUFFIXES if settings.format in (None, format_by_suffix(each))]
    stem = f"{settings.subset}/{settings.split}" if settings.subset else settings.split
    names = [f"{stem}{suffix}" for suffix in suffixes or FORMATS[settings.format or ""].suffixes]
    path = download_first(url, names, store, f"{place}.dataset")
    return replace(settings, files=[FileEntry(uri=str(path))], dataset=without_secrets(url))


def _from_folder(settings: Input, folder: Location, place: str) -> Input:
    card = read_card({name: folder / name for name in CARD_FILES if (folder / name).is_file()})
    # Hidden folders, such as `.git`, can be large. They are entered only if the card names something hidden.
    wants_hidden = any(map(_names_hidden_files, card.subsets.values()))
    found = walk(folder, skip=lambda name: name.startswith(".") and not wants_hidden)
    names, facts = _select([relative(path, folder) for path in found], card, settings, place)
    paths = [folder / name for name in names]
    refuse_tables(paths, names_in, f"{place}.dataset")
    return _with_files(settings, paths, facts)


def _from_hub(settings: Input, hub: HubDataset, place: str) -> Input:
    present = [name for name in CARD_FILES if name in hub.names]
    card = read_card(dict(zip(present, hub.fetch(present), strict=True)))
    names, facts = _select(hub.names, card, settings, place)
    by_folder = defaultdict(list)
    for path in map(PurePosixPath, hub.names):
        by_folder[path.parent].append(path.name)
    refuse_tables(map(PurePosixPath, names), lambda folder: by_folder.get(folder, []), f"{place}.dataset")
    if hub.may_be_stale:
        facts = replace(facts, notes=facts.notes | {ingest_notes.CACHED_REVISION: 1})
    return _with_files(replace(settings, revision=hub.commit), hub.fetch(names), facts)


def _with_files(settings: Input, paths: Sequence[Location], facts: SplitFacts) -> Input:
    return replace(settings, files=[SplitFile(uri=str(path), facts=facts) for path in paths])


def _names_hidden_files(subset: Subset) -> bool:
    paths = [subset.folder, *(path for own in (subset.patterns or {}).values() for path in own)]
    return any(re.search(r"(^|/)\.[^./]", path) for path in paths)


def _select(names: list[str], card: Card, settings: Input, place: str) -> tuple[list[str], SplitFacts]:
    """The names of a split's files, in order."""
    assert settings.split
    split = settings.split
    where = f"{place}.dataset: {settings.dataset}"
    in_card = f"{place}.dataset: the {card.name} of {settings.dataset}"
    names = [str(path) for path in in_order(map(Path, names))]
    subset = _subset(card, names, settings, place)
    prefix = f"{PurePosixPath(subset.folder)}/".removeprefix("./")
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    data = [name for name in inside if is_data(name, settings.format)]
    if not any(is_data(name, settings.format) for name in names):
        raise PlanfeedError(
            f"{where} has no data file in a format that planfeed reads. If a script makes its data, save "
            "that to files: planfeed runs no script."
        )
    if subset.patterns is None:
        visible = matching(data, "**")
        splits = splits_by_name(visible, split, where)
        known = [name for name, own in splits.items() if own]
        chosen = splits.get(split, [])
        notes = _notes_on_names(visible, splits, chosen)
    else:
        listed = _listed(subset.patterns.get(split, []), data, settings.format, in_card)
        known = [name for name in subset.patterns if name != split]
        chosen = list(dict.fromkeys(listed))
        notes = {ingest_notes.READ_ONCE: len(listed) - len(chosen)}
    if not chosen:
        raise PlanfeedError(
            f"{place}.split: {settings.dataset} has no files for the split {split!r}. {choices(split, known)}"
        )

    chosen = _readable(_without_markers(chosen), where)
    format_name = settings.format or format_by_suffix(chosen[0]) or ""
    names_columns = any(getattr(settings, key) for key in _COLUMN_KEYS)
    keys = input_keys(subset, format_name, in_card, names_columns=names_columns)
    keys = {key: value for key, value in keys.items() if getattr(settings, key) is None}
    records = card.counts.get(subset.name, {}).get(split)
    if format_name == "text":
        records = None  # `datasets` counts blank lines too.
        if not (settings.records or "records" in keys):
            notes[ingest_notes.READ_WHOLE] = len(chosen)
    notes[ingest_notes.MISSING] = missing_shards(chosen)
    notes = {name: count for name, count in notes.items() if count}
    return [prefix + name for name in chosen], SplitFacts(keys, records, notes)


def _notes_on_names(names: list[str], splits: Splits, chosen: list[str]) -> dict[str, int]:
    """Count the files whose names may not have had the effect that their author meant."""
    formats = set(map(format_by_suffix, chosen))
    strays = [name for name in set(names).difference(*splits.values()) if format_by_suffix(name) in formats]
    doubtful = named_like_held_out(chosen) if splits == {"train": names} else set()
    return {
        ingest_notes.IN_NO_SPLIT: len(strays),
        ingest_notes.NAMED_LIKE_HELD_OUT: len(doubtful),
    }


def _subset(card: Card, names: list[str], settings: Input, place: str) -> Subset:
    """Without a card, a subset is a folder."""
    name = settings.subset
    subsets = card.subsets
    known = list(subsets)
    if not subsets:
        if name in (None, "default"):
            return Subset()
        data = [each for each in names if is_data(each, settings.format)]
        if any(each.startswith(f"{name}/") for each in data):
            return Subset(name=name or "", folder=name or "")
        known = sorted({each.partition("/")[0] for each in data if "/" in each})
    if name is None:
        usual = [key for key in subsets if subsets[key].is_default or key == "default" or len(subsets) == 1]
        if not usual:
            raise PlanfeedError(
                f"{place}: {settings.dataset} has several subsets. Set `subset`: {', '.join(known)}."
            )
        name = max(usual, key=lambda key: subsets[key].is_default)
    if name not in subsets:
        raise PlanfeedError(
            f"{place}.subset: {settings.dataset} has no subset {name!r}. {choices(name, known)}"
        )
    return subsets[name]


def _listed(patterns: list[str], data: list[str], told: str | None, in_card: str) -> list[str]:
    """The data files that a card lists, each as often as it does."""
    listed = []
    present = set(data)
    for pattern in patterns:
        path = PurePosixPath(pattern)
        if url_scheme(pattern) or path.is_absolute() or ".." in path.parts:
            raise PlanfeedError(
                f"{in_card} names {without_secrets(pattern)!r}, which lies outside its folder. List the data "
                "in `files`."
            )
        if glob.has_magic(pattern):
            listed += matching(data, pattern)
        elif str(path) in present:
            listed.append(str(path))
        elif not told or is_data(str(path), told):  # `format` leaves the others out on purpose.
            raise PlanfeedError(
                f"{in_card} names {pattern!r}, which is missing or in no format that planfeed reads. Put it "
                "there, or list the data in `files`."
            )
    return listed


def _without_markers(names: list[str]) -> list[str]:
    """A name such as `_manifest.json` is data only if the other files are of its family."""

    def family(name: str) -> str:
        return family_of(format_by_suffix(name) or hub_format(name) or "")

    families = {family(name) for name in names if not any(map(is_hidden, name.split("/")))}
    return [name for name in names if not families or family(name) in families]


def _readable(names: list[str], where: str) -> list[str]:
    """The files that planfeed reads. It is an error if `datasets` reads more or fewer of their format."""
    ours = {name: format_by_suffix(name) for name in names}
    theirs = {name: hub_format(name) for name in names}
    shared = {family_of(found) for name, found in ours.items() if found and theirs[name]}
    for name in names:
        own_format, their_format = ours[name], theirs[name]
        if their_format and not own_format:
            # Beside data of another format, `datasets` leaves it out too. A zip may hold any.
            if their_format == "zip" or family_of(their_format) in shared or not any(ours.values()):
                raise PlanfeedError(
                    f"{where} has {name}, which `datasets` reads as data, and whose name shows no format "
                    "that planfeed reads. Unpack or rename it, or choose the others with `format` or `files`."
                )
        elif own_format and not their_format and family_of(own_format) in shared:
            raise PlanfeedError(
                f"{where} has {name}, which looks like data, and which `datasets` leaves out for its suffix. "
                "Rename it, or list the data in `files`."
            )
    return [name for name in names if ours[name] or not theirs[name]]
