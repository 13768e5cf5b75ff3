"""Translating the `train_loader` of an LLM Foundry training YAML."""

import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

from planfeed.formats.errors import PlanfeedError
from planfeed.planner.config.schema import Count, Name, Number, Size
from planfeed.tools.importers.interpolation import interpolated
from planfeed.tools.importers.their_settings import REQUIRED, Theirs, read_plain
from planfeed.tools.importers.translation import NEW_ORDER, NOT_DATA, ONLY_SPEED, Translation

_BUILDERS = ("json", "csv", "parquet", "arrow")
_PAIR = {"prompt": "prompt", "response": "response"}
# Foundry's built-in preprocessors. Each has the data sets that it is registered for, and our keys that do
# the same, or None.
_REGISTERED = {
    "alpaca_preprocessing_function": (["tatsu-lab/alpaca"], None),
    "dolly_preprocessing_function": (["HuggingFaceH4/databricks_dolly_15k"], None),
    "p3_preprocessing_function": (["bigscience/P3"], {"prompt": "{inputs}:", "response": "targets"}),
    "muennighoff_tokenize_function": (["Muennighoff/P3", "Muennighoff/flan"], None),
    "shareGPT_format_preprocessor": (["teknium/OpenHermes-2.5"], {"messages": "conversations"}),
    "QA_format_preprocessor": (["math-ai/StackMathQA"], None),
    "messages_format_preprocessor": (["AI-MO/NuminaMath-CoT"], {"messages": "messages"}),
}
_REASONS = {
    "num_workers|pin_memory|prefetch_factor|persistent_workers|timeout|predownload|cache_limit|keep_zip|"
    "download_retry|download_timeout|num_proc|cache_dir|keep_in_memory": ONLY_SPEED,
    "shuffle_algo|shuffle_block_size|partition_algo|num_canonical_nodes": NEW_ORDER,
    "sampling_method|sampling_granularity": "A remainder is drawn anew each epoch, record by record.",
    "validate_hash": "The hashes in index.json are always checked.",
    "safe_load|trust_remote_code|allow_unsafe_types": "planfeed runs no code from a data set or a tokenizer.",
    "token|use_auth_token|storage_options": "Credentials are never copied into a config.",
    "max_leftover_bins_to_keep": "Packing loses no example.",
    "allow_pad_trimming|pad_to_longest": "Pass `trim=True` to the Loader.",
    "padding_side": "Pass it to the Loader.",
    "model_max_length": "`seq_len` alone limits a row.",
    "eos_token_id|bos_token_id": "`sequence_id` follows records, not token values, so documents that were "
    "joined into one sample count as one. Plan the documents themselves to keep them apart.",
    "mlm_probability": "planfeed does not mask tokens at random. Do that in the training loop.",
    "replication": "Give the config a `mesh`, in which ranks that share rows differ in `tp` or `cp`.",
    "eval_.*|device_eval_batch_size|icl_.*": "Evaluation needs a plan of its own, with `drop_last: false`.",
    "curriculum_learning|seq_length_warmup": "It changes the batches in mid-run. Write it as `stages`.",
    "model|optimizer|scheduler|gradient_clipping|.*_monitor|runtime_estimator|loggers|precision|"
    "fsdp_config|run_name|autoresume|progress_bar|log_.*|console_log_interval|python_log_level|save_.*|"
    "load_.*|dist_timeout|expandable_segments|max_split_size_mb": NOT_DATA,
}


