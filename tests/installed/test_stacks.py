"""planfeed's requirements can be met together with those of the stacks that people train in.

uv resolves them, since it reads only each wheel's metadata. pip would download gigabytes of CUDA builds.
"""

import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

# Later uploads are ignored, so that nobody's new release changes the result. Move it on with the releases.
AS_OF = "2026-12-29T00:00:00Z"
AXOLOTL_SOURCES = [
    "axolotl-contribs-lgpl",
    "axolotl-contribs-mit",
    "langdetect",
    "rouge-score",
    "sqlitedict",
    "word2number",
]
# Each release, and those of its requirements that have no wheel. They are left out, so that nothing is built.
STACKS = {
    "axolotl==0.19.0": AXOLOTL_SOURCES,
    "axolotl==0.21.0": AXOLOTL_SOURCES,
    "llamafactory==0.9.5": [],
    "ms-swift==4.6.0": ["oss2", "transformers-stream-generator"],
    "verl==0.9.1": [],
    "vllm==0.36.0": [],
}
NEWER_PYTHON = {"axolotl==0.21.0": "3.12"}  # The others run on 3.11.
EXTRAS = ["dask", "fast", "hub", "s3", "torch"]


def resolve(stack, project=ROOT / "pyproject.toml"):
    Path("stack.txt").write_text(stack)
    Path("no-wheel.txt").write_text("\n".join(STACKS[stack]))
    command = [sys.executable, "-m", "uv", "pip", "compile", "stack.txt", project, "--no-build"]
    command += [f"--extra={name}" for name in EXTRAS]
    command += ["--excludes=no-wheel.txt", f"--exclude-newer={AS_OF}"]
    command += [f"--python-version={NEWER_PYTHON.get(stack, '3.11')}", "--no-python-downloads"]
    command += ["--python-platform=x86_64-manylinux_2_35"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("stack", STACKS)
def test_planfeed_and_its_extras_resolve_beside_a_stack(stack):
    done = resolve(stack)
    assert done.returncode == 0, done.stderr
    assert {stack.partition("==")[0], "numba", "distributed"} <= {
        line.partition("==")[0] for line in done.stdout.splitlines()
    }


def test_a_bound_that_a_stack_excludes_would_be_noticed():
    narrowed = Path("pyproject.toml")
    narrowed.write_text((ROOT / "pyproject.toml").read_text().replace("zstandard>=", "zstandard>0.22,>="))
    done = resolve("axolotl==0.19.0", narrowed)
    assert done.returncode == 1
    assert "zstandard==0.22.0" in done.stderr
