"""The loader for PyTorch."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import get_worker_info

from planfeed.executor.batch import Batch
from planfeed.executor.torch.broadcast import Broadcast
from planfeed.executor.torch.conventions import CONVENTIONS, Convention, convention_of
from planfeed.executor.torch.device import Mover, Transfer, TransferPipeline, with_values
from planfeed.executor.torch.prepared import check_not_prepared
from planfeed.executor.torch.workers import WorkerLoader
from planfeed.executor.trace import content_hash
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import PathLike


class TorchLoader(WorkerLoader):
    """A `Loader` whose batches hold tensors. Loop over it, or give it to a `DataLoader(batch_size=None)`.

    Args:
        plan: The plan's folder or URL.
        device: Copy each batch there while the one before it is in use. Scalars stay on the host.
        pin_memory: Give pinned tensors, to a trainer that makes the copies itself.
        broadcast: In loops, one rank of each model-parallel group reads, and sends to the others.
        trainer: Give batches the names and shapes that this trainer takes. `extra_outputs` adds to them.
        options: The arguments of `Loader`.
    """

    _OWN_ATTRIBUTES = WorkerLoader._OWN_ATTRIBUTES | {
        "_trainer",
        "_convention",
        "_mover",
        "_pin_memory",
        "_broadcast",
        "_needs_main_process",
    }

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
        self._trainer = trainer
        self._convention = convention_of(trainer, plan, options)
        super().__init__(plan, **options, **self._convention.options)
        self._convention.check_extra(self._arguments["extra_outputs"])
        self._mover = Mover(device, pin_memory=pin_memory)
        self._pin_memory = pin_memory
        self._broadcast = None
        if broadcast and len(self.topology.rank_list) > 1:
            if options.get("context_rank") is not None:
                raise PlanfeedError(
                    "broadcast=True must know every rank's piece. Give the mesh a `cp`, and no context_rank=."
                )
            settings = {"plan": self.fingerprint, "count of batches": len(self), "outputs": self.outputs}
            self._broadcast = Broadcast(
                self.topology, settings | vars(self._options), splits_context=self.context_size > 1
            )
        self._needs_main_process = broadcast or pin_memory or device is not None

    def __iter__(self) -> Iterator[Batch]:
        if self._needs_main_process and get_worker_info() is not None:
            raise PlanfeedError(
                "device=, pin_memory= and broadcast= cannot work in a DataLoader's worker. Loop over the "
                "TorchLoader itself, or leave them out."
            )
        check_not_prepared(self.topology.data_parallel_size)
        return super().__iter__()

    def nth(self, number: int) -> Batch:
        return self._transfer(super().nth(number)).finish()

    def _save(self) -> dict[str, Any]:
        check_not_prepared(self.topology.data_parallel_size)  # A spawned worker cannot see who started it.
        return super()._save() | {
            "trainer": self._trainer,
            "device": self._mover.device,
            "pin_memory": self._pin_memory,
            "broadcast": self._broadcast,  # It holds a process group, which refuses to be pickled.
            "needs_main_process": self._needs_main_process,
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        super()._restore(saved)
        self._trainer = saved["trainer"]
        self._convention = CONVENTIONS[self._trainer] if self._trainer else Convention()
        self._pin_memory = saved["pin_memory"]
        self._mover = Mover(saved["device"], pin_memory=self._pin_memory)
        self._broadcast = saved["broadcast"]
        self._needs_main_process = saved["needs_main_process"]

    def _prefetcher(self) -> TransferPipeline:  # type: ignore[override]
        arrays = super()._prefetcher()
        broadcast = self._broadcast

        def start(number: int) -> Transfer:
            batch = broadcast.share(arrays.get, number) if broadcast else arrays.get(number)
            if broadcast and self._tracer and not broadcast.is_sender:  # The sender may not be tracing.
                batch.content_hash = content_hash(batch, self._plan.manifest.layout)
            return self._transfer(batch)

        return TransferPipeline(start, arrays.close, 0 if self._mover.device is None else len(self))

    def _transfer(self, batch: Batch) -> Transfer:
        arranged = self._convention.apply(batch, self._arguments["extra_outputs"])
        return self._mover.start(with_values(batch, arranged))
