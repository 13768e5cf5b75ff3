"""The arguments that shape a batch, and what the loader needs from a collator."""

from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from planfeed.executor.collate.context_parallel import ContextSplit
from planfeed.executor.read.reader import Reader
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.common.values import one_of
from planfeed.formats.errors import PlanfeedError, brief

TRIM_MULTIPLE = 8  # `trim` rounds a batch's width up to a multiple of this.


class Collator(Protocol):
    """Makes the arrays of a batch, for plans of one layout. It is given the names of those to make."""

    def arrays(self, reader: Reader, scheduled: ScheduledBatch) -> dict[str, Any]:
        """Build a batch's outputs. The result has all that were named, and may have more."""


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """The loader's arguments that change what a batch holds."""

    dtype: np.dtype[Any]
    ignore_index: int
    padding_side: str = "right"
    trim: bool = False
    flatten: bool = False
    context_split: ContextSplit | None = None

    def __post_init__(self) -> None:
        one_of("padding_side", self.padding_side, ["right", "left"])
        limits = np.iinfo(self.dtype.name)
        if not isinstance(self.ignore_index, Integral) or not limits.min <= self.ignore_index <= limits.max:
            raise PlanfeedError(
                f"ignore_index must be a whole number that fits {self.dtype}, not {brief(self.ignore_index)}."
            )

    def as_arguments(self) -> dict[str, Any]:
        """The loader's arguments that give these options, as plain values."""
        split = self.context_split
        return {
            "dtype": self.dtype.name,
            "ignore_index": int(self.ignore_index),
            "padding_side": self.padding_side,
            "trim": bool(self.trim),
            "flatten": bool(self.flatten),
            "context_split": split.kind if split else None,
            "context_rank": split.rank if split else None,
            "context_size": split.size if split else None,
        }

    def refuse(self, plan_kind: str, *names: str) -> None:
        """Raise an error if any of the named options differs from its default."""
        for field in fields(self):
            if field.name in names and getattr(self, field.name) != field.default:
                raise PlanfeedError(f"{field.name}= does not apply to a plan of {plan_kind}. Leave it out.")


def integer_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        if np.dtype(dtype) in (np.int64, np.int32):
            return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise PlanfeedError(f"dtype must be int64 or int32, by name or from NumPy, not {brief(dtype)}.")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
