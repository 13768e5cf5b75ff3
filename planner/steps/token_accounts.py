"""Where each source's tokens went."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.manifest import Account
from planfeed.formats.shards.shard import Shard
from planfeed.planner.drop_reasons import DROP_RULES, HOLDOUT, RECORDS, TOKENS, TRUNCATED, Phase, rules_of
from planfeed.planner.slices import lengths
from planfeed.planner.steps.source_stream import SourceStream

_UNASKED = [number for number, rule in enumerate(DROP_RULES) if rule.is_unasked]
_BEFORE_PACKING = rules_of(Phase.DRAW, Phase.EXCLUDE)


def close_account(stream: SourceStream, shards: Sequence[Shard], tally: Any, skipped: Array) -> Account:
    """`tally` is what the plan holds of the source, and `skipped` its losses to `skip_steps`."""
    source, mark = stream.source, stream.final_mark()
    epochs_begun = mark.epoch + 1
    drops = epochs_begun * source.drops + mark.drops + skipped
    epoch_tokens = source.slot_tokens + int(source.drops[:, TOKENS].sum())
    tokens_in = epochs_begun * epoch_tokens
    unread = source.slot_tokens - mark.visited + int(lengths(stream.unused(mark)).sum())
    # Each term is counted on its own, so this would show a token that packing or mixing lost.
    assert tokens_in == tally["tokens"] + drops[:, TOKENS].sum() + unread, f"{stream.name} does not add up"

    dropped = {
        rule.name: drops[number].tolist() for number, rule in enumerate(DROP_RULES) if number != TRUNCATED
    }
    # The sieve saw every record, and packing only those of the windows so far.
    sieved = source.drops[_UNASKED, TOKENS].sum() / max(1, epoch_tokens - source.drops[HOLDOUT, TOKENS])
    packed = mark.epoch * source.slot_tokens + mark.visited - mark.drops[_BEFORE_PACKING, TOKENS].sum()
    lost = sieved + (1 - sieved) * mark.drops[_UNASKED, TOKENS].sum() / max(1, packed)
    notes = sum((Counter(shard.notes) for shard in shards), Counter[str]())
    return Account(
        files=len(shards),
        records=sum(shard.records for shard in shards),
        epochs=epochs_begun - unread / source.slot_tokens if source.slot_tokens else 0.0,
        tokens_in=tokens_in,
        planned=int(tally["tokens"]),
        truncated=int(drops[TRUNCATED, TOKENS]),
        dropped={reason: tokens for reason, (tokens, _) in dropped.items() if tokens},
        unread=unread,
        lost=float(lost),
        rows=int(tally["rows"]),
        targets=int(tally["targets"]),
        truncated_records=int(drops[TRUNCATED, RECORDS]),
        dropped_records={reason: records for reason, (_, records) in dropped.items() if records},
        rows_cut_off=max(0, stream.offered - stream.taken),
        notes=dict(notes),
        epoch_records=int(source.inputs["draws"].sum()),
        epoch_tokens=source.size,
    )
