"""A store and a plan in a bucket: uploads, the lock, a cluster, and the login that must not leak."""

import json
import logging
import re
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import yaml
from support import blocks, files_of, steps_of
from support import data_files as write
from support.buckets import IS_REAL, KEY_ID, SECRET
from support.commands import ask, call
from support.corpora import write_web_and_pile

from planfeed.formats import CheckFailedError, PlanfeedError
from planfeed.formats.plan.directory import read_manifest
from planfeed.planner import build_lock, build_plan
from planfeed.planner.corpus.corpus import load_config


def config_at(root, **more):
    sources = {"web": {"files": f"{root}/data/web", "on_error": "skip"}, "pile": f"{root}/data/pile.idx"}
    shape = {"seq_len": 32, "global_batch_size": 2, "tokenizer": "tok"}
    return {**shape, "store": f"{root}/store", "sources": sources, **more}


@pytest.fixture
def local(bucket):
    """The plan of local files. run.yaml has the same files, and its store, in the bucket."""
    write_web_and_pile(good_files=2)
    bucket.upload("data", "data")
    write.save("run.yaml", yaml.safe_dump(config_at(bucket.url, storage=bucket.storage), sort_keys=False))
    return build_plan(config_at("."), "local")


def objects(bucket, prefix):
    return {key.removeprefix(prefix): bucket.get(key) for key in bucket.keys(prefix)}


def assert_is_local(bucket, prefix="plan/"):
    there, here = objects(bucket, prefix), files_of("local")
    assert there.keys() == here.keys()
    assert [name for name in here if name != "plan.json" and there[name] != here[name]] == []


def writes(bucket):
    changes = [(each.method, each.key) for each in bucket.log if each.method in ("PUT", "DELETE")]
    return [(method, key) for method, key in changes if not key.startswith("store/uses/")]


def test_a_store_and_a_plan_in_a_bucket_are_the_local_ones_and_markers_go_last(bucket, local):
    answer = call("plan", "run.yaml", "-o", f"{bucket.url}/plan")
    assert (answer.code, local.fingerprint in answer.out, "2.jsonl, line 2" in answer.out) == (0, True, True)
    assert_is_local(bucket)
    for part in "shards", "tokenizers":
        here = {str(p.relative_to("store")): p.read_bytes() for p in Path("store", part).rglob("*.*")}
        assert {f"{part}/{key}": data for key, data in objects(bucket, f"store/{part}/").items()} == here
    last = {key.rpartition("/")[0]: key.rpartition("/")[2] for _, key in writes(bucket) if "memos" not in key}
    assert sorted(last.values()) == ["plan.json", *["shard.json"] * 4, "tokenizer.json"]
    assert sorted(path.name for path in Path().iterdir()) == ["data", "local", "run.yaml", "store", "tok"]


def test_a_plan_that_was_made_in_a_bucket_gives_the_local_batches(bucket, local):
    build_plan("run.yaml", f"{bucket.url}/plan")
    assert steps_of(f"{bucket.url}/plan", storage=bucket.storage, cache="cache") == steps_of("local")


def test_faults_in_reads_and_writes_change_nothing(bucket, local):
    bucket.fail_now_and_then(["cut", "drop", "drop_reply", 503], chance=0.06)
    bucket.fail_now_and_then(["corrupt"], ".", chance=0.15)  # Nothing covers a listing but TLS.
    build_plan("run.yaml", f"{bucket.url}/plan")
    assert_is_local(bucket)
    assert set(bucket.faults()) == {"cut", "drop", "drop_reply", "503", "corrupt"}


def test_an_equal_plan_is_left_alone_another_needs_force_and_other_files_are_refused(bucket, local):
    url = f"{bucket.url}/plan"
    build_plan("run.yaml", url)
    bucket.log.clear()
    build_plan("run.yaml", url + "/")
    with pytest.raises(PlanfeedError, match=f"{url} holds a different plan.*--force"):
        build_plan("run.yaml", url, overrides={"seed": 1})
    assert writes(bucket) == []
    bucket.put("plan/steps.npy", bucket.get("plan/steps.npy")[:-1] + b"x")
    build_plan("run.yaml", url)
    assert writes(bucket) == [
        ("DELETE", "plan/plan.json"),
        ("PUT", "plan/steps.npy"),
        ("PUT", "plan/plan.json"),
    ]
    other = build_plan("run.yaml", url, overrides={"seed": 1}, force=True)
    assert read_manifest(url, bucket.storage).fingerprint == other.fingerprint != local.fingerprint

    bucket.put("plan/notes.txt", b"mine")
    bucket.put("arrays/samples.npy", b"mine")
    bucket.log.clear()
    for key, message in [
        ("plan", "holds notes.txt"),
        ("arrays", "holds samples.npy"),
        ("data", "holds pile.bin"),
        ("data/pile.idx", "is not a folder"),
        ("", "store .* lies in the plan's folder"),
    ]:
        with pytest.raises(PlanfeedError, match=message):
            build_plan("run.yaml", f"{bucket.url}/{key}", force=True)
    assert writes(bucket) == []