def translate(out: Translation, steps: int | None, overrides: Mapping[str, str]) -> dict[str, Any]:
    values, referred = interpolated(read_plain(out.file), overrides)
    theirs = Theirs(values)
    if "train_loader" not in theirs:
        raise PlanfeedError(f"{out.file} has no `train_loader`. Give the YAML of a training run.")
    loader = theirs.section("train_loader")
    data = loader.section("dataset")
    is_text = loader.take("name", Literal["finetuning", "text"], REQUIRED) == "text"
    seed = theirs.take("seed", Number, 0)
    config: dict[str, Any] = {
        "seed": data.take("shuffle_seed", Number, seed),
        "seq_len": data.take("max_seq_len", Size, REQUIRED),
        "global_batch_size": theirs.take("global_train_batch_size", Size, REQUIRED),
        **_micro_batch(out, theirs),
        **_tokenizer(out, theirs),
        "shuffle": data.take("shuffle", bool, False),
        "drop_last": loader.take("drop_last", bool, False),
        "too_long": "truncate",
        **(_text(out, data) if is_text else _fine_tuning(out, data)),
    }
    if config["shuffle"]:
        out.note(data.key_path("shuffle"), NEW_ORDER)
    if "hf_name" in data:
        config["sources"] = {"data": _named_data(out, data)}
        epoch = None
    else:
        epoch = _add_streams(out, data, config, is_text=is_text)
    config["stages"] = [_length(out, theirs, config, steps, epoch)]
    if "max_seq_len" in theirs and theirs.take("max_seq_len", Size) != config["seq_len"]:
        out.note("max_seq_len", f"It differs from {data.key_path('max_seq_len')}, which decides `seq_len`.")
    for key in "algorithms", "callbacks":  # Some of these change the data, so each gets a note.
        theirs.section(key)
    used = "|".join(map(re.escape, sorted(referred | {"variables"})))
    out.note_unread(theirs, _REASONS | {used: "Used only where `${...}` refers to it."})
    return config


def _micro_batch(out: Translation, theirs: Theirs) -> dict[str, int]:
    size = theirs.take("device_train_microbatch_size", Size | str)
    if isinstance(size, int):
        return {"micro_batch_size": size}
    out.note("device_train_microbatch_size", "With no number, a batch is a rank's whole share of a step.")
    return {}


def _tokenizer(out: Translation, theirs: Theirs) -> dict[str, Any]:
    tokenizer = theirs.section("tokenizer")
    kwargs = tokenizer.section("kwargs")
    name = tokenizer.take("name", Name)
    if name in (None, "tiktoken"):
        out.note("tokenizer", "Text needs a `tokenizer`: a hub name, a folder or a tokenizer.json.")
        return {}
    return {"tokenizer": out.name_or_path(name, "tokenizer.name")} | kwargs.renamed(
        {"revision": ("tokenizer_revision", Name)}
    )


def _text(out: Translation, data: Theirs) -> dict[str, Any]:
    out.note(
        data.path, "As in Foundry, a sample is a row, cut to its length. `packing: best_fit` wastes less."
    )
    return {"packing": "none", "eos": False}


def _fine_tuning(out: Translation, data: Theirs) -> dict[str, Any]:
    is_packed = data.take("packing_ratio", float | str, 1) != 1
    if is_packed:
        out.note(
            data.key_path("packing_ratio"),
            "There is no ratio: rows are packed as full as they go, so a step may hold more examples.",
        )
    out.note(
        "tokenizer",
        "If it has no chat template, Foundry writes conversations in ChatML. For that, add "
        "`chat_template: chatml`.",
    )
    return {
        "layout": "decoder_only" if data.take("decoder_only_format", bool, REQUIRED) else "encoder_decoder",
        "packing": "best_fit" if is_packed else "none",
        "target_prompts": data.take("target_prompts", Name, "none").lower(),
        "target_responses": data.take("target_responses", Name, "last").lower(),
    }


