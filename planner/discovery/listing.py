"""From a config's inputs to data files: their formats, their parts, and what is declared of them."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeGuard

from msgspec.structs import replace

from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, choices, explaining
from planfeed.formats.readers import FORMATS, detect, format_named
from planfeed.formats.readers.base import Declared, Options, RecordFormat
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.locations import Location, location
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.inputs import Field, FileEntry, Input
from planfeed.planner.config.run import Config
from planfeed.planner.config.stored_columns import columns_to_store
from planfeed.planner.discovery.attribute_files import check_pairing
from planfeed.planner.discovery.datasets import facts_of, resolve_dataset
from planfeed.planner.discovery.o41_manifest import resolve_manifest
from planfeed.planner.discovery.paths import matches
from planfeed.planner.discovery.table_folders import names_in, refuse_tables

# By the name of a format's index file, such as MDS's index.json, the function that reads it.
_INDEXES = {name: read for each in FORMATS.values() for name, read in each.indexes.items()}
_OPTIONS = [name for name in Options.__struct_fields__ if name in Input.__struct_fields__]
# Files that lie beside data and describe it: o41's receipts and manifest, and the hub's summaries.
_METADATA_FILE = re.compile(r".*\.metadata\.json|data-manifest-v1.*\.json|dataset_infos?\.json")
_PROSE = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?", re.IGNORECASE)
_ARCHIVE = re.compile(r".*\.(tar(\.\w+)?|tgz|7z|rar|zip)", re.IGNORECASE)
_URLS_AT_ONCE = 16

_IndexReader = Callable[[Location], dict[Location, Declared] | None]


@dataclass(frozen=True)
class ListedFile:
    """One data file of one input."""

    source: str
    input: int  # its number in the source
    settings: Input  # without `files`
    declared: Declared
    format: str
    options: Options
    parts: list[Location]  # Most formats have one. The last holds the records.
    columns: Sequence[str] = ()  # the names of those to store
    attributes: "ListedFile | None" = None  # the file of more columns for the same records

    @property
    def path(self) -> Location:
        return self.parts[FORMATS[self.format].named_by]


def check_inputs(config: Config) -> None:
    """Check that each input's `fields` and `layout` agree with the top level's. No file is read."""
    for _, _, key_path, settings in inputs_of(config):
        _check_fields(config.fields or [], settings.fields or [], key_path)
        if settings.layout != config.layout:
            raise PlanfeedError(
                f"{key_path}.layout: it is {settings.layout}, and the plan's is {config.layout}. All rows "
                "have one layout, so set it at the top level only."
            )


def resolve_input(
    settings: Input, base: Path, storage: Storage, store: Store, key_path: str, *, download: bool = True
) -> Input:
    """Fill in the `files` of an o41 manifest or a named data set. A hub `revision` becomes a commit."""
    if settings.format:
        if not (format_name := format_named(settings.format)):
            raise PlanfeedError(f"{key_path}.format: unknown format. {choices(settings.format, FORMATS)}")
        settings = replace(settings, format=format_name)
    if settings.manifest:
        return resolve_manifest(settings, base, storage, key_path)
    if settings.dataset:
        return resolve_dataset(settings, base, storage, store, key_path, download=download)
    return settings


def data_files_of(settings: Input, base: Path, storage: Storage, key_path: str) -> list[Location]:
    """The data files of one resolved input."""
    return [each.path for each in _declared_files(settings, base, storage, key_path, cache(_read_index))]


def list_files(config: Config, base: Path) -> list[ListedFile]:
    """Every data file of a resolved config, by source, input and file: the order of the shards."""
    files = []
    read_index = cache(_read_index)
    for name, number, key_path, settings in inputs_of(config):
        seen: set[Location] = set()
        # Each file is sent to a cluster with its settings, so these leave out the list of all files.
        shared = replace(settings, files=[], attributes=None, **facts_of(settings).keys)
        columns = columns_to_store(config, name, settings).names
        of_input = []
        for declared in _declared_files(settings, base, config.storage, key_path, read_index):
            format_name = _format_of(declared.path, settings)
            options = _options(shared, format_name, declared)
            parts = FORMATS[format_name].parts(declared.path)
            if parts[-1] in seen:
                raise PlanfeedError(
                    f"{key_path}: {declared.path} is listed twice. List it once, and use `repeat` to see its "
                    "records more often."
                )
            seen.add(parts[-1])
            of_input.append(ListedFile(name, number, shared, declared, format_name, options, parts, columns))
        if settings.attributes:
            uris = [location(uri, base, config.storage) for uri in settings.attributes]
            of_input = _with_attributes(of_input, uris, base, f"{key_path}.attributes", read_index)
        files += of_input
    _check_options_apply(files)
    # Pin each URL to its present version, all at once, so that ingest need not ask one by one.
    in_parallel(Remote.stat, [part for file in files for part in file.parts if _is_unpinned(part)])
    return files


def _with_attributes(
    files: Sequence[ListedFile], uris: Sequence[Location], base: Path, key_path: str, read_index: _IndexReader
) -> list[ListedFile]:
    """An input's files, each with its attribute file. The input's `format` and options are not theirs."""
    listed = []
    for uri in uris:
        matched = matches(uri, base, key_path)
        listed += _data_files(matched, Input(), f"{key_path}: {uri}", read_index, is_named=matched == [uri])
    check_pairing([file.path for file in files], [declared.path for declared in listed], key_path)
    paired = []
    for file, declared in zip(files, listed, strict=True):
        name = _format_of(declared.path, Input())
        if not isinstance(FORMATS[name], RecordFormat):
            raise PlanfeedError(
                f"{key_path}: {declared.path} holds bare tokens, and no columns. Leave it out."
            )
        options = _options(Input(), name, declared)
        attributes = ListedFile(file.source, file.input, Input(), declared, name, options, [declared.path])
        paired.append(dataclasses.replace(file, attributes=attributes))
    return paired


def _is_unpinned(path: Location) -> TypeGuard[Remote]:
    return isinstance(path, Remote) and not path.pinned


def with_inputs(config: Config, inputs: Iterable[Input]) -> Config:
    """The config with other inputs, given in the order of `inputs_of`."""
    remaining = iter(inputs)
    sources = {
        name: replace(source, inputs=[next(remaining) for _ in source.inputs])
        for name, source in config.sources.items()
    }
    return replace(config, sources=sources)


def inputs_of(config: Config) -> Iterator[tuple[str, int, str, Input]]:
    """Each input's source, its number there, its key path in the config, and its settings."""
    for name, source in config.sources.items():
        for number, settings in enumerate(source.inputs):
            key_path = f"sources.{name}.inputs[{number}]" if len(source.inputs) > 1 else f"sources.{name}"
            yield name, number, key_path, settings


