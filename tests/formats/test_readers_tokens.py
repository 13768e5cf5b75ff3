"""Files of bare tokens, which are indexed in place."""

import os
from pathlib import Path

import numpy as np
import pytest
from support import X, plan, records_of, write_megatron
from support import data_files as write
from support.data_files import TOKEN_FORMATS, notes_of, with_keys

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

DOCUMENTS = [[5, 6, 0], [0], [7, 8, 9, 0]]
TOKENS = np.arange(1, 11, dtype="<u2")


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(TOKEN_FORMATS.keys() - {"fms-fsdp"}))
def test_a_token_file_is_not_copied(name):
    assert records_of(TOKEN_FORMATS[name](DOCUMENTS)) == DOCUMENTS
    assert not list(Path(".planfeed").rglob("payload.bin"))


@pytest.mark.parametrize("name", ["megatron", "datatrove", "dolma"])
def test_a_folder_gives_a_file_of_several_parts_once(name, monkeypatch):
    os.mkdir("data")
    with monkeypatch.context() as patch:
        patch.chdir("data")
        source = TOKEN_FORMATS[name](DOCUMENTS)
    for files in "data", "data/*":
        assert records_of(with_keys(source, files=files)) == DOCUMENTS


def test_a_megatron_document_may_hold_several_sequences_or_none():
    write_megatron("a", [[[1, 2], [3]], [], [[4]]], "<i4")
    assert records_of("a") == records_of("a.bin") == [[1, 2, 3], [4]]


def test_without_a_separator_records_have_one_length_whatever_the_rows():
    write.npy("long.npy", list(range(9000)))
    assert list(map(len, records_of("long.npy", seq_len=8192))) == [8192, 808]
    assert list(map(len, records_of("long.npy", seq_len=5000))) == [5000, 3192, 808]
    with pytest.raises(PlanfeedError, match="could not fill a row of 8,200. Set `record_length`"):
        records_of("long.npy", seq_len=8200)
    write.npy("a.npy", TOKENS)
    assert records_of("a.npy", record_length=7) == [[1, 2, 3, 4, 5, 6, 7], [8, 9, 10]]


def test_each_row_of_a_two_dimensional_array_is_a_record():
    assert records_of(write.npy("a.npy", TOKENS.reshape(2, 5))) == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]]


def test_tokens_after_the_last_separator_are_a_record_and_a_separator_that_never_comes_is_noted():
    write.npy("a.npy", TOKENS)
    assert records_of("a.npy", separator=8) == [[1, 2, 3, 4, 5, 6, 7, 8], [9, 10]]
    assert notes_of() == {}
    assert records_of("a.npy", separator=50_256) == [TOKENS.tolist()]
    assert notes_of() == {"files_that_never_hold_the_separator": 1}


@pytest.mark.parametrize(
    ("make", "keys", "message"),
    [
        (
            lambda: write.save("a.bin", TOKENS.tobytes()),
            {},
            "does not say how wide its tokens are. Set `dtype`",
        ),
        (lambda: write.save("a.npy", TOKENS.tobytes()), {}, "Set `dtype`"),
        (lambda: write.save("a.bin", bytes(6)), {"dtype": "uint32"}, "no whole number of uint32"),
        (lambda: write.save("a.bin", b"\xff" * 8), {"dtype": "uint32"}, "4294967295 is not a token id"),
        (lambda: write.save("a.bin.gz", bytes(8)), {"dtype": "uint16"}, "Decompress it"),
        (lambda: write.npy("a.npy", TOKENS), {"dtype": "uint32"}, "says that it holds uint16"),
        (lambda: write.npy("a.npy", TOKENS), {"separator": 70_000}, "`separator` cannot be 70000"),
        (lambda: write.npy("a.npy", np.array([1, -100])), {}, "token 1: -100 is not a token id"),
        (lambda: write.npy("a.npy", np.ones(4)), {}, "holds float64"),
        (lambda: write.npy("a.npy", TOKENS.astype(">u2")), {}, "little-endian"),
        (lambda: write.npy("a.npy", TOKENS.reshape(2, 5).T), {}, "in Fortran order"),
        (lambda: write.npy("a.npy", np.array([[1], [2, 3]], object)), {}, "Nothing is ever unpickled"),
        (lambda: write.npy("a.npy", TOKENS), {"text": "text"}, "no column 'text'"),
    ],
)
def test_what_a_token_file_does_not_say_is_never_guessed(make, keys, message):
    name = make()
    with pytest.raises(PlanfeedError, match=f"{name}.*{message}"):
        records_of({"files": name, **keys})


def test_datatrove_s_loss_file_marks_the_targets():
    write.datatrove("a.ds", [[5, 6, 7, 8]])
    write.save("a.ds.loss", bytes([0, 0, 1, 1]))
    for keys, labels in [({}, [X, X, 7, 8]), ({"tokens": "tokens"}, [X, 6, 7, 8])]:
        plan(sources={"a": {"files": "a.ds", **keys}}, seq_len=4, global_batch_size=1)
        assert Loader("plan").batch(0)["labels"].tolist() == [labels]


def test_identity_index_reads_no_token_and_says_so():
    def fingerprint(documents, **keys):
        write_megatron("a", [[document] for document in documents], "<i4")
        return plan(sources={"data": "a.idx"}, seq_len=3, global_batch_size=1, **keys)["fingerprint"]

    assert fingerprint([[1, 2], [3]]) != fingerprint([[1, 2], [4]])
    assert notes_of("plan") == {}
    by_index = fingerprint([[1, 2], [3]], identity="index")
    assert notes_of("plan") == {"files_identified_by_index_only": 1}
    assert (
        fingerprint([[1, 2], [-1]], identity="index")
        == by_index
        != fingerprint([[1], [2, 3]], identity="index")
    )


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"record_length": 3}, {"separator": 0}, {"record_length": 3, "eos": 1}])
def test_files_of_one_size_keep_their_own_tokens_under_identity_index(keys):
    write.npy("a.npy", np.array([5, 0, 6]))
    write.npy("b.npy", np.array([7, 8, 0]))
    assert records_of("*.npy", identity="index", **keys) == records_of("*.npy", **keys)


def test_a_corpus_too_large_to_read_is_planned_by_its_size():
    with open("a.bin", "wb") as file:
        file.seek(2**40 - 4)
        file.write(np.array([7, 8], "<u2").tobytes())
    source = {"files": "a.bin", "dtype": "uint16", "record_length": 2**24, "identity": "index"}
    stages = [{"steps": 1}]
    made = plan(sources={"data": source}, seq_len=2**24, global_batch_size=1, stages=stages, pack_window=8)
    assert made["sources"]["data"]["records"] == 2**15