def _named_data(out: Translation, data: Theirs) -> dict[str, Any]:
    """Our source for a data set that `hf_name` names."""
    name = data.take("hf_name", Name)
    split = data.take("split", Name, REQUIRED)
    if not re.fullmatch(r"[\w.-]+", split):
        raise data.error("split", f"planfeed takes whole splits, not {split!r}. Name one, and add `choose`.")
    kwargs = data.section("hf_kwargs")
    ours: dict[str, Any]
    if "data_files" in kwargs:
        if name not in _BUILDERS:
            raise kwargs.error("data_files", f"download those of {name}, and give them with `hf_name: json`.")
        ours = {"files": _data_files(out, kwargs, split)}
    elif name in _BUILDERS:
        folder = out.path(kwargs.take("data_dir", Name, REQUIRED), kwargs.key_path("data_dir"))
        ours = {"dataset": folder, "split": split}
    elif "data_dir" in kwargs and "name" in kwargs:
        raise kwargs.error(
            "name", "it and `data_dir` both choose a subset, and planfeed takes one. Keep one."
        )
    else:
        ours = {"dataset": out.name_or_path(name, data.key_path("hf_name")), "split": split}
        ours |= kwargs.renamed(
            {"data_dir": ("subset", Name), "name": ("subset", Name), "revision": ("revision", Name)}
        )
    return ours | _preprocessing(out, data, name)


def _data_files(out: Translation, kwargs: Theirs, split: str) -> list[str]:
    if kwargs.is_section("data_files"):
        by_split = kwargs.section("data_files")
        if split not in by_split:
            raise kwargs.error("data_files", f"it has no split {split!r}.")
        files = by_split.take(split, list[Name])
        for other in by_split:
            by_split.skip(other)
    else:
        files = kwargs.take("data_files", list[Name])
    folder = kwargs.take("data_dir", Name)
    return [out.path(f"{folder}/{each}" if folder else each, kwargs.key_path("data_files")) for each in files]


def _preprocessing(out: Translation, data: Theirs, name: str) -> dict[str, str]:
    """Our keys for `preprocessing_fn`, or for the function that Foundry registers for the data set."""
    given = data.take("preprocessing_fn", dict[str, Name] | Name)
    key_path = data.key_path("preprocessing_fn")
    if isinstance(given, dict):
        if given.keys() != _PAIR.keys():
            raise PlanfeedError(f"{key_path}: expected the keys `prompt` and `response`.")
        return given
    for function, (names, keys) in _REGISTERED.items():
        if (given or name) in (*names, f"llmfoundry.data.finetuning.tasks:{function}"):
            if keys is None:
                out.note(key_path, f"Foundry applies its {function}. Add a `preprocess` that does the same.")
            # Naming a pair makes planning fail until then. Otherwise it might train on a `text` column.
            return keys or _PAIR
    if given is None:
        return {}
    if ":" not in given:
        raise PlanfeedError(f"{key_path}: {given!r} is not one that Foundry registers. Give module:function.")
    out.note(key_path, "Planning will run it. Its module must be beside the config, or on Python's path.")
    return {"preprocess": given}


def _add_streams(out: Translation, data: Theirs, config: dict[str, Any], *, is_text: bool) -> int | None:
    """Add the streams to `config`, as sources and their mix.

    Returns None if an epoch is one pass over the data. Otherwise returns an epoch's samples, or 0 if unknown.
    """
    listed = data.section("streams")
    streams = {name: listed.section(name) for name in listed} or {"data": data}
    dtype = data.take("token_encoding_type", Name, "int64")
    inputs = {}
    counts = []
    for name, stream in streams.items():
        inputs[name], count = _stream(out, stream, dtype, is_text=is_text)
        counts.append(count)
    mix = {name: each.take("proportion", float) for name, each in streams.items() if "proportion" in each}
    epoch: int | None = data.take("epoch_size", Count)
    if mix and len(mix) < len(streams):
        raise data.error("streams", "some have a `proportion` and some have none. Give each one.")
    if (mix or epoch) and any(each.keys() & {"repeat", "choose"} for each in inputs.values()):
        raise data.error("streams", "`repeat` and `choose` go with neither `proportion` nor `epoch_size`.")
    method = data.take(
        "batching_method", Literal["random", "stratified", "per_stream", "device_per_stream"], "random"
    )
    if method == "stratified":
        out.note(data.key_path("batching_method"), "Shares hold to a row or two at each step.")
    elif method != "random":
        config["batching"] = "per_source"
        out.note(data.key_path("batching_method"), "Each whole step holds one source.")
    if mix or method != "random" or len(inputs) == 1:
        config["sources"] = inputs
    else:
        config["sources"] = {"data": {"inputs": list(inputs.values())}}
    if not mix:
        return epoch
    config |= {"mix": mix, "mix_by": "rows"}
    if config["packing"] != "none":
        out.note(data.key_path("streams"), "Proportions count packed rows here, and samples in Foundry.")
    return epoch or (sum(counts) if all(counts) else 0)


