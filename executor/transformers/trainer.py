"""`with_plan`, which makes a Hugging Face `Trainer` read a plan."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from transformers import Trainer

from planfeed.executor.torch import TorchLoader
from planfeed.executor.transformers import settings
from planfeed.executor.transformers.isolation import IsolationCheck
from planfeed.executor.transformers.loaders import PairLoader, TokenLoader, TrainerLoader
from planfeed.executor.transformers.loss import weighted_loss
from planfeed.executor.transformers.position import PlanPosition
from planfeed.formats.common.values import names_in
from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.plan.directory import PathLike, read_manifest
from planfeed.formats.plan.manifest import Manifest, micro_batch_size_for


def with_plan(trainer: type) -> type[Any]:
    """Make a subclass of a `Trainer` whose steps are a plan's, with the loss averaged over each whole step.

    The subclass takes the trainer's arguments, without `train_dataset`, and those of `PlanTrainer`.
    """
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        raise PlanfeedError(
            f"with_plan takes a subclass of transformers' Trainer, not {brief(trainer)}. Call it as in "
            "with_plan(SFTTrainer)(model, args, plan=...)."
        )
    if trainer is Trainer:
        return PlanTrainer
    return trainer if issubclass(trainer, _ReadsPlan) else _subclass_of(trainer)  # type: ignore[arg-type]


@cache
def _subclass_of(trainer: type) -> type:
    """Put `_ReadsPlan` in front of the user's own classes, and the rest between those and the library's."""
    trainers = (each for each in trainer.__mro__ if issubclass(each, Trainer))
    stock = next(each for each in trainers if each.__module__.startswith(("transformers.", "trl.")))
    own = [] if trainer is stock else [trainer]
    adapters = []
    if stock.__module__.startswith("trl."):
        from planfeed.executor.transformers.trl import adapter_for  # It needs `datasets`, as TRL does.

        adapters = [adapter_for(stock)]
    bases = (_ReadsPlan, *own, *adapters, _HidesExtraOutputs, stock)
    return type(f"Plan{trainer.__name__}", bases, {"__module__": __name__, "__doc__": _ReadsPlan.__doc__})


class _ReadsPlan(Trainer):  # type: ignore[misc]
    """A `Trainer` whose steps are the plan's, with the loss averaged over each step's targets or pairs.

    Args:
        plan: The plan's folder, in place of `train_dataset`.
        eval_plan: An evaluation plan's folder, in place of `eval_dataset`.
        loader_options: More arguments for both plans' loaders, such as `store` or `io`. The keys in
            `extra_outputs` reach `compute_loss`, and the model only if its `forward` names them.
        loss_by_source: Log each source's cross-entropy too, as `loss/SOURCE` and `eval_loss/SOURCE`.
    """

    compute_loss: Callable[..., Any]

    def __init__(
        self,
        *arguments: Any,
        plan: PathLike,
        eval_plan: PathLike | None = None,
        loader_options: Mapping[str, Any] | None = None,
        loss_by_source: bool = False,
        **options: Any,
    ) -> None:
        self._plan = plan
        self._loader_options = dict(loader_options or {})
        self._loss_by_source = loss_by_source
        manifest = self._manifest(plan)  # Refuse a wrong plan before a model is loaded.
        if loss_by_source and self._pair_keys:
            raise PlanfeedError(
                "loss_by_source needs the loss of each pair, and TRL gives only their mean. Turn it off, and "
                "give eval_dataset= a dict with an evaluation plan for each source."
            )
        if eval_plan is not None:
            if options.get("eval_dataset") is not None:
                raise PlanfeedError("Pass eval_plan= or eval_dataset=, not both.")
            options["eval_dataset"] = os.fspath(eval_plan)
        super().__init__(*arguments, **options)
        settings.check_no_dataset(self.train_dataset)
        self._ranks = self.args.world_size // self.get_tp_size()
        if self._has_default_args:
            settings.fit_to_plan(self.args, manifest, self._ranks)
        extra_outputs = names_in("extra_outputs", self._loader_options.get("extra_outputs") or ())
        self._hidden_from_model = set(extra_outputs) - {*_taken_by(self.model), *self._pair_keys}
        # Wrapped and not overridden, so that a subclass's own loss is weighted too.
        self.compute_loss = partial(weighted_loss, self.compute_loss, self.accelerator)
        self.args.average_tokens_across_devices = False  # Our weights do it, with no collective.
        self.get_train_dataloader()  # Refuse wrong settings now, and not after more set-up.
        if eval_plan is not None and self.args.do_eval:
            settings.check_evaluation(self, takes_pairs=bool(self._pair_keys))
        settings.warn_of_overridden(self.args, options, manifest)
        self.add_callback(PlanPosition)
        if manifest.layout.is_packed and self._joins_records(manifest):
            self.add_callback(IsolationCheck)

    def get_train_dataloader(self) -> TorchLoader:
        """Return the loader without accelerate's `prepare`, which would shard this rank's batches again."""
        manifest = self._manifest(self._plan)
        settings.check_settings(self, manifest)
        rows = self.args.per_device_train_batch_size
        count = self.args.gradient_accumulation_steps
        sizes = settings.batch_sizes(manifest)
        if len(sizes) == 1:
            settings.check_batch(sizes[0], rows, count, self._ranks)
            return self._loader(self._plan, rows, evaluates=False)
        loader = self._loader(self._plan, None, evaluates=False)
        settings.check_varying_batch(loader, rows, count, self._ranks)
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(given, str) and isinstance(self.eval_dataset, dict):
            given = self.eval_dataset.get(given, given)
        if not isinstance(given, str | Path):
            return super().get_eval_dataloader(eval_dataset)
        settings.check_evaluation(self, takes_pairs=bool(self._pair_keys))
        # The result is the same for any batch size, so take the nearest one that fits.
        share = math.gcd(*(-(-size // self._ranks) for size in settings.batch_sizes(self._manifest(given))))
        rows = micro_batch_size_for(share, self.args.per_device_eval_batch_size)
        return self._loader(given, rows, evaluates=True)

    def get_resumed_dataloader(self, dataloader: TorchLoader, num_batches: int) -> TorchLoader:
        dataloader.seek(batch=num_batches)
        return dataloader

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, TrainerLoader):
            return dataloader.rows
        return int(super().num_examples(dataloader))

    @property
    def current_gradient_accumulation_steps(self) -> int:
        """Trainers divide losses by this, under rules that differ by release. Ours are weighted already."""
        return 1

    @current_gradient_accumulation_steps.setter
    def current_gradient_accumulation_steps(self, count: int) -> None:
        """Ignore the count that the Trainer sets at each step."""

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        output = super().evaluation_loop(
            dataloader,
            description=description,
            prediction_loss_only=prediction_loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        output.metrics.update(self._source_means(dataloader, f"{metric_key_prefix}_loss"))
        return output

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if "loss" in logs:
            logs.update(self._source_means(self.callback_handler.train_dataloader, "loss"))
        super().log(logs, *arguments, **options)

    def _source_means(self, loader: object, prefix: str) -> dict[str, float]:
        if isinstance(loader, TrainerLoader) and loader.source_losses:
            return loader.source_losses.take_means(self.accelerator, prefix)
        return {}

    def _joins_records(self, manifest: Manifest) -> bool:
        """Whether a batch of training or of evaluation may hold several records."""
        rows = self.args.per_device_train_batch_size
        if self.eval_dataset is not None:
            rows = max(rows, self.args.per_device_eval_batch_size)
        return rows > 1 or any(stage.packing != "none" for stage in manifest.stages)

    def _manifest(self, plan: PathLike) -> Manifest:
        manifest = read_manifest(plan, self._loader_options.get("storage"))
        settings.check_layout(plan, manifest, takes_pairs=bool(self._pair_keys))
        return manifest

    def _loader(self, plan: PathLike, rows: int | None, *, evaluates: bool) -> TrainerLoader:
        manifest = self._manifest(plan)
        options = dict(
            evaluates=evaluates,
            device=self.args.device,
            data_rank=self.args.process_index // self.get_tp_size(),
            data_parallel_size=self._ranks,
            micro_batch_size=rows,
            **self._loader_options,
        )
        if self._pair_keys:
            pad_id = self.model.config.get_text_config().pad_token_id
            return PairLoader(plan, manifest, keys=self._pair_keys, pad_id=pad_id or 0, **options)
        return TokenLoader(plan, manifest, by_source=self._loss_by_source, **options)


class _HidesExtraOutputs(Trainer):  # type: ignore[misc]
    """Keeps `extra_outputs` from the library's `compute_loss`, which hands the model every key."""

    # Defaults for `_ReadsPlan`. They stand here so that the classes of trl.py come before them.
    _pair_keys: tuple[str, ...] = ()  # what a trainer of preference pairs takes
    _has_default_args = False

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        taken = {name: value for name, value in inputs.items() if name not in self._hidden_from_model}
        return super().compute_loss(model, taken, *arguments, **options)


def _taken_by(model: Any) -> list[str]:
    """The arguments that a model's `forward` names. Its `**kwargs` would pass any others to its layers."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside a PEFT model
    return list(inspect.signature(base.forward).parameters)


class PlanTrainer(_ReadsPlan, _HidesExtraOutputs):
    """What `with_plan` makes of the plain `Trainer`."""

    loss_is_scaled_for_ga = True  # for a subclass's own `training_step`
