"""The extra `fast`: gigatoken must give the ids of tokenizers. This runs under tokenizers 0.x and 1.x."""

import json
import multiprocessing
import shutil
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from support import records_of, write_jsonl
from support.commands import call

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan
from planfeed.planner.tokenizer import fast, gigatoken_adapter

gigatoken = pytest.importorskip("gigatoken")

AGAIN = "files_tokenized_again_as_gigatoken_gave_other_ids"
BYTES = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]}
METASPACE = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": False}
WORDS = ["a", "all", "qzj", "1", "2024", "!", "a's", "é", "東京", "🙂", " ", "  ", "\n", "\t"]
# A special token, a byte that a vocabulary may lack, a numeral, and characters of Unicode 17 and 14.
TRAPS = ["a<eos>a", "a\x04a", "a ²!", "a\u088f!", "a\u0898\u0334", ""]


def added(content, **flags):
    usual = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content, **usual, **flags}


def write_tokenizer(tokens=(), *, alphabet=BYTES, merges=(), model=(), **changes):
    """A BPE in which a few characters merge with any other, so that most boundaries of words show."""
    singles = [each for each in alphabet if len(each) == 1]
    merges = [*merges, *([first, each] for first in "a1!Ġ\u2581" if first in alphabet for each in singles)]
    vocabulary = {word: n for n, word in enumerate(dict.fromkeys([*alphabet, *map("".join, merges)]))}
    tokens = [added("<eos>", special=True), *tokens]
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": n, **token} for n, token in enumerate(tokens, len(vocabulary))],
        "pre_tokenizer": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **dict(model)},
    }
    write_jsonl("tok/tokenizer.json", [spec | changes])


def documents(count=300):
    random = Random(0)
    return ["".join(random.choices(WORDS, k=random.randint(1, 1200))) for _ in range(count)]


def write_texts(texts, name="a.jsonl"):
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"text": texts}), name)
        return name
    return write_jsonl(name, [{"text": text} for text in texts])


def expected(texts):
    loaded = tokenizers.Tokenizer.from_file("tok/tokenizer.json")
    if hasattr(loaded, "compile"):
        encodings = loaded.compile().encode_batch(texts, encode_special_tokens=True)
    else:
        loaded.encode_special_tokens = True
        encodings = loaded.encode_batch(texts)
    return [each.ids for each in encodings if each.ids]


def ids_of(file, **options):
    return records_of({"files": file, "eos": False, **options}, tokenizer="tok")


def config(**source):
    sources = {"s": {"files": "*.jsonl", **source}}
    return {"seq_len": 64, "global_batch_size": 1, "tokenizer": "tok", "store": "store", "sources": sources}


def stored():
    """The files of all shards, by path. The store is then emptied."""
    folders = [path.parent for path in Path("store").rglob("shard.json")]
    files = {path: path.read_bytes() for folder in folders for path in folder.iterdir()}
    shutil.rmtree("store")
    assert files
    return files


def plan_without_the_extra(monkeypatch, **source):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gigatoken", None)
        return build_plan(config(**source), None)


@pytest.fixture
def bytes_done(monkeypatch):
    """The size of each batch whose ids came by way of gigatoken."""
    sizes = []
    encode = fast.FileEncoder.encode

    def counting(self, texts, spelled):
        if found := encode(self, texts, spelled):
            sizes.append(sum(len(str(text).encode()) for text in texts))
        return found

    monkeypatch.setattr(fast.FileEncoder, "encode", counting)
    return sizes


