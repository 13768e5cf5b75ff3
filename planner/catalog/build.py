"""The catalog: every record that may be trained on, as a slice, gathered from the shards' indexes.

It lies in scratch files, so that any number of shards takes a few maps, and a few MiB while it is written.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import threaded_map
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.shard import Index, read_index
from planfeed.planner.catalog.entries import Entries, EntryWriter
from planfeed.planner.catalog.membership import MEMBER, NO_MEMBERSHIP, Membership
from planfeed.planner.catalog.record_filter import KEPT, LONG_RECORD, ClassTotals, RecordFilter
from planfeed.planner.catalog.scratch_array import Scratch
from planfeed.planner.catalog.selection_notes import (
    file_identity,
    holdout_notes,
    input_notes,
    null_column_notes,
    uneven_holdout_notes,
)
from planfeed.planner.catalog.sequence_totals import SequenceTotals
from planfeed.planner.catalog.shard_rules import SHARD_RULES, rules_for
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.corpus.holdout import part_of
from planfeed.planner.drop_reasons import AFTER_SELECTION, RECORDS, TOKENS, no_drops
from planfeed.planner.ingest.columns.of_input import naming_stray_cells
from planfeed.planner.ingest.ingested_file import IngestedFile, files_by_input
from planfeed.planner.layouts import LAYOUTS, RowLayout
from planfeed.planner.selection.inputs import InputSelection, Labels, selections_of
from planfeed.planner.selection.split import find_members

_INDEXES_AHEAD = 8  # From a bucket, each index is a slow download.
_MOST_EPOCH_TOKENS = 2**60
_TARGET_RANGE = np.dtype((np.int64, 2))  # a start and an end, in a shard's payload

# An input's slots in an epoch. It has `records` catalog entries, from `first_entry` on. The epoch passes
# over them a whole number of times, in slots from `first_slot` on, and draws `draws` of those slots.
# Each class of a config's input (see `InputSelection`) counts as an input here.
_INPUT = np.dtype([(name, "i8") for name in ("first_slot", "first_entry", "records", "draws")])

_ONE_CLASS = np.zeros(0, np.int32)  # in place of each record's class


@dataclass(frozen=True)
class SourceCatalog:
    """One epoch of a source. A slot is a position in the epoch before shuffling, and holds one record."""

    inputs: Array  # of _INPUT
    slots: int
    slot_tokens: int  # in all slots
    drops: Array  # of the records that have no slot
    size: int  # the tokens to expect in the slots that are drawn
    shortest: int  # record, or sequence of one
    sequences: SequenceTotals
    most_passes: int  # that an epoch makes over any record
    longest_to_split: int  # record under `too_long: split`
    # How many slots have a record to split that is longer than LONG_RECORD, by the bit length of its size.
    long_slots: Counter[int]
    listed_records: int  # all of them, kept or not, each counted once
    listed_tokens: int
    # The records with tokens that `where` and `subsample` keep, each counted once.
    selected_records: int
    selected_tokens: int
    notes: list[str]  # on a selection that may not be what its author meant

    def most_to_split(self, slots: int) -> int:
        """An upper bound on the tokens of the records to split, in any `slots` of the slots."""
        tokens = 0
        for bits, count in sorted(self.long_slots.items(), reverse=True):
            taken = min(count, slots)
            tokens += taken * min(1 << bits, self.longest_to_split)
            slots -= taken
        return min(tokens + slots * min(LONG_RECORD, self.longest_to_split), self.slot_tokens)


@dataclass(frozen=True)
class Catalog:
    entries: Entries  # one for each kept record, input after input and class after class
    target_ranges: Array  # of all shards
    sequence_starts: Array  # likewise
    rules: Array  # of SHARD_RULES, by shard
    layout: RowLayout
    sources: dict[str, SourceCatalog]
    shards: Sequence[IngestedFile]
    membership: Membership = NO_MEMBERSHIP
    # For each source with `split_by`, the records that are in no member: they are empty, or fail `where`.
    unassigned: dict[str, SourceCatalog] = field(default_factory=dict)


def make_catalog(corpus: Corpus, scratch: Path) -> Catalog:
    """Filter the records of every shard. The catalog's arrays are mapped from nameless files in `scratch`."""
    config = corpus.config
    files = corpus.ingested_files
    layout = LAYOUTS[corpus.layout.kind]
    part = part_of(config, corpus.settings["holdout_used"])
    records_of_input = Counter[tuple[str, int]]()
    for file in files:
        records_of_input[file.source, file.input] += file.shard.records
    if config.holdout:
        _check_single_record_inputs(config, files, records_of_input)
    selections = selections_of(config, {})
    files_of_input = files_by_input(files)
    for key, input_files in files_of_input.items():
        with naming_stray_cells(input_files):
            selections[key].check(input_files[0].columns)
    groups = find_members(selections, corpus.store, files)
    selections = selections_of(config, groups)

    def open_shard(file: IngestedFile) -> tuple[Index, Iterable[Labels]]:
        index = read_index(file.folder, file.shard)
        labels = selections[file.source, file.input].labels(corpus.store, file.columns, index.offsets)
        first = list(itertools.islice(labels, 1))  # so that the columns of small files are read ahead too
        return index, itertools.chain(first, labels)

    rules = np.zeros(len(files), SHARD_RULES)
    classes_of_source: dict[str, list[tuple[int, ClassTotals]]] = defaultdict(list)
    sequences = defaultdict[str, SequenceTotals](SequenceTotals)
    notes = holdout_notes(config, files)
    by_input = itertools.groupby(range(len(files)), lambda shard: (files[shard].source, files[shard].input))
    with (
        EntryWriter(scratch) as entries,
        Scratch(scratch, _TARGET_RANGE) as target_ranges,
        Scratch(scratch, np.int64) as sequence_starts,
        Scratch(scratch, MEMBER) as members,
        threaded_map(open_shard, files, _INDEXES_AHEAD) as opened,
    ):

        def filter_shards(
            numbers: Iterable[int], selection: InputSelection, record_filter: RecordFilter
        ) -> Iterator[tuple[Array, Array]]:
            """For each chunk of an input's records, the kept ones as slices, and their classes."""
            for number in numbers:
                file = files[number]
                index, labels = next(opened)
                sequences[file.source].add(file, index, layout)
                shard_rules = rules_for(file.shard, index, selection.options, layout)
                chunks = record_filter.apply(file.shard, index, shard_rules, number, labels)
                for chunk, kept, verdicts in chunks:
                    _check_fits_in_slices(file, record_filter.longest)
                    if selection.split_by:
                        members.append(chunk.classes // selection.classes_per_member)
                    yield kept, chunk.classes[verdicts == KEPT] if len(selection.repeats) > 1 else _ONE_CLASS
                rules[number] = shard_rules[0]
                rules[number]["first_range"] = target_ranges.count
                target_ranges.append(index.targets)
                rules[number]["end_range"] = target_ranges.count
                rules[number]["first_start"] = sequence_starts.count
                sequence_starts.append(index.sequence_starts)
                rules[number]["end_start"] = sequence_starts.count

        for (source, input_number), shard_numbers in by_input:
            selection = selections[source, input_number]
            is_single_record = records_of_input[source, input_number] == 1
            record_filter = RecordFilter(selection, part, layout, is_single_record=is_single_record)
            chunks = filter_shards(shard_numbers, selection, record_filter)
            first_entries = entries.add_input(chunks, len(selection.repeats))
            classes = record_filter.class_totals()
            notes[source] += null_column_notes(selection, files_of_input[source, input_number])
            notes[source] += input_notes(selection, classes)
            notes[source] += uneven_holdout_notes(selection, classes, part)
            for name, first, totals in zip(selection.sources_of_classes, first_entries, classes, strict=True):
                classes_of_source[name].append((first, totals))
                sequences[name] = sequences[source]
        sources = {
            name: _source_catalog(name, classes, sequences[name], notes.get(name, []))
            for name, classes in classes_of_source.items()
        }
        unassigned = {name: sources.pop(name) for name in groups}
        membership = Membership.of(files, groups, members.finish())
        arrays = entries.finish(), target_ranges.finish(), sequence_starts.finish()
        return Catalog(*arrays, rules, layout, sources, files, membership, unassigned)


def _check_fits_in_slices(file: IngestedFile, longest: int) -> None:
    """A slice has 32 bits for its record's number, and for an offset in the record."""
    if max(longest, file.shard.records) >= 2**32:
        raise PlanfeedError(
            f"{file.path} has {file.shard.records:,} records, of up to {longest:,} tokens. Both numbers "
            "must be under 2^32. Split the file."
        )


def _check_single_record_inputs(
    config: Config, files: Sequence[IngestedFile], records_of_input: Counter[tuple[str, int]]
) -> None:
    """Refuse a file of one record that is a whole input once, and a part of an input elsewhere."""
    was_whole_input: dict[object, bool] = {}
    for file in files:
        if file.shard.records != 1 or config.sources[file.source].inputs[file.input].holdout_by:
            continue
        is_whole_input = records_of_input[file.source, file.input] == 1
        if was_whole_input.setdefault(file_identity(file), is_whole_input) != is_whole_input:
            raise PlanfeedError(
                f"{file.path} is the only record of one input, which holds out its tail, and one of "
                "several in another, which would train on that tail. List it alone in both."
            )


def _source_catalog(
    name: str, classes: list[tuple[int, ClassTotals]], sequences: SequenceTotals, notes: list[str]
) -> SourceCatalog:
    """Lay out an epoch. `classes` has the first catalog entry and the totals of each class of each input."""
    inputs = []
    drops = no_drops()
    long_slots = Counter[int]()
    slots = slot_tokens = size = tokens_in = most_passes = 0
    for first_entry, kept in classes:
        draws = kept.draws
        if draws and not kept.records:
            raise PlanfeedError(
                f"sources.{name}: `choose` asks for {draws:,} records of an input that has none."
            )
        passes = max(1, -(-draws // max(kept.records, 1)))
        if kept.records:
            inputs.append((slots, first_entry, kept.records, draws))
            size += kept.tokens * draws // kept.records
        # This sum is in Python's integers and includes the drops, to guard the int64 table of drops.
        tokens_in += passes * (kept.tokens + int(kept.drops.sum()))
        if tokens_in >= _MOST_EPOCH_TOKENS:
            raise PlanfeedError(f"sources.{name}: an epoch would have over 2^60 tokens. Repeat it less.")
        most_passes = max(most_passes, passes)
        slots += passes * kept.records
        slot_tokens += passes * kept.tokens
        drops += passes * kept.drops
        long_slots.update({bits: passes * n for bits, n in enumerate(kept.long_to_split.tolist()) if n})
    drops_once = sum((kept.drops for _, kept in classes), no_drops())
    dropped_later = drops_once[AFTER_SELECTION].sum(axis=0)
    records = sum(kept.records for _, kept in classes)
    tokens = sum(kept.tokens for _, kept in classes)
    return SourceCatalog(
        inputs=np.array(inputs, _INPUT),
        slots=slots,
        slot_tokens=slot_tokens,
        drops=drops,
        size=size,
        shortest=min(sequences.shortest, *(kept.shortest for _, kept in classes)),
        sequences=sequences,
        most_passes=most_passes,
        longest_to_split=max(kept.longest_to_split for _, kept in classes),
        long_slots=long_slots,
        listed_records=records + int(drops_once[:, RECORDS].sum()),
        listed_tokens=tokens + int(drops_once[:, TOKENS].sum()),
        selected_records=records + int(dropped_later[RECORDS]),
        selected_tokens=tokens + int(dropped_later[TOKENS]),
        notes=notes,
    )
