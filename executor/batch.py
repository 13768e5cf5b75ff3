"""A batch, and the choices that shape one."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from planfeed.executor.collate.context_parallel import ContextSplit
from planfeed.executor.read.mapped import Reader
from planfeed.executor.schedule import ScheduledBatch
from planfeed.formats.errors import PlanfeedError, brief, choices
from planfeed.formats.topology import names_in

TRIM_MULTIPLE = 8


class Batch(dict[str, Any]):
    """One rank's rows for one forward pass: NumPy arrays by name, the caller's to keep."""

    step: int
    micro_step: int
    ends_step: bool
    stage: str
    loss_tokens: int  # the targets of the whole step, over all ranks
    loss_scale: float  # for a summed loss, where gradients are averaged over the data ranks
    content_hash: str  # private, and only under `trace=`


class Collator(Protocol):
    """Makes the arrays of one kind of plan."""

    names: tuple[str, ...]

    def arrays(self, reader: Reader, slot: ScheduledBatch) -> dict[str, Any]:
        """All that `names` asks for, and perhaps more."""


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

    def refuse(self, plan_kind: str, *names: str) -> None:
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


def chosen_outputs(
    asked: Iterable[str] | None, default: Iterable[str], valid: Collection[str]
) -> tuple[str, ...]:
    names = names_in("outputs", default if asked is None else asked)
    for name in names or [""]:
        one_of("outputs", name, valid)
    return tuple(dict.fromkeys(names))


def one_of(argument: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise PlanfeedError(f"{argument}: {brief(value)} is not a choice here. {choices(value, valid)}")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
