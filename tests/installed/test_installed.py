"""The committed package as users install it: outside the checkout, with only its required dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

from planfeed.tools.cli import cli

# Lists the instruction sets beyond its baseline that NumPy is using.
SIMD = """
from numpy._core._multiarray_umath import __cpu_dispatch__, __cpu_features__
print(*(name for name in __cpu_dispatch__ if __cpu_features__[name]))
"""
WHAT_IS_THERE = """
import importlib.util, sys, planfeed.executor
print(*sys.version_info[:2], planfeed.executor.__file__)
print(*filter(importlib.util.find_spec, ["torch", "botocore", "distributed", "transformers", "pytest"]))
"""


def sh(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel():
    sh("git", "clone", "--quiet", ROOT, "clone")  # so that nothing of an earlier build gets in
    sh("venv/bin/pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./clone")
    shutil.rmtree("clone")
    return next(Path("dist").glob("*.whl"))


@pytest.mark.parametrize(
    ("python", "version", "package"),
    [
        (sys.executable, sys.version_info[:2], wheel),
        (ROOT / ".venv-3.13/bin/python", (3, 13), lambda: f"git+{ROOT.resolve().as_uri()}"),
    ],
    ids=["a wheel", "a git URL on Python 3.13"],
)
def test_an_installed_package_does_the_main_job_and_gives_the_pinned_order(python, version, package):
    sh(python, "-m", "venv", "venv")
    sh("venv/bin/pip", "install", package())
    major, minor, path, *extras = sh("venv/bin/python", "-c", WHAT_IS_THERE).split()
    assert ((int(major), int(minor)), extras) == (version, [])
    assert Path(path).is_relative_to(Path("venv").resolve())
    assert (Path(path).parent / "py.typed").exists()

    for command in cli.list_commands(None):
        assert "Usage:" in sh("venv/bin/planfeed", command, "--help")
    assert "rank 1 read" in sh("venv/bin/python", shutil.copy(ROOT / "examples/demo.py", "."))

    sh("venv/bin/pip", "install", "pytest")
    shutil.copytree(ROOT / "tests", "tests")
    pinned = ["venv/bin/pytest", "tests/promises/test_golden.py", "tests/promises/test_released.py"]
    sh(*pinned)
    plain = {
        "NPY_DISABLE_CPU_FEATURES": sh("venv/bin/python", "-c", SIMD).strip(),
        "NUMBA_CPU_NAME": "generic",
    }
    assert not sh("venv/bin/python", "-c", SIMD, **plain).split()
    sh(*pinned, **plain)
