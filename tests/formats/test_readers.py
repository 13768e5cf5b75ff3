"""Every format gives the same records, and says where a bad one is."""

import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import X, numbered, plan, records_of
from support import data_files as write
from support.data_files import NESTED, RECORD_FORMATS, TOKEN_FORMATS, notes_of, texts_of, with_keys

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

TEXTS = [
    "plain",
    'a "quote", a comma\tand a tab',
    "two\nlines\r\nor three",
    "é日本 🙂",
    "123",
    "[1]",
    "\\",
    "}]",
]
DOCUMENTS = [[*record, 0] for record in numbered([3, 1, 9, 4, 2, 7, 5, 1, 6])]
SHAPE = {"seq_len": 16, "global_batch_size": 2, "drop_last": False}


def read_texts(source, **config):
    return texts_of(records_of(source, tokenizer="bytes", **config))


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_text_comes_back_exactly_from_every_format(name):
    records = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
    assert read_texts(RECORD_FORMATS[name](records)) == TEXTS


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS | TOKEN_FORMATS)
def test_the_same_tokens_give_the_same_batches_from_every_format(name):
    def batches(source):
        plan(sources={"data": source}, shuffle=False, **SHAPE)
        return [{key: value.tolist() for key, value in batch.items()} for batch in Loader("plan")]

    records = [{"input_ids": document} for document in DOCUMENTS]
    source = TOKEN_FORMATS[name](DOCUMENTS) if name in TOKEN_FORMATS else RECORD_FORMATS[name](records)
    assert records_of(source) == DOCUMENTS
    assert batches(source) == batches(write.jsonl("plain.jsonl", records))


@pytest.mark.slow
def test_a_plan_s_fingerprint_does_not_depend_on_the_format_of_its_file():
    records = [{"text": text} for text in TEXTS]
    sources = [make(records) for name, make in RECORD_FORMATS.items() if not name.startswith(("mds", "save"))]
    fingerprints = {plan(sources={"a": each}, tokenizer="bytes", **SHAPE)["fingerprint"] for each in sources}
    assert len(fingerprints) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RECORD_FORMATS, *TOKEN_FORMATS])
def test_records_that_span_chunks_give_the_same_shard_as_in_one_piece(name):
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(1, 300, 150), 40_000, *rng.integers(1, 5, 1500)]
    documents = [[*rng.integers(1, 50_000, length).tolist(), 0] for length in lengths]
    if name in TOKEN_FORMATS:
        source = TOKEN_FORMATS[name](documents)
    elif name.startswith("mds"):
        source = write.mds(
            "a", [{"tokens": each} for each in documents], {"tokens": "ndarray:int32"}, "", 999
        )
    else:
        source = RECORD_FORMATS[name]([{"tokens": each, "note": 'a"\\],{'} for each in documents])
    config = {"sources": {"a": source}, "seq_len": 512, "global_batch_size": 2, "pack_window": 64}
    whole = build_plan(config, None)
    tight = {"store": "other", "limits": {"memory_bytes": 150_000_000}}  # Chunks shrink to 16 KiB.
    pieces = build_plan(config | tight, None, workers=8)
    assert pieces.fingerprint == whole.fingerprint
    assert whole.sources["a"].records == len(documents)


@pytest.mark.parametrize(
    ("kind", "mark", "reason"),
    [
        (pa.int64(), 2, "2 in 'loss_mask' is neither 0 nor 1"),
        (pa.uint64(), 2**63, "'loss_mask' holds 9223372036854775808, which is out of range"),
        (pa.float32(), float("inf"), "'loss_mask' holds inf, which is out of range"),
    ],
)
@pytest.mark.parametrize("rows_per_group", [1, 3])
def test_why_a_record_is_bad_does_not_depend_on_those_beside_it(kind, mark, reason, rows_per_group):
    """Where batches end depends on the limits, and the reason is part of the shard."""
    table = pa.table({"tokens": [[5], [6], [7]], "loss_mask": pa.array([[mark], None, [1]], pa.list_(kind))})
    with pytest.raises(PlanfeedError, match=f"record 0: {reason}"):
        records_of(write.parquet("a.parquet", table, row_group_size=rows_per_group))


@pytest.mark.slow
@pytest.mark.parametrize("name", NESTED)
def test_a_dotted_path_leads_into_a_record_and_a_literal_key_wins(name):
    records = [{"a": {"b": {"c": f"deep {n}"}, "d": "nested"}, "a.d": f"literal {n}"} for n in range(5)]
    source = NESTED[name](records)
    assert read_texts(with_keys(source, text="a.b.c")) == [f"deep {n}" for n in range(5)]
    assert read_texts(with_keys(source, text="a.d")) == [f"literal {n}" for n in range(5)]
    with pytest.raises(PlanfeedError, match="no column 'a.b.x'.*Did you mean 'a.b.c'"):
        read_texts(with_keys(source, text="a.b.x"))


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_a_misspelt_column_lists_the_real_ones(name):
    source = RECORD_FORMATS[name]([{"body": "a", "id": 1}] * 3)
    with pytest.raises(PlanfeedError, match="no column 'bdy' for `text`. Did you mean 'body'.*body, id"):
        read_texts(with_keys(source, text="bdy"))
    with pytest.raises(PlanfeedError, match="has no usual column.*Its columns are: body, id"):
        read_texts(source)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS)
