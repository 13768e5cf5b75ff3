"""Why some tokens are in no step, found by putting their records through the planner's drop rules again."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.exclusions import ENTRY, RECORD, STAGE, WHOLE_FILE, of_shard, recorded_entries
from planfeed.formats.plan.manifest import StageSummary
from planfeed.formats.shards.shard import bad_records, read_index
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.entries import NO_ENTRIES
from planfeed.planner.catalog.record_filter import INGEST_NOTES, KEPT, RecordFilter
from planfeed.planner.catalog.shard_rules import DROP, ERROR, SPLIT, rules_for
from planfeed.planner.config.run import Config, InputKey
from planfeed.planner.corpus.holdout import part_of
from planfeed.planner.corpus.recorded_settings import config_from
from planfeed.planner.drop_reasons import (
    BAD,
    DROP_RULES,
    EMPTY,
    EXCLUDE,
    HOLDOUT,
    NO_TARGETS,
    NOT_DRAWN,
    PREPROCESS,
    SKIP_STEPS,
    TOO_LONG,
    TRUNCATED,
    WHERE,
    Phase,
    no_drops,
)
from planfeed.planner.explain.token_ranges import TokenRanges, cut_ranges, points_of
from planfeed.planner.layouts import LAYOUTS
from planfeed.planner.selection.chunks import passing_at
from planfeed.planner.selection.inputs import InputSelection, selections_of
from planfeed.planner.slices import SLICE, RowShape, join
from planfeed.planner.steps.packing.sequences import slices_of_records
from planfeed.planner.steps.packing.too_long import apply_too_long


class _Reason(NamedTuple):
    name: str
    explanation: str


# The reasons that are no drop rule.
_OMITTED = _Reason("omitted", "the imported order leaves it out")
_NOT_MIXED = _Reason("not_mixed", "no stage mixes its source")
_UNREAD = _Reason("unread", "the run ends before its turn")

_IF_DRAWN_THERE = ", if its turn came there; otherwise the run ends before its turn"
_IF_PACKED_AT = ", if its window was packed at seq_len {:,}; otherwise the run ends before its turn"
_IF_CLOSED_AT = ", if its window closed while seq_len was {:,}; otherwise the run ends before its turn"

# Reasons to try in turn, each with the gaps that it applies to: a mask, or one answer for all.
_Candidates = Iterator[tuple[Array | bool, _Reason]]


@dataclass(frozen=True)
class Gaps:
    """Ranges of tokens that no step holds. They are of one shard, and sorted by record."""

    records: Array
    starts: Array
    ends: Array  # may lie beyond the record's end
    is_skipped: Array  # whether a step of `skip_steps` held the range


class _Mixing(NamedTuple):
    """A stage that mixes some source."""

    name: str
    shape: RowShape
    conditions: tuple[tuple[str, str], ...]  # on that source, as (key path, text)


class Absence:
    """Explains gaps. Memory grows with the gaps of one call, so ask for some at a time, in their order."""

    def __init__(self, plan: Plan) -> None:
        records_of_input = Counter[InputKey]()
        for line in plan.lines():
            records_of_input[line.source, line.input] += line.records
        config = config_from(plan.manifest.settings)
        members = defaultdict(list)
        for source in plan.manifest.sources:
            if source not in config.sources:
                members[plan.manifest.listed_as(source)].append(source)
        # Opening a shard hashes its index, and a large shard is asked about many times in a row.
        self._replay_of = lru_cache(1)(
            partial(_ShardReplay, plan, config, selections_of(config, members), records_of_input)
        )

    def reasons(self, shard: int, gaps: Gaps) -> Iterator[tuple[int, dict[str, Any]]]:
        """For each part of a gap that lies within its record, yield the gap's index and the reason."""
        return self._replay_of(shard).reasons(gaps)


