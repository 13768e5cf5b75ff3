"""Configs as people write them, and what is said about wrong ones."""

import json
from fractions import Fraction
from pathlib import Path

import pytest
from support import numbered, write_tokens

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

YAML = """\
# Zoë's run
seed: 10
seq_len: 8
global_batch_size: 2
sources:
  no: {files: data.jsonl}
stages:
  - {name: 2026, tokens: 160, mix: {no: 1}}
"""
VALUES = {
    "seed": 10,
    "seq_len": 8,
    "global_batch_size": 2,
    "sources": {"no": {"files": "data.jsonl"}},
    "stages": [{"name": "2026", "tokens": 160, "mix": {"no": 1}}],
}


@pytest.fixture(autouse=True)
def data():
    write_tokens("data.jsonl", numbered([3, 5, 11] * 9))


def from_file(content, name="run.yaml"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return build_plan(name, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "name"),
    [
        (YAML, "run.yaml"),
        (YAML.encode("utf-8-sig"), "run.yaml"),
        (YAML.encode("utf-16"), "RUN.YML"),
        (YAML.replace("\n", "\r\n\r\n").rstrip(), "ma configuration é.yaml"),
        (YAML.replace("seed: 10", "seed: 010"), "run.yaml"),
        (YAML.replace("{files: data.jsonl}", "data.jsonl"), "run.yaml"),
        (YAML.replace("{files: data.jsonl}", "{inputs: [{files: [{uri: ./data.jsonl}]}]}"), "run.yaml"),
        (
            YAML.replace("{files: data.jsonl}", "{<<: {files: other, shuffle: yes}, files: data.jsonl}"),
            "run.yaml",
        ),
        (json.dumps(VALUES, indent="\t"), "run.json"),
        (json.dumps(VALUES).encode("utf-16"), "run.json"),
        (json.dumps(VALUES).encode("utf-8-sig"), "run.json"),
    ],
)
def test_every_spelling_of_a_config_gives_one_plan(content, name):
    found, expected = from_file(content, name), build_plan(VALUES, None)
    assert (found.fingerprint, found.stages) == (expected.fingerprint, expected.stages)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("1_000_000", 10**6),
        ("1e9", 10**9),
        ("2.5B", 25 * 10**8),
        ("300M", 3 * 10**8),
        ("4k", 4000),
        ("1.1T", 11 * 10**11),
    ],
)
def test_counts_may_have_units(text, count):
    assert (
        from_file(YAML.replace("tokens: 160", f"tokens: {text}, stop_after: 1")).settings["stages"][0][
            "tokens"
        ]
        == count
    )


def test_relative_paths_and_the_store_start_at_the_config():
    write_tokens("a [1]/data.jsonl", [[7] * 200])
    assert from_file(YAML.replace("data.jsonl", "'d*.jsonl'"), "a [1]/run.yaml").sources["no"].records == 1
    assert Path("a [1]/.planfeed/shards").is_dir()


