"""The table of a plan's arrays. Code that writes, opens, copies or checks a plan's files reads this table.

An optional array is in a plan if plan.json lists its file. A reader refuses a plan that lists a file
which is not in this table, so a new optional array needs no new format version.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from planfeed.formats.plan.batch_columns import CELL
from planfeed.formats.plan.checksums import CHECKSUM
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.plan.shard_table import SHARD_ENTRY, SHARD_LINES


@dataclass(frozen=True)
class PlanArray:
    """One array file of a plan. `length` gives its count of items from plan.json."""

    name: str
    dtype: np.dtype[Any]
    length: Callable[[Manifest], int]
    item_shape: tuple[int, ...] = ()
    # For an array whose items are wider in some plans than in others. `item_bytes` is then of one value.
    width: Callable[[Manifest], int] | None = None
    is_optional: bool = False
    # Training never opens such an array. It has no checksums, so it is checked whole when it is first used.
    is_for_audits: bool = False
    # Which int64 of each item is a checksum that includes the plan's key.
    keyed_column: int | None = None
    suffix: str = ".npy"

    @property
    def file(self) -> str:
        return self.name + self.suffix

    @property
    def item_bytes(self) -> int:
        return math.prod(self.item_shape) * self.dtype.itemsize

    def shape(self, manifest: Manifest) -> tuple[int, ...]:
        return (self.length(manifest), *([self.width(manifest)] if self.width else self.item_shape))


_INT64 = np.dtype("<i8")
_UINT32 = np.dtype("<u4")

ARRAYS = {
    array.name: array
    for array in (
        PlanArray("boundaries", _INT64, lambda plan: plan.rows + 1),
        PlanArray("samples", _UINT32, lambda plan: plan.slices, (4,)),
        PlanArray("positions", _INT64, lambda plan: plan.slices),
        PlanArray("checksums", _INT64, lambda plan: plan.rows, keyed_column=0),
        PlanArray("steps", _INT64, lambda plan: plan.steps, (4,), keyed_column=CHECKSUM),
        PlanArray("shards", SHARD_ENTRY, lambda plan: plan.shards, keyed_column=-1),
        PlanArray("skipped", _UINT32, lambda plan: plan.skipped_slices, (4,), is_for_audits=True),
        # A plan's *.npy may be deleted and rebuilt. A rebuild needs this array, so it is not among them.
        PlanArray(
            "excluded",
            _INT64,
            lambda plan: plan.exclusions,
            (4,),
            is_optional=True,
            is_for_audits=True,
            suffix=".list",
        ),
        PlanArray(
            "batch_columns",
            CELL,
            lambda plan: plan.slices,
            width=lambda plan: plan.cells_per_slice,
            is_optional=True,
        ),
        PlanArray("slice_sources", _UINT32, lambda plan: plan.slices, is_optional=True),
        PlanArray(
            "baked", _INT64, lambda plan: len(plan.rows_of(plan.loadable_steps)), (3,), is_optional=True
        ),
    )
}

# Every file that plan.json can list.
KNOWN_FILES = (*(array.file for array in ARRAYS.values()), SHARD_LINES)
# The files that the planner writes, and that a bake copies.
PLANNED_FILES = tuple(name for name in KNOWN_FILES if name != ARRAYS["baked"].file)


def arrays_of(manifest: Manifest) -> list[PlanArray]:
    return [array for array in ARRAYS.values() if not array.is_optional or array.file in manifest.files]


def item_bytes(*names: str) -> int:
    """The bytes that one more item in each of these arrays takes."""
    return sum(ARRAYS[name].item_bytes for name in names)


def array_bytes(manifest: Manifest) -> int:
    """The size of the arrays that training reads."""
    arrays = [array for array in arrays_of(manifest) if not array.is_for_audits]
    return sum(math.prod(array.shape(manifest)) * array.dtype.itemsize for array in arrays)