@pytest.mark.parametrize("key", ["offsets.npy", "shard.json", "plan/samples.npy", "plan/plan.json"])
def test_an_interrupted_upload_never_opens_and_can_be_planned_over(bucket, local, key):
    url = f"{bucket.url}/plan"
    if key == "plan/samples.npy":
        build_plan("run.yaml", url, overrides={"seed": 1})
    bucket.fail("drop", key, method="PUT")
    with pytest.raises(PlanfeedError, match=f"Cannot write {bucket.url}/.*{key}"):
        build_plan("run.yaml", url, overrides={"storage": {"retries": 0}}, force=True)
    bucket.heal()
    with pytest.raises(PlanfeedError, match="is not a plan"):
        read_manifest(url, bucket.storage)
    build_plan("run.yaml", url)
    assert_is_local(bucket)


def test_a_plan_in_a_bucket_is_rebuilt_and_kept_against(bucket, local):
    url = f"{bucket.url}/plan"
    build_plan("run.yaml", url)
    build_plan("run.yaml", "next", keep=(url, 5))
    with pytest.raises(CheckFailedError, match="seed was 0, and is 1"):
        build_plan("run.yaml", "next", keep=(url, 5), overrides={"seed": 1})
    before = objects(bucket, "plan/")
    bucket.delete("plan/samples.npy")
    bucket.log.clear()
    assert ask("plan", url, "-o", url, "--storage", "run.yaml")["fingerprint"] == local.fingerprint
    assert objects(bucket, "plan/") == before
    assert bucket.sent("^data/|payload") == 0


def test_a_locked_plan_reads_no_source_or_payload_byte(bucket, local):
    assert call("ingest", "run.yaml").code == 0
    (file,) = json.loads(Path("run.lock").read_text())["inputs"][1]["files"]
    size, etag = len(bucket.get("data/pile.bin")), bucket.etag("data/pile.bin")
    assert file["parts"][1] == {"uri": f"{bucket.url}/data/pile.bin", "size_bytes": size, "etag": etag}
    bucket.log.clear()
    assert ask("plan", "run.yaml", "--locked", "-o", "plan")["files"] == local.files
    requests = [each for each in bucket.log if each.key and not each.key.startswith("store/uses/")]
    assert len(bucket.log) - len(requests) <= 5  # to record the use, however many shards there are
    assert {re.sub(r"store/shards/../\w+/", "", each.key) for each in requests} == {
        *("shard.json", "offsets.npy", "skipped.jsonl")
    }
    bucket.fail(403)
    assert call("plan", "run.yaml", "--locked", "-o", "plan").err.count("was refused") == 1
    bucket.heal()
    for key in bucket.keys("store/shards"):
        bucket.delete(key)
    assert call("plan", "run.yaml", "--locked", "-o", "plan").err.count("is missing") == 4


def test_a_cluster_fills_a_store_in_a_bucket(bucket, local, scheduler):
    bucket.fail(503, chance=0.1)
    assert call("plan", "run.yaml", "--scheduler", scheduler, "-o", f"{bucket.url}/plan").code == 0
    assert_is_local(bucket)


