"""Megatron's launch scripts and arguments, as configs."""

import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import numbered, steps_of, tokens_in, write_megatron
from support.importing import SECRET, imported, planned, refusal

from planfeed.planner import build_plan

SCRIPT = f"""#!/bin/bash
export WANDB_API_KEY={SECRET}  # it's not for the config
touch ran; STAMP=$(touch ran)
GPUS=4 NODES=${{NODES:-2}}
ROOT="data"
MICRO=1
BLEND="3 ${{ROOT}}/web/text"
BLEND+=" 1 $ROOT/code/text"
LAUNCH=(--nproc_per_node $GPUS --nnodes "$NODES")
SHAPE=(
    --seq-length=4  # --seq-length 9
    --micro-batch-size $MICRO
    --global-batch-size $((MICRO * (GPUS + $NODES) - 2))
)
REST="--seed 1 --train-iters 10 \\
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
echo "--seq-length 7"
torchrun "${{LAUNCH[@]}}" pretrain_gpt.py ${{SHAPE[@]}} $REST --seed 5 \\
    --data-path $BLEND --split 100,0,0 --lr 1e-4 --novel-key '{SECRET}' "$@" 2>&1 | tee log
"""
ARGUMENTS = "--seq-length 4 --micro-batch-size 1 --global-batch-size 8 --data-path data/web/text"


@pytest.fixture
def corpora():
    for name, first in ("web", 1), ("code", 1001):
        Path("data", name).mkdir(parents=True)
        write_megatron(f"data/{name}/text", [[each] for each in numbered([3, 5] * 100, first)])


def test_a_megatron_script_is_read_and_never_run(corpora):
    config, notes = imported("megatron", SCRIPT)
    assert not Path("ran").exists()
    assert list(config["mesh"].items()) == [("pp", 2), ("dp", 2), ("tp", 2)]
    assert all(key in notes for key in ("--lr", "--novel-key", "$@"))
    assert build_plan("out/run.yaml", "plan").padding == 0
    rows = [tokens_in(row) for step in steps_of(data_rank=0, data_parallel_size=1) for row in step]
    assert Counter((len(row), row[0] > 1000) for row in rows) == {(4, False): 30, (4, True): 10}


def test_every_form_of_megatrons_arguments_gives_the_config_of_those_that_bash_passes(corpora):
    stand_in = "torchrun() { printf '%s\\n' \"$@\"; }\n" + SCRIPT.replace('echo "', ': "')
    words = subprocess.run(
        ["bash", "-c", stand_in], capture_output=True, text=True, check=True
    ).stdout.split()
    expected, _ = imported("megatron", words, name="list.json")
    keys = {
        "seq_length": 4,
        "micro_batch_size": 1,
        "global_batch_size": 4,
        "seed": 5,
        "train_iters": 10,
        "model_parallel": {"tensor_model_parallel_size": 2, "pipeline-model-parallel-size": 2},
        "data_path": [3, "data/web/text", 1, "data/code/text"],
    }
    assert imported("megatron", SCRIPT)[0] == expected
    assert imported("megatron", "\n".join(words), name="arguments.txt")[0] == expected
    assert imported("megatron", yaml.safe_dump(keys), "--world-size", 8, name="keys.yaml")[0] == expected


