"""Fitting a plan to a trainer that ends each step after a fixed number of batches."""

from planfeed.executor.loader import Loader
from planfeed.formats.errors import PlanfeedError


def batches_in_each_step(loader: Loader) -> int:
    """How many batches a rank gets in a step. A plan in which that varies is refused."""
    counts = set()
    step = 0
    for stage in loader.stages:
        for run in stage.spans:
            counts.add(loader.micro_steps(step))
            step += run.steps
    if len(counts) > 1:
        raise PlanfeedError(
            f"The plan's steps have from {min(counts)} to {max(counts)} batches on each rank, and this "
            "trainer accumulates a fixed number. Plan with each stage's `micro_batch_size` in proportion to "
            "its `global_batch_size`, or with none."
        )
    return counts.pop()
