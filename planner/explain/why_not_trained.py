"""Why some tokens are in no step, found by putting their records through the planner's own rules again."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.exclusions import RECORD, STAGE, WHOLE_FILE, of_shard
from planfeed.formats.shards.shard import bad_records, read_index
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.record_filter import DROP, ERROR, SPLIT, RecordFilter, rule_for
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.holdout import part_of
from planfeed.planner.corpus.recorded_settings import config_from
from planfeed.planner.drop_reasons import EMPTY, REASONS, no_drops
from planfeed.planner.explain.token_ranges import TokenRanges
from planfeed.planner.slices import SLICE, join
from planfeed.planner.steps.pack import RowShape, pack, split_pairs

_EXPLANATIONS = {
    "empty": "the record is empty",
    "preprocess": "`preprocess` left the record out, or gave it no tokens",
    "min_tokens": "the record is shorter than min_tokens",
    "holdout": "it belongs to another part of the holdout",
    "no_targets": "the record has no target, or none within seq_len",
    "skip_steps": "its step is in skip_steps",
    "too_long": "the record is longer than seq_len, and too_long drops it",
    "truncated": "it lies beyond seq_len, where the record is truncated",
    "not_drawn": "`repeat` or `choose` did not draw the record, or the run ends before its turn",
    "unread": "the run ends before its turn",
    "not_mixed": "no stage mixes its source",
    "omitted": "the imported order leaves it out",
}
_IF_PACKED_THEN = ", if its window was packed at seq_len {:,}; otherwise the run ends before its turn"


@dataclass(frozen=True)
class Gaps:
    """Ranges of tokens that no step holds, in one shard's records and sorted by record."""

    records: Array
    starts: Array
    ends: Array  # may lie beyond the record's end
    is_skipped: Array  # whether a step of `skip_steps` held it


class Absence:
    """Explains gaps. Its memory follows the gaps of one call, so ask for some at a time, in their order."""

    def __init__(self, plan: Plan) -> None:
        records_of_input = Counter[tuple[str, int]]()
        for line in plan.lines():
            records_of_input[line.source, line.input] += line.records
        config = config_from(plan.manifest.settings)
        # Opening a shard hashes its index, and a large one is asked many times.
        self._rules_of = lru_cache(1)(partial(_ShardRules, plan, config, records_of_input))

    def reasons(self, shard: int, gaps: Gaps) -> Iterator[tuple[int, dict[str, Any]]]:
        """For each part of a gap that lies in its record: the gap's place in `gaps`, and the reason."""
        return self._rules_of(shard).reasons(gaps)