class _ShardReplay:
    """Applies each phase of the planner to some records of one shard."""

    def __init__(
        self,
        plan: Plan,
        config: Config,
        selections: dict[InputKey, InputSelection],
        records_of_input: Counter[InputKey],
        number: int,
    ) -> None:
        self._manifest = manifest = plan.manifest
        line = plan.shard(number)
        folder, self._shard = plan.described_shard(line)
        self._index = read_index(folder, self._shard)
        self._bad_records = bad_records(folder, self._shard)
        self._next_bad = next(self._bad_records, None)
        self._exclusions = of_shard(plan.exclusions, number)

        selection = selections[line.source, line.input]
        options = selection.options
        self._where = list(selection.where.items())
        store = plan.store_of(line)
        self._labels = partial(selection.labels, store, line.columns, self._index.offsets)
        part = part_of(config, manifest.settings["holdout_used"])
        is_single_record = records_of_input[line.source, line.input] == 1
        self._layout = LAYOUTS[manifest.layout.kind]
        self._filter = RecordFilter(selection, part, self._layout, is_single_record=is_single_record)
        # For each class, whether an epoch draws only a sample of its records.
        self._is_sampled = np.array([bool(options.choose or repeat % 1) for repeat in selection.repeats])
        self._rules = rules_for(self._shard, self._index, options, self._layout)
        if self._rules["too_long"] == ERROR:  # The plan was made, so the run never reached a long record.
            self._rules["too_long"] = DROP

        self._config = config
        self._source_of_class = selection.sources_of_classes
        self._passing_at = partial(passing_at, store, line.columns, self._index.offsets)
        self._makes_records_whole = any(
            before.seq_len < stage.seq_len and config.stage_order_version(at) > 1
            for at, (before, stage) in enumerate(pairwise(manifest.stages), 1)
        )

    def reasons(self, gaps: Gaps) -> Iterator[tuple[int, dict[str, Any]]]:
        lengths = self._index.offsets[gaps.records + 1] - self._index.offsets[gaps.records]
        inside = np.flatnonzero((gaps.starts < lengths) | (lengths == 0))
        if not len(inside):
            return
        records, record_of_gap = np.unique(gaps.records[inside], return_inverse=True)
        verdicts, classes, cataloged = self._filtered(records)

        # A single-record input holds out a part of its record, and `too_long` judges each sequence. So the
        # parts of a gap may have different reasons.
        judged = self._judged_apart(cataloged)
        cuts = np.union1d(*(points_of(judged["record"], judged[edge]) for edge in ("start", "end")))
        gap_of_part, starts, ends = cut_ranges(
            gaps.records[inside], gaps.starts[inside], np.minimum(gaps.ends, lengths)[inside], cuts
        )
        gap_numbers = inside[gap_of_part]
        parts = Gaps(gaps.records[gap_numbers], starts, ends, gaps.is_skipped[gap_numbers])

        part_classes = classes[record_of_gap[gap_of_part]]
        later_reasons, first_to_apply = self._later_reasons(cataloged, parts, part_classes)
        part_verdicts = verdicts[record_of_gap[gap_of_part]]
        columns = gap_numbers, parts.records, starts, ends, part_verdicts, part_classes, first_to_apply
        rows = zip(*(each.tolist() for each in columns), strict=True)
        explained = (
            (
                gap,
                self._reason_up_to_filter(record, verdict, record_class) or later_reasons[first],
                start,
                end,
            )
            for gap, record, start, end, verdict, record_class, first in rows
        )
        for (gap, (name, explanation)), alike in itertools.groupby(explained, key=lambda part: part[:2]):
            edges = [edge for part in alike for edge in part[2:]]
            yield gap, {"start": edges[0], "end": edges[-1], "reason": name, "explanation": explanation}

    def _catalog(self) -> Catalog:
        arrays = read_only(self._index.targets), read_only(self._index.sequence_starts)
        return Catalog(NO_ENTRIES, *arrays, self._rules, self._layout, {}, [])

    def _judged_apart(self, cataloged: Array) -> Array:
        """The slices that `too_long` keeps or drops as one: sequences, or records that have two sides."""
        if self._layout.slices_per_record > 1:
            return cataloged
        return slices_of_records(cataloged, self._catalog())

    def _filtered(self, records: Array) -> tuple[Array, Array, Array]:
        """The verdicts and classes of some sorted records, and the catalog entries of those that are kept."""
        verdicts = []
        classes = []
        cataloged = [np.zeros(0, SLICE)]
        chunks = self._labels(range(int(records[0]), int(records[-1]) + 1))
        for labels, kept, chunk_verdicts in self._filter.apply(
            self._shard, self._index, self._rules, 0, chunks
        ):
            wanted = records[slice(*np.searchsorted(records, [labels.start, labels.end]))]
            verdicts.append(chunk_verdicts[wanted - labels.start])
            classes.append(labels.classes[wanted - labels.start])
            cataloged.append(kept[np.isin(kept["record"], wanted)])
        return np.concatenate(verdicts), np.concatenate(classes), join(cataloged)

    def _reason_up_to_filter(self, record: int, verdict: int, record_class: int) -> _Reason | None:
        """Why ingest or the record filter dropped a whole record, if one of them did."""
        # The list of bad records is read once, which is why records must be asked about in order.
        while self._next_bad and self._next_bad.record < record:
            self._next_bad = next(self._bad_records, None)
        if self._next_bad and self._next_bad.record == record:
            return _reason(BAD, f": {self._next_bad.reason}")
        if verdict == EMPTY and INGEST_NOTES[PREPROCESS] in self._shard.notes:
            return _reason(PREPROCESS)
        if verdict == WHERE:
            key_path, text = self._where[~record_class]
            return _reason(WHERE, f": {text} ({key_path})")
        if verdict != KEPT and not self._manifest.imported:
            return _reason(verdict)
        return None

    def _later_reasons(self, cataloged: Array, gaps: Gaps, classes: Array) -> tuple[list[_Reason], Array]:
        """The reasons that come after the record filter, and for each gap the index of the first to apply.

        The reasons depend on the stages that mix a gap's source, which under `split_by` its class tells.
        """
        classes_by_stages = defaultdict(list)
        for number in np.unique(classes).tolist():
            classes_by_stages[self._stages_of(self._source_of_class[max(number, 0)])].append(number)
        reasons: list[_Reason] = []
        first_to_apply = np.zeros(len(classes), np.int64)
        for stages, numbers in classes_by_stages.items():
            chosen = np.flatnonzero(np.isin(classes, numbers))
            some = Gaps(gaps.records[chosen], gaps.starts[chosen], gaps.ends[chosen], gaps.is_skipped[chosen])
            masks, candidates = zip(
                *self._after_filter(cataloged, some, classes[chosen], stages), strict=True
            )
            applies = [np.broadcast_to(mask, len(chosen)) for mask in masks]
            first_to_apply[chosen] = len(reasons) + np.select(applies, range(len(masks)))
            reasons += candidates
        return reasons, first_to_apply

    def _stages_of(self, source: str) -> tuple[_Mixing, ...]:
        return tuple(
            _Mixing(
                stage.name, _shape_of(stage), tuple(self._config.stage_conditions(number, source).items())
            )
            for number, stage in enumerate(self._manifest.stages)
            if source in stage.mix
        )

    def _after_filter(
        self, cataloged: Array, gaps: Gaps, classes: Array, stages: Sequence[_Mixing]
    ) -> _Candidates:
        """The reasons for a gap in a record that the filter keeps. The first that applies is the answer."""
        yield bool(self._manifest.imported), _OMITTED
        yield ~_meets(cataloged, gaps), _reason(HOLDOUT)
        yield not stages, _NOT_MIXED
        by_phase = {
            Phase.DRAW: self._not_drawn(classes),
            Phase.EXCLUDE: itertools.chain(self._excluded(gaps), self._passed_over(gaps, stages)),
            Phase.PACK: self._not_packed(cataloged, gaps, stages),
            Phase.SKIP: self._skipped(gaps),
        }
        # The last phase goes first. A plan lists what it skipped, but does not say which records were
        # drawn or when, so the earlier the phase, the less certain its verdict.
        for phase in reversed(Phase):
            if phase not in (Phase.INGEST, Phase.CATALOG):
                yield from by_phase[phase]
        yield True, _UNREAD

    def _not_drawn(self, classes: Array) -> _Candidates:
        yield self._is_sampled.take(classes, mode="clip"), _reason(NOT_DRAWN)

    def _excluded(self, gaps: Gaps) -> _Candidates:
        rule = DROP_RULES[EXCLUDE]
        applying = self._exclusions[np.isin(self._exclusions[:, RECORD], np.append(gaps.records, WHOLE_FILE))]
        for stage, number in np.unique(applying[:, [STAGE, ENTRY]], axis=0).tolist():
            records = applying[(applying[:, STAGE] == stage) & (applying[:, ENTRY] == number), RECORD]
            explanation = rule.explanation.format(stage=self._manifest.stages[stage].name)
            if entry := recorded_entries(self._manifest.settings, stage).get(number):
                explanation += f", by {entry} (stages[{stage}].exclude[{number}])"
            yield np.isin(gaps.records, records) | (WHOLE_FILE in records), _Reason(rule.name, explanation)

    def _passed_over(self, gaps: Gaps, stages: Sequence[_Mixing]) -> _Candidates:
        """The stages' conditions that a record fails. Only failing in every stage is a sure reason."""
        conditions = [(stage.name, key_path, text) for stage in stages for key_path, text in stage.conditions]
        if not conditions:
            return
        passes = [self._passing_at(text, key_path, gaps.records) for _, key_path, text in conditions]
        fails = ~np.stack(passes, axis=1)
        for pattern in np.unique(fails[fails.any(axis=1)], axis=0):
            failed = list(itertools.compress(conditions, pattern))
            listed = "; ".join(f"{text} in stage {stage} ({key_path})" for stage, key_path, text in failed)
            is_sure = {stage for stage, _, _ in failed} == {stage.name for stage in stages}
            caveat = "" if is_sure else _IF_DRAWN_THERE
            yield (fails == pattern).all(axis=1), _reason(WHERE, f": {listed}{caveat}")

    def _not_packed(self, cataloged: Array, gaps: Gaps, stages: Sequence[_Mixing]) -> _Candidates:
        """What does not fit the longest row is surely dropped. What does not fit the shortest may be."""
        if self._rules["too_long"] == SPLIT:  # Packing keeps every token.
            return
        whole_record_rule = TOO_LONG if self._rules["too_long"] == DROP else NO_TARGETS
        catalog = self._catalog()
        shapes = [stage.shape for stage in stages] or list(map(_shape_of, self._manifest.stages))
        shortest = min(shapes, key=lambda shape: (shape.seq_len, -shape.align))
        longest = replace(
            shortest,
            seq_len=max(shape.seq_len for shape in shapes),
            align=math.gcd(*(shape.align for shape in shapes)),
        )
        cases = [(longest, "")]
        if not self._makes_records_whole:
            cases.append((shortest, _IF_PACKED_AT.format(shortest.seq_len)))
        elif self._has_drops_for_length():
            cases.append((shortest, _IF_CLOSED_AT.format(shortest.seq_len)))
        for shape, caveat in cases:
            slices = slices_of_records(cataloged.copy(), catalog)
            kept, _, dropped = apply_too_long(slices, catalog, shape, no_drops())
            yield _meets(dropped, gaps), self._of_sequence(_reason(whole_record_rule, caveat))
            yield ~_meets(kept, gaps), self._of_sequence(_reason(TRUNCATED, caveat))

    def _of_sequence(self, reason: _Reason) -> _Reason:
        """Word a reason for what `too_long` judges, which under `split_turns` is less than the record."""
        if self._layout.holds_pairs or not len(self._index.sequence_starts):
            return reason
        return _Reason(reason.name, reason.explanation.replace("the record", "its sequence"))

    def _has_drops_for_length(self) -> bool:
        """Whether the accounts show drops for length. They do not if every such record was made whole."""
        accounts = self._manifest.sources.values()
        if self._rules["too_long"] == DROP:
            return any(DROP_RULES[TOO_LONG].name in account.dropped for account in accounts)
        return any(
            account.truncated or DROP_RULES[NO_TARGETS].name in account.dropped for account in accounts
        )

    def _skipped(self, gaps: Gaps) -> _Candidates:
        yield gaps.is_skipped, _reason(SKIP_STEPS)


def _reason(rule: int, suffix: str = "") -> _Reason:
    return _Reason(DROP_RULES[rule].name, DROP_RULES[rule].explanation + suffix)


def _meets(slices: Array, gaps: Gaps) -> Array:
    """For each gap, whether it shares a token with one of the slices."""
    tokens = TokenRanges.of(slices["record"], slices["start"], slices["end"])
    return tokens.meets(gaps.records, gaps.starts, gaps.ends)


def _shape_of(stage: StageSummary) -> RowShape:
    return RowShape(stage.seq_len, stage.packing, stage.align)
