"""Ingest from a plan's own settings and file names, for someone who has the plan and the data but no store.

A plan may come from anyone. Its paths are only read, no variable in them is expanded, and no code is run.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from planfeed.formats.common.decode import ConfigValue, build
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import CheckFailedError, PlanfeedError
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.readers.base import DEFAULT_RECORD_LENGTH
from planfeed.formats.shards.store import Store, tokenizer_name
from planfeed.formats.storage.locations import Location, is_file, joined, location, url_scheme
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.inputs import FileEntry, Input
from planfeed.planner.config.parse import parse_config
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.corpus import ingest_corpus
from planfeed.planner.corpus.from_plan import OldPlan
from planfeed.planner.corpus.past import past_of_lines
from planfeed.planner.corpus.recorded_settings import NOT_IN_SHARDS
from planfeed.planner.discovery.cards import CARD_FILES
from planfeed.planner.discovery.datasets import facts_of, resolve_dataset
from planfeed.planner.discovery.listing import inputs_of, with_inputs
from planfeed.planner.discovery.paths import matches
from planfeed.planner.ingest.ingested_file import IngestedFile, files_by_input
from planfeed.planner.tokenizer.files import MAIN
from planfeed.planner.tokenizer.load import load_tokenizer

# The keys that may be given anew. They say where things are, or bound the memory, and change no token.
KEYS_TO_GIVE = ("tokenizer", "chat_template", "limits")
_NO_LISTING: dict[str, Any] = dict.fromkeys(["manifest", "dataset", "split", "subset", "revision"])
_NO_LISTING["curriculum_stages"] = []
_FOLDERS_ABOVE = 3  # how far above the data to look for a file that the config named
_MOST_SHOWN = 20  # files, in a message


@dataclass(frozen=True)
class _Search:
    """Finds a file that the config named. Its path starts at the config's folder, which no plan records."""

    data: Location
    plan: Location
    storage: Storage

    def candidates(self, recorded: str, least_parts: int = 1) -> Iterator[Location]:
        """The path, and then ever shorter ends of it, in each likely folder. A URL comes last, as it is."""
        folders = [self.data, *self.data.parents[:_FOLDERS_ABOVE], self.plan.parent, Path.cwd()]
        parts = [part for part in PurePosixPath(recorded).parts if part not in ("/", "..")]
        for first in range(len(parts) - least_parts + 1):
            yield from (folder / "/".join(parts[first:]) for folder in dict.fromkeys(folders))
        yield location(recorded, Path.cwd(), self.storage)


def ingest_again(plan: OldPlan, data: Location, given: Mapping[str, Any], **how: Any) -> list[IngestedFile]:
    """Ingest a plan's files from the folder `data`, and check that they give the planned tokens and columns.

    `given` may have the `KEYS_TO_GIVE`. `how` has arguments of `ingest_corpus`.
    """
    settings = plan.manifest.settings
    _refuse_code(settings)
    store = plan.store
    storage = plan.storage
    search = _Search(data, plan.folder, storage)
    lines_of = defaultdict(list)
    for line in plan.lines:
        lines_of[line.source, line.input].append(line)
    config = replace(_bare_config(settings, given), store=str(store.root), storage=storage)
    inputs = []
    for source, number, key_path, blank in inputs_of(config):
        recorded = settings["sources"][source]["inputs"][number]
        listing = recorded.get("listing_version", 1)
        asked = _with_files(
            _input(recorded, key_path), lines_of[source, number], listing, search, store, key_path
        )
        inputs.append(_with_named_files(asked, search, blank.chat_template, key_path))
    config = _with_tokenizer(with_inputs(config, inputs), settings, search, store, config.tokenizer)

    planned_data = location(plan.manifest.data.absolute, Path(), storage)
    past = past_of_lines(settings, plan.lines, lambda line: joined(planned_data, line.file, storage))
    files = ingest_corpus(config, Path.cwd(), holdout=None, past=past, **how).ingested_files
    of_input = files_by_input(files)
    problems = [each for key, planned in lines_of.items() for each in _differences(planned, of_input[key])]
    if problems:
        raise CheckFailedError(f"The data is not what {plan.folder} was planned from:{_listed(problems)}")
    return files


def _refuse_code(settings: Mapping[str, Any]) -> None:
    for name, source in settings["sources"].items():
        for function in filter(None, (recorded["preprocess"] for recorded in source["inputs"])):
            raise PlanfeedError(
                f"sources.{name} was made with `preprocess: {function}`, and a plan never runs code. Plan "
                "from the config, with --expect and the plan's fingerprint."
            )


def _bare_config(settings: Mapping[str, Any], given: Mapping[str, Any]) -> Config:
    """A config with the plan's sources, blank inputs, the `given` keys, and a stage for any data."""
    raw = {key: settings[key] for key in ("layout", "fields", "pad_id", "decoder_start_id")}
    raw["sources"] = {
        name: {"inputs": [{"files": "-"}] * len(source["inputs"])}
        for name, source in settings["sources"].items()
    }
    shape = {"seq_len": DEFAULT_RECORD_LENGTH, "global_batch_size": 1}
    return parse_config(raw | shape, {key: given[key] for key in KEYS_TO_GIVE if key in given})


def _input(recorded: Mapping[str, Any], key_path: str) -> Input:
    """What ingest reads of an input. Paths bypass the decoder, which would expand variables in them."""
    as_they_are = {key: recorded[key] for key in (*_NO_LISTING, "attributes", "on_error") if key in recorded}
    left_out = {*as_they_are, *NOT_IN_SHARDS, "listing_version"}
    raw = {key: value for key, value in recorded.items() if key not in left_out}
    return replace(build(Input, ConfigValue(raw | {"files": "-"}, key_path), {}), files=[], **as_they_are)


