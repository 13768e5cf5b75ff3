"""A sample's records, one at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.shards.shard import FIELD_DTYPES
from planfeed.planner.ingest.encoders.documents import Encoded
from planfeed.planner.ingest.encoders.fields import Projected
from planfeed.planner.layouts import RowLayout
from planfeed.tools.preview.sample import FileSample


@dataclass(frozen=True)
class TokenSequence:
    tokens: Array
    is_target: Array  # as the loss will have it

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class Record:
    """A record that has tokens. An encoder-decoder's has two sequences: its context and its target."""

    number: int  # in its file
    sequences: list[TokenSequence]


def records_of(sample: FileSample, layout: RowLayout) -> Iterator[Record]:
    for chunk in sample.chunks:
        encoded = chunk.encoded
        assert isinstance(encoded, Encoded)
        bounds = itertools.pairwise([0, *encoded.lengths.cumsum().tolist()])
        for number, (start, end) in enumerate(bounds, chunk.first_record):
            if start < end:
                edges = itertools.pairwise([start, *_later_starts(encoded, start, end, layout), end])
                yield Record(number, [_sequence(encoded, slice(*each), layout) for each in edges])


def _later_starts(encoded: Encoded, start: int, end: int, layout: RowLayout) -> list[int]:
    """Where the second and later sequences start, of the record whose tokens are `start:end`."""
    if layout.separates_context:
        assert encoded.is_target is not None
        return [end - int(encoded.is_target[start:end].sum())]
    if (starts := encoded.sequence_starts) is None:
        return []
    return list(map(int, starts[(start < starts) & (starts < end)]))


def _sequence(encoded: Encoded, part: slice, layout: RowLayout) -> TokenSequence:
    tokens = encoded.tokens[part]
    is_target = np.ones(len(tokens), bool) if encoded.is_target is None else encoded.is_target[part].copy()
    if layout.is_causal:
        is_target[:1] = False  # Nothing predicts the first token.
    return TokenSequence(tokens, is_target)


def fields_of(sample: FileSample) -> Iterator[tuple[int, dict[str, Array]]]:
    """The number and the fields of each good record."""
    for chunk in sample.chunks:
        projected = chunk.encoded
        assert isinstance(projected, Projected)
        dtype = np.dtype([(each.name, FIELD_DTYPES[each.dtype], each.dims) for each in projected.fields])
        for number, (_, rows) in enumerate(projected.blocks(dtype.itemsize), chunk.first_record):
            for values in rows.view(dtype):
                yield number, {each.name: values[each.name] for each in projected.fields}
