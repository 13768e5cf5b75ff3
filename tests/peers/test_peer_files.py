"""Files that the real megatron-core, mosaicml-streaming and datasets write."""

import importlib
import importlib.util
import sys
import types
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from support import numbered, plan, records_of
from support.data_files import texts_of

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

DOCUMENTS = numbered([3, 1, 300, 4, 2, 7, 5] * 5)
TEXTS = [f'record {number}, "é日本"\nand a line' for number in range(len(DOCUMENTS))]


def read_texts(source):
    return texts_of(records_of(source, tokenizer="bytes"))


def first_batch(source, fields):
    plan(sources={"a": source}, fields=fields, global_batch_size=2, shuffle=False)
    return {field["name"]: Loader("plan").batch(0)[field["name"]].tolist() for field in fields}


@pytest.fixture(scope="module")
def mds_writer():
    """The real writer, without the `__init__` files above it: they import torchvision and cloud clients."""
    root = Path(importlib.util.find_spec("streaming").origin).parent
    with pytest.MonkeyPatch.context() as patch:
        for name, folder in ("streaming", root), ("streaming.base", root / "base"):
            package = types.ModuleType(name)
            package.__path__ = [str(folder)]
            patch.setitem(sys.modules, name, package)
        yield importlib.import_module("streaming.base.format.mds").MDSWriter


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("multimodal", [False, True])
def test_megatron_s_documents_of_several_sequences(dtype, multimodal):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder("a.bin", dtype=dtype, multimodal=multimodal)
    for document in DOCUMENTS:
        for sequence in filter(None, [document[:2], document[2:]]):
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize("a.idx")
    assert records_of("a") == DOCUMENTS


@pytest.mark.parametrize("compression", [None, "zstd", "zstd:12", "gz", "bz2"])
def test_mds_shards_in_each_compression(mds_writer, compression):
    columns = {
        "tokens": "ndarray:int32",
        "any": "ndarray",
        "raw": "bytes",
        "text": "str",
        "meta": "json",
        "p": "pkl",
    }
    options = {"compression": compression, "hashes": ["sha1", "xxh3_64"], "size_limit": 8192}
    with mds_writer(out="a", columns=columns, **options) as writer:
        for document, text in zip(DOCUMENTS, TEXTS, strict=True):
            arrays = {
                "tokens": np.int32(document),
                "any": np.uint16(document),
                "raw": np.int64(document).tobytes(),
            }
            writer.write(arrays | {"text": text, "meta": {"title": text}, "p": {1}})
    assert len(list(Path("a").glob("shard.*"))) > 2
    for column in "tokens", "any", "raw":
        assert records_of({"files": "a", "tokens": column, "dtype": "int64"}) == DOCUMENTS
    for column in "text", "meta.title":
        assert read_texts({"files": "a", "text": column}) == TEXTS
    with pytest.raises(PlanfeedError, match="Unpickling"):
        records_of({"files": "a", "tokens": "p"})


def test_mds_in_a_compression_that_cannot_be_read_says_so(mds_writer):
    with mds_writer(out="a", columns={"text": "str"}, compression="snappy") as writer:
        writer.write({"text": "a"})
    with pytest.raises(PlanfeedError, match="cannot decompress shard.00000.mds.snappy"):
        read_texts("a")


def test_mds_numbers_in_each_encoding(mds_writer):
    scalars = {
        "int": -5,
        "uint8": 200,
        "float16": 0.5,
        "float64": 0.1,
        "str_int": 7,
        "str_decimal": Decimal("1.25"),
    }
    arrays = {"ndarray:float32:2,3": np.arange(6, dtype="f4").reshape(2, 3), "ndarray": np.ones((2, 3), "i1")}
    values = dict(enumerate((scalars | arrays).items()))
    with mds_writer(out="a", columns={f"c{n}": encoding for n, (encoding, _) in values.items()}) as writer:
        for _ in range(2):
            writer.write({f"c{n}": value for n, (_, value) in values.items()})
    fields = [
        {"name": f"c{n}", "dtype": "f64", "shape": list(np.shape(v)) or None} for n, (_, v) in values.items()
    ]
    assert first_batch("a", fields) == {f"c{n}": [np.float64(v).tolist()] * 2 for n, (_, v) in values.items()}


@pytest.fixture
def dataset():
    return datasets.Dataset.from_dict({"input_ids": DOCUMENTS, "meta": [{"text": text} for text in TEXTS]})


def test_save_to_disk_in_several_shards_after_a_shuffle_and_with_a_cache_beside_it(dataset):
    shuffled = dataset.shuffle(seed=1)
    shuffled.save_to_disk("a", num_shards=3)
    datasets.load_from_disk("a").map(lambda row: {"input_ids": [1]})
    assert list(Path("a").glob("cache-*"))
    assert records_of("a") == list(shuffled["input_ids"]) != DOCUMENTS
    assert read_texts({"files": "a", "text": "meta.text"}) == [row["text"] for row in shuffled["meta"]]


def test_a_saved_dict_of_splits(dataset):
    datasets.DatasetDict(train=dataset.select(range(9)), held=dataset.select(range(9, 12))).save_to_disk("a")
    assert records_of({"dataset": "a"}) == DOCUMENTS[:9]
    assert records_of({"dataset": "a", "split": "held"}) == DOCUMENTS[9:12]


def test_what_datasets_exports(dataset):
    flat = dataset.flatten()
    flat.to_parquet("a.parquet")
    flat.to_json("a.jsonl")
    flat.to_json("a.json", lines=False, indent=2)
    flat.select_columns("meta.text").to_csv("a.csv")
    for name in "a.parquet", "a.jsonl", "a.json", "a.csv":
        assert read_texts({"files": name, "text": "meta.text"}) == TEXTS
        assert name == "a.csv" or records_of(name) == DOCUMENTS


def test_an_array_feature_is_a_field():
    grids = [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
    features = datasets.Features(grid=datasets.Array2D((2, 2), "int32"))
    saved = datasets.Dataset.from_dict({"grid": grids}, features)
    saved.save_to_disk("a")
    saved.to_parquet("a.parquet")
    for source in "a", "a.parquet":
        assert first_batch(source, [{"name": "grid", "dtype": "i32", "shape": [2, 2]}]) == {"grid": grids}


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "train_2.jsonl", "dev.jsonl", "my-test-set.jsonl", "constraints.jsonl"],
        ["train/a.jsonl", "train/test.jsonl", "val/b.jsonl", "x/testing/c.jsonl"],
        [
            "data/train_sft-00000-of-00002.jsonl",
            "data/train_sft-00001-of-00002.jsonl",
            "data/b-00000-of-00001.jsonl",
        ],
        ["a.jsonl", "b/c.jsonl"],
    ],
)
def test_a_folder_has_the_splits_that_datasets_finds_in_it(names, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # Else it reports each load.
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(f'{{"text": "{name}"}}\n')
    for split, theirs in datasets.load_dataset("set", cache_dir="cache").items():
        assert read_texts({"dataset": "set", "split": split}) == list(theirs["text"])
