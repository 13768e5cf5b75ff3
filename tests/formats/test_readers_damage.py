"""A cut or damaged file gives the right data or a PlanfeedError: no crash, and no silent loss."""

import bz2
import lzma
import random
import struct
from contextlib import suppress
from pathlib import Path

import pytest
from support import data_files as write
from support import numbered, records_of
from support.data_files import RECORD_FORMATS, TOKEN_FORMATS

from planfeed.formats import PlanfeedError

DOCUMENTS = [[*record, 0] for record in numbered([3, 1, 9, 4, 2, 7], first=11)]
TRIALS = 12

# What docs/data-files.md says that each format cannot show.
HIDES_A_CUT_BETWEEN_RECORDS = {
    "jsonl",
    "lines in json",
    "objects in json",
    "csv",
    "tsv",
    "zstf",
    "zstf, no sizes",
}
HIDES_ANY_CUT = {"olmo", "nanogpt"}
HIDES_NO_CHANGE = {"jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "mds", "mds.zstd"}
ENDED_BY_TOKENS = {"npy", "olmo", "nanogpt", "llm.c", "wide llm.c"}


def outcomes(name, damage):
    """The records that come of each damaged copy which is not refused."""
    records = [{"id": 7, "tokens": document} for document in DOCUMENTS]
    source = TOKEN_FORMATS[name](DOCUMENTS) if name in TOKEN_FORMATS else RECORD_FORMATS[name](records)
    files = sorted(path for path in Path().rglob("*") if path.is_file() and "cache" not in path.name)
    rng = random.Random(name)
    for trial in range(TRIALS):
        path = files[trial % len(files)]
        whole = path.read_bytes()
        path.write_bytes(damage(whole, rng))
        with suppress(PlanfeedError):
            yield records_of(source, store=f"store{trial}", seq_len=32, global_batch_size=1)
        path.write_bytes(whole)
    assert records_of(source) == DOCUMENTS


def cut(data, rng):
    return data[: rng.choice([rng.randrange(len(data)), max(0, len(data) - rng.randint(1, 9))])]


def change(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ rng.choice([1, 16, 128, 255])]) + data[at + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS | TOKEN_FORMATS)
def test_a_cut_file_is_never_read_as_a_shorter_one(name):
    for records in outcomes(name, cut):
        if name in HIDES_ANY_CUT:
            assert write.joined(DOCUMENTS).tobytes().startswith(write.joined(records).tobytes())
        else:
            assert records == DOCUMENTS[: len(records) if name in HIDES_A_CUT_BETWEEN_RECORDS else None]


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS | TOKEN_FORMATS)
def test_a_changed_byte_loses_no_record_in_silence(name):
    for records in outcomes(name, change):
        if name in HIDES_NO_CHANGE:
            assert records == DOCUMENTS
        elif name in ENDED_BY_TOKENS:
            assert sum(map(len, records)) == sum(map(len, DOCUMENTS))
        else:
            assert len(records) == len(DOCUMENTS)


@pytest.mark.parametrize("name", ["jsonl.gz", "jsonl.zst", "jsonl.xz", "zstf", "arrow stream", "parquet"])
def test_skipping_bad_records_does_not_skip_a_cut(name):
    path = Path(RECORD_FORMATS[name]([{"tokens": document} for document in DOCUMENTS]))
    path.write_bytes(path.read_bytes()[:-8])  # For a stream of Arrow, this is just the mark of its end.
    with pytest.raises(PlanfeedError, match=f"{path} is damaged or cut short"):
        records_of(str(path), on_error="skip")


def test_a_damaged_later_member_is_not_taken_for_the_end():
    member = bz2.compress(b'{"tokens": [1]}\n')
    Path("a.jsonl.bz2").write_bytes(member + b"X" + member[1:])
    with pytest.raises(PlanfeedError, match="a.jsonl.bz2 is damaged"):
        records_of("a.jsonl.bz2")


@pytest.mark.slow
def test_zeros_after_an_xz_member_are_padding_only_in_fours():
    member = lzma.compress(b'{"tokens": [1, 2]}\n')
    Path("a.jsonl.xz").write_bytes(member + bytes(1 << 24) + member + bytes(4))
    assert records_of("a.jsonl.xz") == [[1, 2]] * 2
    for rest in bytes(3), bytes(5) + member, bytes(4) + b"X" + member[1:], bytes(4) + member[:-1]:
        Path("a.jsonl.xz").write_bytes(member + rest)
        with pytest.raises(PlanfeedError, match="a.jsonl.xz is damaged"):
            records_of("a.jsonl.xz")


def test_no_changed_byte_of_a_parquet_footer_ends_the_process():
    """pyarrow aborts when it is asked about a column whose statistics do not fit the schema."""
    whole = Path(write.parquet("a.parquet", [{"tokens": [1, 2]}], store_schema=False)).read_bytes()
    for at in range(len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"), len(whole) - 8):
        if whole[at - 1] == 0x25:  # Among these small numbers is whether each level may be null.
            Path(f"{at}.parquet").write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
    refused = []
    for path in Path().glob("[0-9]*.parquet"):
        try:
            assert len(records_of(str(path))) == 1
        except PlanfeedError as error:
            refused.append(str(error))
    assert any("damaged" in message for message in refused)


@pytest.mark.parametrize("listed", [0, 2])
def test_an_arrow_footer_that_leaves_out_batches_is_refused(listed):
    whole = Path(write.fms_arrow("a.arrow", [[9], [9], [9]])).read_bytes()
    first_block = struct.pack("<Iq", 3, whole.index(b"\xff" * 4, 12))
    assert whole.count(first_block) == 1
    Path("a.arrow").write_bytes(whole.replace(first_block, bytes([listed]) + first_block[1:]))
    with pytest.raises(PlanfeedError, match="a.arrow is damaged .*a batch that its footer does not list"):
        records_of("a.arrow")
