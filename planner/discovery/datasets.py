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
_COLUMN_KEYS = ("text", "tokens", "prompt", "messages", "turns", "chosen", "fields")


class SplitFacts(msgspec.Struct, frozen=True):
    """What a data set says of a split, besides its files."""

    keys: dict[str, Any] = {}  # the input keys that stand for the card's reader options
    records: int | None = None
    notes: dict[str, int] = {}  # for the summary


class SplitFile(FileEntry, frozen=True, kw_only=True):
    """A file of a split. It carries the facts, because the input's keys must stay as the user wrote them."""

    facts: SplitFacts


def facts_of(settings: Input) -> SplitFacts:
    """The facts of an input's split. They are empty unless the input is a resolved data set."""
    first = next(iter(settings.files), None)
    return first.facts if isinstance(first, SplitFile) else SplitFacts()


def resolve_dataset(
    settings: Input, base: Path, storage: Storage, store: Store, key_path: str, *, download: bool = True
) -> Input:
    """The input with its `files`, its `split`, and on the hub a commit for its `revision`.

    Without `download`, the hub's files are named by their URLs.
    """
    assert settings.dataset
    name = settings.dataset
    folder = None if url_scheme(name) in ("http", "https") else location(name, base, storage)
    if settings.revision and (folder is None or folder.is_dir()):
        raise PlanfeedError(f"{key_path}.revision: only a data set on the hub has one. Leave it out.")
    settings = replace(settings, split=settings.split or "train")
    if folder is None:
        return _from_url(settings, name, store, key_path)
    if folder.is_dir():
        return _from_folder(settings, folder, key_path)
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise PlanfeedError(f"{key_path}.dataset: {folder} is not a folder. To read one file, use `files`.")
    hub = HubDataset(name, settings.revision, store, f"{key_path}.dataset: {folder} does not exist")
    return _from_hub(settings, hub, key_path, download=download)


def check_record_count(settings: Input, files: int, records: int, key_path: str) -> None:
    """Compare the records that ingest found in a split's files with the count in its card, if it has one."""
    declared = facts_of(settings).records
    if declared not in (None, records):
        raise PlanfeedError(
            f"{key_path}.dataset: the card of {settings.dataset} gives the split {settings.split!r} "
            f"{declared:,} records (`num_examples`), and its {files:,} files hold {records:,}. A file is "
            "missing or cut short, or the card is out of date. Mend that, or list the data in `files`."
        )


def _from_url(settings: Input, url: str, store: Store, key_path: str) -> Input:
    suffixes = [each for each in _URL_SUFFIXES if settings.format in (None, format_by_suffix(each))]
    stem = f"{settings.subset}/{settings.split}" if settings.subset else settings.split
    names = [f"{stem}{suffix}" for suffix in suffixes or FORMATS[settings.format or ""].suffixes]
    path = download_first(url, names, store, f"{key_path}.dataset")
    return replace(settings, files=[FileEntry(uri=str(path))], dataset=without_secrets(url))


def _from_folder(settings: Input, folder: Location, key_path: str) -> Input:
    card = read_card({name: folder / name for name in CARD_FILES if (folder / name).is_file()})
    # Hidden folders, such as `.git`, can be large. They are entered only if the card names something hidden.
    wants_hidden = any(map(_names_hidden_files, card.subsets.values()))
    found = walk(folder, skip=lambda name: name.startswith(".") and not wants_hidden)
    names, facts = _select([relative(path, folder) for path in found], card, settings, key_path)
    paths = [folder / name for name in names]
    refuse_tables(paths, names_in, f"{key_path}.dataset")
    return _with_files(settings, paths, facts)


def _from_hub(settings: Input, hub: HubDataset, key_path: str, *, download: bool) -> Input:
    present = [name for name in CARD_FILES if name in hub.names]
    card = read_card(dict(zip(present, hub.fetch(present), strict=True)))
    names, facts = _select(hub.names, card, settings, key_path)
    by_folder = defaultdict(list)
    for path in map(PurePosixPath, hub.names):
        by_folder[path.parent].append(path.name)
    refuse_tables(map(PurePosixPath, names), lambda folder: by_folder.get(folder, []), f"{key_path}.dataset")
    if hub.may_be_stale:
        facts = replace(facts, notes=facts.notes | {ingest_notes.CACHED_REVISION: 1})
    paths = hub.fetch(names) if download else hub.urls(names)
    return _with_files(replace(settings, revision=hub.commit), paths, facts)


