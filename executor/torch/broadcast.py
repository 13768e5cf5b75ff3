"""One rank reads, and sends its batches to the ranks that would have read the same."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

from planfeed.executor.batch import Batch
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.topology import Topology


class Broadcast:
    """Sends batches within each model-parallel group.

    Every rank of the job must construct one at the same point, as with any process group.
    """

    def __init__(self, topology: Topology, settings: Mapping[str, object], *, splits_context: bool) -> None:
        """`settings` are all that decides a batch's content. The ranks of a group must agree on them."""
        if not (dist.is_available() and dist.is_initialized()):
            raise PlanfeedError("broadcast=True needs torch.distributed. Call init_process_group first.")
        rank = dist.get_rank()
        world_size = dist.get_world_size()
        if sorted(topology.rank_list) != list(range(world_size)) or topology.rank != rank:
            raise PlanfeedError(
                f"broadcast=True needs the mesh of the whole job. This is rank {rank} of {world_size}, and "
                f"the loader was told rank {topology.rank} of {len(topology.rank_list)}. Pass mesh=, and "
                "neither rank= nor data_rank=."
            )
        if splits_context:  # Ranks along `cp` have different parts, as if they had different rows.
            layout = topology.mesh_shape, topology.dim_names, topology.rank_list
            topology = Topology.from_layout(*layout, rank, (*topology.dp_dims, "cp"))
        self.is_sender = topology.is_constructor
        self._topology = topology
        self._settings = settings
        # A separate group on the host keeps batches out of the way of the model's collectives.
        self._group, _ = dist.new_subgroups_by_enumeration(  # type: ignore[no-untyped-call]
            [list(ranks) for ranks in topology.model_parallel_rank_groups], backend="gloo"
        )

    def share(self, read: Callable[[int], Batch], number: int) -> Batch:
        """Return the sender's `read(number)` on every rank. Errors are sent too, so that no rank hangs."""
        wanted = {**self._settings, "batch": number}
        source = self._topology.constructor_rank
        message: list[Any] = [None]
        if self.is_sender:
            try:
                message = [(wanted, read(number))]
            except PlanfeedError as error:
                message = [(wanted, error)]
        dist.broadcast_object_list(message, source, self._group)
        sent, result = message[0]
        for name in wanted:
            if sent[name] != wanted[name]:
                raise PlanfeedError(
                    f"Rank {self._topology.rank} has {name} {wanted[name]}, and rank {source}, which reads "
                    f"for it, has {sent[name]}. With broadcast=True, they must open the same plan with the "
                    "same arguments, and seek and iterate alike."
                )
        if not isinstance(result, Batch):
            raise result
        return result
