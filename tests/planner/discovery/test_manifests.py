"""Manifests, and what is declared of a file."""

import hashlib
import json
from pathlib import Path

import pytest
from support import data_files as write
from support import outside_data, plan, records_of
from support.data_files import notes_of

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError


def shard(number):
    data = Path(write.jsonl(f"set/shards/{number}.jsonl.gz", [{"tokens": [number]}] * 2)).read_bytes()
    etag = f'"{hashlib.md5(data).hexdigest()}"'
    return {"uri": f"shards/{number}.jsonl.gz", "records": 2, "size_bytes": len(data), "etag": etag}


def selection(*shards):
    return {"records": 2 * len(shards), "shards": list(shards)}


@pytest.fixture
def manifest():
    one, two, three, four = map(shard, [1, 2, 3, 4])
    stages = {"easy": selection(one, two), "hard": selection(three, two) | {"metadata": {"level": 2}}}
    splits = {"train": selection(three, one, two) | {"curriculum": stages}, "valid": selection(four)}
    return {"version": 1, "data_format": "jsonl.gz", "splits": splits}


def shards_read(manifest, **keys):
    source = {"manifest": write.save("set/data-manifest-v1.json", json.dumps(manifest)), **keys}
    return [record[0] for record in records_of(source)[::2]]


def test_a_split_comes_in_the_manifest_s_order(manifest):
    assert shards_read(manifest) == shards_read(manifest, split="train") == [3, 1, 2]
    assert shards_read(manifest, split="valid") == [4]


def test_stages_come_in_the_order_asked_for_and_give_a_shared_shard_once(manifest):
    assert shards_read(manifest, curriculum_stages=["hard", "easy"]) == [3, 2, 1]
    assert shards_read(manifest, curriculum_stages="easy") == [1, 2]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": "test"}, "no split 'test'.*train, valid"),
        ({"curriculum_stages": ["hrad"]}, "no stage 'hrad'. Did you mean 'hard'"),
        ({"format": "parquet"}, "it is parquet, and .* says jsonl"),
        ({"files": "a.jsonl"}, "`files` and `manifest` exclude each other"),
        ({"subset": "en"}, "goes with `dataset`, not `manifest`"),
    ],
)
def test_a_selection_that_the_manifest_lacks_is_refused(manifest, keys, message):
    with pytest.raises(PlanfeedError, match=message):
        shards_read(manifest, **keys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=2), "has version 2"),
        (lambda m: m.update(data_format="avro"), "data_format is unknown"),
        (
            lambda m: m["splits"]["train"]["shards"].pop(),
            "declared with 6 records, and lists 2 shards with 4",
        ),
        (lambda m: m["splits"]["train"]["shards"][0].pop("uri"), "is not a manifest.*`uri`"),
        (
            lambda m: m["splits"]["train"]["shards"][0].update(uri="gone.jsonl"),
            "no file matches .*set/gone.jsonl",
        ),
        (
            lambda m: m["splits"]["train"]["shards"][0].update(size_bytes=5),
            "3.jsonl.gz is declared with size_bytes 5",
        ),
        (
            lambda m: m["splits"]["train"]["shards"][0].update(etag="0" * 32),
            "3.jsonl.gz is declared with etag",
        ),
    ],
)
def test_a_manifest_that_is_wrong_is_refused(manifest, change, message):
    change(manifest)
    with pytest.raises(PlanfeedError, match=message):
        shards_read(manifest)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jsonl", "parquet", "zstf", "arrow file"])
def test_declared_rows_are_checked_and_right_ones_change_nothing(name):
    uri = write.RECORD_FORMATS[name]([{"tokens": [1, 2]}] * 3)

    def fingerprint(**declared):
        return plan(sources={"a": {"files": {"uri": uri, **declared}}}, seq_len=2, global_batch_size=1)[
            "fingerprint"
        ]

    assert fingerprint(rows=3, size_bytes=Path(uri).stat().st_size) == fingerprint()
    for rows in 2, 4:
        with pytest.raises(PlanfeedError, match=f"{uri} is declared with rows {rows}, and has 3"):
            fingerprint(rows=rows)


def test_a_declared_size_is_that_of_the_part_which_is_named():
    write.TOKEN_FORMATS["megatron"]([[1, 2, 3]])
    assert records_of({"files": {"uri": "m.bin", "size_bytes": 6, "rows": 1}}) == [[1, 2, 3]]


def test_an_etag_that_only_its_server_can_check_is_counted(manifest):
    manifest["splits"]["train"]["shards"][0]["etag"] = f'"{"0" * 32}-12"'
    manifest["splits"]["train"]["shards"][1]["etag"] = ""
    assert shards_read(manifest) == [3, 1, 2]
    assert notes_of() == {"etags_that_cannot_be_checked": 1}


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["jsonl_gz", "msgpack_zstf", "parquet"])
def test_the_rows_are_those_that_o41_s_own_reader_gives(encoding):
    expected = json.loads(outside_data("o41/expected_batches.json").read_text())
    manifest = outside_data(f"o41/{encoding}/data-manifest-v1.local.json")
    assert len(expected["selections"]) == 4
    for chosen in expected["selections"].values():
        source = {
            "manifest": manifest,
            "split": chosen["split"],
            "curriculum_stages": chosen["curriculumStages"],
        }
        order = {"shuffle": False, "drop_last": False, "global_batch_size": expected["batchSize"]}
        plan(sources={"a": source}, fields=expected["fields"], **order)
        for batch, theirs in zip(Loader("plan"), chosen["batches"], strict=True):
            assert {name: batch[name][batch["row_mask"]].tolist() for name in theirs} == theirs
