"""What a loader hands over."""

from typing import Any


class Batch(dict[str, Any]):
    """One rank's rows for one forward pass: NumPy arrays by name. Their memory is never reused."""

    step: int
    micro_step: int
    ends_step: bool
    stage: str
    loss_tokens: int  # the targets of the whole step, over all ranks
    loss_scale: float  # for a summed loss, where gradients are averaged over the data ranks
    content_hash: str  # private, and only under `trace=`
