"""Data files in a bucket give the shards and the plan that the same files give on a disk."""

import hashlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import chats, numbered, steps_of, tokens_in, write_jsonl, write_megatron, write_tokens
from support import data_files as write
from support.buckets import IMPATIENT, IS_REAL

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

SHAPE = {"seq_len": 64, "global_batch_size": 1, "tokenizer": "bytes"}
RECORDS = [{"text": f"record {number} " * number} for number in range(1, 12)]
DOCUMENTS = [[*range(1, 900 * length), 0] for length in range(1, 6)]


def planned(source, output="plan", **config):
    return build_plan({"sources": {"data": source}, **SHAPE, **config}, output, force=True)


def shards_in(store):
    return {str(p.relative_to(store)): p.read_bytes() for p in Path(store).glob("shards/*/*/*")}


def files_read(output="plan"):
    manifest = json.loads(Path(output, "plan.json").read_text())
    lines = Path(output, "shards.jsonl").read_text().splitlines()
    return [f"{manifest['data']['absolute']}/{json.loads(line)['file']}" for line in lines]


def uploaded(bucket, source):
    """Plan a local source, and give the same one in the bucket."""
    bucket.upload(".", "data")
    local = planned(source, "local", store="local-store")
    source = write.with_keys(source)
    return local, source | {"files": f"{bucket.url}/data/{source['files']}"}


def downloads(bucket):
    return Counter(each.key for each in bucket.log if each.method == "GET" and each.key and not each.range)


@pytest.mark.parametrize("name", [*write.RECORD_FORMATS, *write.TOKEN_FORMATS])
def test_each_format_gives_the_local_shards_and_is_not_downloaded_again(bucket, name):
    make = (write.RECORD_FORMATS | write.TOKEN_FORMATS)[name]
    local, source = uploaded(bucket, make(RECORDS if name in write.RECORD_FORMATS else DOCUMENTS))
    assert planned(source, storage=bucket.storage).fingerprint == local.fingerprint
    assert shards_in(".planfeed") == shards_in("local-store") != {}
    is_index = lambda key: key.endswith(("index.json", "state.json", ".csv.gz"))  # noqa: E731
    assert {count for key, count in downloads(bucket).items() if not is_index(key)} == {1}
    assert list(Path(".planfeed/drafts").iterdir()) == []
    bucket.log.clear()
    assert planned(source, storage=bucket.storage, seed=1).records == local.records
    assert bucket.sent(r"(?<!index\.json)(?<!state\.json)$") == 0


def test_tokens_are_indexed_in_place_in_one_reading(bucket):
    local, source = uploaded(bucket, write_megatron("m", [[each] for each in DOCUMENTS], "<i4"))
    source["files"] = source["files"].removesuffix(".idx")
    assert planned(source, storage=bucket.storage).fingerprint == local.fingerprint
    assert bucket.sent(r"m\.bin") == Path("m.bin").stat().st_size
    assert not list(Path(".planfeed").rglob("payload.bin"))
    bucket.log.clear()
    planned(source | {"identity": "index"}, storage=bucket.storage, store="other")
    assert bucket.sent(r"m\.bin") == 0


def test_a_token_that_is_no_id_is_named(bucket):
    write.npy("a.npy", np.array([5] * 70_000 + [-3, 5], "<i4"))
    with pytest.raises(PlanfeedError, match=r"s3://.*/a.npy, token 70000: -3 is not a token id"):
        planned(bucket.put("a.npy", Path("a.npy").read_bytes()), storage=bucket.storage)


@pytest.mark.parametrize(
    "pattern",
    ["", "/", "/*.jsonl", "/*", "/**/*.jsonl", "/*/?.jsonl", "/b/**", "/x[1]/*", "/_old/*", "/[ab]*"],
)
def test_folders_and_globs_match_as_on_a_disk(bucket, pattern):
    names = ["a", "a b+é%20", "b/1", "b/10", "b/2", "b/c/3", "x[1]/4", "_old/5", "b/.6", ".git/7", "b.1"]
    for number, name in enumerate(names):
        write_tokens(f"set/{name}.jsonl", [[number]])
    for name in "b/run/plan.json", "b/run/shards.npy", "b/run/shards.jsonl", "b/run/store/8.jsonl":
        write.save(f"set/{name}", "a plan's")
    write_tokens("set/b/c/plan.json", [[99]])
    write.save("set/_SUCCESS", "")
    write.save("set/README.md", "notes")
    bucket.upload("set", "set")
    bucket.put("set-2/other.jsonl", b"{}")
    if not IS_REAL:
        bucket.put("set/b/", b"")  # as a console marks a folder
    planned(f"set{pattern}", "local")
    planned(f"{bucket.url}/set{pattern}", storage=bucket.storage)
    assert [name.partition("/set/")[2] for name in files_read()] == [
        name.partition("/set/")[2] for name in files_read("local")
    ]