def _check_fields(shared: list[Field], own: list[Field], key_path: str) -> None:
    names = [field.name for field in shared]
    for number, name in enumerate(names):
        if name in (*names[:number], "row_mask"):
            raise PlanfeedError(
                f"fields[{number}].name: a batch already holds {name!r}. Choose another name."
            )
    wanted, given = (", ".join(f"{f.name} {f.dtype}{list(f.dims)}" for f in each) for each in (shared, own))
    if wanted != given:
        raise PlanfeedError(
            f"{key_path}.fields: an input's fields may differ from the top-level `fields` only in `from` and "
            f"`pad`. It has {given or 'none'}, and the top level has {wanted or 'none'}."
        )


def _declared_files(
    settings: Input, base: Path, storage: Storage, key_path: str, read_index: _IndexReader
) -> list[Declared]:
    """An input's data files, each with what the config, an o41 manifest or an index declares of it."""
    paths = [location(entry.uri, base, storage) for entry in settings.files]
    if settings.dataset:
        return _data_files(paths, settings, f"{key_path}.dataset: its split", read_index)
    key_path += ".manifest" if settings.manifest else ".files"

    def files_of(number: int) -> list[Declared]:
        entry = settings.files[number]
        matched = matches(paths[number], base, key_path)
        what = f"{key_path}: {entry.uri}"
        is_named = matched == [paths[number]]  # The entry is the file's own path, and no folder or glob.
        if not is_named:
            refuse_tables(matched, names_in, key_path)
        found = _data_files(matched, settings, what, read_index, is_named=is_named)
        if entry == FileEntry(uri=entry.uri):
            return found
        if len(found) > 1:
            raise PlanfeedError(f"{what} is described as one file, and is several.")
        given: dict[str, Any] = {"rows": entry.rows, "size_bytes": entry.size_bytes, "etag": entry.etag}
        return [dataclasses.replace(found[0], **{k: v for k, v in given.items() if v is not None})]

    at_once = _URLS_AT_ONCE if any(isinstance(path, Remote) for path in paths) else 1
    return [each for found in in_parallel(files_of, range(len(paths)), at_once) for each in found]


