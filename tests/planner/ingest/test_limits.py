"""Past a limit, ingest refuses with the file and the setting, before it has taken the memory."""

import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import zstandard
from support import data_files as write
from support import records_of
from support.data_files import RECORD_FORMATS

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

MIB = 1 << 20


def bounds(source, workers=2, **limits):
    """Plan, and return the bounds that ingest reported."""
    reported = []
    config = {"sources": {"a": source}, "tokenizer": "bytes", "seq_len": 4096, "global_batch_size": 1}
    config |= {"limits": limits, "pack_window": 16, "stages": {"steps": 1}}
    build_plan(config, None, workers=workers, progress=lambda *event: reported.append(event))
    return [size for phase, size, _ in reported if phase == "memory"][:-1]  # The last is that of packing.


def one_text_many_times(length, rows):
    return pa.table({"text": pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["a" * length])})


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_a_record_past_the_limit_is_refused_and_not_skipped(name):
    source = RECORD_FORMATS[name]([{"text": "a" * length} for length in (900, 900, 900, 3000, 900)])
    with pytest.raises(
        PlanfeedError, match=f"{source}.* is larger than limits.max_record_bytes, 2,000 bytes"
    ):
        bounds({"files": source, "on_error": "skip"}, max_record_bytes=2000)
    assert bounds(source, max_record_bytes=3100)


@pytest.mark.parametrize(
    ("records", "what"), [("file", "the file"), ("paragraph", "the paragraph at line 3")]
)
def test_a_text_record_of_many_short_lines_is_held_to_the_limit(records, what):
    source = {"files": write.save("a.txt", "a\n\n" + "line\n" * 500), "records": records}
    with pytest.raises(PlanfeedError, match=f"a.txt: {what}.*max_record_bytes"):
        bounds(source, max_record_bytes=2000)


@pytest.mark.parametrize("name", ["parquet", "arrow file", "arrow stream", "feather"])
def test_a_row_group_past_the_limit_is_refused(name):
    source = RECORD_FORMATS[name]([{"text": letter * 900} for letter in "abcd"])
    with pytest.raises(PlanfeedError, match=f"{source}: .* 0 is larger than limits.max_row_group_bytes"):
        bounds(source, max_row_group_bytes=2000)


def zstd_bomb(head, **options):
    compressor = zstandard.ZstdCompressor().compressobj(**options)
    return b"".join([*map(compressor.compress, [head, *[b"a" * MIB] * 256]), compressor.flush()])


def framed(frame):
    return struct.pack(">Q", len(frame)) + frame


BOMBS = {
    "a.jsonl.zst": lambda: zstd_bomb(b'{"text": "'),
    "a.json.zst": lambda: zstd_bomb(b'[{"text": "'),
    "a.csv.zst": lambda: zstd_bomb(b"text\n"),
    "a.txt.zst": lambda: zstd_bomb(b""),
    "a.mds.zst": lambda: zstd_bomb(
        struct.pack("<3I", 1, 92, 256 * MIB)
        + b'{"column_names":["text"],"column_encodings":["str"],"column_sizes":[null]}'.ljust(80)
    ),
    "a.zstf": lambda: framed(zstd_bomb(b"")),
    "sized.zstf": lambda: framed(zstd_bomb(b"", size=256 * MIB)),
    "a.jsonl.gz": lambda: write.COMPRESSORS[".gz"](b"a" * MIB) * 256,
    "a.jsonl.bz2": lambda: write.COMPRESSORS[".bz2"](b"a" * MIB) * 256,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_expands_hugely_is_refused_before_it_has(name):
    bounds(write.json_array("warm.json", [{"text": "a"}]))  # Compiling takes memory too.
    Path(name).write_bytes(BOMBS[name]())
    tracemalloc.start()
    try:
        with pytest.raises(PlanfeedError, match=f"{name}: .*limits.max_record_bytes"):
            bounds(name, max_record_bytes=4 * MIB)
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()


def test_a_dictionary_counts_as_what_it_expands_to():
    write.parquet(
        "a.parquet", one_text_many_times(MIB // 2, 1_000_000), store_schema=False, write_statistics=False
    )
    assert Path("a.parquet").stat().st_size < MIB
    with pytest.raises(
        PlanfeedError, match="a.parquet: row group 0 is larger than limits.max_row_group_bytes"
    ):
        bounds("a.parquet")


@pytest.mark.slow
@pytest.mark.parametrize("make", [write.parquet, lambda name, table, **_: write.arrow(name, table, rows=999)])
def test_repeated_texts_are_read_in_pieces_that_fit(make):
    source = {"files": make("a", one_text_many_times(50_000, 200), store_schema=False)}
    source["format"] = "parquet" if make is write.parquet else "arrow"
    assert max(bounds(source, memory_bytes=64 * MIB)) < 40 * MIB


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.zstf"])
def test_deep_nesting_is_a_bad_record_and_no_crash(name):
    deep = "[" * 100_000 + "]" * 100_000
    content = {
        "a.jsonl": f'{{"tokens": [1]}}\n{{"tokens": {deep}}}',
        "a.json": f'[{{"tokens": [1]}}, {{"tokens": {deep}}}]',
        "a.csv": f"tokens\n[1]\n{deep}",
        "a.zstf": b"".join(
            framed(zstandard.compress(b"\x81\xa6tokens" + b"\x91" * n + b"\1")) for n in (1, 10**5)
        ),
    }
    with pytest.raises(PlanfeedError, match=f"{name}, .*record 1.*nested too deeply"):
        records_of(write.save(name, content[name]))
    assert records_of(name, on_error="skip") == [[1]]


def test_too_little_memory_is_refused_before_any_file_is_read():
    with pytest.raises(
        PlanfeedError, match="Ingest with 2 workers may need .*limits.memory_bytes is 1,000,000"
    ):
        bounds(write.save("a.jsonl", "not even JSON"), memory_bytes=10**6)


def test_a_large_record_raises_the_bound_or_is_refused():
    write.jsonl("a.jsonl", [{"text": "a" * 2 * MIB}])
    with pytest.raises(PlanfeedError, match="a.jsonl: with a record of some 2,097,.*limits.memory_bytes"):
        bounds("a.jsonl", memory_bytes=64 * MIB)
    reported = bounds("a.jsonl", memory_bytes=128 * MIB)
    assert reported[0] + 2 * MIB < max(reported) <= 128 * MIB


@pytest.mark.slow
def test_large_records_of_several_files_take_turns():
    for number in range(8):
        write.jsonl(f"{number}.jsonl", [{"text": str(number) * 2 * MIB}] * 2)
    assert max(bounds("*.jsonl", workers=4, memory_bytes=150 * MIB)) <= 150 * MIB
