"""Noticing a `DataLoader` that went through accelerate's `prepare`, which takes it for the whole data set."""

import inspect
import traceback
import warnings

from planfeed.formats.errors import PlanfeedError

# What `prepare` puts around an iterable data set: one reads on rank 0 for all, and one keeps a rank's share.
_SHARDERS = ("DataLoaderDispatcher.__iter__", "IterableDatasetShard.__iter__")
_REMEDY = "Leave it out of prepare, and loop over TorchLoader(plan, device=accelerator.device) itself."


def check_not_prepared(data_parallel_size: int) -> None:
    """Refuse to be sharded a second time. accelerate tells a data set nothing, so this looks at who calls."""
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if not any(caller in _SHARDERS for caller in callers):
        return
    if data_parallel_size > 1:
        raise PlanfeedError(
            f"This loader gives one of {data_parallel_size} data ranks its share, and accelerate's prepare "
            f"would share that out again, so the other rows would never be trained on. {_REMEDY}"
        )
    warnings.warn(
        "A DataLoader from accelerate's prepare reads ahead of training, so resuming from this loader's "
        f"state_dict() would skip a batch. {_REMEDY}",
        stacklevel=3,
    )
