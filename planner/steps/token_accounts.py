"""Where each source's tokens went, and notes on what `order_version` 1 cost."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.manifest import Account, Selection
from planfeed.formats.shards.shard import Shard
from planfeed.planner.catalog.build import SourceCatalog
from planfeed.planner.drop_reasons import (
    DROP_RULES,
    HOLDOUT,
    RECORDS,
    SUBSAMPLE,
    TOKENS,
    TRUNCATED,
    WHERE,
    Phase,
    rules_of,
)
from planfeed.planner.slices import lengths
from planfeed.planner.steps.source_stream import Cursor, SourceStream

_NOTED_CUT_SHARE = 0.01  # of a stage's tokens
_UNASKED = [number for number, rule in enumerate(DROP_RULES) if rule.is_unasked]
_BEFORE_PACKING = [*rules_of(Phase.DRAW, Phase.EXCLUDE), WHERE]  # In a cursor, WHERE is a stage's.


def close_account(stream: SourceStream, shards: Sequence[Shard], tally: Any, skipped: Array) -> Account:
    """A source's final account: every token of the epochs that it began is planned, dropped or unread.

    `tally` is what the plan holds of the source, and `skipped` is its table of drops to `skip_steps`.
    """
    source = stream.source
    cursor = stream.final_cursor()
    epochs_begun = cursor.epoch + 1
    drops = epochs_begun * source.drops + cursor.drops + skipped
    tokens_in = epochs_begun * _tokens_per_epoch(source)
    unread = source.slot_tokens - cursor.visited_tokens + int(lengths(stream.unused_slices(cursor)).sum())
    # The terms are counted independently, so this fails if packing or mixing mislays a token.
    assert tokens_in == tally["tokens"] + drops[:, TOKENS].sum() + unread, f"{stream.name} does not add up"

    dropped = {
        rule.name: drops[number].tolist() for number, rule in enumerate(DROP_RULES) if number != TRUNCATED
    }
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
        lost=_unasked_share(source, cursor),
        rows=int(tally["rows"]),
        targets=int(tally["targets"]),
        truncated_records=int(drops[TRUNCATED, RECORDS]),
        dropped_records={reason: records for reason, (_, records) in dropped.items() if records},
        rows_cut_off=stream.rows_cut_off,
        notes=dict(notes),
        epoch_records=int(source.inputs["draws"].sum()),
        epoch_tokens=source.size,
        selection=Selection(
            records_before=sum(shard.records for shard in shards),
            tokens_before=sum(shard.tokens for shard in shards),
            records_after=source.selected_records,
            tokens_after=source.selected_tokens,
            times_seen=int(tally["records"]) / max(1, int(source.inputs["records"].sum())),
            notes=source.notes,
        ),
    )


def cut_records_note(stage: str, streams: Sequence[SourceStream], tokens: Mapping[str, int]) -> list[str]:
    """Call this after each stage, with the tokens that it took of each source."""
    left_cut = sum(stream.count_tokens_left_cut(tokens[stream.name]) for stream in streams)
    share = left_cut / max(1, sum(tokens.values()))
    if share <= _NOTED_CUT_SHARE:
        return []
    return [
        f"records that were split, truncated or dropped for shorter rows stay so, which costs stage {stage} "
        f"about {share:.0%} of its tokens. `order_version: 2` on the stage where rows grow makes them whole"
    ]


def missed_shares_note(multiples: Mapping[str, float]) -> list[str]:
    """`multiples` has the sources that missed their shares, with the multiple of its share that each got."""
    if not multiples:
        return []
    worst = max(multiples, key=lambda source: abs(multiples[source] - 1))
    others = f" (the worst of {len(multiples):,} sources)" if len(multiples) > 1 else ""
    return [
        f"each change of the mix counts shares from zero, which gives {worst} about {multiples[worst]:.2f} "
        f"times its share{others}. `order_version: 2` carries over what a source is owed"
    ]


def _tokens_per_epoch(source: SourceCatalog) -> int:
    """With the tokens that never reached the catalog."""
    return source.slot_tokens + int(source.drops[:, TOKENS].sum())


def _unasked_share(source: SourceCatalog, cursor: Cursor) -> float:
    """The share of a source's tokens that are dropped because of the data, and not by request.

    The catalog saw every record, but packing saw only the windows so far. So each has a share of its own.
    """
    considered = _tokens_per_epoch(source) - source.drops[[WHERE, SUBSAMPLE, HOLDOUT], TOKENS].sum()
    by_catalog = source.drops[_UNASKED, TOKENS].sum() / max(1, considered)
    visited = cursor.epoch * source.slot_tokens + cursor.visited_tokens
    packed = visited - cursor.drops[_BEFORE_PACKING, TOKENS].sum()
    return float(by_catalog + (1 - by_catalog) * cursor.drops[_UNASKED, TOKENS].sum() / max(1, packed))
