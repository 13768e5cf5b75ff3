"""The catalog's entries: their size on disk, and that they hold any record exactly."""

import os
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write_megatron_index

from planfeed.planner import build_plan

# Each record is one slice, so the plan's samples are the catalog's entries.
WHOLE_RECORDS = {"packing": "none", "global_batch_size": 1, "identity": "index"}
RECORDS = 40_000


def write_files(lengths, files):
    """Sparse files of records with these lengths, and an attribute file for each. Returns the input."""
    for number, records in enumerate(np.array_split(np.arange(len(lengths)), files)):
        stem = f"{number:03}"
        with open(f"{stem}.bin", "wb") as file:
            file.truncate(int(lengths[records].sum()))
        write_megatron_index(stem, lengths[records], np.ones(len(records), int), "u1")
        pq.write_table(pa.table({"score": records % 50}), f"{stem}.parquet")
    return {"files": "*.idx", "attributes": "*.parquet"}


def planned_records(lengths, files):
    """The numbers of the plan's records, and their slices' lengths, once their positions are checked."""
    parts = np.array_split(lengths, files)
    shard, record, start, end = np.load("plan/samples.npy").astype(np.int64).T
    numbers = np.cumsum([0, *map(len, parts)])[shard] + record
    positions = np.concatenate([np.cumsum(part) - part for part in parts])
    assert np.array_equal(np.load("plan/positions.npy"), positions[numbers] + start)
    return numbers, end - start


@pytest.fixture
def scratch_bytes(monkeypatch):
    """Gives the sizes of all the nameless files so far, added up as if none had been closed."""
    descriptors = []
    make = tempfile.TemporaryFile

    def make_and_keep(*arguments, **options):
        file = make(*arguments, **options)
        descriptors.append(os.dup(file.fileno()))
        return file

    monkeypatch.setattr(tempfile, "TemporaryFile", make_and_keep)
    yield lambda: sum(os.fstat(each).st_size for each in descriptors)
    for each in descriptors:
        os.close(each)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "copies_by_score"),
    [
        ({}, [1] * 50),
        ({"where": "score == 7"}, np.arange(50) == 7),
        ({"upsample": {"score >= 45": 3, "score >= 40": 2}}, [1] * 40 + [2] * 5 + [3] * 5),
        ({"split_by": "score"}, [1] * 50),
    ],
    ids=["plain", "where", "upsample", "split_by"],
)
def test_a_kept_record_takes_at_most_12_bytes_of_scratch(scratch_bytes, options, copies_by_score):
    lengths = np.random.default_rng(0).lognormal(6.0, 1.1, RECORDS).clip(8, 32_768).astype(np.int64)
    source = write_files(lengths, 7) | options
    build_plan({"sources": {"a": source}, "seq_len": 32_768, **WHOLE_RECORDS}, "plan")

    copies = np.tile(copies_by_score, RECORDS // 50)
    assert 2 < scratch_bytes() / np.count_nonzero(copies) <= 12
    numbers, planned_lengths = planned_records(lengths, 7)
    assert np.array_equal(np.bincount(numbers, minlength=RECORDS), copies)
    assert np.array_equal(planned_lengths, lengths[numbers])


@pytest.mark.parametrize("files", [1, 3])
def test_entries_hold_long_records_at_positions_past_32_bits(files):
    """Such an entry is wider than a machine word. Those of the short records at the end are not."""
    lengths = np.append(np.random.default_rng(0).integers(1, 2**31, 150), np.arange(1, 200))
    source = write_files(lengths, files) | {"too_long": "truncate"}
    manifest = build_plan({"sources": {"a": source}, "seq_len": 256, **WHOLE_RECORDS}, "plan")

    numbers, planned_lengths = planned_records(lengths, files)
    assert sorted(numbers) == list(range(len(lengths)))
    assert np.array_equal(planned_lengths, lengths[numbers].clip(max=256))
    assert manifest.sources["a"].truncated == (lengths - 256).clip(0).sum()
