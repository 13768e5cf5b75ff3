"""A drawn record becomes the slices that packing starts from: one for each of its sequences.

Most records are one sequence. A pair is two, a conversation under `split_turns` may be many, and an
encoder-decoder's record is a context and a target. No slice ever reaches across a sequence's start.
"""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import lean_kernel
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.entries import Entries, read_entry
from planfeed.planner.catalog.shard_rules import count_targets, next_range, next_sequence, sequence_end
from planfeed.planner.slices import SLICE, length


def slices_of_records(records: Array, catalog: Catalog) -> Array:
    """The slices to pack for some catalog entries. Those of a record are neighbours, and in its order."""
    if not catalog.layout.separates_context:
        return cut_at_sequences(records, catalog)
    sides = np.repeat(records, 2)
    _split_at_targets(sides, catalog.rules, catalog.target_ranges)
    return sides


def cut_at_sequences(slices: Array, catalog: Catalog) -> Array:
    """Cut slices wherever a sequence starts within them. A catalog without any such start costs nothing."""
    if not len(catalog.sequence_starts):
        return slices
    count = _cut_at_starts(slices, catalog.rules, catalog.sequence_starts, np.empty(0, SLICE))
    cut = np.empty(count, SLICE)
    _cut_at_starts(slices, catalog.rules, catalog.sequence_starts, cut)
    return cut


def whole_sequences(slices: Array, catalog: Catalog, inputs: Array) -> Array:
    """Some slices of a source that were never split, as they were before any truncation.

    `inputs` are the source's, in the catalog.
    """
    sides = catalog.layout.slices_per_record
    records = slices[::sides].copy()
    _find_entries(records, catalog.entries, inputs)
    if sides > 1:
        return slices_of_records(records, catalog)
    whole = slices.copy()
    whole["end"] = records["end"]
    _end_with_sequences(whole, catalog.rules, catalog.sequence_starts)
    return whole


def count_responses(slices: Array, catalog: Catalog) -> Array:
    """How many responses start in some slices, and how many end in them. A response is a target range.

    Each count is a sum over tokens, so the counts before and after any cut tell exactly what the cut lost.
    """
    return np.array(_count_range_edges(slices, catalog.rules, catalog.target_ranges))


@lean_kernel
def _cut_at_starts(slices: Array, rules: Array, sequence_starts: Array, out: Array) -> int:
    """Returns the number of slices after cutting, and writes them to `out` unless that is empty."""
    count = 0
    for i in range(len(slices)):
        whole = slices[i]
        rule = rules[whole["shard"]]
        position = whole["position"]
        whole_end = position + length(whole)
        following = next_sequence(sequence_starts, rule, position)
        while position < whole_end:
            end = sequence_end(sequence_starts, rule, following, whole_end)
            if len(out):
                out[count] = whole
                out[count]["start"] = whole["start"] + (position - whole["position"])
                out[count]["end"] = whole["start"] + (end - whole["position"])
                out[count]["position"] = position
            count += 1
            following += 1
            position = end
    return count


@lean_kernel
def _end_with_sequences(slices: Array, rules: Array, sequence_starts: Array) -> None:
    """Shorten each slice to the sequence in which it starts."""
    for i in range(len(slices)):
        each = slices[i]
        rule = rules[each["shard"]]
        following = next_sequence(sequence_starts, rule, each["position"])
        end = sequence_end(sequence_starts, rule, following, each["position"] + length(each))
        each["end"] = each["start"] + (end - each["position"])


@lean_kernel
def _count_range_edges(slices: Array, rules: Array, target_ranges: Array) -> tuple[int, int]:
    starts = ends = 0
    for i in range(len(slices)):
        rule = rules[slices[i]["shard"]]
        start = slices[i]["position"]
        end = start + length(slices[i])
        at = next_range(target_ranges, rule, start)
        while at < rule["end_range"] and target_ranges[at, 0] < end:
            starts += target_ranges[at, 0] >= start
            ends += target_ranges[at, 1] <= end
            at += 1
    return starts, ends


@lean_kernel
def _find_entries(slices: Array, entries: Entries, inputs: Array) -> None:
    """Replace each slice by its record's catalog entry. An input's entries are sorted by shard and record."""
    for i in range(len(slices)):
        entry = slices[i]
        wanted = entry["shard"], entry["record"]
        for number in range(len(inputs)):
            low = inputs[number]["first_entry"]
            high = low + inputs[number]["records"]
            while low < high:
                middle = (low + high) >> 1
                read_entry(entries, middle, entry)
                if (entry["shard"], entry["record"]) == wanted:
                    break
                if (entry["shard"], entry["record"]) < wanted:
                    low = middle + 1
                else:
                    high = middle
            if low < high:
                break


@lean_kernel
def _split_at_targets(sides: Array, rules: Array, target_ranges: Array) -> None:
    """Turn each two copies of a record into its context and its target, which is the record's end."""
    for i in range(0, len(sides), 2):
        context, target = sides[i], sides[i + 1]
        targets = count_targets(target_ranges, rules[context["shard"]], context["position"], length(context))
        context_tokens = length(context) - targets
        context["end"] = target["start"] = context["start"] + context_tokens
        target["position"] += context_tokens
