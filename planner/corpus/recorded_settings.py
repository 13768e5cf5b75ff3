"""A config as plan.json records it: resolved, and without lists that can be long."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.decode import fields
from planfeed.formats.plan.exclusions import ENTRIES_KEY, RecordedEntry
from planfeed.formats.plan.manifest import Layout
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.parse import parse_config
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.exclude import describe_exclusions
from planfeed.planner.discovery.paths import without_secrets
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.tokenizer.load import TokenizerFacts

# The keys of an input that the steps after ingest read.
_AFTER_INGEST = ("min_tokens", "too_long", "repeat", "choose", "where", "upsample", "subsample", "holdout_by")
# The keys of an input that change no shard.
NOT_IN_SHARDS = (*_AFTER_INGEST, "on_error", "columns")


def recorded_settings(
    config: Config,
    tokenizer: TokenizerFacts | None,
    layout: Layout,
    holdout: str | None,
    files: Sequence[IngestedFile],
    exclusions: Array,
    entries: Sequence[Sequence[RecordedEntry]],
) -> dict[str, Any]:
    settings: dict[str, Any] = as_json(_without_files(config))
    del settings["store"], settings["storage"], settings["limits"]  # They change no batch.
    settings |= {
        "pad_id": layout.pad_id,
        "tokenizer_digest": tokenizer and tokenizer.digest,
        "tokenizer_revision": tokenizer and tokenizer.revision,
        "holdout": list(map(list, config.holdout.items())),  # A list, because the parts' order matters.
        "holdout_used": holdout,
    }
    for source in settings["sources"].values():
        for recorded in source["inputs"]:
            del recorded["files"]
            if recorded["upsample"] is not None:  # A list, because the conditions' order matters.
                recorded["upsample"] = list(map(list, recorded["upsample"].items()))
            for key in "manifest", "dataset":
                recorded[key] = recorded[key] and without_secrets(recorded[key])
            recorded["attributes"] = recorded["attributes"] and list(
                map(without_secrets, recorded["attributes"])
            )
    for file in files:
        if file.listing_version:
            recorded = settings["sources"][file.source]["inputs"][file.input]
            recorded["listing_version"] = file.listing_version
    descriptions = describe_exclusions(exclusions, len(config.stages), files)
    for stage, name, excluded in zip(settings["stages"], config.stage_names, descriptions, strict=True):
        stage |= {"name": name, "exclude": excluded, "where": stage["where"] or None}
    for stage, of_stage in zip(settings["stages"], entries, strict=True):
        if of_stage:
            stage[ENTRIES_KEY] = as_json(of_stage)
    return settings


def config_from(settings: dict[str, Any]) -> Config:
    """The config that recorded settings stand for, as far as the steps after ingest read it."""
    raw = {key: value for key, value in settings.items() if key in fields(Config)}
    raw["holdout"] = dict(settings["holdout"])
    raw["stages"] = [
        {key: value for key, value in stage.items() if key not in ("exclude", ENTRIES_KEY)}
        for stage in settings["stages"]
    ]
    raw["sources"] = {
        name: {**source, "inputs": list(map(_input_from, source["inputs"]))}
        for name, source in settings["sources"].items()
    }
    return parse_config(raw, {})


def _input_from(recorded: dict[str, Any]) -> dict[str, Any]:
    """An input's keys that are read after ingest. One that an older plan lacks takes its default."""
    raw = {key: recorded[key] for key in _AFTER_INGEST if recorded.get(key) is not None}
    if "upsample" in raw:
        raw["upsample"] = dict(raw["upsample"])
    return {"files": "-", **raw}


def as_json(value: object) -> Any:
    """Settings as strict JSON would give them back."""
    return json.loads(json.dumps(msgspec.to_builtins(value)), parse_constant=_as_word)


def _as_word(constant: str) -> str:
    """Strict JSON has no NaN or Infinity, and a config may spell them as text."""
    return constant.lower().removesuffix("inity")


def _without_files(config: Config) -> Config:
    """The config without its lists of files and exclusions, and without its storage's secrets."""
    replace = msgspec.structs.replace
    sources = {
        name: replace(source, inputs=[replace(each, files=[]) for each in source.inputs])
        for name, source in config.sources.items()
    }
    stages = [replace(stage, exclude=[]) for stage in config.stages]
    return replace(config, sources=sources, stages=stages, storage=Storage())
