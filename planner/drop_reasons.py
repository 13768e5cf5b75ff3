"""The reasons for which tokens are left out. A table of losses is int64 `[reason, (tokens, records)]`."""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import helper

REASONS = (
    *("bad", "empty", "preprocess", "min_tokens", "holdout", "no_targets"),
    *("not_drawn", "exclude", "too_long", "skip_steps", "truncated"),  # All but the last are dropped.
)
BAD, EMPTY, PREPROCESS, MIN_TOKENS, HOLDOUT, NO_TARGETS = range(6)
NOT_DRAWN, EXCLUDE, TOO_LONG, SKIP_STEPS, TRUNCATED = range(6, len(REASONS))


def no_drops() -> Array:
    return np.zeros((len(REASONS), 2), np.int64)


@helper
def count_drop(drops: Array, reason: int, tokens: int) -> None:
    """Count tokens of one record."""
    drops[reason, 0] += tokens
    drops[reason, 1] += 1