def test_a_listing_of_over_1000_objects_is_whole_and_asks_after_none_of_them(bucket):
    """Most are hidden, so that the test need not ingest them. The data comes on the last page."""
    tokens = write.joined([[1, 2, 3]]).tobytes()
    keys = [f"set/.{number}" for number in range(1000)] + [f"set/{number}.bin" for number in range(10)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: bucket.put(key, tokens), keys))
    bucket.fail(503, "^$", skip=1, times=1)
    assert planned({"files": f"{bucket.url}/set", "dtype": "uint16"}, storage=bucket.storage).shards == 10
    assert [each.key for each in bucket.log if each.method == "HEAD"] == ["set"]
    assert sum("continuation-token" in each.query for each in bucket.log) == 2
    assert tokens_in(steps_of(storage=bucket.storage)) == [1, 2, 3] * 10


def test_a_glob_lists_only_where_it_leads_and_a_plan_among_the_data_is_no_data(bucket):
    bucket.put("a.jsonl", b'{"text": "a"}')
    planned(
        f"{bucket.url}/*.jsonl", f"{bucket.url}/plan", storage=bucket.storage, store=f"{bucket.url}/.store"
    )
    bucket.log.clear()
    planned(f"{bucket.url}/*.jsonl", storage=bucket.storage)
    assert all("delimiter" in each.query or "jsonl" in each.query for each in bucket.log if not each.key)
    assert planned(bucket.url, storage=bucket.storage).shards == 1


def test_local_and_remote_files_mix_and_either_can_be_excluded(bucket):
    for name, first in ("a", 1), ("b", 100), ("c", 200):
        write_tokens(f"set/{name}.jsonl", numbered([5] * 4, first))
    url = bucket.upload("set", "set")

    def with_files(*files):
        exclude = [{"file": files[0], "records": [1]}, files[1].replace("b.jsonl", "b*")]
        return planned(list(files), storage=bucket.storage, stages=[{"epochs": 1, "exclude": exclude}])

    local = with_files("set/a.jsonl", "set/b.jsonl", "set/c.jsonl")
    mixed = with_files("set/a.jsonl", f"{url}/b.jsonl", f"{url}/c.jsonl")
    assert (mixed.fingerprint, mixed.records) == (local.fingerprint, 7)


def test_a_manifest_a_data_set_a_tokenizer_and_a_template_may_be_in_the_bucket(bucket):
    chats.write_tokenizer("qwen", "tok")
    write.save("chat.jinja", chats.template_of("qwen"))
    data = Path(write_jsonl("set/train.jsonl", [{"messages": chats.chat("hi", "ho")}] * 3)).read_bytes()
    write.save("set/test.jsonl", "not this")
    shard = {
        "uri": "set/train.jsonl",
        "records": 3,
        "size_bytes": len(data),
        "etag": hashlib.md5(data).hexdigest(),
    }
    for name, uri in ("near.json", shard["uri"]), ("far.json", f"{bucket.url}/x/set/train.jsonl"):
        splits = {"train": {"shards": [shard | {"uri": uri}]}}
        write_jsonl(name, [{"version": 1, "data_format": "jsonl", "splits": splits}])
    url = bucket.upload(".", "x")
    local = planned("set/train.jsonl", tokenizer="tok", chat_template="chat.jinja")
    remote = {"tokenizer": f"{url}/tok", "chat_template": f"{url}/chat.jinja", "storage": bucket.storage}
    for source in {"manifest": f"{url}/near.json"}, {"manifest": "far.json"}, {"dataset": f"{url}/set"}:
        assert planned(source, **remote).fingerprint == local.fingerprint
        assert files_read() == [f"{url}/set/train.jsonl"]


def test_what_is_declared_is_checked_against_the_server_before_any_download(bucket):
    uri = bucket.put("a.jsonl", b'{"text": "abc"}')
    for said, message in [
        ({"size_bytes": 16}, "size_bytes 16, and has 15"),
        ({"etag": "0" * 32}, f"etag {'0' * 32}, and has {bucket.etag('a.jsonl')}"),
        ({"etag": "abc-2"}, "etag abc-2, and has"),
    ]:
        with pytest.raises(PlanfeedError, match=f"{uri} is declared with {message}"):
            planned({"files": {"uri": uri, **said}}, storage=bucket.storage)
    assert bucket.sent() == 0
    entry = {"uri": uri, "etag": f'"{bucket.etag("a.jsonl")}"', "size_bytes": 15, "rows": 1}
    assert planned({"files": entry}, storage=bucket.storage).sources["data"].notes == {}


