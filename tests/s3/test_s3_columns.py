"""Columns whose files and store are in a bucket."""

from pathlib import Path

import pytest
import yaml
from support import data_files as write
from support.commands import call
from support.stored_columns import SHAPE, lines_of, values_of

from planfeed.planner import build_plan


def config_at(root, **more):
    source = {"files": f"{root}/data/web", "attributes": f"{root}/data/scores", "where": "score >= 2"}
    return {**SHAPE, "store": f"{root}/store", "sources": {"web": source}, "columns": ["url"], **more}


@pytest.fixture
def local():
    for name in "ab":
        write.jsonl(f"data/web/{name}.jsonl", [{"text": "words", "id": n, "url": name} for n in range(4)])
        write.delimited(f"data/scores/{name}.csv", [{"id": n, "score": n} for n in range(4)])
    return build_plan(config_at("."), "local")


def test_a_bucket_holds_the_same_columns(bucket, local):
    bucket.upload("data", "data")
    manifest = build_plan(config_at(bucket.url, storage=bucket.storage), "plan")
    assert (manifest.fingerprint, manifest.records) == (local.fingerprint, 4)
    assert lines_of("plan") == lines_of("local")
    here = {str(path): path.read_bytes() for path in Path("store").glob("columns/*/*/*")}
    assert {key: bucket.get(key) for key in bucket.keys("store/columns/")} == here


@pytest.mark.slow
def test_dask_stores_the_same_columns(local, scheduler):
    write.save("run.yaml", yaml.safe_dump(config_at(".", store="shared")))
    assert call("plan", "run.yaml", "--scheduler", scheduler, "-o", "plan").code == 0
    assert values_of("plan", "shared") == values_of("local", "store")
