"""A corpus is all that planning starts from. This module makes one by ingest, or from a lock."""

import dataclasses
import os
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.machine import usable_cores
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import PathLike
from planfeed.formats.plan.manifest import Layout
from planfeed.formats.readers.base import DEFAULT_RECORD_LENGTH
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.locations import location
from planfeed.planner.config.groups import mixed_sources
from planfeed.planner.config.parse import parse_config
from planfeed.planner.config.run import Config
from planfeed.planner.config.yaml_file import read_config_file
from planfeed.planner.corpus.exclude import list_exclusions
from planfeed.planner.corpus.from_lock import read_lock
from planfeed.planner.corpus.holdout import evaluation_config
from planfeed.planner.corpus.layout import find_layout
from planfeed.planner.corpus.past import Past, resolve_inputs, with_listing_version
from planfeed.planner.corpus.recorded_settings import recorded_settings
from planfeed.planner.discovery.datasets import check_record_count, facts_of
from planfeed.planner.discovery.listing import check_inputs, inputs_of, list_files
from planfeed.planner.discovery.paths import local_path
from planfeed.planner.ingest.cluster import ingest_on
from planfeed.planner.ingest.columns.of_input import with_typed_columns
from planfeed.planner.ingest.ingested_file import (
    CUT_BY_DEFAULT,
    IngestedFile,
    files_by_input,
    with_unused_columns_noted_once,
)
from planfeed.planner.ingest.resources import load_resources
from planfeed.planner.ingest.run import Ingest, Progress, ingest_files
from planfeed.planner.ingest.shard_keys import EarlierShards
from planfeed.planner.tokenizer.load import Tokenizer, TokenizerFacts
from planfeed.planner.tokenizer.saved import save_tokenizer


@dataclass(frozen=True)
class Corpus:
    config: Config  # resolved, and for an evaluation plan that plan's own
    settings: dict[str, Any]  # as plan.json records them
    layout: Layout
    store: Store
    ingested_files: list[IngestedFile]
    exclusions: Array
    tokenizer: Tokenizer | None = None  # loaded only by ingest


def load_config(
    config: PathLike | Mapping[str, Any], overrides: Mapping[str, Any], defaults: Mapping[str, Any] = {}
) -> tuple[Config, Path]:
    """The config, and the folder where its relative paths start."""
    if not isinstance(config, str | os.PathLike):
        return parse_config(config, overrides, defaults), Path.cwd()
    path = local_path(os.fspath(config), Path.cwd())
    raw = read_config_file(path)
    try:
        return parse_config(raw, overrides, defaults), path.parent
    except PlanfeedError as error:
        raise PlanfeedError(f"{config}: {error}") from None


def store_of(config: Config, base: Path) -> Store:
    return Store(location(config.store, base, config.storage))


def ingest_corpus(
    config: Config,
    base: Path,
    *,
    holdout: str | None,
    workers: int | None,
    rehash: bool,
    progress: Progress,
    executor: Executor | None = None,
    past: Past | None = None,
) -> Corpus:
    """List and ingest a config's files.

    Inputs that are as they were in `past` keep their files and shards, even if ingest was corrected since.
    """
    past = past or {}
    if workers is None:
        workers = 1 if executor else usable_cores()
    check_inputs(config)
    store = store_of(config, base)
    config, listing_versions = resolve_inputs(config, base, store, past)
    files = list_files(config, base)
    resources = load_resources(config, base)
    if resources.tokenizer:
        save_tokenizer(resources.tokenizer, store)
    store.sweep()
    earlier = {key: EarlierShards(store, old.shards) for key, old in past.items()}
    ingest = Ingest(store, resources, config.limits, workers, rehash, earlier)
    if executor:
        ingested_files = ingest_on(executor, ingest, files, progress)
    else:
        ingested_files = ingest_files(ingest, files, progress)
    ingested_files = list(with_unused_columns_noted_once(_check_splits(config, ingested_files)))
    ingested_files = [
        with_listing_version(file, listing_versions[file.source, file.input]) for file in ingested_files
    ]
    tokenizer_facts = resources.tokenizer.facts if resources.tokenizer else None
    corpus = _assemble(config, base, ingested_files, tokenizer_facts, holdout)
    return dataclasses.replace(corpus, tokenizer=resources.tokenizer)


def _check_splits(config: Config, ingested_files: list[IngestedFile]) -> list[IngestedFile]:
    """Check each data set's records against its card's count, and add the split's notes to its first file."""
    of_input = files_by_input(ingested_files)
    checked = []
    for source, number, key_path, settings in inputs_of(config):
        files = of_input[source, number]
        check_record_count(settings, len(files), sum(file.shard.records for file in files), key_path)
        checked += [files[0].with_notes(facts_of(settings).notes), *files[1:]]
    return checked


def locked_corpus(config: Config, base: Path, lock: Path, *, holdout: str | None) -> Corpus:
    """The corpus of a config, from its lock and the store. No data file is read, listed or looked at."""
    check_inputs(config)
    config, ingested_files, tokenizer = read_lock(lock, config, base, store_of(config, base))
    return _assemble(config, base, ingested_files, tokenizer, holdout)


def _assemble(
    config: Config,
    base: Path,
    ingested_files: list[IngestedFile],
    tokenizer: TokenizerFacts | None,
    holdout: str | None,
) -> Corpus:
    ingested_files = with_typed_columns(config, ingested_files)
    if holdout is not None:
        config = evaluation_config(config, holdout)
    _check_record_lengths(config, ingested_files)
    store = store_of(config, base)
    exclusions, entries = list_exclusions(config, base, store, ingested_files)
    layout = find_layout(config, tokenizer, ingested_files)
    settings = recorded_settings(config, tokenizer, layout, holdout, ingested_files, exclusions, entries)
    return Corpus(config, settings, layout, store, ingested_files, exclusions)


def _check_record_lengths(config: Config, ingested_files: list[IngestedFile]) -> None:
    """Refuse rows that are longer than the records into which a flat token file is cut by default."""
    cut_files = {file.source: file for file in reversed(ingested_files) if CUT_BY_DEFAULT in file.shard.notes}
    for number, stage in enumerate(config.stages if cut_files else []):
        file = next((cut_files[name] for name in mixed_sources(config, number) if name in cut_files), None)
        if file and stage.seq_len > DEFAULT_RECORD_LENGTH:
            raise PlanfeedError(
                f"{file.path} is cut into records of {DEFAULT_RECORD_LENGTH:,} tokens, so one could not fill "
                f"a row of {stage.seq_len:,}. Set `record_length`, or `separator`. A run in flight keeps "
                f"its past with `record_length: {DEFAULT_RECORD_LENGTH}`."
            )