def _stream(out: Translation, stream: Theirs, dtype: str, *, is_text: bool) -> tuple[dict[str, Any], int]:
    """Our input for a stream, and its number of samples, which is 0 if index.json cannot be read."""
    split = stream.take("split", str)
    folders = {
        key: folder.rstrip("/") + (f"/{split}" if split else "")
        for key in ("remote", "local")
        if (folder := stream.take(key, str))
    }
    if not folders:
        raise PlanfeedError(f"{stream.path}: it names no data. Give `local`, `remote` or `hf_name`.")
    indexes = {key: path for key, folder in folders.items() if (path := out.find(f"{folder}/index.json"))}
    key = next(iter(indexes or folders))
    for other in folders.keys() - {key}:
        out.note(stream.key_path(other), f"The data is read from `{key}` alone, which must hold every shard.")
    ours: dict[str, Any] = {"files": out.path(folders[key], stream.key_path(key))}
    try:
        shards = json.loads(indexes[key].read_bytes())["shards"]
        samples = sum(int(shard["samples"]) for shard in shards)
        columns = dict(zip(shards[0]["column_names"], shards[0]["column_encodings"], strict=True))
    except (LookupError, OSError, TypeError, ValueError):
        samples = 0
        columns = {}
        pairs = (
            "" if is_text else " Columns `input_ids` and `labels` need `prompt: input_ids, response: labels`."
        )
        out.note(
            stream.key_path(key), f"Its index.json could not be read, so its columns are unchecked.{pairs}"
        )
    if not columns or "bytes" in map(columns.get, ("tokens", "input_ids")):
        ours["dtype"] = dtype
    if is_text and "text" in columns:
        ours["text"] = "text"
    elif not is_text and "turns" not in columns and "input_ids" in columns:
        ours |= {"prompt": "input_ids", "response": "labels"}  # Foundry's labels are the response's ids.
    return ours | stream.renamed({"repeat": ("repeat", float), "choose": ("choose", Count)}), samples


def _length(
    out: Translation, theirs: Theirs, config: Mapping[str, Any], steps: int | None, epoch: int | None
) -> dict[str, int]:
    """The stage's length, from `max_duration` or `steps`. `epoch` is what `_add_streams` returned."""
    if steps:
        out.note("max_duration", "--steps replaces it.")
        theirs.skip("max_duration")
        return {"steps": steps}
    written = str(theirs.take("max_duration", Count | str, "")).lower().replace("_", "")
    if not (match := re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) *(ba|ep|tok|sp|)", written)):
        raise theirs.error("max_duration", "expected a count of ba, ep, tok or sp. Give one, or --steps N.")
    count = math.ceil(Decimal(match[1]))
    unit = match[2] or "ep"
    size = config["global_batch_size"]
    if unit == "tok":
        out.note("max_duration", "Tokens are counted with padding here, and rounded up to whole steps.")
        return {"steps": -(-count // (size * config["seq_len"]))}
    if unit != "ep":
        return {"steps": count if unit == "ba" else -(-count // size)}
    if epoch is None:
        out.note("max_duration", "Steps run on across epochs, so `drop_last` concerns the last alone.")
        return {"epochs": count}
    if not epoch or config["packing"] != "none":
        raise theirs.error(
            "max_duration",
            "with `proportion` or `epoch_size`, an epoch's steps are known only for unpacked samples whose "
            "number is at hand. Give --steps N.",
        )
    out.note("max_duration", f"Written as steps, for epochs of {epoch:,} samples.")
    return {"steps": count * (epoch // size if config["drop_last"] else -(-epoch // size))}
