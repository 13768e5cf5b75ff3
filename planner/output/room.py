"""Finding that a plan cannot fit on its disk, before any of it is written.

Every figure here is a lower bound, so a plan that would fit is never refused. A shortage is returned as
the message for the user, since a dry run only warns of it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.machine import free_bytes
from planfeed.formats.plan.arrays import item_bytes
from planfeed.planner.catalog.build import Catalog, SourceCatalog
from planfeed.planner.catalog.shard_rules import SPLIT, TRUNCATE
from planfeed.planner.config.groups import mixed_sources
from planfeed.planner.config.run import Config, Stage
from planfeed.planner.corpus.exclude import Excluded, excluded_by_source
from planfeed.planner.slices import lengths
from planfeed.planner.steps.stages import rows_in_first_steps, skipped_edges
from planfeed.planner.steps.windows import window_records


@dataclass(frozen=True)
class _Room:
    size: float  # in bytes
    origin: str  # such as "in /data"


@dataclass(frozen=True)
class _Epoch:
    """What one epoch of a source puts into rows."""

    records: int
    tokens: int


@dataclass(frozen=True)
class _Length:
    """The least that a stage adds to the plan."""

    rows: int
    slices: int


def shortage_before_ingest(config: Config, folders: Iterable[Path]) -> str | None:
    """A shortage that the config shows: in its stages of `steps` or `tokens`, at one slice a row."""
    rows = [0 if stage.epochs else _least_rows(stage) for stage in config.stages]
    return _shortage(config, [_Length(count, count) for count in rows], _find_room(config, folders))


def shortage_after_catalog(
    config: Config, catalog: Catalog, exclusions: Array, source_of_shard: Array, folders: Iterable[Path]
) -> str | None:
    """A shortage in all the stages, given what the catalog tells of the records."""
    room = _find_room(config, folders)

    def whole_epoch(name: str, _seq_len: int) -> _Epoch:
        return _Epoch(catalog.sources[name].slots, catalog.sources[name].slot_tokens)

    if _bytes(config, _lengths(config, catalog, whole_epoch)) <= room.size:
        return None  # It fits even if no record is dropped, which spares a pass over the catalog.
    listed_as = catalog.membership.listed_as
    by_stage = zip(
        dict.fromkeys(listed_as.values()),
        excluded_by_source(config, exclusions, source_of_shard),
        strict=False,
    )
    excluded = {name: list(stages)[-1] for name, stages in by_stage}  # by the end of the run

    @cache
    def least_epoch(name: str, seq_len: int) -> _Epoch:
        return _least_epoch(catalog, catalog.sources[name], seq_len, excluded[listed_as[name]])

    return _shortage(config, _lengths(config, catalog, least_epoch), room)


def _find_room(config: Config, folders: Iterable[Path]) -> _Room:
    """The most room that one of the folders has, unless the config says how much there is."""
    if config.limits.plan_bytes:
        return _Room(config.limits.plan_bytes, "under limits.plan_bytes")
    return max((_Room(free_bytes(folder), f"in {folder}") for folder in folders), key=lambda room: room.size)


def _shortage(config: Config, stages: list[_Length], room: _Room) -> str | None:
    needed = _bytes(config, stages)
    if needed <= room.size:
        return None
    number = max(range(len(stages)), key=lambda each: stages[each].slices)
    stage = config.stages[number]
    key = "epochs" if stage.epochs else "steps" if stage.steps else "tokens"
    remedy = {
        "steps": "If that is a number of tokens, write it as `tokens`. Otherwise shorten the stage",
        "tokens": "Shorten the stage",
        "epochs": "Lower that, or an input's `repeat` or `choose`",
    }[key]
    return (
        f"The plan would take at least {needed:,} bytes, and there is room for {room.size:,} {room.origin}. "
        f"Stage {config.stage_names[number]} has `{key}: {getattr(stage, key):_}`, which makes at least "
        f"{stages[number].rows:,} rows. {remedy}, or plan on a larger disk; a plan for a URL is first "
        "written to TMPDIR. If there is more room than that, say how much in limits.plan_bytes."
    )


def _bytes(config: Config, stages: list[_Length]) -> int:
    """The least size of the arrays of a plan with these stages."""
    edges = skipped_edges(config)
    skipped_steps = sum(edges[1::2]) - sum(edges[::2])
    largest_step = max(stage.batch_sizes[-1] for stage in config.stages)
    rows = max(0, sum(stage.rows for stage in stages) - skipped_steps * largest_step)
    slices = sum(stage.slices for stage in stages)
    # With `skip_steps`, any slice may end up in skipped.npy, where it takes less room.
    planned_bytes = item_bytes("samples", "positions") + config.most_batch_columns * item_bytes(
        "batch_columns"
    )
    slice_bytes = item_bytes("skipped") if skipped_steps else planned_bytes
    row_bytes = item_bytes("boundaries", "checksums")
    return slices * slice_bytes + rows * row_bytes + rows // largest_step * item_bytes("steps")


def _lengths(config: Config, catalog: Catalog, epoch_of: Callable[[str, int], _Epoch]) -> list[_Length]:
    """The length of each stage. `epoch_of` gives an epoch, from a source's name and a `seq_len`."""
    found = []
    for number, stage in enumerate(config.stages):
        epochs = {  # A stage's `where` may leave next to nothing.
            name: _Epoch(0, 0) if config.stage_conditions(number, name) else epoch_of(name, stage.seq_len)
            for name in mixed_sources(config, number)
        }
        if stage.epochs:
            # A later stage's first epoch may only finish the one that an earlier stage began.
            found.append(_length_of_rounds(stage, stage.epochs - (number > 0), epochs.values()))
            continue
        rows = slices = _least_rows(stage)
        if stage.packing != "none" and stage.align == 1:
            # All the rows might come from the source with the fewest records to a row.
            records = min(
                rows * epoch.records // _most_rows_an_epoch(config, catalog, name, stage.seq_len)
                for name, epoch in epochs.items()
            )
            partial_epochs = 2 * sum(epoch.records for epoch in epochs.values())
            slices = max(rows, records - partial_epochs)
        found.append(_Length(rows, slices))
    return found


