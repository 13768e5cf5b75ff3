"""The public names, defaults and keys of `--json`: none that was released may go or change."""

import ast
import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import click
import msgspec
import pytest
from support import ROOT, write_jsonl
from support.chats import chat, write_tokenizer
from support.commands import call
from support.preferences import plan_pairs, text_pairs

from planfeed import executor, formats, planner, tools
from planfeed.executor import torch
from planfeed.formats.common.decode import fields
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config import inputs
from planfeed.planner.config import run as config
from planfeed.tools.cli import cli

DOCS = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
WORDS_IN_CODE = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", DOCS, re.DOTALL))))
KEYS = {
    "top": config.Config,
    "source": config.Source,
    "shuffle": config.WindowShuffle,
    "input": inputs.Input,
    "file": inputs.FileEntry,
    "field": inputs.Field,
    "messages": inputs.ChatColumns,
    "stage": config.Stage,
    "ramp": config.Ramp,
    "exclude": config.Exclusion,
    "checks": config.Checks,
    "limits": inputs.Limits,
}
JSON_COMMANDS = [
    "preview run.yaml",
    "ingest run.yaml",
    "plan run.yaml --seed 2 -o other",
    "info plan",
    "info baked",
    "info preference",
    "show plan --step 0",
    "show preference --step 0",
    "plan chats.json -o turns",
    "show turns --step 0",
    "locate preference --file 0.jsonl",
    "locate plan --file web.jsonl",
    "locate plan --text order",
    "diff plan other",
    "verify plan --deep --trace trace",
    "bake plan -o baked-again",
    "bake plan -o baked-future --steps 1:",
    "info baked-future",
    "fetch baked --cache cache",
    "plan packed.json -o packed",
    "export packed --to xtuner -o packs",
    "import xtuner packs --order packs/order.npy --config packed.json -o imported",
]


def python_names():
    for module in formats, planner, executor, torch, tools:
        for name in module.__all__:
            yield from names_in(f"{module.__name__}.{name}", getattr(module, name))
    attributes = vars(executor.Batch)["__annotations__"].keys() - {"content_hash"}
    yield from (f"planfeed.executor.Batch.{name}" for name in attributes)
    attributes = executor.Loader._OWN_ATTRIBUTES
    yield from (f"planfeed.executor.Loader.{name}" for name in attributes if name[0] != "_")
    # Read and not imported, since transformers may be absent.
    source = "".join(path.read_text() for path in (ROOT / "executor/transformers").glob("*.py"))
    defined = {getattr(each, "name", ""): each for each in ast.parse(source).body}
    (init,) = (each for each in defined["_ReadsPlan"].body if getattr(each, "name", "") == "__init__")
    yield from (f"planfeed.executor.transformers.PlanTrainer({each.arg})" for each in init.args.kwonlyargs)
    for name in "keeps_records_apart", "with_plan":
        yield from (f"planfeed.executor.transformers.{name}({each.arg})" for each in defined[name].args.args)
    callbacks = ast.parse((ROOT / "executor/lightning.py").read_text()).body
    yield from (
        f"planfeed.executor.lightning.{each.name}" for each in callbacks if type(each) is ast.ClassDef
    )


def names_in(path, thing):
    yield path
    function = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if inspect.isfunction(function) and thing is not tools.OpenedPlan:  # Only `open_plan` makes one.
        for name, parameter in inspect.signature(function).parameters.items():
            if name not in ("self", "cls", "state_dict") and parameter.kind != parameter.VAR_KEYWORD:
                yield f"{path}({name})"
    if inspect.isclass(thing):
        for name, member in vars(thing).items():
            if not name.startswith("_"):
                yield from names_in(f"{path}.{name}", getattr(member, "__func__", member))


def config_keys():
    yield from (f"{place}: {key}" for place, kind in KEYS.items() for key in fields(kind))
    yield from (f"storage: {each.name}" for each in dataclasses.fields(Storage))


def flags(group=cli, path="planfeed"):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if isinstance(command, click.Group):
            yield from flags(command, f"{path} {name}")
        for option in (each for each in command.params if isinstance(each, click.Option)):
            yield from ((f"{path} {name} {flag}", option) for flag in option.opts)


def defaults():
    """Each default of an argument, a config key or a flag, as `name = value`."""
    functions = [planner.build_plan, planner.build_lock, tools.open_plan]
    for kind in executor.Loader, torch.TorchLoader, formats.Topology, tools.OpenedPlan:
        functions += [getattr(kind, name) for name in vars(kind) if name == "__init__" or name[0] != "_"]
    for function in filter(callable, filter(inspect.isroutine, functions)):
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.default is not parameter.empty and not callable(parameter.default):
                yield f"{function.__qualname__}({name}) = {parameter.default!r}"
    for place, kind in KEYS.items():
        for field in msgspec.structs.fields(kind):
            default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            if isinstance(default, bool | int | float | str | list | dict | None):
                yield f"{place}: {field.encode_name} = {default!r}"
    yield from (
        f"storage: {each.name} = {getattr(Storage(), each.name)!r}" for each in dataclasses.fields(Storage)
    )
    for name, option in flags():
        if isinstance(option.default, int | str) and not option.is_flag:
            yield f"{name} = {option.default!r}"


def keys_in(value, path):
    """The path of every key in some JSON. A source's name is written as `*`."""
    if isinstance(value, dict):
        for key, item in value.items():
            own = f"{path}.{'*' if key in ('web', 'chat', 'pile', 's', 's0') else key}"
            yield own
            yield from keys_in(item, own)
    elif isinstance(value, list):
        for item in value:
            yield from keys_in(item, f"{path}[]")


def json_keys():
    """The keys that each command's `--json` prints, for the run of the first release."""
    shutil.copytree(ROOT / "tests/released/1", ".", dirs_exist_ok=True)
    min(Path("trace").iterdir()).unlink()  # so that `verify` has a fault to report
    write_jsonl("pairs.jsonl", [{"tokens": [1, 2, 3, 4]}] * 2)
    write_jsonl("packed.json", [{"sources": {"s": "pairs.jsonl"}, "seq_len": 4, "global_batch_size": 1}])
    chats = {"files": write_jsonl("chats.jsonl", [{"messages": chat("q", "a")}]), "split_turns": True}
    shape = {"tokenizer": write_tokenizer("qwen"), "seq_len": 64, "global_batch_size": 1}
    write_jsonl("chats.json", [{"sources": {"s": chats}, **shape}])
    plan_pairs(text_pairs(2), output="preference")
    for command in JSON_COMMANDS:
        name, *arguments = command.split()
        answer = call(name, *arguments, *["--json"] * (name != "export"))
        assert answer.code in (0, 1), answer
        if name != "export":
            yield from keys_in(json.loads(answer.out), f"{name} ")


def pinned(name):
    return set((Path(__file__).parent / name).read_text().splitlines())


def test_no_released_name_has_gone():
    assert not pinned("public_names.txt") - {*python_names(), *config_keys(), *dict(flags())}


def test_no_released_default_has_changed():
    assert not pinned("public_defaults.txt") - set(defaults())


def test_no_released_key_of_json_has_gone():
    assert not pinned("public_json_keys.txt") - set(json_keys())


@pytest.mark.parametrize("names", [python_names, config_keys])
def test_each_name_is_in_the_docs(names):
    assert not [name for name in names() if re.findall(r"\w+", name)[-1] not in WORDS_IN_CODE]


def test_each_flag_has_help():
    assert not [name for name, option in flags() if not option.help]
