"""Turning a batch's arrays into tensors, and copying them to the device before they are needed."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from planfeed.executor.batch import Batch
from planfeed.formats.errors import PlanfeedError, brief

_WITH_STREAMS = ("cuda", "xpu")


def with_values(batch: Batch, values: Mapping[str, Any]) -> Batch:
    """Make a batch with the same attributes, such as `step`, and other values."""
    other = Batch(values)
    vars(other).update(vars(batch))
    return other


class Transfer(NamedTuple):
    """A batch whose copies may still be under way."""

    batch: Batch
    device: torch.device | None
    copied: torch.Event | None

    def finish(self) -> Batch:
        """Make the caller's stream wait for the copies. The host does not wait."""
        if self.copied is not None:
            stream = torch.accelerator.current_stream(self.device)
            stream.wait_event(self.copied)
            for value in self.batch.values():
                if isinstance(value, torch.Tensor) and not value.is_cpu:
                    value.record_stream(stream)  # Otherwise a later copy could reuse its memory too early.
        return self.batch


class Mover:
    """Makes tensors of a batch's arrays, and starts their copies to the device if there is one."""

    def __init__(self, device: torch.device | str | int | None, *, pin_memory: bool) -> None:
        try:
            # An empty tensor gives "cuda" its index, and fails here if the device is absent.
            self.device = None if device is None else torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise PlanfeedError(f"device={brief(device)} cannot be used: {reason}") from error
        has_streams = self.device is not None and self.device.type in _WITH_STREAMS
        self._stream = torch.Stream(self.device) if has_streams else None
        self._pins = has_streams or (pin_memory and torch.accelerator.is_available())

    def start(self, batch: Batch) -> Transfer:
        with nullcontext() if self._stream is None else self._stream:
            moved = with_values(batch, {name: self._move(value) for name, value in batch.items()})
        return Transfer(moved, self.device, None if self._stream is None else self._stream.record_event())

    def _move(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        tensor = torch.from_numpy(value)
        if tensor.ndim == 0:  # The host needs scalars, and reading one back would wait for the device.
            return tensor
        if self._pins:
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=self._stream is not None)


@dataclass
class TransferPipeline:
    """Starts the next batch's transfer when a batch is handed over. Only numbers below `count` start early.

    It runs on the caller's thread: device calls from another thread would break CUDA graph capture.
    """

    start: Callable[[int], Transfer]
    close: Callable[[], None]
    count: int
    _started: tuple[int, Transfer] | None = None  # a batch's number, and its transfer

    def get(self, number: int) -> Batch:
        started = self._started
        self._started = None
        transfer = started[1] if started and started[0] == number else self.start(number)
        batch = transfer.finish()
        if number + 1 < self.count:
            with suppress(PlanfeedError):  # The error is raised again when that batch is due.
                self._started = number + 1, self.start(number + 1)
        return batch
