"""The table of records that `locate -o` writes, and that a stage's `exclude` reads."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
import pyarrow as pa

from planfeed.formats.plan.directory import Plan
from planfeed.tools.audit.locate.locator import Records
from planfeed.tools.audit.locate.queries import Query
from planfeed.tools.audit.record_columns import RecordColumns, column_types, source_of
from planfeed.tools.audit.tables import name_column


def record_tables(plan: Plan, found: Iterable[Records], asked: Sequence[Query]) -> Iterator[pa.Table]:
    """The table in parts, with a line for each record."""

    @cache
    def digest_of(shard: int) -> str:
        return plan.described_shard(plan.shard(shard))[1].origin

    types = column_types(plan)
    split_by = {plan.manifest.settings["sources"][name]["split_by"] for name in plan.manifest.groups}
    with RecordColumns(plan) as stored, RecordColumns(plan, split_by) as splitting:
        for records in found:
            shards, shard_of_record = np.unique(records.keys >> 32, return_inverse=True)
            lines = [plan.shard(shard) for shard in shards.tolist()]
            if split_by:
                found_columns = zip(shard_of_record.tolist(), splitting.dicts(records.keys), strict=True)
                names = [source_of(plan, lines[shard], columns) for shard, columns in found_columns]
                sources = name_column(names, np.arange(len(names)))
            else:
                sources = name_column([line.source for line in lines], shard_of_record)
            queries, query_of_record = np.unique(records.queries, return_inverse=True)
            first_places = pa.array(records.boundaries[:-1], mask=np.diff(records.boundaries) == 0)
            table = pa.table(
                {
                    "source": sources,
                    "file": name_column([line.file for line in lines], shard_of_record),
                    "file_digest": name_column(list(map(digest_of, shards.tolist())), shard_of_record),
                    "record": records.keys & 0xFFFFFFFF,
                    "first_step": pa.array(records.places["step"].copy()).take(first_places),
                    "query": np.array(records.queries, np.int64),
                    "query_text": name_column([str(asked[each]) for each in queries], query_of_record),
                }
            )
            yield from stored.added_to(table, records.keys, types)
