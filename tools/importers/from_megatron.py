"""Translating the arguments of a Megatron-LM pre-training run."""

import math
import re
from collections.abc import Mapping
from typing import Any

from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.planner.config.schema import Name, Number, Size, exact
from planfeed.tools.importers.megatron_batches import RAMP, SCHEDULE, batch_sizes, words_of
from planfeed.tools.importers.shell import HOLE, commands
from planfeed.tools.importers.their_settings import REQUIRED, Theirs, Unknown, read_plain
from planfeed.tools.importers.translation import NEW_ORDER, NOT_DATA, ONLY_SPEED, Translation, names_for

_LISTS = ("--data-path", "--train-data-path", "--split", RAMP, SCHEDULE)
_BLENDS = ("--data-path", "--train-data-path", "--data-args-path", "--per-split-data-args-path")
_SHAPE = ("--seq-length", "--encoder-seq-length", "--micro-batch-size", "--global-batch-size")
_FLAG = re.compile(r"(--[A-Za-z][\w-]*)(?:=(.*)|(\0.*))?", re.DOTALL)
_OTHER_SCRIPT = re.compile(r"\bpretrain_(bert|t5|ict|retro|vlm|vision\w*)\.py$")
_WEIGHT = re.compile(r"[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
_REASONS = {
    "--(valid|test)-data-path|--eval-.*": "Evaluation needs a plan of its own.",
    "--tokenizer-.*|--tiktoken-.*|--vocab-.*|--merge-file": "The files hold token ids already.",
    "--reset-(position-ids|attention-mask)": "`position_ids` and `cu_seqlens` always restart at a document.",
    "--eod-mask-loss": "No document's first token is ever a target.",
    "--data-cache-path|--data-impl|--num-workers|--no-mmap-bin-files|--num-dataset-builder-threads|"
    "--no-create-attention-mask-in-dataloader": ONLY_SPEED,
    "--dataloader-type": "Use `--dataloader-type external`, and hand Megatron the Loader.",
    "--expert-.*parallel-size": "Expert parallelism does not change which rows a rank reads.",
    "--sft.*|--fim-.*|--mask-prob|--short-seq-prob|--decoder-seq-length|--.*batch-size-schedule": (
        "It changes the batches, and is not carried over: the config is for plain GPT pre-training."
    ),
    "--(num-(layers|attention|query|experts)|hidden|ffn|kv|moe|lr|min-lr|adam|weight-decay|clip|init|log|save|"
    "load|fp16|bf16|fp8|tensorboard|wandb|master|nnodes|nproc|node-rank|rdzv|attention|max-position|"
    "position-emb|rotary|norm|swiglu|untie|recompute|overlap|distributed|use-(flash|distributed|mcore)|"
    "sequence-parallel|group-query|disable-bias|transformer|ckpt|optimizer).*": NOT_DATA,
}


def translate(
    out: Translation, steps: int | None, variables: Mapping[str, str], world_size: int | None
) -> dict[str, Any]:
    theirs = Theirs(_arguments(out, variables))
    if "--mock-data" in theirs and not any(flag in theirs for flag in _BLENDS):
        raise theirs.error("--mock-data", "there is no data to plan. Give the arguments a --data-path.")
    length = "--encoder-seq-length" if "--encoder-seq-length" in theirs else "--seq-length"
    mesh = _mesh(out, theirs, world_size)
    micro = theirs.take("--micro-batch-size", Size, REQUIRED)
    seq_len = theirs.take(length, Size, REQUIRED)
    size, stages = batch_sizes(out, theirs, seq_len, micro * mesh["dp"] if mesh else None, steps)
    config = {
        "seed": theirs.take("--seed", Number, 1234),
        "seq_len": seq_len,
        "global_batch_size": size,
        "micro_batch_size": micro,
        **({"mesh": mesh} if mesh else {}),
        "packing": "concat",
        **_holdout(out, theirs),
        **_blend(out, theirs),
        "stages": stages,
    }
    out.note("--seed", NEW_ORDER)
    out.note(
        length,
        "Megatron reads one token more for a row's last label, and by default attends and predicts across "
        "documents. Here each piece of a document is a segment, whose first token is no target.",
    )
    out.note_unread(theirs, _REASONS)
    return config


def _arguments(out: Translation, variables: Mapping[str, str]) -> dict[str, Any]:
    """Each flag's value, from a script, a list of arguments, or keys and values."""
    if out.file.suffix.lower() not in (".yaml", ".yml", ".json"):
        return _script_arguments(out, variables)
    if variables:
        raise PlanfeedError(f"--set gives the variables of a script, and {out.file} is none. Edit it.")
    values = read_plain(out.file)
    if not isinstance(values, list):
        return _flattened(values)
    items = (item.split() if item.startswith("--") else [item] for item in map(str, values))
    return _flags(out, [word for words in items for word in words])


def _script_arguments(out: Translation, variables: Mapping[str, str]) -> dict[str, Any]:
    with explaining("read", out.file):
        text = out.file.read_text("utf-8-sig", "surrogateescape")
    found = [words for words in commands(text, variables) if words[0] not in ("echo", "printf")]
    if re.search(r"\$\{?[@*]", text) and not variables.keys() & {"@", "*"}:
        out.note("$@", "Taken as empty. --set @=ARGUMENTS gives what the script is called with.")
    if any(words[0] in ("source", ".") for words in found):
        out.note("source", "Other scripts are not read. --set NAME=VALUE gives what they set.")
    launches = [words for words in found if any(word.startswith(_SHAPE) for word in words)]
    if not launches:
        raise PlanfeedError(
            f"No command in {out.file} has --seq-length or --micro-batch-size. Give the one that has."
        )
    if launches[0][0].startswith("--"):  # A bare list may have an argument or a value a line.
        launches = [[word for words in found for word in words]]
    first, *others = (_flags(out, words) for words in launches)
    for other in others:
        for flag in [flag for flag in first | other if first.get(flag) != other.get(flag)]:
            first[flag] = Unknown("the script's commands differ in it. Keep the one command that you mean.")
    return first


def _flattened(values: object) -> dict[str, Any]:
    """Keys such as `seq_length` as flags. Megatron's YAML nests them in groups, which are ignored."""
    if not isinstance(values, dict):
        raise PlanfeedError("The file: expected a list of arguments, or keys and values.")
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flag = "--" + key.lstrip("-").replace("_", "-")
        for name, leaf in (_flattened(value) if isinstance(value, dict) else {flag: value}).items():
            if leaf is not None and leaf is not False:
                is_clash = flat.get(name, leaf) != leaf
                flat[name] = Unknown("it has two values. Keep one.") if is_clash else leaf
                if isinstance(leaf, str) and "${" in leaf:
                    flat[name] = Unknown("it refers to another value. Write it out.")
    return flat


def _flags(out: Translation, words: list[str]) -> dict[str, Any]:
    """Each flag's value in a command's words. As in argparse, the last of a repeated flag wins."""
    lists: dict[str, list[str]] = {}
    flag = ""
    for word in words:
        if other := _OTHER_SCRIPT.search(word):
            raise PlanfeedError(
                f"{other[0]} makes samples of its own kind, and the importer writes only the rows of "
                "pretrain_gpt.py. Write this config by hand."
            )
        if match := _FLAG.fullmatch(word):
            flag = match[1].replace("_", "-")
            lists[flag] = [value for value in match.groups()[1:] if value is not None]
        elif flag and (flag in _LISTS or not lists[flag]):
            lists[flag].append(word)
        if (hole := HOLE.fullmatch(word)) and hole[1]:
            out.note(f"${hole[1]}", "Unknown, and so is any argument in it. Use --set if that matters.")
    flags: dict[str, Any] = {}
    for flag, values in lists.items():
        if hole := HOLE.search(" ".join(values)):
            flags[flag] = Unknown(
                f"it depends on ${hole[1]}, which only a run would tell. Give --set {hole[1]}=VALUE."
                if hole[1]
                else "it depends on a command or the like, which is not run. Give its variable with --set."
            )
        else:
            flags[flag] = values if flag in _LISTS else values[0] if values else True
    return flags


def _mesh(out: Translation, theirs: Theirs, world_size: int | None) -> dict[str, int] | None:
    """The mesh in Megatron's order of ranks, or None if the number of ranks is unknown."""
    flags = {
        "pp": "--pipeline-model-parallel-size",
        "cp": "--context-parallel-size",
        "tp": "--tensor-model-parallel-size",
    }
    sizes = {name: theirs.take(flag, Size, 1) for name, flag in flags.items()}
    try:
        launched = theirs.take("--nproc-per-node", Size, REQUIRED) * theirs.take("--nnodes", Size, 1)
    except PlanfeedError:  # The launcher or the scheduler decides.
        launched = None
    world_size = world_size or launched
    if not world_size:
        key_paths = ", ".join(flag for flag in flags.values() if flag in theirs) or "--nproc-per-node"
        out.note(key_paths, "The number of ranks is unknown, so there is no `mesh`. --world-size N gives it.")
        return None
    sizes["dp"], spare = divmod(world_size, math.prod(sizes.values()))
    if spare:
        raise PlanfeedError(
            f"The parallel sizes need a multiple of {math.prod(sizes[name] for name in flags)} ranks, and "
            f"there are {world_size}. Give --world-size N."
        )
    outer = ("dp", "pp") if theirs.take("--use-tp-pp-dp-mapping", bool) else ("pp", "dp")
    return {name: sizes[name] for name in (*outer, "cp", "tp") if sizes[name] > 1 or name == "dp"}


def _holdout(out: Translation, theirs: Theirs) -> dict[str, Any]:
    if "--split" not in theirs:
        return {}
    parts = [
        exact(float(part))
        for part in re.findall(r"\d+\.?\d*|\.\d+", " ".join(map(str, words_of(theirs, "--split"))))
    ]
    if not 1 <= len(parts) <= 3 or not parts[0]:
        raise theirs.error("--split", "expected the shares of training, validation and test, such as 98,1,1.")
    shares = {
        name: float(part / sum(parts))
        for name, part in zip(("valid", "test"), parts[1:], strict=False)
        if part
    }
    if not shares:
        return {}
    out.note(
        "--split",
        "Megatron holds out the end of each file, and planfeed documents chosen by a hash. So a model that "
        "either has trained has seen the other's held-out data. `planfeed plan --holdout valid` plans ours.",
    )
    return {"holdout": shares}


def _blend(out: Translation, theirs: Theirs) -> dict[str, Any]:
    """The sources and their mix, from a list of file prefixes that may each follow a weight."""
    given = [flag for flag in _BLENDS if flag in theirs]
    if len(given) != 1:
        raise PlanfeedError(
            f"Expected one of {', '.join(_BLENDS)}, and found {' and '.join(given) or 'none'}."
        )
    (flag,) = given
    words = list(map(str, _listed_in_file(out, theirs, flag) if "args" in flag else words_of(theirs, flag)))
    if not words:
        raise theirs.error(flag, "it names no data.")
    if len(words) % 2 or not all(map(_WEIGHT.fullmatch, words[::2])):
        # Without weights Megatron mixes by size, as does one source that has all the files.
        files = [out.path(f"{prefix}.idx", flag) for prefix in words]
        return {"sources": {"data": {"files": files}}, "mix": {"data": 1}}
    files = [out.path(f"{prefix}.idx", flag) for prefix in words[1::2]]
    names = names_for([file.removesuffix(".idx") for file in files])
    weights = Theirs(dict(zip(names, words[::2], strict=True)), flag)
    return {
        "sources": {name: {"files": file} for name, file in zip(names, files, strict=True)},
        "mix": {name: weights.take(name, float) for name in names},
        "mix_by": "rows",
    }


def _listed_in_file(out: Translation, theirs: Theirs, flag: str) -> list[Any]:
    name = theirs.take(flag, Name)
    if not (path := out.find(name)):
        raise theirs.error(flag, "its file, which lists the data, is not here. Run where the job does.")
    if flag == "--data-args-path":
        with explaining("read", path):
            return path.read_text("utf-8-sig", "surrogateescape").split()
    out.note(flag, "Only `train` is used. Evaluation needs a plan of its own.")
    return words_of(Theirs(read_plain(path), str(path)), "train")
