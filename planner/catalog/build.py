"""The catalog: every record that may be trained on, as a slice, gathered from the shards' indexes.

It lies in scratch files, so that any number of shards takes two maps, and a few MiB while it is written.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.threads import threaded_map
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import Layout
from planfeed.formats.shards.shard import read_index
from planfeed.planner.catalog.record_filter import LONG_RECORD, RULE, RecordFilter, rule_for
from planfeed.planner.catalog.scratch_array import Scratch
from planfeed.planner.config.run import Config
from planfeed.planner.config.schema import exact
from planfeed.planner.drop_reasons import no_drops
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.slices import SLICE

_INDEXES_AHEAD = 8  # From a bucket, each is a slow download.
_MOST_IN_EPOCH = 2**60
_SPAN = np.dtype((np.int64, 2))  # its start and end

# An input's `records` entries start at `first_entry`. An epoch passes over them a whole number of
# times, in slots that start at `first_slot`, and keeps `draws` of those slots.
_INPUT = np.dtype([(name, "i8") for name in ("first_slot", "first_entry", "records", "draws")])


@dataclass(frozen=True)
class SourceCatalog:
    """One epoch of a source."""

    inputs: Array  # of _INPUT
    slots: int
    slot_tokens: int  # in all slots
    drops: Array  # of the records that have no slot
    size: int  # the tokens to expect in the slots that are kept
    shortest: int
    longest: int  # of the records that may be split
    long_slots: Counter[int]  # the slots of such records that are long, by the bits of their lengths

    def most_to_split(self, slots: int) -> int:
        """A bound on the tokens that so many slots have in records that may be split."""
        tokens = 0
        for bits, count in sorted(self.long_slots.items(), reverse=True):
            tokens += min(count, slots) * min(1 << bits, self.longest)
            slots -= min(count, slots)
        return min(tokens + slots * min(LONG_RECORD, self.longest), self.slot_tokens)


@dataclass(frozen=True)
class Catalog:
    entries: Array  # of SLICE
    spans: Array
    rules: Array  # of RULE, by shard
    sources: dict[str, SourceCatalog]
    shards: Sequence[IngestedFile]


def make_catalog(
    config: Config,
    shards: Sequence[IngestedFile],
    layout: Layout,
    part: tuple[Fraction, Fraction],
    scratch: Path,
) -> Catalog:
    """`part` is the range in [0, 1) of the records to use. The others are held out."""
    if config.holdout:
        _check_lone_records(shards)
    rules, inputs = np.zeros(len(shards), RULE), defaultdict(list)
    with (
        Scratch(scratch, SLICE) as entries,
        Scratch(scratch, _SPAN) as spans,
        threaded_map(lambda each: read_index(each.folder, each.shard), shards, _INDEXES_AHEAD) as indexes,
    ):
        for (source, place), group in itertools.groupby(
            enumerate(shards), lambda n: (n[1].source, n[1].input)
        ):
            ingested_files, options = list(group), config.sources[source].inputs[place]
            record_filter = RecordFilter(
                options, part, is_lone=sum(each.shard.records for _, each in ingested_files) == 1
            )
            inputs[source].append((entries.count, record_filter))
            for number, each in ingested_files:
                index, rule = next(indexes), rule_for(each.shard, options, layout)
                for kept, _ in record_filter.sift(each.shard, index, rule, number):
                    entries.append(kept)
                if max(record_filter.longest, each.shard.records) >= 2**32:
                    raise PlanfeedError(
                        f"{each.path} has {each.shard.records:,} records, of up to "
                        f"{record_filter.longest:,} tokens. Both numbers must be under 2^32. Split the file."
                    )
                rules[number] = rule[0]
                rules[number]["first_span"] = spans.count
                spans.append(index.targets)
                rules[number]["last_span"] = spans.count
        sources = {name: _source_catalog(name, own) for name, own in inputs.items()}
        return Catalog(entries.finish(), spans.finish(), rules, sources, shards)


def _check_lone_records(shards: Sequence[IngestedFile]) -> None:
    records = Counter[tuple[str, int]]()  # by input
    is_lone: dict[object, bool] = {}  # by file
    for each in shards:
        records[each.source, each.input] += each.shard.records
    for each in shards:
        is_alone = records[each.source, each.input] == 1
        # Under `identity: index`, files of one size have one origin.
        file = each.shard.origin if each.shard.payload.hashed else each.path.resolve()
        if each.shard.records == 1 and is_lone.setdefault(file, is_alone) != is_alone:
            raise PlanfeedError(
                f"{each.path} is the only record of one input, which holds out its tail, and one of "
                "several in another, which would train on that tail. List it alone in both."
            )


def _source_catalog(name: str, sieves: list[tuple[int, RecordFilter]]) -> SourceCatalog:
    """`sieves` has each input's first entry, and what passed."""
    inputs, drops, long_slots = [], no_drops(), Counter[int]()
    slots = slot_tokens = size = tokens_in = 0
    for first_entry, each in sieves:
        draws = each.options.choose or math.floor(each.records * exact(each.options.repeat or 1))
        if draws and not each.records:
            raise PlanfeedError(
                f"sources.{name}: `choose` asks for {draws:,} records of an input that has none."
            )
        passes = max(1, -(-draws // max(each.records, 1)))
        if each.records:
            inputs.append((slots, first_entry, each.records, draws))
            size += each.tokens * draws // each.records
        # In Python's integers, and with what is left out, since the table of losses would overflow.
        if (tokens_in := tokens_in + passes * (each.tokens + int(each.drops.sum()))) >= _MOST_IN_EPOCH:
            raise PlanfeedError(f"sources.{name}: an epoch would have over 2^60 tokens. Repeat it less.")
        slots += passes * each.records
        slot_tokens += passes * each.tokens
        drops += passes * each.drops
        long_slots.update({bits: passes * n for bits, n in enumerate(each.long_split.tolist()) if n})
    return SourceCatalog(
        inputs=np.array(inputs, _INPUT),
        slots=slots,
        slot_tokens=slot_tokens,
        drops=drops,
        size=size,
        shortest=min(each.shortest for _, each in sieves),
        longest=max(each.longest_split for _, each in sieves),
        long_slots=long_slots,
    )
