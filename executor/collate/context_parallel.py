"""Context parallelism: the positions of each row that one rank keeps."""

from dataclasses import dataclass

import numpy as np

from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.common.values import whole_number
from planfeed.formats.errors import PlanfeedError, choices
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.topology import Topology

_KINDS = ("contiguous", "zigzag", "zigzag_per_slice")


@dataclass(frozen=True)
class ContextSplit:
    """One of `size` ranks that share each row. docs/meshes.md describes the kinds."""

    kind: str
    rank: int
    size: int

    @property
    def parts(self) -> int:
        """How many equal parts each row, or each segment, is cut into."""
        return self.size if self.kind == "contiguous" else 2 * self.size

    def kept_positions(self, width: int, cu_seqlens: Array) -> Array:
        """This rank's positions, as rising indexes into the raveled batch. Each row has equally many."""
        edges = cu_seqlens if self.kind == "zigzag_per_slice" else np.arange(0, cu_seqlens[-1] + 1, width)
        own_parts = [self.rank] if self.kind == "contiguous" else [self.rank, self.parts - 1 - self.rank]
        part_sizes = np.diff(edges)[:, None].astype(np.int64) // self.parts
        starts = edges[:-1, None] + part_sizes * own_parts
        return ranges_of(starts.ravel(), np.repeat(part_sizes, len(own_parts)))


def find_context_split(
    kind: str | None, rank: int | None, size: int | None, topology: Topology, manifest: Manifest
) -> ContextSplit | None:
    """Check the loader's `context_*` arguments against the plan. The mesh gives the defaults."""
    if kind is None:
        if rank is not None or size is not None:
            raise PlanfeedError(f"context_rank= and context_size= need context_split=: {', '.join(_KINDS)}.")
        return None
    if kind not in _KINDS:
        raise PlanfeedError(f"context_split: {kind!r} is not a choice here. {choices(kind, _KINDS)}")
    if rank is None and size is None and "cp" in topology.dim_names and "cp" not in topology.dp_dims:
        axis = topology.dim_names.index("cp")
        rank = topology.coordinate[axis]
        size = topology.mesh_shape[axis]
    if rank is None or size is None:
        raise PlanfeedError(
            "context_split= needs a mesh with a `cp` dimension, or both context_rank= and context_size=."
        )
    split = ContextSplit(
        kind, whole_number("context_rank", rank, least=0), whole_number("context_size", size, least=1)
    )
    if split.rank >= split.size:
        raise PlanfeedError(f"context_rank is {rank}, and must be below context_size, {size}.")
    for stage in manifest.stages:
        key = "align" if kind == "zigzag_per_slice" else "seq_len"
        if getattr(stage, key) % split.parts:
            raise PlanfeedError(
                f"context_split={kind!r} on {size} ranks cuts into {split.parts} equal pieces, and stage "
                f"{stage.name} has {key} {getattr(stage, key)}. Make that a multiple of {split.parts}."
            )
    return split