@pytest.mark.parametrize("wrong", [None, [1, None], [1, -5]])
def test_a_bad_value_names_its_file_and_record_or_is_skipped_and_counted(name, wrong):
    source = RECORD_FORMATS[name]([{"tokens": each} for each in [[1], wrong, [3], [4, 5], [6]]])
    with pytest.raises(PlanfeedError, match=f"{source}.*record 1.*'tokens'.*on_error: skip"):
        records_of(source)
    assert records_of(source, on_error="skip") == [[1], [3], [4, 5], [6]]
    assert notes_of() == {"bad_records": 1}
    with pytest.raises(PlanfeedError, match="record 1"):  # though its shard is in the store now
        records_of(source)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_masks_and_labels_mark_the_targets_in_every_format(name):
    record = {"input_ids": [5, 6, 7, 8], "mask": [False, False, True, True], "labels": [X, 6, X, 8]}
    source = RECORD_FORMATS[name]([record] * 3)
    for keys, labels in [({"loss_mask": "mask"}, [X, X, 7, 8]), ({}, [X, 6, X, 8])]:
        plan(sources={"a": with_keys(source, **keys)}, seq_len=4, global_batch_size=3)
        assert Loader("plan").batch(0)["labels"].tolist() == [labels] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n', r"line 3 \(record 1\): it is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n["b"]\n', r"line 2 .*\['b'\], not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', r"line 2 .*no column 'text', only \['txt'\]"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n', "line 2 .*'text' is 5, not text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}\n', "line 2 .*not valid Unicode"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2 .*not UTF-8 .byte 0xe9"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b", "caf\xe9": 1}\n', "line 2 .*not UTF-8 .byte 0xe9"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"} {"text": "c"}\n', "line 2 .*it is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n"b"\n]', r"line 3 \(record 1\): it is 'b', not a JSON object"),
        ("a.csv", 'id,text\n1,a\n2,"b\nc",d\n', r"line 3 \(record 1\): it has 3 cells, and the header has 2"),
        ("a.csv", b"id,text\n1,a\n2,caf\xe9\n", "line 3 .*not UTF-8"),
        ("a.txt", b"a\n\ncaf\xe9\n", r"line 3 \(record 1\): it is not UTF-8"),
    ],
)
def test_a_bad_line_is_an_error_with_its_place_and_can_be_skipped(name, content, message):
    source = {"files": write.save(name, content)} | ({"records": "line"} if name == "a.txt" else {})
    with pytest.raises(PlanfeedError, match=f"{name}, {message}"):
        read_texts(source)
    assert read_texts(source, on_error="skip") == ["a"]
    (listed,) = Path(".planfeed").rglob("skipped.jsonl")
    assert [json.loads(line)["record"] for line in listed.read_text().splitlines()] == [1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"}\n{"text": "b"}]', "line 2: .*a comma is missing"),
        ('[{"text": "a"},\n]', "line 2: .*a record is missing after a comma"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*more follows the end of the array"),
        ('[{"text": "a"},\n{"text": b"}, {"text": "c}]', "the record at line 2: it is not valid JSON"),
        ('[{"text": "a"}', "its array does not end"),
    ],
)
def test_a_broken_array_is_refused_even_when_bad_records_are_skipped(content, message):
    with pytest.raises(PlanfeedError, match=f"a.json.*{message}"):
        read_texts(write.save("a.json", content), on_error="skip")


@pytest.mark.parametrize(
    "lines",
    [
        ['{"id": 1, "text": "a"}', '{"text": "b"}', '{"text": "c", "id": [{}]}'],
        ['{"text": "a"}', '{"text": "b", "new": 1}'],
        ['{"text": "a", "text": "b"}', '{"text": 1, "text": "c"}'],
        ['{"te\\u0078t": "a", "_0": "b", "": "c"}', '{"text": "d"}'],
        ['{"text": "a", "\\"\\n": "b"}'],
    ],
)
def test_keys_may_differ_from_line_to_line_and_are_read_as_python_reads_them(lines):
    assert read_texts(write.save("a.jsonl", "\n".join(lines))) == [json.loads(line)["text"] for line in lines]


