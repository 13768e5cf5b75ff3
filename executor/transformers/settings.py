"""The trainer's settings that contradict a plan: some are refused, and some only have no effect."""

import warnings
from collections.abc import Mapping
from typing import Any

from planfeed.executor.torch import TorchLoader
from planfeed.executor.torch.accumulation import batches_in_each_step
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import PathLike
from planfeed.formats.plan.manifest import Manifest, micro_batch_size_for

# Settings and arguments of the Trainer and of TRL that a plan overrides, each with the config's key for it.
_OVERRIDDEN = {
    "assistant_only_loss": "messages",
    "chat_template_path": "chat_template",
    "completion_only_loss": "response",
    "data_collator": "packing",
    "data_seed": "seed",
    "dataloader_drop_last": "drop_last",
    "dataset_text_field": "text",
    "eos_token": "eos",
    "eval_packing": "packing",
    "formatting_func": "preprocess",
    "group_by_length": "packing",
    "max_length": "seq_len",
    "packing": "packing",
    "shuffle_dataset": "shuffle",
    "train_sampling_strategy": "shuffle",
    "truncation_mode": "too_long",
}


def batch_sizes(manifest: Manifest) -> list[int]:
    return sorted({run.global_batch_size for stage in manifest.stages for run in stage.spans})


def fit_to_plan(args: Any, manifest: Manifest, ranks: int) -> None:
    """Make a trainer's default settings go once through the plan's steps."""
    share = max(manifest.stages[0].spans[0].global_batch_size // ranks, 1)
    rows = micro_batch_size_for(
        share, manifest.stages[0].micro_batch_size or args.per_device_train_batch_size
    )
    args.num_train_epochs = 1
    args.per_device_train_batch_size = rows
    args.gradient_accumulation_steps = share // rows


def warn_of_overridden(args: Any, keywords: Mapping[str, Any], manifest: Manifest) -> None:
    """Name the settings and constructor's keywords that were given, and do nothing to the plan's batches."""
    given = {name: getattr(args, name, keywords.get(name)) for name in _OVERRIDDEN}
    if all(stage.seq_len == given["max_length"] for stage in manifest.stages):
        del given["max_length"]
    ignored = [
        f"{name} (see `{_OVERRIDDEN[name]}`)"
        for name, value in given.items()
        if value not in (None, getattr(type(args), name, None))  # A dataclass keeps its defaults there.
    ]
    if ignored and args.process_index == 0:
        warnings.warn(
            "The plan has decided its tokens, targets and order, so these do not change its batches: "
            f"{', '.join(ignored)}. Check those keys in the plan's config, and leave these out.",
            stacklevel=3,
        )


def check_layout(plan: PathLike, manifest: Manifest, *, takes_pairs: bool) -> None:
    layout = manifest.layout
    if layout.fields:
        raise PlanfeedError(f"{plan} is a plan of fields, and the Trainer takes tokens. Use TorchLoader.")
    if takes_pairs and not layout.one_pair_a_row:
        raise PlanfeedError(
            f"This trainer takes one preference pair a row, which {plan} does not have. Plan with "
            "`layout: preference` and `packing: none`."
        )
    if layout.holds_pairs and not takes_pairs:
        raise PlanfeedError(
            f"{plan} is a plan of preference pairs, and this trainer would learn the rejected answers too. "
            "Use with_plan(DPOTrainer) or with_plan(RewardTrainer), or TorchLoader in a loop of your own."
        )


def check_no_dataset(train_dataset: object) -> None:
    if train_dataset is not None:
        raise PlanfeedError("The trainer reads plan=, and would ignore train_dataset=. Leave that out.")


def check_evaluation(trainer: Any, *, takes_pairs: bool) -> None:
    """Refuse the settings under which an evaluation cannot read a plan."""
    if trainer.args.batch_eval_metrics:
        raise PlanfeedError("batch_eval_metrics needs accelerate's own loader. Turn it off.")
    if getattr(trainer.args, "predict_with_generate", False):
        raise PlanfeedError("predict_with_generate needs an ordinary eval_dataset=, and not a plan.")
    if takes_pairs and trainer.compute_metrics is not None:
        raise PlanfeedError(
            "compute_metrics needs equally many pairs in every batch, and a plan's last batches have fewer. "
            "Leave it out, as TRL logs accuracies and margins itself, or give an ordinary eval_dataset=."
        )


def check_settings(trainer: Any, manifest: Manifest) -> None:
    """Refuse the Trainer's settings that would change the plan's steps."""
    args = trainer.args
    if args.max_steps > manifest.steps:
        raise PlanfeedError(
            f"max_steps is {args.max_steps:,}, and the plan has {manifest.steps:,} steps. Lower it, or plan "
            "a longer run."
        )
    if args.max_steps <= 0 and args.num_train_epochs > 1:
        raise PlanfeedError(
            f"num_train_epochs is {args.num_train_epochs:g}, which would repeat the plan in the same order. "
            "Set num_train_epochs=1, and give the plan's stage as many `epochs` as you want."
        )
    if args.ignore_data_skip:
        raise PlanfeedError(
            "ignore_data_skip would lose the place in the plan. Turn it off: a resume is free."
        )
    if args.auto_find_batch_size:
        raise PlanfeedError("auto_find_batch_size would change the size of the plan's steps. Turn it off.")
    if args.n_gpu > 1:
        raise PlanfeedError(
            f"One process cannot split a flattened batch over {args.n_gpu} GPUs. Start the job with torchrun."
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if getattr(parallelism, "cp_size", 1) * getattr(parallelism, "sp_size", 1) > 1:
        raise PlanfeedError(
            "with_plan does not work with the Trainer's context or sequence parallelism. Turn that off, or "
            "use TorchLoader(context_split=...) in a loop of your own."
        )


def check_batch(size: int, rows: int, count: int, ranks: int) -> None:
    """Check that `count` batches of `rows` rows on each rank make a step of the plan's `size`."""
    if rows * count * ranks == size:
        return
    share, rest = divmod(size, ranks)
    if rest:
        remedy = f"Use a number of data ranks that divides {size}"
    else:
        fitting = micro_batch_size_for(share, rows)
        remedy = (
            f"Set per_device_train_batch_size={fitting} and gradient_accumulation_steps={share // fitting}"
        )
    raise PlanfeedError(
        f"The plan's steps have {size} rows, but per_device_train_batch_size x gradient_accumulation_steps "
        f"x data ranks is {rows} x {count} x {ranks} = {rows * count * ranks}. {remedy}, or plan again."
    )


def check_varying_batch(loader: TorchLoader, rows: int, count: int, ranks: int) -> None:
    """Check a plan whose steps vary in size. The Trainer needs equally many batches in every step."""
    planned_count = batches_in_each_step(loader)
    planned_rows = loader.stages[0].spans[0].global_batch_size // (ranks * planned_count)
    if rows != planned_rows or count != planned_count:
        raise PlanfeedError(
            f"The plan's steps vary in size, so it sets the batches. Pass per_device_train_batch_size="
            f"{planned_rows} and gradient_accumulation_steps={planned_count}, as in its first step, not "
            f"{rows} and {count}."
        )
