"""XTuner's packs as rows of slices, checked against the shards."""

from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.shards.shard import read_index
from planfeed.planner.catalog.scratch_array import Scratch
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.slices import SLICE, Rows, lengths
from planfeed.tools.importers.xtuner.packs import CHAR_START, PATH, SAMPLE, TOKEN_END, TOKEN_START, Packs
from planfeed.tools.importers.xtuner.ranges import Ranges


class PackReader:
    """Reads packs as rows. `shard_of` has the shard number of each path in paths.json."""

    def __init__(
        self, packs: Packs, ingested_files: list[IngestedFile], shard_of: Array, ranges: Ranges, scratch: Path
    ) -> None:
        self.packs = packs
        self._files = ingested_files
        self._shard_of = shard_of
        self._ranges = ranges
        self._records = np.array([file.shard.records for file in ingested_files])
        self._first_offsets = np.append(0, np.cumsum(self._records + 1))  # of each shard, in `_offsets`
        with Scratch(scratch, np.int64) as offsets:
            for file in ingested_files:
                offsets.append(read_index(file.folder, file.shard).offsets)
            self._offsets = offsets.finish()

    def rows(self, numbers: Array) -> Rows:
        """A row for each pack with one of these numbers. Its length is not checked."""
        first = self.packs.boundaries[numbers].astype(np.int64)
        last = self.packs.boundaries[numbers + 1].astype(np.int64)
        sample_rows = ranges_of(first, last - first)
        samples = self.packs.samples[sample_rows].astype(np.int64)
        samples[:, PATH] = self._shard_of[samples[:, PATH]]
        shard, record, start, end = samples[:, [PATH, SAMPLE, TOKEN_START, TOKEN_END]].T
        is_range = samples[:, CHAR_START] >= 0
        record[is_range], start[is_range], end[is_range] = self._ranges.slices_of(samples[is_range]).T

        def refuse_any(is_wrong: Array, problem: str, counts: Array) -> None:
            if is_wrong.any():
                at = is_wrong.argmax()
                path = self._files[shard[at]].path
                raise self.packs.error(sample_rows[at], f"{path} has {counts[at]:,} {problem}")

        refuse_any(record >= self._records[shard], "records", self._records[shard])
        entries = self._first_offsets[shard] + record
        offset = self._offsets[entries]
        record_tokens = self._offsets[entries + 1] - offset
        problem = "tokens in that record. Use the tokenizer, BOS and EOS that the packs were made with"
        refuse_any((end > record_tokens) | (start == end), problem, record_tokens)
        slices = np.empty(len(samples), SLICE)
        slices["shard"] = shard
        slices["record"] = record
        slices["start"] = start
        slices["end"] = end
        slices["position"] = offset + start
        return Rows(np.append(0, np.cumsum(last - first)), slices)


def check_lengths(rows: Rows, numbers: Array, seq_len: int, *, pads: bool, truncates: bool) -> None:
    """Refuse a row that is too short or too long, unless that is allowed. `numbers` are the rows' packs."""
    totals = np.diff(np.append(0, np.cumsum(lengths(rows.slices)))[rows.boundaries])
    for is_wrong, is_allowed, remedy in [
        (totals < seq_len, pads, "--short pad"),
        (totals > seq_len, truncates, "--long truncate"),
    ]:
        if is_wrong.any() and not is_allowed:
            at = is_wrong.argmax()
            raise PlanfeedError(
                f"Pack {numbers[at]} has {totals[at]:,} tokens, and seq_len is {seq_len:,}. Pass {remedy}."
            )


def truncated(rows: Rows, seq_len: int) -> tuple[Rows, Array]:
    """The rows cut at `seq_len`, and whether each of the given slices had tokens dropped."""
    sizes = lengths(rows.slices)
    starts = np.append(0, np.cumsum(sizes))
    columns = starts[:-1] - np.repeat(starts[rows.boundaries[:-1]], np.diff(rows.boundaries))
    kept = np.clip(seq_len - columns, 0, sizes)
    slices = rows.slices[kept > 0]
    slices["end"] = slices["start"] + kept[kept > 0]
    return Rows(np.append(0, np.cumsum(kept > 0))[rows.boundaries], slices), kept < sizes
