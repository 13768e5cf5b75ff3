"""Turning the mean loss of a batch into its part of the mean over a whole step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object

from planfeed.executor.transformers.loaders import SHARE, Share


def weighted_loss(
    compute_loss: Callable[..., Any],
    accelerator: Any,
    model: Any,
    inputs: dict[str, Any],
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    """Call `compute_loss` for a batch's mean loss, and weight it by the batch's share."""
    if SHARE not in inputs:  # The batch is from an ordinary data set.
        return compute_loss(
            model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
        )
    share: Share = inputs.pop(SHARE)
    with ExitStack() as stack:
        if share.is_ragged:
            counts = gather_object([share.count])
            if not any(counts) and not torch.is_grad_enabled():  # It would only dilute TRL's metrics.
                nothing = torch.zeros((), device=accelerator.device)
                return (nothing, {}) if return_outputs else nothing
            stack.enter_context(_ragged_gathers(accelerator, counts))
        if share.source_losses and share.label_sources is not None:
            stack.enter_context(share.source_losses.watching(model, inputs["labels"], share.label_sources))
        # Some models divide by `num_items_in_batch` and some ignore it. With this value, both give the mean.
        divisor = max(share.count, 1)
        result = compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=divisor)
    mean = result[0] if return_outputs else result
    loss = (mean if share.count else mean.nan_to_num()) * share.weight
    return (loss, result[1]) if return_outputs else loss


@contextmanager
def _ragged_gathers(accelerator: Any, counts: list[int]) -> Iterator[None]:
    """Let `accelerator.gather` join tensors of different lengths, from the ranks that have any pairs.

    TRL gathers a value for each pair, for its metrics. That would hang in a step that is not full.
    """

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        parts = gather_object([torch.atleast_1d(tensor.detach().cpu())])  # type: ignore[no-untyped-call]
        counted = [part for part, count in zip(parts, counts, strict=True) if count]
        return torch.cat(counted or parts).to(tensor.device)

    accelerator.gather = gather
    try:
        yield
    finally:
        del accelerator.gather
