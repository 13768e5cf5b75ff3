"""The columns that a plan's store holds."""

from pathlib import Path

from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.shards.columns import column_chunks
from planfeed.formats.shards.store import Store
from support import plan

SHAPE = {"tokenizer": "bytes", "seq_len": 64, "global_batch_size": 1, "drop_last": False}


def lines_of(folder="plan"):
    return list(map(ShardLine.decode, Path(folder, "shards.jsonl").read_bytes().splitlines()))


def values_of(folder="plan", store=".planfeed"):
    """Each column's values, over all files of a plan."""
    values = {}
    for line in lines_of(folder):
        for chunk in column_chunks(Store(Path(store)), line.columns, line.records):
            for name, array in chunk.columns.items():
                values.setdefault(name, []).extend(array.to_pylist())
    return values


def types_of(folder="plan"):
    first, *others = ({name: each.type for name, each in line.columns.items()} for line in lines_of(folder))
    assert all(types == first for types in others)
    return first


def stored(source, *names, **config):
    """Plan a source with these `columns`, and give their values."""
    plan(sources={"data": source}, columns=list(names), **SHAPE | config)
    return values_of()
