"""A plan's summary: as data, and as the cells and notes that a terminal and the report both show."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import brief
from planfeed.formats.plan.column_notes import column_warnings, ignored_column
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.exclusions import recorded_entries
from planfeed.formats.plan.ingest_notes import remedy_suffix
from planfeed.formats.plan.manifest import Account, Manifest, StageSummary
from planfeed.formats.shards.shard import SKIPPED, bad_records
from planfeed.formats.storage.client import RefusedError, UnreachableError
from planfeed.formats.topology import DATA_DIMS
from planfeed.tools.audit.folding import account_of, first_few, folded, whole_sources, with_totals
from planfeed.tools.audit.padding import narrow_windows
from planfeed.tools.text import counted, printable

# Limits on the bad records that a summary lists.
_FILES_LOOKED_AT = 1024
_FILES_WITH_BAD_RECORDS = 10
_BAD_RECORDS_PER_FILE = 5

_COLUMNS_LISTED = 20  # of those that a source does not use. `--json` has the others.
_NOTED_SHORTFALL = 0.1  # of a source's share

STAGE_HEADER = "stage", "first step", "steps", "rows a step", "seq_len", "packing", "tokens"
SOURCE_HEADER = (
    "source",
    "share",
    "epochs",
    "tokens in",
    "planned",
    "truncated",
    "dropped",
    "unread",
    "targets",
)
SELECTION_HEADER = "source", "records", "selected", "tokens", "selected", "times seen"
_SELECTING_KEYS = "where", "upsample", "subsample", "repeat", "choose"


def info(manifest: Manifest) -> dict[str, Any]:
    """What `planfeed info --json` prints."""
    return {**msgspec.to_builtins(manifest), "cache_bytes": manifest.cache_bytes}


def splits_turns(manifest: Manifest) -> bool:
    sources = manifest.settings["sources"].values()
    return any(each.get("split_turns") for source in sources for each in source["inputs"])


def mesh_text(mesh: dict[str, int]) -> str:
    return " x ".join(f"{name} {count}" for name, count in mesh.items())


def cost_text(manifest: Manifest) -> str:
    """The cost of a slice of L tokens in the figures of imbalance. It may differ between stages."""
    costs = (
        f"6hL + L^2 with hidden_size {size:,}" if size else "attention alone (L^2, with no hidden_size)"
        for size in dict.fromkeys(stage.hidden_size for stage in manifest.stages)
    )
    return ", then by ".join(costs)


def stage_cells(stage: StageSummary) -> list[str]:
    """A line of the table under `STAGE_HEADER`."""
    sizes = [run.global_batch_size for run in stage.spans]
    rows = " to ".join(f"{count:,}" for count in dict.fromkeys(sizes[:1] + sizes[-1:]))
    counts = f"{stage.first_step:,}", f"{stage.steps:,}", rows, f"{stage.seq_len:,}"
    return [stage.name, *counts, stage.packing, f"{sum(stage.tokens.values()):,}"]


def source_lines(manifest: Manifest) -> list[list[str]]:
    """The table under `SOURCE_HEADER`."""
    return [
        _source_cells(line.label, account_of(line, manifest), manifest)
        for line in with_totals(manifest.sources, manifest.groups)
    ]


def _source_cells(name: str, account: Account, manifest: Manifest) -> list[str]:
    counts = (
        account.tokens_in,
        account.planned,
        account.truncated,
        sum(account.dropped.values()),
        account.unread,
    )
    share = account.planned / manifest.tokens
    targets = f"{account.targets / account.planned:.1%}" if account.planned else "-"
    return [name, f"{share:.2%}", f"{account.epochs:,.3f}", *(f"{count:,}" for count in counts), targets]


def selection_lines(manifest: Manifest) -> list[list[str]]:
    """The table under `SELECTION_HEADER`. It is empty if the config neither selects nor repeats records."""
    sources = manifest.settings["sources"].values()
    settings = [each for source in sources for each in [source, *source["inputs"]]]
    if not any(each.get(key) for each in settings for key in _SELECTING_KEYS):
        return []
    lines = []
    for line in with_totals(manifest.sources, manifest.groups):
        if selection := account_of(line, manifest).selection:
            records = selection.records_before, selection.records_after
            tokens = selection.tokens_before, selection.tokens_after
            counts = *records, *tokens
            lines.append([line.label, *(f"{count:,}" for count in counts), f"{selection.times_seen:,.3f}"])
    return lines


def notes(manifest: Manifest) -> list[tuple[str, str]]:
    """(subject, note) pairs on what was truncated, dropped or padded. A subject is usually a source."""
    found = [
        (line.name, note)
        for line in whole_sources(manifest)
        for note in _source_notes(account_of(line, manifest))
    ]
    found += _most_repeated(manifest)
    found += _exclusion_notes(manifest)
    found += [("order_version", note) for note in manifest.order_notes]
    found += first_few(narrow_windows(manifest), manifest)
    found += first_few(_unevaluated(manifest), manifest)
    found += _groups_that_miss_the_mesh(manifest)
    found += first_few(_kept_waiting(manifest), manifest)
    if manifest.imported:
        fates = (f"{count:,} {fate.replace('_', ' ')}" for fate, count in manifest.imported.items())
        found.append(("imported", ", ".join(fates)))
    return found


def _most_repeated(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """The range of epochs in each folded group, whose mean would hide a small source that repeats often."""
    for line in folded(manifest):
        epochs = {name: manifest.sources[name].epochs for name in line.sources}
        if len(set(epochs.values())) > 1:
            most = max(epochs, key=epochs.__getitem__)
            extent = f"{min(epochs.values()):,.3f} to {epochs[most]:,.3f}"
            yield line.name, f"its sources run for {extent} epochs, {most} the most. `info --json` lists each"


def _source_notes(account: Account) -> Iterator[str]:
    if account.selection:
        yield from account.selection.notes
    judged = "sequence" if account.lost_responses else "record"  # what `too_long` acts on
    if account.truncated_records:
        yield f"truncated {counted(account.truncated_records, judged)}"
    for reason in account.dropped_records | account.dropped:
        records = account.dropped_records.get(reason, 0)
        tokens = account.dropped.get(reason, 0)
        unit = judged if reason in ("too_long", "no_targets") else "record"
        yield f"dropped {counted(records, unit)}, {counted(tokens, 'token')} ({reason})"
    if (lost := account.lost_responses) and (lost.dropped or lost.truncated):
        yield (
            f"`too_long` drops {counted(lost.dropped, 'response')} and cuts {lost.truncated:,} short. "
            "A longer seq_len keeps them"
        )
    if account.rows_cut_off:
        rows = counted(account.rows_cut_off, "row")
        if account.records_cut_off:  # An older plan does not say.
            rows += f" with tokens of {counted(account.records_cut_off, 'record')}"
        yield f"{rows} did not fill a last step, and went unread"
    yield from ingest_notes(account.notes, account.unused_columns)


def ingest_notes(counts: Mapping[str, int], unused_columns: Sequence[str]) -> Iterator[str]:
    """Ingest's notes in words, with their remedies."""
    for note, count in counts.items():
        if not ignored_column(note):
            yield f"ingest noted {count:,} {note.replace('_', ' ')}{remedy_suffix(note)}"
    if unused_columns:
        more = len(unused_columns) - _COLUMNS_LISTED
        listed = ", ".join(unused_columns[:_COLUMNS_LISTED])
        yield f"columns not used: {listed}" + (f" and {more:,} more" if more > 0 else "")
    yield from column_warnings(counts)


