"""A description of each input of a config, from a sample of its records."""

import itertools
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from planfeed.formats.plan.column_notes import split_off_unused
from planfeed.formats.plan.directory import PathLike
from planfeed.formats.storage.locations import Location
from planfeed.planner.catalog.shard_rules import too_long_policy
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.corpus import load_config, store_of
from planfeed.planner.discovery.datasets import facts_of
from planfeed.planner.discovery.listing import (
    ListedFile,
    check_inputs,
    inputs_of,
    list_files,
    resolve_input,
    with_inputs,
)
from planfeed.planner.ingest.encoders.documents import Encoded
from planfeed.planner.ingest.resources import Resources, load_resources
from planfeed.planner.layouts import RowLayout, layout_for
from planfeed.tools.audit.show import Decode, as_values, decoder_of, marked_tokens
from planfeed.tools.preview.lengths import measure
from planfeed.tools.preview.records import Record, fields_of, records_of
from planfeed.tools.preview.sample import FileSample, sample_files

# A config need not have these keys yet. Their stand-ins have many divisors, so they suit any usual `mesh`,
# `micro_batch_size` and `align`.
_DEFAULTS = {"seq_len": 2**17 * 315, "global_batch_size": 2**20 * 315}


@dataclass(frozen=True)
class _Preview:
    """What the inputs' descriptions share."""

    config: Config
    resources: Resources
    layout: RowLayout
    decode: Decode
    records: int
    sample: int
    seq_lens: Sequence[int]


def preview(
    config: PathLike | Mapping[str, Any],
    overrides: Mapping[str, Any],
    *,
    records: int,
    sample: int,
    seq_lens: Sequence[int] = (),
) -> dict[str, Any]:
    """What `planfeed preview --json` prints. Of each input it reads `sample` records, and shows `records`.

    Without `seq_lens`, it measures the config's, and some powers of two that suit the sample.
    """
    settings, base = load_config(config, overrides, _DEFAULTS)
    check_inputs(settings)
    # Finding a tokenizer or a data set leaves memos in a store, and the config's must stay as it is.
    with tempfile.TemporaryDirectory(prefix="planfeed-preview-") as scratch:
        settings = _resolved(replace(settings, store=scratch), base)
        files = defaultdict(list)
        for file in list_files(settings, base):
            files[file.source, file.input].append(file)
        resources = load_resources(settings, base)
        layout = layout_for(settings.layout, settings.fields)
        decode = decoder_of(resources.tokenizer)
        shared = _Preview(settings, resources, layout, decode, records, sample, seq_lens)
        inputs = [
            {"source": source, "input": number, **_describe(shared, each, files[source, number])}
            for source, number, _, each in inputs_of(settings)
        ]
    return {"inputs": inputs}


def _resolved(config: Config, base: Path) -> Config:
    store = store_of(config, base)
    inputs = (
        resolve_input(each, base, config.storage, store, key_path, download=False)
        for _, _, key_path, each in inputs_of(config)
    )
    return with_inputs(config, inputs)


def _describe(shared: _Preview, settings: Input, files: Sequence[ListedFile]) -> dict[str, Any]:
    samples = sample_files(files, shared.resources, shared.config.limits, shared.sample)
    notes, unused = split_off_unused(sum((each.notes for each in samples), Counter(facts_of(settings).notes)))
    return {
        "files": len(files),
        "sample": [
            {
                "file": _name_of(each.file.path),
                "records": each.records,
                "is_whole": each.is_whole,
                "met_large_record": each.met_large_record,
            }
            for each in samples
        ],
        "not_applied": _selecting_keys(shared.config, files[0].source, settings),
        "unused_columns": unused,
        "notes": notes,
        "on_error": settings.on_error,
        "bad_records": [bad for each in samples for bad in _bad_records(each)],
        **(_describe_fields if settings.fields else _describe_tokens)(shared, samples),
    }


def _describe_fields(shared: _Preview, samples: Sequence[FileSample]) -> dict[str, Any]:
    records = (
        {
            "file": _name_of(sample.file.path),
            "record": number,
            "fields": {name: as_values(values)[0] for name, values in fields.items()},
        }
        for sample in samples
        for number, fields in fields_of(sample)
    )
    return {"records": list(itertools.islice(records, shared.records)), "too_long": None, "lengths": None}


def _describe_tokens(shared: _Preview, samples: Sequence[FileSample]) -> dict[str, Any]:
    config = shared.config
    found = [(each.file.path, record) for each in samples for record in records_of(each, shared.layout)]
    shown = [
        {"file": _name_of(path), "record": record.number, "sequences": list(_sequences(shared, record))}
        for path, record in found[: shared.records]
    ]
    if not found:
        return {"records": shown, "too_long": None, "lengths": None}
    chunks = (chunk.encoded for each in samples for chunk in each.chunks)
    is_masked = any(isinstance(each, Encoded) and each.is_target is not None for each in chunks)
    configured = {stage.seq_len for stage in config.stages} - {_DEFAULTS["seq_len"]}
    lengths = measure(
        [record for _, record in found],
        shared.layout,
        config.stages[0].packing,
        shared.seq_lens or configured,
        add_powers=not shared.seq_lens,
    )
    too_long = too_long_policy(samples[0].file.settings, shared.layout, is_masked=is_masked)
    return {"records": shown, "too_long": too_long, "lengths": lengths}


def _sequences(shared: _Preview, record: Record) -> Iterator[dict[str, Any]]:
    sides: Sequence[str | None] = [None] * len(record.sequences)
    if shared.layout.holds_pairs:
        sides = "chosen", "rejected"
    elif shared.layout.separates_context:
        sides = "context", "target"
    for side, sequence in zip(sides, record.sequences, strict=True):
        yield {"side": side, **marked_tokens(sequence.tokens, sequence.is_target, shared.decode)}


def _bad_records(sample: FileSample) -> Iterator[dict[str, Any]]:
    for chunk in sample.chunks:
        for position, reason in sorted(chunk.encoded.faults.items()):
            line = chunk.lines[position] if chunk.lines else None
            record = chunk.first_record + position
            yield {"file": _name_of(sample.file.path), "record": record, "line": line, "reason": reason}


def _selecting_keys(config: Config, source: str, settings: Input) -> list[str]:
    """The keys that choose among an input's records, or repeat some. They act after ingest."""
    stages = range(len(config.stages))
    has_where = any(config.stage_conditions(stage, source) for stage in stages)
    given = {
        "where": settings.where or config.sources[source].where or has_where,
        "upsample": settings.upsample,
        "subsample": settings.subsample,
        "choose": settings.choose,
        "min_tokens": settings.min_tokens > 1,
        "holdout": config.holdout,
        "exclude": any(stage.exclude for stage in config.stages),
    }
    return [key for key, value in given.items() if value]


def _name_of(path: Location) -> str:
    return os.path.relpath(path) if isinstance(path, Path) and path.is_relative_to(Path.cwd()) else str(path)