def _with_files(
    settings: Input, lines: Sequence[ShardLine], listing: int, search: _Search, store: Store, key_path: str
) -> Input:
    """The input with the plan's files and columns. A public data set is fetched if the folder lacks it."""
    for name in (line.file for line in lines):
        if ".." in name.split("/") or os.path.isabs(name) or url_scheme(name) == "file":
            raise PlanfeedError(f"The plan's file {name} lies outside its data folder, so it is not read.")
    settings = replace(settings, columns=[name for line in lines[:1] for name in line.columns] or None)
    paths = [joined(search.data, line.file, search.storage) for line in lines]
    missing = [
        str(path) for path, is_there in zip(paths, in_parallel(is_file, paths), strict=True) if not is_there
    ]
    if missing and (settings.revision or url_scheme(settings.dataset or "") in ("http", "https")):
        return settings
    if missing:
        raise PlanfeedError(
            f"{key_path}: files are missing. --data is the folder where the `file` names in the plan's "
            f"shards.jsonl start, such as {lines[0].file}.{_listed(missing)}"
        )
    card_keys = _card_keys(settings, paths[0], search, store, key_path) if listing > 1 else {}
    return replace(settings, files=[FileEntry(uri=str(path)) for path in paths], **_NO_LISTING, **card_keys)


def _card_keys(
    settings: Input, file: Location, search: _Search, store: Store, key_path: str
) -> dict[str, Any]:
    """The reader's options in the card of a data set, such as a delimiter. A plan does not record them."""
    for folder in file.parents[: _FOLDERS_ABOVE + 1] if settings.dataset else ():
        with suppress(PlanfeedError):  # The README may be something else's.
            if any(is_file(folder / name) for name in CARD_FILES):
                local = replace(settings, dataset=str(folder), revision=None)
                return facts_of(resolve_dataset(local, Path(), search.storage, store, key_path)).keys
    return {}


def _with_named_files(settings: Input, search: _Search, template: str | None, key_path: str) -> Input:
    """The input with its chat template and attribute files where they are found."""

    def find_attributes(recorded: str) -> str:
        # The last folder stays in the path, since `*.jsonl` alone would match the data files.
        for path in search.candidates(recorded, least_parts=min(2, len(PurePosixPath(recorded).parts))):
            with suppress(PlanfeedError):
                matches(path, Path(), key_path)
                return str(path)
        raise PlanfeedError(f"{key_path}.attributes: no file matches {recorded}. Put them beside the data.")

    if settings.attributes:
        settings = replace(settings, attributes=list(map(find_attributes, settings.attributes)))
    if recorded := settings.chat_template:  # If it names no file, it may be `chatml` or the tokenizer's.
        found = template or next(map(str, filter(_is_readable, search.candidates(recorded))), recorded)
        settings = replace(settings, chat_template=found)
    return settings


def _with_tokenizer(
    config: Config, settings: Mapping[str, Any], search: _Search, store: Store, given: str | None
) -> Config:
    """The config with the `given` tokenizer, or else the first one found that has the plan's digest."""
    name = settings["tokenizer"]
    digest = settings["tokenizer_digest"]
    revision = settings["tokenizer_revision"]
    if digest in (None, "bytes"):
        return replace(config, tokenizer=digest, tokenizer_revision=None)
    if given or revision:
        names = iter([given or name])
    else:
        paths = [*search.candidates(name), store.root / tokenizer_name(digest)]
        names = (str(path) for path in paths if _is_readable(path) or _is_readable(path / MAIN))
    wrong = []
    for candidate in names:
        asked_revision = None if url_scheme(candidate) or os.path.exists(candidate) else revision
        tokenizer = load_tokenizer(candidate, Path.cwd(), search.storage, asked_revision)
        if digest in (tokenizer.digest, tokenizer.file_digest):  # Version 0.1.0 recorded the second.
            return replace(config, tokenizer=candidate, tokenizer_revision=asked_revision)
        wrong.append(candidate)
    remedy = f"Give --tokenizer with the one that the config named {name}."
    if wrong:
        raise CheckFailedError(f"The tokenizer {wrong[0]} differs from the plan's. {remedy}")
    raise PlanfeedError(f"The plan's tokenizer is not beside the data or the plan. {remedy}")


def _is_readable(path: Location) -> bool:
    """Whether a file is there. A search goes on past a URL that it may not look at."""
    with suppress(PlanfeedError):
        return is_file(path)
    return False


def _differences(lines: Sequence[ShardLine], files: Sequence[IngestedFile]) -> Iterator[str]:
    if len(files) != len(lines):
        yield f"an input of {lines[0].source} has {len(files):,} files, and was planned with {len(lines):,}."
        return
    for line, file in zip(lines, files, strict=True):
        recipe = file.shard.recipe
        if file.shard.records != line.records:
            yield f"{file.path} has {file.shard.records:,} records, and was planned with {line.records:,}."
        elif file.shard.content != line.content:
            suspects = ["the file"]
            suspects += ["its chat template"] * ("template" in recipe)
            suspects += ["the tokenizer's BOS or EOS"] * (recipe.get("tokenizer") not in (None, "bytes"))
            yield f"{file.path} gives other tokens, so {' or '.join(suspects)} differs."
        for name, column in line.columns.items():
            if file.columns[name].digest != column.digest:
                yield f"{file.path}, or its attribute file, has other values of the column {name!r}."


def _listed(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _MOST_SHOWN:,} more."] * (len(items) > _MOST_SHOWN)
    return "".join(f"\n  {item}" for item in [*items[:_MOST_SHOWN], *more])