def _least_rows(stage: Stage) -> int:
    """The fewest rows that a stage of `steps` or `tokens` can have."""
    bounds = [rows_in_first_steps(stage, steps) for steps in (stage.steps, stage.stop_after) if steps]
    if stage.tokens:
        bounds.append(max(0, stage.tokens // stage.seq_len - stage.batch_sizes[-1] + 1))
    return min(bounds, default=0)


def _length_of_rounds(stage: Stage, rounds: int, epochs: Iterable[_Epoch]) -> _Length:
    """The length of a stage that goes `rounds` times through an epoch of each of its sources."""
    rows = slices = 0
    cut_off = stage.batch_sizes[-1]  # rows of each source that may not fill a last step
    for epoch in epochs:
        least_rows = max(-(-epoch.tokens // stage.seq_len), epoch.records if stage.packing == "none" else 0)
        source_rows = max(0, rounds * least_rows - cut_off)
        rows += source_rows
        slices += max(source_rows, rounds * epoch.records - cut_off * stage.seq_len)
    if stage.stop_after:
        return _Length(min(rows, rows_in_first_steps(stage, stage.stop_after)), min(slices, stage.stop_after))
    return _Length(rows, slices)


def _most_rows_an_epoch(config: Config, catalog: Catalog, name: str, seq_len: int) -> int:
    """An upper bound on an epoch's rows. But for one a window, packed rows are half full on average."""
    source = catalog.sources[name]
    windows = source.slots // window_records(config, name) + 2
    return 2 * source.slot_tokens // seq_len + windows


def _least_epoch(catalog: Catalog, source: SourceCatalog, seq_len: int, excluded: Excluded) -> _Epoch:
    """An epoch without any of the records that `too_long` or `exclude` might drop."""
    records = tokens = 0
    for _, first, count, draws in source.inputs.tolist():
        kept_records = kept_tokens = 0
        for entries in catalog.entries.chunks(first, count):
            sizes = lengths(entries)
            rules = catalog.rules[entries["shard"]]
            is_whole = (sizes <= seq_len) | (rules["too_long"] == SPLIT)
            is_kept = is_whole | ((rules["too_long"] == TRUNCATE) & (rules["masked"] == 0))
            is_kept &= ~excluded.covers(entries)
            kept_records += int(is_kept.sum())
            kept_tokens += int(np.where(is_whole, sizes, seq_len)[is_kept].sum())
        passes, remainder = divmod(draws, count)
        # The last, partial pass may draw all the dropped records, and then the shortest of the others.
        more = max(0, remainder - (count - kept_records))
        records += passes * kept_records + more
        tokens += passes * kept_tokens + more * min(source.shortest, seq_len)
    return _Epoch(records, tokens)
