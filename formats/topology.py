"""A rank's position in a device mesh: which share of the data it reads, and which ranks read the same."""

import math
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from planfeed.formats.common.values import names_in, whole_number
from planfeed.formats.errors import PlanfeedError, brief, choices

DATA_DIMS = ("dp_replicate", "dp_shard", "dp")
_MODEL_DIMS = (
    "tp",
    "cp",
    "pp",
    "sp",
    "ep",
    "etp",
    "mp",
    "model",
    "tensor",
    "context",
    "pipeline",
    "sequence",
)


@dataclass(frozen=True)
class Topology:
    """A device mesh, as one rank sees it. Make one with `from_mesh` or `from_layout`.

    Ranks that differ along `dp_dims` read different rows. Ranks that differ only along other dimensions
    are model-parallel, and get the same rows. The first of such a group is its "constructor": the rank
    that builds a batch when batches are broadcast.
    """

    mesh_shape: tuple[int, ...]
    dim_names: tuple[str, ...]
    rank_list: Sequence[int]  # in row-major order
    rank: int
    dp_dims: tuple[str, ...]

    @classmethod
    def from_layout(
        cls,
        mesh_shape: Iterable[int],
        dim_names: Iterable[str] | None,
        rank_list: Iterable[int],
        rank: int,
        dp_dims: Iterable[str] | None = None,
    ) -> Self:
        """Check and describe a mesh. `dp_dims` defaults to its dimensions that are in `DATA_DIMS`."""
        shape = _checked_shape(mesh_shape)
        names = tuple(dim_names or ())
        if len(names) != len(shape) or not all(name and isinstance(name, str) for name in names):
            raise PlanfeedError(f"A mesh of shape {shape} needs {len(shape)} dimension names, not {names}.")
        if len(set(names)) != len(names):
            raise PlanfeedError(f"The mesh's dimension names {names} hold a duplicate.")

        ranks = tuple(whole_number("Each rank of a mesh", r, least=0) for r in rank_list)
        if not len(set(ranks)) == len(ranks) == math.prod(shape):
            raise PlanfeedError(
                f"A mesh of shape {shape} needs {math.prod(shape)} distinct ranks, not {brief(ranks)}."
            )
        if whole_number("rank", rank, least=0) not in ranks:
            raise PlanfeedError(
                f"Rank {rank} is not in the mesh {dict(zip(names, shape, strict=True))}, whose ranks are "
                f"{brief(ranks)}. Pass the mesh that the job runs on as mesh=."
            )
        return cls(shape, names, ranks, int(rank), _data_dims(names, dp_dims))

    @classmethod
    def from_mesh(cls, mesh: Any, rank: int | None = None, dp_dims: Iterable[str] | None = None) -> Self:
        """Describe a dict of sizes, a torch `DeviceMesh`, or an object with `mesh_shape` and `rank_list`."""
        if rank is None:
            rank = launcher()[0] or 0
        if isinstance(mesh, Mapping):
            shape = _checked_shape(mesh.values())
            return cls.from_layout(shape, mesh, range(math.prod(shape)), rank, dp_dims)
        names = getattr(mesh, "mesh_dim_names", None)
        if hasattr(mesh, "mesh_shape") and hasattr(mesh, "rank_list"):
            return cls.from_layout(mesh.mesh_shape, names, mesh.rank_list, rank, dp_dims)
        if hasattr(mesh, "mesh"):
            return cls.from_layout(mesh.mesh.shape, names, mesh.mesh.flatten().tolist(), rank, dp_dims)
        raise PlanfeedError(f"mesh must be a dict such as {{'dp': 8}} or a DeviceMesh, not {brief(mesh)}.")

    @property
    def coordinate(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.rank_list.index(self.rank), self.mesh_shape)))

    @property
    def data_parallel_size(self) -> int:
        return math.prod(self.mesh_shape[axis] for axis in self._data_axes)

    @property
    def data_rank(self) -> int:
        coordinate = self.coordinate
        data_rank = 0
        for axis in self._data_axes:
            data_rank = data_rank * self.mesh_shape[axis] + coordinate[axis]
        return data_rank

    @property
    def model_parallel_rank_groups(self) -> tuple[tuple[int, ...], ...]:
        """For each data rank, the ranks that get its rows, in mesh order."""
        grid = np.reshape(self.rank_list, self.mesh_shape)
        data_first = np.moveaxis(grid, self._data_axes, range(len(self.dp_dims)))
        return tuple(map(tuple, data_first.reshape(self.data_parallel_size, -1).tolist()))

    @property
    def model_parallel_ranks(self) -> tuple[int, ...]:
        return self.model_parallel_rank_groups[self.data_rank]

    @property
    def constructor_ranks(self) -> tuple[int, ...]:
        """For each data rank, the rank whose other coordinates are all 0."""
        return tuple(group[0] for group in self.model_parallel_rank_groups)

    @property
    def constructor_rank(self) -> int:
        return self.model_parallel_ranks[0]

    @property
    def is_constructor(self) -> bool:
        return self.rank == self.constructor_rank

    @property
    def _data_axes(self) -> list[int]:
        return [self.dim_names.index(name) for name in self.dp_dims]


def warn_of_unknown_dims(sizes: Mapping[str, int]) -> None:
    """Warn of a dimension whose name does not tell whether it splits the data, such as `fsdp`."""
    for name, size in sizes.items():
        if size > 1 and name not in DATA_DIMS + _MODEL_DIMS:
            warnings.warn(
                f"The {size} ranks along the mesh's dimension {name!r} get the same rows. If they should "
                f"split the data, name it one of {', '.join(DATA_DIMS)}. Or give the loader dp_dims=, "
                "with the dimensions that do.",
                stacklevel=1,
            )


def launcher() -> tuple[int | None, int | None]:
    """This process's rank and the world size, from torch or the environment. None for one that is not set."""
    distributed = sys.modules.get("torch.distributed")  # If nobody imported it, it is not initialised.
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return _from_environment("RANK", least=0), _from_environment("WORLD_SIZE", least=1)


def _from_environment(name: str, *, least: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    return whole_number(f"The variable {name}", int(text) if text.isdecimal() else text, least=least)


def _checked_shape(sizes: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(whole_number("Each size of a mesh", size, least=1) for size in sizes)
    if not shape:
        raise PlanfeedError("The mesh is empty. Give it a dimension, such as {'dp': 1}.")
    return shape


def _data_dims(names: tuple[str, ...], asked: Iterable[str] | None) -> tuple[str, ...]:
    if asked is None:
        return tuple(name for name in names if name in DATA_DIMS)
    dims = names_in("dp_dims", asked)
    if len(set(dims)) != len(dims):
        raise PlanfeedError(f"dp_dims {dims} holds a duplicate.")
    for name in dims:
        if name not in names:
            raise PlanfeedError(f"dp_dims names {name!r}, which the mesh lacks. {choices(name, names)}")
    return dims