KINDS = {
    "byte-level": {},
    "composing": {"normalizer": {"type": "NFC"}},
    "like SmolLM2": {"pre_tokenizer": DIGITS, "alphabet": [each for each in BYTES if each != "\u0104"]},
    "added tokens": {"tokens": [added("  "), added("ll", lstrip=True)]},
    "a repeated merge": {"merges": [["q", "z"], ["z", "j"], ["q", "z"]]},
    "like SentencePiece": {
        "pre_tokenizer": METASPACE,
        "alphabet": [*(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581al1!é"],
        "model": {"byte_fallback": True},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"), [*((kind, "a.jsonl") for kind in KINDS), ("byte-level", "a.parquet")]
)
def test_ids_are_those_of_tokenizers(kind, name, bytes_done):
    write_tokenizer(**KINDS[kind])
    texts = [*TRAPS, *documents(), *TRAPS]
    assert ids_of(write_texts(texts, name)) == expected(texts)
    assert sum(bytes_done) == len("".join(texts).encode())


@pytest.mark.slow
def test_large_batches_are_cut_and_the_caches_are_renewed(monkeypatch, bytes_done):
    monkeypatch.setattr(gigatoken_adapter, "_BYTES_A_CALL", 700)
    monkeypatch.setattr(gigatoken_adapter, "_BYTES_A_LOAD", 1000)
    write_tokenizer()
    texts = ["", *documents(), "", ""]
    assert ids_of(write_texts(texts)) == expected(texts)
    assert bytes_done


@pytest.mark.slow
@pytest.mark.parametrize("bad", ['{"text": 5}', '{"text": "\\ud800"}', "{"])
def test_shards_and_bad_records_are_the_same_without_the_extra(bad, monkeypatch, bytes_done):
    write_tokenizer()
    write_texts([*documents(), *TRAPS])
    with open("a.jsonl", "a") as file:
        print(bad, file=file)
    with pytest.raises(PlanfeedError, match=r"line 307 \(record 306\)"):
        build_plan(config(), None)
    made = build_plan(config(on_error="skip"), None)
    assert bool(bytes_done) == ("ud800" not in bad)
    files = stored()
    plain = plan_without_the_extra(monkeypatch, on_error="skip")
    assert (made.fingerprint, files) == (plain.fingerprint, stored())
    assert made.sources["s"].notes == {"bad_records": 1, "documents_that_spell_a_special_token": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokenizer", "reason"),
    [
        ({"tokens": [added("ll", single_word=True)]}, "it gives other ids for"),
        ({"tokens": [added("qz", normalized=True), added("zj")]}, "it gives other ids for 'qzj'"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
    ],
)
def test_a_tokenizer_that_fails_its_trial_is_left_to_tokenizers(tokenizer, reason, monkeypatch, bytes_done):
    monkeypatch.setattr(fast, "_LONG_INGEST", 0)
    write_tokenizer(**tokenizer)
    with pytest.warns(UserWarning, match=f"gigatoken cannot stand in.*{reason}"):
        assert ids_of(write_texts(documents())) == expected(documents())
    assert not bytes_done


def skip_the_trial():
    fast.hard_texts = lambda _: ["a"]


@pytest.fixture
def differing(monkeypatch):
    """gigatoken ignores `single_word`. With no hard texts to show that, a file's sample must."""
    monkeypatch.setattr(fast, "hard_texts", lambda _: ["a"])
    write_tokenizer([added("ll", single_word=True)])
    write_texts(documents())


@pytest.mark.slow
@pytest.mark.parametrize("on_workers", [False, True])
def test_a_file_whose_sample_differs_is_done_again(differing, on_workers, monkeypatch):
    Path("a.jsonl").write_text(Path("a.jsonl").read_text().replace("{", '{"n": 1, '))
    source = {"where": "n > 0"}  # The column is stored by the same pass.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), skip_the_trial) as pool:
        made = build_plan(config(**source), None, executor=pool if on_workers else None)
    assert made.sources["s"].notes == {AGAIN: 1}
    assert build_plan(config(**source), None).sources["s"].notes == {}
    files = stored()
    assert made.fingerprint == plan_without_the_extra(monkeypatch, **source).fingerprint
    assert files == stored()


@pytest.mark.slow
def test_a_dask_cluster_makes_the_shards_of_the_reference(request, monkeypatch):
    pytest.importorskip("distributed")
    write_tokenizer()
    for name in "a.jsonl", "b.jsonl":
        write_texts([name, *documents(), *TRAPS], name)
    Path("run.json").write_text(json.dumps(config()))
    assert call("ingest", "run.json", "--scheduler", request.getfixturevalue("scheduler")).code == 0
    files = stored()
    plan_without_the_extra(monkeypatch)
    assert files == stored()


@pytest.mark.slow
def test_a_difference_late_in_a_file_discards_what_was_written(differing, monkeypatch, bytes_done):
    monkeypatch.setattr(fast, "_SAMPLE_SHARE", 0.01)
    texts = [text.replace("all", "a") for text in documents(1000)] + documents(1000)
    assert ids_of(write_texts(texts)) == expected(texts)
    assert bytes_done


@pytest.mark.slow
def test_ingest_prints_the_note(differing):
    Path("run.yaml").write_text(json.dumps(config()))
    assert "1 files tokenized again as gigatoken gave other ids. They have" in call("ingest", "run.yaml").out


def test_only_a_long_ingest_names_the_extra(monkeypatch):
    write_tokenizer()
    write_texts(documents())
    with warnings.catch_warnings(action="error", category=UserWarning):
        plan_without_the_extra(monkeypatch)
    shutil.rmtree("store")
    monkeypatch.setattr(fast, "_LONG_INGEST", 0)
    with pytest.warns(UserWarning, match=r"pip install \"planfeed\[fast\]\"") as caught:
        plan_without_the_extra(monkeypatch)
    assert len(caught) == 1
