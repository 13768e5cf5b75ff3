"""A bound on the planner's buffers, worked out before they are needed."""

from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.entries import WAITING_BYTES
from planfeed.planner.config.limits import require_memory
from planfeed.planner.config.run import Config
from planfeed.planner.steps.balance import bands
from planfeed.planner.steps.mix import ROWS_AT_ONCE, SLICES_AT_ONCE
from planfeed.planner.steps.run import CHUNKS_BEHIND
from planfeed.planner.steps.windows import rows_ever_grow, window_records

# Bytes for each slice.
_QUEUED = 32  # in a stream's queue, even with a row to itself
_REDRAWN = 24  # in the open window of a source that a stage's `where` filters, kept to look at it again
_TOO_LONG = 24  # that the open window dropped for its length, kept for when rows grow
_PACKING = 160  # in all the arrays of the one window that is being packed
# In the mixer's chunk as it doubles, is balanced and is finalized; and in each earlier chunk that waits.
_OUTPUT = 120 + 48 * CHUNKS_BEHIND
_PER_CELL = 8 * 3  # of `batch_columns`: as it is looked up, and then as it is finalized and written
# Other bytes.
_PER_SHARD = _PER_SOURCE = 8192  # Python's objects
_PER_POSITION = 16  # of a row, in the tables of best fit


def check_planning_memory(config: Config, catalog: Catalog) -> int:
    """Return the most bytes that order, pack and mix can hold at once. Refuse if that exceeds the limit."""
    shortest_row = min(stage.seq_len for stage in config.stages)
    longest_row = max(stage.seq_len for stage in config.stages)
    step_positions = max(stage.batch_sizes[-1] * stage.seq_len for stage in config.stages)
    step_rows = max(stage.batch_sizes[-1] for stage in config.stages)
    queues_whole_steps = any(stage.batching == "per_source" for stage in config.stages)
    shapes = {(stage.seq_len, stage.packing, stage.align) for stage in config.stages}
    widest_gap = max(stage.align - 1 for stage in config.stages)
    # For each source, the most slices in one window and in one step.
    window_slices = []
    step_slices = []
    for name, source in catalog.sources.items():
        records = min(window_records(config, name), source.slots)
        sequences = records + source.sequences.most_later(records, source.most_passes)
        tokens = source.most_to_split(records) + sequences * widest_gap + longest_row  # with a carried row
        # Each shape can cut the open window again, once for each row that it fills.
        cuts = len(shapes) * (tokens // shortest_row)
        in_epoch = source.slots + source.sequences.most_later(source.slots, source.most_passes)
        carried = min(longest_row // source.shortest + 1, in_epoch)
        in_window = max(catalog.layout.slices_per_record * records, sequences) + carried + cuts
        # A step may begin in one window, hold whole records and their cuts, and end in another.
        in_step = step_positions // source.shortest + 2 * step_rows + 2 * in_window
        window_slices.append(in_window)
        step_slices.append(min(step_positions, in_step))
    is_grouped = any(stage.group_size for stage in config.stages)
    per_output_slice = _OUTPUT + (bands.BYTES_PER_SLICE if is_grouped else 0)
    per_output_slice += _PER_CELL * config.most_batch_columns
    bound = (
        _QUEUED * (sum(window_slices) + (sum(step_slices) if queues_whole_steps else 0))
        + _REDRAWN * sum(window_slices) * any(stage.where for stage in config.stages)
        + _TOO_LONG * sum(window_slices) * rows_ever_grow(config)
        + _PACKING * max(window_slices)
        + per_output_slice * (SLICES_AT_ONCE + max(step_slices) + max(ROWS_AT_ONCE, step_rows))
        + _PER_POSITION * longest_row
        + _PER_SHARD * len(catalog.shards)
        + _PER_SOURCE * len(catalog.sources)
    )
    # The catalog is written before any of that is needed, and meanwhile holds a block for each class.
    bound = max(bound, WAITING_BYTES * sum(len(source.inputs) for source in catalog.sources.values()))
    remedy = "lower `pack_window` or `global_batch_size` (which changes the steps)"
    require_memory(config.limits, bound, "Packing and mixing", remedy)
    return bound