@pytest.mark.parametrize(
    ("ramp", "length"),
    [
        ((2, 2, 50), ("samples", 203)),
        ((2, 2, 50), ("iters", 11)),
        ((4, 1, 9), ("iters", 6)),
        ((2, 3, 90), ("samples", 61)),
    ],
)
def test_a_megatron_ramp_gives_each_step_its_size(corpora, ramp, length):
    (start, increment, samples), (unit, count), sizes = ramp, length, []
    while True:
        consumed = sum(sizes)
        size = min(8, start + int(consumed / (samples / ((8 - start) // increment))) * increment)
        if len(sizes) == count if unit == "iters" else consumed + (size if size == 8 else 0) > count:
            break
        sizes.append(size)
    planned(
        "megatron", f"{ARGUMENTS} --rampup-batch-size {start} {increment} {samples} --train-{unit} {count}"
    )
    assert [len(step) for step in steps_of()] == sizes


def test_a_megatron_split_is_held_out_and_unweighted_files_mix_by_size(corpora):
    Path("blend.txt").write_text("data/web/text\ndata/code/text\n")
    arguments = ARGUMENTS.replace("--data-path data/web/text", "--data-args-path blend.txt")
    config, notes = imported("megatron", f"{arguments} --split 6,3,1", "--steps", 20)
    assert (config["holdout"], "--split" in notes) == ({"valid": 0.3, "test": 0.1}, True)
    build_plan("out/run.yaml", "plan")
    build_plan("out/run.yaml", "valid", holdout="valid")
    trained = set(tokens_in(steps_of()))
    assert trained.isdisjoint(tokens_in(steps_of("valid")))
    assert np.mean([token > 1000 for token in trained]) == pytest.approx(0.5, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    "lines",
    [
        "",
        "N=$(nproc)",
        'N=1\nif [ -n "$BIG" ]; then\n  N=16\nfi',
        "case $SIZE in\n  small) N=1;;\n  *) N=2;;\nesac",
        "N=1\ntest -f big &&\n  N=2",
        "N=1\ntest -f big && { M=1; N=2; }",
        "for N in 1 2; do :; done",
        "small() { N=1; }\nlarge() { N=2; }\n$1",
        "N=1\nfunction large {\n  N=2\n}",
        "N=1\nfunction large ()\n{\n  N=2\n}",
        "N=1\n(N=2)",
        "N=1\nread -r N < size",
        "N=1\nunset N",
        "N=1\n((N *= 2))",
        "N=1\nlet ++N",
        "N=1\nfor ((N = 1; N < 3; N++)); do :; done",
        'N=1\nif [ -n "$BIG" ]; then\n  cat <<END\n"a": {\n}\nEND\n  N=2\nfi',
    ],
)
def test_a_value_that_only_a_run_would_tell_is_asked_for(corpora, lines, monkeypatch):
    monkeypatch.setenv("N", "7")
    script = (
        f"{lines}\nALL='{ARGUMENTS}'\nsrun sh -c \"python pretrain_gpt.py $ALL --train-iters $((2 * N))\""
    )
    assert "--set" in refusal("megatron", script)
    assert imported("megatron", script, "--set", "N=3")[0]["stages"] == [{"steps": 6}]


@pytest.mark.parametrize(
    "script",
    [
        "N=3\nN=5 true\nLAUNCH",
        "N=3\nN=5 LAUNCH",
        "export N=3 M\nLAUNCH",
        "N=5\ndeclare -i -rx N=3\nLAUNCH",
        "N=5\ntypeset N=3\nLAUNCH",
        "N=$((-7 / 2 + -7 % 4 + 9))\nLAUNCH",
        "N=3\nif ((N == 2 || N >= 4)); then :; fi\n((M = N * 2))\nLAUNCH",
        "main() {\n  N=3\n  LAUNCH\n}\nmain",
        "(N=3; LAUNCH)",
        "MORE=()\ncase a in\n  a) M=1;;\n  (b) M=2;;\nesac\nN=3\nLAUNCH ${MORE[@]}",
    ],
)
def test_a_value_that_reading_can_tell_is_the_one_that_bash_passes(script):
    script = script.replace("LAUNCH", f"launch {ARGUMENTS} --train-iters $N")
    passed = subprocess.check_output(["bash", "-c", f'launch() {{ echo "$@"; }}\n{script}'], text=True)
    assert imported("megatron", script)[0]["stages"] == [{"steps": int(passed.split()[-1])}]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (ARGUMENTS, "--steps"),
        (f"python a.py {ARGUMENTS} --train-iters 1\npython a.py {ARGUMENTS} --train-iters 2", "differ"),
        (f"{ARGUMENTS} --train-iters 1 --rampup-batch-size 2 4 10", "do not arrive at 8"),
        (f"{ARGUMENTS} --train-iters 1 --nproc_per_node 3", "does not split"),
        (f"{ARGUMENTS} --train-iters 1 --nproc_per_node 3 --context-parallel-size 2", "--world-size"),
        (f"A=1\npython {ARGUMENTS} --seed '1", "Line 2"),
        ("--seq-length 4 --mock-data", "no data"),
        ("ls", "No command"),
        (f"python examples/pretrain_bert.py {ARGUMENTS} --train-iters 1", "pretrain_bert.py makes"),
        (f"sbatch <<END\npython a.py {ARGUMENTS} --train-iters 1\nEND", "No command"),
        (f"{ARGUMENTS} --train-iters 1 --step-batch-size-schedule 64:8", "starting with 0"),
        (f"{ARGUMENTS} --train-iters 1 --step-batch-size-schedule 0:8,many", "starting with 0"),
    ],
)
def test_megatron_arguments_that_cannot_be_followed_are_refused(script, message):
    assert message in refusal("megatron", script)


@pytest.mark.slow
@pytest.mark.parametrize("length", ["iters 10", "iters 3", "samples 16", "samples 33"])
@pytest.mark.parametrize("schedule", ["0:4 64:8", "0.07K:8,0:2, 12:4", "0:8", "0:8 8:4 16:2"])
def test_a_schedule_gives_each_step_the_size_of_the_tokens_before_it(corpora, schedule, length):
    entries = (entry.replace("0.07K", "70").split(":") for entry in schedule.replace(",", " ").split())
    by_threshold = sorted((int(tokens) // 4, int(size)) for tokens, size in entries)
    unit, count = length.split()
    sizes = []
    while (len(sizes) if unit == "iters" else sum(sizes)) < int(count):
        sizes.append([size for samples, size in by_threshold if samples <= sum(sizes)][-1])
    arguments = "--seq-length 4 --micro-batch-size 1 --data-path data/web/text"
    planned("megatron", f'python a.py {arguments} --step-batch-size-schedule "{schedule}" --train-{length}')
    assert [len(step) for step in steps_of()] == sizes


@pytest.mark.parametrize("opening", ["<<END", "<<'END' > job.env", '<<-"END"', "<< END | tee log"])
def test_a_here_document_is_text(corpora, opening):
    script = f"GBS=4\ncat {opening}\nGBS=8\nit's\nEND\npython a.py {ARGUMENTS} --global-batch-size $GBS"
    assert imported("megatron", script, "--steps", 1)[0]["global_batch_size"] == 4


def test_a_comment_opens_no_here_document(corpora):
    script = f"GBS=8\n# cat <<END\nGBS=4\ncat <<END\nEND\npython a.py {ARGUMENTS} --global-batch-size $GBS"
    assert imported("megatron", script, "--steps", 1)[0]["global_batch_size"] == 4


def test_the_notes_say_that_the_config_is_for_a_new_run(corpora):
    assert "is for a new run" in imported("megatron", ARGUMENTS, "--steps", 1)[1]
