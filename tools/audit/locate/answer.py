"""The answer of `locate`: where some records or a text are trained on, or why they are not."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from planfeed.executor.view import PlanView, as_dicts
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import steps_text
from planfeed.planner.explain import RecordSearch
from planfeed.tools.audit.locate.locator import Locator
from planfeed.tools.audit.locate.queries import Query, read_queries
from planfeed.tools.audit.locate.table import record_tables
from planfeed.tools.audit.locate.wanted import (
    Wanted,
    matches_of,
    matches_passing,
    records_of,
    records_passing,
)
from planfeed.tools.audit.record_columns import RecordColumns, source_of
from planfeed.tools.audit.tables import write_parquet
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.output_kinds import RECORDS
from planfeed.tools.outputs import outside_of, writing

LISTED_STEPS = 10  # for each record

_DESCRIBED_AT_ONCE = 1 << 14
_AFTER_ALL_KEYS = 2**63
_CACHED_SHARD_LINES = 1 << 14
_BAKED_NOTE = (
    "A baked plan holds only the tokens that are trained{}, so a match that lies even partly in others is "
    "not found. The plan that it was baked from can tell."
)
_BAKED_TABLE_NOTE = (
    "The table may lack records that a changed run would train on. For `exclude`, search the plan that this "
    "one was baked from."
)


@contextmanager
def locate(
    named: NamedPlan,
    *,
    file: str | None = None,
    record: int | None = None,
    texts: Sequence[str] | None = None,
    queries: Path | None = None,
    column: str | None = None,
    ngram: int | None = None,
    where: str | None = None,
    output: str | None = None,
    force: bool = False,
    mesh: dict[str, int] | None = None,
    tokenizer: str | None = None,
) -> Iterator["Answer"]:
    """Look for a `file`, or for `texts` and `queries`, or else for every record; `where` narrows each.

    The table of the records is written to `output` first. Read the answer inside the `with`.
    """
    view = PlanView(named.open(), mesh)
    plan = view.plan
    if output is not None and not output.lower().endswith(".parquet"):
        raise PlanfeedError("The output is a Parquet table, so its name must end in .parquet.")
    with tempfile.TemporaryDirectory(prefix="planfeed-") as scratch, ExitStack() as unfinished:
        # An output that is taken, or a bad condition, is refused before a search of hours.
        if output is not None:
            draft = unfinished.enter_context(writing(outside_of(plan, output), RECORDS, force=force))
        in_file = records_of(plan, file, record) if file else None
        shards = np.arange(plan.manifest.shards) if in_file is None else in_file.shards
        search = None if where is None else RecordSearch(plan, where, shards.tolist())

        is_search = texts is not None or queries is not None
        parts = [file, None if record is None else f"record {record}", where]
        asked: list[Query] = [", ".join(filter(None, parts))]
        wanted: Wanted
        if search and not is_search:
            wanted = records_passing(search, shards, record, Path(scratch, "keys"))
        elif in_file is not None:
            wanted = in_file
        else:
            asked = [*(texts or []), *(read_queries(queries, column) if queries else [])]
            matches = matches_of(plan, asked, ngram, tokenizer)
            wanted = matches_passing(search, matches) if search else matches

        notes = search.notes if search else []
        answer = Answer(view, wanted, asked, Path(scratch), notes, is_search=is_search)
        if output is not None:
            answer.write_table(draft)
        unfinished.close()
        yield answer


class Answer:
    """What was found. Its lists may not fit in memory, so they are iterators."""

    def __init__(
        self,
        view: PlanView,
        wanted: Wanted,
        asked: list[Query],
        scratch: Path,
        notes: list[str],
        *,
        is_search: bool,
    ) -> None:
        manifest = view.plan.manifest
        where = f" in {steps_text(manifest.loadable_steps)}" if manifest.is_partly_baked else ""
        self._misses_untrained = is_search and bool(manifest.baked)
        self.searched = f"the trained tokens{where}" if self._misses_untrained else "the data"
        self.notes = [*notes, _BAKED_NOTE.format(where)] if self._misses_untrained else notes
        self.written = 0  # records, by `write_table`
        self._view = view
        self._wanted = wanted
        self._asked = asked
        self._scratch = scratch

    def as_json(self, limit: int | None) -> dict[str, Any]:
        """What `planfeed locate --json` prints. Read its iterators in their order."""
        locator = self._new_locator()
        return {
            "places": self._described(locator.places(limit)),
            "not_trained": self._described(itertools.islice(locator.gaps(), limit)),
            "queries": self._summaries(locator),
            "notes": self.notes,
        }

    def records(self, limit: int | None) -> Iterator[dict[str, Any]]:
        """Each record in the files' order, with its first `places`, and one of its `gaps` for each reason.

        `places` has the first place in each step that holds the record, for up to `LISTED_STEPS + 1` steps.
        """
        return self._described(itertools.islice(self._records(), limit))

    def queries(self) -> list[dict[str, Any]]:
        return list(self._summaries(self._by_record))

    def write_table(self, path: Path) -> None:
        write_parquet(record_tables(self._view.plan, self._by_record.records(1), self._asked), path)
        self.written = pq.read_metadata(path).num_rows
        if self._misses_untrained:
            self.notes.append(_BAKED_TABLE_NOTE)

    def _new_locator(self) -> Locator:
        return Locator(self._view, self._wanted, Path(tempfile.mkdtemp(dir=self._scratch)))

    @cached_property
    def _by_record(self) -> Locator:
        locator = self._new_locator()
        locator.sort_by_record()
        return locator

    def _records(self) -> Iterator[dict[str, Any]]:
        gaps_by_record = itertools.groupby(self._by_record.gaps(), itemgetter("key"))
        key_of_gaps = -1
        gaps: Iterable[dict[str, Any]] = []
        for records in self._by_record.records(LISTED_STEPS + 1):
            places = as_dicts({name: records.places[name] for name in records.places.dtype.names or ()})
            counts = np.diff(records.boundaries).tolist()
            for key, query, count in zip(
                records.keys.tolist(), records.queries.tolist(), counts, strict=True
            ):
                if key_of_gaps < key:
                    key_of_gaps, gaps = next(gaps_by_record, (_AFTER_ALL_KEYS, []))
                yield {
                    "query": query,
                    "key": key,
                    "places": list(itertools.islice(places, count)),
                    "gaps": _one_for_each_reason(gaps) if key_of_gaps == key else [],
                }

    def _described(self, found: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Replace each item's `key` by the record's origin and its stored columns."""
        line_of = lru_cache(_CACHED_SHARD_LINES)(self._view.plan.shard)
        with RecordColumns(self._view.plan) as stored:
            while items := list(itertools.islice(found, _DESCRIBED_AT_ONCE)):
                keys = [item.pop("key") for item in items]
                for item, key, columns in zip(items, keys, stored.dicts(np.array(keys)), strict=True):
                    shard, record = divmod(key, 2**32)
                    line = line_of(shard)
                    origin = {
                        "source": source_of(self._view.plan, line, columns),
                        "file": line.file,
                        "record": record,
                    }
                    yield {"query": item["query"], **origin, **item, "columns": columns}

    def _summaries(self, locator: Locator) -> Iterator[dict[str, Any]]:
        matches = self._wanted.count_by_query(len(self._asked))
        for number, query in enumerate(self._asked):
            yield {
                "query": query,
                "matches": matches[number],
                "places": locator.counts[number],
                "first_step": locator.first_steps.get(number),
            }


def _one_for_each_reason(gaps: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first gap with each explanation, and how many `others` have it."""
    firsts: dict[str, dict[str, Any]] = {}
    for gap in gaps:
        firsts.setdefault(gap["explanation"], gap | {"others": -1})["others"] += 1
    return list(firsts.values())
