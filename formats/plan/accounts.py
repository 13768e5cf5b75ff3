"""The account of a group, from those of its sources."""

from collections import Counter
from collections.abc import Iterable, Sequence

from planfeed.formats.plan.manifest import Account, LostResponses, Selection


def sum_of(accounts: Sequence[Account]) -> Account:
    """Add up accounts. `epochs`, `lost` and `times_seen` become means, weighted by the sources' sizes."""
    responses = [each.lost_responses for each in accounts if each.lost_responses]
    return Account(
        **_sums(
            accounts, "files", "records", "tokens_in", "planned", "truncated", "unread", "rows", "targets"
        ),
        **_sums(accounts, "truncated_records", "rows_cut_off", "records_cut_off"),
        **_sums(accounts, "epoch_records", "epoch_tokens"),
        epochs=_mean([(each.epochs, each.epoch_tokens or each.records) for each in accounts]),
        lost=_mean([(each.lost, each.tokens_in) for each in accounts]),
        dropped=_merged(each.dropped for each in accounts),
        dropped_records=_merged(each.dropped_records for each in accounts),
        notes=_merged(each.notes for each in accounts),
        unused_columns=sorted({name for each in accounts for name in each.unused_columns}),
        selection=_joined([each.selection for each in accounts if each.selection]),
        lost_responses=LostResponses(**_sums(responses, "dropped", "truncated")) if responses else None,
    )


def _joined(selections: Sequence[Selection]) -> Selection | None:
    if not selections:
        return None
    return Selection(
        **_sums(selections, "records_before", "tokens_before", "records_after", "tokens_after"),
        times_seen=_mean([(each.times_seen, each.records_after) for each in selections]),
        notes=list(dict.fromkeys(note for each in selections for note in each.notes)),
    )


def _sums(items: Sequence[object], *names: str) -> dict[str, int]:
    return {name: sum(getattr(item, name) for item in items) for name in names}


def _merged(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for by_name in counts:
        total.update(by_name)
    return dict(total)


def _mean(weighted: Sequence[tuple[float, int]]) -> float:
    return sum(value * weight for value, weight in weighted) / max(1, sum(weight for _, weight in weighted))
