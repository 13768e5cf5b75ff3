"""docs/architecture.md: its worked example has the real arrays, and its tree the real files."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import ROOT, as_lists, blocks, plan, write_tokens
from support.oracle import planned_steps

from planfeed.executor import Loader

PAGE = "docs/architecture.md"
PACKAGES = ("formats", "planner", "executor", "tools")
MOST_MODULES_IN_A_FOLDER = 15


@pytest.fixture
def shown():
    """All the values in the worked example, whose blocks are YAML."""
    values = yaml.safe_load("\n".join(blocks(PAGE, "text")).replace(" X", " -100").replace("[X", "[-100"))
    for name, records in values["records"].items():
        write_tokens(name, records)
    return values


def rows_of_one_source(config, source, **changes):
    """Each row of the source's first epoch, as its slices' record, start and end."""
    plan(**config | {"global_batch_size": 1, "stages": {"epochs": 1, "mix": {source: 1}}} | changes)
    return [[list(each[1:]) for each in row] for (row,) in planned_steps("plan")]


@pytest.mark.parametrize("source", ["a", "b"])
def test_the_example_has_the_real_order_and_rows(shown, source):
    unpacked = rows_of_one_source(shown["config"], source, packing="none", pack_window=1, seq_len=8)
    assert [row[0][0] for row in unpacked] == shown["order"][source]
    assert rows_of_one_source(shown["config"], source) == shown["rows"][source]


def test_the_example_has_the_real_plan_and_batch(shown):
    plan(**shown["config"])
    for name in "samples", "boundaries", "positions":
        assert np.load(f"plan/{name}.npy").tolist() == shown[name]
    offsets = [np.load(path).tolist() for path in Path(".planfeed").rglob("offsets.npy")]
    assert sorted(offsets) == sorted(shown["offsets"].values())
    batch = Loader("plan").batch(0)
    assert as_lists(batch) | {"loss_tokens": batch.loss_tokens} == shown["batch"]


def test_each_file_that_the_page_names_exists():
    named = re.findall(r"`((?:formats|planner|executor|tools|tests)/[\w/.]*)`", (ROOT / PAGE).read_text())
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


def test_each_package_is_in_the_tree_and_small_enough_to_take_in():
    (tree,) = blocks(PAGE, "tree")
    for folder in (path.parent for package in PACKAGES for path in (ROOT / package).rglob("__init__.py")):
        assert f"{folder.name}/" in tree
        assert len(list(folder.glob("*.py"))) - 1 <= MOST_MODULES_IN_A_FOLDER