def _data_files(
    paths: Sequence[Location], settings: Input, what: str, read_index: _IndexReader, *, is_named: bool = False
) -> list[Declared]:
    """The data files among some paths, each once, however many of its parts are there.

    If a folder has an index, its data files are those that the index lists, and its others are ignored.
    """
    indexed: dict[Location, dict[Location, Declared]] = {}
    for path in sorted((path for path in paths if path.name in _INDEXES), key=lambda path: len(path.parts)):
        if indexed.keys().isdisjoint(path.parents) and (listed := read_index(path)) is not None:
            indexed[path.parent] = listed
    found: dict[Location, Declared] = {}
    for path in paths:
        above: Sequence[Location] = path.parents if indexed else ()
        if folder := next((each for each in above if each in indexed), None):
            found |= indexed[folder]
            indexed[folder] = {}  # It is added once, and still hides the folder's other files.
        elif is_named or not _describes_data(path, settings):
            reader = FORMATS[_format_of(path, settings)]
            path = path if is_named else reader.parts(path)[reader.named_by]
            beside = [read_index(path.with_name(name)) or {} for name in reader.indexes]
            found[path] = next((listed[path] for listed in beside if path in listed), Declared(path))
    formats = {_format_of(path, settings): path for path in found}
    if not found:
        raise PlanfeedError(f"{what} holds no data file, only such as {paths[0]}.")
    if len(formats) > 1 and ("text" in formats or settings.dataset):  # Stray notes, or duplicated data.
        raise PlanfeedError(
            f"{what} has files of several formats, such as {' and '.join(map(str, formats.values()))}. "
            + (
                "Choose one with `format`, or list those that are data in `files`."
                if settings.dataset
                else "Use a glob for each that is data."
            )
        )
    return list(found.values())


def _read_index(path: Location) -> dict[Location, Declared] | None:
    listed = _INDEXES[path.name](path) if path.is_file() else None
    if listed is None:
        return None
    by_path = {each.path: each for each in listed}
    if len(by_path) < len(listed):
        raise PlanfeedError(f"{path} lists a file twice. Copy or write it again.")
    return by_path


def _describes_data(path: Location, settings: Input) -> bool:
    if _METADATA_FILE.fullmatch(path.name) or (_PROSE.fullmatch(path.name) and settings.format != "text"):
        return True
    if "counts" in path.name and "csv" in path.name:  # fms-fsdp's counts of documents
        with explaining("read", path), path.open("rb") as file:
            return b"dataset/filename" in file.readline(1024)
    return False


def _format_of(path: Location, settings: Input) -> str:
    if name := settings.format or detect(path):
        return name
    if _ARCHIVE.fullmatch(path.name):
        raise PlanfeedError(
            f"{path} is an archive, by its name. Unpack it, and list the files that it holds."
        )
    raise PlanfeedError(
        f"Cannot tell the format of {path} from its name. Leave it out of `files`, or set `format` to "
        f"one of: {', '.join(FORMATS)}."
    )


def _options(settings: Input, format_name: str, declared: Declared) -> Options:
    given = {name: getattr(settings, name) for name in _OPTIONS}
    return Options(schema=declared.schema, **{name: given.get(name) for name in FORMATS[format_name].options})


def _check_options_apply(files: Sequence[ListedFile]) -> None:
    """Refuse an option that no file's format uses. As a default, it need not apply to every input."""
    for name in _OPTIONS:
        used = {None} | {getattr(file.options, name) for file in files}
        for file in files:
            if getattr(file.settings, name) not in used:
                formats = ", ".join(key for key, each in FORMATS.items() if name in each.options)
                raise PlanfeedError(
                    f"sources.{file.source}: `{name}` applies only to these formats: {formats}. {file.path} "
                    f"has the format {file.format}. Leave `{name}` out, or set `format`."
                )