def test_nan_in_another_column_does_not_spoil_a_record():
    assert read_texts(write.save("a.jsonl", '{"score": NaN, "text": "a"}\n')) == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (None, [" One\ntwo\n \n\nthree\n"]),
        ("paragraph", [" One\ntwo", "three"]),
        ("line", [" One", "two", "three"]),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_plain_text_is_read_by_file_paragraph_or_line(records, expected, line_end):
    name = write.save("a.txt", " One\ntwo\n \n\nthree\n".replace("\n", line_end))
    assert read_texts({"files": name, "records": records}) == expected


def test_quotes_in_a_tsv_can_be_plain_text():
    name = write.save("a.tsv", 'id\ttext\n1\t"Yes," she said\n')
    with pytest.raises(PlanfeedError, match="a.tsv, the row at line 2: .*`quotes: false`"):
        read_texts(name)
    assert read_texts({"files": name, "quotes": False}) == ['"Yes," she said']


def test_a_cell_may_be_longer_than_the_csv_module_allows_by_default():
    name = write.delimited("a.csv", [{"text": "a" * 200_000}])
    assert (
        plan(sources={"a": name}, tokenizer="bytes", seq_len=4096, global_batch_size=1)["tokens"] == 200_001
    )


def test_a_column_that_is_named_twice_is_refused():
    table = pa.table([["a"], ["b"]], names=["text", "text"])
    for name in write.save("a.csv", "text,text\na,b\n"), write.arrow("a.arrow", table):
        with pytest.raises(PlanfeedError, match=f"{name}.*'text'.*Rename"):
            read_texts(name)


@pytest.mark.parametrize(
    "kind",
    [pa.large_list(pa.uint16()), pa.list_(pa.int8(), 2), pa.list_(pa.uint64()), pa.list_view(pa.int32())],
)
def test_arrow_tokens_may_be_any_list_of_any_integer(kind):
    table = pa.table({"tokens": pa.array([[1, 2], [3, 4], [5, 6], [7, 8]], kind)})
    assert records_of(write.arrow("a.arrow", table)) == [[1, 2], [3, 4], [5, 6], [7, 8]]