def _groups_that_miss_the_mesh(manifest: Manifest) -> Iterator[tuple[str, str]]:
    ranks = math.prod(size for name, size in (manifest.mesh or {}).items() if name in DATA_DIMS)
    for size in dict.fromkeys(stage.group_size for stage in manifest.stages):
        if size and size % ranks:
            yield "balance.group", f"{ranks:,} data ranks do not divide {size:,}, so they are not balanced"


def _kept_waiting(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """The sources that fall short of their shares of the tokens in the stages with `balance.group`."""
    due = defaultdict[str, float](float)
    given = defaultdict[str, int](int)
    longest_row = 0
    for stage, settings in zip(manifest.stages, manifest.settings["stages"], strict=False):
        if stage.group_size and settings["mix_by"] == "tokens" and not settings["epochs"]:
            longest_row = max(longest_row, stage.seq_len)
            first = _as_shares(stage.mix)
            last = _as_shares(stage.ramp_to or stage.mix)
            total = sum(stage.tokens.values())
            for name, tokens in stage.tokens.items():
                due[name] += total * min(first[name], last.get(name, 0))  # A ramp may stop anywhere.
                given[name] += tokens
    for name, tokens in given.items():
        if due[name] - tokens > max(2 * longest_row, _NOTED_SHORTFALL * due[name]):  # Any mix may owe 2 rows.
            note = f"it gets at most {tokens / due[name]:.0%} of its share under `balance.group`"
            yield (
                name,
                f"{note}, where rows wait for others of like cost. Use longer stages or smaller groups",
            )


def _as_shares(weights: Mapping[str, int]) -> dict[str, float]:
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def _exclusion_notes(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """What each entry of `exclude` matched, if it has a condition or a `from` file."""
    for stage in range(len(manifest.settings["stages"])):
        for number, entry in recorded_entries(manifest.settings, stage).items():
            note = f"{entry} matches {counted(entry.records, 'record')}"
            if entry.unmatched:
                item, unit = ("value", "line") if entry.column else ("row", "row")
                note += f"; {entry.unmatched:,} of its {counted(entry.listed, item)} matched nothing"
                note += f", the first at {unit} {entry.first_unmatched:,}"
            if entry.skipped:
                note += (
                    f"; it skips the inputs without its columns, in {brief(', '.join(entry.skipped), 200)}"
                )
            yield f"stages[{stage}].exclude[{number}]", note


def _unevaluated(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """In the plan of a held-out part, a note for each source that adds nothing to it."""
    if manifest.settings["holdout_used"] is None:
        return
    for name, account in manifest.sources.items():
        if not account.planned:
            yield name, "nothing of it is evaluated, since none of its records is both held out and usable"


def bad_record_lines(plan: Plan) -> Iterator[str]:
    """The first few records that `on_error: skip` passed over, and where the others are listed."""
    suspects = itertools.chain.from_iterable(
        _shards_of(plan, source)
        for source, account in enumerate(plan.manifest.listed_accounts.values())
        if "bad_records" in account.notes
    )
    lines = list(map(plan.shard, itertools.islice(suspects, _FILES_LOOKED_AT)))
    try:
        is_listed = in_parallel(lambda line: (plan.shard_folder(line) / SKIPPED).is_file(), lines)
    except (RefusedError, UnreachableError) as error:
        yield printable(f"The skipped records are listed in the store. {error}")
        return
    for line in itertools.islice(itertools.compress(lines, is_listed), _FILES_WITH_BAD_RECORDS):
        folder, shard = plan.described_shard(line)
        for bad in itertools.islice(bad_records(folder, shard), _BAD_RECORDS_PER_FILE):
            yield printable(f"skipped {line.file}, {bad}")
        yield printable(f"  all are listed in {folder / SKIPPED}")
    if sum(is_listed) > _FILES_WITH_BAD_RECORDS or len(lines) == _FILES_LOOKED_AT:
        yield "Later files may have such lists too."


def _shards_of(plan: Plan, source: int) -> range:
    """The numbers of a source's shards. Shards are sorted by source, so a binary search finds them."""
    numbers = range(plan.manifest.shards)
    first, end = (
        bisect.bisect_left(numbers, each, key=lambda number: int(plan.entries([number])[number]["source"]))
        for each in (source, source + 1)
    )
    return numbers[first:end]
