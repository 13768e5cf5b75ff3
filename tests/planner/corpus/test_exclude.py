"""How `exclude` names files, and long lists of records."""

import json
from pathlib import Path
from random import Random

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
from support import plan, steps_of, tokens_in, write_tokens
from support.commands import ask, call

from planfeed.formats import PlanfeedError

SHAPE = {"seq_len": 1, "global_batch_size": 1, "shuffle": False}


def write_files(*paths):
    """Each has two records of one token: 10 and 11 in the first, 20 and 21 in the second, and so on."""
    return [write_tokens(path, [[10 * number], [10 * number + 1]]) for number, path in enumerate(paths, 1)]


def trained_without(files, *entries):
    plan("new", sources={"s": {"files": files}}, stages=[{"epochs": 1, "exclude": list(entries)}], **SHAPE)
    return tokens_in(steps_of("new"))


def test_exclude_takes_the_path_that_audits_print():
    files = write_files("data/0.jsonl", "data/web/0.jsonl")
    plan(sources={"s": {"files": files}}, **SHAPE)
    assert call("export", "plan", "--to", "parquet", "-o", "slices.parquet").code == 0
    exported = pq.read_table("slices.parquet")["file"].to_pylist()
    located = [ask("locate", "plan", "--file", file)["places"][0]["file"] for file in files]
    assert exported[::2] == located == ["0.jsonl", "web/0.jsonl"]
    assert "web/0.jsonl" in call("show", "plan", "--step", 2).out
    assert trained_without(files, located[0]) == [20, 21]
    assert trained_without(files, {"file": located[1], "records": [1]}) == [10, 11, 20]


def test_a_printed_path_still_holds_when_data_is_added_unless_it_fits_several_files():
    files = write_files("data/web/0.jsonl", "more/1.jsonl", "more/0.jsonl")
    assert trained_without(files[:2], "0.jsonl") == [20, 21]
    with pytest.raises(PlanfeedError, match="0.jsonl could be several files.*more/0.jsonl"):
        trained_without(files, "0.jsonl")


def test_a_path_from_the_config_comes_first():
    files = write_files("data/0.jsonl", "data/data/0.jsonl")
    assert trained_without(files, "data/0.jsonl") == [20, 21]


def test_a_file_of_the_user_is_not_taken_for_its_namesake():
    files = write_files("data/web/0.jsonl", "data/code/1.jsonl", "0.jsonl")
    with pytest.raises(PlanfeedError, match="no source reads 0.jsonl"):
        trained_without(files[:2], "0.jsonl")


@pytest.mark.slow
def test_long_lists_in_many_stages():
    random, count = Random(0), 20_000
    files = [write_tokens(f"{n}.jsonl", [[n * count + i] for i in range(count)]) for n in range(2)]
    lists = [[random.choices(range(count), k=size) for _ in files] for size in (15_000, 1, 2000)]
    entries = [
        [{"file": file, "records": records} for file, records in zip(files, own, strict=True)]
        for own in lists
    ]
    stages = [{"epochs": 1, "exclude": own} for own in entries]
    manifest = plan(
        sources={"a": files[0], "b": files[1]}, stages=[own | {"mix": {"a": 1}} for own in stages], **SHAPE
    )

    left, expected = set(range(count)), []
    for of_a, _ in lists:
        left -= set(of_a)
        expected += sorted(left)
    assert np.load("plan/samples.npy")[:, 1].tolist() == expected

    # `--keep` and `diff` compare this text with that of released plans.
    contents = [json.loads(line)["content"] for line in Path("plan/shards.jsonl").read_text().splitlines()]
    for stage, own in zip(manifest["settings"]["stages"], lists, strict=True):
        pairs = sorted(
            {(content, record) for content, records in zip(contents, own, strict=True) for record in records}
        )
        digest = xxhash.xxh3_128_hexdigest(json.dumps([pairs], separators=(",", ":")).encode())
        assert stage["exclude"] == f"0 files and {len(pairs)} records ({digest[:8]})"


@pytest.mark.parametrize("wrong", [-1, 2**63, 0.5, True])
def test_a_wrong_number_in_a_list_is_named_by_its_place(wrong):
    (file,) = write_files("0.jsonl")
    with pytest.raises(PlanfeedError, match=r"records\[1\]: expected a whole number"):
        trained_without([file], {"file": file, "records": [0, wrong, 1]})
