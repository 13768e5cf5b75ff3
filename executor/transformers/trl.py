"""What TRL's trainers need in order to go without a data set. Only they import this module."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import Trainer

from planfeed.executor.transformers.settings import check_no_dataset
from planfeed.formats.errors import PlanfeedError

_STAND_IN = Dataset.from_dict({"input_ids": [[0]]})


class _WithoutDataset(Trainer):  # type: ignore[misc]
    """Shows TRL's constructor a stand-in wherever the trainer has a plan."""

    eval_dataset: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        call = inspect.signature(super().__init__).bind(*arguments, **options)
        given = call.arguments
        args = given.get("args")
        self._has_default_args = args is None
        check_no_dataset(given.get("train_dataset"))  # Say so before TRL tokenizes it.
        if getattr(args, "precompute_ref_log_probs", False):
            raise PlanfeedError(
                "precompute_ref_log_probs keeps its values in a data set, and a plan has none. Turn it off."
            )
        evaluated = given.get("eval_dataset")
        given["train_dataset"] = _STAND_IN
        if isinstance(evaluated, dict):
            given["eval_dataset"] = {name: _or_stand_in(each) for name, each in evaluated.items()}
        else:
            given["eval_dataset"] = _or_stand_in(evaluated)
        with _without_assistant_only_loss(args):
            super().__init__(*call.args, **call.kwargs)
        self.train_dataset = None
        if isinstance(evaluated, dict):
            self.eval_dataset |= {name: each for name, each in evaluated.items() if _is_plan(each)}
        elif _is_plan(evaluated):
            self.eval_dataset = evaluated

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        """TRL has no public way to keep a preference data set from being tokenized."""
        if dataset is _STAND_IN or _is_plan(dataset):
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)


class _DpoWithoutDataset(_WithoutDataset):
    _pair_keys = ("input_ids", "attention_mask", "completion_mask")


class _RewardWithoutDataset(_WithoutDataset):
    _pair_keys = ("input_ids", "attention_mask", "margin")


_ADAPTERS = {
    "SFTTrainer": _WithoutDataset,
    "DPOTrainer": _DpoWithoutDataset,
    "RewardTrainer": _RewardWithoutDataset,
}


def adapter_for(trainer: type) -> type:
    """The class that goes in front of one of TRL's own trainers."""
    if trainer.__name__ not in _ADAPTERS:
        raise PlanfeedError(
            f"TRL's {trainer.__name__} takes batches that a plan does not give. with_plan works with its "
            f"{', '.join(_ADAPTERS)}, and with your subclasses of them."
        )
    return _ADAPTERS[trainer.__name__]


def _is_plan(dataset: object) -> bool:
    return isinstance(dataset, str | Path)


def _or_stand_in(dataset: Any) -> Any:
    return _STAND_IN if _is_plan(dataset) else dataset


@contextmanager
def _without_assistant_only_loss(args: Any) -> Iterator[None]:
    """Hide that setting, under which TRL would demand that the stand-in be a conversation."""
    if not getattr(args, "assistant_only_loss", False):
        yield
        return
    args.assistant_only_loss = False
    try:
        yield
    finally:
        args.assistant_only_loss = True
