"""A Hugging Face `Trainer` that reads a plan."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from planfeed.executor.batch import Batch
from planfeed.executor.collate.outputs import ENCODER_DECODER_OUTPUTS, default_outputs
from planfeed.executor.torch import TorchLoader
from planfeed.executor.torch.conventions import IGNORED
from planfeed.executor.torch.device import Transfer
from planfeed.formats.common.values import names_in
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import PathLike, read_manifest
from planfeed.formats.plan.manifest import Manifest, micro_batch_size_for

__all__ = ["PlanTrainer"]

_LOSS_WEIGHT = "planfeed_loss_share"  # `_TrainingLoader` adds this key, and `_weighted` removes it.


class PlanTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose steps are the plan's, with the loss averaged over each step's targets.

    Args:
        plan: The plan's folder, in place of `train_dataset`.
        eval_plan: An evaluation plan's folder, in place of `eval_dataset`.
        loader_options: More arguments for both plans' loaders, such as `store` or `io`. The keys in
            `extra_outputs` reach `compute_loss`, and the model only if its `forward` names them.
    """

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        *arguments: Any,
        plan: PathLike,
        eval_plan: PathLike | None = None,
        loader_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not all(hasattr(Trainer, name) for name in ("loss_is_scaled_for_ga", "get_resumed_dataloader")):
            raise PlanfeedError("This transformers lacks hooks that PlanTrainer needs. Upgrade to 5.27.")
        if eval_plan is not None:
            if options.get("eval_dataset") is not None:
                raise PlanfeedError("Pass eval_plan= or eval_dataset=, not both.")
            options["eval_dataset"] = os.fspath(eval_plan)
        super().__init__(*arguments, **options)
        if self.train_dataset is not None:
            raise PlanfeedError("PlanTrainer reads plan=, and would ignore train_dataset=. Leave that out.")
        self._plan = plan
        self._loader_options = dict(loader_options or {})
        self._hidden_from_model = _not_taken_by(self.model, self._loader_options.get("extra_outputs") or ())
        self._ranks = self.args.world_size // self.get_tp_size()
        self.add_callback(PlanPosition)
        # Wrapped and not overridden, so that a subclass's own loss is weighted too.
        self.compute_loss = partial(_weighted, self.compute_loss)  # type: ignore[method-assign]
        self.args.average_tokens_across_devices = False  # Our weights do it, with no collective.
        self.get_train_dataloader()  # Refuse wrong settings now, and not after more set-up.

    def get_train_dataloader(self) -> TorchLoader:
        """Return the loader without accelerate's `prepare`, which would shard this rank's batches again."""
        manifest = self._manifest(self._plan)
        _check_settings(self, manifest)
        rows = self.args.per_device_train_batch_size
        count = self.args.gradient_accumulation_steps
        sizes = _batch_sizes(manifest)
        if len(sizes) == 1:
            _check_batch(sizes[0], rows, count, self._ranks)
            return self._loader(_TrainingLoader, self._plan, rows)
        loader = self._loader(_TrainingLoader, self._plan, None)
        _check_varying_batch(loader, rows, count)
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(given, str) and isinstance(self.eval_dataset, dict):
            given = self.eval_dataset[given]
        if not isinstance(given, str | Path):
            return super().get_eval_dataloader(eval_dataset)
        if self.args.batch_eval_metrics:
            raise PlanfeedError("batch_eval_metrics needs accelerate's own loader. Turn it off.")
        # The result is the same for any batch size, so take the nearest one that fits.
        share = math.gcd(*(-(-size // self._ranks) for size in _batch_sizes(self._manifest(given))))
        rows = micro_batch_size_for(share, self.args.per_device_eval_batch_size)
        return self._loader(_EvaluationLoader, given, rows)

    def get_resumed_dataloader(self, dataloader: TorchLoader, num_batches: int) -> TorchLoader:
        dataloader.seek(batch=num_batches)
        return dataloader

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        taken = {name: value for name, value in inputs.items() if name not in self._hidden_from_model}
        return super().compute_loss(model, taken, *arguments, **options)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _TrainingLoader):
            return dataloader.rows
        return int(super().num_examples(dataloader))

    def _manifest(self, plan: PathLike) -> Manifest:
        return read_manifest(plan, self._loader_options.get("storage"))

    def _loader(self, kind: type["_TrainingLoader"], plan: PathLike, rows: int | None) -> TorchLoader:
        layout = self._manifest(plan).layout
        if layout.fields:
            raise PlanfeedError(f"{plan} is a plan of fields, and PlanTrainer takes tokens. Use TorchLoader.")
        # Either form leaves out the plan's `batch_columns`, unless `extra_outputs` asks for them.
        form: dict[str, Any] = {"trainer": "transformers"}
        if not layout.is_packed:
            form = {"outputs": default_outputs(ENCODER_DECODER_OUTPUTS)}
        return kind(
            plan,
            device=self.args.device,
            data_rank=self.args.process_index // self.get_tp_size(),
            data_parallel_size=self._ranks,
            micro_batch_size=rows,
            uneven="pad" if kind is _EvaluationLoader else "error",
            **form | self._loader_options,
        )


class PlanPosition(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the loader's state in trainer_state.json, so that a resume on other data is refused.

    Checkpoints hold it under the name of this class, which therefore must not change.
    """

    position: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"position": self.position}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if not state.global_step:
            return
        saved = state.stateful_callbacks.get(type(self).__name__)
        if saved is None:
            raise PlanfeedError(
                f"The checkpoint of step {state.global_step:,} is not from a PlanTrainer, so it has no place "
                "in the plan. Load its weights with from_pretrained, and start a new run."
            )
        self.position = saved["attributes"]["position"]
        objects["train_dataloader"].load_state_dict(self.position)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.position = objects["train_dataloader"].state_dict()


class _TrainingLoader(TorchLoader):
    """Adds each batch's count of targets, and the weight of their mean loss."""

    @property
    def rows(self) -> int:
        return self._plan.manifest.rows

    def _scale(self, batch: Batch) -> float:
        return batch.loss_scale

    def _transfer(self, batch: Batch) -> Transfer:
        targets = int(np.count_nonzero(batch["labels"] != IGNORED))
        batch[_LOSS_WEIGHT] = targets, targets * self._scale(batch)
        return super()._transfer(batch)


class _EvaluationLoader(_TrainingLoader):
    def _scale(self, batch: Batch) -> float:
        """A weight that turns the Trainer's mean over batches and ranks into the mean over all targets."""
        return len(self) * self.topology.data_parallel_size / max(self._plan.manifest.targets, 1)


def _weighted(
    compute_loss: Callable[..., Any],
    model: Any,
    inputs: dict[str, Any],
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    """Call `compute_loss` for a batch's mean loss, and weight it by the batch's share of the targets."""
    if _LOSS_WEIGHT not in inputs:
        return compute_loss(model, inputs, return_outputs, num_items_in_batch=num_items_in_batch)
    targets, weight = inputs.pop(_LOSS_WEIGHT)
    # Some models divide by `num_items_in_batch` and some ignore it. With this value, both give the mean.
    result = compute_loss(model, inputs, return_outputs, num_items_in_batch=max(targets, 1))
    mean = result[0] if return_outputs else result
    loss = (mean if targets else mean.nan_to_num()) * weight
    return (loss, result[1]) if return_outputs else loss


def _not_taken_by(model: Any, extra_outputs: object) -> set[str]:
    """The extra outputs that a model's `forward` does not name. Its `**kwargs` would pass them to layers."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside a PEFT model
    return set(names_in("extra_outputs", extra_outputs)) - inspect.signature(base.forward).parameters.keys()


def _batch_sizes(manifest: Manifest) -> list[int]:
    return sorted({run.global_batch_size for stage in manifest.stages for run in stage.spans})


def _check_settings(trainer: Trainer, manifest: Manifest) -> None:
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
    if trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise PlanfeedError(
            "PlanTrainer does not work with the Trainer's context or sequence parallelism. Turn that off, or "
            "use TorchLoader(context_split=...) in a loop of your own."
        )


def _check_batch(size: int, rows: int, count: int, ranks: int) -> None:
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


def _check_varying_batch(loader: TorchLoader, rows: int, count: int) -> None:
    """Check a plan whose steps vary in size. The Trainer needs equally many batches in every step."""
    counts = set()
    for stage in loader.stages:
        step = stage.first_step
        for run in stage.spans:
            counts.add(loader.micro_steps(step))
            step += run.steps
    if len(counts) > 1:
        raise PlanfeedError(
            f"The plan's steps have from {min(counts)} to {max(counts)} batches on each rank, and the "
            "Trainer needs one number. Plan with each stage's `micro_batch_size` in proportion to its "
            "`global_batch_size`, or with none."
        )
    planned_rows = loader.shape_of(0)[0]
    planned_count = counts.pop()
    if rows != planned_rows or count != planned_count:
        raise PlanfeedError(
            f"The plan's steps vary in size, so it sets the batches. Pass per_device_train_batch_size="
            f"{planned_rows} and gradient_accumulation_steps={planned_count}, as in its first step, not "
            f"{rows} and {count}."
        )
