"""Notes for a plan's summary, on a selection that is valid but may not be what its author meant."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction

from planfeed.formats.shards.columns import is_all_null
from planfeed.planner.catalog.record_filter import ClassTotals
from planfeed.planner.config.run import Config
from planfeed.planner.drop_reasons import AFTER_SELECTION, HOLDOUT, NO_TARGETS, RECORDS, SUBSAMPLE, WHERE
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.selection.inputs import InputSelection

_FEWEST_TO_JUDGE = 20  # With fewer records to expect in the holdout, chance alone may halve or double it.


def input_notes(selection: InputSelection, classes: Sequence[ClassTotals]) -> Iterator[str]:
    """Say if `where` or `subsample` keeps nothing of an input, or if a class of `upsample` is empty."""
    if not any(totals.records or totals.drops[AFTER_SELECTION].any() for totals in classes):
        if any(totals.drops[SUBSAMPLE, RECORDS] for totals in classes):
            yield f"`subsample` keeps no record of {selection.key_path}"
        elif classes[-1].drops[WHERE, RECORDS]:
            conditions = " and ".join(f"`{text}`" for text in selection.where.values())
            yield f"`where` keeps no record of {selection.key_path}: none passes {conditions}"
        return
    for number, text in enumerate(selection.upsample):
        if not any(totals.records for totals in classes[number :: selection.classes_per_member]):
            rule = ". A record belongs to the first condition that it passes" if number else ""
            yield f"`upsample` finds no record to train on in {selection.key_path} for `{text}`{rule}"


def null_column_notes(selection: InputSelection, files: Sequence[IngestedFile]) -> Iterator[str]:
    """Say if whole files of an input have no value of a column, as when a later dump renamed it."""
    for name in files[0].columns:
        lacking = [
            file
            for file in files
            if file.shard.tokens and is_all_null(file.columns[name], file.shard.records)
        ]
        if lacking:
            yield (
                f"the column {name!r} is missing or all null in {len(lacking):,} of the {len(files):,} files "
                f"of {selection.key_path}, such as {lacking[0].path.name}. No comparison with it passes there"
            )


def uneven_holdout_notes(
    selection: InputSelection, classes: Sequence[ClassTotals], part: tuple[Fraction, Fraction]
) -> Iterator[str]:
    """In a training plan, say if `holdout_by` holds out under half of the share asked, or over twice it."""
    share, end = part
    held = sum(int(totals.drops[HOLDOUT, RECORDS]) for totals in classes)
    records = held + sum(totals.records + int(totals.drops[NO_TARGETS, RECORDS]) for totals in classes)
    expected = share * records
    is_uneven = expected >= _FEWEST_TO_JUDGE and not expected / 2 <= held <= expected * 2
    if selection.options.holdout_by and end == 1 and is_uneven:
        yield (
            f"`holdout_by` holds out {held / records:.1%} of the records of {selection.key_path}, for a "
            f"`holdout` of {float(share):.1%}, since many records share a value"
        )


def holdout_notes(config: Config, files: Sequence[IngestedFile]) -> dict[str, list[str]]:
    """By source, say if `holdout_by` has no effect, or if one file is held out in two ways."""
    notes: dict[str, dict[str, str]] = defaultdict(dict)  # One note of each kind is enough.
    first_use: dict[object, tuple[str, str | None]] = {}
    is_used = any(options.holdout_by for source in config.sources.values() for options in source.inputs)
    for file in files if is_used else ():
        column = config.sources[file.source].inputs[file.input].holdout_by
        source, first_column = first_use.setdefault(file_identity(file), (file.source, column))
        if column and not config.holdout:
            notes[file.source]["unused"] = "`holdout_by` holds nothing out, since the config has no `holdout`"
        elif config.holdout and column != first_column:
            notes[file.source]["leak"] = (
                f"{file.path.name} is also read by {source} under another `holdout_by`, so one may train on "
                "what the other holds out"
            )
    return {source: list(notes[source].values()) for source in config.sources}


def file_identity(file: IngestedFile) -> object:
    """Equal for two uses of one data file. Under `identity: index`, files of one size share an origin."""
    return file.shard.origin if file.shard.payload.hashed else file.path.resolve()
