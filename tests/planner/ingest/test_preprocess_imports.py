"""The modules that a `preprocess` module imports from the config's folder are part of its shards' keys."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest
from support import records_of, write_tokens
from support.commands import call

from planfeed.formats.common.hashing import digest_of

SHIFT = "def shift(record): return {'tokens': [token + amount() for token in record['tokens']]}\n"
SOURCE = {"files": "data.jsonl", "preprocess": "tidy:shift"}

# The start of tidy.py, the file that holds AMOUNT, and other modules.
LAYOUTS = {
    "import": ("import numbers_a\namount = lambda: numbers_a.AMOUNT", "numbers_a.py", {}),
    "indirect": (
        "from middle import amount",
        "numbers_b.py",
        {"middle.py": "import numbers_b\namount = lambda: numbers_b.AMOUNT"},
    ),
    "package": (
        "from kit_a import amount",
        "kit_a/inner.py",
        {"kit_a/__init__.py": "from .inner import AMOUNT\namount = lambda: AMOUNT"},
    ),
    "folder": ("from kit_b import inner\namount = lambda: inner.AMOUNT", "kit_b/inner.py", {}),
    "by name": (
        "import importlib\nfound = importlib.import_module('numbers_c')\namount = lambda: found.AMOUNT",
        "numbers_c.py",
        {},
    ),
    "in a function": (
        "def amount():\n    from numbers_d import AMOUNT\n    return AMOUNT",
        "numbers_d.py",
        {},
    ),
}


def save(name, text):
    """Always with one time, so that cached bytecode would pass for current."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (1e9, 1e9))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_editing_an_imported_module_gives_new_tokens(layout, monkeypatch):
    start, edited, others = LAYOUTS[layout]
    write_tokens("data.jsonl", [[1, 2]])
    for name, text in {"tidy.py": f"{start}\n{SHIFT}", **others}.items():
        save(name, text)
    if layout == "in a function":  # The config's folder is on the path only while the module loads.
        monkeypatch.syspath_prepend(Path.cwd())
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for amount in 10, 20, 10:
        save(edited, f"AMOUNT = {amount}")
        assert records_of(SOURCE) == [[1 + amount, 2 + amount]]
    assert len(list(Path(".planfeed/shards").glob("*/*"))) == 2


def test_the_callers_own_copy_of_a_module_is_neither_used_nor_replaced(monkeypatch):
    write_tokens("data.jsonl", [[1, 2]])
    save("tidy.py", f"from numbers_e import AMOUNT\namount = lambda: AMOUNT\n{SHIFT}")
    save("numbers_e.py", "AMOUNT = 10")
    monkeypatch.syspath_prepend(Path.cwd())
    own = importlib.import_module("numbers_e")
    save("numbers_e.py", "AMOUNT = 20")
    assert records_of(SOURCE) == [[21, 22]]
    assert sys.modules["numbers_e"] is own


def test_a_module_that_imports_nothing_local_has_the_digest_of_the_first_release():
    write_tokens("data.jsonl", [[1, 2]])
    save("tidy.py", text := f"import json, numpy.linalg\namount = lambda: 1\n{SHIFT}")
    save("unrelated.py", "")
    records_of(SOURCE)
    (shard,) = Path(".planfeed").rglob("shard.json")
    assert json.loads(shard.read_text())["recipe"]["preprocess"] == digest_of("shift", text)


def test_a_package_s_own_function_follows_its_relative_imports(monkeypatch):
    write_tokens("data.jsonl", [[1, 2]])
    save("kit_c/__init__.py", f"from . import inner\namount = lambda: inner.AMOUNT\n{SHIFT}")
    save("kit_c/inner.py", "AMOUNT = 99")
    monkeypatch.syspath_prepend(Path.cwd())
    own = importlib.import_module("kit_c")
    source = SOURCE | {"preprocess": "kit_c:shift"}
    for amount in 10, 20:
        save("kit_c/inner.py", f"AMOUNT = {amount}")
        assert records_of(source) == [[1 + amount, 2 + amount]]
    assert sys.modules["kit_c"] is own


@pytest.mark.parametrize("edited", ["__init__.py", "inner.py"])
def test_a_lock_notices_an_edit_of_a_package(edited):
    write_tokens("data.jsonl", [[1, 2]])
    save("kit_d/__init__.py", f"from .inner import AMOUNT\namount = lambda: AMOUNT\n{SHIFT}")
    save("kit_d/inner.py", "AMOUNT = 1")
    sources = {"data": SOURCE | {"preprocess": "kit_d:shift"}}
    save("run.json", json.dumps({"sources": sources, "seq_len": 2, "global_batch_size": 1}))
    assert call("ingest", "run.json").code == 0
    assert call("plan", "run.json", "--locked", "-o", "plan").code == 0
    save(f"kit_d/{edited}", Path("kit_d", edited).read_text() + "\nAMOUNT = 2")
    assert "preprocess" in call("plan", "run.json", "--locked", "-o", "other").err
