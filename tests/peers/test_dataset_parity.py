"""`dataset:` against `datasets.load_dataset`, on the same folders."""

import random
from pathlib import Path

import datasets
import pytest
from support.dataset_layouts import LAYOUTS, Layout, config, read

from planfeed.formats import PlanfeedError

FOLDERS = [
    "",
    "",
    "",
    "data/",
    "data/",
    "train/",
    "test/",
    "en/",
    "x_dev/",
    "Train/",
    "_misc/",
    "__x/",
    ".h/",
]
STEMS = [
    "a",
    "b",
    "train",
    "test",
    "val",
    "Test",
    "strain",
    "my_train",
    "train2",
    "eval.x",
    "sft",
    "_c",
    ".d",
]
ENDS = [".jsonl", ".jsonl", ".jsonl.gz", "-00000-of-00001.jsonl"]
GLOBS = [
    "*",
    "**",
    "*/*",
    "**/*.jsonl",
    "data/*",
    "**/train*",
    "*/**",
    "[a-s]*",
    "_*/*",
    "__*/*",
    "**/.*",
    ".h/*",
]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def load(folder, subset=None):
    """The texts of each split, or None if `datasets` fails."""
    try:
        splits = datasets.load_dataset(str(Path(folder).resolve()), subset, cache_dir=f"{folder}-cache")
        return {name: list(split["text"]) for name, split in splits.items()}
    except Exception:  # It has errors of many kinds, and passes on those of pandas and Arrow.
        return None


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_records_of_load_dataset_or_is_refused(name):
    layout = LAYOUTS[name]
    layout.write("set")
    theirs = (load("set", layout.keys.get("subset")) or {}).get(layout.keys.get("split", "train"))
    if layout.refused:
        with pytest.raises(PlanfeedError, match=layout.refused):
            read("set", **layout.keys)
        assert layout.peer != "fails" or theirs is None
        return
    ours = read("set", **layout.keys)
    assert layout.peer == ("fails" if theirs is None else "same" if theirs == ours else "other")


def random_layout(rng):
    names = {rng.choice(FOLDERS) + rng.choice(STEMS) + rng.choice(ENDS) for _ in range(rng.randint(1, 7))}
    card = config(rng.sample(GLOBS, rng.randint(1, 2))) if rng.random() < 0.4 else None
    return Layout(" ".join(sorted(names)), card=card)


@pytest.mark.parametrize("seed", range(4))
def test_random_layouts_have_the_splits_of_load_dataset(seed):
    rng = random.Random(seed)
    compared = 0
    for number in range(25):
        layout = random_layout(rng)
        folder = f"set{number}"
        layout.write(folder)
        for split, theirs in (load(folder) or {}).items():
            try:
                ours = read(folder, split=split)
            except PlanfeedError as error:
                if "names its splits with capitals" in str(error):
                    continue
                raise
            # `datasets` takes a file once for each pattern that it matches, in the order of the patterns.
            assert sorted(ours) == sorted(set(theirs)), (layout, split)
            compared += 1
    assert compared >= 15
