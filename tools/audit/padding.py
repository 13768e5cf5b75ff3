"""Finding the sources whose rows are padded because too few records are packed at once."""

import math
from collections.abc import Iterator
from typing import Any

from planfeed.formats.plan.manifest import Account, EpochSize, Manifest, StageSummary

_WORTH_A_NOTE = 0.1  # the share of a source's rows that a wider window would save
_ROWS_PER_WINDOW = 100  # A window leaves about one row partly filled, so this many waste 1% at most.


def narrow_windows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """(source, note) for each source that a wider packing window would pad much less."""
    for name, account in manifest.sources.items():
        if not account.epoch_records:
            continue
        window, keys = _window(manifest.settings, manifest.listed_as(name))
        stages = [stage for stage in manifest.stages if stage.tokens.get(name) and stage.is_padded]
        notes = [note for stage in stages if (note := _stage_note(name, account, stage, window))]
        if notes:
            wider, cause = max(notes)
            yield name, f"{cause}. Raise {keys} to about {wider:,} for less padding; that changes the order"


def _stage_note(name: str, account: Account, stage: StageSummary, window: int) -> tuple[int, str] | None:
    """If the window is too narrow for a source in one stage: a width that would do, and the cause."""
    epoch = stage.filtered.get(name, EpochSize(account.epoch_records, account.epoch_tokens))
    if not epoch.records:
        return None
    # A window draws its records first, and the stage's filter then passes over some of them.
    packed = max(1, round(window * epoch.records / account.epoch_records))
    records_per_row = _records_per_row(epoch, stage)
    if _share_of_rows_wasted(epoch.records, packed, records_per_row) < _WORTH_A_NOTE:
        return None
    wider = _ROWS_PER_WINDOW * records_per_row * account.epoch_records // epoch.records
    cause = f"a row of {stage.seq_len:,} holds about {records_per_row:,} of its records"
    cause += f", and only {packed:,} are packed at once"
    if packed < window:
        cause += f", as stage {stage.name} leaves out the rest of each {window:,}"
    return min(wider, account.epoch_records), cause


def _window(settings: dict[str, Any], source: str) -> tuple[int, str]:
    """How many of a source's records are packed at once, and the keys that decide it."""
    shuffle = settings["sources"][source]["shuffle"]
    if isinstance(shuffle, dict):
        return min(settings["pack_window"], shuffle["window"]), "`pack_window` and the shuffle's `window`"
    return settings["pack_window"], "`pack_window`"


def _records_per_row(epoch: EpochSize, stage: StageSummary) -> int:
    """How many records of the source's mean length fit in a row."""
    length = max(epoch.tokens / epoch.records, 1)
    if stage.align > 1:
        length = math.ceil(length / stage.align) * stage.align
    return max(1, int(stage.seq_len / length))


def _share_of_rows_wasted(records: int, window: int, records_per_row: int) -> float:
    """The share of an epoch's rows that packing the whole epoch at once would save."""
    windows, rest = divmod(records, window)
    rows = windows * math.ceil(window / records_per_row) + math.ceil(rest / records_per_row)
    return 1 - math.ceil(records / records_per_row) / rows
