"""What the kernels must know of each shard: what to do with a long record, and which tokens are targets."""

from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import helper
from planfeed.formats.shards.shard import Shard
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
    ]
)


def rules_for(shard: Shard, options: Input, layout: RowLayout) -> Array:
    """An array of one `SHARD_RULES`, which refers to the target ranges in the shard's own index."""
    policy = options.too_long or ("drop" if layout.holds_pairs else "truncate" if shard.masked else "split")
    lead = 1 if layout.is_causal else 0
    return np.array([(_TOO_LONG_POLICIES.index(policy), lead, shard.masked, 0, shard.spans)], SHARD_RULES)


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
    low = rules["first_range"]
    high = rules["end_range"]
    while low < high:  # Find the first range that ends after `start`.
        middle = (low + high) // 2
        if target_ranges[middle, 1] <= start:
            low = middle + 1
        else:
            high = middle
    count = 0
    while low < rules["end_range"] and target_ranges[low, 0] < end:
        count += min(target_ranges[low, 1], end) - max(target_ranges[low, 0], start)
        low += 1
    return count
