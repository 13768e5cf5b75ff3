"""A trace: a text file that records each batch that one loader returned.

The first line is an `Attempt`, in JSON. Each later line is a batch:

    step micro_step hash milliseconds

The hash is `content_hash` in executor/trace.py. A line `jump FROM TO` records the steps that a seek to a
later stage passed over. If the process was killed, the last line may be incomplete.
"""

import msgspec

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
