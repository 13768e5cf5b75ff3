"""Finding the sources whose rows are padded because too few records are packed at once."""

import math
from collections.abc import Iterator
from typing import Any

from planfeed.formats.plan.manifest import Account, Manifest, StageSummary

_WORTH_A_NOTE = 0.1  # the share of a source's rows that a wider window would save
_ROWS_PER_WINDOW = 100  # A window leaves about one row partly filled, so this many waste 1% at most.


def narrow_windows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """(source, note) for each source that a wider packing window would pad much less."""
    for name, account in manifest.sources.items():
        stages = [stage for stage in manifest.stages if stage.tokens.get(name) and _is_padded(stage)]
        if not stages or not account.epoch_records:
            continue
        stage = max(stages, key=lambda each: each.seq_len)
        window, keys = _window(manifest.settings, manifest.listed_as(name))
        records_per_row = _records_per_row(account, stage)
        if _share_of_rows_wasted(account.epoch_records, window, records_per_row) >= _WORTH_A_NOTE:
            wider = min(_ROWS_PER_WINDOW * records_per_row, account.epoch_records)
            cause = f"a row of {stage.seq_len:,} holds about {records_per_row:,} of its records"
            remedy = f"Raise {keys} to about {wider:,} for less padding; that changes the order"
            yield name, f"{cause}, and only {window:,} are packed at once. {remedy}"


def _is_padded(stage: StageSummary) -> bool:
    """Whether a stage has much padding that windows can cause. `concat` carries a row across windows."""
    positions = stage.seq_len * sum(run.steps * run.global_batch_size for run in stage.spans)
    return stage.packing == "best_fit" and sum(stage.tokens.values()) <= (1 - _WORTH_A_NOTE / 2) * positions


def _window(settings: dict[str, Any], source: str) -> tuple[int, str]:
    """How many of a source's records are packed at once, and the keys that decide it."""
    shuffle = settings["sources"][source]["shuffle"]
    if isinstance(shuffle, dict):
        return min(settings["pack_window"], shuffle["window"]), "`pack_window` and the shuffle's `window`"
    return settings["pack_window"], "`pack_window`"


def _records_per_row(account: Account, stage: StageSummary) -> int:
    """How many records of the source's mean length fit in a row."""
    length = max(account.epoch_tokens / account.epoch_records, 1)
    if stage.align > 1:
        length = math.ceil(length / stage.align) * stage.align
    return max(1, int(stage.seq_len / length))


def _share_of_rows_wasted(records: int, window: int, records_per_row: int) -> float:
    """The share of an epoch's rows that packing the whole epoch at once would save."""
    windows, rest = divmod(records, window)
    rows = windows * math.ceil(window / records_per_row) + math.ceil(rest / records_per_row)
    return 1 - math.ceil(records / records_per_row) / rows
