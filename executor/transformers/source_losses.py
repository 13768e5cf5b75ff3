"""The cross-entropy of each source's targets, from the forward pass that the trainer makes anyway."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from planfeed.executor.torch.conventions import IGNORED
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError

_POSITIONS_AT_ONCE = 1024  # This bounds the memory for logits in float32.


class SourceLosses:
    """Sums each source's loss and targets on the device, until `take_means` is called."""

    def __init__(self, sources: Sequence[str], device: torch.device, *, shifts_labels: bool) -> None:
        self._sources = sources
        self._shift = int(shifts_labels)
        self._sums = torch.zeros(2, len(sources), device=device)  # of losses, and of targets

    @contextmanager
    def watching(self, model: Any, labels: torch.Tensor, label_sources: Array) -> Iterator[None]:
        """Count the model's first forward pass in the block. `label_sources` has the shape of `labels`."""
        labels = labels[:, self._shift :]
        sources = torch.as_tensor(label_sources[:, self._shift :], device=labels.device)

        def count(module: Any, arguments: Any, outputs: Any) -> None:
            hook.remove()
            with torch.no_grad():
                is_target = labels != IGNORED
                losses = torch.where(is_target, self._token_losses(outputs, labels).to(labels.device), 0)
                counted = torch.stack([losses.flatten().float(), is_target.flatten().float()])
                # Sum the batch first. Added one by one, float32 would stop counting at 2**24 targets.
                self._sums += torch.zeros_like(self._sums).index_add_(1, sources.flatten(), counted)

        with model.register_forward_hook(count) as hook:
            yield

    def take_means(self, accelerator: Any, prefix: str) -> dict[str, float]:
        """The mean of each source that had targets since the last call. All ranks call this together."""
        losses, targets = accelerator.reduce(self._sums, "sum").tolist()
        self._sums.zero_()
        totals = zip(self._sources, losses, targets, strict=True)
        return {f"{prefix}/{source}": loss / count for source, loss, count in totals if count}

    def _token_losses(self, outputs: Any, labels: torch.Tensor) -> torch.Tensor:
        found = outputs if isinstance(outputs, Mapping) else {}
        width = labels.shape[1]
        if found.get("log_probs") is not None:  # TRL's, in place of logits, and already shifted
            losses: torch.Tensor = -found["log_probs"][:, -width:]
            return losses
        if found.get("logits") is None:
            raise PlanfeedError(
                "loss_by_source needs the model's logits, and it returned none, as under a fused loss such "
                "as Liger's. Turn off one of the two."
            )
        logits = found["logits"][:, -(width + self._shift) :][:, :width].flatten(0, 1)
        targets = labels.flatten().to(logits.device)
        chunks = zip(
            torch.split(logits, _POSITIONS_AT_ONCE), torch.split(targets, _POSITIONS_AT_ONCE), strict=True
        )
        parts = [F.cross_entropy(chunk.float(), wanted, reduction="none") for chunk, wanted in chunks]
        return torch.cat(parts).view(labels.shape)
