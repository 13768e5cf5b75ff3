"""Making data files and plans, and running the command, as a user would."""

import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from planfeed.executor import Loader
from planfeed.planner import build_plan

X = -100
ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "planfeed.tools"]


def write_jsonl(path, records):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_tokens(path, records):
    return write_jsonl(path, [{"tokens": list(map(int, record))} for record in records])


def write_megatron(prefix, documents, dtype="<u2"):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    np.array([token for sequence in sequences for token in sequence], dtype).tofile(f"{prefix}.bin")
    return write_megatron_index(prefix, list(map(len, sequences)), list(map(len, documents)), dtype)


def write_megatron_index(prefix, lengths, sequences_per_document, dtype="<u2"):
    code = {"u1": 1, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8}[dtype]
    lengths = np.array(lengths, np.int64)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(sequences_per_document) + 1))
        lengths.astype("<i4").tofile(file)
        ((np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize).tofile(file)
        np.cumsum([0, *sequences_per_document]).tofile(file)
    return f"{prefix}.idx"


def numbered(lengths, first=1):
    """Records in which every token is different, and so tells where it came from."""
    ends = first + np.cumsum(lengths)
    return [list(range(end - length, end)) for end, length in zip(ends.tolist(), lengths, strict=True)]


def plan(output="plan", **config):
    """Plan a config given as keywords, replacing any plan there. Returns what plan.json holds."""
    build_plan(config, output, force=True)
    return json.loads(Path(output, "plan.json").read_text())


def files_of(folder):
    """The bytes of each file in a folder."""
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def plan_records(records, output="plan", **config):
    return plan(output, sources={"data": write_tokens("data.jsonl", records)}, **config)


def records_of(source, **config):
    """The tokens that planfeed makes of each record of a source, in file order."""
    shape = {
        "seq_len": 4096,
        "global_batch_size": 64,
        "packing": "none",
        "shuffle": False,
        "drop_last": False,
    }
    plan("records-plan", sources={"data": source}, **shape | config)
    return [piece for step in steps_of("records-plan") for row in step for piece in row]


def steps_of(folder="plan", **options):
    """What a loader gives, as steps of rows of slices of tokens."""
    steps = {}
    for batch in Loader(folder, outputs=["input_ids", "sequence_id", "attention_mask"], **options):
        for ids, sequence, is_real in zip(*batch.values(), strict=True):
            row = [
                ids[(sequence == number) & (is_real == 1)].tolist() for number in range(sequence.max() + 1)
            ]
            steps.setdefault(batch.step, []).append(row)
    return list(steps.values())


def tokens_in(nested):
    return [token for item in nested for token in tokens_in(item)] if isinstance(nested, list) else [nested]


def as_lists(batch):
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


def run(*arguments, env=None, **options):
    """Run the `planfeed` command."""
    environment = os.environ | (env or {})
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=environment, **options
    )


def run_python(code, env=None):
    """Run a program in a new process, and return what it prints."""
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | (env or {})
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in found if kind == language]


def block_with(page, text):
    """The one Python example that has this text."""
    (found,) = (block for block in blocks(page, "python") if text in block)
    return found


def outside_data(name):
    """A file that other people published. They are not part of the project, so the test may skip."""
    path = Path(os.environ.get("PLANFEED_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is absent; PLANFEED_TEST_DATA names the folder of outside test data")
    return path
