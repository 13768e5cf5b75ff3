"""The loader for PyTorch."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch.utils.data import get_worker_info

from planfeed.executor.batch import Batch
from planfeed.executor.torch.broadcast import Broadcast
from planfeed.executor.torch.conventions import convention_of
from planfeed.executor.torch.device import Mover, OneAhead, Transfer, with_values
from planfeed.executor.torch.workers import WorkerLoader
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import PathLike
from planfeed.formats.trace import content_hash


class TorchLoader(WorkerLoader):
    """A `Loader` whose batches hold tensors. Loop over it, or give it to a `DataLoader(batch_size=None)`.

    Args:
        plan: The plan's folder or URL.
        device: Copy each batch there while the one before it is in use. Scalars stay on the host.
        pin_memory: Give pinned tensors, to a trainer that makes the copies itself.
        broadcast: In loops, one rank of each model-parallel group reads, and sends to the others.
        trainer: Give batches the names and shapes that this trainer takes.
        options: Those of `Loader`.
    """

    def __init__(
        self,
        plan: PathLike,
        *,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        broadcast: bool = False,
        trainer: Literal["transformers", "megatron", "torchtitan", "llm_foundry"] | None = None,
        **options: Any,
    ) -> None:
        self._convention = convention_of(trainer, plan, options)
        super().__init__(plan, **options, **self._convention.options)
        self._mover = Mover(device, pin_memory=pin_memory)
        self._broadcast = None
        if broadcast and len(self.topology.rank_list) > 1:
            if options.get("context_rank") is not None:
                raise PlanfeedError(
                    "broadcast=True must know every rank's piece. Give the mesh a `cp`, and no context_rank=."
                )
            terms = {"plan": self.fingerprint, "count of batches": len(self), "outputs": self.outputs}
            self._broadcast = Broadcast(
                self.topology, terms | vars(self._style), splits_context=self.context_size > 1
            )
        self._needs_main_process = broadcast or pin_memory or device is not None

    def __iter__(self) -> Iterator[Batch]:
        if self._needs_main_process and get_worker_info() is not None:
            raise PlanfeedError(
                "device=, pin_memory= and broadcast= cannot work in a DataLoader's worker. Loop over the "
                "TorchLoader itself, or leave them out."
            )
        return super().__iter__()

    def nth(self, number: int) -> Batch:
        return self._transfer(super().nth(number)).finish()

    def _prefetcher(self) -> OneAhead:  # type: ignore[override]
        arrays, broadcast = super()._prefetcher(), self._broadcast

        def start(number: int) -> Transfer:
            batch = broadcast.share(arrays.get, number) if broadcast else arrays.get(number)
            if broadcast and self._tracer and not broadcast.is_sender:  # whether or not the sender traces
                batch.content_hash = content_hash(batch)
            return self._transfer(batch)

        return OneAhead(start, arrays.close, 0 if self._mover.device is None else len(self))

    def _transfer(self, batch: Batch) -> Transfer:
        return self._mover.start(with_values(batch, self._convention.arrange(batch)))