def test_a_replaced_object_is_read_again_and_rehash_reads_any(bucket):
    uri = bucket.put("a.jsonl", b'{"text": "abc"}')
    first = planned(uri, storage=bucket.storage)
    bucket.put("a.jsonl", b'{"text": "abd"}')
    assert planned(uri, storage=bucket.storage).fingerprint != first.fingerprint
    build_plan({"sources": {"data": uri}, "storage": bucket.storage, **SHAPE}, None, rehash=True)
    assert downloads(bucket) == {"a.jsonl": 3}


def test_messages_name_the_url(bucket):
    for key, data, message in [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "a.jsonl, line 2"),
        ("a.parquet", b"PAR1 and no more", "a.parquet is damaged"),
        ("a.jsonl.gz", b"plain", "a.jsonl.gz is named as a compressed file"),
        ("b.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "b.jsonl is a Git LFS pointer"),
        ("m.idx", b"an index without its tokens", "m.bin does not exist"),
    ]:
        with pytest.raises(PlanfeedError, match=f"{bucket.url}/{message}") as error:
            planned(bucket.put(key, data), storage=bucket.storage)
        assert "planfeed-draft" not in str(error.value)


@pytest.mark.parametrize("fault", ["drop", "drop_reply", 503, "stall", "stall_body", "cut", "corrupt"])
def test_faults_change_no_shard(bucket, fault):
    """The first of each kind of request fails: a listing, a stat, a download and a range."""
    sources = {
        "text": {"files": write_jsonl("text/a.jsonl", RECORDS).removesuffix("/a.jsonl")},
        "flat": {"files": write.npy("a.npy", write.joined(DOCUMENTS, "<i4")), "separator": 0},
        "pile": {"files": write_megatron("m", [[each] for each in DOCUMENTS]), "eos": 7},
    }
    url = bucket.upload(".", "x")
    local = build_plan({"sources": sources, "store": "local-store", **SHAPE}, "local")
    for key in "a.jsonl", "a.npy", "m.idx", "m.bin":
        bucket.fail(fault, key, method="GET", times=1)
    bucket.fail(fault, "a.npy", method="GET", skip=2, times=1)
    bucket.fail(fault, "a.npy", method="GET", skip=4, times=1)
    bucket.fail(fault, "m.bin", method="GET", skip=1, times=1)
    bucket.fail(fault, "a.npy", method="HEAD", times=1)
    if fault != "corrupt":  # Nothing covers a listing but TLS.
        bucket.fail(fault, "^$", times=1)
    sources = {name: source | {"files": f"{url}/{source['files']}"} for name, source in sources.items()}
    storage = bucket.storage | (IMPATIENT if fault in ("stall", "stall_body") else {})
    assert build_plan({"sources": sources, "storage": storage, **SHAPE}, "plan").files == local.files
    assert shards_in(".planfeed") == shards_in("local-store")
    assert len(bucket.faults()) >= 6


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [(503, "after 3 tries: HTTP 503", 3), ("corrupt", "does not match its ETag", 3), (403, "was refused", 1)],
)
def test_a_fault_that_lasts_is_named_and_leaves_no_shard(bucket, fault, message, tries):
    uri = bucket.put("a.jsonl", b'{"text": "abcdefghijklmnop"}')
    bucket.fail(fault, "a.jsonl", method="GET")
    with pytest.raises(PlanfeedError, match=f"{uri}.*{message}"):
        planned(uri, storage=bucket.storage | {"retries": 2})
    assert len(bucket.faults()) == tries
    assert shards_in(".planfeed") == {}


def test_a_missing_object_or_bucket_fails_at_once(bucket):
    for uri in f"{bucket.url}/a.jsonl", f"{bucket.url}/set/*.jsonl", f"{bucket.url}-not/a.jsonl":
        with pytest.raises(PlanfeedError, match="sources.data.files: no file matches s3://"):
            planned(uri, storage=bucket.storage)
    assert max(Counter((each.key, each.query) for each in bucket.log).values()) == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.npy"])
def test_content_that_changes_in_mid_read_fails_at_once(bucket, name):
    write_jsonl("a.jsonl", RECORDS)
    write.npy("a.npy", write.joined(DOCUMENTS))
    data = Path(name).read_bytes()
    uri = bucket.put(name, data)
    bucket.fail("cut", name, times=1, then=lambda: bucket.put(name, data[:-9] + b"x" + data[-8:]))
    with pytest.raises(PlanfeedError, match=f"{uri} changed while it was read"):
        planned(uri, storage=bucket.storage)
    assert shards_in(".planfeed") == {}
