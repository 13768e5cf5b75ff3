"""What the catalog notes of records with several sequences. It keeps nothing for each record."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.shard import Index
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.layouts import RowLayout

_STARTS_AT_ONCE = 1 << 18


@dataclass
class SequenceTotals:
    """The sequences in the files of one listed source, whether their records are kept or not."""

    splits_turns: bool = False
    shortest: int = 1 << 60  # of the sequences that share their record
    later: Counter[int] = field(default_factory=Counter)  # how many records have so many after their first

    def add(self, file: IngestedFile, index: Index, layout: RowLayout) -> None:
        """Count a file's sequences, and refuse a file that a layout of pairs cannot hold."""
        later = self._measure(index)
        if layout.holds_pairs and later != Counter({1: np.count_nonzero(np.diff(index.offsets))}):
            raise PlanfeedError(
                f"{file.path} holds no pairs, which `layout: preference` needs. Name its columns with "
                "`chosen` and `rejected`, or leave `layout` out."
            )
        self.later += later
        self.splits_turns |= bool(file.shard.recipe.get("split_turns") or (later and not layout.holds_pairs))

    def _measure(self, index: Index) -> Counter[int]:
        """Lower `shortest` to a shard's, and return `later` for that shard."""
        later = Counter[int]()
        rest = index.sequence_starts
        while len(rest):
            # A chunk ends with a record.
            end = index.offsets[np.searchsorted(index.offsets, rest[:_STARTS_AT_ONCE][-1])]
            starts, rest = np.split(rest, [np.searchsorted(rest, end)])
            records = np.searchsorted(index.offsets, starts) - 1
            gaps = starts - index.offsets[records], np.diff(starts), index.offsets[records + 1] - starts
            self.shortest = int(np.concatenate(gaps).min(initial=self.shortest))
            later.update(np.unique(records, return_counts=True)[1].tolist())
        return later

    def most_later(self, slots: int, passes: int) -> int:
        """An upper bound on the later sequences in some slots, if an epoch has each record `passes` times."""
        sequences = 0
        for later, records in sorted(self.later.items(), reverse=True):
            taken = min(records * passes, slots)
            sequences += taken * later
            slots -= taken
        return sequences
