"""`skip_steps`: steps that are mixed as usual and then left out, so that later steps keep their rows."""

import bisect
from collections.abc import Iterator

import numpy as np

from planfeed.formats.errors import PlanfeedError
from planfeed.planner.catalog.membership import Membership
from planfeed.planner.config.run import Config
from planfeed.planner.drop_reasons import RECORDS, SKIP_STEPS, TOKENS, no_drops
from planfeed.planner.slices import Rows, lengths
from planfeed.planner.steps.stages import skipped_edges


class Skipper:
    """Sees all the run's steps in order, says which are skipped, and counts what those held."""

    def __init__(self, config: Config, membership: Membership) -> None:
        self.drops = np.stack([no_drops()] * len(config.sources))  # by source
        self._ranges = config.skip_steps
        self._edges = skipped_edges(config)
        self._membership = membership
        self._step = 0  # the next, counting the skipped steps too

    def split(self, rows: Rows, batch_size: int) -> Iterator[tuple[Rows, bool]]:
        """Cut the next steps at the edges of `skip_steps`. Yields each chunk, and whether it is skipped."""
        first_step = self._step
        end_step = first_step + len(rows) // batch_size
        while self._step < end_step:
            edges_passed = bisect.bisect_right(self._edges, self._step)
            end = min([end_step, *self._edges[edges_passed : edges_passed + 1]])
            chunk = rows.between((self._step - first_step) * batch_size, (end - first_step) * batch_size)
            self._step = end
            is_skipped = edges_passed % 2 == 1
            if is_skipped:
                sources = self._membership.sources_of(chunk.slices)
                np.add.at(self.drops[:, SKIP_STEPS, TOKENS], sources, lengths(chunk.slices))
                np.add.at(self.drops[:, SKIP_STEPS, RECORDS], sources, chunk.slices["start"] == 0)
            yield chunk, is_skipped

    def check(self, steps_kept: int) -> None:
        """At the end of the run, refuse a range that goes past that end, and a run with no step left."""
        for number, (start, end) in enumerate(self._ranges):
            if end > self._step:
                raise PlanfeedError(
                    f"skip_steps[{number}]: [{start}, {end}] goes past the end of the run, which has "
                    f"{self._step:,} steps before any are skipped. End it there, or lengthen the run."
                )
        if not steps_kept:
            raise PlanfeedError(f"skip_steps: all {self._step:,} steps are skipped. Lengthen the run.")
