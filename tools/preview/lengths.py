"""The lengths in a sample, and what rows of several lengths would do to it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from planfeed.planner.layouts import RowLayout
from planfeed.tools.preview.records import Record, TokenSequence

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_MOST_POWERS = 6


@dataclass(frozen=True)
class _Item:
    """Sequences that must be in one row: a lone one, or the two sides of a record."""

    sequences: Sequence[TokenSequence]
    is_side_by_side: bool = False  # Otherwise each has `seq_len` positions of its own.

    @property
    def length(self) -> int:
        """The least `seq_len` that it fits."""
        return (sum if self.is_side_by_side else max)(map(len, self.sequences))

    def truncated(self, seq_len: int) -> list[TokenSequence]:
        """What truncation leaves: all sequences are capped at the greatest length that fits."""
        cap = seq_len
        if self.is_side_by_side:
            cap = max(seq_len // 2, seq_len - min(map(len, self.sequences)))
        return [TokenSequence(each.tokens[:cap], each.is_target[:cap]) for each in self.sequences]


def measure(
    records: Sequence[Record], layout: RowLayout, packing: str, seq_lens: Iterable[int], *, add_powers: bool
) -> dict[str, Any]:
    """The `lengths` of an input in `preview --json`. `add_powers` adds powers of two to `seq_lens`."""
    if layout.slices_per_record > 1:
        is_side_by_side = layout.holds_pairs and packing != "none"
        items = [_Item(record.sequences, is_side_by_side) for record in records]
        unit = "pair" if is_side_by_side else "longer side"
    else:
        items = [_Item([sequence]) for record in records for sequence in record.sequences]
        unit = "record" if len(items) == len(records) else "sequence"
    lengths = [item.length for item in items]
    found = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    percentiles = dict(zip(_PERCENTILES, map(int, found), strict=True))
    powers = _powers_of_two(percentiles["p50"], percentiles["max"]) if add_powers else []
    sequences = [sequence for item in items for sequence in item.sequences]
    return {
        "unit": unit,
        "count": len(items),
        "tokens": sum(map(len, sequences)),
        "targets": _targets(sequences),
        "percentiles": percentiles,
        "seq_lens": [_losses(items, seq_len, layout) for seq_len in sorted({*seq_lens, *powers})],
    }


def _powers_of_two(median: int, longest: int) -> list[int]:
    """The powers of two from just under the median, until one fits the longest.

    >>> _powers_of_two(300, 1500)
    [256, 512, 1024, 2048]
    """
    first = median.bit_length() - 1
    return [1 << bits for bits in range(first, (longest - 1).bit_length() + 1)][:_MOST_POWERS]


def _losses(items: Sequence[_Item], seq_len: int, layout: RowLayout) -> dict[str, int]:
    """What does not fit `seq_len`, and what `too_long: truncate` would lose of it."""
    too_long = [item for item in items if item.length > seq_len]
    lost = Counter(tokens_lost=0, targets_lost=0, left_without_target=0)
    for item in too_long:
        kept = item.truncated(seq_len)
        if layout.is_causal and not all(each.is_target.any() for each in kept):
            kept = []
            lost["left_without_target"] += 1
        lost["tokens_lost"] += sum(map(len, item.sequences)) - sum(map(len, kept))
        lost["targets_lost"] += _targets(item.sequences) - _targets(kept)
    tokens = sum(len(sequence) for item in too_long for sequence in item.sequences)
    return {"seq_len": seq_len, "too_long": len(too_long), "too_long_tokens": tokens, **lost}


def _targets(sequences: Iterable[TokenSequence]) -> int:
    return sum(int(each.is_target.sum()) for each in sequences)
