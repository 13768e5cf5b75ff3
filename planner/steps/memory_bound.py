"""A bound on the planner's buffers, worked out before they are needed."""

from planfeed.planner.catalog.build import Catalog
from planfeed.planner.config.limits import require_memory
from planfeed.planner.config.run import Config
from planfeed.planner.steps.mix import ROWS_AT_ONCE, SLICES_AT_ONCE
from planfeed.planner.steps.run import PIECES_BEHIND
from planfeed.planner.steps.source_stream import window_records

# Bytes for each slice: in a stream's queue with a boundary of its own; in all the arrays of the one
# window that is being packed; in the mixer's output, as it doubles, balanced and sealed; and in each
# earlier output that waits to be sealed.
_QUEUED, _PACKING, _OUTPUT = 32, 200, 120 + 48 * PIECES_BEHIND
_PER_SHARD = _PER_SOURCE = 8192  # Python's objects
_PER_POSITION = 16  # of a row, in the tables of best fit


def check_planning_memory(config: Config, catalog: Catalog) -> int:
    """The most that order, pack and mix can hold at once, in bytes."""
    narrowest, widest = (pick(stage.seq_len for stage in config.stages) for pick in (min, max))
    step_positions = max(stage.batch_sizes[-1] * stage.seq_len for stage in config.stages)
    step_rows = max(stage.batch_sizes[-1] for stage in config.stages)
    looks_a_step_ahead = any(stage.batching == "per_source" for stage in config.stages)
    shapes = {(stage.seq_len, stage.packing, stage.align) for stage in config.stages}
    widest_gap = max(stage.align - 1 for stage in config.stages)
    windows, steps = [], []  # the most slices in one, by source
    for name, source in catalog.sources.items():
        records = min(window_records(config, name), source.slots)
        gaps = records * widest_gap
        tokens = source.most_to_split(records) + gaps + widest  # with an unfinished row
        # Each shape can cut the open window again, once for each row that it fills.
        cuts = len(shapes) * (tokens // narrowest)
        carried = min(widest // source.shortest + 1, source.slots)
        windows.append(catalog.layout.slices_per_record * records + carried + cuts)
        # A step may begin in one window, hold whole records and their cuts, and end in another.
        steps.append(min(step_positions, step_positions // source.shortest + 2 * step_rows + 2 * windows[-1]))
    bound = (
        _QUEUED * (sum(windows) + (sum(steps) if looks_a_step_ahead else 0))
        + _PACKING * max(windows)
        + _OUTPUT * (SLICES_AT_ONCE + max(steps) + max(ROWS_AT_ONCE, step_rows))
        + _PER_POSITION * widest
        + _PER_SHARD * len(catalog.shards)
        + _PER_SOURCE * len(catalog.sources)
    )
    remedy = "lower `pack_window` or `global_batch_size` (which changes the steps)"
    require_memory(config.limits, bound, "Packing and mixing", remedy)
    return bound
