"""Run every benchmark, or those named, or their parts: `make bench ONLY="loading:warm:start planning"`."""

import subprocess
import sys
from pathlib import Path

ALL = [
    "loading",
    "batch_columns",
    "opening",
    "planning",
    "selection",
    "stages",
    "bucket",
    "balance",
    "ingest",
    "columns",
    "conversations",
    "preference",
    "audit",
    "baking",
]

for name, *parts in (each.split(":") for each in sys.argv[1:] or ALL):
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *parts], check=True)
