"""Where each source's tokens went."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.manifest import Account
from planfeed.formats.shards.shard import Shard
from planfeed.planner.drop_reasons import (
    EXCLUDE,
    HOLDOUT,
    MIN_TOKENS,
    NO_TARGETS,
    NOT_DRAWN,
    REASONS,
    TOO_LONG,
    TRUNCATED,
)
from planfeed.planner.slices import lengths
from planfeed.planner.steps.source_stream import SourceStream

# Losses that the data causes. The others are asked for by name.
_UNASKED = [MIN_TOKENS, NO_TARGETS, TOO_LONG, TRUNCATED]


def close_account(stream: SourceStream, shards: Sequence[Shard], tally: Any, skipped: Array) -> Account:
    """`tally` is what the plan holds of the source, and `skipped` its losses to `skip_steps`."""
    source, mark = stream.source, stream.final_mark()
    epochs_begun = mark.epoch + 1
    drops = epochs_begun * source.drops + mark.drops + skipped
    epoch_tokens = source.slot_tokens + int(source.drops[:, 0].sum())
    tokens_in = epochs_begun * epoch_tokens
    unread = source.slot_tokens - mark.visited + int(lengths(stream.unused(mark)).sum())
    # Each term is counted on its own, so this would show a token that packing or mixing lost.
    assert tokens_in == tally["tokens"] + drops[:, 0].sum() + unread, f"{stream.name} does not add up"

    dropped = dict(zip(REASONS[:TRUNCATED], drops.tolist(), strict=False))
    # The sieve saw every record, and packing only those of the windows so far.
    sieved = source.drops[_UNASKED, 0].sum() / max(1, epoch_tokens - source.drops[HOLDOUT, 0])
    packed = mark.epoch * source.slot_tokens + mark.visited - mark.drops[[NOT_DRAWN, EXCLUDE], 0].sum()
    lost = sieved + (1 - sieved) * mark.drops[_UNASKED, 0].sum() / max(1, packed)
    notes = sum((Counter(shard.notes) for shard in shards), Counter[str]())
    return Account(
        files=len(shards),
        records=sum(shard.records for shard in shards),
        epochs=epochs_begun - unread / source.slot_tokens if source.slot_tokens else 0.0,
        tokens_in=tokens_in,
        planned=int(tally["tokens"]),
        truncated=int(drops[TRUNCATED, 0]),
        dropped={reason: tokens for reason, (tokens, _) in dropped.items() if tokens},
        unread=unread,
        lost=float(lost),
        rows=int(tally["rows"]),
        targets=int(tally["targets"]),
        truncated_records=int(drops[TRUNCATED, 1]),
        dropped_records={reason: records for reason, (_, records) in dropped.items() if records},
        rows_cut_off=max(0, stream.offered - stream.taken),
        notes=dict(notes),
        epoch_records=int(source.inputs["draws"].sum()),
        epoch_tokens=source.size,
    )
