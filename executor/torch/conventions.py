"""Batches under the names and in the shapes that each trainer takes. Nothing here imports torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from planfeed.executor.collate.outputs import PACKED_OUTPUTS
from planfeed.formats.errors import PlanfeedError, brief, choices
from planfeed.formats.plan.directory import PathLike, read_manifest

_Arrays = Mapping[str, Any]
IGNORED = -100  # the label that torch leaves out of a loss, and the loader's default

# All of these trainers pad on the right, take int64 and split the context themselves.
_DECIDED_BY_TRAINER = ("outputs", "dtype", "ignore_index", "padding_side", "flatten", "context_split")


@dataclass(frozen=True)
class Convention:
    """The loader's arguments for one trainer, and a function that rearranges each batch for it."""

    options: Mapping[str, Any] = field(default_factory=dict)
    arrange: Callable[[_Arrays], _Arrays] = dict
    trainer_keys: tuple[str, ...] = ()  # keys that `arrange` makes, which no extra output may replace
    pair_outputs: tuple[str, ...] = ()  # its outputs for packed preference pairs, if it can take them
    ravels: bool = False  # whether the trainer takes a batch's positions in one dimension

    def check_extra(self, extra_outputs: Iterable[str]) -> None:
        for name in extra_outputs:
            if name in self.trainer_keys:
                raise PlanfeedError(
                    f"extra_outputs: this trainer= has a `{name}` of its own. Leave out one of the two."
                )

    def apply(self, batch: _Arrays, extra_outputs: Iterable[str]) -> _Arrays:
        """Arrange a batch for the trainer, and keep those of the extra outputs that its stage has."""
        arranged = dict(self.arrange(batch))
        for name in extra_outputs:
            if name in batch:
                is_raveled = self.ravels and name in PACKED_OUTPUTS and PACKED_OUTPUTS[name].per == "position"
                arranged[name] = batch[name].ravel() if is_raveled else batch[name]
        return arranged


def _for_transformers(batch: _Arrays) -> _Arrays:
    # With a cache, SDPA and eager attention would silently attend across the records of a row.
    return {**batch, "use_cache": False}


def _for_megatron(batch: _Arrays) -> _Arrays:
    positions = batch["position_ids"]
    rows, seq_len = positions.shape
    # Each row has its own boundaries, filled up with `seq_len` so that they stack.
    cu_seqlens = np.full((rows, seq_len + 1), seq_len, np.int32)
    row, start = np.nonzero(positions == 0)
    segment_in_row = np.arange(len(row)) - np.searchsorted(row, row)
    cu_seqlens[row, segment_in_row] = start
    return {
        "tokens": batch["input_ids"],
        "labels": batch["shift_labels"],
        "loss_mask": batch["loss_mask"],
        "position_ids": positions,
        "cu_seqlens": cu_seqlens,
        "max_seqlen": positions.max(axis=1).astype(np.int32) + 1,
    }


def _for_torchtitan(batch: _Arrays) -> _Arrays:
    labels = batch["shift_labels"].ravel()
    is_padding = batch["attention_mask"].ravel() == 0
    return {
        "input": batch["input_ids"].ravel(),
        "labels": labels,
        "positions": batch["position_ids"].ravel(),
        "padding_mask": is_padding,
        "loss_token_counts": np.array(np.count_nonzero(labels != IGNORED), np.int64),
        "routing_token_counts": np.array([np.count_nonzero(~is_padding)], np.int64),
    }


# What transformers hands to flash attention.
_FLASH_INPUTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

CONVENTIONS = {
    "transformers": Convention(
        {"outputs": ("input_ids", "labels", "position_ids", "seq_idx", *_FLASH_INPUTS), "flatten": True},
        _for_transformers,
        trainer_keys=("use_cache",),
        # Given `labels`, a model would compute a loss that teaches it the rejected answers too.
        pair_outputs=("input_ids", "shift_labels", "position_ids", "slice_id", "seq_idx", *_FLASH_INPUTS),
    ),
    "megatron": Convention(
        # Megatron's labels must all be token ids. Only `loss_mask` says which of them count.
        {"outputs": ("input_ids", "shift_labels", "loss_mask", "position_ids"), "ignore_index": 0},
        _for_megatron,
        trainer_keys=("tokens", "labels", "cu_seqlens", "max_seqlen"),
    ),
    "torchtitan": Convention(
        {"outputs": ("input_ids", "shift_labels", "position_ids", "attention_mask")},
        _for_torchtitan,
        trainer_keys=(
            "input",
            "labels",
            "positions",
            "padding_mask",
            "loss_token_counts",
            "routing_token_counts",
        ),
        ravels=True,
    ),
    "llm_foundry": Convention({"outputs": ("input_ids", "labels", "attention_mask", "sequence_id")}),
}


def convention_of(trainer: str | None, plan: PathLike, options: Mapping[str, Any]) -> Convention:
    """Look up a trainer's convention, and refuse a plan or arguments that conflict with it."""
    if trainer is None:
        return Convention()
    if not isinstance(trainer, str) or trainer not in CONVENTIONS:
        raise PlanfeedError(f"trainer={brief(trainer)} is unknown. {choices(trainer, CONVENTIONS)}")
    for name in _DECIDED_BY_TRAINER:
        if name in options:
            raise PlanfeedError(f"trainer={trainer!r} decides {name}= itself. Leave out one of the two.")
    layout = read_manifest(plan, options.get("storage")).layout
    if not layout.is_packed:
        raise PlanfeedError(
            f"trainer={trainer!r} arranges packed tokens, and {plan} is a plan of {layout.kind} batches, "
            "which need no arranging. Leave it out."
        )
    convention = CONVENTIONS[trainer]
    if not layout.holds_pairs:
        return convention
    if not convention.pair_outputs:
        raise PlanfeedError(
            f"{plan} is a plan of preference pairs, and the loss of trainer={trainer!r} would teach the "
            "rejected answers too. Leave it out, and compute a loss for each pair from `slice_id`."
        )
    return replace(convention, options={**convention.options, "outputs": convention.pair_outputs})
