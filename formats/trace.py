"""A trace: a text file that records each batch that one loader returned.

The first line is an `Attempt`, in JSON. Each later line is a batch:

    step micro_step hash milliseconds

A line `jump FROM TO` records the steps that a seek to a later stage passed over. If the process was killed,
the last line may be incomplete.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import xxhash

from planfeed.formats.plan.checksums import RECORD
from planfeed.formats.plan.manifest import Layout

FORMAT_VERSION = 1
SUFFIX = ".trace"


class Attempt(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One loader in one process, and the arguments that make the same batches again."""

    format_version: int = FORMAT_VERSION
    fingerprint: str
    deal: str  # `Manifest.row_order_digest`
    rank: int
    ranks: int
    data_rank: int
    data_parallel_size: int
    micro_batch_size: int | None
    outputs: list[str]
    dtype: str
    ignore_index: int
    padding_side: str
    trim: bool
    flatten: bool
    context_split: str | None
    context_rank: int | None
    context_size: int | None


def content_hash(arrays: Mapping[str, Any], layout: Layout) -> str:
    """Hash a batch's arrays, for its line in a trace.

    The numbers of sources and shards are left out, since a later plan of the same run may list others first.
    """
    fields = [field.name for field in layout.fields]  # A field may have the name of an output.
    state = xxhash.xxh3_64()
    for name, value in arrays.items():
        if name == "source_id" or (name == "slice_source" and name not in fields):
            continue
        hashed = value[:, RECORD] if name == "record_ids" and name not in fields else value
        state.update(np.ascontiguousarray(hashed).view(np.uint8).data)
    return state.hexdigest()
