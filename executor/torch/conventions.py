"""Batches under the names and in the shapes that each trainer takes. Nothing here imports torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planfeed.formats.errors import PlanfeedError, brief, choices
from planfeed.formats.plan.directory import PathLike, read_manifest

_Arrays = Mapping[str, Any]
IGNORED = -100  # the label that torch leaves out of a loss, and the loader's default

# All of these trainers pad on the right, take int64 and split the context themselves.
_STYLE = ("outputs", "dtype", "ignore_index", "padding_side", "flatten", "context_split")


@dataclass(frozen=True)
class _Convention:
    """What to ask a loader for, and how to rearrange what it gives."""

    options: Mapping[str, Any] = field(default_factory=dict)
    arrange: Callable[[_Arrays], _Arrays] = dict


def _for_transformers(batch: _Arrays) -> _Arrays:
    # With a cache, SDPA and eager attention would run across the records of a row, and say nothing.
    return {**batch, "use_cache": False}


def _for_megatron(batch: _Arrays) -> _Arrays:
    positions = batch["position_ids"]
    rows, seq_len = positions.shape
    # Each row has its own boundaries, filled up with `seq_len` so that they stack.
    cu_seqlens = np.full((rows, seq_len + 1), seq_len, np.int32)
    row, start = np.nonzero(positions == 0)
    cu_seqlens[row, np.arange(len(row)) - np.searchsorted(row, row)] = start
    return {
        "tokens": batch["input_ids"],
        "labels": batch["shift_labels"],
        "loss_mask": batch["loss_mask"],
        "position_ids": positions,
        "cu_seqlens": cu_seqlens,
        "max_seqlen": positions.max(axis=1).astype(np.int32) + 1,
    }


def _for_torchtitan(batch: _Arrays) -> _Arrays:
    labels, is_padding = batch["shift_labels"].ravel(), batch["attention_mask"].ravel() == 0
    return {
        "input": batch["input_ids"].ravel(),
        "labels": labels,
        "positions": batch["position_ids"].ravel(),
        "padding_mask": is_padding,
        "loss_token_counts": np.array(np.count_nonzero(labels != IGNORED), np.int64),
        "routing_token_counts": np.array([np.count_nonzero(~is_padding)], np.int64),
    }


# What transformers hands to flash attention.
_FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

_CONVENTIONS = {
    "transformers": _Convention(
        {"outputs": ("input_ids", "labels", "position_ids", "seq_idx", *_FLASH), "flatten": True},
        _for_transformers,
    ),
    "megatron": _Convention(
        # Its labels are all token ids: `loss_mask` alone says which count.
        {"outputs": ("input_ids", "shift_labels", "loss_mask", "position_ids"), "ignore_index": 0},
        _for_megatron,
    ),
    "torchtitan": _Convention(
        {"outputs": ("input_ids", "shift_labels", "position_ids", "attention_mask")}, _for_torchtitan
    ),
    "llm_foundry": _Convention({"outputs": ("input_ids", "labels", "attention_mask", "sequence_id")}),
}


def convention_of(trainer: str | None, plan: PathLike, options: Mapping[str, Any]) -> _Convention:
    """A trainer's convention, unless the plan or the loader's other arguments are at odds with it."""
    if trainer is None:
        return _Convention()
    if not isinstance(trainer, str) or trainer not in _CONVENTIONS:
        raise PlanfeedError(f"trainer={brief(trainer)} is unknown. {choices(trainer, _CONVENTIONS)}")
    for name in _STYLE:
        if name in options:
            raise PlanfeedError(f"trainer={trainer!r} decides {name}= itself. Leave out one of the two.")
    if (kind := read_manifest(plan, options.get("storage")).layout.kind) != "decoder_only":
        raise PlanfeedError(
            f"trainer={trainer!r} arranges packed tokens, and {plan} is a plan of {kind} batches, which "
            "need no arranging. Leave it out."
        )
    return _CONVENTIONS[trainer]