def _with_files(settings: Input, paths: Sequence[Location | str], facts: SplitFacts) -> Input:
    return replace(settings, files=[SplitFile(uri=str(path), facts=facts) for path in paths])


def _names_hidden_files(subset: Subset) -> bool:
    paths = [subset.folder, *(path for globs in (subset.patterns or {}).values() for path in globs)]
    return any(re.search(r"(^|/)\.[^./]", path) for path in paths)


def _select(names: list[str], card: Card, settings: Input, key_path: str) -> tuple[list[str], SplitFacts]:
    """Choose a split's files from all of a data set's `names`. Returns them in order, with their facts."""
    assert settings.split
    split = settings.split
    where = f"{key_path}.dataset: {settings.dataset}"
    in_card = f"{key_path}.dataset: the {card.name} of {settings.dataset}"
    names = [str(path) for path in in_order(map(Path, names))]
    subset = _subset(card, names, settings, key_path)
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
        known = [name for name, files in splits.items() if files]
        chosen = splits.get(split, [])
        notes = _notes_on_names(visible, splits, chosen)
    else:
        listed = _listed(subset.patterns.get(split, []), data, settings.format, in_card)
        known = [name for name in subset.patterns if name != split]
        chosen = list(dict.fromkeys(listed))
        notes = {ingest_notes.READ_ONCE: len(listed) - len(chosen)}
    if not chosen:
        raise PlanfeedError(
            f"{key_path}.split: {settings.dataset} has no files for the split {split!r}. "
            + choices(split, known)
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
    in_no_split = [
        name for name in set(names).difference(*splits.values()) if format_by_suffix(name) in formats
    ]
    doubtful = named_like_held_out(chosen) if splits == {"train": names} else set()
    return {
        ingest_notes.IN_NO_SPLIT: len(in_no_split),
        ingest_notes.NAMED_LIKE_HELD_OUT: len(doubtful),
    }


def _subset(card: Card, names: list[str], settings: Input, key_path: str) -> Subset:
    """The subset that an input names, or else the default one. Without a card, a subset is a folder."""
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
                f"{key_path}: {settings.dataset} has several subsets. Set `subset`: {', '.join(known)}."
            )
        name = max(usual, key=lambda key: subsets[key].is_default)
    if name not in subsets:
        raise PlanfeedError(
            f"{key_path}.subset: {settings.dataset} has no subset {name!r}. {choices(name, known)}"
        )
    return subsets[name]


def _listed(patterns: list[str], data: list[str], asked_format: str | None, in_card: str) -> list[str]:
    """The data files that a card's patterns match. A file that several patterns match is repeated."""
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
        elif not asked_format or is_data(
            str(path), asked_format
        ):  # `format` leaves the others out on purpose.
            raise PlanfeedError(
                f"{in_card} names {pattern!r}, which is missing or in no format that planfeed reads. Put it "
                "there, or list the data in `files`."
            )
    return listed


def _without_markers(names: list[str]) -> list[str]:
    """Leave out files such as `_manifest.json`, unless the plainly named files have a like format."""

    def family(name: str) -> str:
        return family_of(format_by_suffix(name) or hub_format(name) or "")

    families = {family(name) for name in names if not any(map(is_hidden, name.split("/")))}
    return [name for name in names if not families or family(name) in families]


def _readable(names: list[str], where: str) -> list[str]:
    """The files whose format planfeed knows. It is an error if `datasets` would choose other files."""
    our_formats = {name: format_by_suffix(name) for name in names}
    hub_formats = {name: hub_format(name) for name in names}
    shared = {family_of(found) for name, found in our_formats.items() if found and hub_formats[name]}
    for name in names:
        our_format = our_formats[name]
        hub_reads_as = hub_formats[name]
        if hub_reads_as and not our_format:
            # Beside data of another format, `datasets` leaves it out too. A zip may hold any.
            if hub_reads_as == "zip" or family_of(hub_reads_as) in shared or not any(our_formats.values()):
                raise PlanfeedError(
                    f"{where} has {name}, which `datasets` reads as data, and whose name shows no format "
                    "that planfeed reads. Unpack or rename it, or choose the others with `format` or `files`."
                )
        elif our_format and not hub_reads_as and family_of(our_format) in shared:
            raise PlanfeedError(
                f"{where} has {name}, which looks like data, and which `datasets` leaves out for its suffix. "
                "Rename it, or list the data in `files`."
            )
    return [name for name in names if our_formats[name] or not hub_formats[name]]
