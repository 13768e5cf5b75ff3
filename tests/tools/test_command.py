"""The `planfeed` command, in processes of its own."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from support import COMMAND, ROOT, plan, run, run_python, steps_of, write_jsonl, write_megatron, write_tokens
from support.commands import ask, call

SHORT_FORM = ["--tokenizer", "bytes", "--seq-len", "4", "--global-batch-size", "2"]
MEGATRON_SCRIPT = "--data-path web --seq-length 8 --micro-batch-size 1 --global-batch-size 4 --train-iters 3"


@pytest.mark.slow
def test_the_short_form_plans_files_and_info_repeats_the_summary():
    files = [
        write_jsonl("a.jsonl", [{"text": "abc"}]),
        write_jsonl("b.json", [{"text": "é"}, {"text": "xyz"}]),
    ]
    planned = run("plan", *files, *SHORT_FORM, "-o", "plan")
    assert planned.returncode == 0, planned.stderr
    manifest = json.loads(run("info", "plan", "--json").stdout)
    assert manifest.pop("cache_bytes") == manifest["caching"]["data"]["cache_bytes"] > 0
    assert manifest == {
        key: value
        for key, value in json.loads(Path("plan/plan.json").read_text()).items()
        if key != "checksum"
    }
    assert (
        manifest["fingerprint"]
        == plan(
            "same", sources={"data": {"files": files}}, tokenizer="bytes", seq_len=4, global_batch_size=2
        )["fingerprint"]
    )
    assert all(row[0] in ([97, 98, 99, 256], [195, 169, 256], [120, 121, 122, 256]) for row in steps_of()[0])

    assert run("info", "plan").stdout == planned.stdout
    account, lines = manifest["sources"]["data"], [line.split() for line in planned.stdout.splitlines()]
    assert ["steps", "1,", "with", "2.0", "records", "a", "step"] in lines
    assert ["padding", f"{1 - account['planned'] / 8:.3%}"] in lines
    figures = [
        f"{account['planned'] / 11:.3f}",
        "11",
        str(account["planned"]),
        "0",
        "0",
        str(account["unread"]),
    ]
    assert ["data", "100.00%", *figures] in [line[:-1] for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "run.yaml", "-o", "plan"], "Cannot read the config"),
        (["plan", "gone.jsonl", *SHORT_FORM, "-o", "plan"], "no file matches"),
        (["plan", "bad.jsonl", *SHORT_FORM, "-o", "plan"], "bad.jsonl, line 3 (record 1)"),
        (["plan", "bad.jsonl", *SHORT_FORM, "--seed", "x", "-o", "plan"], "seed: expected a whole number"),
        (["plan", "bad.jsonl", "-o", "plan"], "give --seq-len and --global-batch-size"),
        (["plan", "bad.jsonl", *SHORT_FORM], "-o DIR"),
        (["plan", "bad.jsonl", *SHORT_FORM, "-o", "plan", "--keep", "plan"], "OLD_PLAN:STEP"),
        (
            ["plan", "bad.jsonl", *SHORT_FORM, "--set", "on_eror=skip", "-o", "plan"],
            "Did you mean 'on_error'",
        ),
        (["info", "plan"], "plan is not a plan"),
    ],
)
def test_a_failure_is_one_message_and_status_2(arguments, message):
    Path("bad.jsonl").write_text('{"text": "fine"}\n\n{"text": \n')
    done = run(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("Error:")) == (2, "", 1)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not [
        *Path().glob("**/plan.json"),
        *Path().glob("**/shard.json"),
        *Path().glob("**/.planfeed-draft*"),
    ]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("lcoate plan", "Did you mean 'locate'"),
        ("plan run.lock -o plan", "give its config and --locked"),
        ("plan run.yaml a.jsonl -o plan", "run.yaml is a config, so give it alone"),
        ("ingest a.jsonl", "a.jsonl is data. Give a config"),
        ("plan a.jsonl --seq-len 4 --global-batch-size 1 -o plan", "or as --set KEY=VALUE"),
        ("show plan --step 1.5", "'--step': expected a whole number of at least 0, not '1.5'"),
        ("show plan --step 0 --mesh dp=2,dp=4", "expected each dimension's size once"),
        ("export plan --mesh fsdp=8", "no dimension is named dp_replicate or dp_shard or dp"),
        ("verify plan --earlier old", "--earlier goes with --trace"),
        ("verify plan --trace=", "'--trace': expected a path"),
        ("plan \x07.yaml a.jsonl -o plan", r"\x07.yaml is a config"),
        pytest.param(
            f"plan a.jsonl {'x' * 300} --seq-len 4 --global-batch-size 2 -o plan",
            "File name too long",
            id="a name that no file can have",
        ),
        pytest.param("verify " + "x" * 5000, "is not a plan", id="a name that no plan can have"),
        ("ingest run.yaml --workers 0", "'--workers': expected a whole number of at least 1"),
    ],
)
def test_an_ordinary_mistake_gets_its_remedy(arguments, remedy):
    write_jsonl("a.jsonl", [{"body": "abc"}])
    answer = call(*arguments.split())
    assert (answer.code, remedy in answer.err) == (2, True), answer.err


@pytest.mark.parametrize(
    ("pattern", "text"), [("{q}", b"a"), ("### Q: {q} #", b"### Q: a #"), (r'"Q: {q}\n"', b"Q: a\n")]
)
def test_a_prompt_is_set_as_it_is_typed(pattern, text):
    file = write_jsonl("a.jsonl", [{"q": "a", "r": "b"}])
    keys = ["--set", f"prompt={pattern}", "--set", "response=r", "--set", "stages={epochs: 2}"]
    ask("plan", file, *SHORT_FORM, "--seq-len", 13, "--packing", "none", *keys, "-o", "plan")
    assert steps_of() == [[[[*text, *b"b", 256]]] * 2]


def test_each_flag_is_the_key_of_its_name():
    source = write_tokens("a.jsonl", [[n] * 3 for n in range(900)])
    flags = "--seq-len 1k --global-batch-size 2 --micro-batch-size 1 --mesh dp=2 --packing concat --seed 7"
    keys = {"micro_batch_size": 1, "mesh": {"dp": 2}, "packing": "concat", "seed": 7}
    expected = plan(sources={"data": source}, seq_len=1000, global_batch_size=2, **keys)
    assert ask("plan", source, *flags.split(), "--dry-run")["settings"] == expected["settings"]


@pytest.mark.parametrize("command", ["plan --dry-run", "ingest"])
def test_rehash_sees_an_edit_that_kept_the_size_and_the_time(command):
    def tokens(*flags):
        account = ask(*command.split(), "run.yaml", *flags)["sources"]["s"]
        return account.get("tokens", account.get("tokens_in"))

    Path("run.yaml").write_text("{sources: {s: a.jsonl}, seq_len: 4, global_batch_size: 1}")
    for text in "[1,2]", "[123]":
        Path("a.jsonl").write_text(f'{{"tokens": {text}}}')
        os.utime("a.jsonl", (1e9, 1e9))
        assert tokens() == 2
    assert tokens("--rehash") == 1


def test_files_from_a_shell_count_as_one_glob_and_set_gives_other_keys():
    files = [write_jsonl(f"d/{name}.jsonl", [{"body": [n] * 4, "id": 1}]) for n, name in enumerate("aB")]
    files += [write_megatron("d/x", [[[7] * 8]]), "d/x.bin", write_jsonl("d/_SUCCESS", [])]
    made = ask("plan", *files, *SHORT_FORM, "--set", "tokens=body", "--set", "mesh={dp: 2}", "--dry-run")
    config = {"tokenizer": "bytes", "seq_len": 4, "global_batch_size": 2}
    assert (
        made["fingerprint"]
        == plan(sources={"data": {"files": "d/*", "tokens": "body"}}, **config)["fingerprint"]
    )
    assert made["mesh"] == {"dp": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "import megatron run.sh -o URL",
        "import foundry URL",
        "import xtuner URL --order order.npy --config run.yaml -o out",
        "import xtuner packs --order URL --config run.yaml -o out",
        "verify plan --trace URL",
        "locate plan --queries URL",
    ],
)
def test_a_url_is_refused_where_only_a_local_path_works(line):
    plan(sources={"s": write_tokens("a.jsonl", [[1]])}, seq_len=1, global_batch_size=1)
    Path("run.sh").write_text(MEGATRON_SCRIPT)
    before = set(os.listdir())
    answer = call(*line.replace("URL", "memory://me:hunter2@bucket/name").split())
    assert (answer.code, "not a URL" in answer.err, "hunter2" in answer.err) == (2, True, False)
    assert set(os.listdir()) == before


def test_verify_does_not_call_a_plan_of_a_newer_format_damaged():
    plan(sources={"s": write_tokens("a.jsonl", [[1]])}, seq_len=1, global_batch_size=1)
    path = Path("plan/plan.json")
    manifest = json.loads(path.read_text())
    for change, code in ({"steps": 2}, 1), ({"format_version": 99}, 2):
        path.write_text(json.dumps(manifest | change))
        assert call("verify", "plan").code == code


def test_a_file_url_is_a_local_path():
    Path("run.sh").write_text(MEGATRON_SCRIPT)
    script, output = (Path(name).absolute().as_uri() for name in ("run.sh", "my run.yaml"))
    assert call("import", "megatron", script, "-o", output).code == 0
    assert "seq_len: 8" in Path("my run.yaml").read_text()


@pytest.mark.slow
def test_skipped_records_are_listed_and_users_text_stays_text():
    path = write_jsonl("\x1b[2J[bold].jsonl", [{"tokens": [1]}, {"tokens": "\x1b[31m"}])
    plan(sources={"\x1b[5m[red]": path}, on_error="skip", seq_len=1, global_batch_size=1)
    printed = run("info", "plan").stdout + run("info", "\x1b[1m").stderr
    assert "\x1b" not in printed
    assert r"\x1b[5m[red]: dropped 1 record, 0 tokens (bad)" in printed
    assert r"skipped \x1b[2J[bold].jsonl, line 2 (record 1)" in printed


@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_stays_out_of_the_json():
    write_tokens("a.jsonl", [[1] * 8])
    ours, terminal = pty.openpty()
    command = [*COMMAND, "plan", "a.jsonl", *SHORT_FORM, "-o", "plan", "--json"]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    assert json.loads(done.stdout)["steps"] == 1
    assert b"ingest" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(terminal)


@pytest.mark.slow
def test_reading_a_plan_imports_none_of_the_planners_libraries():
    plan(sources={"s": write_tokens("a.jsonl", [[1]])}, seq_len=1, global_batch_size=1)
    code = "import sys; from planfeed.executor import Loader; list(Loader('plan')); print(*sys.modules)"
    unwanted = {"pyarrow", "tokenizers", "click", "fsspec", "torch", "planfeed.planner"}
    run_python(code)  # This fills the kernel cache. To compile, numba imports whatever extends it.
    assert not unwanted & set(run_python(code).split())


@pytest.mark.slow
def test_the_demo_runs():
    printed = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True, check=True
    ).stdout
    targets = [
        int(line.split()[6].replace(",", "")) for line in printed.splitlines() if line.startswith("rank")
    ]
    assert f"of which {sum(targets):,} are targets" in printed
