"""What each stage leaves out of the catalog: its exclusions, and the records that fail its `where`.

A stage's conditions are computed when it begins, into one bit a record in a scratch file.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.plan.manifest import EpochSize
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.scratch_array import Scratch
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.corpus.exclude import Excluded, excluded_by_source
from planfeed.planner.ingest.ingested_file import IngestedFile, files_by_input
from planfeed.planner.selection.chunks import check_condition, passing_in_file
from planfeed.planner.slices import lengths


@dataclass(frozen=True)
class _Passing:
    """For each record of the sources that have conditions in a stage, whether it passes them."""

    first_bytes: Array  # by shard: where its records' bits start
    bits: Array


@dataclass(frozen=True)
class StageFilter:
    """What one stage leaves out of one source."""

    excluded: Excluded
    conditions: Mapping[str, str]  # by their key paths. A record must pass all.
    passing: _Passing | None  # set if there are conditions

    def fails(self, slices: Array) -> Array:
        """For each slice, whether its record fails a condition."""
        if self.passing is None:
            return np.zeros(len(slices), bool)
        records = slices["record"]
        packed_bits = self.passing.bits[self.passing.first_bytes[slices["shard"]] + (records >> 3)]
        return np.asarray((packed_bits >> (records & 7)) & 1 == 0)

    def keeps_same_records(self, earlier: "StageFilter") -> bool:
        has_same_conditions = set(self.conditions.values()) == set(earlier.conditions.values())
        return has_same_conditions and len(self.excluded) == len(earlier.excluded)  # Exclusions only grow.


NO_FILTER = StageFilter(Excluded(np.zeros(0), np.zeros(0)), {}, None)


def epoch_size(catalog: Catalog, name: str, stage_filter: StageFilter) -> EpochSize:
    """What to expect in an epoch of a source, after a stage's `where` and exclusions.

    Like `SourceCatalog.size`, it is after selection, the holdout and `repeat`, and before `too_long`.
    """
    source = catalog.sources[name]
    if stage_filter.keeps_same_records(NO_FILTER):
        return EpochSize(int(source.inputs["draws"].sum()), source.size)
    epoch_records = epoch_tokens = 0
    for first, count, draws in source.inputs[["first_entry", "records", "draws"]].tolist():
        records = tokens = 0
        for entries in catalog.entries.chunks(first, count):
            is_out = stage_filter.fails(entries) | stage_filter.excluded.covers(entries)
            kept = lengths(entries)[~is_out]
            records += len(kept)
            tokens += int(kept.sum())
        epoch_records += records * draws // count
        epoch_tokens += tokens * draws // count
    return EpochSize(epoch_records, epoch_tokens)


def stage_filters(
    corpus: Corpus, config: Config, listed_as: Mapping[str, str], source_of_shard: Array, scratch: Path
) -> Iterator[dict[str, StageFilter]]:
    """For one stage after another, the filter of each source. All conditions are checked before the first.

    `config` has the members of a source with `split_by`, and `listed_as` names the source of their files.
    """
    conditions = [
        {name: config.stage_conditions(number, name) for name in listed_as}
        for number in range(len(config.stages))
    ]
    _check_conditions(conditions, listed_as, corpus.ingested_files)
    by_stage = excluded_by_source(corpus.config, corpus.exclusions, source_of_shard)
    passing: dict[str, _Passing] = {}
    for number, by_source in enumerate(conditions):
        excluded = dict(zip(corpus.config.sources, map(next, by_stage), strict=True))
        if not (number and by_source == conditions[number - 1]):
            passing = _find_passing(corpus, by_source, listed_as, scratch)
        yield {
            name: StageFilter(excluded[listed], by_source[name], passing.get(name))
            for name, listed in listed_as.items()
        }


def _check_conditions(
    conditions: Sequence[Mapping[str, Mapping[str, str]]],
    listed_as: Mapping[str, str],
    files: Sequence[IngestedFile],
) -> None:
    """Refuse any stage's condition that does not fit the types of an input's columns."""
    of_files: dict[str, dict[str, str]] = defaultdict(dict)
    for by_source in conditions:
        for name, by_key_path in by_source.items():
            of_files[listed_as[name]] |= by_key_path
    for (source, _), (file, *_) in files_by_input(files).items():
        for key_path, text in of_files[source].items():
            check_condition(text, key_path, file.columns)


def _find_passing(
    corpus: Corpus, by_source: Mapping[str, Mapping[str, str]], listed_as: Mapping[str, str], scratch: Path
) -> dict[str, _Passing]:
    """The bits of each source that has conditions. Members with the same conditions share theirs."""
    # For each listed source, the distinct sets of conditions on its files.
    variants: dict[str, list[Mapping[str, str]]] = defaultdict(list)
    variant_of = {}
    for name, conditions in by_source.items():
        if conditions:
            distinct = variants[listed_as[name]]
            if conditions not in distinct:
                distinct.append(conditions)
            variant_of[name] = distinct.index(conditions)
    if not variants:
        return {}
    first_bytes = np.zeros((max(map(len, variants.values())), len(corpus.ingested_files)), np.int64)
    known: dict[str, int] = {}  # Several sources may read one file, which then needs its bits only once.
    with Scratch(scratch, np.uint8) as bits:
        for number, file in enumerate(corpus.ingested_files):
            columns = {name: [column.key, column.type] for name, column in file.columns.items()}
            for variant, conditions in enumerate(variants[file.source]):
                question = digest_of(file.key, columns, conditions)
                if question not in known:
                    known[question] = bits.count
                    chunks = passing_in_file(corpus.store, file, conditions)
                    for packed in _as_bits(passes for _, passes in chunks):
                        bits.append(packed)
                first_bytes[variant, number] = known[question]
        all_bits = bits.finish()
    return {name: _Passing(first_bytes[variant], all_bits) for name, variant in variant_of.items()}


def _as_bits(chunks: Iterator[Array]) -> Iterator[Array]:
    """Pack chunks of Booleans end to end. A chunk may end within a byte."""
    rest = np.zeros(0, bool)
    for chunk in chunks:
        flags = np.concatenate([rest, chunk])
        in_whole_bytes, rest = np.split(flags, [len(flags) // 8 * 8])
        yield np.packbits(in_whole_bytes, bitorder="little")
    yield np.packbits(rest, bitorder="little")
