"""Finding which rank this process is, from the loader's arguments, the launcher and the plan."""

import math
import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from planfeed.formats.common.values import whole_number
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.topology import DATA_DIMS, Topology, launcher, warn_of_unknown_dims

# srun and mpirun set these. Their tasks may be ranks or separate runs, so these only cause a warning.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_TO_READ_ALL = "To read whole steps on purpose, pass data_rank=0 and data_parallel_size=1."


def find_topology(
    planned: dict[str, int] | None,
    *,
    rank: int | None,
    mesh: Any,
    dp_dims: Iterable[str] | None,
    data_rank: int | None,
    data_parallel_size: int | None,
) -> Topology:
    """Find this rank's topology. `planned` is the plan's mesh, and the rest are the loader's arguments."""
    if data_rank is not None or data_parallel_size is not None:
        if (
            data_rank is None
            or data_parallel_size is None
            or any(x is not None for x in (rank, mesh, dp_dims))
        ):
            raise PlanfeedError(
                "Pass both data_rank= and data_parallel_size=, and then none of rank=, mesh= and dp_dims=."
            )
        size = whole_number("data_parallel_size", data_parallel_size, least=1)
        if whole_number("data_rank", data_rank, least=0) >= size:
            raise PlanfeedError(f"data_rank is {data_rank}, and must be below data_parallel_size, {size}.")
        return Topology.from_mesh({"dp": size}, data_rank)

    launched_rank, world_size = launcher()
    has_rank = rank is not None
    if mesh is None:
        mesh = _planned_mesh(planned, world_size, dp_dims, is_alone=not has_rank and launched_rank is None)
    elif isinstance(mesh, Mapping) and not has_rank:
        _check_world_size(mesh, world_size, "mesh=")
    topology = Topology.from_mesh(mesh, rank, dp_dims)
    ranks = len(topology.rank_list)
    if ranks > 1 and not has_rank and launched_rank is None:
        raise PlanfeedError(
            f"The mesh has {ranks} ranks, and nothing says which this is. Start the job with torchrun, "
            "set RANK, or pass rank=."
        )
    if ranks > 1 and not topology.dp_dims and dp_dims is None:
        raise PlanfeedError(
            f"The mesh {topology.dim_names} has no dimension named {', '.join(DATA_DIMS)}. Name those that "
            "split the data with dp_dims=, or pass dp_dims=() if all ranks should get the same rows."
        )
    if dp_dims is None:
        warn_of_unknown_dims(dict(zip(topology.dim_names, topology.mesh_shape, strict=True)))
    return topology


def is_taken_as_alone(*arguments: object) -> bool:
    """Whether this is a world of one only because neither these arguments nor a launcher say otherwise."""
    return all(each is None for each in arguments) and launcher() == (None, None)


def check_still_alone() -> None:
    """Refuse to start a loop if a loader that was taken as alone turns out to be one of several ranks."""
    world_size = launcher()[1]
    if world_size is not None and world_size > 1:
        raise PlanfeedError(
            f"The loader was made before this process was one of {world_size} ranks, and would give them all "
            f"the same rows. Make it on each rank, after init_process_group. {_TO_READ_ALL}"
        )
    for name in _TASK_COUNTS:
        if (count := os.environ.get(name, "")).isdecimal() and int(count) > 1:
            warnings.warn(
                f"{name} is {count}, and nothing gives the loader a rank, so each task reads the same rows. "
                f"Set RANK and WORLD_SIZE, or pass data_rank= and data_parallel_size=. {_TO_READ_ALL}",
                stacklevel=3,
            )
            return


def warn_if_among_workers() -> None:
    """Warn if each DataLoader worker would give the same batches. The caller may be sharing them out."""
    data = sys.modules.get("torch.utils.data")  # If nobody imported it, this is no worker.
    if (worker := data and data.get_worker_info()) and worker.num_workers > 1:
        warnings.warn(
            f"A Loader gives the same batches in each of a DataLoader's {worker.num_workers} workers. Use "
            "planfeed.executor.torch.TorchLoader, whose workers take turns.",
            stacklevel=3,
        )


def _planned_mesh(
    planned: dict[str, int] | None, world_size: int | None, dp_dims: Iterable[str] | None, *, is_alone: bool
) -> dict[str, int]:
    """The mesh to use if none is given. One with only data dimensions adapts to the world size."""
    if planned and (dp_dims is not None or set(planned) - set(DATA_DIMS)):
        _check_world_size(planned, world_size, "The plan's mesh")
        return planned
    # A process that no launcher started is a world of one. It must not silently read only one share.
    size = world_size or (1 if is_alone or not planned else math.prod(planned.values()))
    return planned if planned and math.prod(planned.values()) == size else {"dp": size}


def _check_world_size(mesh: Mapping[str, int], world_size: int | None, name: str) -> None:
    size = len(Topology.from_mesh(mesh, 0).rank_list)
    if world_size not in (None, size):
        raise PlanfeedError(
            f"{name} {dict(mesh)} has {size} ranks, and the launcher started {world_size}. Pass the mesh "
            "that the job runs on as mesh=."
        )
