"""Where each source's tokens went, and notes on what `order_version` 1 cost."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.accounts import sum_of
from planfeed.formats.plan.column_notes import split_off_unused
from planfeed.formats.plan.manifest import Account, LostResponses, Selection
from planfeed.formats.shards.shard import Shard
from planfeed.planner.catalog.build import Catalog, SourceCatalog
from planfeed.planner.drop_reasons import (
    DROP_RULES,
    RECORDS,
    TOKENS,
    TRUNCATED,
    WHERE,
    Phase,
    rules_of,
)
from planfeed.planner.slices import lengths
from planfeed.planner.steps.source_stream import SourceStream
from planfeed.planner.steps.windows import Cursor

_NOTED_CUT_SHARE = 0.01  # of a stage's tokens
_UNASKED = [number for number, rule in enumerate(DROP_RULES) if rule.is_unasked]
_ASKED_OF_CATALOG = [rule for rule in rules_of(Phase.CATALOG) if rule not in _UNASKED]
_BEFORE_PACKING = [*rules_of(Phase.DRAW, Phase.EXCLUDE), WHERE]  # In a cursor, WHERE is a stage's.


def close_accounts(
    catalog: Catalog, streams: Sequence[SourceStream], tallies: Array, skipped: Array
) -> tuple[dict[str, Account], dict[str, Account]]:
    """The account of each source, and that of each group that `split_by` made."""
    shards = defaultdict(list)
    for file in catalog.shards:
        shards[file.source].append(file.shard)
    accounts = {}
    members = defaultdict(list)
    for stream, tally, drops in zip(streams, tallies, skipped, strict=True):
        listed = catalog.membership.listed_as[stream.name]
        account = _source_account(stream, len(shards[listed]), tally, drops)
        members[listed].append(account)
        is_member = listed != stream.name  # Its group has the notes.
        accounts[stream.name] = account if is_member else with_ingest_notes(account, shards[listed])
    groups = {
        name: with_ingest_notes(_group_account(members[name], rest, shards[name]), shards[name])
        for name, rest in catalog.unassigned.items()
    }
    return accounts, groups


def _source_account(stream: SourceStream, files: int, tally: Any, skipped: Array) -> Account:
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

    starts, ends = cursor.lost_responses.tolist()  # A response that lost its start lost its end too.
    return Account(
        files=files,
        records=source.listed_records,
        epochs=epochs_begun - unread / source.slot_tokens if source.slot_tokens else 0.0,
        tokens_in=tokens_in,
        planned=int(tally["tokens"]),
        truncated=int(drops[TRUNCATED, TOKENS]),
        dropped=_by_reason(drops[:, TOKENS]),
        unread=unread,
        lost=_unasked_share(source, cursor),
        rows=int(tally["rows"]),
        targets=int(tally["targets"]),
        truncated_records=int(drops[TRUNCATED, RECORDS]),
        dropped_records=_by_reason(drops[:, RECORDS]),
        rows_cut_off=stream.rows_cut_off,
        lost_responses=LostResponses(starts, ends - starts) if source.sequences.splits_turns else None,
        records_cut_off=stream.records_cut_off(),
        notes={},
        epoch_records=int(source.inputs["draws"].sum()),
        epoch_tokens=source.size,
        selection=Selection(
            records_before=source.listed_records,
            tokens_before=source.listed_tokens,
            records_after=source.selected_records,
            tokens_after=source.selected_tokens,
            times_seen=int(tally["records"]) / max(1, int(source.inputs["records"].sum())),
            notes=source.notes,
        ),
    )


def _group_account(members: Sequence[Account], rest: SourceCatalog, shards: Sequence[Shard]) -> Account:
    """The account of a source with `split_by`.

    `rest` has the records that are in no member. They are in no epoch either, so they count once.
    """
    total = sum_of(members)
    assert total.selection
    return replace(
        total,
        files=len(shards),
        records=total.records + rest.listed_records,
        tokens_in=total.tokens_in + rest.listed_tokens,
        dropped=dict(Counter(_by_reason(rest.drops[:, TOKENS])) + Counter(total.dropped)),
        dropped_records=dict(Counter(_by_reason(rest.drops[:, RECORDS])) + Counter(total.dropped_records)),
        selection=replace(
            total.selection,
            records_before=sum(shard.records for shard in shards),
            tokens_before=sum(shard.tokens for shard in shards),
            notes=rest.notes,
        ),
    )


def _by_reason(counts: Array) -> dict[str, int]:
    """The counts that are not 0, in a column of a table of drops. Truncation has a figure of its own."""
    return {
        DROP_RULES[rule].name: count
        for rule, count in enumerate(counts.tolist())
        if count and rule != TRUNCATED
    }


def with_ingest_notes(account: Account, shards: Sequence[Shard]) -> Account:
    notes, unused = split_off_unused(sum((Counter(shard.notes) for shard in shards), Counter[str]()))
    return replace(account, notes=notes, unused_columns=unused)


def cut_records_note(stage: str, streams: Sequence[SourceStream], tokens: Mapping[str, int]) -> list[str]:
    """A note if `order_version` 1 left many of a stage's tokens cut. Call it once after each stage.

    `tokens` has what the stage took of each source.
    """
    left_cut = sum(stream.count_tokens_left_cut(tokens[stream.name]) for stream in streams)
    share = left_cut / max(1, sum(tokens.values()))
    if share <= _NOTED_CUT_SHARE:
        return []
    return [
        f"records that were split, truncated or dropped for shorter rows stay so, which costs stage {stage} "
        f"about {share:.0%} of its tokens. `order_version: 2` on the stage where rows grow makes them whole"
    ]


def missed_shares_note(multiples: Mapping[str, float]) -> list[str]:
    """A note on the sources that missed their shares. `multiples` has what each got, over its share."""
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
    considered = _tokens_per_epoch(source) - source.drops[_ASKED_OF_CATALOG, TOKENS].sum()
    by_catalog = source.drops[_UNASKED, TOKENS].sum() / max(1, considered)
    visited = cursor.epoch * source.slot_tokens + cursor.visited_tokens
    packed = visited - cursor.drops[_BEFORE_PACKING, TOKENS].sum()
    return float(by_catalog + (1 - by_catalog) * cursor.drops[_UNASKED, TOKENS].sum() / max(1, packed))
