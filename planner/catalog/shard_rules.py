"""What the kernels must know of each shard: its `too_long`, its targets, and where its sequences start."""

from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import helper
from planfeed.formats.shards.shard import Index, Shard
from planfeed.planner.config.inputs import Input
from planfeed.planner.layouts import RowLayout

_TOO_LONG_POLICIES = ("split", "truncate", "drop", "error")
SPLIT, TRUNCATE, DROP, ERROR = range(len(_TOO_LONG_POLICIES))

SHARD_RULES = np.dtype(
    [
        ("too_long", "i8"),  # SPLIT, TRUNCATE, DROP or ERROR
        ("lead", "i8"),  # the tokens at the start of a slice that are no targets, as nothing predicts them
        ("masked", "i8"),  # 1 if only the tokens in the shard's target ranges are targets
        # The shard's target ranges are `target_ranges[first_range:end_range]`.
        ("first_range", "i8"),
        ("end_range", "i8"),
        # Its records' later sequences start at `sequence_starts[first_start:end_start]`.
        ("first_start", "i8"),
        ("end_start", "i8"),
    ]
)


def too_long_policy(options: Input, layout: RowLayout, *, is_masked: bool) -> str:
    """An input's `too_long`, or else the default for its kind of record."""
    return options.too_long or ("drop" if layout.holds_pairs else "truncate" if is_masked else "split")


def rules_for(shard: Shard, index: Index, options: Input, layout: RowLayout) -> Array:
    """An array of one `SHARD_RULES`, which refers to the arrays of the shard's own index."""
    policy = too_long_policy(options, layout, is_masked=shard.masked)
    lead = 1 if layout.is_causal else 0
    parts = 0, len(index.targets), 0, len(index.sequence_starts)
    return np.array([(_TOO_LONG_POLICIES.index(policy), lead, shard.masked, *parts)], SHARD_RULES)


@helper
def next_sequence(sequence_starts: Array, rules: Any, position: int) -> int:
    """The index of a shard's first sequence start after `position`, or `end_start` if it has none."""
    low = rules["first_start"]
    high = rules["end_start"]
    while low < high:
        middle = (low + high) // 2
        if sequence_starts[middle] <= position:
            low = middle + 1
        else:
            high = middle
    return int64(low)


@helper
def sequence_end(sequence_starts: Array, rules: Any, following: int, end: int) -> int:
    """Where a sequence ends: at the start with index `following`, or at `end` if that comes first."""
    return min(int64(sequence_starts[following]), end) if following < rules["end_start"] else end


@helper
def count_targets(target_ranges: Array, rules: Any, position: int, tokens: int) -> int:
    """The number of targets in a slice that starts at `position` in a shard's payload."""
    # The search is in another function so that this one is inlined, and an unmasked shard costs no call.
    start = position + int64(rules["lead"])
    end = position + tokens
    return _count_in_ranges(target_ranges, rules, start, end) if rules["masked"] else end - start


@helper
def _count_in_ranges(target_ranges: Array, rules: Any, start: int, end: int) -> int:
    """The number of positions in `start:end` that lie in one of the shard's target ranges."""
    at = next_range(target_ranges, rules, start)
    count = 0
    while at < rules["end_range"] and target_ranges[at, 0] < end:
        count += min(target_ranges[at, 1], end) - max(target_ranges[at, 0], start)
        at += 1
    return count


@helper
def next_range(target_ranges: Array, rules: Any, position: int) -> int:
    """The index of a shard's first target range that ends after `position`, or `end_range` if it has none."""
    low = rules["first_range"]
    high = rules["end_range"]
    while low < high:
        middle = (low + high) // 2
        if target_ranges[middle, 1] <= position:
            low = middle + 1
        else:
            high = middle
    return int64(low)