class _ShardRules:
    """What each step of the planner does to the records of one shard."""

    def __init__(
        self, plan: Plan, config: Config, records_of_input: Counter[tuple[str, int]], number: int
    ) -> None:
        self._manifest = manifest = plan.manifest
        line = plan.shard(number)
        folder, self._shard = plan.described_shard(line)
        self._index = read_index(folder, self._shard)
        self._bad_records = bad_records(folder, self._shard)
        self._next_bad = next(self._bad_records, None)
        self._exclusions = of_shard(plan.exclusions, number)

        options = config.sources[line.source].inputs[line.input]
        part = part_of(config, manifest.settings["holdout_used"])
        self._sieve = RecordFilter(options, part, is_lone=records_of_input[line.source, line.input] == 1)
        self._is_sampled = bool(options.choose or (options.repeat or 1) % 1)
        self._rule = rule_for(self._shard, options, manifest.layout)
        if self._rule["too_long"] == ERROR:  # The plan was made, so it never came to such a record.
            self._rule["too_long"] = DROP

        stages = [stage for stage in manifest.stages if line.source in stage.mix]
        self._is_mixed = bool(stages)
        self._seq_lens = [stage.seq_len for stage in stages or manifest.stages]

    def reasons(self, gaps: Gaps) -> Iterator[tuple[int, dict[str, Any]]]:
        lengths = self._index.offsets[gaps.records + 1] - self._index.offsets[gaps.records]
        places = np.flatnonzero((gaps.starts < lengths) | (lengths == 0))
        if not len(places):
            return
        asked, own = np.unique(gaps.records[places], return_inverse=True)
        verdicts, admitted = self._sifted(asked)

        # An input of one record holds out a part of it, so cut each gap at the admitted tokens' edges.
        admitted_edges = np.zeros((len(asked), 2), np.int64)
        admitted_edges[verdicts < 0] = np.stack([admitted["start"], admitted["end"]], axis=1)
        parts, starts, ends = _cut(
            gaps.starts[places], np.minimum(gaps.ends, lengths)[places], admitted_edges[own]
        )
        places = places[parts]
        records = gaps.records[places]

        causes = list(self._causes(admitted, Gaps(records, starts, ends, gaps.is_skipped[places])))
        first_causes = np.select([applies for applies, _, _ in causes], range(len(causes)))
        columns = places, records, starts, ends, verdicts[own[parts]], first_causes
        for place, record, start, end, verdict, cause in zip(
            *(each.tolist() for each in columns), strict=True
        ):
            if fault := self._fault(record):
                name, explanation = "bad", f"on_error skipped the record: {fault}"
            elif verdict == EMPTY and "records_that_preprocess_leaves_out" in self._shard.notes:
                name, explanation = "preprocess", None
            elif verdict >= 0 and not self._manifest.imported:
                name, explanation = REASONS[verdict], None
            else:
                _, name, explanation = causes[cause]
            explanation = explanation or _EXPLANATIONS[name]
            yield place, {"start": start, "end": end, "reason": name, "explanation": explanation}

    def _sifted(self, records: Array) -> tuple[Array, Array]:
        """The sieve's verdict on each of some distinct records, and the slices of those that pass."""
        first = int(records[0])
        verdicts, admitted = [], [np.zeros(0, SLICE)]
        span = range(first, int(records[-1]) + 1)
        for entries, some in self._sieve.sift(self._shard, self._index, self._rule, 0, span):
            own = records[slice(*np.searchsorted(records, [first, first + len(some)]))]
            verdicts.append(some[own - first])
            admitted.append(entries[np.isin(entries["record"], own)])
            first += len(some)
        return np.concatenate(verdicts), join(admitted)

    def _causes(self, admitted: Array, gaps: Gaps) -> Iterator[tuple[Array, str, str | None]]:
        """The rules after the sieve, in order: the gaps that each applies to, its name, and any own words."""
        ranges = gaps.records, gaps.starts, gaps.ends
        every = np.ones(len(gaps.records), bool)
        if self._manifest.imported:
            yield every, "omitted", None
        yield ~_tokens_of(admitted).meets(*ranges), "holdout", None
        if not self._is_mixed:
            yield every, "not_mixed", None
        yield gaps.is_skipped, "skip_steps", None

        lost_whole = "too_long" if self._rule["too_long"] == DROP else "no_targets"
        narrowest = min(self._seq_lens)
        for seq_len, doubt in [(max(self._seq_lens), ""), (narrowest, _IF_PACKED_THEN.format(narrowest))]:
            kept = self._survivors(admitted, seq_len)
            is_lost = ~_tokens_of(kept).meets(*ranges)
            yield (
                is_lost & np.isin(gaps.records, kept["record"]),
                "truncated",
                _EXPLANATIONS["truncated"] + doubt,
            )
            yield is_lost, lost_whole, _EXPLANATIONS[lost_whole] + doubt

        stages, records = self._exclusions[:, STAGE], self._exclusions[:, RECORD]
        for number in np.unique(stages).tolist():
            excluded = records[stages == number]
            is_excluded = np.isin(gaps.records, excluded) | (WHOLE_FILE in excluded)
            yield (
                is_excluded,
                "exclude",
                f"stage {self._manifest.stages[number].name} excludes it before its turn",
            )
        yield every, "not_drawn" if self._is_sampled else "unread", None

    def _survivors(self, admitted: Array, seq_len: int) -> Array:
        """What packing keeps of some records."""
        if self._rule["too_long"] == SPLIT:  # It keeps all, in more slices than might fit in memory.
            return admitted
        catalog = Catalog(admitted, read_only(self._index.targets), self._rule, {}, [])
        shape = RowShape(seq_len, "none", 1, is_paired=self._manifest.layout.sides == 2)
        slices = split_pairs(admitted, catalog) if shape.is_paired else admitted.copy()
        rows, _ = pack(slices, catalog, shape, None, no_drops(), is_last=True)
        return rows.slices

    def _fault(self, record: int) -> str | None:
        """What was wrong with a record, if `on_error` skipped it. Their list is read once, in order."""
        while self._next_bad and self._next_bad.record < record:
            self._next_bad = next(self._bad_records, None)
        return self._next_bad.reason if self._next_bad and self._next_bad.record == record else None


def _tokens_of(slices: Array) -> TokenRanges:
    return TokenRanges.of(slices["record"], slices["start"], slices["end"])


def _cut(starts: Array, ends: Array, cuts: Array) -> tuple[Array, Array, Array]:
    """Cut each range at its row of `cuts`. Returns each part's range, start and end. An empty range stays."""
    edges = np.column_stack([starts, np.clip(cuts, starts[:, None], ends[:, None]), ends])
    is_part = np.diff(edges) > 0
    is_part[:, 0] |= starts == ends
    ranges, columns = np.nonzero(is_part)
    return ranges, edges[ranges, columns], edges[ranges, columns + 1]