def test_options_pass_down_unless_overridden():
    inputs = [{"files": "data.jsonl"}, {"files": "data.jsonl", "too_long": "split"}]
    sources = {"no": {"inputs": inputs, "too_long": "drop"}, "b": {"files": "data.jsonl", "shuffle": True}}
    settings = build_plan(
        VALUES | {"sources": sources, "too_long": "truncate", "shuffle": False}, None
    ).settings
    found = [
        (each["too_long"], own["shuffle"]) for own in settings["sources"].values() for each in own["inputs"]
    ]
    assert found == [("drop", False), ("split", False), ("truncate", True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seq_len", "seqlen", "run.yaml: seqlen: unknown key. Did you mean 'seq_len'?"),
        ("{files", "{shufle: false, files", "sources.no.shufle: unknown key. Did you mean 'shuffle'?"),
        (
            "{files: data.jsonl}",
            "{inputs: [{file: x}]}",
            "sources.no.inputs[0].file: unknown key. Did you mean 'files'?",
        ),
        ("tokens:", "token:", "stages[0].token: unknown key. Did you mean 'tokens'?"),
        ("seed: 10", "seed: 1\nseed: 2", "seed: this key is repeated"),
        ("{no: 1}", "{no: 1, no: 2}", "stages[0].mix.no: this key is repeated"),
        ("{no: 1}", "{non: 1}", "stages[0].mix.non: there is no such source. Did you mean 'no'?"),
        ("{no: 1}", "{no: -1}", "stages[0].mix.no: expected a number (at least 0), not '-1'"),
        ("{no: 1}", "{no: .nan}", "stages[0].mix.no: expected a number"),
        ("{no: 1}", "{no: 0}", "no source has a weight above 0"),
        ("seq_len: 8", "seq_len: 8.5", "seq_len: expected a whole number"),
        ("seed: 10", f"seed: {'0' * 400}7", "seed: expected a whole number"),
        ("seq_len: 8", "seq_len: true", "seq_len: expected a whole number"),
        ("seq_len: 8", "seq_len: 1,024", "seq_len: expected a whole number"),
        ("seq_len: 8", "seq_len:", "not null"),
        ("seq_len: 8", "", "`seq_len` is missing"),
        ("seed: 10", "packing: bestfit", "packing: 'bestfit' is unknown. Did you mean 'best_fit'?"),
        ("seed: 10", "order_version: 3", "order_version: '3' is unknown"),
        ("seed: 10", "shuffle: 100", "shuffle: expected true or false or {window: ...}"),
        ("seed: 10", "mesh: {dp: 3}", "2 does not split over the mesh's 3 data ranks"),
        ("seed: 10", "repeat: 2", "repeat: this key has no default"),
        ("seed: 10", "mesh: {fsdp: 2}\nchecks: {max_imbalance: 1.1}", "`mesh` needs a `dp`"),
        ("seed: 10", "mesh: {}", "mesh: it is empty"),
        ("seed: 10", "micro_batch_size: 3", "micro_batch_size 3 does not divide the 2 rows"),
        ("seed: 10", "align: 3", "does not divide `seq_len`"),
        ("seed: 10", "holdout: {val: 0.5, test: 0.5}", "nothing to train on"),
        ("seed: 10", "skip_steps: [1, 2]", "skip_steps[0]: expected a list of 2 items"),
        ("size: 2", "size: {start: 2, end: 5, increment: 2, every_steps: 1}", "do not arrive at 5"),
        ("tokens: 160", "tokens: 160, steps: 3", "`steps` and `tokens` exclude each other"),
        ("tokens: 160,", "", "a stage needs a length"),
        ("stages:\n", "stages:\n  - {steps: 1}\n", "stages[0].mix: each of several stages needs a mix"),
        ("stages:\n", "stages:\n  - {steps: 1, name: 2026, mix: {no: 1}}\n", "named '2026' too"),
        ("data.jsonl", "data.jsonl, repeat: 2, choose: 3", "`repeat` and `choose` exclude each other"),
        ("data.jsonl", "[data.jsonl, ./data.jsonl]", "listed twice"),
        ("data.jsonl", "[]", "sources.no.files: the list is empty"),
        ("data.jsonl", "dta.jsonl", "sources.no.files: no file matches"),
        ("\n  no: {files: data.jsonl}", " {}", "sources: there are none"),
        ("  no: {", "\tno: {", "run.yaml, line 6: not valid YAML"),
        ("seed: 10", "seed: !!python/object/apply:os.getcwd []", "line 2: not valid YAML"),
        ("seed: 10", "seed: &a [*a]", "not valid YAML"),
        ("seed: 10", "tokenizer: Bytes", "Did you mean `bytes`"),
        ("seed: 10", "tokenizer: bytes.", "Did you mean `bytes`"),
        ("seed: 10", "epochs: 3", "belongs to a stage: `stages: {epochs: N}`"),
        ("data.jsonl", "data.jsonl, prompt: {q}, response: a", "with braces or a colon needs quotes"),
        (YAML, "", "run.yaml is empty"),
        (YAML, "# to come", "expected keys and values, not null"),
        ("seed: 10", "seed:\xa010", "Line 2 has a no-break space"),
        (YAML, "[" * 5000, "cannot be read as a config"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_config_gives_the_place_and_the_remedy(old, new, message):
    assert old in YAML
    with pytest.raises(PlanfeedError) as failure:
        from_file(YAML.replace(old, new))
    assert message in str(failure.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"seed": 1, "seed": 2}', "repeated"), ('{\n"seed": 1,}', "line 2"), (b"{\xe9}", "UTF-8")],
)
def test_wrong_json_is_explained(content, message):
    with pytest.raises(PlanfeedError, match=message):
        from_file(content, "run.json")


@pytest.mark.parametrize(
    "change",
    [
        lambda number: {"seed": number},
        lambda number: {"seed": [number]},
        lambda number: {"seed": Fraction(1, number)},
        lambda number: {"drop_last": number},
        lambda number: {"packing": -number},
        lambda number: {"packing": [number]},
        lambda number: {"drop_last": {"a": number}},
        lambda number: {"tokenizer": number},
        lambda number: {"mix": {number: 1}},
        lambda number: {"template_kwargs": {"a": [number]}},
        lambda number: {"storage": {"timeout": number}},
    ],
)
def test_a_number_that_python_will_not_print_is_a_wrong_value_like_any_other(change):
    config = {"sources": {"a": "data.jsonl"}, "seq_len": 8, "global_batch_size": 2}
    with pytest.raises(PlanfeedError, match=f"^{next(iter(change(1)))}"):
        build_plan(config | change(10**5000), None)


def test_the_total_of_the_progress_is_the_steps_that_are_kept():
    reports = []
    config = {"sources": {"a": "data.jsonl"}, "seq_len": 8, "global_batch_size": 2, "stages": {"steps": 10}}
    config["skip_steps"] = [[3, 6], [1, 4], [4, 5], [9, 10]]
    build_plan(config, None, progress=lambda *report: reports.append(report))
    assert [report for report in reports if report[0] == "plan"][-1] == ("plan", 4, 4)