@pytest.mark.parametrize("kind", [pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_arrow_text_may_be_any_kind_of_string(kind):
    table = pa.table({"text": pa.array(["a", "b", "a", "c"], kind)})
    assert read_texts(write.arrow("a.arrow", table, compression="zstd")) == ["a", "b", "a", "c"]


def test_json_and_maps_in_arrow_keep_their_nulls_and_only_a_struct_loses_its_own():
    cell = pa.array(['{"a": null, "b": [null]}', "null"], pa.json_())
    columns = {
        "bare": cell,
        "struct": pa.StructArray.from_arrays([cell, pa.array([1, None])], ["json", "number"]),
        "map": pa.MapArray.from_arrays([0, 2, 2], ["x", "y"], cell),
        "view": pa.ListViewArray.from_arrays([0, 1], [1, 1], cell),
    }
    write.save("show.py", "import json\ndef text(record): return {'text': json.dumps(record)}")
    source = {"files": write.arrow("a.arrow", pa.table(columns)), "preprocess": "show:text"}
    held = {"a": None, "b": [None]}
    assert list(map(json.loads, read_texts(source))) == [
        {"bare": held, "struct": {"json": held, "number": 1}, "map": {"x": held, "y": None}, "view": [held]},
        {"bare": None, "struct": {"json": None}, "map": {}, "view": [None]},
    ]


def test_parquet_s_own_json_type_is_read_without_arrow_s_schema_and_a_broken_value_is_a_bad_record():
    table = pa.table({"text": pa.array(['"a\\nb"', '"c', '"d"'], pa.json_())})
    name = write.parquet("a.parquet", table, store_schema=False)
    with pytest.raises(PlanfeedError, match="record 1: in 'text', it is not valid JSON"):
        read_texts(name)
    assert read_texts(name, on_error="skip") == ["a\nb", "d"]


def test_a_column_of_numbers_beside_others_is_not_taken_for_fms_documents():
    name = write.arrow("a.arrow", [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}])
    with pytest.raises(PlanfeedError, match="record 0: 'id' is 1, not a list"):
        records_of({"files": name, "tokens": "id"})


def test_a_pickled_mds_column_is_never_loaded():
    class Trap:
        def __reduce__(self):
            return Path("ran").touch, ()

    write.mds("a", [{"text": "a", "extra": pickle.dumps(Trap())}], {"text": "str", "extra": "pkl"})
    assert read_texts("a") == ["a"]
    with pytest.raises(PlanfeedError, match="shard.00000.mds.*'pkl'.*Unpickling can run any code"):
        records_of({"files": "a", "tokens": "extra"}, on_error="skip")
    assert not Path("ran").exists()


def test_mds_tokens_that_are_bare_bytes_need_a_dtype():
    write.mds("a", [{"tokens": np.array([7, 70_000], "<i8").tobytes()}], {"tokens": "bytes"})
    with pytest.raises(PlanfeedError, match="set `dtype`"):
        records_of("a")
    assert records_of({"files": "a", "dtype": "int64"}) == [[7, 70_000]]


@pytest.mark.slow
@pytest.mark.parametrize("files", ["a", "a/index.json", "a/*", "a/*.mds", "a/shard.00000.mds"])
@pytest.mark.parametrize("algorithm", ["sha256", "xxh3_64"])
def test_an_mds_shard_is_checked_against_its_hashes_however_it_is_named(files, algorithm):
    write.mds("a", [{"text": "right"}], hashes=[algorithm])
    assert read_texts(files) == ["right"]
    shard = Path("a/shard.00000.mds")
    shard.write_bytes(shard.read_bytes().replace(b"right", b"wrong"))
    with pytest.raises(PlanfeedError, match=f"shard.00000.mds is declared with {algorithm} hash"):
        read_texts(files)


@pytest.mark.parametrize(
    ("make", "file"), [(write.mds, "shard.00001.mds"), (write.saved_to_disk, "data-a.arrow")]
)
def test_a_file_that_an_index_lists_may_not_be_missing(make, file):
    make("a", [{"text": "a"}] * 6)
    Path("a", file).unlink()
    with pytest.raises(PlanfeedError, match=f"Cannot read .*{file}"):
        read_texts("a")


def test_a_saved_dataset_of_several_splits_is_not_read_as_one():
    for split in "train", "test":
        write.saved_to_disk(f"a/{split}", [{"text": split}] * 3)
    write.save("a/dataset_dict.json", '{"splits": ["train", "test"]}')
    with pytest.raises(PlanfeedError, match="holds the splits train, test"):
        read_texts("a")
    assert read_texts("a/test") == read_texts({"dataset": "a", "split": "test"}) == ["test"] * 3


@pytest.mark.parametrize("name", ["jsonl", "parquet", "megatron", "npy"])
def test_one_token_is_stripped_from_each_end_before_bos_and_eos_are_added(name):
    documents = [[9, 9, 5, 9, 0], [0], [9, 0], [4, 9, 4, 0]]
    records = [{"tokens": each} for each in documents]
    source = TOKEN_FORMATS[name](documents) if name in TOKEN_FORMATS else RECORD_FORMATS[name](records)
    keys = {"strip_tokens": [0, 9], "bos": 1, "eos": 2}
    assert records_of(with_keys(source, **keys)) == [[1, 9, 5, 9, 2], [1, 4, 9, 4, 2]]
    assert notes_of() == {"stripped_tokens": 6}


def test_a_mask_stays_in_step_with_stripped_tokens():
    write.jsonl("a.jsonl", [{"tokens": [9, 5, 6, 7, 9], "loss_mask": [1, 0, 0, 1, 0]}])
    plan(sources={"a": "a.jsonl"}, strip_tokens=9, eos=2, seq_len=4, global_batch_size=1)
    assert Loader("plan").batch(0)["labels"].tolist() == [[X, X, 7, 2]]


def test_min_tokens_counts_the_tokens_that_are_added():
    write.jsonl("a.jsonl", [{"tokens": [5]}, {"tokens": [5, 6]}])
    assert records_of({"files": "a.jsonl", "bos": 1, "eos": 2, "min_tokens": 4}) == [[1, 5, 6, 2]]


def test_an_option_that_no_file_heeds_is_refused():
    write.jsonl("a.jsonl", [{"tokens": [5, 0, 6]}])
    with pytest.raises(PlanfeedError, match="`separator` applies only to these formats: flat.*a.jsonl"):
        records_of("a.jsonl", separator=0)
    write.npy("b.npy", np.array([7, 0, 8]))
    assert records_of({"files": ["a.jsonl", "b.npy"]}, separator=0) == [[5, 0, 6], [7, 0], [8]]


VOCABULARY = ["<unk>", "</s>", "a", "<", "/s", ">"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in VOCABULARY]}, [2, 3, 4, 5, 1]),
        (
            {"type": "WordLevel", "unk_token": "<unk>", "vocab": {w: n for n, w in enumerate(VOCABULARY)}},
            [2, 0, 1],
        ),
    ],
)
def test_text_that_spells_a_special_token_stays_text_though_the_model_has_it_as_a_piece(model, expected):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    added = [{"id": number, "content": VOCABULARY[number], **flags} for number in (0, 1)]
    spec = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": model,
    }
    tokenizer = write.save("tokenizer.json", json.dumps(spec))
    assert records_of(write.jsonl("a.jsonl", [{"text": "a </s>"}]), tokenizer=tokenizer) == [expected]
