"""The catalog: every record that may be trained on, as a slice, gathered from the shards' indexes.

It lies in scratch files, so that any number of shards takes two maps, and a few MiB while it is written.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import threaded_map
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.shard import read_index
from planfeed.planner.catalog.record_filter import LONG_RECORD, RecordFilter
from planfeed.planner.catalog.scratch_array import Scratch
from planfeed.planner.catalog.shard_rules import SHARD_RULES, rules_for
from planfeed.planner.config.schema import exact
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.corpus.holdout import part_of
from planfeed.planner.drop_reasons import no_drops
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.layouts import LAYOUTS, RowLayout
from planfeed.planner.slices import SLICE

_INDEXES_AHEAD = 8  # From a bucket, each index is a slow download.
_MOST_EPOCH_TOKENS = 2**60
_TARGET_RANGE = np.dtype((np.int64, 2))  # a start and an end, in a shard's payload

# An input's place in an epoch. It has `records` catalog entries, from `first_entry` on. The epoch passes
# over them a whole number of times, in slots from `first_slot` on, and draws `draws` of those slots.
_INPUT = np.dtype([(name, "i8") for name in ("first_slot", "first_entry", "records", "draws")])


@dataclass(frozen=True)
class SourceCatalog:
    """One epoch of a source. A slot is a position in the epoch before shuffling, and holds one record."""

    inputs: Array  # of _INPUT
    slots: int
    slot_tokens: int  # in all slots
    drops: Array  # of the records that have no slot
    size: int  # the tokens to expect in the slots that are drawn
    shortest: int  # record
    longest_to_split: int  # record under `too_long: split`
    # How many slots have a record to split that is longer than LONG_RECORD, by the bit length of its size.
    long_slots: Counter[int]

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
    entries: Array  # of SLICE, one for each kept record, input after input
    target_ranges: Array  # of all shards
    rules: Array  # of SHARD_RULES, by shard
    layout: RowLayout
    sources: dict[str, SourceCatalog]
    shards: Sequence[IngestedFile]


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
        _check_single_record_inputs(files, records_of_input)

    rules = np.zeros(len(files), SHARD_RULES)
    inputs_of_source = defaultdict(list)
    by_input = itertools.groupby(range(len(files)), lambda shard: (files[shard].source, files[shard].input))
    with (
        Scratch(scratch, SLICE) as entries,
        Scratch(scratch, _TARGET_RANGE) as target_ranges,
        threaded_map(lambda file: read_index(file.folder, file.shard), files, _INDEXES_AHEAD) as indexes,
    ):
        for (source, input_number), shard_numbers in by_input:
            options = config.sources[source].inputs[input_number]
            is_single_record = records_of_input[source, input_number] == 1
            record_filter = RecordFilter(options, part, is_single_record=is_single_record)
            inputs_of_source[source].append((entries.count, record_filter))
            for number in shard_numbers:
                file = files[number]
                index = next(indexes)
                shard_rules = rules_for(file.shard, options, layout)
                for kept, _ in record_filter.apply(file.shard, index, shard_rules, number):
                    entries.append(kept)
                _check_fits_in_slices(file, record_filter.longest)
                rules[number] = shard_rules[0]
                rules[number]["first_range"] = target_ranges.count
                target_ranges.append(index.targets)
                rules[number]["end_range"] = target_ranges.count
        sources = {name: _source_catalog(name, inputs) for name, inputs in inputs_of_source.items()}
        return Catalog(entries.finish(), target_ranges.finish(), rules, layout, sources, files)


def _check_fits_in_slices(file: IngestedFile, longest: int) -> None:
    """A slice has 32 bits for its record's number, and for an offset in the record."""
    if max(longest, file.shard.records) >= 2**32:
        raise PlanfeedError(
            f"{file.path} has {file.shard.records:,} records, of up to {longest:,} tokens. Both numbers "
            "must be under 2^32. Split the file."
        )


def _check_single_record_inputs(
    files: Sequence[IngestedFile], records_of_input: Counter[tuple[str, int]]
) -> None:
    """Refuse a file of one record that is a whole input once, and a part of an input elsewhere."""
    was_whole_input: dict[object, bool] = {}
    for file in files:
        if file.shard.records != 1:
            continue
        is_whole_input = records_of_input[file.source, file.input] == 1
        # Under `identity: index`, different files of one size have one origin.
        identity = file.shard.origin if file.shard.payload.hashed else file.path.resolve()
        if was_whole_input.setdefault(identity, is_whole_input) != is_whole_input:
            raise PlanfeedError(
                f"{file.path} is the only record of one input, which holds out its tail, and one of "
                "several in another, which would train on that tail. List it alone in both."
            )


def _source_catalog(name: str, filtered: list[tuple[int, RecordFilter]]) -> SourceCatalog:
    """Lay out an epoch. `filtered` has each input's first catalog entry, and its filter with the totals."""
    inputs = []
    drops = no_drops()
    long_slots = Counter[int]()
    slots = slot_tokens = size = tokens_in = 0
    for first_entry, kept in filtered:
        draws = kept.options.choose or math.floor(kept.records * exact(kept.options.repeat or 1))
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
        slots += passes * kept.records
        slot_tokens += passes * kept.tokens
        drops += passes * kept.drops
        long_slots.update({bits: passes * n for bits, n in enumerate(kept.long_to_split.tolist()) if n})
    return SourceCatalog(
        inputs=np.array(inputs, _INPUT),
        slots=slots,
        slot_tokens=slot_tokens,
        drops=drops,
        size=size,
        shortest=min(kept.shortest for _, kept in filtered),
        longest_to_split=max(kept.longest_to_split for _, kept in filtered),
        long_slots=long_slots,
    )