def test_no_secret_reaches_a_file_a_message_or_a_log(bucket, local, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("MY_SECRET", SECRET)
    monkeypatch.setenv("MY_BUCKET", bucket.name)
    config = yaml.safe_dump(config_at("s3://${MY_BUCKET}"), sort_keys=False)
    login = f"base_url: '{bucket.base_url}', access_key_id: {KEY_ID}, secret_access_key: ${{MY_SECRET}}"
    write.save("run.yaml", f"{config}storage: {{{login}}}")
    said = [
        call("ingest", "run.yaml", "--json"),
        call("plan", "run.yaml", "-o", f"{bucket.url}/plan", "--json"),
    ]
    assert [answer.code for answer in said] == [0, 0]
    said.append(repr(load_config("run.yaml", {})))

    for wrong in [
        f"store: {{access_key_id: {KEY_ID}, secret_access_key: {SECRET}}}",
        f"store: s3://{KEY_ID}:{SECRET}@bucket/store",
        f"storage: {SECRET}",
        f"storage: [{SECRET}]",
        f"storage: {{{SECRET}}}",
        f"storage: {{secret_access_key: {SECRET}}}",
        f"storage: {{retries: {SECRET}}}",
        f"storage: {{secret_access_key: {SECRET} access_key_id: {KEY_ID}}}",
        f"storage: {{base_url: 'http://{KEY_ID}:{SECRET}@127.0.0.1'}}",
        f"manifest: https://127.0.0.1/a.json?key={SECRET}",
    ]:
        write.save("wrong.yaml", f"seq_len: 4\nglobal_batch_size: 1\nsources: {{a: data/web}}\n{wrong}")
        with pytest.raises(PlanfeedError) as error:
            build_lock("wrong.yaml")
        said += traceback.format_exception(error.value)
    for fault in 403, 503:
        bucket.heal()
        bucket.fail(fault)
        with pytest.raises(PlanfeedError, match=f"HTTP {fault}") as error:
            build_lock("run.yaml", overrides={"storage": {"retries": 0}})
        said += traceback.format_exception(error.value)
    said.append(caplog.text)
    caplog.set_level(logging.WARNING)
    said += [Path("run.lock").read_text(), *objects(bucket, "").values()]
    assert [text for text in map(str, said) if SECRET in text or KEY_ID in text] == []


def test_nothing_comes_from_the_environment_unless_asked(bucket, local, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    write.save("run.yaml", yaml.safe_dump(config_at(bucket.url, storage={"base_url": bucket.base_url})))
    assert "needs a login" in call("ingest", "run.yaml").err
    assert "variable NOT_SET is not set" in call("ingest", "run.yaml", "--storage", "region=${NOT_SET}").err
    assert bucket.log == []
    assert call("ingest", "run.yaml", "--storage", "credentials=environment").code == 0


def test_storage_s_values_are_spelt_as_the_config_s_others():
    shape = "seq_len: 4\nglobal_batch_size: 1\nsources: {a: b}\nstorage: "
    login = "access_key_id: 0123, secret_access_key: 4567, region: null"
    write.save("run.yaml", f"{shape}{{{login}, virtual_hosted_style: yes, retries: 1_000, timeout: 1e1}}")
    storage = load_config("run.yaml", {"storage": {"timeout": 5}})[0].storage
    assert (storage.access_key_id, storage.secret_access_key, storage.region) == ("0123", "4567", None)
    assert (storage.virtual_hosted_style, storage.retries, storage.timeout) == (True, 1000, 5)
    with pytest.raises(PlanfeedError, match="storage.timeout: expected a number of seconds"):
        load_config("run.yaml", {"storage": {"timeout": "30s"}})


@pytest.mark.skipif(not IS_REAL, reason="moto takes any keys")
def test_a_wrong_key_is_refused_at_once(bucket, local):
    answer = call("ingest", "run.yaml", "--storage", "secret_access_key=wrong")
    assert (answer.code, "was refused" in answer.err) == (2, True)
    requests = [(request.method, request.key) for request in bucket.log]
    assert 0 < len(requests) == len(set(requests))  # None is tried again.


def test_another_file_system_holds_data_store_and_plan(tmp_path):
    write_web_and_pile(good_files=2)
    local, root, files = (
        build_plan(config_at("."), "local"),
        f"memory://{tmp_path.name}",
        fsspec.filesystem("memory"),
    )
    files.put("data", f"{root}/data", recursive=True)
    build_lock(config_at(root), "run.lock")
    for locked in False, "run.lock":
        assert build_plan(config_at(root), f"{root}/plan", locked=locked).files == local.files
    assert files.cat(f"{root}/plan/samples.npy") == Path("local/samples.npy").read_bytes()
    files.rm(root, recursive=True)


@pytest.fixture
def site():
    """The URL of the folder `data`."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory="data")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_web_server_s_files_are_read(site):
    write_web_and_pile(good_files=2)
    local = build_plan(config_at(".", sources={"web": "data/web/[01].jsonl"}), "local")
    url = f"{site}/web"
    for files in [f"{url}/0.jsonl", f"{url}/1.jsonl"], f"{url}/[01].jsonl":
        remote = build_plan(config_at(".", sources={"web": {"files": files}}), None)
        assert remote.fingerprint == local.fingerprint


@pytest.mark.parametrize("pattern", ["*/0.jsonl", "**/0.jsonl"])
def test_a_dead_link_does_not_hide_the_files_beside_it(site, pattern):
    for folder in "ab":
        write.save(f"data/{folder}/0.jsonl", f'{{"text": "{folder * 999}"}}')
    Path("data/b/notes.txt").symlink_to("gone")
    with pytest.raises(PlanfeedError, match="cannot be read.*notes.txt"):
        build_plan(config_at(".", sources={"web": {"files": f"{site}/{pattern}"}}), None)


def test_the_docs_examples_run(bucket, monkeypatch):
    def example(language, number=0):
        return blocks("docs/storage.md", language)[number].replace("s3://corpus", bucket.url)

    for name, value in {"S3_URL": bucket.base_url, "S3_KEY": KEY_ID, "S3_SECRET": SECRET}.items():
        monkeypatch.setenv(name, value)
    bucket.put("web/a.jsonl", b'{"text": "the quick brown fox"}\n' * 2000)
    write.save("run.yaml", example("yaml"))
    exec(example("python", 1), {})
    for line in (example("") + example("", 1)).splitlines():
        assert call(*line.split()[1:]).code == 0, line
    assert read_manifest(f"{bucket.url}/plans/first", bucket.storage).steps == 1
    exec(example("python"), scope := {"storage": bucket.storage})
    assert bytes(next(iter(scope["loader"]))["input_ids"][0, :19].tolist()) == b"the quick brown fox"
